"""The saved logs of several nodes of a replica, explained as one story."""

from dataclasses import replace

from oomwatch.causes.other_nodes import LEADERS_FATE, OTHER_LOGS
from oomwatch.engine.logs.clock import clock_of, elapsed
from oomwatch.engine.replica import (
    FIRST_ENGINE,
    HEADLESS,
    LOCAL_ENGINES,
    NODE_RANK,
    is_headless,
    leader_address,
    replica_of,
)
from oomwatch.records.incident import Event, Incident
from oomwatch.records.postmortem import Explanation
from oomwatch.records.run import Run
from oomwatch.tracking.explanation import explain_runs
from oomwatch.tracking.replica_groups import LONGEST_WAIT_SECONDS, group_by_failure
from oomwatch.tracking.state_at_failure import ShapeOf

_ONLY_THE_LEADERS = ("--api-server-count", LOCAL_ENGINES, FIRST_ENGINE, NODE_RANK)


def explain_nodes(runs: list[Run], shape_of: ShapeOf) -> Explanation:
    """A node's start is no restart of another node's, so each node is explained by itself first."""
    leaders = [run for run in runs if run.is_server and replica_of(run.launch)]
    by_node: dict[object, list[Run]] = {}
    for run in runs:
        if is_headless(run.launch) and (leader := _leader_of(run, leaders)):
            _complete(run, leader)
        replica = replica_of(run.launch)
        by_node.setdefault(replica if replica and (replica.node_rank or replica.headless) else None, []).append(run)
    if len(by_node) < 2:
        alone = explain_runs(runs, shape_of)
        if is_headless(alone.launch) and not alone.served and not alone.reports:
            alone.notes.append("A headless node may print no line when it is ready. Add the leader's log.")
        return alone
    nodes = [explain_runs(by_node[node], shape_of) for node in sorted(by_node, key=bool)]
    reports = {id(report.incident): (node, report) for node in nodes for report in node.reports}
    groups = group_by_failure(report.incident for _, report in reports.values())
    groups.sort(key=lambda group: _since_start(runs[0], group[0].stamp) or 0)
    for first, *others in groups:
        _join(first, others, leaders)
    fatal = [group[0] for group in groups if group[0].fatal and group[0].impact.down_seconds is None]
    told = reports[id(fatal[-1])][0] if fatal else nodes[0]
    return replace(told, reports=[reports[id(group[0])][1] for group in groups])


def _leader_of(run: Run, leaders: list[Run]) -> Run | None:
    """Return the start of its leader that is nearest in time."""
    began = run.started.stamp if run.started else None
    own = [each for each in leaders if leader_address(each.launch) in (None, leader_address(run.launch))]
    return min(own, key=lambda each: abs(_since_start(each, began) or 0), default=None)


def _complete(run: Run, leader: Run) -> None:
    """Only the leader logs the flags, which must be the same on every node, and the batch of a step that failed."""
    launch, known = run.launch, leader.launch
    if not launch.flags_complete:
        shared = {flag: value for flag, value in known.flags.items() if flag not in _ONLY_THE_LEADERS}
        own = {flag: launch.resolved[flag] for flag in (HEADLESS, *_ONLY_THE_LEADERS) if flag in launch.resolved}
        launch.flags, launch.flags_complete = shared | own | launch.flags, known.flags_complete
        launch.resolved = {k: v for k, v in known.resolved.items() if k not in _ONLY_THE_LEADERS} | launch.resolved
    launch.model, launch.architecture = launch.model or known.model, launch.architecture or known.architecture
    failure, seen = run.fatal_failure, leader.fatal_failure
    # A node with engines of its own has batches of its own.
    if failure and seen and failure.kind == "gpu_allocation" and LOCAL_ENGINES not in launch.resolved:
        seconds = elapsed(clock_of(failure.stamp), clock_of(seen.stamp))
        if seen.step and seconds is not None and abs(seconds) <= LONGEST_WAIT_SECONDS:
            failure.step, failure.workload = seen.step, seen.workload


def _join(first: Incident, others: list[Incident], leaders: list[Run]) -> None:
    """Add to the incident that tells the cause what the other nodes made of it."""
    first.events += [Event(first.title, first.time, first.stamp)] * bool(others)
    for other in others:
        first.events.append(Event(other.title, other.time, other.stamp))
        first.evidence += other.evidence[:1]
        first.impact.down_seconds = first.impact.down_seconds or other.impact.down_seconds
    if others and not first.elsewhere:
        first.summary += " The other nodes' logs show what followed from it." * all(each.elsewhere for each in others)
    if first.elsewhere and first.elsewhere.nodes == (0,) and (reason := _stop_before(first, leaders)):
        stop = f"The leader's log shows no failure. How it ended: {reason[0].lower()}{reason[1:]}."
        first.summary = first.summary.replace(LEADERS_FATE, stop)
        first.not_observed = [gap for gap in first.not_observed if gap != OTHER_LOGS]


def _stop_before(incident: Incident, leaders: list[Run]) -> str | None:
    """Return how the leader that had started last before the incident was told to stop."""
    began = [(_since_start(run, incident.stamp), run) for run in leaders]
    earlier = [(seconds, run) for seconds, run in began if seconds is not None and seconds >= 0]
    return min(earlier, key=lambda pair: pair[0])[1].stop_reason if earlier else None


def _since_start(run: Run, stamp: str | None) -> float | None:
    return elapsed(clock_of(run.started.stamp if run.started else None), clock_of(stamp))
