"""A timeline drawn from a log's stats lines. It has the pool and the queue, and nothing of the GPU."""

from itertools import groupby, pairwise
from statistics import median

from oomwatch.engine.logs.clock import clock_of, elapsed
from oomwatch.logs.pressure import FULL, STILL_FULL
from oomwatch.records.incident import Incident
from oomwatch.records.run import Run, StatsLine
from oomwatch.records.timeline import IncidentMark, Peak, PhaseSpan, Sample, Timeline
from oomwatch.records.vocabulary import Phase

_USUAL_STEP_SECONDS = 10.0
_BEFORE_SECONDS, _AFTER_EPISODE_SECONDS = 1800, 1800


def draw_timeline(run: Run, incident: Incident) -> Timeline | None:
    """Around the incident. None where fewer than two lines lie there."""
    clock = clock_of(incident.stamp)
    stamped = [line for line in run.stats if line.clock is not None]
    if clock is None and incident.fatal and stamped:
        clock = stamped[-1].clock
    if clock is None:
        return None
    after = 0 if incident.fatal else _AFTER_EPISODE_SECONDS
    offsets = sorted(((elapsed(clock, line.clock) or 0, line) for line in stamped), key=lambda pair: pair[0])
    near = [(offset, line) for offset, line in offsets if -_BEFORE_SECONDS <= offset <= after]
    moments = [(offset, [line for _, line in pairs]) for offset, pairs in groupby(near, key=lambda pair: pair[0])]
    if len(moments) < 2:
        return None
    step = min(_USUAL_STEP_SECONDS, median(later - earlier for (earlier, _), (later, _) in pairwise(moments)))
    origin = clock if incident.time is None else incident.time
    samples: list[Sample] = []
    for offset, lines in moments:
        # A line tells of the interval that it ends.
        samples.append(_sample(run, origin + offset - step, lines, samples[-1].phase if samples else "unknown"))
    timeline = Timeline(samples[0].time, max(origin, samples[-1].time + step), step, samples, _spans(samples, step))
    if load := _load_span(run, origin, clock, timeline.start):
        timeline.start, timeline.phases = load.start, [load, *timeline.phases]
    timeline.relative = incident.time is None
    timeline.incidents = [
        IncidentMark(incident.id, origin, incident.end, incident.cause, incident.phase, incident.fatal, incident.title)
    ]
    fullest = max(samples, key=lambda sample: sample.kv_usage or 0)
    if fullest.kv_usage and fullest.kv_usage >= FULL:
        used = round(fullest.kv_usage * fullest.kv_pool_bytes) if fullest.kv_pool_bytes else None
        timeline.peaks = [Peak(fullest.time, "kv", fullest.phase, "high", used_bytes=used, kv_usage=fullest.kv_usage)]
    return timeline


def _load_span(run: Run, origin: float, clock: float, first_sample: float) -> PhaseSpan | None:
    """Where the whole start lies within the timeline's reach."""
    offsets = {event.text: elapsed(clock, clock_of(event.stamp)) for event in run.events}
    started, served = offsets.get("Started"), offsets.get("Serving")
    if started is None or served is None or started < -_BEFORE_SECONDS:
        return None
    start, end = origin + started, min(origin + served, first_sample)
    return PhaseSpan(start, end, "load") if start < end else None


def _sample(run: Run, time: float, engines: list[StatsLine], before: Phase) -> Sample:
    prompt = sum(line.prompt_tokens_per_second or 0 for line in engines)
    generated = sum(line.generated_tokens_per_second or 0 for line in engines)
    running = sum(line.workload.running or 0 for line in engines)
    waiting = sum(line.workload.waiting or 0 for line in engines)
    usage = max((line.workload.kv_usage for line in engines if line.workload.kv_usage is not None), default=None)
    phase: Phase
    if (usage or 0) >= FULL or (before == "kv_growth" and waiting and (usage or 0) > STILL_FULL):
        phase = "kv_growth"
    else:
        phase = "prefill" if prompt else "decode" if generated else "unknown" if running else "idle"
    return Sample(
        time,
        phase,
        prefill_share=prompt / (prompt + generated) if prompt + generated else None,
        kv_usage=usage,
        running=running,
        waiting=waiting,
        weights_bytes=run.memory.weights_bytes,
        kv_pool_bytes=run.memory.kv_pool_bytes,
    )


def _spans(samples: list[Sample], step: float) -> list[PhaseSpan]:
    spans: list[PhaseSpan] = []
    for sample in samples:
        start = sample.time
        if spans and start - spans[-1].end < step / 2:
            start = spans.pop().start if spans[-1].phase == sample.phase else spans[-1].end
        spans.append(PhaseSpan(start, sample.time + step, sample.phase))
    return spans
