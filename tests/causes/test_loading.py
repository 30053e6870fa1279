from dataclasses import replace

import pytest

from oomwatch.engine.kv_cache import kv_layout
from oomwatch.records.failure import Failure, Figures
from oomwatch.records.shape import Recurrence
from tests.support.made_cases import (
    MODEL_FORWARD,
    RUNNER,
    SHAPE_7B,
    WORKER,
    advised,
    allocation,
    diagnosed,
    gib,
    launch,
    memory,
    new_values,
    oom,
    started,
)

LOADING = f"{RUNNER}:load_model"
PROFILE = f"{WORKER}:determine_available_memory"


def test_weights_get_lighter_weights_or_more_gpus():
    incident = diagnosed(oom(LOADING), launch(model="org/Big-70B"))
    assert (incident.cause, incident.stage, incident.confidence) == ("weights_too_large", "weights", "high")
    assert new_values(incident.fixes[0])["--tensor-parallel-size"] in (4, 8)
    assert "heads must divide" in incident.fixes[0].cost and incident.fixes[0].checked is None
    assert incident.ledger.basis["weights_bytes"] == "estimated"


def test_float32_weights_are_halved_first():
    incident = diagnosed(oom(LOADING), launch("--dtype float32 --max-model-len 512", model="org/Small-7B"))
    assert incident.fixes[0].command == "vllm serve org/Small-7B --dtype float16 --max-model-len 512"


def test_heads_that_do_not_divide_get_pipeline_stages():
    large = replace(SHAPE_7B, layers=220)
    incident = diagnosed(oom(LOADING), launch("-tp 4 --max-model-len 2048"), shape=large, usable_gpus=8)
    assert "--pipeline-parallel-size:up" in advised(incident)
    assert "--tensor-parallel-size:up" not in advised(incident)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("org/Name-32B", "weights_too_large"),
        ("org/Name-8x7B", "weights_too_large"),
        ("org/Name-30B-A3B", "weights_too_large"),
        ("org/Name-32B-AWQ", "undetermined"),
        ("org/Name-7B", "undetermined"),
        ("org/Name-128k-4bit", "undetermined"),
        ("/cache/models--org--name/snapshots/a32b0f", "undetermined"),
    ],
)
def test_a_name_alone_is_weak_evidence(model, cause):
    incident = diagnosed(oom(), launch(model=model))
    assert (incident.cause, incident.confidence) == (cause, "low")


def test_captured_graphs_disprove_a_name():
    assert diagnosed(oom(allocation=allocation(graphs=0.05)), launch(model="org/Name-32B")).cause == "undetermined"


def test_weights_among_large_gaps_are_fragmentation():
    incident = diagnosed(oom(LOADING, allocation=allocation(stranded=5)))
    assert incident.cause == "fragmentation"
    assert new_values(incident.fixes[0]) == {"env:PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def test_the_profile_is_fixed_by_a_smaller_batch_not_by_the_utilization():
    incident = diagnosed(
        oom(PROFILE, MODEL_FORWARD), launch("--max-num-batched-tokens 32768 --max-model-len 8192"), memory(weights=15)
    )
    assert (incident.cause, incident.confidence) == ("profile_activations", "high")
    assert new_values(incident.fixes[0]) == {"--max-num-batched-tokens": 8192}
    assert not any("utilization" in change for change in advised(incident))


def test_an_unchunked_profile_gets_a_smaller_step_and_its_tensor_is_named():
    size = 32768 * 2 * 18944 * 2 / 2**30
    failure = oom("vllm/worker/model_runner.py:profile_run", MODEL_FORWARD, allocation=allocation(size))
    incident = diagnosed(failure, launch("--max-model-len 32768", "0.6.3"), shape=SHAPE_7B)
    assert set(new_values(incident.fixes[0])) & {"--max-model-len", "--enable-chunked-prefill"}
    assert "32,768 tokens x 37,888 MLP gate and up width x 2 bytes" in incident.summary


def test_a_cut_dummy_batch_has_low_confidence():
    incident = diagnosed(oom(f"{RUNNER}:_dummy_run", MODEL_FORWARD))
    assert (incident.cause, incident.phase, incident.confidence) == ("profile_activations", "load", "low")


@pytest.mark.parametrize(
    ("version", "given", "new"),
    [("0.19.0", """'{"image": 8}'""", '{"image": 2}'), ("0.6.3", "image=8,video=1", "image=2,video=0")],
)
def test_the_encoder_profile_gets_fewer_items_in_that_versions_syntax(version, given, new):
    incident = diagnosed(oom(PROFILE, "m.py:embed_multimodal"), launch(f"--limit-mm-per-prompt {given}", version))
    assert incident.cause == "multimodal_encoder"
    assert new_values(incident.fixes[0]) == {"--limit-mm-per-prompt": new}
    assert ("--language-model-only:set" in advised(incident)) == (version == "0.19.0")


def test_the_sampler_warm_up_reads_like_a_post_mortem():
    failure = oom(
        f"{WORKER}:compile_or_warm_up_model",
        f"{RUNNER}:_dummy_sampler_run",
        allocation=allocation(786 / 1024, 298 / 1024, total=79.19),
        gpus=[1, 0],
    )
    logged = memory(2_764_768, total=79.19, free_at_start=77.18, weights=7, kv_pool=63.28, cuda_graph=1.55)
    incident = diagnosed(failure, launch("--gpu-memory-utilization 0.95 -tp 2 --max-model-len 8192"), logged)
    assert incident.title == "Out of GPU memory during load (sampler warm-up), GPUs 0 and 1"
    assert incident.summary == (
        "The sampler needed 786 MiB (1,024 sequences x 201,088 vocabulary x 4 bytes); 298 MiB were free. The KV pool"
        " had taken 63.3 of 79.2 GiB. Utilization 0.95 leaves 3.96 GiB outside vLLM's budget, and the CUDA and NCCL"
        " context (2.01 GiB) and CUDA graphs (1.55 GiB) used nearly all of that."
    )
    assert new_values(incident.fixes[0]) == {"--gpu-memory-utilization": pytest.approx(0.9, abs=0.011)}
    assert incident.fixes[0].cost == "the pool keeps 2.6M of 2.8M tokens"
    assert "--max-num-seqs:down" in advised(incident)
    assert "--kv-cache-dtype fp8" in [each.change for each in incident.avoid]


def test_a_sampler_that_fails_inside_the_profile_gains_nothing_from_the_utilization():
    failure = oom(PROFILE, related=["when warming up sampler"], figures=Figures(warmup_requests=256))
    incident = diagnosed(failure)
    assert (incident.cause, incident.stage) == ("sampler_warmup", "profile")
    assert new_values(incident.fixes[0]) == {"--max-num-seqs": 64}
    assert not any("utilization" in change for change in advised(incident))


def test_graphs_get_more_room_or_are_made_smaller():
    incident = diagnosed(oom(f"{RUNNER}:capture_model"), launch("--max-model-len 4096"), started())
    assert (incident.cause, incident.stage) == ("cuda_graphs", "graph_capture")
    assert advised(incident) >= {
        "--gpu-memory-utilization:down",
        "--enforce-eager:set",
        "--max-cudagraph-capture-size:down",
    }


def test_a_dummy_batch_with_graphs_in_memory_is_the_capture():
    failure = oom(f"{RUNNER}:_dummy_run", MODEL_FORWARD, allocation=allocation(graphs=0.05))
    assert (diagnosed(failure).cause, diagnosed(failure).confidence) == ("cuda_graphs", "medium")


def test_estimating_the_graphs_comes_before_the_pool():
    incident = diagnosed(oom(PROFILE, f"{RUNNER}:profile_cudagraph_memory"), launch(version="0.24.0"))
    assert incident.cause == "cuda_graphs"
    assert "--enforce-eager:set" in advised(incident)
    assert not any("utilization" in change for change in advised(incident))


@pytest.mark.parametrize("function", ["initialize_kv_cache", "kernel_warmup"])
def test_a_pool_that_leaves_no_room_is_too_high_a_utilization(function):
    incident = diagnosed(oom(f"{RUNNER}:{function}"), launch("--gpu-memory-utilization 0.99"))
    assert incident.cause == "utilization_too_high"
    assert new_values(incident.fixes[0])["--gpu-memory-utilization"] <= 0.94


def test_an_overdrawn_budget_gets_a_higher_utilization_and_a_context_that_fits():
    logged = memory(total=24, weights=14.2, activation=1.3, kv_pool=-1.1)
    given = launch("--gpu-memory-utilization 0.6 --max-model-len 131072")
    incident = diagnosed(Failure("no_kv_blocks", ""), given, logged, shape=SHAPE_7B)
    new = new_values(incident.fixes[0])
    assert incident.cause == "no_kv_budget" and "overdrawn by 1.1 GiB" in incident.summary
    assert 0.88 <= new["--gpu-memory-utilization"] <= 0.95
    assert new["--max-model-len"] * 57344 < gib(24 * new["--gpu-memory-utilization"] - 15.5)


def test_weights_that_fill_the_gpu_get_no_higher_utilization():
    incident = diagnosed(Failure("no_kv_blocks", ""), launch(), memory(total=24, weights=22.5, kv_pool=-2))
    assert advised(incident) >= {"action:smaller_weights:None"}
    assert "--gpu-memory-utilization:up" not in advised(incident)


def test_an_empty_budget_without_figures_gives_directions_and_says_what_to_collect():
    incident = diagnosed(Failure("no_kv_blocks", ""))
    assert new_values(incident.fixes[0]) == {"--gpu-memory-utilization": None}
    assert "The server's flags" in [gap.what for gap in incident.not_observed]


def too_long(needed, available, fitting=None):
    return Failure("context_too_long", "", figures=Figures(gib(needed), gib(available), fitting))


@pytest.mark.parametrize("fitting", [None, 52_416])
def test_a_context_is_cut_to_what_fits(fitting):
    incident = diagnosed(too_long(10, 4, fitting), launch("--max-model-len 131072"))
    assert (incident.cause, incident.stage) == ("context_exceeds_kv", "kv_alloc")
    assert 45_000 < new_values(incident.fixes[0])["--max-model-len"] < 52_416
    assert advised(incident).isdisjoint({"--gpu-memory-utilization:up", "--kv-cache-dtype:set"})


def test_a_near_miss_can_keep_its_context():
    logged = memory(total=80, weights=60, activation=3, kv_pool=9)
    incident = diagnosed(too_long(10, 9, 117_952), launch("--max-model-len 131072"), logged)
    assert 0.92 <= new_values(incident.fixes[0])["--gpu-memory-utilization"] <= 0.95
    assert advised(incident) >= {"--max-model-len:down", "--kv-cache-dtype:set"}


def test_on_the_cpu_a_pinned_pool_grows_and_nothing_is_about_gpus():
    given = launch("--max-model-len 8192 --kv-cache-memory-bytes 120000000", "0.32.0", platform="cpu")
    grown, shorter = map(new_values, diagnosed(too_long(0.35, 0.11, 2560), given).fixes)
    assert 2048 <= shorter["--max-model-len"] <= 2560
    assert gib(0.355) < grown["--kv-cache-memory-bytes"] < 450e6


def test_on_the_cpu_the_variable_wins_over_the_flag():
    given = launch("--max-model-len 8192", "0.10.2", env={"VLLM_CPU_KVCACHE_SPACE": "4"}, platform="cpu")
    assert new_values(diagnosed(too_long(6.5, 4), given).fixes[0]) == {"env:VLLM_CPU_KVCACHE_SPACE": 7}


def test_a_shorter_context_keeps_v0_chunking():
    failure = Failure("context_too_long", "", figures=Figures(fitting_tokens=20_000))
    incident = diagnosed(failure, launch("--max-model-len 131072", "0.7.3"))
    assert incident.fixes[0].command.endswith("--max-model-len 19456 --enable-chunked-prefill")


@pytest.mark.parametrize("version", ["0.24.0", "0.35.0", None])
@pytest.mark.parametrize("pool", [None, 2])
def test_sequences_are_cut_to_the_state_blocks(version, pool):
    given = launch("--max-num-seqs 256 --gpu-memory-utilization 0.95", version)
    incident = diagnosed(Failure("state_cache", "", figures=Figures(state_blocks=200)), given, memory(kv_pool=pool))
    assert incident.cause == "state_cache_too_small"
    assert any(32 <= new_values(fix).get("--max-num-seqs", 0) < 200 for fix in incident.fixes)


def test_a_qwen_vision_model_gets_a_pixel_limit_and_keeps_its_other_options():
    given = launch("""--mm-processor-kwargs '{"fps": 1}'""", model="Qwen/Qwen2.5-VL-7B")
    incident = diagnosed(oom(PROFILE, "m.py:embed_multimodal"), given)
    assert new_values(incident.fixes[1])["--mm-processor-kwargs"] == '{"fps": 1, "max_pixels": 1605632}'


def test_v0_profiles_a_picture_for_every_sequence():
    incident = diagnosed(oom("vllm/worker/enc_dec_model_runner.py:profile_run"), launch(version="0.6.3"))
    assert (incident.cause, incident.confidence) == ("multimodal_encoder", "medium")
    assert new_values(incident.fixes[0]) == {"--max-num-seqs": 16}


def test_a_huge_request_on_a_half_empty_gpu_is_not_the_weights():
    assert diagnosed(oom(allocation=allocation(40, free=10)), launch(model="org/Name-32B")).cause == "undetermined"


def test_a_hybrid_models_shorter_context_also_fits_its_state_blocks():
    states = Recurrence(convolution_elements=30_000, state_elements=800_000, parameters=0)
    hybrid = replace(SHAPE_7B, layer_kinds=("recurrent", "recurrent", "recurrent", "full") * 7, recurrence=states)
    given = launch("--max-model-len 262144 --max-num-seqs 256", "0.24.0")
    new = new_values(diagnosed(too_long(3.6, 1, 70_000), given, shape=hybrid).fixes[0])
    assert 16 <= new["--max-num-seqs"] <= kv_layout(hybrid, given).blocks(gib(1)) < 256


@pytest.mark.parametrize(
    "failure",
    [oom(PROFILE), Failure("no_kv_blocks", ""), oom(allocation=allocation(requested=4))],
    ids=["profile", "no pool", "no frames"],
)
@pytest.mark.parametrize(
    ("model", "flags", "offered"),
    [
        ("org/Name-VL-3B", "", True),
        ("org/Name-3B", """--limit-mm-per-prompt '{"image": 8}'""", True),
        ("org/Name-VL-3B", "--language-model-only", False),
        ("/srv/vision/vllm-revision-3B", "", False),
    ],
)
def test_a_model_that_takes_pictures_is_offered_fewer_but_keeps_its_cause(failure, model, flags, offered):
    incident = diagnosed(failure, launch(flags, model=model))
    assert incident.cause != "multimodal_encoder"
    assert any(change.startswith("--limit-mm-per-prompt") for change in advised(incident)) == offered
