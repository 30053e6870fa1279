"""Decides which errors ended a run. The others were handled, or failed a single request."""

import re
from dataclasses import replace

from oomwatch.engine.frames import frame_hints
from oomwatch.engine.logs import lifecycle_lines, run_lines
from oomwatch.engine.logs.clock import clock_of, elapsed
from oomwatch.engine.logs.dump import Dump
from oomwatch.engine.logs.errors import Error
from oomwatch.engine.logs.line import Line
from oomwatch.engine.logs.run_lines import holds
from oomwatch.engine.replica import is_headless
from oomwatch.logs.failure_builder import FailureBuilder, LoggedError, RootCauseRank
from oomwatch.logs.run_builder import RunBuilder
from oomwatch.logs.traces import OpenTraces, Trace
from oomwatch.records.failure import Evidence, FailedStep, Failure, FailureKind, Frame

# The errors of one failure follow each other more closely than this. Timeouts in other ranks may not.
ONE_FAILURE_SECONDS = 60
_LONGEST_WARM_UP_SECONDS = 1800
# A headless node may print no line when it is ready. With its pool sized and no new stage for this long, it may serve.
# That is a guess, and an early one costs little: a traceback still shows a failure to be of the start.
HEADLESS_QUIET_SECONDS = 30
ANSWERS_THAT_PROVE_LIFE = 10
# For so long after an error, answers may be of streams that were already open.
_OPEN_STREAMS_SECONDS = 5
_ONLY_AT_START = ("no_kv_blocks", "context_too_long", "free_memory_check", "state_cache", "profiling_disturbed")


class FailureWatch:
    def __init__(self, run_builder: RunBuilder, traces: OpenTraces) -> None:
        self._run_builder, self._run, self._traces = run_builder, run_builder.run, traces
        self.builder: FailureBuilder | None = None
        # An error that will be the cause if the server turns out to have died.
        self.suspect: LoggedError | None = None
        # vLLM said that it has failed, in words that it uses only when it can't go on.
        self.dead = False
        # The line with which vLLM began to report a failure.
        self.announcement: Line | None = None
        # Requests that run out of memory one after another are one failure.
        self._survived: FailureBuilder | None = None
        # A fatal failure that the server seemed to outlive. A death soon after it makes it fatal again.
        self._outlived: FailureBuilder | None = None
        self._in_serving: bool | None = None
        self._answers_since_error = 0
        # It said that its start was over, and it runs batches as a script does.
        self._was_ready = self._runs_batches = False
        self.engine_leaves = False
        self._dump = Dump()
        self._step: FailedStep | None = None
        self._dump_evidence: list[Evidence] = []

    @property
    def failed(self) -> bool:
        return self.builder is not None and self.builder.failure.fatal

    @property
    def may_recover(self) -> bool:
        """Whether later work would be this server's. A whole log shows the shutdown or restart that follows a death."""
        if self._run.started:
            return not self._run.shown_over and (self._was_ready or self._run_builder.engine_ready)
        return not self._run.shown_over and not self.dead

    def is_late(self, line: Line) -> bool:
        return self.builder is not None and (elapsed(self.builder.clock, line.clock) or 0) > ONE_FAILURE_SECONDS

    def is_another_failure(self, logged: LoggedError) -> bool:
        """Whether this error is a later run's, in a log that doesn't show that run's start."""
        builder = self.builder
        if builder is None or not self.failed or logged.rank < RootCauseRank.MEMORY:
            return False
        root, line = builder.root, logged.line
        if line.source != root.line.source and (line.clock is None or builder.clock is None):
            return root.rank == RootCauseRank.MEMORY and not _could_be_one(root.error, logged.error)
        # A dead engine that is kept alive repeats its last error for every request.
        repeated = logged.error.allocation in (None, root.error.allocation) and builder.failure.serving is not False
        apart = abs(elapsed(builder.clock, line.clock) or 0) > ONE_FAILURE_SECONDS
        return apart and not (repeated and logged.error.kind == root.error.kind)

    def on_error(self, logged: LoggedError) -> None:
        line, trace, self._answers_since_error = logged.line, logged.trace, 0
        quiet = line.level in run_lines.QUIET_LEVELS and logged.rank != RootCauseRank.HOST_KILL
        handled = trace.recovered or (
            (quiet or not trace.frames) and logged.rank == RootCauseRank.MEMORY and _was_handled(logged, quiet)
        )
        by_tracker = any(frame.file.endswith(run_lines.RESOURCE_TRACKER) for frame in trace.frames[:1])
        if handled or by_tracker or holds(logged.text, run_lines.IGNORED_ERROR):
            if logged.of_memory:
                self._run_builder.note_handled_allocation(line)
        elif self.builder and (self.failed or not self._is_fatal(logged)):
            if not quiet or logged.rank > RootCauseRank.OWN or logged.error.kind == "process_died":
                self._add(logged)
        elif logged.of_memory:
            self._on_memory_error(logged, quiet)
        elif not quiet or logged.error.kind == "process_died":
            self._on_other_error(logged)

    def on_frames(self, line: Line, frames: list[Frame]) -> None:
        if self.builder and self.failed and not self.is_late(line) and line.source == self.builder.root.line.source:
            self.builder.add_frames(frames)
            self._run_builder.touch()

    def on_dump(self, line: Line) -> None:
        if self.is_late(line):
            return
        if (quoted := self._dump.read(line.text)) and len(self._dump_evidence) < 3:
            self._dump_evidence.append(line.evidence(f"... {quoted} ..."))
        self._step, self._in_serving = self._dump.step(), True
        self.announcement = self.announcement or line
        self._place()

    def on_sign(self, line: Line, sign: lifecycle_lines.Sign) -> None:
        if self._run.stopping:
            return
        if sign != "worker_failing":
            self.dead = True
            self._in_serving = not sign.startswith("start") if self._in_serving is None else self._in_serving
        if sign.endswith("failing"):
            self.announcement = self.announcement or line
        if self.builder:
            self.builder.failure.fatal |= self.dead
            self.builder.failure.stamp = self.builder.failure.stamp or line.any_stamp
            self._place()
        elif sign.endswith("failed") or (self.dead and self.suspect and self.suspect.of_memory):
            self._open(self.suspect or LoggedError(line, line.text, Error("other_error"), RootCauseRank.WRAPPER))

    def on_stop(self, line: Line, reason: str) -> None:
        run, says_why = self._run, reason != lifecycle_lines.ASKED_TO_STOP
        # A scheduler's line may come after the death that it caused.
        died = self.builder if self.builder and self.builder.failure.kind == "process_died" else None
        if died and reason in lifecycle_lines.IMPOSED_STOPS and self._is_soon_after(died, line):
            self.on_server_recovered()
        if self.failed or self.dead:
            run.shown_over = True
        elif not run.stopping or (says_why and run.stop_reason == lifecycle_lines.ASKED_TO_STOP):
            run.stop_reason = reason
            self.suspect = None if says_why and self.suspect and not self.suspect.of_memory else self.suspect
        if says_why or run.stop_reason == reason:
            self._run_builder.event(line, reason, once=True)

    def on_ready(self, line: Line) -> None:
        """The server began to listen, or a script's progress bar was drawn."""
        is_bar, root = run_lines.BATCH in line.text, self.builder.root if self.builder else self.suspect
        self._was_ready, self._runs_batches = True, self._runs_batches or is_bar
        went_on = self._run.serving is False or not (self._run.serving or self.failed)
        if is_bar and root and root.rank == RootCauseRank.MEMORY:
            # A bar that an error cut short is drawn once more at the exit, and Ray's other actors go on for a moment.
            went_on = run_lines.BATCH_DONE in line.text and line.writer in ("", root.line.writer)
        if went_on and not self.dead and self.may_recover:
            self.on_server_recovered()

    def on_other_line(self, line: Line) -> None:
        """A script may say that it tries again."""
        if self.suspect and self._was_caught_by_script(self.suspect) and lifecycle_lines.says_it_retries(line.text):
            self.on_server_recovered()

    def on_answers(self, count: int, read_at: float | None) -> None:
        """Answers prove nothing after the engine's error: a dead or hung server still begins its streams with 200."""
        root = self.builder.root if self.builder else None
        if root is None or self.dead or root.line.origin or lifecycle_lines.in_engine(root.trace.frames):
            return
        if read_at is None or root.line.read_at is None or read_at - root.line.read_at > _OPEN_STREAMS_SECONDS:
            self._answers_since_error += count
        if self._answers_since_error >= ANSWERS_THAT_PROVE_LIFE and self.may_recover:
            self.on_outlived()

    def on_outlived(self) -> None:
        """The server seems to work after its failure."""
        self._outlived = self.builder if self.failed else self._outlived
        self.on_server_recovered()

    def imply(self, line: Line, kind: FailureKind) -> None:
        """A start-up figure that vLLM is about to refuse."""
        if not self.suspect or self.suspect.rank < RootCauseRank.IMPLIED_MEMORY:
            self.suspect = LoggedError(line, line.text, Error(kind), RootCauseRank.IMPLIED_MEMORY)

    def on_server_recovered(self) -> None:
        """The server went on working, so nothing before this ended it."""
        if self.builder and self.builder.root.of_memory:
            self.builder.failure.fatal, self._survived = False, self.builder
        elif self.builder:
            self._run.failures.remove(self.builder.failure)
        elif self.suspect and self.suspect.rank == RootCauseRank.MEMORY and self._runs_batches:
            self._run_builder.note_handled_allocation(self.suspect.line)
        if self.builder:
            self._run_builder.touch()
        self.builder = self.suspect = self.announcement = self._in_serving = None
        self.dead = False
        if self._step or self._dump_evidence:
            self._dump, self._step, self._dump_evidence = Dump(), None, []
        self._traces.mark_stale()

    def finish(self) -> None:
        """No more lines will come: the last error is all there is."""
        run, suspect = self._run, self.suspect
        if suspect and run.serving and (run.stopping or not (self.announcement or _could_end_serving(suspect))):
            suspect = None
        if suspect and _is_only_a_warning(suspect) and not self.announcement and not self.dead:
            self._run_builder.note_handled_allocation(suspect.line)
            suspect = None
        cut_off = self._cut_off()
        for logged in (suspect, cut_off):
            if logged and self.builder and self.failed:
                self._add(logged)
            elif logged:
                self._open(logged)
        self.suspect = None

    def note_end(self, line: Line, text: str) -> None:
        """Keep a line from outside the run that shows it to be over."""
        self._run.end = self._new_failure(line, "process_died", text, fatal=True)
        self._run.end.evidence = [line.evidence(text)]

    def _on_memory_error(self, logged: LoggedError, quiet: bool) -> None:
        if (quiet and logged.error.kind != "shared_memory") or self._was_caught_by_script(logged):
            if not self.suspect or self.suspect.rank < logged.rank or self.suspect.line is logged.line:
                self.suspect = logged
        elif self._is_fatal(logged):
            self._open(logged)
        elif logged.error.kind in _ONLY_AT_START:
            return  # one request's error can only be repeating such words
        elif self._survived and (elapsed(self._survived.clock, logged.line.clock) or 0) <= ONE_FAILURE_SECONDS:
            self.builder = self._survived
            self._add(logged)
        else:
            self._open(logged, fatal=False)

    def _on_other_error(self, logged: LoggedError) -> None:
        run, frames = self._run, logged.trace.frames
        ends_process = lifecycle_lines.ends_process(frames)
        if run.stopping and (run.serving or logged.rank != RootCauseRank.OWN or not ends_process):
            return
        if logged.rank != RootCauseRank.WRAPPER and not self.announcement and not self._is_fatal(logged):
            return
        suspect = self.suspect
        died = logged.error.kind == "process_died"
        # vLLM may call it a death when a script's exit stops the engine. A script that still needs it raises next.
        if died and self.engine_leaves and run.launch.embedded and not self.dead:
            return
        if died or (self.announcement and not self._may_live_on(frames)) or ends_process:
            explains = suspect and (died or suspect.rank > logged.rank or _are_chained(suspect, logged))
            self._open(suspect if suspect and explains else logged)
            self._add(logged)
        elif suspect is None or suspect.rank < logged.rank or suspect.line is logged.line:
            self.suspect = logged

    def _was_caught_by_script(self, logged: LoggedError) -> bool:
        """A script printed the error itself. It is a failure only if the script finishes no batch after it."""
        in_script = (self._runs_batches or self._run.launch.embedded) and not (self.announcement or self.dead)
        printed = logged.line.bare and logged.error.kind == "gpu_allocation"
        return in_script and printed and not lifecycle_lines.ends_process(logged.trace.frames)

    def _is_soon_after(self, builder: FailureBuilder, line: Line) -> bool:
        """Where either line has no time, only the lines between them can show that time has passed."""
        root, clock = builder.root.line, clock_of(line.any_stamp or line.text)
        apart = elapsed(builder.clock, clock if root.stamp and clock else self._run_builder.clock)
        if root.time and line.time and not (root.stamp and clock):
            apart = line.time - root.time
        return abs(apart or 0) <= ONE_FAILURE_SECONDS

    def _may_live_on(self, frames: list[Frame]) -> bool:
        """A worker that fails outside a step, as on a bad LoRA adapter, fails only that call."""
        return bool(self._run.serving and frames and not (self.dead or self._in_serving or frame_hints(frames).serving))

    def _is_fatal(self, logged: LoggedError) -> bool:
        if self.dead or self._run.serving is False or lifecycle_lines.read_sign(logged.text) == "engine_failed":
            return True
        return not lifecycle_lines.fails_one_request(logged.text, logged.line.origin, logged.trace.frames)

    def _new_failure(self, line: Line, kind: FailureKind, text: str, fatal: bool) -> Failure:
        run, failure = self._run, self._run_builder.new_failure(line, kind, text, fatal)
        failure.end = failure.time
        failure.serving, failure.stage = run.serving, None if run.serving else run.stage
        if failure.stamp is None and self.announcement:
            failure.stamp = self.announcement.any_stamp
        if not run.serving and self._may_have_served(line):
            failure.serving = failure.stage = None
        failure.workload = replace(run.stats[-1].workload) if run.stats else None
        failure.figures = replace(self._run_builder.figures)
        return failure

    def _open(self, root: LoggedError, fatal: bool = True) -> None:
        if root.rank == RootCauseRank.WRAPPER and self._lacks_an_error():
            root.error = Error("process_died")
        earlier = self._outlived
        names_no_cause = root.rank < RootCauseRank.OWN or root.error.kind == "process_died"
        if earlier and earlier.root.of_memory and names_no_cause and self._is_soon_after(earlier, root.line):
            self.builder, self.suspect, earlier.failure.fatal = earlier, None, True
            self._add(root)
            return
        failure = self._run_builder.add_failure(self._new_failure(root.line, root.error.kind, root.text, fatal))
        self.builder, self.suspect = FailureBuilder(failure, root), None
        self.builder.clock = self._run_builder.clock if root.line.clock is None else root.line.clock
        if fatal:
            self._run.stop_reason = None
            for trace in self._traces.unfinished():
                self.builder.add_frames(trace.frames)
        self._learn(root)

    def _add(self, logged: LoggedError) -> None:
        if self.builder and logged is not self.builder.root:
            self.builder.add(logged)
            if self.builder.clock is None or logged.rank > RootCauseRank.OWN:
                self.builder.clock = logged.line.clock or self.builder.clock
            self._learn(logged)

    def _learn(self, logged: LoggedError) -> None:
        launch = self._run.launch
        if self.builder and logged.error.kind == self.builder.failure.kind:
            launch.resolved.update(logged.error.settings)
        if logged.error.kind == "gpu_allocation" and ("HIP " in logged.text or "CUDA " in logged.text):
            launch.platform = "rocm" if "HIP " in logged.text else launch.platform or "cuda"
        if holds(logged.text, run_lines.CPU_POOL):
            launch.platform = "cpu"
        by_a_handler = logged.of_memory and lifecycle_lines.is_logged_while_serving(logged.line.origin)
        if by_a_handler and self._in_serving is None:
            self._in_serving = True
        if logged.trace.frames and (launch.engine is None or self._in_serving is None):
            hints = frame_hints(logged.trace.frames)
            launch.engine = launch.engine or hints.engine
            if hints.serving and logged.rank > RootCauseRank.OWN and self._in_serving is None:
                self._in_serving = True
            if hints.serving is False and lifecycle_lines.ends_process(logged.trace.frames):
                self._run.shown_over = True
        self._place()

    def _place(self) -> None:
        """Give the failure what the lines around its errors have told."""
        if self.builder is None:
            return
        failure = self.builder.failure
        # Start-up lines are all that some pastes show of a server that failed hours later.
        if self._in_serving is not None and not (failure.serving and not self._in_serving):
            failure.serving = self._in_serving
        if failure.serving:
            failure.stage = None
        if failure.fatal and (self._in_serving is False or failure.kind in _ONLY_AT_START):
            self._run.shown_over = True
        if self._step or self._dump_evidence:
            failure.step, failure.workload = self._step, self._dump.workload or failure.workload
            for evidence in self._dump_evidence:
                self.builder.quote(evidence)
        self._run_builder.touch()

    def _may_have_served(self, line: Line) -> bool:
        """A script serves without saying so, and a paste may leave out the hours between its start and its error."""
        pool_sized = self._run.stage in ("kv_alloc", "graph_capture", "warmup")
        patience = HEADLESS_QUIET_SECONDS if is_headless(self._run.launch) else _LONGEST_WARM_UP_SECONDS
        long_ago = (elapsed(self._run_builder.stage_clock, line.clock) or 0) > patience
        return self._run_builder.engine_ready or (pool_sized and long_ago)

    def _lacks_an_error(self) -> bool:
        """In a whole log, a failure with no error is a death. In a fragment, the error is elsewhere."""
        return bool(self._run.started or self._run.stats) and not self.announcement and not self._traces.unfinished()

    def _cut_off(self) -> LoggedError | None:
        """A failure whose error line is missing, from the frames or the announcement before it."""
        if self._run.stopping or (self.builder and self.builder.root.of_memory):
            return None
        traces = self._traces.unfinished()
        for trace in traces:
            if trace.innermost and (kind := self._refusal(trace)):
                return LoggedError(
                    trace.innermost, trace.innermost.text, Error(kind), RootCauseRank.IMPLIED_MEMORY, trace
                )
        trace = next(
            (trace for trace in traces if trace.innermost and lifecycle_lines.in_engine(trace.frames)), Trace()
        )
        line = self.announcement or trace.innermost
        if line is None or self.builder:
            return None
        return LoggedError(line, lifecycle_lines.NO_ERROR_LINE, Error("other_error"), RootCauseRank.WRAPPER, trace)

    def _refusal(self, trace: Trace) -> FailureKind | None:
        kind = run_lines.REFUSING_FUNCTIONS.get(trace.frames[-1].function) if trace.frames else None
        pool = self._run.memory.kv_pool_bytes
        return "no_kv_blocks" if kind == "context_too_long" and pool is not None and pool <= 0 else kind


def _was_handled(logged: LoggedError, quiet: bool) -> bool:
    """The words must be the reporter's own: a class's name before them means that it was raised."""
    raised = re.match(r"\s*[\w.]{0,80}Error[:(]", logged.text) is not None
    return (quiet or not raised) and lifecycle_lines.says_recovered(logged.text)


def _is_only_a_warning(logged: LoggedError) -> bool:
    line = logged.line
    caught = bool(line.stamp) and line.level in run_lines.QUIET_LEVELS and logged.rank == RootCauseRank.MEMORY
    return caught and not holds(logged.text, run_lines.FATAL_WARNING)


def _are_chained(first: LoggedError, second: LoggedError) -> bool:
    same_record = (first.line.pid, first.line.origin) == (second.line.pid, second.line.origin)
    return same_record and bool(first.trace.frames)


def _could_end_serving(logged: LoggedError) -> bool:
    return logged.of_memory or lifecycle_lines.in_engine(logged.trace.frames) or holds(logged.text, run_lines.GPU_ERROR)


def _could_be_one(first: Error, second: Error) -> bool:
    if first.kind != second.kind:
        return False
    if not first.allocation or not second.allocation:
        return first.settings == second.settings or not first.settings or not second.settings
    one, other = first.allocation, second.allocation
    return one == other or (one.gpu != other.gpu and one.total_bytes == other.total_bytes)
