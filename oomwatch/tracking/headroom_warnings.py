"""Warnings that the GPU's headroom is too small for a peak that hasn't come yet."""

from collections.abc import Iterator
from dataclasses import replace

from oomwatch.advice.plans import warning_advice
from oomwatch.engine.budget import TORCH_CAP_RESERVE_BYTES
from oomwatch.engine.frames import Work
from oomwatch.memory.calibration import model_of
from oomwatch.memory.checks import SERVING_ROOM_BYTES, check_of
from oomwatch.memory.facts import facts_of_ledger
from oomwatch.memory.model import MemoryModel
from oomwatch.memory.probed import measured_ratio
from oomwatch.memory.serving import Load, logprob_bytes, logprob_rows, step_bytes
from oomwatch.records.incident import Forecast
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.probe import ProbeFindings
from oomwatch.records.shape import ModelShape
from oomwatch.records.units import format_bytes

# vLLM fills a GPU by design. With this share left, nothing is unusual, whatever a request might ask for.
_NORMAL_SHARE = 0.05
_IF_LOGPROBS = "If clients may send prompt_logprobs or echo: "


def headroom_warnings(
    launch: Launch, ledger: Ledger, shape: ModelShape | None, findings: ProbeFindings | None = None
) -> list[Forecast]:
    """Return one warning at most. With the probe it is about the largest step that the flags admit."""
    headroom, total = ledger.headroom_bytes, ledger.total_bytes
    # Until the first step, the probe hasn't told how much of the GPU's use is only cache.
    findings = findings if findings and findings.largest else None
    if headroom is None or not total or (findings is None and headroom >= _NORMAL_SHARE * total):
        return []
    # What earlier steps took is PyTorch's to use again.
    reusable = (ledger.activation_bytes or 0) - (ledger.profiled_bytes or 0) if ledger.activation_phase else 0
    facts = facts_of_ledger(launch, ledger, served=True)
    model = model_of(replace(facts, shape=shape, headroom_bytes=headroom + reusable))
    found = _of_largest_steps(model, ledger, findings) if findings else _of_low_headroom(model, ledger)
    return [Forecast("low_headroom", *first, ledger.gpu)] if (first := next(found, None)) else []


def _of_largest_steps(model: MemoryModel, ledger: Ledger, findings: ProbeFindings) -> Iterator[tuple[str, str]]:
    """Yield a summary and advice for each kind of step that may not fit. Work that clients do send comes first."""
    setup = model.setup
    room = (ledger.headroom_bytes or 0) + (ledger.activation_bytes or 0)
    room = max(0, room - TORCH_CAP_RESERVE_BYTES * setup.rules.extensible)
    tokens = min(setup.batched_tokens, setup.max_model_len)
    subjects: dict[Work, str] = {
        "prefill": f"A step of {min(setup.batched_tokens, setup.sequences * setup.max_model_len):,} prompt tokens",
        "decode": f"Sampling {setup.sequences:,} sequences with penalties",
        "logprobs": f"A {tokens:,}-token prompt with prompt_logprobs",
    }
    ratios = {work: measured_ratio(setup, findings, work) for work in subjects}
    for work in sorted(subjects, key=lambda work: ratios[work] is None):
        ratio = ratios[work]
        # Without the model's config only a measurement gives a size. An embedding model samples nothing.
        if (ratio is None and (setup.stand_in or model.unknown)) or (work != "prefill" and not setup.samples):
            continue
        if (needed := (ratio or 1) * step_bytes(setup, work)) <= room:
            continue
        basis = "going by this server's own steps" if ratio else "by an estimate"
        summary = f"{subjects[work]} would need {format_bytes(needed)}, {basis}; {format_bytes(room)} are left."
        advice = warning_advice(replace(model, load=Load(work, measured=ratio or 1)))
        yield summary, _IF_LOGPROBS * (work == "logprobs" and not ratio) + advice


def _of_low_headroom(model: MemoryModel, ledger: Ledger) -> Iterator[tuple[str, str]]:
    headroom, about = ledger.headroom_bytes or 0, "about " * (ledger.basis.get("headroom_bytes") == "estimated")
    total = format_bytes(ledger.total_bytes or 0)
    left = f"Only {about}{format_bytes(headroom)} of {total} are left at the worst peak so far"
    peak = check_of(model, "serving")
    if peak and peak.margin_bytes < 0:
        needed = max(SERVING_ROOM_BYTES, headroom - peak.margin_bytes)
        yield f"{left}; a long prompt can need {format_bytes(needed)} more.", warning_advice(model)
    model = replace(model, load=Load("logprobs"))
    peak, setup = check_of(model, "serving"), model.setup
    if not setup.stand_in and peak and peak.margin_bytes < 0:
        tokens = setup.batched_tokens
        summary = (
            f"{left}; one request with prompt_logprobs would need {format_bytes(logprob_bytes(setup, tokens))}"
            f" ({logprob_rows(setup, tokens):,} tokens x {setup.shape.vocab_size:,} vocabulary) and end the engine."
        )
        yield summary, _IF_LOGPROBS + warning_advice(model)
