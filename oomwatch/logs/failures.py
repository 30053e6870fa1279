"""Decides which errors ended a run. The others were handled, or failed a single request."""

import re
from dataclasses import replace

from oomwatch.engine.frames import has_function, locate
from oomwatch.engine.logs import lifecycle_lines
from oomwatch.engine.logs.clock import elapsed
from oomwatch.engine.logs.dump import Dump
from oomwatch.engine.logs.errors import Error
from oomwatch.engine.logs.line import Line
from oomwatch.logs.failure_builder import Draft, Statement, Weight
from oomwatch.logs.run_builder import Journal
from oomwatch.logs.traces import OpenTraces, Trace
from oomwatch.records.failure import Evidence, FailedStep, FailureKind, Frame

# The errors of one failure follow each other more closely than this. Timeouts in other ranks may not.
ONE_FAILURE_SECONDS = 60
HANDLED = "An allocation failed, and the error was handled"
_LONGEST_WARM_UP_SECONDS = 1800
_GPU_ERROR = re.compile(r"CUDA|HIP|NCCL|CUBLAS|Triton")
_ONLY_AT_START = ("no_kv_blocks", "context_too_long", "free_memory_check", "state_cache", "profiling_disturbed")
_KV_CHECKS = ("check_enough_kv_cache_memory", "_check_enough_kv_cache_memory", "raise_if_cache_size_invalid")


class FailureWatch:
    def __init__(self, journal: Journal, traces: OpenTraces) -> None:
        self._journal, self._run, self._traces = journal, journal.run, traces
        self.draft: Draft | None = None
        # An error that will be the cause if the server turns out to have died.
        self.suspect: Statement | None = None
        # vLLM said that it has failed, in words that it uses only when it can't go on.
        self.dead = False
        # Requests that run out of memory one after another are one failure.
        self._survived: Draft | None = None
        self._announcement: Line | None = None
        self._in_serving: bool | None = None
        self._dump = Dump()
        self._step: FailedStep | None = None
        self._dump_evidence: list[Evidence] = []

    @property
    def failed(self) -> bool:
        return self.draft is not None and self.draft.failure.fatal

    @property
    def announced(self) -> bool:
        return self._announcement is not None

    def is_late(self, line: Line) -> bool:
        return self.draft is not None and (elapsed(self.draft.clock, line.clock) or 0) > ONE_FAILURE_SECONDS

    def is_another_failure(self, statement: Statement) -> bool:
        """Where the log doesn't show the start between them."""
        draft = self.draft
        if draft is None or not self.failed or statement.weight < Weight.MEMORY:
            return False
        root, line = draft.root, statement.line
        if line.source != root.line.source and (line.clock is None or draft.clock is None):
            return root.weight == Weight.MEMORY and not _could_be_one(root.error, statement.error)
        # A dead engine that is kept alive repeats its last error for every request.
        repeated = statement.error.allocation in (None, root.error.allocation) and draft.failure.serving is not False
        apart = abs(elapsed(draft.clock, line.clock) or 0) > ONE_FAILURE_SECONDS
        return apart and not (repeated and statement.error.kind == root.error.kind)

    def on_statement(self, statement: Statement) -> None:
        line, trace = statement.line, statement.trace
        quiet = line.level in ("DEBUG", "INFO", "WARNING") and statement.weight != Weight.HOST_KILL
        handled = trace.recovered or (
            (quiet or not trace.frames) and statement.weight == Weight.MEMORY and _was_handled(statement, quiet)
        )
        if handled or "Exception ignored" in statement.text:
            if statement.of_memory:
                self._journal.event(line, HANDLED, once=True)
        elif self.draft and (self.failed or not self._is_fatal(statement)):
            if not quiet or statement.weight > Weight.OWN or statement.error.kind == "process_died":
                self._add(statement)
        elif statement.of_memory:
            self._on_memory_error(statement, quiet)
        elif not quiet or statement.error.kind == "process_died":
            self._on_other_error(statement)

    def on_frames(self, line: Line, frames: list[Frame]) -> None:
        if self.draft and self.failed and not self.is_late(line) and line.source == self.draft.root.line.source:
            self.draft.add_frames(frames)
            self._journal.touch()

    def on_dump(self, line: Line) -> None:
        if self.is_late(line):
            return
        if (quoted := self._dump.read(line.text)) and len(self._dump_evidence) < 3:
            self._dump_evidence.append(line.evidence(f"... {quoted} ..."))
        self._step, self._in_serving = self._dump.step(), True
        self._announcement = self._announcement or line
        self._place()

    def on_sign(self, line: Line, sign: lifecycle_lines.Sign) -> None:
        if self._run.stopping:
            return
        if sign != "worker_failing":
            self.dead = True
            self._in_serving = not sign.startswith("start") if self._in_serving is None else self._in_serving
        if sign.endswith("failing"):
            self._announcement = self._announcement or line
        if self.draft:
            self.draft.failure.fatal |= self.dead
            self.draft.failure.stamp = self.draft.failure.stamp or line.any_stamp
            self._place()
        elif sign.endswith("failed") or (self.dead and self.suspect and self.suspect.of_memory):
            self._open(self.suspect or Statement(line, line.text, Error("other_error"), Weight.WRAPPER))

    def imply(self, line: Line, kind: FailureKind) -> None:
        """A start-up figure that vLLM is about to refuse."""
        if not self.suspect or self.suspect.weight < Weight.IMPLIED_MEMORY:
            self.suspect = Statement(line, line.text, Error(kind), Weight.IMPLIED_MEMORY)

    def on_life(self) -> None:
        """The server went on working, so nothing before this ended it."""
        if self.draft and self.draft.root.of_memory:
            self.draft.failure.fatal, self._survived = False, self.draft
        elif self.draft:
            self._run.failures.remove(self.draft.failure)
        if self.draft:
            self._journal.touch()
        self.draft = self.suspect = self._announcement = self._in_serving = None
        if self._step or self._dump_evidence:
            self._dump, self._step, self._dump_evidence = Dump(), None, []
        self._traces.mark_stale()

    def finish(self) -> None:
        """No more lines will come: the last error is all there is."""
        suspect = self.suspect
        if suspect and self._run.serving and not self._announcement and not _could_end_serving(suspect):
            suspect = None
        if suspect and self._run.stopping and self._run.serving:
            suspect = None
        if suspect and _is_only_a_warning(suspect) and not self._announcement and not self.dead:
            self._journal.event(suspect.line, HANDLED, once=True)
            suspect = None
        cut_off = self._cut_off()
        for statement in (suspect, cut_off):
            if statement and self.draft and self.failed:
                self._add(statement)
            elif statement:
                self._open(statement)
        self.suspect = None

    def add_outside(self, statement: Statement) -> None:
        """What the kernel or Kubernetes says of the run's end."""
        if self.failed:
            self._add(statement)
        else:
            self._open(statement)

    def _on_memory_error(self, statement: Statement, quiet: bool) -> None:
        if quiet and statement.error.kind != "shared_memory":
            if not self.suspect or self.suspect.weight < statement.weight or self.suspect.line is statement.line:
                self.suspect = statement
        elif self._is_fatal(statement):
            self._open(statement)
        elif statement.error.kind in _ONLY_AT_START:
            return  # one request's error can only be repeating such words
        elif self._survived and (elapsed(self._survived.clock, statement.line.clock) or 0) <= ONE_FAILURE_SECONDS:
            self.draft = self._survived
            self._add(statement)
        else:
            self._open(statement, fatal=False)

    def _on_other_error(self, statement: Statement) -> None:
        run, frames = self._run, statement.trace.frames
        if run.stopping and (run.serving or statement.weight != Weight.OWN or not lifecycle_lines.ends_process(frames)):
            return
        if statement.weight != Weight.WRAPPER and not self._announcement and not self._is_fatal(statement):
            return
        suspect = self.suspect
        died = statement.error.kind == "process_died"
        if died or (self._announcement and not self._may_live_on(frames)) or lifecycle_lines.ends_process(frames):
            explains = suspect and (died or suspect.weight > statement.weight or _are_chained(suspect, statement))
            self._open(suspect if suspect and explains else statement)
            self._add(statement)
        elif suspect is None or suspect.weight < statement.weight or suspect.line is statement.line:
            self.suspect = statement

    def _may_live_on(self, frames: list[Frame]) -> bool:
        """A worker that fails outside a step, as on a bad LoRA adapter, fails only that call."""
        return bool(self._run.serving and frames and not (self.dead or self._in_serving or locate(frames).serving))

    def _is_fatal(self, statement: Statement) -> bool:
        if self.dead or self._run.serving is False or lifecycle_lines.read_sign(statement.text) == "engine_failed":
            return True
        return not lifecycle_lines.fails_one_request(statement.text, statement.line.origin, statement.trace.frames)

    def _open(self, root: Statement, fatal: bool = True) -> None:
        run = self._run
        if root.weight == Weight.WRAPPER and self._died_silently():
            root.error = Error("process_died")
        failure = self._journal.new_failure(root.line, root.error.kind, root.text, fatal)
        failure.end = failure.time
        failure.serving, failure.stage = run.serving, None if run.serving else run.stage
        if failure.stamp is None and self._announcement:
            failure.stamp = self._announcement.any_stamp
        if not run.serving and self._may_have_served(root.line):
            failure.serving = failure.stage = None
        failure.workload = replace(run.stats[-1].workload) if run.stats else None
        failure.figures.multimodal_tokens = self._journal.multimodal_tokens
        failure.figures.profiles_encoder = self._journal.profiles_encoder
        self.draft, self.suspect = Draft(failure, root), None
        self.draft.clock = self._journal.clock if root.line.clock is None else root.line.clock
        if fatal:
            run.stopping = False
            for trace in self._traces.unfinished():
                self.draft.add_frames(trace.frames)
        self._learn(root)

    def _add(self, statement: Statement) -> None:
        if self.draft and statement is not self.draft.root:
            self.draft.add(statement)
            if self.draft.clock is None or statement.weight > Weight.OWN:
                self.draft.clock = statement.line.clock or self.draft.clock
            self._learn(statement)

    def _learn(self, statement: Statement) -> None:
        launch = self._run.launch
        if self.draft and statement.error.kind == self.draft.failure.kind:
            launch.resolved.update(statement.error.settings)
        if statement.error.kind == "gpu_allocation" and ("HIP " in statement.text or "CUDA " in statement.text):
            launch.platform = "rocm" if "HIP " in statement.text else launch.platform or "cuda"
        if (
            self._in_serving is None
            and statement.of_memory
            and lifecycle_lines.is_logged_while_serving(statement.line.origin)
        ):
            self._in_serving = True
        if statement.trace.frames and (launch.engine is None or self._in_serving is None):
            site = locate(statement.trace.frames)
            launch.engine = launch.engine or site.engine
            if site.serving and statement.weight > Weight.OWN and self._in_serving is None:
                self._in_serving = True
        self._place()

    def _place(self) -> None:
        """Give the failure what the lines around its errors have told."""
        if self.draft is None:
            return
        failure = self.draft.failure
        # Start-up lines are all that some pastes show of a server that failed hours later.
        if self._in_serving is not None and not (failure.serving and not self._in_serving):
            failure.serving = self._in_serving
        if failure.serving:
            failure.stage = None
        if self._step or self._dump_evidence:
            failure.step, failure.workload = self._step, self._dump.workload or failure.workload
            for evidence in self._dump_evidence:
                self.draft.quote(evidence)
        self._journal.touch()

    def _may_have_served(self, line: Line) -> bool:
        """A script serves without saying so, and a paste may leave out the hours between its start and its error."""
        pool_sized = self._run.stage in ("kv_alloc", "graph_capture", "warmup")
        long_ago = (elapsed(self._journal.stage_clock, line.clock) or 0) > _LONGEST_WARM_UP_SECONDS
        return self._journal.engine_ready or (pool_sized and long_ago)

    def _died_silently(self) -> bool:
        """In a whole log, a failure with no error is a death. In a fragment, the error is elsewhere."""
        return (self._journal.started or bool(self._run.stats)) and not self.announced and not self._traces.unfinished()

    def _cut_off(self) -> Statement | None:
        """A failure whose error line is missing, from the frames or the announcement before it."""
        if self._run.stopping or (self.draft and self.draft.root.of_memory):
            return None
        traces = self._traces.unfinished()
        for trace in traces:
            if trace.innermost and (kind := self._refusal(trace)):
                return Statement(trace.innermost, trace.innermost.text, Error(kind), Weight.IMPLIED_MEMORY, trace)
        trace = next(
            (trace for trace in traces if trace.innermost and lifecycle_lines.in_engine(trace.frames)), Trace()
        )
        line = self._announcement or trace.innermost
        if line is None or self.draft:
            return None
        return Statement(line, lifecycle_lines.NO_ERROR_LINE, Error("other_error"), Weight.WRAPPER, trace)

    def _refusal(self, trace: Trace) -> FailureKind | None:
        """These functions raise nothing else."""
        innermost, pool = trace.frames[-1:], self._run.memory.kv_pool_bytes
        if has_function(innermost, *_KV_CHECKS):
            return "no_kv_blocks" if pool is not None and pool <= 0 else "context_too_long"
        return "free_memory_check" if has_function(innermost, "request_memory") else None


def _was_handled(statement: Statement, quiet: bool) -> bool:
    """The words must be the reporter's own: a class's name before them means that it was raised."""
    raised = re.match(r"\s*[\w.]{0,80}Error[:(]", statement.text) is not None
    return (quiet or not raised) and lifecycle_lines.says_recovered(statement.text)


def _is_only_a_warning(statement: Statement) -> bool:
    """vLLM logs below ERROR what it has caught. V0 alone warns, of a failed step, that it can't save the input."""
    line = statement.line
    caught = bool(line.stamp) and line.level in ("DEBUG", "INFO", "WARNING") and statement.weight == Weight.MEMORY
    return caught and "failed execution" not in statement.text


def _are_chained(first: Statement, second: Statement) -> bool:
    same_record = (first.line.pid, first.line.origin) == (second.line.pid, second.line.origin)
    return same_record and bool(first.trace.frames)


def _could_end_serving(statement: Statement) -> bool:
    return (
        statement.of_memory
        or lifecycle_lines.in_engine(statement.trace.frames)
        or bool(_GPU_ERROR.search(statement.text))
    )


def _could_be_one(first: Error, second: Error) -> bool:
    if first.kind != second.kind:
        return False
    if not first.allocation or not second.allocation:
        return first.settings == second.settings or not first.settings or not second.settings
    one, other = first.allocation, second.allocation
    return one == other or (one.gpu != other.gpu and one.total_bytes == other.total_bytes)
