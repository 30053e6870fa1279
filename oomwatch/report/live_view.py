"""A daemon's snapshot as labelled text, for the live page and for `oomwatch status`."""

from dataclasses import dataclass, replace

from oomwatch.records.incident import Forecast, Incident
from oomwatch.records.ledger import Ledger
from oomwatch.records.snapshot import PEAK_WINDOW_SECONDS, Snapshot
from oomwatch.records.timeline import IncidentMark
from oomwatch.records.units import counted, format_duration, listing
from oomwatch.records.vocabulary import PHASES, Phase, SourceName
from oomwatch.report import facts, wording
from oomwatch.report.mixing import present_mix
from oomwatch.report.steps import Named, largest_by_phase, step_line
from oomwatch.report.wording import UNKNOWN, percent, size, size_of

# How long an incident that is over stays at the top of the page.
_RECENT_SECONDS = 3600
# A process is blamed if it held this share of all other processes' memory. So a desktop beside a large job isn't.
_BLAMED_SHARE = 1 / 20
_PHASE_MEANINGS: dict[Phase, str] = {
    "load": "starting up",
    "prefill": "computing prompts",
    "decode": "generating",
    "kv_growth": "the KV pool limits the work",
    "idle": "no requests",
    "down": "no server is running",
    "unknown": "the sources don't say",
}


@dataclass(frozen=True, slots=True)
class Figure:
    label: str
    value: str
    detail: str
    alarming: bool = False


@dataclass(frozen=True, slots=True)
class SourceRow:
    name: str
    state: str
    reason: str
    remedy: str


def figures(snapshot: Snapshot) -> list[Figure]:
    meaning = wording.STAGE_NAMES[snapshot.stage] if snapshot.stage and snapshot.phase == "load" else None
    name, detail = wording.phase_name(snapshot.phase), meaning or _PHASE_MEANINGS[snapshot.phase]
    if mix := present_mix(snapshot):
        name, detail = wording.MIXED, mix.text()
    if snapshot.phase == "unknown" and snapshot.replica and snapshot.replica.headless:
        detail = "a headless node; its leader knows the phase"
    if stalled := stall(snapshot) is not None:
        detail = "stalled" if snapshot.phase == "unknown" else f"{detail}; one engine or more is stalled"
    if snapshot.restarts:
        detail += f"; {counted(snapshot.restarts, 'restart')}"
    phase = Figure("Phase", name, detail, stalled or snapshot.phase == "down")
    return [phase, _headroom(snapshot), _kv_pool(snapshot), _requests(snapshot), _host(snapshot)]


def stall(snapshot: Snapshot) -> Forecast | None:
    """The one warning that is shown above everything else."""
    return next((warning for warning in snapshot.warnings if warning.kind == "stalled"), None)


def forecasts(snapshot: Snapshot) -> list[Forecast]:
    return [warning for warning in snapshot.warnings if warning.kind != "stalled"]


def present_ledger(snapshot: Snapshot) -> Ledger:
    """The ledger, or an empty one while no server runs: then only the GPU's processes are shown."""
    return Ledger() if snapshot.phase == "down" else snapshot.ledger


def gpu_notes(snapshot: Snapshot) -> list[str]:
    """Who else is on vLLM's GPUs, and why a figure is missing."""
    notes = []
    for gpu in snapshot.gpus:
        others = [facts.process_text(process) for process in gpu.state.processes if process.owner != "vllm"]
        if text := "; ".join(filter(None, [*others, gpu.state.note])):
            notes.append(f"GPU {gpu.state.gpu}: {text}")
    return notes


def growth_phases(snapshot: Snapshot) -> list[Phase]:
    """The phases that have raised some GPU's high-water mark."""
    return [phase for phase in PHASES if any(gpu.rise_bytes.get(phase) for gpu in snapshot.gpus)]


def working_rows(snapshot: Snapshot) -> list[tuple[str, Named]]:
    """What the probe has seen: each GPU's working memory, the largest steps, and where the time went."""
    rows = []
    for gpu in snapshot.gpus:
        working = [f"{size(gpu.working_bytes[phase])} in {phase}" for phase in PHASES if phase in gpu.working_bytes]
        window = f"in the last {format_duration(PEAK_WINDOW_SECONDS)}"
        recent = f"up to {listing(working)} {window}" if working else f"no step {window}"
        if gpu.resident_bytes is not None:
            recent += f"; {size(gpu.resident_bytes)} stay allocated between steps"
        if working or gpu.resident_bytes is not None:
            rows.append((f"GPU {gpu.state.gpu}", Named(recent)))
    if probe := snapshot.probe:
        for step in largest_by_phase(probe.largest_steps):
            line = step_line(step)
            rows.append((f"Largest {step.phase}", replace(line, before=f"{ago(snapshot, step.time)}: {line.before}")))
        count = f"{probe.steps:,} since vLLM started"
        if probe.steps:
            count += f": {format_duration(probe.prefill_seconds)} in prefill"
            count += f", {format_duration(probe.decode_seconds)} in decode"
        if probe.dropped_steps:
            count += f"; the figures of {counted(probe.dropped_steps, 'step')} were dropped"
        rows.append(("Steps", Named(count)))
    return rows


def source_rows(snapshot: Snapshot) -> list[SourceRow]:
    rows = []
    for source in snapshot.sources:
        reason = wording.sentence(source.reason or "")
        if source.state == "down" and source.age_seconds is not None:
            reason += f" Last read {format_duration(source.age_seconds)} ago."
        name = wording.SOURCE_NAMES[source.source]
        rows.append(SourceRow(name, source.state, reason.strip(), wording.sentence(source.remedy or "")))
    storage = snapshot.storage
    kept = "" if storage.size_bytes is None else f"{size(storage.size_bytes)} on disk."
    reason, remedy = wording.sentence(storage.reason or kept), wording.sentence(storage.remedy or "")
    return [*rows, SourceRow("Storage", "up" if storage.writable else "down", reason, remedy)]


def pressing_incident(snapshot: Snapshot) -> IncidentMark | None:
    """The last incident, while it lasts, is recent, or has left the server down."""
    mark = snapshot.last_incident
    if mark is None or (mark.fatal and snapshot.phase == "down"):
        return mark
    if mark.time is None:
        return None
    ongoing = not mark.fatal and mark.end is None
    return mark if ongoing or snapshot.time - (mark.end or mark.time) < _RECENT_SECONDS else None


def tab_title(snapshot: Snapshot) -> str:
    mark, made = pressing_incident(snapshot), f"[{snapshot.provenance}] " * (snapshot.provenance != "real")
    if stall(snapshot):
        return f"{made}Stalled · oomwatch"
    return f"Incident: {made}{mark.title} · oomwatch" if mark else f"{made}oomwatch"


def processes_to_stop(snapshot: Snapshot, incident: Incident) -> list[str] | None:
    """The processes that the incident blames and that still hold its GPU, largest first. None if that is unknown."""
    ledger = incident.ledger
    then = [process for gpu in incident.gpus if gpu.uuid == ledger.uuid for process in gpu.processes]
    least = (ledger.other_processes_bytes or 0) * _BLAMED_SHARE
    blamed = {each.pid for each in then if each.owner in ("other", "leftover") and (each.used_bytes or 0) > least}
    now = next((gpu.state for gpu in snapshot.gpus if gpu.state.uuid == ledger.uuid), None)
    if incident.cause != "other_process" or not blamed or now is None or now.other_bytes is None:
        return None
    left = sorted((each for each in now.processes if each.pid in blamed), key=lambda each: -(each.used_bytes or 0))
    return [f"{facts.process_text(each)} of GPU {now.gpu}" for each in left if each.owner != "vllm"]


def ago(snapshot: Snapshot, time: float | None) -> str:
    return "time unknown" if time is None else f"{format_duration(max(snapshot.time - time, 0))} ago"


def _headroom(snapshot: Snapshot) -> Figure:
    known = [gpu for gpu in snapshot.gpus if gpu.headroom_bytes is not None]
    alarming = any(warning.kind == "low_headroom" for warning in snapshot.warnings)
    if known:
        tightest = min(known, key=lambda gpu: gpu.headroom_bytes or 0)
        detail = f"GPU {tightest.state.gpu}, at the worst peak" + " of the last run" * (snapshot.phase == "down")
        return Figure("GPU headroom", size(tightest.headroom_bytes), detail, alarming)
    if snapshot.ledger.headroom_bytes is not None:
        return Figure("GPU headroom", size(snapshot.ledger.headroom_bytes), "from the start-up log", alarming)
    return Figure("GPU headroom", UNKNOWN, _why_unknown(snapshot, "nvml", "no GPU is being read"))


def _kv_pool(snapshot: Snapshot) -> Figure:
    usage, tokens = snapshot.workload.kv_usage, snapshot.ledger.kv_tokens
    if usage is None:
        return Figure("KV pool in use", UNKNOWN, _why_unknown(snapshot, "vllm_metrics", "no metrics"))
    detail = "exhausted: requests wait" if snapshot.kv_exhausted else f"of {tokens:,} tokens" if tokens else ""
    return Figure("KV pool in use", percent(usage), detail, snapshot.kv_exhausted)


def _requests(snapshot: Snapshot) -> Figure:
    work = snapshot.workload
    if work.running is None:
        return Figure("Requests", UNKNOWN, _why_unknown(snapshot, "vllm_metrics", "no metrics"))
    details = [] if work.waiting is None else [f"{work.waiting:,} waiting"]
    details += [counted(work.preemptions, "preemption")] if work.preemptions else []
    return Figure("Requests", f"{work.running:,} running", ", ".join(details))


def _host(snapshot: Snapshot) -> Figure:
    host = snapshot.host
    alarming = any(warning.kind == "host_creep" for warning in snapshot.warnings)
    if host.cgroup_used_bytes is not None and host.cgroup_limit_bytes:
        detail = f"of the container's {size(host.cgroup_limit_bytes)}"
        return Figure("Host memory", size(host.cgroup_held_bytes), detail, alarming)
    if host.tree_bytes is None:
        return Figure("Host memory", UNKNOWN, _why_unknown(snapshot, "process", "no process is being read"))
    detail = "" if host.available_bytes is None else f"{size_of(host.available_bytes, host.total_bytes)} available"
    return Figure("Host memory", size(host.tree_bytes), detail, alarming)


def _why_unknown(snapshot: Snapshot, source: SourceName, otherwise: str) -> str:
    if any(state.source == source and state.state == "off" for state in snapshot.sources):
        return otherwise
    return {"down": "vLLM is down", "load": "vLLM is still starting"}.get(snapshot.phase, otherwise)
