"""The hand-over from the sources' threads to the analysis."""

import threading
from collections import deque

from oomwatch.records.observation import LogChunk, Observation, ProcessExit
from oomwatch.records.probe import ProbeSteps
from oomwatch.records.units import MIB
from oomwatch.sources.runner import Wakeup

# Minutes of eight restless GPUs, should the disk stall the analysis.
MOST_OBSERVATIONS = 50_000
# A minute of eight workers. Each report holds kilobytes of requests.
MOST_STEP_REPORTS = 1000
MOST_LOG_BYTES = MIB


class Inbox(Wakeup):
    """Putting costs no thread switch: the analysis comes by on its own schedule. Only a log that floods must wait."""

    def __init__(self) -> None:
        super().__init__()
        self._observations: deque[Observation] = deque(maxlen=MOST_OBSERVATIONS)
        self._step_reports: deque[Observation] = deque(maxlen=MOST_STEP_REPORTS)
        self._log_bytes = 0
        self._emptied = threading.Condition()

    def put(self, observation: Observation) -> None:
        (self._step_reports if isinstance(observation, ProbeSteps) else self._observations).append(observation)
        if isinstance(observation, ProcessExit):
            self.wake()
        elif isinstance(observation, LogChunk):
            with self._emptied:
                self._log_bytes += len(observation.data)
                while self._log_bytes > MOST_LOG_BYTES:
                    self.wake()
                    self._emptied.wait()

    def take(self) -> list[Observation]:
        with self._emptied:
            self._log_bytes = 0
            taken = [queue.popleft() for queue in (self._observations, self._step_reports) for _ in range(len(queue))]
            self._emptied.notify_all()
        return sorted(taken, key=lambda observation: observation.time)
