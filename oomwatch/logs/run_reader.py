"""Reads the lines of one run, and says when a line belongs to the next."""

from collections.abc import Callable
from enum import Enum, auto
from functools import cached_property

from oomwatch.engine.flags import effective_int
from oomwatch.engine.logs import dump, lifecycle_lines, run_lines, settings, tracebacks
from oomwatch.engine.logs.clock import elapsed
from oomwatch.engine.logs.line import Line
from oomwatch.engine.logs.startup import could_be_of_start
from oomwatch.engine.logs.stats import read_preemption, says_prompt_exceeds_pool
from oomwatch.logs.client_text import ClientText
from oomwatch.logs.episodes import LazyLine, PoolReading
from oomwatch.logs.failures import ONE_FAILURE_SECONDS, FailureWatch
from oomwatch.logs.keys import FailureKeys
from oomwatch.logs.logged_errors import LoggedErrors
from oomwatch.logs.nodes import NodeWatch
from oomwatch.logs.run_builder import RunBuilder
from oomwatch.logs.starts import StartWatch
from oomwatch.logs.traces import OpenTraces
from oomwatch.logs.waits import read_wait_line
from oomwatch.records.machine import Workload
from oomwatch.records.run import StatsLine

# An hour of one engine's lines.
KEPT_STATS = 360


class Outcome(Enum):
    ORDINARY = auto()
    RECOGNISED = auto()
    NEXT_RUN = auto()


class RunReader:
    def __init__(
        self, keys: FailureKeys, on_reading: Callable[[PoolReading], None], traces: OpenTraces | None = None
    ) -> None:
        self.run_builder, self.traces = RunBuilder(keys), traces or OpenTraces()
        self.run = self.run_builder.run
        self.failures = FailureWatch(self.run_builder, self.traces)
        self.starts = StartWatch(self.run_builder, self.failures)
        self.nodes = NodeWatch(self.run_builder, self.failures)
        self._on_reading, self._preemptions = on_reading, 0
        self._errors, self.client_text = LoggedErrors(self.traces), ClientText(self.traces)
        self._row_above = ""
        self._last_stats_clock: float | None = None
        self.last_line: Line | None = None

    def read(self, line: Line) -> Outcome:
        if self.nodes.begins_another(line):
            return Outcome.NEXT_RUN
        is_ready = self.nodes.read(line)
        if line.writer == run_lines.V0_WRITER:
            self.run.launch.engine = "V0"
        elif line.writer.startswith(run_lines.V1_WRITERS):
            self.run.launch.engine = self.run.launch.engine or "V1"
        outcome = self._read_traceback(line) or self._read_report(line) or self._read_start(line)
        if outcome is None:
            outcome = self._read_message(line)
        elif outcome is Outcome.RECOGNISED and not line.bare:
            self._errors.interrupt()
        if outcome is not Outcome.NEXT_RUN:
            if is_ready and not self.failures.failed:
                self.on_work(lambda: line)
            self.last_line = line
            self.run_builder.clock = line.clock if line.stamp else self.run_builder.clock
        return outcome

    def _read_start(self, line: Line) -> Outcome | None:
        if not could_be_of_start(line.text):
            return None
        if self.starts.begins_another(line):
            return Outcome.NEXT_RUN
        if not self.starts.read(line):
            return None
        self._errors.interrupt()
        return Outcome.RECOGNISED

    @property
    def is_quiet(self) -> bool:
        """It serves, and stats lines that show no pressure can change nothing."""
        return bool(self.run.serving) and self.failures.builder is None

    @cached_property
    def _max_num_seqs(self) -> int | None:
        """The start-up lines have all come by the first stats line."""
        return effective_int(self.run.launch, "--max-num-seqs")

    def is_another_servers(self, stats: StatsLine) -> bool:
        return self._outlives_failure(stats) and not self.failures.may_recover

    def _outlives_failure(self, stats: StatsLine) -> bool:
        """Work long after a failure: the server recovered, or it is another one."""
        builder = self.failures.builder
        working = bool(stats.generated_tokens_per_second or stats.prompt_tokens_per_second)
        return working and builder is not None and (elapsed(builder.clock, stats.clock) or 0) > ONE_FAILURE_SECONDS / 2

    def _may_count_earlier_tokens(self, stats: StatsLine) -> bool:
        """The first stats line after a death averages over the time before it too."""
        died_at = self.failures.builder.clock if self.failures.builder and self.failures.dead else None
        is_first = (elapsed(died_at, self._last_stats_clock) or 0) <= 0
        return died_at is not None and is_first and (elapsed(died_at, stats.clock) or 0) < ONE_FAILURE_SECONDS

    def on_stats(self, stats: StatsLine, line: LazyLine) -> None:
        if self._outlives_failure(stats) and not self._may_count_earlier_tokens(stats):
            self.failures.on_outlived()
        self._last_stats_clock = stats.clock
        self.on_work(line, proves_running=not self.failures.failed)
        if not self.failures.failed:
            self.keep_stats([stats], line)

    def keep_stats(self, lines: list[StatsLine], line: LazyLine | None = None) -> None:
        """Without `line`, none of them shows pressure."""
        for stats in lines:
            self._on_reading(
                PoolReading(stats.engine, stats.workload, None, stats.clock, line, stats, self._max_num_seqs)
            )
        self.run.stats += lines
        del self.run.stats[:-KEPT_STATS]
        self.run_builder.clock = lines[-1].clock if lines else self.run_builder.clock
        self.run_builder.touch()

    def on_work(self, line: LazyLine | None, proves_running: bool = False) -> None:
        """A line that only a serving engine prints."""
        failures = self.failures
        if failures.failed:
            failure = failures.builder.failure if failures.builder else None
            if failure and failure.serving is None:
                failure.serving, failure.stage = True, None
                self.run_builder.touch()
            return
        if proves_running and not failures.dead:
            failures.on_server_recovered()
        if not self.run.serving:
            if line and self.run.started:
                self.run.served = self.run_builder.event(line(), "Serving")
            self.run.serving = True
            self.run_builder.touch()

    def on_client_text(self, line: Line, of_a_request: bool) -> None:
        """Of such a line, only that it was written tells anything."""
        self._errors.interrupt()
        if of_a_request or line.text.startswith(run_lines.REQUEST_BEGINS):
            self.on_work(None)
        elif lifecycle_lines.INFERENCE_ANSWERED.search(line.text, 0, 2000):
            self.on_answers(1, line.read_at)
        elif self.run.serving is None and lifecycle_lines.PROBE_ANSWERED.search(line.text, 0, 2000):
            self.on_work(None)

    def on_answers(self, count: int, read_at: float | None) -> None:
        self.failures.on_answers(count, read_at)
        self.on_work(None, proves_running=True)

    def _read_traceback(self, line: Line) -> Outcome | None:
        text = line.text
        frames = tracebacks.frames_in(tracebacks.join_rows(self._row_above, text) or text)
        self._row_above = "" if frames and frames[-1].function else text
        header = tracebacks.is_header(text)
        if header and text.lstrip(" +|╭─-").startswith(("Traceback", "Exception Group")):
            above = self._errors.above()
            handled = line.level not in ("ERROR", "CRITICAL") and line.level and lifecycle_lines.says_recovered(above)
            self.traces.begin(line, bool(handled) or above.startswith(run_lines.IGNORED_ERROR))
        elif not frames:
            return None
        self._errors.interrupt()
        if frames:
            self.traces.extend(line, frames)
            self.failures.on_frames(line, frames)
            if rest := tracebacks.after_frames(text):
                line.text = rest
                return self._read_message(line)
        return Outcome.RECOGNISED

    def _read_report(self, line: Line) -> Outcome | None:
        text = line.text
        if (so_far := read_preemption(text)) is not None or says_prompt_exceeds_pool(text):
            self.on_work(lambda: line)
            self.run.launch.engine = "V0"
            if not self.failures.failed:
                self._on_pool_warning(line, so_far)
        elif text.startswith(run_lines.ENCODER_PROFILE) and run_lines.ENCODER_DECODER_MODULE in line.origin:
            self.run_builder.figures.profiles_encoder = True
        elif line.level != "DEBUG" and dump.is_dump(text, line.origin):
            settings.read_config(text, self.run.launch)
            self.failures.on_dump(line)
            self._errors.interrupt()
        elif event := run_lines.read_event(text):
            self.run_builder.event(line, event)
        elif self.failures.failed or not read_wait_line(line, self.run_builder):
            return None
        return Outcome.RECOGNISED

    def _on_pool_warning(self, line: Line, preemptions: int | None) -> None:
        if preemptions is not None:
            new, self._preemptions = max(1, preemptions - self._preemptions), preemptions
            self._on_reading(PoolReading("", Workload(preemptions=new), None, line.clock, lambda: line))
        # The pool stays the same size, so the prompts that it turns away are one failure.
        elif not any(each.kind == "context_too_long" for each in self.run.failures):
            failure = self.run_builder.new_failure(line, "context_too_long", line.text, fatal=False)
            failure.serving, failure.end, failure.evidence = True, failure.time, [line.evidence()]
            self.run_builder.add_failure(failure)

    def _read_message(self, line: Line) -> Outcome:
        text = line.text[:2000]
        method = tracebacks.named_method(text)
        if method:
            self.traces.extend(line, [method])
            self.failures.on_frames(line, [method])
        text = "" if tracebacks.is_source_code(text) else text
        sign = lifecycle_lines.read_sign(text)
        # A terminal echoes ^C in front of the next line's prefix.
        stop = lifecycle_lines.read_stop(line.prefix if line.prefix.startswith("^C") else text)
        logged = self._errors.read(line)
        if logged and self.failures.is_another_failure(logged):
            self.traces.put_back(line, logged.trace)
            return Outcome.NEXT_RUN
        if sign == "ready" and self.failures.failed and self.failures.dead and self.failures.is_late(line):
            return Outcome.NEXT_RUN
        if logged:
            self.failures.on_error(logged)
        if sign == "ready":
            self.failures.on_ready(line)
            self.on_work(lambda: line)
        elif sign == "leaving":
            self.failures.engine_leaves = True
        # vLLM says at ERROR that it fails, so a quieter line only quotes that.
        elif sign and not (line.stamp and line.level in run_lines.QUIET_LEVELS):
            self.failures.on_sign(line, sign)
        elif stop and not (line.stamp and line.level == "WARNING"):
            self.failures.on_stop(line, stop)
        elif not logged and line.bare:
            self.failures.on_other_line(line)
        return Outcome.RECOGNISED if sign or stop or logged or method else Outcome.ORDINARY
