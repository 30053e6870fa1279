"""How a start would go: the pool that vLLM would size, and what the pool holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from oomwatch.engine.budget import extensible_margin, headroom_for_pool, pool_for_utilization
from oomwatch.engine.cards import DRIVER_SPREAD_BYTES
from oomwatch.engine.flags import effective_int
from oomwatch.engine.kv_cache import KvLayout
from oomwatch.engine.placement import pipeline_stages
from oomwatch.memory.activations import first_start_bytes
from oomwatch.memory.figure import Figure, joint_error
from oomwatch.memory.parts import Parts, estimate_parts, layout_of
from oomwatch.memory.serving import Load
from oomwatch.memory.setup import Setup
from oomwatch.records.incident import Change
from oomwatch.records.ledger import Ledger

# The figures for which a typical value may stand in.
Unknown = Literal["flags", "version", "total", "weights", "tokens"]


@dataclass(frozen=True, slots=True)
class Rank:
    """One GPU. All of a pipeline stage's GPUs are alike."""

    parts: Parts
    layout: KvLayout
    # Negative where the budget is overdrawn.
    pool: Figure
    ledger: Ledger
    layers: range


@dataclass(frozen=True, slots=True)
class Precedent:
    """How a step of a real start went, and the margin that the estimate gives for that start."""

    passed: bool
    margin_bytes: int


@dataclass(frozen=True, slots=True)
class MemoryModel:
    setup: Setup
    ranks: list[Rank]
    estimator: Callable[[Setup], "MemoryModel"]
    load: Load = field(default_factory=Load)
    # By step, what a real start showed.
    precedents: Mapping[str, Precedent] = field(default_factory=dict)
    unknown: frozenset[Unknown] = frozenset()
    # Where the pool is that of a real start.
    logged_kv_tokens: int | None = None
    # How far off one request's cache may be, where it was scaled from a log without the model's config.
    request_error_bytes: int = 0
    # On the CPU: by how much the pool may grow in host RAM, where that is known.
    host_room_bytes: int | None = None

    def after(self, changes: Sequence[Change]) -> "MemoryModel":
        return replace(self.estimator(self.setup.changed(changes)), load=self.load)

    @property
    def tightest(self) -> Rank:
        """Every stage gets as many blocks as the one with the fewest."""
        return min(self.ranks, key=lambda rank: rank.pool.size / rank.layout.block_bytes)

    @property
    def longest_context(self) -> int:
        fitting = self.tightest.layout.longest_context(self.tightest.pool.size)
        unlimited = self.setup.launch.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == "1"
        limit = None if unlimited else self.setup.model_limit
        return min(fitting, limit or max(self.setup.max_model_len, fitting if fitting < 2**31 else 0))

    @property
    def max_model_len(self) -> int:
        if self.setup.fits_length_itself:
            return max(1, min(self.setup.max_model_len, self.longest_context))
        return self.setup.max_model_len

    @property
    def kv_tokens(self) -> int:
        rank = self.tightest
        return self.logged_kv_tokens or rank.layout.logged_tokens(rank.pool.size, self.max_model_len)


def estimate_model(setup: Setup) -> MemoryModel:
    """Return the model that the shape and the flags alone give."""
    stages = pipeline_stages(setup.shape, setup.launch)
    ranks = [make_rank(setup, stage, estimate_parts(setup, stage), layout_of(setup, stage)) for stage in stages]
    return MemoryModel(setup, ranks, estimate_model)


def later_start(model: MemoryModel) -> MemoryModel:
    """Return the model of a start that finds its kernels compiled. One that rests on a real start stays as it is."""
    if model.estimator is not estimate_model:
        return model
    ranks = []
    for rank in model.ranks:
        peak, saved = rank.parts.activation, first_start_bytes(model.setup, rank.layers)
        parts = replace(rank.parts, activation=replace(peak, size=peak.size - saved, slack=peak.slack - saved))
        ranks.append(make_rank(model.setup, rank.layers, parts, rank.layout))
    return replace(model, ranks=ranks)


def make_rank(setup: Setup, stage: range, parts: Parts, layout: KvLayout) -> Rank:
    ledger = _ledger(setup, parts)
    pool = _pool(setup, parts, layout, ledger)
    ledger.kv_pool_bytes, ledger.basis["kv_pool_bytes"] = max(0, pool.size), "estimated"
    headroom = headroom_for_pool(setup.rules, ledger, ledger.kv_pool_bytes)
    if headroom is not None:
        ledger.headroom_bytes = headroom - (ledger.unattributed_bytes or 0)
        ledger.basis["headroom_bytes"] = "estimated"
    return Rank(parts, layout, pool, ledger, stage)


def provisional_pool(setup: Setup, parts: Parts) -> Figure:
    """Return an extensible pool's first size: before the warm-up and the graphs, and without a margin."""
    inside = (parts.weights, parts.activation, parts.non_torch)
    size = int((setup.total_bytes or 0) * setup.utilization) - sum(part.size for part in inside)
    return Figure(size, joint_error(*inside), slack=sum(part.slack for part in inside))


def _pool(setup: Setup, parts: Parts, layout: KvLayout, ledger: Ledger) -> Figure:
    if blocks := effective_int(setup.launch, "--num-gpu-blocks-override"):
        return Figure(blocks * layout.block_bytes)
    if setup.rules.pinned:
        return Figure(setup.pinned_bytes or parts.pool_offset_bytes)
    rules = setup.rules
    # The extensible cache is sized from what is really free, so it sees the allocator's gaps.
    seen = parts.unattributed.size if rules.extensible else 0
    if parts.late_bytes:
        ledger = replace(ledger, other_processes_bytes=parts.other_processes.size - parts.late_bytes)
    size = (pool_for_utilization(rules, ledger, setup.utilization) or 0) - seen + parts.pool_offset_bytes
    inside = [parts.weights, _kept_peak(setup, parts), parts.non_torch]
    inside += [parts.context] if rules.context_inside or rules.extensible else []
    inside += [parts.cuda_graph] if rules.graphs_inside else []
    if setup.gpu and setup.gpu.name and setup.gpu.used_bytes is None and not parts.weights.measured:
        inside.append(Figure(0, DRIVER_SPREAD_BYTES))
    return Figure(size, joint_error(*inside), slack=sum(part.slack for part in inside))


def _kept_peak(setup: Setup, parts: Parts) -> Figure:
    """An extensible pool keeps the larger of the profile's peak and the warm-up's free."""
    if not setup.rules.extensible:
        return parts.activation
    peak = max(parts.activation, parts.warm_up, key=lambda peak: peak.size)
    # vLLM's margin grows with a large peak, and so does the error.
    error = extensible_margin(peak.size + peak.error) - extensible_margin(peak.size) + peak.error
    return replace(peak, error=error, slack=min(peak.slack, peak.size - parts.warm_up.size))


def _ledger(setup: Setup, parts: Parts) -> Ledger:
    gpu, parts = setup.gpu, replace(parts, activation=_kept_peak(setup, parts))
    ledger = Ledger(gpu=gpu.gpu if gpu else None, uuid=gpu.uuid if gpu else None, total_bytes=setup.total_bytes)
    for name in ("weights", "activation", "non_torch", "context", "cuda_graph", "other_processes", "unattributed"):
        figure: Figure = getattr(parts, name)
        if figure.size or figure.measured or name not in ("other_processes", "unattributed"):
            setattr(ledger, f"{name}_bytes", figure.size)
            ledger.basis[f"{name}_bytes"] = "measured" if figure.measured else "estimated"
    if gpu is None:
        ledger.unknown = dict.fromkeys(("total_bytes", "headroom_bytes"), "no GPU was given or found")
    else:
        # A size that was read has its use beside it; one that was typed or inferred doesn't.
        ledger.basis["total_bytes"] = "estimated" if gpu.used_bytes is None else "measured"
    return ledger
