"""A what-if: a real start's figures, each moved by as much as its estimate moves with the changed flags."""

import bisect
from dataclasses import dataclass, replace

from oomwatch.engine.budget import inside_bytes
from oomwatch.engine.model_config.families import UNUSUAL_CACHE_NAME
from oomwatch.memory.checks import Step, run_checks
from oomwatch.memory.figure import Figure, estimate
from oomwatch.memory.model import MemoryModel, Precedent, Rank, estimate_model, make_rank
from oomwatch.memory.parts import Parts
from oomwatch.memory.setup import Setup
from oomwatch.records.incident import Change
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.machine import GpuState
from oomwatch.records.units import GIB, MIB
from oomwatch.records.vocabulary import Cause

_PARTS = ("weights", "activation", "non_torch", "context", "cuda_graph")
# The share of a change that is in doubt without the model's config, where it is less than usual.
_STAND_IN_DOUBTS = {"weights": 0.1}
# Logs round to 0.01 GiB.
_ROUNDING_BYTES = GIB // 200 + 1
# Where a log doesn't say how much was missing, and how much more may have followed the failed allocation.
_USUAL_SHORTFALL_BYTES = 256 * MIB
_FAILED_STEP: dict[Cause, Step] = {
    "weights_too_large": "weights",
    "profile_activations": "profile",
    "no_kv_budget": "budget",
    "context_exceeds_kv": "context",
    "state_cache_too_small": "state",
    "cuda_graphs": "graphs",
    "sampler_warmup": "sampler",
}
_SERVING_CAUSES = ("prefill_activations", "decode_batch", "logprobs", "multimodal_encoder", "fragmentation")


@dataclass(frozen=True, slots=True)
class Baseline:
    launch: Launch
    ledger: Ledger
    served: bool
    # What ended it.
    cause: Cause | None = None
    shortfall_bytes: int | None = None
    # The KV cache of one request of its `--max-model-len`.
    request_bytes: int | None = None

    def measured(self, field: str) -> int | None:
        size: int | None = getattr(self.ledger, field)
        return size if self.ledger.basis.get(field) == "measured" else None


class WhatIf:
    """An Estimator. `before` is the setup of the real start."""

    def __init__(self, baseline: Baseline, before: Setup) -> None:
        self._baseline, self._before = baseline, before
        self._estimated = estimate_model(before).tightest
        self._block_scale = self._measured_block_scale()
        self._real = self._calibrated()
        self._precedents = self._read_precedents()

    def __call__(self, setup: Setup) -> MemoryModel:
        estimated = estimate_model(setup).tightest
        parts = replace(self._real.parts, other_processes=self._neighbours(estimated.parts))
        for name in _PARTS:
            figures = (getattr(rank.parts, name) for rank in (self._real, self._estimated, estimated))
            moved = self._moved(_STAND_IN_DOUBTS.get(name, 0.6), *figures)
            parts = replace(parts, **{name: moved})  # type: ignore[arg-type]
        rank = self._rank(setup, estimated, parts)
        if self._baseline.measured("kv_pool_bytes") and rank.pool.size == self._real.pool.size:
            rank = replace(rank, pool=Figure(rank.pool.size, measured=True))
            rank.ledger.basis["kv_pool_bytes"] = "measured"
        same = (rank.pool.size, rank.layout) == (self._real.pool.size, self._real.layout)
        same = same and setup.max_model_len == self._before.max_model_len
        tokens = self._baseline.measured("kv_tokens") if same else None
        return MemoryModel(setup, [rank], self._precedents, tokens, self._request_error(setup, rank))

    def _request_error(self, setup: Setup, rank: Rank) -> int:
        """A window or a state needn't follow the context, nor MLA the number of GPUs: the cache may stay as it was."""
        if not setup.stand_in or not UNUSUAL_CACHE_NAME.search(setup.launch.model or ""):
            return 0
        unchanged = setup.changed([Change("--tensor-parallel-size", to=self._before.tensor)])
        layout = self._rank(unchanged, estimate_model(unchanged).tightest, rank.parts).layout
        return abs(rank.layout.needed_bytes(setup.max_model_len) - layout.needed_bytes(self._before.max_model_len))

    def _rank(self, setup: Setup, estimated: Rank, parts: Parts) -> Rank:
        layout = replace(estimated.layout, block_bytes=max(1, round(estimated.layout.block_bytes * self._block_scale)))
        return make_rank(setup, estimated.layers, parts, layout)

    def _moved(self, stand_in_doubt: float, real: Figure, before: Figure, after: Figure) -> Figure:
        if after.size == before.size:
            return real
        size = real.size * after.size / before.size if before.size else after.size
        doubt = stand_in_doubt if self._before.stand_in else max(0.1, after.error / max(after.size, 1))
        return estimate(size, real.error + (doubt * abs(size - real.size) if after.size else 0))

    def _neighbours(self, estimated: Parts) -> Figure:
        return estimated.other_processes if estimated.other_processes.measured else self._real.parts.other_processes

    def _measured_block_scale(self) -> float:
        """A stand-in's cache gets the size that the log shows."""
        layout, ledger, length = self._estimated.layout, self._baseline.ledger, self._before.max_model_len
        if not self._before.stand_in:
            return 1
        if request := self._baseline.request_bytes:
            # The count of tokens is the more exact, but says little where layers keep only a window.
            by_tokens = (ledger.kv_pool_bytes or 0) / (ledger.kv_tokens or 1) * length
            if abs(by_tokens / request - 1) > 0.01:
                return request / (layout.request_blocks(length) * layout.block_bytes)
        return (
            (ledger.kv_pool_bytes or 1) / (ledger.kv_tokens or 1) * layout.groups[0].block_tokens / layout.block_bytes
        )

    def _calibrated(self) -> Rank:
        """The real start's rank: measured where it can be, and adding up to the pool that was seen."""
        parts = self._estimated.parts
        for name in _PARTS:
            if (size := self._baseline.measured(f"{name}_bytes")) is not None:
                parts = replace(parts, **{name: Figure(size, measured=True)})  # type: ignore[arg-type]
        others = self._baseline.ledger.other_processes_bytes or 0
        parts = replace(
            parts, other_processes=Figure(others, measured=bool(self._baseline.measured("other_processes_bytes")))
        )
        rank = self._rank(self._before, self._estimated, parts)
        pool = self._seen_pool(rank)
        if pool is not None and not self._before.rules.pinned:
            excess = rank.pool.size - pool
            if not parts.activation.measured:
                # The peak is what the budget gave to nothing else.
                peak = max(0, parts.activation.size + excess)
                excess -= peak - parts.activation.size
                parts = replace(parts, activation=Figure(peak))
            # With the pool known, errors within the budget no longer matter.
            weights, non_torch = replace(parts.weights, error=0, slack=0), replace(parts.non_torch, error=0)
            parts = replace(parts, weights=weights, non_torch=non_torch, pool_offset_bytes=-excess)
        return self._with_shortfall(self._rank(self._before, self._estimated, parts))

    def _seen_pool(self, rank: Rank) -> int | None:
        """The count of tokens is exact where the size in GiB is rounded, or was never printed."""
        pool, tokens = self._baseline.measured("kv_pool_bytes"), self._baseline.measured("kv_tokens")
        if not tokens:
            return pool
        layout, length = rank.layout, self._before.max_model_len
        sizes = range(0, 2**41, layout.block_bytes)
        exact = layout.block_bytes * bisect.bisect_left(
            sizes, tokens, key=lambda size: layout.logged_tokens(size, length)
        )
        return exact if pool is None or abs(exact - pool) <= _ROUNDING_BYTES + layout.block_bytes else pool

    def _with_shortfall(self, rank: Rank) -> Rank:
        """Where it ran out although the ledger leaves room, something that no figure shows took that room."""
        baseline, parts = self._baseline, rank.parts
        shortfall = baseline.shortfall_bytes or _USUAL_SHORTFALL_BYTES
        if baseline.served and baseline.cause in _SERVING_CAUSES:
            parts = replace(parts, serving_bytes=max(0, (rank.ledger.headroom_bytes or 0) + shortfall))
        elif not baseline.served and baseline.cause in ("cuda_graphs", "sampler_warmup"):
            checks = run_checks(MemoryModel(self._before, [rank]))
            margin = next((check.margin_bytes for check in checks if check.step == _FAILED_STEP[baseline.cause]), 0)
            hidden = max(0, parts.unattributed.size + margin + shortfall)
            parts = replace(parts, unattributed=estimate(hidden, shortfall + _USUAL_SHORTFALL_BYTES))
        return self._rank(self._before, self._estimated, parts)

    def _read_precedents(self) -> dict[str, Precedent]:
        checks = run_checks(MemoryModel(self._before, [self._real]))
        if self._baseline.served:
            return {check.step: Precedent(True, check.margin_bytes) for check in checks}
        failed = _FAILED_STEP.get(self._baseline.cause or "undetermined")
        steps = [check.step for check in checks]
        reached = checks[: steps.index(failed) + 1] if failed in steps else []
        return {check.step: Precedent(check.step != failed, check.margin_bytes) for check in reached}


def inferred_gpu(baseline: Baseline, before: Setup) -> GpuState | None:
    """Most versions log the GPU's size only at DEBUG level, but the budget's parts add up to a share of it."""
    if baseline.ledger.total_bytes:
        total, measured = baseline.ledger.total_bytes, baseline.measured("total_bytes")
        return GpuState(baseline.ledger.gpu or 0, total_bytes=total, used_bytes=0 if measured else None)
    weights, pool = baseline.measured("weights_bytes"), baseline.measured("kv_pool_bytes")
    if weights is None or pool is None or before.rules.pinned:
        return None
    gpu = GpuState(0, total_bytes=int((weights + max(pool, 0)) / before.utilization) + 3 * GIB)
    ledger = estimate_model(replace(before, gpu=gpu)).tightest.ledger
    for name in _PARTS:
        setattr(ledger, f"{name}_bytes", baseline.measured(f"{name}_bytes") or getattr(ledger, f"{name}_bytes"))
    budget = (pool + inside_bytes(before.rules, ledger)) / before.utilization
    beyond = (ledger.context_bytes or 0) + GIB if before.rules.extensible and before.utilization > 0.95 else 0
    return GpuState(0, total_bytes=max(GIB, int(budget) + beyond))
