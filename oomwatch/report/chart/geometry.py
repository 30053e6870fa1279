"""Paths and ticks. Positions are percentages of the plot, so that it stretches while its text keeps its size."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from oomwatch.records.timeline import Timeline
from oomwatch.records.units import GIB, MIB
from oomwatch.report import wording

Interval = tuple[float, float]
Values = Sequence[float | None]

_HOUR, _DAY = 3600, 86400
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, *(hours * _HOUR for hours in (1, 2, 3, 6, 12, 24)))
_MAX_TIME_TICKS = 7
_LABEL_WIDTH, _LABEL_HEIGHT = 18, 9


@dataclass(frozen=True, slots=True)
class Scale:
    low: float
    high: float

    def across(self, value: float) -> float:
        """The position from the left, held within the plot."""
        return round(min(max((value - self.low) / ((self.high - self.low) or 1), 0), 1) * 100, 2)

    def down(self, value: float) -> float:
        """The position from the top."""
        return round(100 - self.across(value), 1)


@dataclass(frozen=True, slots=True)
class Tick:
    at: float
    label: str


def sample_intervals(timeline: Timeline) -> list[Interval]:
    """What each sample covers. It reaches the next one unless a gap lies between them."""
    times = [sample.time for sample in timeline.samples]
    step = timeline.step_seconds
    return [
        (time, following if following - time <= step * 1.01 else time + step)
        for time, following in zip(times, [*times[1:], math.inf], strict=False)
    ]


def joined(intervals: Sequence[Interval]) -> list[Interval]:
    """The intervals in order. Those that touch or overlap become one."""
    result: list[Interval] = []
    for start, end in sorted(intervals):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        else:
            result.append((start, end))
    return result


def step_path(columns: Sequence[Interval], values: Values, scale: Scale, filled: bool) -> str:
    """A staircase over `columns`, broken wherever a column or a value is missing."""
    path: list[str] = []
    ending = "V100Z" if filled else ""
    reached = last_value = last_level = None
    level = 0.0
    for (left, right), value in zip(columns, values, strict=True):
        if value is None:
            continue
        if value != last_value:
            level = scale.down(value)
        if reached is None:
            path.append(f"M{left:g} {100 if filled else level:g}V{level:g}")
        elif left > reached:
            path.append(f"H{reached:g}{ending}M{left:g} {100 if filled else level:g}V{level:g}")
        elif level != last_level:
            path.append(f"H{reached:g}V{level:g}")
        reached, last_value, last_level = right, value, level
    return "".join(path) + ("" if reached is None else f"H{reached:g}{ending}")


def trace_path(points: Sequence[tuple[float, int]], time: Scale, height: Scale) -> str:
    """A staircase through readings, from the first to the last."""
    placed = [(time.across(at), height.down(value)) for at, value in points if time.low <= at <= time.high]
    return "".join(f"H{x:g}V{y:g}" if number else f"M{x:g} {y:g}" for number, (x, y) in enumerate(placed))


def roomiest_spot(
    columns: Sequence[Interval], bottoms: Values, tops: Values, scale: Scale
) -> tuple[float, float] | None:
    """Where a label fits best inside the band between `bottoms` and `tops`, if it fits anywhere."""
    best: tuple[float, float, float] | None = None
    rights, stretches = [right for _, right in columns], joined(columns)
    floors, ceilings = [value or 0 for value in bottoms], [value or 0 for value in tops]
    for left in range(1, 100 - _LABEL_WIDTH, 3):
        if not any(start <= left and left + _LABEL_WIDTH <= end for start, end in stretches):
            continue
        under = slice(bisect_left(rights, left), bisect_left(rights, left + _LABEL_WIDTH) + 1)
        floor, ceiling = max(floors[under]), min(ceilings[under])
        height = scale.down(floor) - scale.down(ceiling)
        if height >= _LABEL_HEIGHT and (best is None or height > best[0]):
            best = (height, left + _LABEL_WIDTH / 2, scale.down((floor + ceiling) / 2))
    return None if best is None else best[1:]


def round_up(value: float, unit: int = 1) -> int:
    """The next round figure whose half is round too."""
    power = 10 ** max(math.floor(math.log10(max(value / unit, 1))), 0)
    return int(next(factor * power for factor in (1, 2, 4, 6, 8, 10) if factor * power * unit >= value) * unit)


def round_up_bytes(size: float) -> int:
    return round_up(size, GIB if size > 800 * MIB else MIB)


def time_ticks(timeline: Timeline) -> list[Tick]:
    span, scale = timeline.end - timeline.start, Scale(timeline.start, timeline.end)
    step = next(
        (step for step in _TIME_STEPS if span / step <= _MAX_TIME_TICKS),
        math.ceil(span / _MAX_TIME_TICKS / _DAY) * _DAY,
    )
    origin = timeline.start if timeline.relative else 0
    first = math.ceil((timeline.start - origin) / step)
    times = [origin + (first + index) * step for index in range(_MAX_TIME_TICKS + 1)]
    return [Tick(scale.across(time), _time_label(timeline, time, step)) for time in times if time <= timeline.end]


def _time_label(timeline: Timeline, time: float, step: int) -> str:
    if timeline.relative:
        return wording.elapsed(time - timeline.start)
    return wording.utc(time, "%H:%M:%S" if step < 60 else "%H:%M" if time % _DAY else "%b %d")
