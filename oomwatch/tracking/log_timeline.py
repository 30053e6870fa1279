"""A timeline drawn from a log's stats lines. It has the pool and the queue, and nothing of the GPU."""

from dataclasses import replace
from itertools import groupby, pairwise
from statistics import median

from oomwatch.engine.flags import effective_int
from oomwatch.engine.logs.clock import clock_of, elapsed
from oomwatch.logs.episodes import POOL_FULL
from oomwatch.records.incident import Incident
from oomwatch.records.run import Run
from oomwatch.records.timeline import Peak, PhaseSpan, Sample, Timeline, mark_of
from oomwatch.tracking.phases import PhaseTrack
from oomwatch.tracking.serving import STATS_LINE_SECONDS, Serving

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
    step = min(float(STATS_LINE_SECONDS), median(later - earlier for (earlier, _), (later, _) in pairwise(moments)))
    origin = clock if incident.time is None else incident.time
    samples, track = [], PhaseTrack()
    serving, memory, limit = Serving(track), run.memory, effective_int(run.launch, "--max-num-seqs")
    for offset, lines in moments:
        # A line tells of the interval that it ends.
        share, now = serving.add_stats(origin + offset, lines, limit, step).prefill_share, serving.workload
        sample = Sample(origin + offset - step, "unknown", share, now.kv_usage, now.running, now.waiting)
        samples.append(replace(sample, weights_bytes=memory.weights_bytes, kv_pool_bytes=memory.kv_pool_bytes))
    spans = track.take_changed()
    for sample, (offset, _) in zip(samples, moments, strict=True):
        sample.phase = next(span.phase for span in spans if span.end >= origin + offset)
    timeline = Timeline(samples[0].time, max(origin, samples[-1].time + step), step, samples, spans)
    if load := _load_span(run, origin, clock, timeline.start):
        timeline.start, timeline.phases = load.start, [load, *timeline.phases]
    timeline.relative = incident.time is None
    end = incident.end if incident.cause == "kv_exhaustion" else origin
    timeline.incidents = [replace(mark_of(incident), time=origin, end=end)]
    fullest = max(samples, key=lambda sample: sample.kv_usage or 0)
    if fullest.kv_usage and fullest.kv_usage >= POOL_FULL:
        used = round(fullest.kv_usage * fullest.kv_pool_bytes) if fullest.kv_pool_bytes else None
        timeline.peaks = [Peak(fullest.time, "kv", fullest.phase, "high", used_bytes=used, kv_usage=fullest.kv_usage)]
    return timeline


def _load_span(run: Run, origin: float, clock: float, first_sample: float) -> PhaseSpan | None:
    """Where the whole start lies within the timeline's reach."""
    started, served = (elapsed(clock, clock_of(event.stamp)) if event else None for event in (run.started, run.served))
    if started is None or served is None or started < -_BEFORE_SECONDS:
        return None
    start, end = origin + started, min(origin + served, first_sample)
    return PhaseSpan(start, end, "load") if start < end else None
