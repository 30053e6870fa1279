"""The source `log` in a pod: each run's lines once and in order, across restarts and broken connections."""

import itertools
from dataclasses import dataclass

from oomwatch.records.observation import LogChunk
from oomwatch.records.vocabulary import SourceName
from oomwatch.sources.kubernetes.api import RETRY_SECONDS, TIMEOUT_SECONDS, Denied, PodApi
from oomwatch.sources.kubernetes.formats import NANOSECONDS
from oomwatch.sources.kubernetes.pod import ContainerRun, PodView
from oomwatch.sources.kubernetes.position import Overlap, Position
from oomwatch.sources.kubernetes.shared_state import SharedState
from oomwatch.sources.kubernetes.stream import LogStream
from oomwatch.sources.source import Clock, Emit, Unavailable

POLL_SECONDS = 0.2
BUSY_POLL_SECONDS = 0.02
BUSY_LINES = 100
RECONNECT_SECONDS = 1.0
# Where the kubelet can't follow a log. The analysis waits twice as long for a silent end to be explained.
REREAD_SECONDS = 5.0
# How far the API's status may trail the kubelet, which serves the log of whatever container it has now.
STATUS_LAG_SECONDS = 3.0


@dataclass(slots=True)
class Reading:
    stream: LogStream
    # As it was when the reading began. A running one is followed; an ended one is read to its end.
    run: ContainerRun
    overlap: Overlap
    # It is surely this run's log, even if the last line that we had is missing, as it is after a rotation.
    trusted: bool
    opened: float


class PodLogSource:
    name: SourceName = "log"
    deadline_seconds = 2 * TIMEOUT_SECONDS

    def __init__(self, api: PodApi, container: str, shared: SharedState, saved: Position | None, clock: Clock) -> None:
        self._api, self._container, self._shared, self._clock = api, container, shared, clock
        self._started = int(clock() * NANOSECONDS)
        self._saved = saved
        self._position = Position("")
        self._seen = Overlap(self._position)
        self._reading: Reading | None = None
        self._broken_run: ContainerRun | None = None
        self._reopen_at = 0.0
        self._doubted_since: float | None = None
        # Why the kubelet couldn't follow the log the last time.
        self._complaint = ""

    def poll(self, emit: Emit) -> float:
        view, self._shared.log_followed = self._shared.view, True
        if view is None:
            problem = self._shared.pod_problem
            if problem is None:
                raise Unavailable("the pod has not been read yet", state="waiting", retry_seconds=POLL_SECONDS)
            raise Unavailable(problem.reason, problem.remedy, retry_seconds=RECONNECT_SECONDS)
        self._reading = self._reading or self._open(view)
        pause = self._read(self._reading, view, emit) if self._reading else POLL_SECONDS
        if self._complaint:
            raise Unavailable(
                f"the kubelet can't follow the log ({self._complaint}), so it is read every {REREAD_SECONDS:g} s",
                "Raise the sysctls fs.inotify.max_user_instances and fs.inotify.max_user_watches on the node.",
                state="up",
                retry_seconds=pause,
            )
        return pause

    def _open(self, view: PodView) -> Reading | None:
        """Open the oldest run that has unread lines. None while it waits for a retry, or for a run's termination."""
        shared = self._shared
        earlier = shared.dealt_with_earlier(view)
        for run in view.runs:
            if run.id in earlier:
                continue
            if run.id not in shared.fully_read:
                pausing = run == self._broken_run and self._clock() < self._reopen_at
                return None if pausing else self._request(run, view)
            if run.id not in shared.reported:
                return None
        raise Unavailable(f"container {self._container} is not running", state="waiting", retry_seconds=POLL_SECONDS)

    def _request(self, run: ContainerRun, view: PodView) -> Reading:
        if run.id != self._position.run:
            self._position, self._doubted_since = Position(run.id), None
            self._seen = Overlap(self._saved if self._saved and self._saved.run == run.id else self._position)
        try:
            response = self._api.log(
                self._container, follow=not run.ended, previous=run.previous, since=self._position.since()
            )
        except Unavailable as problem:
            self._shared.log_denied = isinstance(problem, Denied)
            self._give_up_if_over(run, view)
            raise
        self._shared.log_denied = False
        doubt_cleared = self._doubted_since is not None and view.time >= self._doubted_since + STATUS_LAG_SECONDS
        return Reading(LogStream(response), run, Overlap(self._position), run.previous or doubt_cleared, self._clock())

    def _give_up_if_over(self, run: ContainerRun, view: PodView) -> None:
        """The kubelet may have removed a dead run's log, and the next run must not wait for it for ever."""
        if run.id in self._shared.reported or view.deletion_requested is not None:
            self._shared.fully_read.append(run.id)

    def _read(self, reading: Reading, view: PodView, emit: Emit) -> float:
        stream, run = reading.stream, reading.run
        lines = stream.take_lines()
        if stream.complaint or (not stream.ending and self._clock() - reading.opened > REREAD_SECONDS):
            self._complaint = stream.complaint
        complete = stream.ending == "complete" and (run.ended or view.deletion_requested is not None)
        if complete:
            lines += stream.take_unfinished()
        lines = [(stamp, text) for stamp, text in lines if not reading.overlap.covers(stamp)]
        if lines or complete:
            if not (reading.overlap.confirmed or reading.trusted):
                self._doubted_since = self._doubted_since or self._clock()
                return self._break_off(reading)
            self._doubted_since = None
            self._deliver(lines, emit)
        if complete:
            self._shared.fully_read.append(run.id)
            self._reading = None
            return BUSY_POLL_SECONDS
        if stream.ending and run.ended:
            self._break_off(reading)
            self._give_up_if_over(run, view)
            raise Unavailable("the log of the container's last run broke off", retry_seconds=RETRY_SECONDS)
        if stream.ending or (not run.ended and view.run(run.id) != run):
            return self._break_off(reading)
        return BUSY_POLL_SECONDS if run.ended or len(lines) >= BUSY_LINES else POLL_SECONDS

    def _break_off(self, reading: Reading) -> float:
        reading.stream.close()
        self._reading, self._broken_run, now = None, reading.run, self._clock()
        if reading.stream.ending == "cannot follow":
            # This is no sign that the container has ended.
            self._reopen_at = now + REREAD_SECONDS
        else:
            self._reopen_at, self._shared.log_broke_time = now + RECONNECT_SECONDS, now
        return POLL_SECONDS

    def _deliver(self, lines: list[tuple[int, bytes]], emit: Emit) -> None:
        groups = itertools.groupby(lines, key=lambda line: (self._seen.covers(line[0]), line[0] < self._started))
        for (seen, backlog), group in groups:
            texts = []
            for stamp, text in group:
                self._position.advance(stamp)
                texts.append(text)
            # While lines are read a second time, the cursor must not fall back.
            cursor = self._saved if seen and self._saved else self._position
            self._shared.last_lines_time = self._clock()
            emit(LogChunk(self._clock(), b"".join(texts), backlog or seen, seen, cursor.encode()))
