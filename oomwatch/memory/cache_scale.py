"""The KV cache of a request, at the size that a real start's log shows."""

import math
from dataclasses import dataclass, replace

from oomwatch.engine import releases, signs
from oomwatch.engine.kv_cache import Group, KvLayout
from oomwatch.engine.version import parse_version
from oomwatch.memory.facts import ROUNDING_BYTES, Facts
from oomwatch.memory.setup import Setup
from oomwatch.records.units import MIB


@dataclass(frozen=True, slots=True)
class CacheScale:
    # How much larger a block is than its estimate.
    factor: float = 1
    # For a stand-in: what a request takes at any length, or the tokens of a hybrid model's block.
    fixed_bytes: int = 0
    block_tokens: int = 0

    def applied_to(self, layout: KvLayout) -> KvLayout:
        layout = replace(layout, block_bytes=max(1, round(layout.block_bytes * self.factor)))
        if self.block_tokens:
            return replace(layout, groups=(Group("full", self.block_tokens),))
        if not self.fixed_bytes:
            return layout
        groups = (*layout.groups, Group("recurrent", layout.groups[0].block_tokens))
        return replace(layout, groups=groups, state_blocks=self.fixed_bytes // layout.block_bytes)


def cache_scale(facts: Facts, setup: Setup, layout: KvLayout, pool_bytes: int) -> CacheScale:
    """`layout` is the estimate's, and `pool_bytes` the logged pool or else the estimate's."""
    figures, request, length = facts.failure.figures, facts.request_bytes, setup.logged_length
    estimated = layout.needed_bytes(length)
    if not setup.stand_in:
        # Sizes and the concurrency have two decimals, so they correct only a clear error.
        clear = request and request > 20 * ROUNDING_BYTES and abs(request / estimated - 1) > 0.03
        return CacheScale(request / estimated if request and clear else 1)
    if blocks := figures.state_blocks:
        # The context was checked before the states, so a request fitted: it is taken as half of the pool.
        return CacheScale(pool_bytes / blocks / layout.block_bytes, block_tokens=math.ceil(2 * length / blocks))
    if needed := figures.kv_needed_bytes:
        fixed = _fixed_bytes(facts, length, needed, figures.kv_available_bytes or 0)
        return CacheScale((needed - fixed) / estimated, fixed)
    # The count of tokens is the more exact, but says little where layers keep only a window.
    if (tokens := facts.pool_tokens) and not (request and abs(pool_bytes / tokens * length / request - 1) > 0.01):
        return CacheScale(pool_bytes / tokens * layout.groups[0].block_tokens / layout.block_bytes)
    return CacheScale((request or estimated) / estimated)


def _fixed_bytes(facts: Facts, length: int, needed: int, available: int) -> int:
    """The refused length and the one that fits draw a line, which starts at this size."""
    fitting, version = facts.failure.figures.fitting_tokens, parse_version(facts.launch.version)
    if fitting is None:
        # vLLM leaves its estimate out when not even one token fits.
        estimates = version and version in releases.ESTIMATES_LONGEST_CONTEXT
        whole = signs.says(facts.failure, *signs.AFTER_THE_ESTIMATE)
        return min(needed - MIB, available) if estimates and whole else 0
    fixed = needed - (needed - available) * length / max(1, length - fitting)
    return int(fixed) if 10 * ROUNDING_BYTES < fixed < needed else 0
