import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomwatch.records.ledger import LEDGER_PARTS
from oomwatch.records.units import GIB
from tests.support import model_configs as models
from tests.support.plans import changes_of, flags_of, plan_of

SHORT = "--max-model-len 4096 "
FAILING = [
    (models.QWEN25_32B, "A10", "", {}, "weights_too_large"),
    (models.QWEN25_7B, "V100-16GB", SHORT + "--dtype float32", {}, "weights_too_large"),
    (models.LLAMA31_8B, "T4", SHORT + "-q fp8", {"version": "0.11.0"}, "weights_too_large"),
    (models.QWEN25_7B, "A10", "--gpu-memory-utilization 0.6", {}, "no_kv_budget"),
    (models.LLAMA31_8B, "A10", "", {}, "context_exceeds_kv"),
    (models.LLAMA31_8B, "A10", "", {"version": "0.7.3"}, "context_exceeds_kv"),
    (models.LLAMA31_8B, "A10", "", {"version": "0.35.0"}, "context_exceeds_kv"),
    (models.LLAMA31_8B, "A10", "--kv-cache-memory-bytes 100M " + SHORT, {}, "context_exceeds_kv"),
    (models.QWEN25_7B, "A10", "--gpu-memory-utilization 1", {}, "utilization_too_high"),
    (models.QWEN25_7B, "A10", "--kv-cache-memory-bytes 12G", {}, "utilization_too_high"),
    (models.QWEN25_7B, "A10", SHORT + "--max-num-batched-tokens 128K", {}, "profile_activations"),
    (models.LLAMA31_8B, "H100", "--gpu-memory-utilization 0.992", {}, "sampler_warmup"),
    (models.QWEN25_7B, "H100", "", {"other_bytes": 20 * GIB}, "other_process"),
    (models.QWEN25_7B, "H100", "", {"other_bytes": 20 * GIB, "version": "0.7.3"}, "other_process"),
    (
        models.QWEN3_NEXT_80B,
        "H100",
        SHORT + "-tp 2 --gpu-memory-utilization 0.9 -q fp8 --max-num-seqs 8192",
        {"version": "0.24.0"},
        "state_cache_too_small",
    ),
    (models.QWEN25_7B | models.W8A8, "H100", "-q awq_marlin", {}, "not_memory"),
    (models.QWEN25_7B | models.AWQ, "T4", SHORT + "--dtype bfloat16", {}, "not_memory"),
    (models.GEMMA3_4B, "H100", "--dtype float16", {}, "not_memory"),
    (models.QWEN25_7B, "H100", "-tp 3", {}, "not_memory"),
    (models.QWEN25_7B, "H100", "--max-model-len 40000", {}, "not_memory"),
    (models.QWEN25_7B, "H100", "--swap-space 8 --enable-flash-attn", {}, "not_memory"),
    (models.QWEN25_7B, "H100", "--no-enable-chunked-prefill --max-num-batched-tokens 2048", {}, "not_memory"),
]


@pytest.mark.parametrize(("config", "gpu", "flags", "more", "cause"), FAILING)
def test_names_the_cause_and_every_command_that_it_offers_starts(config, gpu, flags, more, cause):
    plan = plan_of(config, gpu, flags, **more)
    assert (plan.fits, plan.cause) == (False, cause)
    commands = [flags_of(fix) for fix in plan.fixes if fix.command]
    assert commands
    assert all(plan_of(config, gpu, command, **more).fits for command in commands)


def test_at_the_limit_it_is_too_close_to_call():
    longest = plan_of(models.LLAMA31_8B, "A10").longest_context
    verdicts = [plan_of(models.LLAMA31_8B, "A10", f"--max-model-len {int(longest * share)}") for share in (0.8, 1, 1.3)]
    assert [plan.fits for plan in verdicts] == [True, None, False]
    assert abs(verdicts[1].margin_bytes) < verdicts[1].error_bytes
    assert plan_of(models.LLAMA31_8B, "A10", flags_of(verdicts[1].fixes[0])).fits


def test_a_neighbour_only_shrinks_an_extensible_pool():
    alone, shared = (plan_of(models.QWEN25_7B, "H100", version="0.35.0", other_bytes=size) for size in (0, 20 * GIB))
    assert shared.fits and alone.ledger.kv_pool_bytes - shared.ledger.kv_pool_bytes == 20 * GIB


def test_an_automatic_length_is_what_fits():
    plan = plan_of(models.LLAMA31_8B, "A10", "--max-model-len auto")
    assert plan.fits and 20_000 < plan.max_model_len == plan.longest_context < 40_000


def test_warns_of_a_server_that_starts_without_room_to_serve():
    plan = plan_of(models.QWEN25_7B, "L40S", "--gpu-memory-utilization 0.995 --enforce-eager", "0.7.3")
    assert plan.fits and plan.ledger.headroom_bytes < 0 and "while serving" in plan.summary
    assert changes_of(plan.fixes[0])["--gpu-memory-utilization"] < 0.99


def test_points_out_flags_that_do_nothing():
    assert "--swap-space is host RAM" in plan_of(models.QWEN25_7B, "H100", "--swap-space 0", "0.11.0").notes[0]


def test_a_misspelt_flag_stops_vllm_and_is_corrected():
    plan = plan_of(models.QWEN25_7B, "H100", "--max-num-seq-s 4 --enforce-eagre --frobnicate 1")
    assert plan.fits is False and "Did you mean --max-num-seqs?" in plan.summary
    assert flags_of(plan.fixes[0]) == " --max-num-seqs 4 --enforce-eager"


@pytest.mark.parametrize(("flags", "version"), [("--frobnicate", "0.99.0"), ("--data-parallel 1", "0.19.0")])
def test_a_later_releases_flag_or_an_abbreviation_is_only_noted(flags, version):
    plan = plan_of(models.QWEN25_7B, "H100", flags, version)
    assert plan.fits and flags.split()[0] in plan.notes[0]


def test_a_flags_second_name_is_refused_before_its_release():
    earlier, later = (
        plan_of(models.QWEN25_7B, "H100", "--device-memory-utilization 0.5", v) for v in ("0.30.0", "0.31.0")
    )
    assert (earlier.fits, earlier.fixes, later.fits) == (
        False,
        [],
        True,
    ) and "--gpu-memory-utilization" in earlier.summary


def test_an_old_release_starts_gemma_in_float16():
    assert plan_of(models.GEMMA3_4B, "H100", SHORT + "--dtype half", "0.8.2").fits


def test_says_when_memory_comes_next_after_a_refused_flag():
    assert "memory is the next problem" in plan_of(models.LLAMA31_70B, "1GiB", "--swap-space 8").summary


@pytest.mark.parametrize(("more", "flags"), [({}, "-q torchao"), ({"quantization_config": {"quant_method": "x"}}, "")])
def test_an_unknown_quantization_gets_no_sure_verdict(more, flags):
    plan = plan_of(models.QWEN25_32B | more, "A10", SHORT + flags)
    assert (plan.fits, plan.cause) == (None, "weights_too_large")


def test_a_size_from_the_box_comes_with_a_warning():
    roomy, tight = (plan_of(models.LLAMA31_8B, "24GB", f"--max-model-len {length}") for length in (8192, 36000))
    assert tight.fits and "a real L4 or A10" in tight.summary
    assert "name the card" not in roomy.summary and "CUDA sees less" in roomy.notes[0]


def test_flags_that_spare_a_second_gpu_come_first():
    config = models.QWEN25_32B | models.AWQ
    fix = plan_of(config, "A10", "--max-model-len 2048").fixes[0]
    assert "--tensor-parallel-size" not in changes_of(fix) and plan_of(config, "A10", flags_of(fix)).fits


@pytest.mark.parametrize(
    ("gpu", "flags", "context", "concurrency", "first"),
    [
        ("A10", "", 8192, 2, {"--max-model-len"}),
        ("A10", SHORT + "--gpu-memory-utilization 0.8", 4096, 6, {"--gpu-memory-utilization"}),
        ("A10", SHORT, 4096, 12, {"--kv-cache-dtype"}),
        ("A10", SHORT + "--kv-cache-memory-bytes 1G", 4096, 4, {"--kv-cache-memory-bytes"}),
        (
            "H100",
            SHORT + "--max-num-batched-tokens 4096 --no-enable-chunked-prefill",
            8192,
            2,
            {"--max-model-len", "--enable-chunked-prefill"},
        ),
        ("H100", SHORT + "--max-num-seqs 8", 4096, 64, {"--max-num-seqs"}),
        ("A10", SHORT + "--kv-cache-dtype fp8", 4096, 55, {"--tensor-parallel-size", "--gpu-memory-utilization"}),
    ],
)
def test_reaches_a_goal_with_the_smallest_change(gpu, flags, context, concurrency, first):
    plan = plan_of(models.LLAMA31_8B, gpu, flags, context=context, concurrency=concurrency)
    assert plan.goal.reached is False and set(changes_of(plan.fixes[0])) <= first
    for fix in (fix for fix in plan.fixes if fix.command):
        assert plan_of(models.LLAMA31_8B, gpu, flags_of(fix), context=context, concurrency=concurrency).goal.reached


@pytest.mark.parametrize("version", ["0.19.0", "0.35.0"])
def test_a_goal_that_is_reached_gets_the_least_memory_that_does(version):
    goal = {"context": 8192, "concurrency": 4, "version": version}
    plan = plan_of(models.QWEN25_7B | models.AWQ, "A100-40GB", **goal)
    thrifty = plan_of(models.QWEN25_7B | models.AWQ, "A100-40GB", flags_of(plan.fixes[0]), **goal)
    assert plan.goal.reached and thrifty.goal.reached and thrifty.concurrency < 7


def test_says_when_nothing_reaches_a_goal():
    assert "config ends at 32,768" in plan_of(models.QWEN25_7B, "H100", context=100_000).notes[0]
    assert "No change of flags" in plan_of(models.QWEN25_7B, "A10", context=32768, concurrency=5000).notes[0]


@settings(max_examples=40)
@given(
    st.sampled_from([models.QWEN25_7B, models.GPT_OSS_20B, models.KIMI_VL, models.GEMMA3_4B, models.QWEN3_NEXT_80B]),
    st.sampled_from(["1GiB", "T4", "A10", "H100", "B200"]),
    st.sampled_from(["0.4.2", "0.6.4", "0.8.5", "0.11.0", "0.19.0", "0.28.0", "0.35.0"]),
    st.sets(
        st.sampled_from(
            [
                "-tp 2",
                "-pp 3",
                "-dp 2",
                "--enforce-eager",
                "--max-num-seqs 1",
                "--max-model-len 1",
                "--enable-lora",
                "--num-gpu-blocks-override 9",
                "--gpu-memory-utilization 0.01",
                "-q awq",
                "--cpu-offload-gb 999",
            ]
        ),
        max_size=4,
    ),
)
def test_any_plan_is_consistent(config, gpu, version, flags):
    plan = plan_of(config, gpu, " ".join(sorted(flags)), version)
    assert sum(getattr(plan.ledger, part) or 0 for part in LEDGER_PARTS) == plan.ledger.total_bytes
    assert (plan.cause is None) == (plan.fits is True)
    assert plan.fits is not True or (plan.margin_bytes >= 0 and plan.longest_context >= plan.max_model_len)


@pytest.mark.parametrize("gpu", ["A10", "20GiB"])
def test_without_chunking_a_smaller_step_comes_before_more_gpus(gpu):
    plan = plan_of(models.QWEN25_7B, gpu, version="0.7.3")
    assert plan.fits is False and changes_of(plan.fixes[0]).keys() & {"--max-model-len", "--enable-chunked-prefill"}
    assert not any("parallel" in name for name in changes_of(plan.fixes[0]))
