"""A failure in a replica on several nodes: whether it began on this node, and if not, where it can have begun."""

import signal
from dataclasses import replace

from oomwatch.causes.sentences import needed_and_free, quoted
from oomwatch.causes.verdict import Verdict
from oomwatch.engine.flags import effective
from oomwatch.engine.logs import node_lines
from oomwatch.engine.logs.lifecycle_lines import read_sign
from oomwatch.engine.placement import pipeline_parallel
from oomwatch.engine.replica import engine_count, leader_address, ranks_by_node, ranks_of_an_engine, replica_of
from oomwatch.memory.failure_context import FailureContext
from oomwatch.records.case import Case
from oomwatch.records.incident import Gap, Incident
from oomwatch.records.origin import Elsewhere, Replica
from oomwatch.records.units import listing

OTHER_LOGS = Gap(
    "What happened on the other nodes",
    "give every node's log to one `oomwatch explain`, or every sidecar's to one `oomwatch report --from`",
)
LEADERS_FATE = "The leader failed, was stopped, or can't be reached: look at its log or its oomwatch report."
_LOOK = "The log or the oomwatch report there tells whether memory ran out."


def lost_node(ctx: FailureContext) -> Verdict | None:
    """This node's failure only follows from the loss of a rank, which nothing here explains."""
    replica, error = replica_of(ctx.launch), _error_of_loss(ctx.case)
    if replica is None or error is None:
        return None
    where = _suspects(ctx.case, replica, error)
    if where.nodes == (0,) and node_lines.lost_the_store(error):
        headline = "Lost the leader"
        summary = [
            f"This node lost its connection to the leader{f' at {where.address}' if where.address else ''}.",
            LEADERS_FATE,
            "vLLM doesn't connect again, and keeps its GPU memory until you restart it.",
        ]
    elif node_lines.lost_peer(error):
        headline = "Lost another node"
        peer = f" at {where.address}" if where.address else ""
        summary = [
            f"This node lost its connection to a rank{peer}, and logged no error of its own before that.",
            _look_at(where),
        ]
    elif node_lines.waited_in_vain(error):
        headline = "A rank didn't answer"
        summary = [
            "A rank didn't answer in time, and this node logged no error of its own before that.",
            _look_at(where),
            "If nothing failed there, a rank hung or the network failed.",
        ]
    else:
        headline = "Lost an engine"
        summary = ["An engine ended, and none of this node's engines logged an error or a death.", _look_at(where)]
    return Verdict("not_memory", "low", [*summary, f"The error: {quoted(error)}"], gaps=[OTHER_LOGS], headline=headline)


def passed_on(ctx: FailureContext) -> Verdict | None:
    """Only the other node has the traceback and the GPU's readings. A guess here could contradict its report."""
    failure = ctx.failure
    if failure.kind != "gpu_allocation" or not ctx.case.live or _raised_at(ctx.case) is None:
        return None
    summary = [needed_and_free(ctx, "It"), "The log or the oomwatch report there tells the cause and the fix."]
    return Verdict("undetermined", "low", summary, gaps=[OTHER_LOGS])


def without_this_node(case: Case) -> Case:
    """Return the case without this machine's readings, where they may not be of the process that failed."""
    if _lost_ray_worker(case):
        return replace(case, host=None)
    if (where := _raised_at(case)) is None:
        return case
    # Ray forwards a worker's whole log, so its failure is judged like one in a saved log.
    live = case.live and where.address is None
    return Case(case.failure, case.launch, case.memory, case.memory_evidence, case.shape, live=live, phase=case.phase)


def add_node(incident: Incident, case: Case) -> None:
    """Say in the incident which node it is from, and where the failure began."""
    replica = incident.replica = replica_of(case.launch)
    here = _node_name(replica) if replica else None
    if replica and (error := _error_of_loss(case)):
        incident.elsewhere = _suspects(case, replica, error)
    elif where := _raised_at(case):
        incident.elsewhere = where
        place = "one of " * (len(where.nodes) > 1) + _places(where) or f"the node at {where.address}"
        incident.title += f", on {f'node {where.nodes[0]}' if len(where.nodes) == 1 else 'another node'}"
        incident.summary = f"This error was raised on {place}. {incident.summary}"
    elif replica and _lost_ray_worker(case):
        here = None
        incident.summary += " It was a worker of Ray's, and may have been on any node of the replica."
    elif replica and incident.cause == "killed" and not case.log_followed:
        incident.summary += " A failure on another node of the replica can end it too."
        incident.not_observed.append(OTHER_LOGS)
    if here:
        incident.title += f", seen from {here}" if incident.elsewhere else f", on {here}"
    if replica and any(change.name[0] == "-" for fix in incident.fixes for change in fix.changes):
        incident.summary += " If you change a flag, change it on every node of the replica."


def _error_of_loss(case: Case) -> str | None:
    """Return the error that shows the loss of a rank, if it came before any failure of this node's own."""
    failure = case.failure
    if failure.kind not in ("other_error", "process_died"):
        return None
    if (signs := case.stall and case.stall.signs) and (signs.stopped or signs.uninterruptible or signs.xids):
        # The rank that didn't answer is here.
        return None
    texts = [failure.message]
    if failure.kind == "process_died" and failure.evidence and failure.figures.exit_status != -signal.SIGKILL:
        # NCCL's watchdog aborts its own process after its error. A kill comes first, even if it is logged later.
        death, *others = failure.evidence
        texts += [each.text for each in others if each.line and death.line and each.line < death.line]
    elif ":" not in failure.message:
        # Python prints a bare TimeoutError first, and then what timed out.
        texts[:0] = failure.related[:1] * node_lines.waited_in_vain(failure.message)
    if error := next((text for text in texts if node_lines.lost_peer(text) or node_lines.waited_in_vain(text)), None):
        return error
    only_wrapper = failure.kind == "process_died" and read_sign(failure.message) == "engine_failed"
    return failure.message if only_wrapper and engine_count(case.launch) > 1 else None


def _lost_ray_worker(case: Case) -> bool:
    died = case.failure.kind == "process_died" and node_lines.ray_worker_died(case.failure.message)
    return died and replica_of(case.launch) is not None


def _suspects(case: Case, replica: Replica, error: str) -> Elsewhere:
    if node_lines.lost_the_store(error) and (replica.node_rank or replica.headless):
        return Elsewhere((0,), address=leader_address(case.launch))
    by_node = ranks_by_node(case.launch, replica)
    if replica.node_rank is None or not replica.nodes or (replica.nodes > 2 and not by_node):
        return Elsewhere(address=node_lines.peer_address(error))
    nodes = tuple(node for node in range(replica.nodes) if node != replica.node_rank)
    ranks = tuple(rank for node in nodes for rank in by_node[node]) if by_node else ()
    return Elsewhere(nodes, ranks, node_lines.peer_address(error))


def _raised_at(case: Case) -> Elsewhere | None:
    """Return where the error was raised, if this log only repeats it from another node."""
    failure, launch, replica = case.failure, case.launch, replica_of(case.launch)
    if failure.evidence and (address := node_lines.ray_node(failure.evidence[0].text)):
        return Elsewhere(address=address)
    by_node = ranks_by_node(launch, replica) if replica and replica.node_rank is not None else []
    ranks = ranks_of_an_engine(launch)
    if not (replica and by_node and ranks > len(by_node[0]) and node_lines.is_passed_on(failure.message)):
        return None
    if _error_of_loss(case):
        return None
    # The engine hears only its own ranks, and in a step only the first rank of the last stage (`_get_output_rank`).
    first = (replica.node_rank or 0) * len(by_node[0])
    heard = range(first + len(by_node[0]), first + ranks)
    last_stage = first + ranks - ranks // pipeline_parallel(launch)
    if failure.step and last_stage in heard and not effective(launch, "--kv-transfer-config"):
        heard = range(last_stage, last_stage + 1)
    return Elsewhere(tuple(sorted({rank // len(by_node[0]) for rank in heard})), tuple(heard))


def _look_at(where: Elsewhere) -> str:
    if len(where.nodes) > 1:
        return f"This log doesn't say which. Look at {_places(where)}. {_LOOK}"
    return f"Look at {_places(where) or 'the other nodes of the replica'}. {_LOOK}"


def _places(where: Elsewhere) -> str:
    ranks = f" ({_numbered('rank', where.ranks)})" if where.ranks else ""
    return _numbered("node", where.nodes) + ranks if where.nodes else ""


def _numbered(noun: str, numbers: tuple[int, ...]) -> str:
    """Return "rank 1", "ranks 1 and 2" or "ranks 0 to 7 and 16 to 23"."""
    runs: list[list[int]] = []
    for number in numbers:
        if not runs or number != runs[-1][-1] + 1:
            runs.append([])
        runs[-1].append(number)
    words = [word for run in runs for word in ([f"{run[0]} to {run[-1]}"] if len(run) > 2 else map(str, run))]
    return f"{noun}{'s' * (len(numbers) > 1)} {listing(words)}"


def _node_name(replica: Replica) -> str | None:
    if replica.node_rank is None:
        return "a headless node" if replica.headless else None
    return f"node {replica.node_rank}{f' of {replica.nodes}' if replica.nodes else ''}"
