"""Marks for peaks, labelled where there is room."""

from dataclasses import dataclass, replace

from oomwatch.records.step import Step
from oomwatch.records.timeline import Peak
from oomwatch.report.chart.geometry import Scale
from oomwatch.report.wording import phase_name, size

# In percent of the smallest plot that shows labels.
_MARK_SPACING, _LABEL_WIDTH, _LABEL_HEIGHT = 1.2, 18, 15
# A step gets a mark from this many times its phase's median.
_UNUSUAL_FACTOR, _MOST_STEP_MARKS = 2, 12


@dataclass(frozen=True, slots=True)
class PeakMark:
    x: float
    y: float
    label: str | None

    @property
    def label_leads(self) -> bool:
        """The label is left of the mark, where a rising staircase leaves room, unless the plot's edge is there."""
        return self.x > _LABEL_WIDTH

    @property
    def label_hangs(self) -> bool:
        """The label is below the mark if the plot's top is too near."""
        return self.y <= _LABEL_HEIGHT

    def label_corner(self) -> tuple[float, float]:
        return self.x - _LABEL_WIDTH * self.label_leads, self.y + _LABEL_HEIGHT * self.label_hangs


def place_peaks(peaks: list[Peak], time: Scale, height: Scale, labelled: bool) -> list[PeakMark]:
    """Where marks would crowd, rises while serving win over those of the load, and larger over smaller."""
    marks: list[PeakMark] = []
    for peak in sorted(peaks, key=lambda peak: (peak.phase == "load", -(peak.rise_bytes or 0), -peak.time)):
        value = peak.kv_usage if peak.memory == "kv" else peak.used_bytes
        if value is None or value < height.low or not time.low <= peak.time <= time.high:
            continue
        marks.append(PeakMark(time.across(peak.time), height.down(value), _label(peak) if labelled else None))
    return _uncrowded(marks)


def place_steps(steps: list[Step], time: Scale, height: Scale) -> list[PeakMark]:
    """Marks for each phase's largest step, and for those that stand out from its usual ones."""
    marked = []
    for phase in {step.phase for step in steps}:
        own = sorted((step for step in steps if step.phase == phase), key=lambda step: -step.working_bytes)
        usual = own[len(own) // 2].working_bytes
        marked += own[:1] + [step for step in own[1:_MOST_STEP_MARKS] if step.working_bytes > _UNUSUAL_FACTOR * usual]
    ranked = sorted(((step.working_bytes, step.phase, step.time) for step in marked), reverse=True)
    marks = [PeakMark(time.across(at), height.down(took), f"{size(took)} {phase}") for took, phase, at in ranked]
    return _uncrowded(marks)


def _uncrowded(candidates: list[PeakMark]) -> list[PeakMark]:
    """An earlier mark keeps its place and its label."""
    marks: list[PeakMark] = []
    for mark in candidates:
        if any(abs(mark.x - other.x) < _MARK_SPACING or _label_covers(other, mark) for other in marks):
            continue
        crowded = any(_labels_collide(mark, other) or _label_covers(mark, other) for other in marks)
        marks.append(replace(mark, label=None) if crowded else mark)
    return marks


def _label_covers(labelled: PeakMark, mark: PeakMark) -> bool:
    x, y = labelled.label_corner()
    return bool(labelled.label) and x <= mark.x <= x + _LABEL_WIDTH and abs(y - mark.y) < _LABEL_HEIGHT * 0.7


def _labels_collide(one: PeakMark, other: PeakMark) -> bool:
    (x, y), (other_x, other_y) = one.label_corner(), other.label_corner()
    return bool(other.label) and abs(x - other_x) < _LABEL_WIDTH and abs(y - other_y) < _LABEL_HEIGHT


def _label(peak: Peak) -> str | None:
    if peak.memory != "gpu" or not peak.rise_bytes:
        return None
    return f"+{size(peak.rise_bytes)} {'neighbour' if peak.owner == 'neighbour' else phase_name(peak.phase)}"
