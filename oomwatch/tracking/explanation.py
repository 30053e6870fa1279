"""From a log's runs to its explanation: a post-mortem for each failure, and the last start's ledger."""

from collections.abc import Callable
from dataclasses import replace

from oomwatch.causes.diagnosis import diagnose
from oomwatch.engine.logs.clock import clock_of, elapsed
from oomwatch.engine.placement import gpu_count
from oomwatch.logs.failures import HANDLED
from oomwatch.memory.ledger import build_ledger
from oomwatch.records.case import Case
from oomwatch.records.failure import Failure
from oomwatch.records.incident import Event, Incident, Repeat
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.records.run import Run
from oomwatch.records.shape import ModelShape
from oomwatch.tracking.changes import changed_flags
from oomwatch.tracking.headroom_warnings import headroom_warnings
from oomwatch.tracking.log_timeline import draw_timeline
from oomwatch.tracking.visible_gpus import usable_gpus, visible_gpus

ShapeOf = Callable[[str | None], ModelShape | None]
_MAX_TIMELINES = 20


def explain_runs(runs: list[Run], shape_of: ShapeOf) -> Explanation:
    shapes = {model: shape_of(model) for model in {run.launch.model for run in runs}}
    incidents: list[tuple[Run, Incident]] = []
    repeats: dict[str, Repeat] = {}
    last_good: Launch | None = None
    for index, run in enumerate(runs):
        for failure in run.failures:
            incident = diagnose(_case(run, failure, shapes[run.launch.model]))
            before = repeats.get(incident.fingerprint, Repeat(0, incident.time))
            changes = changed_flags(last_good, run.launch) if last_good else []
            incident.repeat = repeats[incident.fingerprint] = Repeat(before.count + 1, before.first_time, changes)
            incident.events = _events_before(run, failure)
            if failure.fatal:
                incident.impact.down_seconds = _down_seconds(failure, runs[index + 1 :])
            incidents.append((run, incident))
        last_good = run.launch if run.serving else last_good
    # A command pasted at the end is no start.
    started = [run for run in runs if run.failures or run.serving is not None] or runs or [Run()]
    explanation = _last_start(started[-1], incidents, shapes)
    for index, (run, incident) in enumerate(incidents):
        recent = index >= len(incidents) - _MAX_TIMELINES
        explanation.reports.append(PostMortem(incident, draw_timeline(run, incident) if recent else None))
    return explanation


def _last_start(
    run: Run, incidents: list[tuple[Run, Incident]], shapes: dict[str | None, ModelShape | None]
) -> Explanation:
    explanation = Explanation(launch=run.launch, served=bool(run.serving))
    fatal = next((incident for owner, incident in incidents if owner is run and incident.fatal), None)
    if fatal:
        explanation.ledger = fatal.ledger
        return explanation
    gpus = _own_gpus(run, [])
    explanation.ledger = build_ledger(run.launch, run.memory, gpus[0] if gpus else None)
    explanation.warnings = headroom_warnings(run.launch, explanation.ledger, shapes.get(run.launch.model))
    if any(event.text == HANDLED for event in run.events):
        explanation.notes.append(
            f"{HANDLED}. Memory was tight then; if the server died later, give the rest of its log."
        )
    if run.serving is False and not run.stopping:
        stage = (run.stage or "init").replace("_", " ")
        explanation.notes.append(f"The log ends during start-up, in the {stage} stage.")
    return explanation


def _case(run: Run, failure: Failure, shape: ModelShape | None) -> Case:
    gpus, usable = _own_gpus(run, failure.gpus), usable_gpus(run.launch, run.gpus)
    return Case(failure, run.launch, run.memory, run.evidence, shape, gpus, usable, run.host)


def _own_gpus(run: Run, failed: list[int]) -> list[GpuState]:
    """Return the GPUs of a pasted `nvidia-smi` that vLLM used, by CUDA's index as in its errors, tightest first."""
    used = failed or range(gpu_count(run.launch))
    visible = enumerate(visible_gpus(run.launch, [gpu for gpu in run.gpus if gpu.total_bytes]))
    own = [replace(gpu, gpu=index) for index, gpu in visible if gpu and index in used]
    return sorted(own, key=lambda gpu: (gpu.total_bytes or 0) - (gpu.used_bytes or 0))


def _events_before(run: Run, failure: Failure) -> list[Event]:
    clock = clock_of(failure.stamp)
    return [event for event in run.events if failure.fatal or (elapsed(clock, clock_of(event.stamp)) or 0) <= 0]


def _down_seconds(failure: Failure, later: list[Run]) -> float | None:
    served = next((event for run in later for event in run.events if event.text == "Serving"), None)
    if served is None:
        return None
    if failure.time is not None and served.time is not None:
        seconds: float | None = served.time - failure.time
    else:
        seconds = elapsed(clock_of(failure.stamp), clock_of(served.stamp))
    return seconds if seconds is not None and seconds >= 0 else None
