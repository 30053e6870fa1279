"""Warnings that the GPU's headroom is too small for a peak that hasn't come yet."""

import math

from oomwatch.engine.budget import budget_rules
from oomwatch.engine.flags import effective_float, effective_int
from oomwatch.engine.version import parse_version
from oomwatch.records.incident import Forecast
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.shape import ModelShape
from oomwatch.records.units import MIB, format_bytes

# vLLM fills a GPU by design. With this share left, nothing is unusual, whatever a request might ask for.
_NORMAL_SHARE = 0.05
# The profile skips attention, whose buffers, with the allocator's waste, take about 1% of a GPU within these limits.
_UNPROFILED_BYTES = (256 * MIB, 768 * MIB)
# From 0.30 the default model runner computes prompt logprobs this many rows at a time.
_LOGPROB_ROWS = 1024


def headroom_warnings(launch: Launch, ledger: Ledger, shape: ModelShape | None) -> list[Forecast]:
    headroom, total = ledger.headroom_bytes, ledger.total_bytes
    if headroom is None or not total or headroom >= _NORMAL_SHARE * total:
        return []
    tokens = effective_int(launch, "--max-num-batched-tokens", total) or 0
    about = "about " if ledger.basis.get("headroom_bytes") == "estimated" else ""
    left = f"Only {about}{format_bytes(headroom)} of {format_bytes(total)} are left at the worst peak so far"
    # PyTorch keeps the profiled peak's memory and reuses it.
    reusable = ledger.activation_bytes or 0

    least, most = _UNPROFILED_BYTES
    prefill = max(min(max(least, total // 100), most), _mlp_bytes(launch, shape, tokens) - reusable)
    if headroom < prefill:
        summary = f"{left}; a long prompt can need {format_bytes(prefill)} more."
        return [Forecast("low_headroom", summary, _advice(launch, ledger, 2 * prefill - headroom), ledger.gpu)]

    rows = min(tokens, effective_int(launch, "--max-model-len") or tokens)
    if (parse_version(launch.version) or (0, 0, 0)) >= (0, 30, 0):
        rows = min(rows, _LOGPROB_ROWS)
    # The logits, and their float32 log-softmax.
    logprobs = rows * shape.vocab_size * (shape.dtype_bytes + 4) if shape else 0
    if shape is None or logprobs <= headroom + reusable:
        return []
    summary = (
        f"{left}; one request with prompt_logprobs would need {format_bytes(logprobs)}"
        f" ({rows:,} tokens x {shape.vocab_size:,} vocabulary) and end the engine."
    )
    advice = f"If clients may send prompt_logprobs or echo: {_advice(launch, ledger, logprobs - headroom - reusable)}"
    return [Forecast("low_headroom", summary, advice, ledger.gpu)]


def _mlp_bytes(launch: Launch, shape: ModelShape | None, tokens: int) -> int:
    """The gate and up projections of a full batch, and their product."""
    if shape is None:
        return 0
    ranks = max(1, effective_int(launch, "--tensor-parallel-size") or 1)
    return tokens * 3 * shape.intermediate_size // ranks * shape.dtype_bytes


def _advice(launch: Launch, ledger: Ledger, wanted: int) -> str:
    rules, others = budget_rules(launch), ledger.other_processes_bytes or 0
    if others >= wanted:
        return f"Move the other processes, which hold {format_bytes(others)}, off this GPU."
    pool, length = ledger.kv_pool_bytes, effective_int(launch, "--max-model-len")
    tight = pool and length and ledger.kv_tokens and ledger.kv_tokens * (1 - wanted / pool) < 1.1 * length
    also = " Lower --max-model-len too, or one request no longer fits the pool." if tight else ""
    if rules.pinned:
        return f"Make the pinned KV pool {format_bytes(wanted)} smaller.{also}"
    step = math.ceil(100 * wanted / (ledger.total_bytes or 1)) / 100
    share = effective_float(launch, "--gpu-memory-utilization")
    if share is not None and rules.extensible:
        share = min(share, 0.95)  # above that, the margin sizes the pool
    target = f"to {math.floor(100 * (share - step) + 1e-6) / 100:g}" if share and share > step else f"by {step:g}"
    return f"Lower --gpu-memory-utilization {target}, which frees {format_bytes(wanted)} or more.{also}"
