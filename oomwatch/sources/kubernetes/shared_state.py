"""What the two sources' threads share, to keep one order: a run's log, its termination, the next run's log."""

from collections import deque
from dataclasses import dataclass, field

from oomwatch.sources.kubernetes.pod import PodView
from oomwatch.sources.source import Unavailable

REMEMBERED_RUNS = 8


@dataclass(slots=True)
class SharedState:
    # The run that an earlier daemon was reading. It had dealt with those before.
    resumed_run: str | None = None

    # Written by the status source.
    view: PodView | None = None
    pod_problem: Unavailable | None = None
    reported: deque[str] = field(default_factory=lambda: deque(maxlen=REMEMBERED_RUNS))

    # Written by the log source.
    fully_read: deque[str] = field(default_factory=lambda: deque(maxlen=REMEMBERED_RUNS))
    # False for good where the log is read from a file instead.
    log_followed: bool = False
    log_denied: bool = False
    last_lines_time: float = float("-inf")
    # A log that breaks off is the first sign of a container's end, so the status is then read more often.
    log_broke_time: float = float("-inf")

    def dealt_with_earlier(self, view: PodView) -> list[str]:
        ids = [run.id for run in view.runs]
        return ids[: ids.index(self.resumed_run)] if self.resumed_run in ids else []
