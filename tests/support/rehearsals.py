"""Constructed rehearsals for testing what renders them. None of the figures is a measurement."""

from dataclasses import replace

from oomwatch.records.rehearsal import Attempt, LoadResult, Rehearsal
from oomwatch.records.units import MIB
from tests.support import reports

TYPED = "vllm serve acme/chat-7b --gpu-memory-utilization 0.95 --max-num-batched-tokens 8192"
FIRST = Attempt(TYPED, False, "logprobs", "prefill", "prompt-logprobs", log="/logs/attempt-1/vllm.log")


def failed():
    logprobs = "1 prompt of 8,192 tokens with prompt_logprobs=16"
    loads = [
        LoadResult("long-prompt", "1 prompt of 32,767 tokens", True, "prefill", 512 * MIB, 1280 * MIB, 3.2),
        LoadResult("full-batch", "256 sequences with penalties", None, seconds=0.1, note="vLLM refused it with status 400."),
        LoadResult("prompt-logprobs", logprobs, False, "prefill", seconds=2),
        LoadResult("full-pool", "17 prompts of 8,192 tokens at once", None, note="Not sent, after the failure."),
    ]  # fmt: skip
    summary, report = f"Runs out of memory in prefill, at {logprobs}.", reports.report(provenance="simulated")
    details = {"gpu_name": "NVIDIA GeForce RTX 4090", "version": "0.19.0"}
    return Rehearsal(False, True, TYPED, summary, reports.ledger(), loads, [report], [FIRST], **details)


def cured():
    fix, before = replace(reports.incident().fixes[0], checked="restart"), failed()
    second = Attempt(reports.COMMAND, True, fix=fix, log="/logs/attempt-2/vllm.log")
    outcome = {"survived": True, "summary": "Survives 1 load, with at least 1.25 GiB left.", "reports": []}
    return replace(before, **outcome, command=fix.command, loads=before.loads[:1], attempts=[FIRST, second], fix=fix)
