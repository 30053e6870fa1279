"""What `watch` and `run` were told. Plain data, so that `run` can hand it to its watcher process."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(slots=True)
class Settings:
    listen: str
    data_dir: str
    retention_days: float = 7
    retention_mib: int = 256
    vllm_url: str | None = None
    log: str | None = None
    unit: str | None = None
    pid: int | None = None
    gpus: list[str] = field(default_factory=list)
    probe_socket: str | None = None
    # It may be a template.
    public_url: str | None = None
    token: str | None = field(default=None, repr=False)
    webhook_url: str | None = field(default=None, repr=False)
    webhook_format: Literal["json", "slack"] = "json"
    kubernetes_container: str | None = None
    kubernetes_events: bool = False
    pod: str | None = None
    namespace: str | None = None
    node: str | None = None
    workload: str | None = None
    pod_ip: str | None = None
    termination_log: str | None = None
    # `listen` or `data_dir` is only the default, and yields to other daemons.
    chooses_port: bool = False
    chooses_folder: bool = False
    # What `run` started. It may hold secrets.
    command: list[str] = field(default_factory=list, repr=False)
