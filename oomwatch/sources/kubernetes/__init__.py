"""vLLM's container as the Kubernetes API shows it: its log, its arguments, its limit and how each run ended."""

import re
import socket

from oomwatch.records.errors import UserError
from oomwatch.sources.kubernetes.api import PodApi, own_namespace
from oomwatch.sources.kubernetes.log import PodLogSource
from oomwatch.sources.kubernetes.position import Position
from oomwatch.sources.kubernetes.shared_state import SharedState
from oomwatch.sources.kubernetes.status import PodStatusSource
from oomwatch.sources.source import Clock, Source

OBJECT_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")


def pod_sources(
    *, pod: str | None, namespace: str | None, container: str, cursor: str | None, clock: Clock
) -> list[Source]:
    """The sources `kubernetes` and `log`. The pod and the namespace default to oomwatch's own."""
    names = {
        "--namespace": namespace or own_namespace(),
        "--pod": pod or socket.gethostname(),
        "--kubernetes-container": container,
    }
    for flag, name in names.items():
        if not OBJECT_NAME.fullmatch(name):
            raise UserError(f"{flag}: {name[:80]!r} is not a Kubernetes name")
    api = PodApi(names["--namespace"], names["--pod"])
    saved = Position.decode(cursor)
    shared = SharedState(resumed_run=saved.run if saved else None)
    return [PodStatusSource(api, container, shared, clock), PodLogSource(api, container, shared, saved, clock)]
