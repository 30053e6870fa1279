import pytest

from oomwatch.memory.ledger import build_ledger
from oomwatch.memory.probed import measured_ratio
from oomwatch.memory.setup import Setup
from oomwatch.records.ledger import LEDGER_PARTS
from oomwatch.records.machine import GpuState
from oomwatch.records.units import MIB
from tests.support.made_cases import SHAPE_7B, findings, gib, launch, reading, started

SETUP = Setup(launch("--max-model-len 16384 --max-num-batched-tokens 8192 --max-num-seqs 1024"), SHAPE_7B)


# Peaks of PyTorch's allocator in vLLM 0.19 with Qwen2.5-7B, on the simulated GPU.
@pytest.mark.parametrize(
    "step",
    [
        reading("prefill", 1056 / 1024, 8176, 16),
        reading("logprobs", 1460 / 1024, 1000, 16, prompt_logprobs=1),
        reading("logprobs", 4375 / 1024, 3000, 16, prompt_logprobs=1),
        reading("decode", 1200 / 1024, sequences=316, frequency_penalty=0.5),
    ],
)
def test_the_estimates_are_near_what_real_steps_took(step):
    assert measured_ratio(SETUP, findings(step), step.work) == pytest.approx(0.95, abs=0.07)


@pytest.mark.parametrize(
    "step",
    [reading("prefill", 0.01, 400), reading("decode", 0.3, sequences=316), reading("logprobs", 1, 500)],
    ids=["replayed graph", "milder sampling", "other work"],
)
def test_a_step_that_tells_nothing_of_the_worst_case_gives_no_ratio(step):
    assert measured_ratio(SETUP, findings(step), "prefill" if step.work == "logprobs" else step.work) is None


def ledger_of(used, seen=None, **rises):
    gpu = GpuState(0, total_bytes=gib(24), used_bytes=gib(used), other_bytes=0)
    rise_bytes = {phase: gib(size) for phase, size in rises.items()}
    ledger = build_ledger(launch(), started(kv_pool=3), gpu, findings=seen, step_rise_bytes=rise_bytes)
    assert sum(getattr(ledger, part) for part in LEDGER_PARTS) == gib(24)
    return ledger


def sizes(ledger):
    return pytest.approx([ledger.activation_bytes, ledger.unattributed_bytes, ledger.headroom_bytes], abs=MIB)


def test_a_rise_that_was_seen_is_charged_to_its_phase():
    assert sizes(ledger_of(22.7)) == [gib(1.3), gib(3), gib(1.3)]
    ledger = ledger_of(22.7, prefill=0.5, decode=2)
    assert sizes(ledger) == [gib(3.8), gib(0.5), gib(1.3)]
    assert (ledger.activation_phase, ledger.profiled_bytes) == ("decode", gib(1.3))
    assert ledger.basis["activation_bytes"] == "estimated"


def test_a_rise_is_charged_only_as_far_as_nothing_else_explains_it():
    ledger = ledger_of(19.7, prefill=1)
    assert (sizes(ledger), ledger.activation_phase) == ([gib(1.3), 0, gib(4.3)], None)


def test_a_step_that_nvml_missed_is_in_the_ledger():
    ledger = ledger_of(19.7, findings(reading("logprobs", 3, 2000), reading("decode", 1, sequences=200)))
    assert (sizes(ledger), ledger.activation_phase) == ([gib(3), 0, gib(2.6)], "prefill")


def test_the_cache_beyond_the_worst_step_is_headroom():
    ledger = ledger_of(23.4, findings(reading("logprobs", 3, 2000), cache=5), prefill=3.7)
    assert sizes(ledger) == [gib(3), 0, gib(2.6)]


def test_memory_that_stays_allocated_is_no_activation():
    ledger = ledger_of(22.7, findings(reading("decode", 0.1, sequences=4)), decode=3)
    assert sizes(ledger) == [gib(1.3), gib(3), gib(1.3)]
