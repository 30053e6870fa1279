"""How a start would go: the pool that vLLM would size, and what the pool holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from oomwatch.engine.budget import headroom_for_pool, pool_for_utilization
from oomwatch.engine.cards import DRIVER_SPREAD_BYTES
from oomwatch.engine.flags import effective_int
from oomwatch.engine.kv_cache import KvLayout
from oomwatch.engine.placement import pipeline_stages
from oomwatch.memory.figure import Figure, joint_error
from oomwatch.memory.parts import Parts, estimate_parts, layout_of
from oomwatch.memory.setup import Setup
from oomwatch.records.ledger import Ledger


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
    # By step, what a real start showed.
    precedents: Mapping[str, Precedent] = field(default_factory=dict)
    # Where the pool is that of a real start.
    logged_kv_tokens: int | None = None
    # How far off one request's cache may be, where it was scaled from a log without the model's config.
    request_error_bytes: int = 0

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


Estimator = Callable[[Setup], MemoryModel]


def estimate_model(setup: Setup) -> MemoryModel:
    stages = pipeline_stages(setup.shape, setup.launch)
    ranks = [make_rank(setup, stage, estimate_parts(setup, stage), layout_of(setup, stage)) for stage in stages]
    return MemoryModel(setup, ranks)


def make_rank(setup: Setup, stage: range, parts: Parts, layout: KvLayout) -> Rank:
    ledger = _ledger(setup, parts)
    pool = _pool(setup, parts, layout, ledger)
    ledger.kv_pool_bytes, ledger.basis["kv_pool_bytes"] = max(0, pool.size), "estimated"
    headroom = headroom_for_pool(setup.rules, ledger, ledger.kv_pool_bytes)
    if headroom is not None:
        ledger.headroom_bytes = headroom - (ledger.unattributed_bytes or 0)
        ledger.basis["headroom_bytes"] = "estimated"
    return Rank(parts, layout, pool, ledger, stage)


def _pool(setup: Setup, parts: Parts, layout: KvLayout, ledger: Ledger) -> Figure:
    if blocks := effective_int(setup.launch, "--num-gpu-blocks-override"):
        return Figure(blocks * layout.block_bytes)
    if pinned := effective_int(setup.launch, "--kv-cache-memory-bytes"):
        return Figure(pinned)
    rules = setup.rules
    # The extensible cache is sized from what is really free, so it sees the allocator's gaps.
    seen = parts.unattributed.size if rules.extensible else 0
    size = (pool_for_utilization(rules, ledger, setup.utilization) or 0) - seen + parts.pool_offset_bytes
    inside = [parts.weights, parts.activation, parts.non_torch]
    inside += [parts.context] if rules.context_inside or rules.extensible else []
    inside += [parts.cuda_graph] if rules.graphs_inside else []
    if setup.gpu and setup.gpu.name and setup.gpu.used_bytes is None and not parts.weights.measured:
        inside.append(Figure(0, DRIVER_SPREAD_BYTES))
    return Figure(size, joint_error(*inside), slack=sum(part.slack for part in inside))


def _ledger(setup: Setup, parts: Parts) -> Ledger:
    gpu = setup.gpu
    ledger = Ledger(gpu=gpu.gpu if gpu else None, uuid=gpu.uuid if gpu else None, total_bytes=setup.total_bytes)
    for name in ("weights", "activation", "non_torch", "context", "cuda_graph", "other_processes", "unattributed"):
        figure: Figure = getattr(parts, name)
        size = figure.size + (parts.serving_bytes if name == "unattributed" else 0)
        if size or figure.measured or name not in ("other_processes", "unattributed"):
            setattr(ledger, f"{name}_bytes", size)
            ledger.basis[f"{name}_bytes"] = "measured" if figure.measured else "estimated"
    if gpu is None:
        ledger.unknown = dict.fromkeys(("total_bytes", "headroom_bytes"), "no GPU was given or found")
    else:
        # A size that was read has its use beside it; one that was typed or inferred doesn't.
        ledger.basis["total_bytes"] = "estimated" if gpu.used_bytes is None else "measured"
    return ledger
