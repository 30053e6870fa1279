"""Warnings that the GPU's headroom is too small for a peak that hasn't come yet."""

from dataclasses import replace

from oomwatch.advice.plans import warning_advice
from oomwatch.memory.calibration import model_of
from oomwatch.memory.checks import SERVING_ROOM_BYTES, check_of
from oomwatch.memory.facts import facts_of_ledger
from oomwatch.memory.serving import Load, logprob_bytes, logprob_rows
from oomwatch.records.incident import Forecast
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.shape import ModelShape
from oomwatch.records.units import format_bytes

# vLLM fills a GPU by design. With this share left, nothing is unusual, whatever a request might ask for.
_NORMAL_SHARE = 0.05


def headroom_warnings(launch: Launch, ledger: Ledger, shape: ModelShape | None) -> list[Forecast]:
    headroom, total = ledger.headroom_bytes, ledger.total_bytes
    if headroom is None or not total or headroom >= _NORMAL_SHARE * total:
        return []
    about = "about " if ledger.basis.get("headroom_bytes") == "estimated" else ""
    left = f"Only {about}{format_bytes(headroom)} of {format_bytes(total)} are left at the worst peak so far"
    model = model_of(replace(facts_of_ledger(launch, ledger, served=True), shape=shape, headroom_bytes=headroom))
    peak = check_of(model, "serving")
    if peak and peak.margin_bytes < 0:
        needed = max(SERVING_ROOM_BYTES, headroom - peak.margin_bytes)
        summary = f"{left}; a long prompt can need {format_bytes(needed)} more."
        return [Forecast("low_headroom", summary, warning_advice(model), ledger.gpu)]
    model = replace(model, load=Load("logprobs"))
    peak, tokens = check_of(model, "serving"), model.setup.batched_tokens
    if shape is None or peak is None or peak.margin_bytes >= 0:
        return []
    summary = (
        f"{left}; one request with prompt_logprobs would need {format_bytes(logprob_bytes(model.setup, tokens))}"
        f" ({logprob_rows(model.setup, tokens):,} tokens x {shape.vocab_size:,} vocabulary) and end the engine."
    )
    advice = f"If clients may send prompt_logprobs or echo: {warning_advice(model)}"
    return [Forecast("low_headroom", summary, advice, ledger.gpu)]
