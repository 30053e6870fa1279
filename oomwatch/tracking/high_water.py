"""vLLM's high-water mark on one GPU, and what each phase has added to it."""

from collections import Counter
from dataclasses import dataclass, field, replace

from oomwatch.records.timeline import Peak
from oomwatch.records.vocabulary import Phase


@dataclass(frozen=True, slots=True)
class HighWater:
    # None until the GPU was first read.
    mark: int | None = None
    added: dict[Phase, int] = field(default_factory=dict)
    # What steps added, as (time, phase, bytes). Each raised the mark, so the GPU's size bounds their number.
    step_rises: tuple[tuple[float, Phase, int], ...] = ()

    @property
    def added_by_steps(self) -> dict[Phase, int]:
        added: Counter[Phase] = Counter()
        for _, phase, size in self.step_rises:
            added[phase] += size
        return dict(added)

    def after(self, peak: Peak, other_bytes: int, sudden: bool) -> "HighWater":
        """`other_bytes` is what neighbours held. A rise that wasn't `sudden` crept up."""
        own = (peak.used_bytes or 0) - other_bytes
        if peak.owner == "neighbour" or peak.phase == "down" or self.mark is None or own <= self.mark:
            return self
        # Where the load went unseen, the mark lags behind by more than this rise.
        size = min(own - self.mark, peak.rise_bytes or 0)
        is_step = sudden and peak.owner == "vllm" and peak.phase in ("prefill", "decode")
        added = self.added | {peak.phase: self.added.get(peak.phase, 0) + size}
        return HighWater(own, added, (*self.step_rises, (peak.time, peak.phase, size)) if is_step else self.step_rises)

    def without_steps_since(self, time: float) -> "HighWater":
        return replace(self, step_rises=tuple(rise for rise in self.step_rises if rise[0] < time))
