"""A load's phase, working memory and headroom, from what the daemon recorded while it ran."""

from dataclasses import replace

from oomwatch.engine.budget import TORCH_CAP_RESERVE_BYTES, budget_rules
from oomwatch.records.rehearsal import LoadResult
from oomwatch.records.snapshot import GpuStatus, Snapshot
from oomwatch.records.timeline import Timeline
from oomwatch.records.units import format_bytes


def with_figures(result: LoadResult, timeline: Timeline, after: Snapshot | None, idle: Snapshot) -> LoadResult:
    """`after` is the daemon's state just after the load, and `idle` its state before the first one."""
    if not timeline.steps:
        return _from_nvml(result, timeline, idle)
    # The probe gives the most that PyTorch reserved in a second. If it gave some back then, the room seems too large.
    rooms: dict[int | None, int] = {}
    for state in filter(None, (idle, after)):
        for gpu in state.gpus:
            if (room := _room(gpu, state)) is not None:
                rooms[gpu.state.gpu] = min(room, rooms.get(gpu.state.gpu, room))
    largest = max(timeline.steps, key=lambda step: step.working_bytes)
    left = [rooms[step.gpu] - step.working_bytes for step in timeline.steps if step.gpu in rooms]
    headroom = max(0, min(left)) if left else None
    return replace(result, phase=largest.phase, working_bytes=largest.working_bytes, headroom_bytes=headroom)


def decode_note(timeline: Timeline, result: LoadResult) -> str | None:
    """Return the note of a load that is about decoding, with what that took where a prompt took more."""
    decoding = [step.working_bytes for step in timeline.steps if step.phase == "decode"]
    if not decoding or result.phase == "decode":
        return result.note
    return f"Its largest decode step took {format_bytes(max(decoding))}. {result.note or ''}".strip()


def _room(gpu: GpuStatus, snapshot: Snapshot) -> int | None:
    """Return what a step can take. PyTorch gives its cache back before it fails, so that counts as free."""
    total, used = gpu.state.total_bytes, gpu.state.used_bytes
    if total is None or used is None or gpu.reserved_bytes is None or gpu.resident_bytes is None:
        return None
    cached = max(0, gpu.reserved_bytes - gpu.resident_bytes)
    return total - used + cached - TORCH_CAP_RESERVE_BYTES * budget_rules(snapshot.launch).extensible


def _from_nvml(result: LoadResult, timeline: Timeline, idle: Snapshot) -> LoadResult:
    """NVML moves only for a step that beats every earlier one, so a load without a rise has no phase."""
    readings = [gpu for sample in timeline.samples for gpu in sample.gpus if gpu.total_bytes]
    headroom = min(((gpu.total_bytes or 0) - gpu.max_bytes for gpu in readings), default=None)
    rises = [peak for peak in timeline.peaks if peak.memory == "gpu" and peak.owner != "neighbour" and peak.used_bytes]
    peak = max(rises, key=lambda peak: peak.used_bytes or 0, default=None)
    before = next((gpu.state.used_bytes for gpu in idle.gpus if peak and gpu.state.gpu == peak.gpu), None)
    working = peak.used_bytes - before if peak and peak.used_bytes and before and peak.used_bytes > before else None
    return replace(result, phase=peak.phase if peak else None, working_bytes=working, headroom_bytes=headroom)
