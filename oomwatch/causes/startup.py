"""`sampler_warmup` and `utilization_too_high`: failed allocations in the pool, or in the warm-up after it."""

from oomwatch.advice import avoid
from oomwatch.advice.actions import expandable_segments, free_gpu_if_enough
from oomwatch.advice.batch import fewer_sequences, fewer_tokens, with_pool_held
from oomwatch.advice.headroom import shrink_pool
from oomwatch.advice.room import overdraft
from oomwatch.advice.sentences import needed_and_free, outside_budget, pool_share, weights_share
from oomwatch.advice.weights import lighter_weights
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import Scene
from oomwatch.memory.failure_point import says
from oomwatch.records.vocabulary import Confidence

# Room for several buffers of this size would cost much of the pool, so fewer sequences come first.
_DEAR_SAMPLER_SHARE = 0.05


def sampler_warmup(scene: Scene) -> Verdict | None:
    stage = scene.place.stage
    in_profile = stage == "profile" and says(scene.case, "warming up")
    if not scene.failed_loading("warmup", "profile") or scene.place.work != "sampler":
        return None
    if stage == "profile" and not in_profile:
        return None
    fewer = fewer_sequences(scene, "the sampler's buffers shrink")
    summary: list[str | None] = [needed_and_free(scene, "The sampler")]
    if in_profile:
        fixes = [fewer, *lighter_weights(scene)]
        return Verdict("sampler_warmup", "high", [*summary, weights_share(scene)], fixes, avoid.before_the_pool(scene))
    summary += [pool_share(scene), outside_budget(scene) or "It warms up last, in what the pool and the graphs left."]
    fixes = [shrink_pool(scene), with_pool_held(scene, fewer)]
    if scene.total and (scene.allocation.requested_bytes or 0) > _DEAR_SAMPLER_SHARE * scene.total:
        fixes.reverse()
    fixes.append(free_gpu_if_enough(scene))
    return Verdict("sampler_warmup", scene.place.confidence, summary, fixes, avoid.when_headroom_ran_out(scene))


def pool_left_no_room(scene: Scene) -> Verdict | None:
    """The pool itself, or the kernels' warm-up after it."""
    if not scene.failed_loading("kv_alloc", "warmup", "graph_capture"):
        return None
    allocating = scene.place.stage == "kv_alloc"
    summary = [
        needed_and_free(scene, "Allocating the KV pool" if allocating else "Warming up the kernels"),
        "The pool was sized larger than what was really free." if allocating else pool_share(scene),
        outside_budget(scene),
    ]
    fixes = [shrink_pool(scene, _unallocated_pool(scene) if allocating else None), free_gpu_if_enough(scene)]
    fixes += [] if allocating else [with_pool_held(scene, fewer_tokens(scene)), expandable_segments(scene)]
    confidence: Confidence = "medium" if scene.place.certain else "low"
    return Verdict("utilization_too_high", confidence, summary, fixes, avoid.when_headroom_ran_out(scene))


def _unallocated_pool(scene: Scene) -> int | None:
    """The pool is allocated layer by layer, so more is missing than the one request that failed."""
    if not scene.total:
        return None
    planned, allocated = scene.case.memory.kv_pool_bytes, scene.ledger.kv_pool_bytes or 0
    missing = planned - allocated if planned else scene.total // 20
    return max(missing, scene.shortfall or 0, overdraft(scene, graphs=0)) + scene.total // 20
