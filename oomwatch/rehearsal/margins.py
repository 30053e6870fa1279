"""Whether a start's result is sure: the simulation's known error, and what a restart may change."""

import math
from dataclasses import dataclass, replace

from oomwatch.advice.solver import solve
from oomwatch.engine.cards import CARDS, DRIVER_SPREAD_BYTES, Card
from oomwatch.engine.placement import gpu_count
from oomwatch.memory.activations import first_start_bytes
from oomwatch.memory.checks import run_checks
from oomwatch.memory.model import MemoryModel
from oomwatch.memory.overheads import context_size, non_torch_size
from oomwatch.records.incident import Fix
from oomwatch.records.rehearsal import LoadResult
from oomwatch.records.units import GIB, format_bytes

# The pool's largest error on the fitted card, on one GPU and on several: docs/gpusim.md.
_FITTED_ERROR_BYTES, _FITTED_SPREAD_ERROR_BYTES = 0.02 * GIB, 0.12 * GIB
# Of the graphs' memory on another card, as `graph_size` assumes for a large one.
_GRAPH_DOUBT = 0.2
# The steps at which vLLM compares two figures, so that the margin is exact even where it refuses to start.
# An extensible pool's first check is none of them: its second is stricter by more than any error.
_REFUSALS = {
    "free_check": "the free memory and what --gpu-memory-utilization asks for",
    "context": "the KV pool and one request of --max-model-len",
    "state": "the KV pool and the states of --max-num-seqs requests",
}


@dataclass(frozen=True, slots=True)
class KnownError:
    """By how much a real card may differ: in the memory free at the start, in the pool, and in the headroom."""

    free: int
    pool: int
    headroom: int


@dataclass(frozen=True, slots=True)
class CloseCall:
    # A clause that gives the margin.
    text: str
    error_bytes: int


def known_error(model: MemoryModel, card: Card, survived: bool = True) -> KnownError:
    """A pool that vLLM sizes itself takes up the error of all that vLLM measures, which then spares the headroom."""
    setup, rules = model.setup, model.setup.rules
    if card.overheads.guessed:
        context, inside = context_size(setup.launch, setup.gpu).error, non_torch_size(setup).error
        graphs = _GRAPH_DOUBT * model.tightest.parts.cuda_graph.size
    else:
        context = inside = int(_FITTED_SPREAD_ERROR_BYTES if gpu_count(setup.launch) > 1 else _FITTED_ERROR_BYTES)
        graphs = 0
    # A size from a card's box is more than CUDA sees, which can only have helped the server.
    real_gib = next(each.gib for each in CARDS.values() if each.product == card.product)
    excess = int((card.gib - real_gib) * GIB) if survived and card.gib == card.sold_as_gib else 0
    everything = int(math.hypot(context, inside, graphs, DRIVER_SPREAD_BYTES)) + excess
    if rules.pinned:
        return KnownError(context, 0, everything)
    if rules.extensible:
        return KnownError(context, everything, 0)
    return KnownError(context, int(math.hypot(inside, DRIVER_SPREAD_BYTES)) + excess, int(math.hypot(context, graphs)))


def close_call(model: MemoryModel, error: KnownError, loads: list[LoadResult], survived: bool) -> CloseCall | None:
    """Return the margin that is within the error, if any. Of a failed allocation, the whole shortage is never seen."""
    tightest = tightest_load(loads)
    if survived and tightest and (left := tightest.headroom_bytes or 0) < error.headroom:
        return CloseCall(f"it survived the load {tightest.name} with only {format_bytes(left)} left", error.headroom)
    for check in run_checks(model):
        precedent, doubt = model.precedents.get(check.step), error.free if check.step == "free_check" else error.pool
        if check.step not in _REFUSALS or precedent is None or precedent.passed != survived:
            continue
        if check.step != "free_check" and model.setup.fits_length_itself:
            continue
        # Where the model contradicts what happened, it knows no margin.
        if 0 < precedent.margin_bytes * (1 if survived else -1) < doubt:
            gap = f"{format_bytes(abs(precedent.margin_bytes))} between {_REFUSALS[check.step]}"
            return CloseCall(f"it {'started' if survived else 'refused to start'}, with only {gap}", doubt)
    return None


def fixes_for_close_call(model: MemoryModel, call: CloseCall) -> list[Fix]:
    """Return the fixes that hold on a card with that much less memory."""
    gpu = model.setup.gpu
    smaller = gpu and replace(gpu, total_bytes=(gpu.total_bytes or 0) - call.error_bytes)
    return [fix for fix in solve(model.estimator(replace(model.setup, gpu=smaller))) if fix.changes]


def restart_may_fail(model: MemoryModel, loads: list[LoadResult], error_bytes: int) -> bool:
    """A restart finds its kernels compiled, measures a lower peak, and gives the difference to the pool."""
    rules, tightest = model.setup.rules, tightest_load(loads)
    growth = 0 if rules.pinned or rules.extensible else first_start_bytes(model.setup, model.tightest.layers)
    return growth > 0 and (tightest is None or (tightest.headroom_bytes or 0) < growth + error_bytes)


def tightest_load(loads: list[LoadResult]) -> LoadResult | None:
    measured = [load for load in loads if load.survived and load.headroom_bytes is not None]
    return min(measured, key=lambda load: load.headroom_bytes or 0, default=None)
