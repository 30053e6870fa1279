"""The steps at which memory can run out, each with its margin: those of a start, the serving peak and KV demand."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from oomwatch.engine import releases
from oomwatch.engine.budget import TORCH_CAP_RESERVE_BYTES
from oomwatch.engine.weights import loading_bytes
from oomwatch.memory.activations import first_start_bytes
from oomwatch.memory.figure import Figure, estimate, joint_error
from oomwatch.memory.holders import CONTEXT_OR_DESKTOP_BYTES
from oomwatch.memory.model import MemoryModel, Precedent, Rank, provisional_pool
from oomwatch.memory.serving import step_bytes
from oomwatch.memory.setup import Setup
from oomwatch.memory.shortage import Step
from oomwatch.records.units import MIB
from oomwatch.records.vocabulary import Cause

# For what the profile skips: attention's buffers and the allocator's waste.
SERVING_ROOM_BYTES = 256 * MIB
# vLLM's own measurements, in v1/worker/extensible_kv_cache.py: a step needs 25% to 45% beyond its allocated peak.
STEP_WASTE = 0.35
WHILE_SERVING: tuple[Step, ...] = ("serving", "demand")
# The steps that a larger pool helps.
FILLING_THE_POOL: tuple[Step, ...] = ("provisional", "budget", "context", "state", "demand")


@dataclass(frozen=True, slots=True)
class Check:
    step: Step
    cause: Cause
    needed_bytes: int
    available_bytes: int
    error_bytes: int
    rank: Rank
    # How much larger the margin may turn out, beyond the error.
    slack_bytes: int = 0
    # How much more room there is than in a real start that passed this step.
    proven_bytes: int | None = None

    @property
    def margin_bytes(self) -> int:
        return self.available_bytes - self.needed_bytes

    @property
    def spare_bytes(self) -> int:
        """What can be taken away with the step still sure to pass; negative where it isn't sure now."""
        sure = self.margin_bytes - self.error_bytes
        return sure if self.proven_bytes is None else max(sure, self.proven_bytes)

    @property
    def passes(self) -> bool | None:
        if self.spare_bytes >= 0:
            return True
        return False if self.margin_bytes < -self.error_bytes - self.slack_bytes else None


def run_checks(model: MemoryModel) -> list[Check]:
    """Return the checks in the order of a server's life, each for the GPU where it is tightest."""
    per_rank = [list(_rank_checks(model, rank)) for rank in model.ranks]
    checks = [min(alike, key=lambda check: check.margin_bytes) for alike in zip(*per_rank, strict=True)]
    return [_after_precedent(check, model.precedents.get(check.step)) for check in checks]


def check_of(model: MemoryModel, step: str) -> Check | None:
    return next((check for check in run_checks(model) if check.step == step), None)


def deciding(model: MemoryModel) -> Check:
    """Return the first step of a start that fails, or probably does; else the nearest to failing."""
    checks = [check for check in run_checks(model) if check.step not in WHILE_SERVING]
    failed = [check for check in checks if check.passes is False]
    failed = failed or [check for check in checks if check.margin_bytes < 0]
    return failed[0] if failed else min(checks, key=lambda check: (bool(check.passes), check.margin_bytes))


def leaves_room(setup: Setup, step: Step) -> bool:
    """Return whether a smaller pool helps this step. An extensible pool is tiny until the warm-up is over."""
    if setup.total_bytes is None:
        return False
    if step == "free_check":
        return not setup.rules.pinned
    return step == "serving" or (step in ("allocation", "graphs", "sampler") and not setup.rules.extensible)


def _after_precedent(check: Check, precedent: Precedent | None) -> Check:
    """A step that passed in a real start also passes with more room. One that failed there also fails with less."""
    if precedent is None:
        return check
    gain = check.margin_bytes - precedent.margin_bytes
    before = max(precedent.margin_bytes, 0) if precedent.passed else min(precedent.margin_bytes, -1)
    check = replace(check, available_bytes=check.needed_bytes + before + gain)
    if precedent.passed:
        return replace(check, proven_bytes=gain)
    return check if gain > 0 else replace(check, slack_bytes=-check.error_bytes)


def _rank_checks(model: MemoryModel, rank: Rank) -> Iterator[Check]:
    if model.setup.total_bytes is None:
        yield from _pool_checks(model, rank, rank.pool)
        if model.load.work:
            # Nothing tells how much room there is.
            yield Check("serving", "prefill_activations", _serving_peak(model, rank).size, 0, 0, rank)
    else:
        yield from _gpu_checks(model, rank, model.setup.total_bytes)
    if requests := min(model.load.requests, model.setup.sequences):
        needed = rank.layout.needed_bytes(min(model.load.tokens, model.setup.max_model_len), requests)
        yield _pool_check(model, rank, rank.pool, "demand", "kv_exhaustion", needed)


def _gpu_checks(model: MemoryModel, rank: Rank, total: int) -> Iterator[Check]:
    setup, parts, rules = model.setup, rank.parts, model.setup.rules
    others = parts.other_processes.size
    crowded = others > CONTEXT_OR_DESKTOP_BYTES

    def check(step: Step, cause: Cause, needed: int, available: int, *doubts: Figure) -> Check:
        by_neighbour = crowded and (step == "free_check" or available < needed <= available + others)
        cause, slack = "other_process" if by_neighbour else cause, sum(doubt.slack for doubt in doubts)
        return Check(step, cause, needed, available, joint_error(*doubts), rank, slack)

    free = total - parts.context.size - others
    if rules.free_check:
        yield check("free_check", "utilization_too_high", int(total * setup.utilization), free, parts.context)
    loading = parts.weights.size + parts.non_torch.size + loading_bytes(setup.shape, setup.launch, rank.layers)
    yield check("weights", "weights_too_large", loading, free, parts.context, parts.weights)
    free -= parts.weights.size + parts.non_torch.size
    loaded = [parts.context, parts.weights, parts.non_torch]
    yield check("profile", "profile_activations", parts.activation.size, free, *loaded, parts.activation)
    free -= parts.unattributed.size
    graphs, warm_up, peak = parts.cuda_graph, parts.warm_up, _serving_peak(model, rank)
    if setup.version in releases.ESTIMATES_GRAPHS:
        yield check("graph_estimate", "cuda_graphs", graphs.size, free, *loaded, graphs)
    if rules.extensible:
        first = _pool_checks(model, rank, provisional_pool(setup, parts))
        failing = next((each for each in first if each.margin_bytes < 0), None)
        tightest = min(first, key=lambda each: each.margin_bytes)
        yield replace(tightest, step="provisional", cause=(failing or tightest).cause)
        yield check("sampler", "sampler_warmup", warm_up.size, free, *loaded, warm_up)
        yield check("graphs", "cuda_graphs", graphs.size, free, *loaded, graphs)
        yield from _pool_checks(model, rank, rank.pool)
        # vLLM measures all that is resident, and keeps a margin of its own.
        free -= rank.pool.size + graphs.size + TORCH_CAP_RESERVE_BYTES
        yield check("serving", "prefill_activations", peak.size, free, peak, parts.unattributed)
        return
    yield from _pool_checks(model, rank, rank.pool)
    # The pool takes up whatever the profile gets wrong, so only what lies outside the budget is in doubt.
    doubts = [parts.unattributed, *(loaded if rules.pinned else loaded[:1])]
    # A start that finds its kernels compiled has a lower peak, and the pool takes the difference.
    free -= rank.pool.size + (0 if rules.pinned else _compiling_bytes(setup, rank))
    pool = max(0, rank.pool.size)
    yield check("allocation", "utilization_too_high", pool, free + pool, *doubts)
    doubts.append(replace(graphs, error=graphs.error // 2) if rules.graphs_inside else graphs)
    yield check("graphs", "cuda_graphs", graphs.size, free, *doubts)
    free -= graphs.size
    if not setup.is_v0:
        yield check("sampler", "sampler_warmup", warm_up.size, free, *doubts, *([warm_up] if rules.pinned else []))
    yield check("serving", "prefill_activations", peak.size + SERVING_ROOM_BYTES, free, *doubts, peak)


def _pool_checks(model: MemoryModel, rank: Rank, pool: Figure) -> list[Check]:
    setup, layout = model.setup, rank.layout
    needed = layout.needed_bytes(1 if setup.fits_length_itself else setup.max_model_len)
    checks = [
        Check("budget", "no_kv_budget", 1, pool.size, pool.error, rank, pool.slack),
        _pool_check(model, rank, pool, "context", "context_exceeds_kv", needed),
    ]
    if setup.shape.recurrence and not setup.eager and setup.version in releases.CHECKS_STATE_BLOCKS:
        state = setup.sequences * layout.block_bytes
        error = pool.error + state // 10
        checks.append(Check("state", "state_cache_too_small", state, pool.size, error, rank, pool.slack))
    return checks


def _pool_check(model: MemoryModel, rank: Rank, pool: Figure, step: Step, cause: Cause, needed: int) -> Check:
    error = pool.error + (needed // 4 if model.setup.shape.cache_doubts else 0) + model.request_error_bytes
    return Check(step, cause, needed, pool.size, error, rank, pool.slack)


def _compiling_bytes(setup: Setup, rank: Rank) -> int:
    return min(rank.parts.activation.slack, first_start_bytes(setup, rank.layers))


def _serving_peak(model: MemoryModel, rank: Rank) -> Figure:
    """The profile's own peak recurs, less what compiling added. Only work beyond it is in doubt."""
    parts, load = rank.parts, model.load
    profiled = max(parts.activation.size - _compiling_bytes(model.setup, rank), parts.warm_up.size)
    step = load.measured * step_bytes(model.setup, load.work) if load.work else 0
    size = max(profiled, load.scale * step)
    # A real step that exceeded its estimate has shown its waste.
    return estimate(size, max(0, step * max(1 + STEP_WASTE, load.scale + STEP_WASTE / 3) - size))
