"""From a log's runs to its explanation: a post-mortem for each failure, and the last start's ledger."""

import functools
from dataclasses import replace

from oomwatch.causes.stall import stall_warning
from oomwatch.engine.placement import gpu_count
from oomwatch.fleet.marks import origin_in_prefix
from oomwatch.logs.run_builder import HANDLED
from oomwatch.memory.ledger import build_ledger
from oomwatch.records.failure import Failure
from oomwatch.records.incident import Incident, Repeat
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.origin import Origin
from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.records.run import Run
from oomwatch.records.start import Start
from oomwatch.tracking.exit_classification import failure_of
from oomwatch.tracking.gpus import GpuInRun
from oomwatch.tracking.headroom_warnings import headroom_warnings
from oomwatch.tracking.log_timeline import draw_timeline
from oomwatch.tracking.logged_stall import stall_until
from oomwatch.tracking.phases import PhaseTrack
from oomwatch.tracking.server_run import Ending, ServerRun
from oomwatch.tracking.serving import Serving
from oomwatch.tracking.start_comparison import compare, shrinking_warnings
from oomwatch.tracking.start_records import ended_by, shrinking_before, start_of
from oomwatch.tracking.state_at_failure import ShapeOf, StateAtFailure, case_of, events_of, incident_of
from oomwatch.tracking.visible_gpus import visible_gpus

_MAX_TIMELINES = 20


def explain_runs(runs: list[Run], shape_of: ShapeOf) -> Explanation:
    shape_of = functools.cache(shape_of)
    incidents: list[tuple[Run, Incident]] = []
    repeats: dict[str, Repeat] = {}
    last_good: Launch | None = None
    for index, run in enumerate(runs):
        server_run = _server_run(run, last_good)
        recovery = next((later.served for later in runs[index + 1 :] if later.served), None)
        for failure in saved_failures(run):
            at_failure = StateAtFailure(list(map(GpuInRun, _own_gpus(run, failure.gpus))), run.gpus, run.host)
            case = case_of(failure, server_run, at_failure, shape_of)
            incident = incident_of(case, events_of(server_run, failure), last_good, recovery)
            incident.origin = _origin(run, incident)
            before = repeats.get(incident.fingerprint, Repeat(0, incident.time))
            incident.repeat.count, incident.repeat.first_time = before.count + 1, before.first_time
            repeats[incident.fingerprint] = incident.repeat
            incidents.append((run, incident))
        last_good = server_run.good_launch()
    # A command pasted at the end is no start.
    started = [run for run in runs if run.failures or run.end or run.serving is not None] or runs or [Run()]
    explanation = _last_start(started[-1], incidents, shape_of)
    starts = _starts(runs, incidents, shape_of)
    explanation.starts = [start for _, start in starts]
    if starts and starts[-1][0] is started[-1] and starts[-1][1].outcome != "failed":
        explanation.warnings += shrinking_warnings(starts[-1][1])
    for index, (run, incident) in enumerate(incidents):
        recent = index >= len(incidents) - _MAX_TIMELINES
        explanation.reports.append(PostMortem(incident, draw_timeline(run, incident) if recent else None))
    return explanation


def saved_failures(run: Run) -> list[Failure]:
    """Return the failures that the run survived, and then its end, if the daemon would call that a failure."""
    end = failure_of(_server_run(run), Ending(0, termination=run.termination, gone=True))
    return [failure for failure in run.failures if not failure.fatal] + ([end] if end else [])


def _origin(run: Run, incident: Incident) -> Origin:
    """The prefix of the error's own line is surest. What else the input shows may be of another node of a replica."""
    own = origin_in_prefix(incident.evidence[0].text) if incident.evidence else Origin()
    fits = not own.contradicts(run.origin) and (own.pod or not incident.replica)
    return own.completed(run.origin) if fits else own


def _server_run(run: Run, last_good: Launch | None = None) -> ServerRun:
    return ServerRun(0, Serving(PhaseTrack()), last_good, historical=True, run=run)


def _starts(runs: list[Run], incidents: list[tuple[Run, Incident]], shape_of: ShapeOf) -> list[tuple[Run, Start]]:
    """Return the runs that show their start-up, each with its start. Their incidents are told what had shrunk."""
    starts: list[tuple[Run, Start]] = []
    for run in (run for run in runs if run.started or run.stage):
        server_run, own = _server_run(run), [incident for owner, incident in incidents if owner is run]
        if run is not runs[-1] or run.stopping or run.termination:
            server_run.ending = Ending(0, termination=run.termination, gone=True)
        start, gpu = start_of(server_run, len(starts) + 1), next(iter(_own_gpus(run, [])), None)
        start.ledger = build_ledger(run.launch, run.memory, gpu, shape=shape_of(run.launch.model))
        if fatal := next((incident for incident in own if incident.fatal), None):
            start = ended_by(start, fatal)
        start.comparison = compare(start, [earlier for _, earlier in starts])
        for incident in own:
            incident.comparison = shrinking_before(incident, start)
        starts.append((run, start))
    return starts


def _last_start(run: Run, incidents: list[tuple[Run, Incident]], shape_of: ShapeOf) -> Explanation:
    explanation = Explanation(launch=run.launch, served=bool(run.serving), stop_reason=run.stop_reason)
    fatal = next((incident for owner, incident in incidents if owner is run and incident.fatal), None)
    if fatal:
        explanation.ledger = fatal.ledger
        return explanation
    gpus, shape = _own_gpus(run, []), shape_of(run.launch.model)
    explanation.ledger = build_ledger(run.launch, run.memory, gpus[0] if gpus else None, shape=shape)
    explanation.warnings = headroom_warnings(run.launch, explanation.ledger, shape)
    if run.serving and (stall := stall_until(run, None)) and stall.notice:
        explanation.warnings.insert(0, stall_warning(stall))
    if run.handled_allocation:
        explanation.notes.append(
            f"{HANDLED}. Memory was tight then. If the server died later, pass the rest of its log."
        )
    if run.serving is False and not run.stopping:
        stage = (run.stage or "init").replace("_", " ")
        explanation.notes.append(f"The log ends during start-up, in the {stage} stage.")
    return explanation


def _own_gpus(run: Run, failed: list[int]) -> list[GpuState]:
    """Return the GPUs of a pasted `nvidia-smi` that vLLM used, by CUDA's index as in its errors, tightest first."""
    used = failed or range(gpu_count(run.launch))
    visible = enumerate(visible_gpus(run.launch, [gpu for gpu in run.gpus if gpu.total_bytes]))
    own = [replace(gpu, gpu=index) for index, gpu in visible if gpu and index in used]
    return sorted(own, key=lambda gpu: (gpu.total_bytes or 0) - (gpu.used_bytes or 0))
