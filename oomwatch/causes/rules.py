"""The order of the rules: the first that fires gives the verdict."""

from collections.abc import Callable

from oomwatch.causes import (
    fragmentation,
    free_memory,
    graphs,
    host,
    kv_budget,
    kv_exhaustion,
    leak,
    logprobs,
    max_model_len,
    neighbours,
    other_endings,
    other_nodes,
    profile,
    serving,
    shared_memory,
    startup,
    trainer,
    unexplained,
    wake_up,
    weights,
)
from oomwatch.causes.verdict import Verdict
from oomwatch.memory.failure_context import FailureContext

_RULES: tuple[Callable[[FailureContext], Verdict | None], ...] = (
    other_nodes.passed_on,
    # What had taken the memory comes before the work that happened to find it gone.
    wake_up.wake_up,
    neighbours.neighbour,
    leak.memory_leak,
    fragmentation.measured_fragmentation,
    # On the CPU backend logprobs fail in host RAM.
    logprobs.logprobs,
    host.host_memory,
    shared_memory.shared_memory,
    # vLLM's own refusals.
    free_memory.free_memory_check,
    neighbours.disturbed_profile,
    neighbours.charged_for_neighbour,
    kv_budget.no_kv_budget,
    max_model_len.context_exceeds_kv,
    max_model_len.state_cache_too_small,
    kv_exhaustion.kv_exhaustion,
    # Failed allocations, by where they happened.
    trainer.trainer,
    fragmentation.fragmented_weights,
    weights.weights_too_large,
    startup.sampler_warmup,
    graphs.cuda_graphs,
    profile.encoder_profile,
    profile.profile_activations,
    startup.pool_left_no_room,
    serving.encoder,
    serving.prefill,
    serving.decode,
    fragmentation.fragmentation,
    other_nodes.lost_node,
    other_endings.killed,
    other_endings.probe_kill,
    other_endings.not_memory,
)


def judge(ctx: FailureContext) -> Verdict:
    return next((verdict for rule in _RULES if (verdict := rule(ctx))), None) or unexplained.undetermined(ctx)
