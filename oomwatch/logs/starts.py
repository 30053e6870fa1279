"""Follows a run's start-up lines, and tells a new start from the repeats of other ranks and files."""

from oomwatch.engine.logs import run_lines, settings, startup
from oomwatch.engine.logs.clock import clock_of, elapsed
from oomwatch.engine.logs.line import Line
from oomwatch.engine.logs.run_lines import holds
from oomwatch.engine.logs.startup import MILESTONES, Milestone, Reading
from oomwatch.engine.version import parse_version
from oomwatch.logs.failures import FailureWatch
from oomwatch.logs.run_builder import RunBuilder
from oomwatch.records.launch import Launch
from oomwatch.records.units import format_bytes
from oomwatch.records.vocabulary import STAGES, Stage

_MAX_WRITERS = 1000
_DAY_SECONDS = 86400
_STAGE_EVENTS: dict[Stage, str] = {
    "weights": "Loading the weights",
    "profile": "Profiling memory",
    "kv_alloc": "Sizing the KV pool",
    "graph_capture": "Capturing CUDA graphs",
    "warmup": "Warming up",
}


class StartWatch:
    def __init__(self, run_builder: RunBuilder, failures: FailureWatch) -> None:
        self._run_builder, self._run, self._failures = run_builder, run_builder.run, failures
        self._furthest = -1
        # Who printed which milestone in the file being read.
        self._printed: set[tuple[Milestone, str]] = set()
        # Where the clock stood when the file before ended. Lines up to then are other ranks' or nodes' accounts.
        self._read_until: float | None = None
        self._saw_stage_first = False

    def begin_file(self) -> None:
        self._printed.clear()
        self._read_until = self._run_builder.clock

    def begins_another(self, line: Line) -> bool:
        milestone = startup.read_milestone(line.text)
        if milestone is None:
            return False
        run, failures = self._run, self._failures
        ended = failures.failed or run.stopping
        if (milestone, line.writer) in self._printed:
            # A draft model is loaded by the process that loaded the first, and Ray's actors share a name.
            if milestone == "load":
                return ended and (failures.dead or failures.is_late(line))
            return ended or bool(run.serving or failures.suspect) or run.stage not in (None, "init")
        if milestone != "load" and self._is_of_another_start(line):
            return True
        if self._was_printed_earlier(line):
            return False
        if milestone == "load":
            return ended and self._furthest < 0 and failures.is_late(line)
        goes_back = self._furthest < 0 or MILESTONES.index(milestone) < self._furthest or not self._printed
        return bool(run.serving) or (ended and goes_back) or (not self._printed and self._furthest >= 0)

    def read(self, line: Line) -> bool:
        text, launch = line.text, self._run.launch
        milestone = startup.read_milestone(text)
        if milestone == "arguments" and not settings.read_arguments(text, launch):
            milestone = None
        if milestone == "engine":
            settings.read_config(text, launch)
        identity = startup.read_identity(text, launch)
        reading = None if milestone in ("arguments", "engine") else startup.read_startup(text)
        if milestone:
            self._on_milestone(line, milestone)
        if reading:
            self._on_reading(line, reading)
        if milestone or identity or reading:
            self._run_builder.touch()
        return bool(milestone or identity or reading)

    def _is_of_another_start(self, line: Line) -> bool:
        """Another file may tell the same start, but not with another model or version, nor on another day."""
        started, launch = self._run.started, self._run.launch
        if self._read_until is None or not started:
            return False
        if not self._printed and (elapsed(line.clock, clock_of(started.stamp)) or 0) > _DAY_SECONDS:
            return True
        other = Launch()
        startup.read_identity(line.text, other)
        settings.read_arguments(line.text, other)
        settings.read_config(line.text, other)
        versions = {parse_version(each.version) for each in (launch, other)}
        return len({launch.model, other.model} - {None}) > 1 or len(versions - {None}) > 1

    def _was_printed_earlier(self, line: Line) -> bool:
        """A paste may show the error first, and another file may tell the same start."""
        builder = self._failures.builder
        until = builder.clock if builder and not self._run.started else self._read_until
        before = elapsed(line.clock, until)
        return before is not None and before >= 0

    def _on_milestone(self, line: Line, milestone: Milestone) -> None:
        if len(self._printed) < _MAX_WRITERS:
            self._printed.add((milestone, line.writer))
        self._furthest = max(self._furthest, MILESTONES.index(milestone))
        self._run.is_server |= milestone == "banner"
        self._run.launch.embedded &= not self._run.is_server
        if not self._run.started and milestone != "load":
            self._run.started = self._run_builder.event(line, "Started")
        self._enter(line, "init")

    def _on_reading(self, line: Line, reading: Reading) -> None:
        run, run_builder, figures = self._run, self._run_builder, reading.figures
        run.launch.resolved.update(reading.settings)
        if startup.apply_figures(figures, run.memory):
            run_builder.quote_figures(line)
        if "multimodal_tokens" in figures:
            run_builder.figures.multimodal_tokens = int(figures["multimodal_tokens"])
        run.compiled |= holds(line.text, run_lines.COMPILED)
        if holds(line.text, run_lines.CPU_POOL):
            run.launch.platform = "cpu"
        run.launch.engine = run.launch.engine or startup.engine_of(line.text)
        # V0 has nothing left to do once its graphs are captured.
        is_last_step = (reading.stage, run.launch.engine) == ("warmup", "V0")
        run_builder.engine_ready |= is_last_step or holds(line.text, run_lines.ENGINE_READY)
        if reading.stage:
            # Some releases capture graphs once within the profile, before they size the pool.
            back = holds(line.text, run_lines.POOL_SIZED) and not line.writer.startswith(run_lines.RAY_WRITER)
            self._enter(line, reading.stage, back)
        if "weights_bytes" in figures:
            run_builder.event(line, f"Weights loaded: {format_bytes(run.memory.weights_bytes or 0)}", once=True)
        if not run.serving and not self._failures.builder:
            self._imply_refusal(line, figures)

    def _imply_refusal(self, line: Line, figures: dict[str, float]) -> None:
        # A model without attention has no blocks of either kind.
        if "--num-gpu-blocks-override" in self._run.launch.flags or holds(line.text, run_lines.NO_ATTENTION):
            return
        if figures.get("kv_pool_bytes", 0) < 0 or figures.get("kv_blocks") == 0:
            self._failures.imply(line, "no_kv_blocks")
        elif 0 < figures.get("max_concurrency", 1) < 1 and self._run.launch.engine == "V0":
            self._failures.imply(line, "context_too_long")

    def _enter(self, line: Line, stage: Stage, back: bool = False) -> None:
        run, failures = self._run, self._failures
        if run.serving or (run.stage and STAGES.index(stage) <= STAGES.index(run.stage) and not back):
            return
        if failures.builder:
            # Other ranks go on for a moment. But where the paste put the error first, these lines came before it.
            failure = failures.builder.failure
            quoted_first = failures.builder.clock is None and not self._saw_stage_first
            if not failure.serving and (quoted_first or (elapsed(line.clock, failures.builder.clock) or 0) > 0):
                failure.stage = run.stage = stage
            return
        implied = failures.suspect and failures.suspect.of_memory and stage == "kv_alloc"
        if not failures.dead and not implied and not failures.announcement:
            failures.on_server_recovered()
        run.stage, run.serving, self._saw_stage_first = stage, False, True
        self._run_builder.stage_clock = line.clock
        if stage in _STAGE_EVENTS:
            self._run_builder.event(line, _STAGE_EVENTS[stage], once=True)
