"""vLLM's container as the Kubernetes API shows it: its log, its arguments, its limit and how each run ended."""

import re

from oomwatch.records.errors import UserError
from oomwatch.sources.kubernetes.api import PodApi
from oomwatch.sources.kubernetes.log import PodLogSource
from oomwatch.sources.kubernetes.position import Position
from oomwatch.sources.kubernetes.shared_state import SharedState
from oomwatch.sources.kubernetes.status import PodStatusSource
from oomwatch.sources.source import Clock, Source

OBJECT_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")


class WatchedPod:
    def __init__(self, namespace: str, name: str, container: str) -> None:
        for flag, value in {"--namespace": namespace, "--pod": name, "--kubernetes-container": container}.items():
            if not OBJECT_NAME.fullmatch(value):
                raise UserError(f"{flag}: {value[:80]!r} is not a Kubernetes name")
        self.api, self.container, self.shared = PodApi(namespace, name), container, SharedState()

    def sources(self, cursor: str | None, clock: Clock) -> list[Source]:
        """The sources `kubernetes` and `log`."""
        api, container, shared, saved = self.api, self.container, self.shared, Position.decode(cursor)
        shared.resumed_run = saved.run if saved else None
        return [PodStatusSource(api, container, shared, clock), PodLogSource(api, container, shared, saved, clock)]
