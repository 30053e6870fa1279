"""The daemon's main loop."""

import functools
import logging
import threading
from collections.abc import Callable
from dataclasses import fields, replace

from oomwatch.daemon.clock import SteadyClock
from oomwatch.daemon.heap import return_free_memory
from oomwatch.daemon.inbox import Inbox
from oomwatch.daemon.place import Place
from oomwatch.daemon.recorder import Announce, Recorder
from oomwatch.records.incident import Forecast
from oomwatch.records.observation import SourceState
from oomwatch.records.snapshot import Snapshot
from oomwatch.records.vocabulary import Provenance
from oomwatch.report.safe import printable
from oomwatch.report.wording import warning_text
from oomwatch.sources.model_files import local_shape
from oomwatch.store.store import Store
from oomwatch.tracking.analysis import LiveAnalysis
from oomwatch.tracking.reporting import SavedState
from oomwatch.tracking.state_at_failure import ShapeOf

logger = logging.getLogger(__name__)

STEP_SECONDS = 0.5
SETTLING_STEP_SECONDS = 0.1
PRUNE_SECONDS = 60
TRIM_SECONDS = 5


class Monitor:
    """`step` and `run` belong to one thread; `snapshot`, `stop` and the inbox are for any."""

    def __init__(
        self,
        store: Store,
        announce: Announce,
        clock: SteadyClock,
        place: Place,
        *,
        provenance: Provenance = "real",
        notice: str | None = None,
        began: float | None = None,
        shape_of: ShapeOf = local_shape,
    ) -> None:
        self.store, self.clock, self.inbox = store, clock, Inbox()
        self.memos = SavedState(**{field.name: store.memo(field.name) for field in fields(SavedState)})
        self.source_states: Callable[[], list[SourceState]] = list
        self.place, self._provenance, self._notice = place, provenance, notice
        self._began = clock.now() if began is None else began
        self._recorded_at = self._pruned_at = self._trimmed_at = self._began
        self._shape_of = functools.lru_cache(maxsize=4)(shape_of)
        self._analysis = LiveAnalysis(self._recorded_at, self.memos, self._shape_of, store.starts())
        self._analysis_lock = threading.Lock()
        self.recorder = Recorder(store, announce, provenance, place.origin)
        self._stopped = self._saw_a_start = self._stalled = False
        self._logged: set[type[Exception]] = set()

    @property
    def server_failed(self) -> bool:
        """Whether the server's latest run ended in a fatal incident."""
        with self._analysis_lock:
            return self._analysis.failed

    def run(self) -> None:
        """Take steps until `stop` is called."""
        self.store.prune(self.clock.now())
        while not self._stopped:
            now = self.clock.now()
            # Just past the second, so that its sample is stored at once.
            until_next = STEP_SECONDS - now % STEP_SECONDS + 0.005
            self.inbox.wait(SETTLING_STEP_SECONDS if self._analysis.settling else until_next)
            self.step(self.clock.now())
        self.step(self.clock.now(), final=True)

    def stop(self) -> None:
        self._stopped = True
        self.inbox.wake()

    def step(self, now: float, final: bool = False) -> None:
        """A fault of ours in one observation or one step must not end the watch."""
        for observation in self.inbox.take():
            now = max(now, observation.time)
            with self._analysis_lock:
                try:
                    self._analysis.observe(observation)
                except Exception as error:
                    self._log_once(error)
        if final or self._analysis.settling or int(now) != int(self._recorded_at):
            try:
                self._record(now, final)
            except Exception as error:
                self._log_once(error)

    def snapshot(self) -> Snapshot:
        with self._analysis_lock:
            snapshot = self._analysis.snapshot(self.clock.now())
        return replace(
            snapshot,
            time=snapshot.time + self.clock.skew,
            sources=self.source_states(),
            storage=self.store.state(),
            incident_counts=self.recorder.counts(),
            last_incident=self.recorder.last_incident,
            public_url=self.place.public_url(),
            origin=self.place.origin(),
            provenance=self._provenance,
            notice=self._notice,
        )

    def _record(self, now: float, final: bool) -> None:
        self._recorded_at, skew = now, self.clock.skew
        with self._analysis_lock:
            batch = self._analysis.advance(now, final)
            stall = self._analysis.stall_warning
            start = None if self._saw_a_start else self._analysis.watched_start
            if self.clock.follow_wall():
                logger.warning("The wall clock jumped by %+d s; new records follow it.", self.clock.skew - skew)
                self._analysis.stop_revising()
        self.recorder.record(batch, now, skew)
        self._log_stall(stall)
        if start:
            self._saw_a_start = True
            self.recorder.end_time_down(self._began, served_at=start[0] + skew, model=start[1])
        if now - self._trimmed_at >= TRIM_SECONDS:
            self._trimmed_at = now
            return_free_memory()
        if now - self._pruned_at >= PRUNE_SECONDS:
            self._pruned_at = now
            # A clock that leaps ahead must not expire a week of records.
            self.store.prune(now + min(0, skew))
            # The model may have been downloaded since it was last looked for.
            self._shape_of.cache_clear()

    def _log_stall(self, warning: Forecast | None) -> None:
        if warning and not self._stalled:
            logger.warning("%s", printable(warning_text(warning)))
        elif self._stalled and not warning:
            logger.info("The stall has ended.")
        self._stalled = warning is not None

    def _log_once(self, error: Exception) -> None:
        if type(error) not in self._logged:
            self._logged.add(type(error))
            logger.error("Internal error; watching goes on.", exc_info=error)
