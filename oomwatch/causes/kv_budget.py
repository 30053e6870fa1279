"""`no_kv_budget`: nothing was left for the pool."""

import math

from oomwatch.advice import avoid
from oomwatch.advice.actions import free_gpu
from oomwatch.advice.batch import fewer_sequences, fewer_tokens, shorter_context
from oomwatch.advice.capacity import larger_pool_fix
from oomwatch.advice.fitting import with_fitting_context
from oomwatch.advice.media import fewer_media, takes_pictures
from oomwatch.advice.pool import is_pinned, pool_of
from oomwatch.advice.resize import larger
from oomwatch.advice.sentences import ledger_figure, listing, share_of
from oomwatch.advice.weights import lighter_weights, offload
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.expectation import expected
from oomwatch.memory.failure_context import Scene
from oomwatch.memory.model_size import likely_size, weights_per_gpu
from oomwatch.records.incident import Avoid, Change, Fix
from oomwatch.records.units import GIB, format_bytes

# The share of the profiled peak that a step a quarter of the size is counted on to save.
_PEAK_SAVED = 0.5
# More than a few hundredths of utilization can make up for.
_LARGE_GRAPH_BYTES = 8 * GIB


def no_kv_budget(scene: Scene) -> Verdict | None:
    if scene.failure.kind != "no_kv_blocks":
        return None
    pool, weights, total = pool_of(scene), weights_per_gpu(scene), scene.total
    summary = [_budget(scene), _spent(scene) or likely_size(scene), _left(pool.size)]
    room, smaller_profile = _larger_budget(scene), _smaller_profile(scene)
    lighter = lighter_weights(scene)
    if weights and total and weights > 0.9 * total:
        fixes = [*lighter, offload(scene)]
    elif _charged_graphs(scene) > max(_LARGE_GRAPH_BYTES, (total or 0) / 10):
        fixes = [_without_graphs(scene), room, smaller_profile, *lighter]
    elif _only_a_neighbour_explains(scene):
        fixes = [room, free_gpu(scene), smaller_profile]
    else:
        fixes = [room, smaller_profile, _fewer_dummy_items(scene), _without_graphs(scene), *lighter]
    tempting = [
        *avoid.when_the_pool_is_too_small(scene),
        None if scene.on_cpu else Avoid(avoid.FP8_CACHE, "it packs the pool better, but there is no pool"),
    ]
    return Verdict("no_kv_budget", "high", summary, fixes, tempting, headline="No memory left for the KV pool")


def _larger_budget(scene: Scene) -> Fix | None:
    pool = pool_of(scene)
    resize = larger(scene, pool, None)
    return with_fitting_context(scene, larger_pool_fix(scene, pool, resize), resize.size) if resize else None


def _smaller_profile(scene: Scene) -> Fix | None:
    """Whatever the dummy batch no longer needs goes to the pool."""
    size, peak = pool_of(scene).size, scene.case.memory.activation_bytes or scene.ledger.activation_bytes
    if (weights_per_gpu(scene) or 0) > (scene.utilization or 1) * (scene.total or math.inf):
        return None
    tokens = (shorter_context(scene) if scene.may_be_unchunked else None) or fewer_tokens(scene)
    parts = [fix for fix in (fewer_sequences(scene, "the peak falls"), tokens) if fix]
    if is_pinned(scene) or not parts:
        return None
    changes = [change for fix in parts for change in fix.changes]
    why = "the profile runs a dummy batch of this size, and what it no longer needs goes to the KV pool"
    fix = Fix(changes, why, "; ".join(fix.cost for fix in parts))
    if not peak or size is None:
        return with_fitting_context(scene, fix, None)
    before, after = expected(scene), expected(scene, changes)
    saved = 1 - after.parts.activation.size / before.parts.activation.size if before and after else _PEAK_SAVED
    fix.why += f": about {format_bytes(saved * peak)} of its {format_bytes(peak)}"
    return with_fitting_context(scene, fix, size + round(saved * peak))


def _fewer_dummy_items(scene: Scene) -> Fix | None:
    fix = fewer_media(scene) if takes_pictures(scene) and not is_pinned(scene) else None
    why = "the profile encodes the largest pictures and videos allowed, and what it no longer needs goes to the KV pool"
    return with_fitting_context(scene, fix and Fix(fix.changes, why, fix.cost))


def _without_graphs(scene: Scene) -> Fix | None:
    size, graphs = pool_of(scene).size, _charged_graphs(scene)
    if is_pinned(scene) or not graphs:
        return None
    why = f"the {format_bytes(graphs)} set aside for CUDA graphs go to the KV pool"
    fix = Fix([Change("--enforce-eager", False, True, "set")], why, "slower decoding")
    return with_fitting_context(scene, fix, None if size is None else size + graphs)


def _charged_graphs(scene: Scene) -> int:
    """Of the versions that log an estimate, all but the first take it out of the pool."""
    charged = scene.rules.graphs_inside or scene.launch.version is None
    return (scene.case.memory.cuda_graph_estimate_bytes or 0) if charged else 0


def _only_a_neighbour_explains(scene: Scene) -> bool:
    """Small weights leave most of a usual budget, and no figure shows what took the rest."""
    memory = scene.case.memory
    unmeasured = memory.activation_bytes is None and scene.ledger.other_processes_bytes is None and not scene.on_cpu
    return unmeasured and 0 < (memory.weights_bytes or 0) < GIB and (scene.utilization or 1) > 0.5


def _budget(scene: Scene) -> str | None:
    if not scene.total or not scene.utilization or scene.rules.pinned:
        return None
    budget = share_of(round(scene.total * scene.utilization), scene.total)
    return f"Utilization {scene.utilization:g} gives vLLM {budget}."


def _spent(scene: Scene) -> str | None:
    parts = (("weights", "weights_bytes"), ("activations", "activation_bytes"), ("non-torch memory", "non_torch_bytes"))
    known = [f"{name} {ledger_figure(scene, part)}" for name, part in parts if getattr(scene.ledger, part)]
    if graphs := _charged_graphs(scene):
        known.append(f"an estimate of {format_bytes(graphs)} for CUDA graphs")
    return f"Charged to the budget: {listing(known)}." if known else None


def _left(size: int | None) -> str:
    if size is not None and size < 0:
        return f"The budget was overdrawn by {format_bytes(-size)} before the KV pool got anything."
    return "What the memory profile counted, weights included, left nothing for the KV pool."
