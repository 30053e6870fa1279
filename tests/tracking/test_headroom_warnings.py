import pytest

from oomwatch.memory.ledger import build_ledger
from oomwatch.records.ledger import Ledger
from oomwatch.records.machine import GpuState
from oomwatch.tracking.headroom_warnings import headroom_warnings
from tests.support.made_cases import SHAPE_7B, findings, gib, launch, reading, started


def warnings(headroom, total=24, arguments="", shape=SHAPE_7B, version="0.19.0", **parts):
    ledger = Ledger(
        gpu=0, total_bytes=gib(total), headroom_bytes=gib(headroom), **{"activation_bytes": gib(0.6)} | parts
    )
    return headroom_warnings(launch(arguments, version), ledger, shape)


@pytest.mark.parametrize("total", [4, 8, 24, 80, 180])
def test_a_server_at_92_percent_warns_of_nothing(total):
    assert warnings(0.08 * total, total, "--max-num-batched-tokens 65536") == []


def test_the_extensible_caches_own_margin_is_enough():
    assert warnings(1, 180, shape=None, version="0.35.0") == []


def test_too_little_for_a_prefill():
    (warning,) = warnings(0.1, arguments="--gpu-memory-utilization 0.98", shape=None)
    assert (warning.kind, warning.gpu) == ("low_headroom", 0)
    assert "long prompt" in warning.summary and "restart with --gpu-memory-utilization 0.9" in warning.advice


def test_too_little_for_prompt_logprobs_unless_they_are_computed_in_pieces():
    (warning,) = warnings(0.7)
    assert "2,048 tokens x 152,064 vocabulary" in warning.summary
    assert warnings(0.7, version="0.33.0") == []


def test_the_advice_fits_the_server():
    assert "--kv-cache-memory-bytes" in warnings(0.1, arguments="--kv-cache-memory-bytes 6G")[0].advice
    pool = {"kv_pool_bytes": gib(1.8), "weights_bytes": gib(19.5)}
    pool["basis"] = dict.fromkeys(pool, "measured")
    assert "--max-model-len" in warnings(0.1, arguments="--max-model-len 32768 --enforce-eager", **pool)[0].advice


def test_missing_figures_warn_of_nothing():
    assert warnings(None) == warnings(0.1, total=None) == warnings(0.7, shape=None) == []


def probed_warnings(*steps, arguments="--max-num-batched-tokens 7000", shape=SHAPE_7B, risen=0):
    """A server with 4 GiB for a step, of which earlier steps have `risen` into PyTorch's cache."""
    started_with, seen = (
        launch(f"--max-model-len 16384 {arguments}"),
        findings(reading("decode", 0.01, 0, 1), *steps, cache=1.3 + risen),
    )
    gpu = GpuState(0, total_bytes=gib(24), used_bytes=gib(21.3 + risen), other_bytes=0)
    memory = started(kv_pool=4.6, tokens=86_128)
    ledger = build_ledger(started_with, memory, gpu, findings=seen)
    return headroom_warnings(started_with, ledger, shape, seen)


@pytest.mark.parametrize("shape", [SHAPE_7B, None])
@pytest.mark.parametrize(("seen", "needed"), [(1.43, "10 GiB"), (2, "14 GiB")])
def test_a_small_step_with_logprobs_tells_what_the_largest_would_need(shape, seen, needed):
    (warning,) = probed_warnings(reading("logprobs", seen, 1000, prompt_logprobs=20), shape=shape)
    assert f"A 7,000-token prompt with prompt_logprobs would need {needed}, going by this server's" in warning.summary
    assert "; 4 GiB are left" in warning.summary and warning.advice.startswith("restart with --")


def test_the_cache_that_earlier_steps_left_is_room_for_the_next():
    (warning,) = probed_warnings(reading("logprobs", 2.86, 2000, prompt_logprobs=1), risen=2.6)
    assert "; 4 GiB are left" in warning.summary


def test_work_that_was_not_seen_is_warned_of_as_an_estimate_and_only_with_the_config():
    (warning,) = probed_warnings()
    assert "by an estimate" in warning.summary and warning.advice.startswith("If clients may send prompt_logprobs")
    assert probed_warnings(shape=None) == []


def test_work_that_clients_do_send_is_warned_of_first():
    (warning,) = probed_warnings(reading("decode", 1, sequences=32, frequency_penalty=0.5))
    assert warning.summary.startswith("Sampling 256 sequences with penalties would need 8 GiB")


def test_a_server_whose_largest_steps_fit_is_not_warned():
    steps = reading("prefill", 0.3, 2048), reading("logprobs", 1.43, 1000, prompt_logprobs=1)
    assert probed_warnings(*steps, arguments="--max-num-batched-tokens 2048") == []


@pytest.mark.parametrize(
    "step",
    [reading("prefill", 0.25, 20), reading("decode", 0.07, 0, 1), reading("logprobs", 0.07, 10, prompt_logprobs=1)],
    ids=lambda step: step.work,
)
def test_a_fixed_buffer_in_a_tiny_step_is_not_scaled_up_to_the_largest(step):
    assert probed_warnings(step, arguments="--max-num-batched-tokens 2048") == []
