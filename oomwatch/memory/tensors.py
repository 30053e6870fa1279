"""Naming the failed tensor from its size.

Sizes are rounded twice, by PyTorch's allocator and by its message, so many products fit one. A name is given only
where the frames or the dump narrow the candidates, the size is precise enough, and all that fit agree.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from oomwatch.engine.placement import dtype_bytes
from oomwatch.memory.failure_context import BATCH, CONTEXT, SEQUENCES, TENSOR_PARALLEL, FailureContext
from oomwatch.records.units import GIB, MIB

# Used without a config.json, and only where the frames show that the tensor is a batch of logits.
_COMMON_VOCABULARIES = (
    *(32000, 32064, 32768, 49152, 50304, 64000, 92544, 100352, 102400, 128256, 129280, 131072),
    *(151552, 151936, 152064, 163840, 200064, 201088, 202048, 248320, 256000, 262144),
)
LARGEST_VOCABULARY = max(_COMMON_VOCABULARIES)
_SEGMENT_BYTES = 2 * MIB
# Below this, a segment's rounding is over 3% of the size.
_SMALLEST_NAMED_BYTES = 64 * MIB


@dataclass(frozen=True, slots=True)
class _Tensor:
    rows: int
    row_name: str
    columns: int
    column_name: str
    width: int


def name_tensor(ctx: FailureContext) -> str | None:
    size = ctx.allocation.requested_bytes
    exact = ctx.failure.kind == "host_allocation"
    if not size or (size < _SMALLEST_NAMED_BYTES and not exact):
        return None
    printing = 0 if exact else GIB / 200 if size >= GIB else MIB / 200
    low, high = size - printing - (0 if exact else _SEGMENT_BYTES), size + printing
    fitting = [each for each in _candidates(ctx) if low <= each.rows * each.columns * each.width <= high]
    if not fitting:
        return None
    first = fitting[0]
    if any((each.rows, each.width) != (first.rows, first.width) for each in fitting):
        return None
    agreed = all(each.columns == first.columns for each in fitting)
    columns = f"{first.columns:,}" if agreed else f"about {round(first.columns, -3):,}"
    return f"{first.rows:,} {first.row_name} x {columns} {first.column_name} x {first.width} bytes"


def _candidates(ctx: FailureContext) -> Iterator[_Tensor]:
    shape, work, step = ctx.case.shape, ctx.point.work, ctx.failure.step
    if step:
        tokens, sequences = step.prefill_tokens + step.decode_tokens, step.prefill_requests + step.decode_requests
    elif ctx.point.serving:
        # A full batch is only the likeliest size, so without the model's dimensions too much would be guessed.
        tokens, sequences = (ctx.count(BATCH) or 0) if shape else 0, 0
    else:
        tokens = ctx.count(BATCH) or (ctx.count(CONTEXT) if ctx.on_v0 else None) or 0
        sequences = ctx.failure.figures.warmup_requests or ctx.count(SEQUENCES) or 0

    if work in ("sampler", "logprobs"):
        rows = [(sequences, "sequences")] if work == "sampler" else [(tokens, "tokens"), (sequences, "sequences")]
        # Sorting takes 8-byte indexes; half-precision logits are too easily mistaken for half the vocabulary.
        for count, name in rows:
            for vocabulary in (shape.vocab_size,) if shape else _COMMON_VOCABULARIES:
                for width in (2, 4, 8) if shape else (4,):
                    yield _Tensor(count, name, vocabulary, "vocabulary", width)
    elif shape and work != "encoder" and ctx.point.stage in (None, "profile"):
        intermediate = shape.intermediate_size // (ctx.count(TENSOR_PARALLEL) or 1)
        yield _Tensor(tokens, "tokens", shape.hidden_size, "hidden size", dtype_bytes(ctx.launch))
        yield _Tensor(tokens, "tokens", intermediate, "MLP width", dtype_bytes(ctx.launch))
        yield _Tensor(tokens, "tokens", 2 * intermediate, "MLP gate and up width", dtype_bytes(ctx.launch))
