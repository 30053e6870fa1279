"""A stall as a log alone shows it.

vLLM logs one stats line without tokens and then no more, also in a long prefill. But there the pool grows. So the sign
is a line without tokens whose figures are those of the line before it.
"""

from dataclasses import replace

from oomwatch.engine import steps
from oomwatch.engine.logs.clock import elapsed
from oomwatch.engine.replica import replica_of
from oomwatch.logs.waits import LATE_SECONDS
from oomwatch.records.run import Run, StatsLine
from oomwatch.records.stall import Stall, WaitNotice
from oomwatch.tracking.progress import engine_number
from oomwatch.tracking.serving import STATS_LINE_SECONDS

# A kill may come before the warning: Kubernetes gives up after three failed probes, which span 20 s by default.
SHORTEST_REPORTED_SECONDS = 20


def frozen_lines(run: Run) -> dict[int, tuple[StatsLine, StatsLine]]:
    """Return the first and the last of the lines that show no step, for each engine whose log ends in such lines."""
    frozen: dict[int, tuple[StatsLine, StatsLine]] = {}
    for engine, (last, *earlier) in _newest_first(run).items():
        later = last
        for line in earlier if last.workload.running and last.workload.kv_usage is not None else []:
            follows = (elapsed(line.clock, later.clock) or 0) < STATS_LINE_SECONDS + LATE_SECONDS
            if not (follows and _lacks_tokens(later) and replace(line.workload, preemptions=None) == later.workload):
                break
            frozen[engine], later = (line, last), line
    return frozen


def standing_notice(run: Run) -> WaitNotice | None:
    """Return the latest notice of a wait, unless that engine has worked since."""
    notice = run.wait_notice
    if notice is None or run.paused or steps.says_it_waits_when_idle(run.launch):
        return None
    lines = _newest_first(run).get(notice.engine, [])
    worked = any(not _lacks_tokens(line) and (elapsed(notice.clock, line.clock) or 0) > 0 for line in lines)
    return None if worked else notice


def stall_until(run: Run, clock: float | None) -> Stall | None:
    """Return the stall that lasted until `clock`, on the log's own clock. None stands for the log's end."""
    frozen, notice = {} if run.paused else frozen_lines(run), standing_notice(run)
    since_notice = (elapsed(notice.clock, clock) or 0) if notice else 0
    # Without stats lines or a clock, nothing tells whether hours of work followed the notice.
    undated = notice and notice.clock is not None and clock is None and not run.stats
    if notice and (undated or not 0 <= since_notice <= notice.every_seconds + LATE_SECONDS):
        notice = None
    doubtful = steps.gauges_may_outlive_aborts(run.launch) or steps.may_show_no_step_for_minutes(run.launch)
    if notice is None and (doubtful or not frozen):
        return None
    seconds = [elapsed(first.clock, last.clock if clock is None else clock) or 0 for first, last in frozen.values()]
    stall = Stall(
        max([*seconds, notice.seconds + since_notice if notice else 0]),
        running=sum(last.workload.running or 0 for _, last in frozen.values()),
        waiting=sum(last.workload.waiting or 0 for _, last in frozen.values()),
        on_several_nodes=replica_of(run.launch) is not None,
        notice=notice,
    )
    return stall if stall.seconds >= SHORTEST_REPORTED_SECONDS else None


def _newest_first(run: Run) -> dict[int, list[StatsLine]]:
    lines: dict[int, list[StatsLine]] = {}
    for line in reversed(run.stats):
        lines.setdefault(engine_number(line.engine, 0), []).append(line)
    return lines


def _lacks_tokens(line: StatsLine) -> bool:
    return line.prompt_tokens_per_second == 0 and line.generated_tokens_per_second == 0
