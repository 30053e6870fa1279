"""`weights_too_large`."""

from oomwatch.advice import avoid
from oomwatch.advice.actions import expandable_segments, free_gpu_if_enough
from oomwatch.advice.sentences import needed_and_free, share_of
from oomwatch.advice.weights import lighter_weights, offload
from oomwatch.causes.verdict import Verdict
from oomwatch.engine.frames import has_function
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.failure_point import has_graphs
from oomwatch.memory.model_size import likely_size, weights_per_gpu
from oomwatch.records.incident import Change, Fix
from oomwatch.records.units import MIB
from oomwatch.records.vocabulary import Confidence

# Loading frees little. A larger unused cache hints at later work, whose lines the paste left out.
_MOST_CACHE_AFTER_LOADING_BYTES = 256 * MIB


def weights_too_large(ctx: FailureContext) -> Verdict | None:
    confidence = _confidence(ctx)
    if confidence is None:
        return None
    held, total = ctx.allocation.torch_allocated_bytes, ctx.total
    converting = has_function(ctx.failure.frames, "process_weights_after_loading")
    summary = [
        f"The weights had taken {share_of(held, total)}." if held and total else None,
        needed_and_free(ctx, "Converting them to the kernel's layout" if converting else "Loading the model"),
        likely_size(ctx),
        "Quantizing at load holds the 16-bit weights first, so it needs their room."
        if converting and "--quantization" in ctx.launch.flags and ctx.text("--quantization") == "fp8"
        else None,
    ]
    fixes = [*lighter_weights(ctx), free_gpu_if_enough(ctx), offload(ctx), expandable_segments(ctx)]
    fixes.insert(0, _smaller_adapter_slots(ctx))
    return Verdict("weights_too_large", confidence, summary, fixes, avoid.before_the_pool(ctx), phase="load")


def _smaller_adapter_slots(ctx: FailureContext) -> Fix | None:
    if not has_function(ctx.failure.frames, "create_lora_weights", "create_lora_manager"):
        return None
    changes = [Change(flag, ctx.count(flag), None, "down") for flag in ("--max-loras", "--max-lora-rank")]
    why = "the model itself had loaded; the slots for LoRA adapters grow with the product of these two"
    return Fix([change for change in changes if change.from_ != 1], why, "fewer adapters at a time, or smaller ones")


def _confidence(ctx: FailureContext) -> Confidence | None:
    point, weights, total = ctx.point, weights_per_gpu(ctx), ctx.total
    if ctx.failure.kind != "gpu_allocation" or point.serving:
        return None
    if point.stage == "weights":
        if not point.certain and (ctx.allocation.torch_unallocated_bytes or 0) > _MOST_CACHE_AFTER_LOADING_BYTES:
            return "low"
        # Without sizes, a neighbour can't be ruled out.
        return "high" if point.certain and ctx.allocation.torch_allocated_bytes else "medium"
    if point.stage is not None or point.work is not None or has_graphs(ctx.allocation):
        return None
    if ctx.case.memory.weights_bytes is not None or not weights or not total:
        return None
    # Weights come in small pieces, so they fail only once the GPU is nearly full.
    return "low" if weights > 0.95 * total and (ctx.allocation.free_bytes or 0) < total / 5 else None
