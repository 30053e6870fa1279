"""A failure's own figures, put into the timeline. The step that fails reaches no metric, so the samples miss it."""

from dataclasses import replace

from oomwatch.records.incident import Incident
from oomwatch.records.timeline import GpuSample, PhaseSpan, Sample, Timeline
from oomwatch.report.thinning import greatest

# vLLM's metrics are read about this often, so the last reading can't tell of this much time.
_UNSEEN_SECONDS = 1


def with_failure(timeline: Timeline, incident: Incident, time: float) -> Timeline:
    """Return the timeline with the incident's phase and figures in the step that ended at `time`."""
    start, impact, ledger = _step_start(timeline, incident, time), incident.impact, incident.ledger
    step = [_from(timeline, start) or Sample(start, incident.phase)]
    step += [sample for sample in timeline.samples if start < sample.time < time]
    step = [
        replace(sample, phase=incident.phase, running=impact.running, waiting=impact.waiting, kv_usage=impact.kv_usage)
        for sample in step
    ]
    # The steps before it may have been mixed, but this one has the incident's phase.
    step = [replace(sample, prefill_share=None, prefill_seconds=None, decode_seconds=None) for sample in step]
    step[-1].weights_bytes, step[-1].kv_pool_bytes = ledger.weights_bytes, ledger.kv_pool_bytes
    # The host is read after each second, when a dying server has begun to let go.
    step[-1].host_bytes = greatest(sample.host_bytes for sample in step)
    step[-1].gpus = [_at_failure(gpu, incident) for gpu in step[-1].gpus]
    if rest := _from(timeline, time):
        step.append(replace(rest, phase="down", running=None, waiting=None, kv_usage=None) if incident.fatal else rest)
    samples = [sample for sample in timeline.samples if not start <= sample.time <= time] + step
    phases = [replace(span, end=min(span.end, start)) for span in timeline.phases if span.start < start]
    phases.append(PhaseSpan(start, time, incident.phase, incident.stage))
    phases += [replace(span, start=max(span.start, time)) for span in timeline.phases if span.end > time]
    return replace(timeline, samples=sorted(samples, key=lambda sample: sample.time), phases=phases)


def _step_start(timeline: Timeline, incident: Incident, time: float) -> float:
    """A step takes its memory as it begins, so a rise since the last work that was seen is this step's."""
    busy = [sample for sample in timeline.samples if sample.running or sample.phase not in ("idle", "down")]
    ends = [sample.time + timeline.step_seconds for sample in busy]
    idle_since = max((end for end in ends if end <= time), default=time)
    rises = [
        peak for peak in timeline.peaks if (peak.memory, peak.owner, peak.phase) == ("gpu", "vllm", incident.phase)
    ]
    # A pointer on the rise's mark may land a little before it.
    return min([time - _UNSEEN_SECONDS, *(peak.time // 1 for peak in rises if idle_since <= peak.time <= time)])


def _from(timeline: Timeline, time: float) -> Sample | None:
    """Return what is left, from `time` on, of the sample that covers it."""
    covering = [sample for sample in timeline.samples if sample.time <= time < sample.time + timeline.step_seconds]
    return replace(covering[-1], time=time) if covering else None


def _at_failure(gpu: GpuSample, incident: Incident) -> GpuSample:
    """The error may show more in use than NVML's last reading did."""
    ledger, free = incident.ledger, incident.impact.free_bytes
    if gpu.uuid != ledger.uuid:
        return gpu
    used = 0 if free is None else (ledger.total_bytes or 0) - free
    others = greatest([gpu.other_bytes, ledger.other_processes_bytes])
    return replace(gpu, max_bytes=max(gpu.max_bytes, used), other_bytes=others)
