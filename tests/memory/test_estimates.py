import pytest

from oomwatch.memory.model import estimate_model
from oomwatch.records.ledger import LEDGER_PARTS
from oomwatch.records.units import GIB
from tests.support import model_configs as models
from tests.support.plans import plan_of, setup_of

# Weights, profiled peak and KV pool in GiB, as the llm-d-planner authors measured them with vLLM 0.19 on H100s at
# utilization 0.95.
MEASURED = [
    (models.LLAMA31_8B, "", 14.99, 1.89, 58.11),
    (models.LLAMA31_8B, "-tp 4", 3.77, 1.89, 67.44),
    (models.LLAMA31_8B, "--dtype float32", 29.98, 2.21, 42.80),
    (models.LLAMA31_8B, "-q fp8", 8.49, 1.89, 64.61),
    (models.LLAMA31_8B, "-pp 2", 7.51, 2.01, 65.63),
    (models.LLAMA31_8B | models.GPTQ, "", 5.38, 1.89, 67.71),
    (models.LLAMA31_70B | models.W8A8, "-tp 2", 33.88, 1.96, 37.28),
    (models.QWEN25_72B, "-tp 2", 67.80, 2.29, 3.04),
    (models.CODELLAMA_7B, "", 12.56, 0.77, 61.66),
    (models.PHI2, "", 5.19, 0.79, 69.00),
    (models.GRANITE_2B, "", 4.74, 0.75, 69.28),
    (models.GEMMA_7B, "", 15.91, 3.63, 55.44),
    (models.GEMMA2_9B, "", 17.22, 3.65, 54.12),
    (models.GEMMA3_4B, "", 8.58, 3.89, 62.51),
    (models.MISTRAL_SMALL_24B | models.W8A8, "", 24.07, 2.18, 48.73),
    (models.QWEN15_MOE, "", 26.67, 2.47, 45.83),
    (models.DEEPSEEK_V2_LITE, "", 29.43, 1.93, 43.61),
    (models.KIMI_VL, "-tp 2", 15.53, 2.85, 54.78),
    (models.LLAMA4_SCOUT, "-tp 4", 53.12, 3.19, 16.75),
]


@pytest.mark.parametrize(("config", "flags", "weights", "peak", "pool"), MEASURED)
def test_matches_real_starts(config, flags, weights, peak, pool):
    flags = f"--gpu-memory-utilization 0.95 --max-model-len 2048 {flags}"
    # These starts compiled.
    plan, first = plan_of(config, "H100", flags), estimate_model(setup_of(config, "H100", flags)).tightest.ledger
    assert plan.fits is True
    assert plan.ledger.weights_bytes / GIB == pytest.approx(weights, rel=0.015)
    assert first.activation_bytes / GIB == pytest.approx(peak, abs=0.1)
    assert plan.ledger.kv_pool_bytes / GIB == pytest.approx(pool, rel=0.01)
    assert sum(getattr(plan.ledger, part) or 0 for part in LEDGER_PARTS) == plan.ledger.total_bytes


def test_foresees_a_real_failure_of_the_sampler_and_its_real_fix():
    flags = "-tp 2 --max-model-len 8192 --gpu-memory-utilization "
    failed, started = (plan_of(models.GPT_OSS_20B, "H100", flags + share) for share in ("0.95", "0.9"))
    assert (failed.fits, failed.cause, started.fits) == (False, "sampler_warmup", True)
    assert started.ledger.kv_pool_bytes / GIB == pytest.approx(59.32, rel=0.01)


@pytest.mark.parametrize(
    ("config", "length", "peak"),
    # From public logs of the V0 engine.
    [(models.QWEN25_7B, 4096, 1.40), (models.LLAMA31_8B, 4096, 1.19)],
)
def test_older_samplers_sort_and_need_more(config, length, peak):
    plan = plan_of(config, "L40S", f"--max-model-len {length}", "0.7.3")
    assert plan.ledger.activation_bytes / GIB == pytest.approx(peak, abs=0.06)


def test_without_chunking_the_peak_follows_the_context():
    short, long = (plan_of(models.QWEN25_7B, "L40S", f"--max-model-len {n}", "0.7.3") for n in (4096, 32768))
    assert long.ledger.activation_bytes > 3 * short.ledger.activation_bytes


def test_an_a100_has_a_small_cards_limits():
    a100, h100 = (plan_of(models.GEMMA2_9B, card, "--enforce-eager") for card in ("A100-80GB", "H100"))
    assert h100.ledger.activation_bytes > 3 * a100.ledger.activation_bytes


@pytest.mark.parametrize(("version", "grows"), [("0.19.0", False), ("0.24.0", True), ("0.35.0", True)])
def test_what_eager_mode_saves_goes_to_the_pool_only_in_newer_versions(version, grows):
    graphs, eager = (plan_of(models.LLAMA31_8B, "H100", flags, version) for flags in ("", "--enforce-eager"))
    assert eager.ledger.cuda_graph_bytes == 0
    assert eager.ledger.kv_pool_bytes - graphs.ledger.kv_pool_bytes == grows * graphs.ledger.cuda_graph_bytes


def test_a_draft_model_takes_weights_and_cache():
    flags = """--speculative-config '{"model": "draft", "num_speculative_tokens": 3}'"""
    alone = plan_of(models.LLAMA31_8B, "H100")
    drafted = plan_of(models.LLAMA31_8B, "H100", flags, draft=models.SMOLLM2_135M)
    assert drafted.ledger.weights_bytes - alone.ledger.weights_bytes == pytest.approx(270e6, rel=0.01)
    assert drafted.ledger.kv_pool_bytes / drafted.ledger.kv_tokens == pytest.approx((128 + 22.5) * 1024, rel=0.001)


def test_a_version_without_measurements_gets_a_wider_range_and_says_so():
    measured, other = (plan_of(models.LLAMA31_8B, "H100", version=version) for version in ("0.19.0", "0.30.0"))
    widths = [plan.kv_pool_range_bytes[1] - plan.kv_pool_range_bytes[0] for plan in (measured, other)]
    assert widths[1] > 2 * widths[0]
    assert not measured.notes and "checked against vLLM 0.19" in other.notes[-1]


@pytest.mark.parametrize(
    ("gpu", "version", "flags", "pools"),
    # From public logs of Qwen3-8B. Two pools are those of a start that compiled and of the next one.
    [
        ("23.52", "0.32.0", "--gpu-memory-utilization 0.9", (4.01, 5.01)),
        ("23.52", "0.32.0", "--gpu-memory-utilization 0.9 --enforce-eager", (5.43,)),
        ("23.52", "0.33.0", "", (4.56,)),
        ("31.32", "0.33.0", "--gpu-memory-utilization 0.85", (9.49,)),
        ("79.19", "0.19.1", "", (53.54,)),
    ],
)
def test_the_range_holds_real_pools_of_other_cards_and_versions(gpu, version, flags, pools):
    least, most = plan_of(models.QWEN3_8B, gpu, flags, version).kv_pool_range_bytes
    assert all(least < pool * GIB < most < least + 2 * GIB for pool in pools)


@pytest.mark.parametrize(
    ("config", "gpu", "version", "flags", "pool"),
    # From public logs.
    [
        # FlashInfer's sampler was installed.
        (models.QWEN25_7B, "A100-80GB", "0.10.1", "--max-model-len 16384 --gpu-memory-utilization 0.25", 5.01),
        (models.LLAMA31_70B, "H200", "0.6.4", "-tp 8 --gpu-memory-utilization 0.95", 107.35),
        (models.QWEN25_32B, "RTX-3090", "0.18.1", "-tp 4 --enforce-eager --gpu-memory-utilization 0.88 --max-num-seqs 1", 5.24),
        # It found its kernels compiled. The next, on the simulated GPU, didn't.
        (models.LLAMA31_8B, "RTX-3090", "0.12.0", "--gpu-memory-utilization 0.95 --max-num-seqs 64", 6.95),
        (models.LLAMA31_8B, "RTX-3090", "0.12.0", "--gpu-memory-utilization 0.95 --max-num-seqs 64", 6.37),
    ],
)  # fmt: skip
def test_the_range_holds_pools_that_depend_on_the_installation(config, gpu, version, flags, pool):
    least, most = plan_of(config, gpu, flags, version).kv_pool_range_bytes
    assert least < pool * GIB < most


HYBRID = models.QWEN3_NEXT_80B | {"num_hidden_layers": 12, "num_experts": 8, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("config", "flags", "kept"),
    # What vLLM 0.35 kept for transient activations on the simulated GPU.
    [
        (models.QWEN25_7B, "--max-num-seqs 32", 0.6),
        (models.QWEN25_7B, "--max-num-seqs 16 --max-num-batched-tokens 16384", 2.52),
        (models.QWEN25_7B, "-tp 2", 0.93),
        (HYBRID, "", 1.06),
        (HYBRID, "--max-num-seqs 768", 3.2),
    ],
)
def test_the_extensible_pool_leaves_room_for_real_steps(config, flags, kept):
    plan = plan_of(config, "A100-40GB", f"--enforce-eager --max-model-len 8192 {flags}", "0.35.0")
    assert plan.ledger.activation_bytes / GIB == pytest.approx(kept + 0.03, abs=0.05)


def test_the_ledger_is_a_later_starts_and_the_range_holds_the_first():
    plan = plan_of(models.LLAMA31_8B, "RTX-3090", "--gpu-memory-utilization 0.95 --max-num-seqs 64", "0.12.0")
    assert plan.ledger.kv_pool_bytes / GIB == pytest.approx(6.95, abs=0.1)
    assert plan.kv_pool_range_bytes[0] < 6.37 * GIB and "A first start" in plan.notes[0]


def test_a_command_that_really_failed_once_and_then_started():
    plan = plan_of(models.QWEN3_8B, "RTX-4090", "--gpu-memory-utilization 0.9 --max-model-len 32768", "0.32.0")
    assert plan.fits is None and "The first start may fail" in plan.summary


@pytest.mark.parametrize(
    ("gpu", "version", "sequences"),
    [("A10", "0.8.3", 1024), ("A10", "0.8.4", 256), ("A100-80GB", "0.8.5", 1024), ("A100-80GB", "0.9.0", 256)],
)
def test_the_default_sequences_of_the_first_v1_releases(gpu, version, sequences):
    assert setup_of(models.QWEN25_7B, gpu, version=version).sequences == sequences


def test_the_old_engine_profiles_all_of_a_prompts_pictures():
    tower = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "spatial_merge_size": 2}
    config = models.QWEN25_7B | {"model_type": "qwen2_5_vl", "vision_config": tower}
    # A public log of these flags shows a peak of 17.2 GiB, and no pool left.
    flags = "--max-model-len 16384 --limit-mm-per-prompt image=6 --gpu-memory-utilization 0.4"
    assert plan_of(config, "A100-80GB", flags, "0.7.3").fits is not True


def test_the_experts_workspace_is_no_room_for_the_sampler():
    plan = plan_of(models.MIXTRAL_8X7B, "H100", "-tp 2 --gpu-memory-utilization 0.95")
    assert plan.fits and plan.margin_bytes == pytest.approx(plan.ledger.headroom_bytes, abs=0.1 * GIB)
