"""Runs one source on its own thread, so that one failing or hanging stops nothing else."""

import contextlib
import logging
import threading
from collections.abc import Callable
from dataclasses import replace

from oomwatch.records.observation import Observation, SourceState
from oomwatch.records.vocabulary import SourceName
from oomwatch.sources.source import Clock, Emit, Source, Unavailable

logger = logging.getLogger(__name__)

REMEDY_FOR_HANG: dict[SourceName, str] = {
    "nvml": "If nvidia-smi hangs too, the driver is stuck: look for Xid errors in dmesg.",
    "vllm_metrics": "Check that the server's name resolves and that it answers /metrics.",
    "log": "Check the file system that holds the log.",
    "process": "A process may be stuck in the kernel: look for state D in ps.",
}


class Wakeup:
    """A wait that another thread can end. It is cheaper than an Event, and safe in a signal handler."""

    def __init__(self) -> None:
        # Held while no wake-up is pending.
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def wait(self, seconds: float) -> None:
        if seconds > 0:
            self._asleep.acquire(True, seconds)

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._asleep.release()


class SourceRunner(Wakeup):
    """Polls a source for ever, at once after `wake`, and keeps its state. Any thread may call any method."""

    def __init__(self, source: Source, emit: Emit, clock: Clock, wait: Callable[[float], None] | None = None) -> None:
        """`wait` replaces the timer for an event-driven source: it returns early when a poll is worthwhile."""
        super().__init__()
        self.source = source
        self._emit, self._clock, self._wait = emit, clock, wait or self.wait
        self._stopped = False
        self._trouble: Unavailable | None = Unavailable("not read yet", state="waiting")
        self._polling_since: float | None = None
        self._last_good: float | None = None
        self._read_seconds: float | None = None
        self._logged: set[type[Exception]] = set()

    def start(self) -> None:
        threading.Thread(target=self._run, name=f"source-{self.source.name}", daemon=True).start()

    def stop(self) -> None:
        """Never waits: a call into a stuck driver can't be interrupted. Later observations are dropped."""
        self._stopped = True
        self.wake()

    def state(self) -> SourceState:
        name, since, trouble, last_good = self.source.name, self._polling_since, self._trouble, self._last_good
        now = self._clock()
        if since is not None and now - since > self.source.deadline_seconds:
            trouble = Unavailable(f"no answer for over {self.source.deadline_seconds:g} s", REMEDY_FOR_HANG.get(name))
        age = None if last_good is None else max(0.0, now - last_good)
        if trouble is None:
            return SourceState(name, "up", age_seconds=age, read_seconds=self._read_seconds)
        return SourceState(name, trouble.state, trouble.reason, trouble.remedy, age, self._read_seconds)

    def _run(self) -> None:
        clock, poll, deliver = self._clock, self.source.poll, self._deliver
        while not self._stopped:
            self._polling_since = clock()
            trouble = None
            try:
                delay = poll(deliver)
            except Exception as error:
                trouble = self._explain(error)
                delay = trouble.retry_seconds
            now = clock()
            if trouble is None or trouble.state == "up":
                self._last_good = now
            self._trouble, self._read_seconds, self._polling_since = trouble, now - self._polling_since, None
            self._wait(delay)

    def _deliver(self, observation: Observation) -> None:
        """Time spent waiting for the analysis doesn't count against the source's deadline."""
        if self._stopped:
            return
        since, self._polling_since = self._polling_since, None
        began = self._clock()
        try:
            self._emit(observation)
        finally:
            if since is not None:
                self._polling_since = since + self._clock() - began

    def _explain(self, error: Exception) -> Unavailable:
        if isinstance(error, Unavailable):
            # A copy, which doesn't keep the frames of the failed poll and their buffers alive.
            return replace(error)
        if type(error) not in self._logged:
            self._logged.add(type(error))
            logger.error("The %s source failed unexpectedly", self.source.name, exc_info=error)
        return Unavailable(f"internal error ({type(error).__name__})", "Report it, with oomwatch's own output.")
