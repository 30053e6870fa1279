"""Putting fewer bytes of weights on each GPU."""

import math

from oomwatch.advice.fitting import with_fitting_context
from oomwatch.memory.failure_context import TENSOR_PARALLEL, FailureContext
from oomwatch.memory.model_size import gpu_count, in_full_precision, parameter_bytes, weights_per_gpu
from oomwatch.records.incident import Change, Fix
from oomwatch.records.units import GIB, format_bytes

_PIPELINE_PARALLEL = "--pipeline-parallel-size"
_OFFLOAD = "--cpu-offload-gb"
# Weights up to this share of a GPU leave room for activations and a useful pool.
_COMFORTABLE_SHARE = 0.75
_GPUS_IN_A_NODE = 8
# A 4-bit checkpoint keeps its embeddings and scales in 16 bits.
_FOUR_BIT_SHARE = 0.33


def lighter_weights(ctx: FailureContext) -> list[Fix | None]:
    """Best first: what needs no new hardware or checkpoint, then what needs one of them."""
    gpus, smaller = with_fitting_context(ctx, more_gpus(ctx)), smaller_weights(ctx)
    spare_gpus = len(ctx.launch.env.get("CUDA_VISIBLE_DEVICES", "").split(",")) > gpu_count(ctx)
    return [with_fitting_context(ctx, half_precision(ctx)), *([gpus, smaller] if spare_gpus else [smaller, gpus])]


def half_precision(ctx: FailureContext) -> Fix | None:
    if not in_full_precision(ctx) or ctx.on_cpu:
        return None
    weights = weights_per_gpu(ctx)
    why = "halves the weights" + (f", to about {format_bytes(weights / 2)}," if weights else "") + " and each KV token"
    cost = "16-bit precision, which models are normally served in; take bfloat16 where the GPU has it"
    return Fix([Change("--dtype", ctx.text("--dtype"), "float16", "set")], why, cost)


def smaller_weights(ctx: FailureContext) -> Fix:
    weights, width = weights_per_gpu(ctx), parameter_bytes(ctx)
    if width < 1:
        why = "this checkpoint is already quantized, so it takes a smaller model"
    elif weights and ctx.launch.model:
        size = format_bytes(weights * _FOUR_BIT_SHARE * 2 / width)
        why = f"a 4-bit checkpoint (AWQ, GPTQ) takes about {size} instead of {format_bytes(weights)}"
    else:
        why = "a 4-bit checkpoint (AWQ, GPTQ) takes about a third of a 16-bit one; or take a smaller model"
    return Fix([Change("action:smaller_weights")], why, "some accuracy")


def when_the_pool_cannot_shrink(ctx: FailureContext) -> Fix:
    why = "the KV pool has nothing to spare: lighten the weights, and lower the utilization so that it stays as it is"
    return Fix([Change("action:smaller_weights")], why, smaller_weights(ctx).cost)


def more_gpus(ctx: FailureContext) -> Fix | None:
    if ctx.on_cpu:
        return None
    present, weights, factor = ctx.count(TENSOR_PARALLEL), weights_per_gpu(ctx), 2
    while weights and ctx.total and weights / factor > _COMFORTABLE_SHARE * ctx.total and factor < 64:
        factor *= 2
    why = "each GPU holds a smaller share of the weights and of every KV token"
    if present is None:
        return Fix([Change(TENSOR_PARALLEL, direction="up")], why, "more GPUs")
    if weights:
        why = f"each GPU holds about {format_bytes(weights / factor)} of weights instead of {format_bytes(weights)}"
    flag = TENSOR_PARALLEL
    if not _heads_divide(ctx, present * factor) or present * factor > _GPUS_IN_A_NODE:
        flag, present = _PIPELINE_PARALLEL, ctx.count(_PIPELINE_PARALLEL) or 1
    return Fix([Change(flag, present, present * factor, "up")], why, f"needs {gpu_count(ctx) * factor} visible GPUs")


def _heads_divide(ctx: FailureContext, ranks: int) -> bool:
    """KV heads may also be fewer than the ranks, which then share them."""
    shape = ctx.case.shape
    if shape is None or not shape.kv_heads:
        return True
    return shape.attention_heads % ranks == 0 and 0 in (shape.kv_heads % ranks, ranks % shape.kv_heads)


def offload(ctx: FailureContext) -> Fix | None:
    weights = weights_per_gpu(ctx)
    if ctx.on_cpu or not ctx.may_have_flag(_OFFLOAD):
        return None
    present = ctx.count(_OFFLOAD) or 0
    excess = weights - _COMFORTABLE_SHARE * ctx.total if weights and ctx.total else 0
    new = present + math.ceil(excess / GIB) if excess > 0 else None
    fix = Fix(
        [Change(_OFFLOAD, present if ctx.text(_OFFLOAD) else None, new, "up")],
        f"keeps {f'{new} GiB' if new else 'that many GiB'} of each GPU's weights in host RAM",
        "many times slower: they cross the PCIe bus at every step",
    )
    return with_fitting_context(ctx, fix)
