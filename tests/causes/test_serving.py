from dataclasses import replace

import pytest

from oomwatch.records.case import Trend
from oomwatch.records.failure import Allocation, FailedStep, Failure
from oomwatch.records.machine import HostState, Workload
from tests.support.made_cases import (
    BUSY_LOOP,
    MODEL_FORWARD,
    RUNNER,
    SHAPE_7B,
    advised,
    allocation,
    diagnosed,
    frames,
    gib,
    launch,
    memory,
    new_values,
    oom,
    started,
)

PROMPT_LOGPROBS = f"{RUNNER}:_get_prompt_logprobs_dict"
V0_SAMPLER = ("vllm/engine/llm_engine.py:step", "vllm/model_executor/layers/sampler.py:forward")
PREFILL, DECODE = FailedStep(1, 2048), FailedStep(0, 0, 200, 200)


@pytest.mark.parametrize(
    ("failure", "timeline", "verdict"),
    [
        (oom(step=PREFILL), None, ("prefill_activations", "prefill", "high")),
        (oom(step=PREFILL), "decode", ("prefill_activations", "prefill", "high")),
        (oom(step=DECODE), "prefill", ("decode_batch", "decode", "high")),
        (oom("vllm/v1/sample/sampler.py:sample", step=FailedStep(1, 900, 200, 200)), None, ("decode_batch", "decode", "high")),
        (oom(BUSY_LOOP, "mla.py:_forward_prefill"), None, ("prefill_activations", "prefill", "high")),
        (oom(BUSY_LOOP, "mla.py:_forward_decode"), None, ("decode_batch", "decode", "medium")),
        (oom(BUSY_LOOP, MODEL_FORWARD), None, ("prefill_activations", "prefill", "medium")),
        (oom(BUSY_LOOP, MODEL_FORWARD, allocation=allocation(0.02, 0)), None, ("prefill_activations", "prefill", "low")),
        (oom(BUSY_LOOP, MODEL_FORWARD, allocation=allocation(0.02, 0)), "decode", ("decode_batch", "decode", "low")),
        (oom(allocation=allocation(2)), "decode", ("prefill_activations", "prefill", "medium")),
        (oom(allocation=None), "idle", ("prefill_activations", "prefill", "medium")),
        (oom(allocation=None), "kv_growth", ("undetermined", "unknown", "low")),
        (oom(BUSY_LOOP), None, ("undetermined", "unknown", "low")),
        (oom(MODEL_FORWARD), None, ("undetermined", "unknown", "low")),
        (oom(PROMPT_LOGPROBS), None, ("logprobs", "prefill", "high")),
        (oom("sampler.py:gather_logprobs", step=DECODE), None, ("logprobs", "decode", "high")),
        (oom(step=FailedStep(1, 2048, prompt_logprobs=True)), None, ("logprobs", "prefill", "medium")),
        (oom(MODEL_FORWARD, step=FailedStep(1, 2048, prompt_logprobs=True)), None, ("prefill_activations", "prefill", "high")),
        (oom(*V0_SAMPLER, allocation=allocation(4)), None, ("logprobs", "prefill", "medium")),
        (oom(*V0_SAMPLER, allocation=allocation(0.14)), None, ("decode_batch", "decode", "medium")),
        (oom(f"{RUNNER}:_execute_mm_encoder"), None, ("multimodal_encoder", "prefill", "high")),
        (oom(BUSY_LOOP, allocation=allocation(stranded=3)), None, ("fragmentation", "unknown", "medium")),
        (oom(BUSY_LOOP, allocation=allocation(4, stranded=3)), None, ("undetermined", "unknown", "low")),
        (oom(step=PREFILL, allocation=allocation(stranded=3)), None, ("prefill_activations", "prefill", "high")),
        (oom("cumem.py:wake_up", allocation=None), None, ("wake_up", "unknown", "high")),
        (oom(message="out of memory at cumem_allocator.cpp:62", allocation=None), None, ("wake_up", "unknown", "medium")),
        (oom(f"{RUNNER}:load_model", message="at cumem_allocator.cpp:62", allocation=None), None, ("weights_too_large", "load", "medium")),
    ],
)  # fmt: skip
def test_the_work_is_told_from_the_dump_the_frames_and_the_timeline(failure, timeline, verdict):
    incident = diagnosed(failure, phase=timeline, live=timeline is not None)
    assert (incident.cause, incident.phase, incident.confidence) == verdict
    assert incident.fixes
    assert "--gpu-memory-utilization:up" not in advised(incident)


def test_a_lower_utilization_takes_the_context_down_with_it():
    incident = diagnosed(oom(step=PREFILL), launch("--max-model-len 110000"), started())
    new = new_values(incident.fixes[0])
    pool_tokens = 112_336 * (6 - 24 * (0.9 - new["--gpu-memory-utilization"])) / 6
    assert 0.8 * pool_tokens < new["--max-model-len"] < pool_tokens


def test_without_the_pools_line_its_size_comes_from_the_shape():
    incident = diagnosed(oom(step=PREFILL), launch("--max-model-len 110000"), shape=SHAPE_7B)
    assert new_values(incident.fixes[0])["--max-model-len"] < 100_000


@pytest.mark.parametrize("version", ["0.10.0", "0.19.0", "0.35.0"])
def test_a_smaller_batch_keeps_its_saving_out_of_the_pool(version):
    given = launch("--max-model-len 8192 --max-num-batched-tokens 32768 --max-num-seqs 16", version)
    logged = memory(total=24, weights=14.2, kv_pool=2.9)
    logged.pool_committed = True
    incident = diagnosed(oom(step=FailedStep(4, 32768), allocation=allocation(2.3)), given, logged, shape=SHAPE_7B)
    smaller = next(fix for fix in map(new_values, incident.fixes) if "--max-num-batched-tokens" in fix)
    assert smaller["--gpu-memory-utilization"] < 0.9


def test_the_sampler_is_decodes_even_in_a_step_with_prompts():
    failure = oom("vllm/v1/sample/sampler.py:apply_penalties", step=FailedStep(100, 2000, 48, 48))
    assert diagnosed(failure).cause == "decode_batch"


@pytest.mark.parametrize(
    ("prompt_tokens", "sequences", "requested_gib", "verdict"),
    [
        (620, 163, 0.03, ("decode_batch", "medium")),
        (1000, 163, 0.03, ("prefill_activations", "high")),
        (620, 163, 0.08, ("prefill_activations", "high")),
        (620, 8, 0.003, ("prefill_activations", "high")),
    ],
)
def test_a_mixed_step_goes_to_the_work_that_needs_more_memory(prompt_tokens, sequences, requested_gib, verdict):
    step = FailedStep(
        prefill_requests=4, prefill_tokens=prompt_tokens, decode_requests=sequences, decode_tokens=sequences
    )
    failure = oom(
        "vllm/model_executor/models/llama.py:forward", step=step, serving=True, allocation=allocation(requested_gib, 0)
    )
    incident = diagnosed(failure)
    assert (incident.cause, incident.confidence) == verdict


def test_training_code_is_the_trainers():
    training = ("train.py:step", "torch/autograd/graph.py:_engine_run_backward")
    incident = diagnosed(oom(*training, stage="weights", serving=False))
    assert (incident.cause, advised(incident)) == ("trainer", {"action:smaller_training_step:None"})
    assert diagnosed(oom("transformers/trainer.py:train", BUSY_LOOP)).cause != "trainer"


@pytest.mark.parametrize(
    ("names", "is_trainers"),
    [
        (("train.py:<module>", "trl/trainer/grpo_trainer.py:compute_loss"), True),
        (("train.py:<module>", "transformers/modeling_utils.py:from_pretrained"), True),
        (("train.py:step", "torch/optim/adam.py:step", BUSY_LOOP), True),
        (("transformers/models/clip/modeling_clip.py:forward",), False),
        (("trl/trainer/grpo_trainer.py:__init__", "unsloth_zoo/utils.py:load_vllm"), False),
        ((BUSY_LOOP, "torch/optim/adam.py:step"), False),
    ],
)
def test_a_trainer_is_told_from_the_weights_by_its_frames(names, is_trainers):
    assert (diagnosed(oom(*names, stage="weights", serving=False)).cause == "trainer") == is_trainers


def test_a_newer_version_gets_a_note_and_no_checked_fix():
    newest, newer = (
        diagnosed(oom(step=PREFILL), launch(version=v), started(), shape=SHAPE_7B) for v in ("0.35.0", "0.99.0")
    )
    assert newest.fixes[0].checked == "model" and "newer" not in newest.summary
    assert newer.fixes[0].checked is None and "newer than any known" in newer.summary


def test_a_fix_keeps_the_pool_that_was_in_use():
    given, logged = (
        launch("--max-model-len 8192 --enforce-eager"),
        started(cuda_graph=None, activation=0.6, kv_pool=7.5, tokens=140_400),
    )
    busy = oom(PROMPT_LOGPROBS, step=PREFILL, allocation=allocation(1.16), workload=Workload(20, 0, 0.8))
    idle = replace(busy, workload=Workload(1, 0, 0.02))
    first, other = (new_values(diagnosed(each, given, logged, shape=SHAPE_7B).fixes[0]) for each in (busy, idle))
    assert list(other) == ["--gpu-memory-utilization"] and first.keys() & {"--max-num-batched-tokens", "--max-num-seqs"}


def test_a_pinned_pool_is_shrunk_by_its_own_flag():
    incident = diagnosed(oom(step=PREFILL), launch("--max-model-len 4096 --kv-cache-memory-bytes 6G"), started())
    assert gib(3.5) < new_values(incident.fixes[0])["--kv-cache-memory-bytes"] < gib(5.2)
    assert not any("utilization" in change for change in advised(incident))


@pytest.mark.parametrize(
    ("arguments", "env", "value"),
    [
        ("", {}, "expandable_segments:True"),
        ("", {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}, "max_split_size_mb:64,expandable_segments:True"),
        ("", {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, None),
        ("--enable-sleep-mode", {}, None),
        ("--kv-transfer-config {}", {}, None),
    ],
)
def test_expandable_segments_are_advised_only_where_they_can_work(arguments, env, value):
    incident = diagnosed(oom(BUSY_LOOP, allocation=allocation(stranded=3)), launch(arguments, env=env))
    assert new_values(incident.fixes[0]).get("env:PYTORCH_CUDA_ALLOC_CONF") == value


def test_logprobs_on_the_cpu_fail_in_host_memory():
    failure = Failure(
        "host_allocation",
        "",
        allocation=Allocation(requested_bytes=256 * 49152 * 4),
        frames=frames(PROMPT_LOGPROBS),
        step=FailedStep(1, 256, prompt_logprobs=True),
    )
    incident = diagnosed(failure, launch("--max-num-batched-tokens 256 --max-num-seqs 16", "0.32.0", platform="cpu"))
    assert (incident.cause, incident.title) == ("logprobs", "Out of host memory during prefill")
    assert "256 tokens x 49,152 vocabulary x 4 bytes" in incident.summary
    assert new_values(incident.fixes[0]) == {"--max-num-batched-tokens": 128}
    assert not any("utilization" in change for change in advised(incident))


@pytest.mark.parametrize("size", [0.7, 0.01])
def test_a_size_that_fits_no_product_or_is_too_coarse_names_no_tensor(size):
    incident = diagnosed(oom(PROMPT_LOGPROBS, step=PREFILL, allocation=allocation(size, 0)), shape=SHAPE_7B)
    assert "vocabulary x" not in incident.summary


@pytest.mark.parametrize(("grown", "cause"), [(1.5, "memory_leak"), (0.3, "prefill_activations")])
def test_a_creep_is_the_cause_only_if_it_took_what_was_needed(grown, cause):
    trends = [Trend("gpu", gib(grown) / 7200, 7200)]
    assert diagnosed(oom(step=PREFILL), trends=trends, live=True).cause == cause


def pressure(running=9, waiting=1, fatal=False):
    return Failure("kv_pressure", "", fatal=fatal, workload=Workload(running, waiting, 1.0, 2))


CPU_SERVER = "--kv-cache-memory-bytes 120000000 --max-model-len 2048 --max-num-seqs 16"


def test_an_exhausted_cpu_pool_grows_well_past_the_demand_seen():
    incident = diagnosed(pressure(), launch(CPU_SERVER, "0.32.0", platform="cpu"), memory(2592, kv_pool=0.11))
    assert (incident.cause, incident.phase, incident.fatal, incident.end) == ("kv_exhaustion", "kv_growth", False, None)
    assert 200e6 < new_values(incident.fixes[0])["--kv-cache-memory-bytes"] < 320e6
    assert advised(incident) == {"--kv-cache-memory-bytes:up", "--max-num-seqs:down", "action:limit_requests:None"}
    assert (incident.impact.running, incident.impact.preemptions) == (9, 2)


def test_a_pool_does_not_grow_past_the_hosts_limit():
    host = HostState(tree_bytes=gib(3.95), cgroup_limit_bytes=gib(4))
    incident = diagnosed(pressure(), launch(CPU_SERVER, "0.32.0", platform="cpu"), memory(2592), host=host)
    assert advised(incident) == {"--max-num-seqs:down", "action:limit_requests:None"}


def test_an_underused_gpu_gives_the_pool_its_room():
    given = launch("--gpu-memory-utilization 0.7 --max-model-len 4096")
    incident = diagnosed(pressure(), given, started(kv_pool=1.2, tokens=22_000))
    assert 0.73 <= new_values(incident.fixes[0])["--gpu-memory-utilization"] <= 0.9


def test_a_full_gpu_gets_fewer_sequences_and_no_higher_utilization():
    incident = diagnosed(pressure(30, 200), launch("--gpu-memory-utilization 0.95"), started(kv_pool=7.2))
    assert new_values(incident.fixes[0]) == {"--max-num-seqs": 16}
    assert not any("utilization" in change for change in advised(incident))


def test_exhaustion_is_sized_from_the_fewest_requests_that_filled_the_pool():
    failure = pressure(120, 70)
    failure.figures.fewest_running = 31
    incident = diagnosed(failure, launch("--gpu-memory-utilization 0.95"), started(kv_pool=7.2))
    assert 16 <= new_values(incident.fixes[0])["--max-num-seqs"] < 31 and "as few as 31" in incident.summary


def test_exhaustion_without_figures_gives_directions():
    incident = diagnosed(Failure("kv_pressure", "Aborted due to the lack of CPU swap space"))
    assert "swap space" in incident.summary
    assert {"--max-num-seqs:down", "--gpu-memory-utilization:up"} <= advised(incident)


def test_an_evaluation_harness_asks_for_prompt_logprobs():
    assert diagnosed(oom("lm_eval/models/api.py:_loglikelihood_tokens", BUSY_LOOP)).cause == "logprobs"


def test_an_encoder_that_may_have_been_profiling_has_no_phase():
    incident = diagnosed(oom("m.py:embed_multimodal"))
    assert (incident.cause, incident.phase, incident.confidence) == ("multimodal_encoder", "unknown", "medium")


def test_a_weight_update_of_a_running_engine_is_not_a_load():
    assert diagnosed(oom(f"{RUNNER}:load_weights", allocation=allocation(graphs=0.05))).cause == "undetermined"


def test_large_private_pools_give_sleep_mode_away():
    incident = diagnosed(oom(BUSY_LOOP, allocation=allocation(stranded=3, graphs=18)))
    assert "env:PYTORCH_CUDA_ALLOC_CONF:set" not in advised(incident)


def test_a_step_is_never_cut_below_the_likely_number_of_sequences():
    failure = oom(PROMPT_LOGPROBS, step=FailedStep(1, 2048), allocation=allocation(total=80))
    smaller = next(fix for fix in map(new_values, diagnosed(failure).fixes) if "--max-num-batched-tokens" in fix)
    assert smaller["--max-num-batched-tokens"] >= 1024 or "--max-num-seqs" in smaller
