"""Fewer samples and steps for the same timeline. Each figure keeps its maximum, so a short spike survives."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import fields, replace
from itertools import groupby
from typing import TypeVar

from oomwatch.records.step import Step
from oomwatch.records.timeline import SUMMED, GpuSample, Sample, Timeline, total_seconds

Number = TypeVar("Number", int, float)
_FIGURES = [field.name for field in fields(Sample) if field.name not in ("time", "phase", "gpus", *SUMMED)]


def thin_samples(timeline: Timeline, limit: int) -> Timeline:
    """The timeline with at most `limit` + 1 samples. A gap of two new steps or more stays a gap."""
    samples = sorted(timeline.samples, key=lambda sample: sample.time)
    if len(samples) <= limit:
        return replace(timeline, samples=samples)
    first, old_step = samples[0].time, max(timeline.step_seconds, 1)
    step = old_step * max(1, math.ceil((samples[-1].time - first) / limit / old_step))
    groups = groupby(samples, key=lambda sample: (sample.time - first) // step)
    merged = [_merge(first + index * step, list(group)) for index, group in groups]
    return replace(timeline, samples=merged, step_seconds=step)


def largest_steps(steps: Iterable[Step], count: int) -> list[Step]:
    """The `count` largest steps of each phase, in order of time, each with only its costliest request."""
    by_size = sorted(steps, key=lambda step: (step.phase, -step.working_bytes, -step.time))
    kept = [step for _, same in groupby(by_size, key=lambda step: step.phase) for step in list(same)[:count]]
    return [replace(step, requests=step.requests[:1]) for step in sorted(kept, key=lambda step: step.time)]


def trimmed(timeline: Timeline) -> Timeline:
    """The timeline without what lies outside its range, and without the empty stretch before the recording began."""
    start, end = timeline.start, timeline.end
    samples = [sample for sample in timeline.samples if start - timeline.step_seconds < sample.time <= end]
    phases = [span for span in timeline.phases if span.end > start and span.start <= end]
    times = [sample.time for sample in samples] + [span.start for span in phases]
    times += [mark.time for mark in timeline.incidents if mark.time is not None and start <= mark.time <= end]
    if times and not timeline.relative:
        start = max(start, min(times))
    steps = [step for step in timeline.steps if start <= step.time <= end]
    return replace(timeline, start=start, samples=samples, phases=phases, steps=steps)


def greatest(values: Iterable[Number | None]) -> Number | None:
    return max((value for value in values if value is not None), default=None)


def _merge(time: float, samples: list[Sample]) -> Sample:
    by_gpu: dict[str, list[GpuSample]] = {}
    for sample in samples:
        for gpu in sample.gpus:
            by_gpu.setdefault(gpu.uuid, []).append(gpu)
    return Sample(
        time=time,
        phase=Counter(sample.phase for sample in samples).most_common(1)[0][0],
        gpus=[
            replace(max(uses, key=lambda use: use.max_bytes), min_bytes=min(use.min_bytes for use in uses))
            for uses in by_gpu.values()
        ],
        **{name: greatest(getattr(sample, name) for sample in samples) for name in _FIGURES},
        prefill_seconds=total_seconds(sample.prefill_seconds for sample in samples),
        decode_seconds=total_seconds(sample.decode_seconds for sample in samples),
    )
