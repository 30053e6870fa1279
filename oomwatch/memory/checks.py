"""The steps of start-up at which memory can run out, each with its margin."""

from dataclasses import dataclass, replace
from typing import Literal

from oomwatch.engine.weights import weight_bytes
from oomwatch.memory.activations import sampler_bytes, workspace_bytes
from oomwatch.memory.figure import Figure, joint_error
from oomwatch.memory.holders import CONTEXT_OR_DESKTOP_BYTES
from oomwatch.memory.model import MemoryModel, Precedent, Rank
from oomwatch.memory.setup import Setup
from oomwatch.records.incident import Change
from oomwatch.records.vocabulary import Cause

Step = Literal["free_check", "weights", "profile", "budget", "context", "allocation", "state", "graphs", "sampler"]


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

    @property
    def margin_bytes(self) -> int:
        return self.available_bytes - self.needed_bytes

    @property
    def passes(self) -> bool | None:
        if self.margin_bytes >= self.error_bytes:
            return True
        return False if self.margin_bytes < -self.error_bytes - self.slack_bytes else None


def run_checks(model: MemoryModel) -> list[Check]:
    """In the order of start-up, each for the GPU where it is tightest."""
    per_rank = [_rank_checks(model, rank) for rank in model.ranks]
    checks = [min(alike, key=lambda check: check.margin_bytes) for alike in zip(*per_rank, strict=True)]
    return [_after_precedent(check, model.precedents.get(check.step)) for check in checks]


def deciding(checks: list[Check]) -> Check:
    """The first that fails, or probably does; else the nearest to failing."""
    failed = [check for check in checks if check.passes is False]
    failed = failed or [check for check in checks if check.margin_bytes < 0]
    if failed:
        return failed[0]
    return min(checks, key=lambda check: (bool(check.passes), check.margin_bytes))


def starts(model: MemoryModel) -> bool | None:
    return deciding(run_checks(model)).passes


def _after_precedent(check: Check, precedent: Precedent | None) -> Check:
    """The check, corrected by a real start.

    A step that passed there also passes with more room. One that failed there also fails with less.
    """
    if precedent is None:
        return check
    gain = check.margin_bytes - precedent.margin_bytes
    before = max(precedent.margin_bytes, 0) if precedent.passed else min(precedent.margin_bytes, -1)
    certain = gain >= 0 if precedent.passed else gain <= 0
    check = replace(check, available_bytes=check.needed_bytes + before + gain)
    return replace(check, error_bytes=0, slack_bytes=0) if certain else check


def _rank_checks(model: MemoryModel, rank: Rank) -> list[Check]:
    setup, parts = model.setup, rank.parts
    pool_checks = _pool_checks(model, rank)
    if setup.total_bytes is None:
        return pool_checks
    free = setup.total_bytes - parts.context.size - parts.other_processes.size
    crowded = parts.other_processes.size > CONTEXT_OR_DESKTOP_BYTES

    def check(step: Step, cause: Cause, needed: int, available: int, *doubts: Figure) -> Check:
        by_neighbour = crowded and available < needed <= available + parts.other_processes.size
        cause, slack = "other_process" if by_neighbour else cause, sum(doubt.slack for doubt in doubts)
        return Check(step, cause, needed, available, joint_error(*doubts), rank, slack)

    checks = []
    if setup.rules.free_check:
        budget = int(setup.total_bytes * setup.utilization)
        checks.append(check("free_check", "utilization_too_high", budget, free, parts.context))
        if crowded:
            checks[-1] = replace(checks[-1], cause="other_process")
    checks.append(
        check("weights", "weights_too_large", _loading_bytes(setup, rank), free, parts.context, parts.weights)
    )
    free -= parts.weights.size + parts.non_torch.size
    loaded = (parts.context, parts.weights, parts.non_torch)
    checks.append(check("profile", "profile_activations", parts.activation.size, free, *loaded, parts.activation))
    checks += pool_checks
    if setup.rules.extensible:
        return checks
    # The pool takes up whatever the profile gets wrong, so only what lies outside the budget is in doubt.
    doubts = [parts.context, parts.unattributed, *(loaded[1:] if setup.rules.pinned else ())]
    free -= parts.unattributed.size
    # An overdrawn budget fails an earlier step, and says nothing of these.
    pool = max(0, rank.pool.size)
    free += pool - rank.pool.size
    checks.append(check("allocation", "utilization_too_high", pool, free, *doubts))
    graphs = parts.cuda_graph
    doubts.append(replace(graphs, error=graphs.error // 2) if setup.rules.graphs_inside else graphs)
    checks.append(check("graphs", "cuda_graphs", graphs.size, free - pool, *doubts))
    if not setup.is_v0:
        warm_up = _warm_up_bytes(setup, rank)
        doubts += [parts.activation] if setup.rules.pinned else []
        checks.append(check("sampler", "sampler_warmup", warm_up, free - pool - graphs.size, *doubts))
    return checks


def _pool_checks(model: MemoryModel, rank: Rank) -> list[Check]:
    setup, layout, pool = model.setup, rank.layout, rank.pool
    needed = layout.needed_bytes(1 if setup.fits_length_itself else setup.max_model_len)
    error = pool.error + (needed // 4 if setup.shape.cache_doubts else 0) + model.request_error_bytes
    checks = [
        Check("budget", "no_kv_budget", 1, pool.size, pool.error, rank, pool.slack),
        Check("context", "context_exceeds_kv", needed, pool.size, error, rank, pool.slack),
    ]
    if setup.shape.recurrence and not setup.eager and setup.version >= (0, 20, 0):
        state = setup.sequences * layout.block_bytes
        error = pool.error + state // 10
        checks.append(Check("state", "state_cache_too_small", state, pool.size, error, rank, pool.slack))
    return checks


def _loading_bytes(setup: Setup, rank: Rank) -> int:
    """Before 0.13, quantizing to FP8 at load first holds all the 16-bit weights."""
    if setup.version >= (0, 13, 0) or setup.stand_in or setup.launch.flags.get("--quantization") != "fp8":
        return rank.parts.weights.size
    plain = setup.changed([Change("--quantization", direction="unset")])
    return weight_bytes(setup.shape, plain.launch, rank.layers)


def _warm_up_bytes(setup: Setup, rank: Rank) -> int:
    """The sampler runs once more after the pool and the graphs are in place."""
    if rank.layers.stop < setup.shape.layers:
        return 0
    # On a start whose profile peaks lower, the pool takes the difference.
    taken = 0 if setup.rules.pinned else rank.parts.activation.slack
    peak, sampler = rank.parts.activation.size, sampler_bytes(setup) + workspace_bytes(setup) + taken
    # Where the sampler made the peak, what is kept beside it is needed too.
    return peak if setup.stand_in or sampler > 0.7 * peak else sampler
