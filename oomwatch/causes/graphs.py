"""`cuda_graphs`: out of memory while capturing them."""

from oomwatch.advice import avoid
from oomwatch.advice.actions import free_gpu_if_enough
from oomwatch.advice.batch import fewer_sequences, with_pool_held
from oomwatch.advice.headroom import shrink_pool
from oomwatch.advice.room import overdraft
from oomwatch.advice.sentences import needed_and_free, outside_budget, pool_share, weights_share
from oomwatch.advice.weights import lighter_weights
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import Scene
from oomwatch.records.incident import Change, Fix

_EAGER = "--enforce-eager"


def cuda_graphs(scene: Scene) -> Verdict | None:
    estimating = scene.failed_loading("profile") and scene.place.work == "graphs"
    if not estimating and not (scene.failed_loading("graph_capture") and not scene.switch(_EAGER)):
        return None
    cost = "slower decoding, most of all for small models and small batches"
    eager = Fix([Change(_EAGER, scene.switch(_EAGER), True, "set")], "captures no graphs", cost)
    summary: list[str | None] = [needed_and_free(scene, "Capturing CUDA graphs")]
    if estimating:
        summary += ["vLLM was measuring the graphs, before it sized the KV pool.", weights_share(scene)]
        fixes = [eager, fewer_sequences(scene, "the graphs' buffers shrink"), *lighter_weights(scene)]
        return Verdict("cuda_graphs", "high", summary, fixes, avoid.before_the_pool(scene))
    summary += [pool_share(scene), outside_budget(scene) or "Graphs are captured in what the KV pool leaves over."]
    fixes = [shrink_pool(scene), _with_room_for_warmup(scene, eager), free_gpu_if_enough(scene)]
    return Verdict("cuda_graphs", scene.place.confidence, summary, fixes, avoid.when_headroom_ran_out(scene))


def _with_room_for_warmup(scene: Scene, eager: Fix) -> Fix | None:
    """Dropping the graphs isn't enough where the context alone fills what the budget leaves."""
    missing = overdraft(scene, graphs=0) + (scene.total or 0) // 100 if not scene.rules.extensible else 0
    if missing <= 0:
        return with_pool_held(scene, eager) if scene.rules.graphs_inside else eager
    room = shrink_pool(scene, missing)
    return room and Fix([*eager.changes, *room.changes], f"{eager.why}, and {room.why}", f"{eager.cost}; {room.cost}")
