"""One sample a second, sent at once and corrected when hindsight changes its phase."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from oomwatch.records.batch import REVISION_SECONDS
from oomwatch.records.timeline import Sample
from oomwatch.tracking.gpus import Gpu
from oomwatch.tracking.phases import PhaseTrack
from oomwatch.tracking.probed_seconds import ProbedWork
from oomwatch.tracking.work import Interval

# Beyond this, the daemon itself stood still, and the seconds in between stay a gap.
LONGEST_CATCH_UP_SECONDS = 5


class Sampler:
    def __init__(self, now: float) -> None:
        self._next_second = int(now)
        self._recent: deque[Sample] = deque(maxlen=REVISION_SECONDS - 2)

    def collect(
        self,
        now: float,
        present: Sample,
        gpus: list[Gpu],
        track: PhaseTrack,
        intervals: Sequence[Interval],
        probed: Callable[[int], ProbedWork | None],
    ) -> list[Sample]:
        """`present` holds the latest figures, for the seconds that have just ended."""
        if int(now) <= self._next_second:
            return []
        changed = []
        for index, sample in enumerate(list(self._recent)):
            revised = _revised(sample, track, intervals, probed(int(sample.time)))
            if revised is not sample and sample.time > now - REVISION_SECONDS:
                self._recent[index] = revised
                changed.append(revised)
        for second in range(max(self._next_second, int(now) - LONGEST_CATCH_UP_SECONDS), int(now)):
            readings = [reading for gpu in gpus if (reading := gpu.sample(second))]
            sample = replace(present, time=second, gpus=readings)
            self._recent.append(_revised(sample, track, intervals, probed(second)))
            changed.append(self._recent[-1])
        self._next_second = int(now)
        return changed

    def forget_recent(self) -> None:
        self._recent.clear()


def _revised(sample: Sample, track: PhaseTrack, intervals: Sequence[Interval], work: ProbedWork | None) -> Sample:
    middle = sample.time + 0.5
    span = track.at(middle)
    phase = span.phase if span else sample.phase
    share = sample.prefill_share
    for interval in reversed(intervals):
        if interval.start < middle:
            share = interval.prefill_share if middle <= interval.end else None
            break
    if phase == "prefill" and share is None and track.end is not None and middle <= track.end:
        share = 1.0 if _was_unseen(middle, intervals) else None
    prefill, decode = sample.prefill_seconds, sample.decode_seconds
    if work:
        # Rounded down, so that the two never add up to more than the second.
        prefill, decode = (int(seconds * 1000 + 1e-3) / 1000 for seconds in (work.prefill_seconds, work.decode_seconds))
        if work.prefill_share is not None or phase == "idle":
            share = work.prefill_share
    elif not (prefill or decode):
        # The probe's silence turned out not to be idleness.
        prefill = decode = None
    if (phase, share, prefill, decode) == (
        sample.phase,
        sample.prefill_share,
        sample.prefill_seconds,
        sample.decode_seconds,
    ):
        return sample
    return replace(sample, phase=phase, prefill_share=share, prefill_seconds=prefill, decode_seconds=decode)


def _was_unseen(time: float, intervals: Sequence[Interval]) -> bool:
    """A prefill painted in hindsight over a time without tokens had the server to itself."""
    return any(one.start < time <= one.end and not one.work.generated_tokens for one in intervals)
