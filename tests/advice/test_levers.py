"""Where each lever is allowed, and that the missing ones of a start are pulled."""

import json

import pytest

from oomwatch.advice.levers import LEVERS, allowed_values, with_companions
from oomwatch.engine.cards import CARDS
from oomwatch.engine.support import capability
from oomwatch.memory.model import estimate_model
from oomwatch.records.incident import Change
from oomwatch.records.machine import GpuState, HostState
from oomwatch.records.units import GIB
from tests.support import model_configs as models
from tests.support.made_cases import RUNNER, SHAPE_7B, allocation, diagnosed, launch, new_values, oom
from tests.support.plans import changes_of, plan_of, setup_of

SHORT = "--max-model-len 4096 "


def values(name, config=models.QWEN25_7B, gpu="H100", flags="", version="0.19.0"):
    (lever,) = [lever for lever in LEVERS if lever.name == name]
    return list(allowed_values(lever, estimate_model(setup_of(config, gpu, flags, version))))


@pytest.mark.parametrize(
    ("gpu", "version", "allowed"),
    [("T4", "0.35.0", False), ("A10", "0.11.0", False), ("A10", "0.19.0", True), ("L4", "0.11.0", True)],
)
def test_an_8_bit_cache_needs_a_card_that_runs_it(gpu, version, allowed):
    assert bool(values("--kv-cache-dtype", gpu=gpu, version=version)) == allowed


@pytest.mark.parametrize(
    ("config", "gpu", "dtypes"),
    [(models.QWEN25_7B, "T4", ["float16"]), (models.GEMMA3_4B, "T4", []), (models.GEMMA3_4B, "A10", ["bfloat16"])],
)
def test_half_precision_is_a_type_that_vllm_accepts(config, gpu, dtypes):
    assert values("--dtype", config, gpu, "--dtype float32") == dtypes


def test_an_8_bit_cache_on_an_h100_needs_bfloat16():
    packed = models.QWEN25_7B | models.AWQ
    assert values("--kv-cache-dtype") and values("--kv-cache-dtype", packed, flags="--dtype bfloat16")
    assert not values("--kv-cache-dtype", packed) and not values("--kv-cache-dtype", flags="--dtype half")


def test_8_bit_weights_need_a_plain_checkpoint_and_a_loader_that_quantizes():
    assert (
        values("--quantization") == values("--quantization", flags="--load-format dummy", version="0.35.0") == ["fp8"]
    )
    assert not values("--quantization", models.QWEN25_7B | models.AWQ) and not values("--quantization", gpu="T4")
    assert not values("--quantization", flags="--load-format dummy")


@pytest.mark.parametrize(
    ("name", "flags", "least"),
    [
        ("--max-model-len", "--long-prefill-token-threshold 4096", 4096),
        ("--max-num-seqs", "--max-num-active-seqs 64", 64),
        ("--max-num-batched-tokens", "--max-num-active-seqs 512", 512),
    ],
)
def test_no_value_clashes_with_another_flag(name, flags, least):
    assert min(values(name, flags=flags, version="0.35.0")) == least


def test_a_flag_is_offered_only_in_the_versions_that_have_it():
    assert values("--max-cudagraph-capture-size") and not values("--max-cudagraph-capture-size", version="0.10.2")


@pytest.mark.parametrize("name", CARDS)
def test_a_cards_capability_follows_from_its_name_and_from_its_size(name):
    card = CARDS[name]
    expected = card.capability if card.capability <= (9, 0) else (8, 9)
    assert capability(GpuState(0, name=name)) == capability(GpuState(0, name=card.product)) == expected
    assert capability(GpuState(0, total_bytes=int(card.gib * GIB))) <= card.capability


@pytest.mark.parametrize(
    ("usable", "first"), [(1, "--quantization"), (None, "--quantization"), (2, "--tensor-parallel-size")]
)
def test_a_second_gpu_comes_first_only_where_it_is_there(usable, first):
    failure = oom(f"{RUNNER}:load_model", allocation=allocation(0.1, 0.05, total=14, stranded=0))
    incident = diagnosed(failure, launch(SHORT + "--enforce-eager"), shape=SHAPE_7B, usable_gpus=usable)
    assert list(new_values(incident.fixes[0])) == [first] and incident.fixes[0].checked == "model"


def test_lora_slots_are_cut_no_further_than_they_must_be():
    flags = SHORT + "--enable-lora --max-lora-rank 64 --max-loras "
    slots = changes_of(plan_of(models.QWEN25_7B, "A10", flags + "64").fixes[0])["--max-loras"]
    assert plan_of(models.QWEN25_7B, "A10", f"{flags}{slots}").fits
    assert not plan_of(models.QWEN25_7B, "A10", f"{flags}{2 * slots}").fits


def test_a_batch_below_the_sequences_takes_them_down_too():
    setup = setup_of(models.QWEN25_7B, "H100", "--max-num-seqs 2048")
    changes = with_companions(setup, [Change("--max-num-batched-tokens", 8192, 512, "down")])
    assert [(change.name, change.to) for change in changes[1:]] == [("--max-num-seqs", 512)]


def test_offloading_needs_one_kind_of_cache_on_the_first_runner():
    assert values("--cpu-offload-gb") and values("--cpu-offload-gb", models.GEMMA3_4B, version="0.35.0")
    assert not values("--cpu-offload-gb", models.GEMMA3_4B)


@pytest.mark.parametrize(("free_gib", "asks_for_more"), [(2, True), (64, False)])
def test_offloading_asks_for_the_host_memory_that_it_lacks(free_gib, asks_for_more):
    failure = oom(f"{RUNNER}:load_model", allocation=allocation(0.1, 0.05, total=14, stranded=0))
    state = {"shape": SHAPE_7B, "usable_gpus": 1, "host": HostState(available_bytes=free_gib * GIB)}
    fixes = diagnosed(failure, launch(SHORT + "--enforce-eager --load-format dummy"), **state).fixes
    offloading = next(fix for fix in map(new_values, fixes) if "--cpu-offload-gb" in fix)
    assert ("action:raise_host_memory" in offloading) == asks_for_more


def test_each_gpu_gets_whole_groups_of_a_quantized_checkpoint():
    odd = models.QWEN25_7B | {"intermediate_size": 37 * 256}
    assert values("--tensor-parallel-size", odd) == [2, 4] and values("--tensor-parallel-size", odd | models.AWQ) == [2]


def test_a_draft_model_is_dropped():
    flags = f"{SHORT} --speculative-config '{json.dumps({'model': 'draft', 'num_speculative_tokens': 3})}'"
    fix = plan_of(models.QWEN25_7B, "A10", flags, draft=models.LLAMA31_8B).fixes[0]
    assert fix.command == "vllm serve MODEL --max-model-len 4096"


def test_a_vision_model_can_serve_text_only():
    assert values("--language-model-only", models.GEMMA3_4B) and not values("--language-model-only")


def test_the_utilization_is_left_to_vllm_where_it_measures_the_pool_itself():
    flags = "--enforce-eager --gpu-memory-utilization 0.85 --max-model-len "
    longest = plan_of(models.LLAMA31_8B, "A10", "--enforce-eager", "0.35.0").longest_context
    fix = plan_of(models.LLAMA31_8B, "A10", f"{flags}{int(0.9 * longest)}", "0.35.0").fixes[0]
    assert "utilization" not in fix.command and [change.direction for change in fix.changes] == ["unset"]
