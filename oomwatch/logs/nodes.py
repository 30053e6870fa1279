"""Follows which node of a replica a run is of, and whether that node has lost its leader."""

from oomwatch.engine.flags import effective
from oomwatch.engine.logs import node_lines, run_lines, startup
from oomwatch.engine.logs.clock import clock_of, elapsed
from oomwatch.engine.logs.lifecycle_lines import ASKED_TO_STOP
from oomwatch.engine.logs.line import Line
from oomwatch.engine.logs.run_lines import holds
from oomwatch.engine.replica import FIRST_ENGINE, HEADLESS, LOCAL_ENGINES, NODE_RANK
from oomwatch.engine.steps import engine_named_in
from oomwatch.engine.version import parse_version
from oomwatch.logs.failures import FailureWatch
from oomwatch.logs.run_builder import RunBuilder
from oomwatch.records.launch import UNREADABLE

# The nodes of a replica are stopped together, but not at the same moment.
JOINT_STOP_SECONDS = 15
# The clocks of nodes whose lines are mixed in one log differ by less than this.
_SKEW_SECONDS = 3


class NodeWatch:
    def __init__(self, run_builder: RunBuilder, failures: FailureWatch) -> None:
        self._run_builder, self._run, self._failures = run_builder, run_builder.run, failures
        self._source: str | None = None
        self._latest_clock: float | None = None
        self._is_leaving = False

    @property
    def is_headless(self) -> bool:
        return HEADLESS in self._run.launch.resolved

    def begins_another(self, line: Line) -> bool:
        """Whether the line is of a headless node's next start, or of the log of another node."""
        text = line.text
        if self.is_headless and startup.read_milestone(text) in ("banner", "arguments"):
            return True
        if not node_lines.could_be_of_node(text) or line.writer.startswith(run_lines.V1_WRITERS):
            return False
        shown = node_lines.read_node(text)
        if self.is_headless:
            return bool(shown) or holds(text, node_lines.FIRST_OF_START)
        goes_back = (elapsed(line.clock, self._latest_clock) or 0) > _SKEW_SECONDS
        is_apart = goes_back or line.source != self._source or self._failures.failed or self._run.stopping
        return is_apart and self._is_of_another_node(shown)

    def read(self, line: Line) -> bool:
        """Return whether the line ends a headless node's start."""
        self._source = self._source or line.source
        if line.stamp and (elapsed(self._latest_clock, line.clock) or 0) >= 0:
            self._latest_clock = line.clock
        resolved = self._run.launch.resolved
        if LOCAL_ENGINES in resolved and (engine := engine_named_in(line.writer)) is not None:
            # Only the names of its engines tell where a node's share begins.
            resolved[FIRST_ENGINE] = str(min(engine, int(resolved.get(FIRST_ENGINE, engine))))
        if not node_lines.could_be_of_node(line.text):
            return False
        if shown := node_lines.read_node(line.text):
            self._on_flags(line, shown)
        elif node_lines.lost_the_store(line.text):
            self._on_store_lost(line)
        elif holds(line.text, node_lines.LEAVING):
            self._on_leaving(line)
        elif self.is_headless:
            self._read_end(line)
        return self.is_headless and holds(line.text, node_lines.LAST_OF_START)

    def _is_of_another_node(self, shown: dict[str, str]) -> bool:
        known = effective(self._run.launch, NODE_RANK) or "0"
        return self._run.is_server and (HEADLESS in shown or shown.get(NODE_RANK, known) != known)

    def _on_flags(self, line: Line, shown: dict[str, str]) -> None:
        run = self._run
        # Where one log mixes the lines of several nodes, it is of none of them.
        run.launch.resolved |= {NODE_RANK: UNREADABLE} if self._is_of_another_node(shown) else shown
        if self.is_headless:
            run.launch.version = node_lines.read_version(line.text) or run.launch.version
            run.started = run.started or self._run_builder.event(line, "Started")
            run.stage, run.serving = run.stage or "init", False
        self._run_builder.touch()

    def _on_store_lost(self, line: Line) -> None:
        run = self._run
        if run.lost_leader or self._is_leaving or run.stopping or self._failures.failed:
            return
        run.lost_leader = lost = self._run_builder.new_failure(line, "other_error", line.text, fatal=True)
        lost.stamp, lost.end = lost.stamp or node_lines.torch_stamp(line.text), lost.time
        # An older worker prints no line when it is ready.
        if run.serving or run.stage in ("init", "weights"):
            lost.serving, lost.stage = run.serving, None if run.serving else run.stage
        lost.evidence = [line.evidence()]
        self._run_builder.touch()

    def _read_end(self, line: Line) -> None:
        version = parse_version(self._run.launch.version)
        tells_of_a_stop = version is not None and version in node_lines.TELLS_OF_A_STOP
        if node_lines.TOLD_TO_STOP in line.text:
            self._on_leaving(line)
            self._failures.on_stop(line, ASKED_TO_STOP)
        elif line.text == node_lines.ENGINES_ENDED and tells_of_a_stop and not self._run.lost_leader:
            self._failures.on_sign(line, "engine_failed" if self._run.serving else "start_failed")

    def _on_leaving(self, line: Line) -> None:
        lost, self._is_leaving = self._run.lost_leader, True
        seconds = elapsed(clock_of(lost.stamp), line.clock) if lost else None
        if seconds is not None and seconds < JOINT_STOP_SECONDS:
            self._run.lost_leader = None
            self._run_builder.touch()
