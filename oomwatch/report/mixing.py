"""Seconds in which a server did both prefill and decode."""

from bisect import bisect_right
from dataclasses import dataclass, replace

from oomwatch.records.snapshot import Snapshot
from oomwatch.records.timeline import PhaseSpan, Sample, Timeline
from oomwatch.report.chart.geometry import sample_intervals
from oomwatch.report.wording import percent

# Less reads as 0%, such as the one token that ends a long prompt's prefill.
_LEAST_SHARE = 0.005
_WORK = ("prefill", "decode")


@dataclass(frozen=True, slots=True)
class Mix:
    """Prefill's share: of the time in steps where the probe measured it, and else of the tokens."""

    share: float
    timed: bool

    def text(self, merged: bool = False) -> str:
        """A merged sample keeps only the greatest share of the tokens."""
        if self.timed:
            return f"prefill {percent(self.share)} and decode {percent(1 - self.share)} of the time"
        return f"prefill and decode; {'up to ' * merged}{percent(self.share)} prompt tokens"


@dataclass(frozen=True, slots=True)
class MixedSpan:
    start: float
    end: float
    mix: Mix


def mix_of(sample: Sample) -> Mix | None:
    """None unless the sample is mixed. KV growth wins over both kinds of work, so it is never mixed."""
    prefill, decode = sample.prefill_seconds or 0, sample.decode_seconds or 0
    timed = _mix(prefill / (prefill + decode), timed=True) if prefill + decode and sample.phase in _WORK else None
    # Where every step computed a prompt, only the tokens show that those steps decoded too.
    return timed or (_mix(sample.prefill_share, timed=False) if sample.phase == "prefill" else None)


def present_mix(snapshot: Snapshot) -> Mix | None:
    return _mix(snapshot.prefill_share, timed=False) if snapshot.phase in _WORK else None


def split_mixed(timeline: Timeline) -> tuple[list[PhaseSpan], list[MixedSpan]]:
    """Return the phases without their mixed stretches, and those stretches."""
    covered = zip(timeline.samples, sample_intervals(timeline), strict=True)
    samples = [MixedSpan(start, end, mix) for sample, (start, end) in covered if (mix := mix_of(sample))]
    ends = [sample.end for sample in samples]
    plain, mixed = [], []
    for span in timeline.phases:
        start = span.start
        for sample in samples[bisect_right(ends, start) :] if span.phase in _WORK else []:
            if sample.start >= span.end:
                break
            # Without the probe, a span of decode is the finer evidence: no prompt token was computed in it.
            if span.phase == "prefill" or sample.mix.timed:
                if sample.start > start:
                    plain.append(replace(span, start=start, end=sample.start))
                mixed.append(MixedSpan(max(start, sample.start), min(span.end, sample.end), sample.mix))
                start = mixed[-1].end
        if start < span.end or start == span.start:
            plain.append(replace(span, start=start))
    return plain, mixed


def _mix(share: float | None, timed: bool) -> Mix | None:
    return Mix(share, timed) if share is not None and _LEAST_SHARE < share < 1 - _LEAST_SHARE else None
