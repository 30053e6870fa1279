import pytest

from oomwatch.engine.flags import effective_mapping
from oomwatch.records.launch import StartupMemory
from oomwatch.records.units import GIB
from tests.support.logs import follow, logged, ready, serving, sized, start


def gib(size):
    return round(size * GIB)


def memory_of(*lines):
    return follow(logged("\n".join(lines))).run.memory


def test_a_whole_start():
    run = follow(serving()).run
    launch = run.launch
    assert (launch.version, launch.engine, launch.platform) == ("0.11.0", "V1", "cuda")
    assert (launch.model, launch.architecture) == ("example/chat-8b", "LlamaForCausalLM")
    assert launch.flags == {"--gpu-memory-utilization": "0.95", "--max-model-len": "8192"}
    assert launch.flags_complete
    assert launch.resolved["--max-num-batched-tokens"] == "2048"
    assert launch.resolved["--dtype"] == "bfloat16"
    assert "--quantization" not in launch.resolved
    assert run.memory == StartupMemory(
        weights_bytes=15 * GIB, cuda_graph_bytes=GIB // 2, kv_pool_bytes=5 * GIB, kv_tokens=40960, max_concurrency=5
    )
    assert (run.serving, run.failures) == (True, [])
    assert [evidence.line for evidence in run.evidence] == [7, 8, 9, 10, 12]


def test_the_stage_follows_the_lines():
    log_parser, stages = follow(""), []
    for line in (start() + sized() + ready()).split("\n")[:-1]:
        log_parser.feed(line.encode() + b"\n")
        stages.append("serving" if log_parser.run.serving else log_parser.run.stage)
    assert list(dict.fromkeys(stages)) == [
        "init",
        "weights",
        "profile",
        "kv_alloc",
        "graph_capture",
        "warmup",
        "serving",
    ]


def test_a_progress_bar_names_the_stage_before_its_line_ends():
    assert follow(sized() + "\rCapturing CUDA graphs:   0%|  | 0/35\rCapturing CUDA gr").run.stage == "graph_capture"


def test_credentials_in_a_model_address_are_not_kept():
    assert "hunter2" not in repr(follow(serving(model="s3://me:hunter2@store/chat")).run)
    assert "hunter2" not in repr(follow(logged("Starting to load model s3://me:hunter2@store/chat...")).run)


@pytest.mark.parametrize("before", [0, 2000])
@pytest.mark.parametrize(
    "line",
    [
        "Auto-fit max_model_len: reduced from 32768 to 17344 to fit in available GPU memory (0.93 GiB available)",
        "--max-model-len auto reduced max_model_len from 32768 to 17344 (0.93 GiB GPU available for the KV cache).",
    ],
)
def test_the_length_that_vllm_chose_replaces_the_models(line, before):
    run = follow(logged("Using max model len 32768") + "other output\n" * before + logged(line)).run
    assert run.launch.resolved["--max-model-len"] == "17344"


def test_the_profile_of_v0():
    assert memory_of(
        "Loading model weights took 5.2000 GB",
        "the current vLLM instance can use total_gpu_memory (8.00GiB) x gpu_memory_utilization (0.90) = 7.20GiB",
        "model weights take 5.20GiB; non_torch_memory takes 0.10GiB; PyTorch activation peak memory takes 1.40GiB; "
        "the rest of the memory reserved for KV Cache is 0.50GiB.",
        "# cuda blocks: 585, # CPU blocks: 4681",
    ) == StartupMemory(
        None,
        8 * GIB,
        None,
        gib(5.2),
        gib(0.1),
        gib(1.4),
        kv_pool_bytes=gib(0.5),
        kv_blocks=585,
        requested_bytes=gib(7.2),
    )


def test_the_profile_of_0_6_4_counts_the_weights_in_its_peak():
    assert memory_of(
        "Loading model weights took 5.0000 GB",
        "Memory profiling results: total_gpu_memory=24.00GiB initial_memory_usage=5.50GiB peak_torch_memory=6.25GiB "
        "memory_usage_post_profile=5.60Gib non_torch_memory=0.50GiB kv_cache_size=14.85GiB gpu_memory_utilization=0.90",
    ) == StartupMemory(None, 24 * GIB, None, 5 * GIB, gib(0.5), gib(1.25), kv_pool_bytes=gib(14.85))


@pytest.mark.parametrize(
    "usage",
    [
        "15.0 GiB for weight, 1.0 GiB for peak activation, 0.25 GiB for non-torch memory,",
        "15.25 GiB for consumed memory (weights + non-torch), 1.75 GiB for peak activation,",
    ],
)
def test_both_wordings_of_the_summary_give_the_same_figures(usage):
    assert memory_of(
        "Model loading took 15.0 GiB memory and 3.0 seconds",
        "Estimated CUDA graph memory: 0.75 GiB total",
        "Free memory on device (23.0/23.5 GiB) on startup. Desired GPU memory utilization is (0.9, 21.15 GiB). "
        f"Actual usage is {usage} and 0.5 GiB for CUDAGraph memory. Replace it with `--kv-cache-memory=99` (4 GiB)",
    ) == StartupMemory(
        None, gib(23.5), 23 * GIB, 15 * GIB, gib(0.25), GIB, gib(0.75), gib(0.5), requested_bytes=gib(21.15)
    )


def after_warmup(free, blocks, pool):
    return (
        f"Memory after warmup: {free} GiB free, 0.25 GiB committed to the KV cache, 0.5 GiB kept for transient activations "
        f"(0.25 GiB allocated at peak, 0.5 GiB of torch reservation growth); {blocks} KV cache blocks ({pool} GiB) fit within "
        "the requested 23.5 GiB. Torch may reserve up to 17.0 GiB."
    )


def test_the_pool_after_warm_up_replaces_the_provisional_one():
    before = ("Available KV cache memory: 4.00 GiB", "GPU KV cache size: 32,768 tokens")
    after = (
        after_warmup(7.0, 3072, 6.0),
        after_warmup(6.0, 2560, 5.0),
        "GPU KV cache size: 40,960 tokens",
        "Extended KV cache to 2560 blocks (5.00 GiB).",
    )
    assert memory_of(*before) == StartupMemory(kv_pool_bytes=4 * GIB, kv_tokens=32768)
    assert memory_of(*before, *after) == StartupMemory(
        activation_bytes=GIB // 2,
        kv_pool_bytes=5 * GIB,
        kv_tokens=40960,
        kv_blocks=2560,
        requested_bytes=gib(23.5),
        pool_committed=True,
        provisional_pool_bytes=4 * GIB,
        transient_bytes=GIB // 2,
    )
    assert memory_of(*after[2:]).kv_tokens == 40960


def test_a_pool_that_cannot_be_extensible_says_so():
    launch = follow(logged("Disabling the extensible KV cache: the driver lacks VMM.", level="WARNING")).run.launch
    assert launch.resolved == {"--enable-extensible-kv-cache": "false"}


def test_of_ranks_that_differ_the_tightest_counts():
    memory = memory_of(
        *(f"Model loading took {size} GiB and 1 seconds" for size in (7, 9, 8)),
        *(f"Available KV cache memory: {size} GiB" for size in (12, 10, 11)),
    )
    assert (memory.weights_bytes, memory.kv_pool_bytes) == (9 * GIB, 10 * GIB)


def test_of_all_arguments_only_the_changed_ones_are_flags():
    launch = follow(
        logged(
            "args: Namespace(subparser='serve', model_tag='example/m', host=None, port=8000, allowed_origins=['*'], api_key='hunter2', "
            "model='facebook/opt-125m', dtype='half', gpu_memory_utilization=0.9, max_num_seqs=64, enforce_eager=True, "
            "limit_mm_per_prompt={'image': 2, 'video': 0}, dispatch_function=<function serve at 0x7f>)"
        )
    ).run.launch
    assert (launch.model, launch.flags_complete) == ("example/m", True)
    assert launch.flags == {
        "--api-key": "REDACTED",
        "--dtype": "half",
        "--max-num-seqs": "64",
        "--enforce-eager": "true",
        "--limit-mm-per-prompt": '{"image": 2, "video": 0}',
    }
    assert launch.resolved["--gpu-memory-utilization"] == "0.9"


def test_of_all_arguments_none_that_was_set_is_lost():
    launch = follow(
        logged("vLLM API server version 0.6.3")
        + logged(
            "args: Namespace(model='m', allow_credentials=False, allowed_origins=['a', 'b'], middleware=[], "
            "config_format=<ConfigFormat.AUTO: 'auto'>, gpu_memory_utilization=0.9, max_num_seqs=256, swap_space=0, "
            "enable_lora=True, max_loras=8, max_lora_rank=16, max_prompt_adapter_token=0, revision='v2', forked='x', "
            "lora_modules=[LoRAModulePath(name='a', path='/a', base_model_name=None)], kv_transfer_config=Config(a=1))"
        )
    ).run.launch
    assert launch.flags == {
        "--allowed-origins": '["a", "b"]',
        "--swap-space": "0",
        "--enable-lora": "true",
        "--max-loras": "8",
        "--max-lora-rank": "16",
        "--revision": "v2",
        "--forked": "x",
        "--lora-modules": "a=/a",
        "--kv-transfer-config": "<unreadable>",
    }


@pytest.mark.parametrize(
    ("before", "arguments", "embedded"),
    [
        ("", "'max_model_len': 9, 'disable_log_stats': True, 'model': 'm'", True),
        ("", "'max_model_len': 9, 'model': 'm'", True),
        ("", "'model': 'm', 'max_model_len': 9", False),
        ("", "'model_tag': 'm', 'model': 'm', 'disable_log_stats': True", False),
        ("vLLM API server version 0.11.0", "'model': 'm', 'disable_log_stats': True", False),
    ],
)
def test_a_program_that_embeds_vllm_is_told_from_a_server(before, arguments, embedded):
    assert follow(logged(before) + logged(f"non-default args: {{{arguments}}}")).run.launch.embedded is embedded


@pytest.mark.parametrize(
    ("shown", "config"),
    [
        (
            "method='eagle', model='d', num_spec_tokens=3",
            {"method": "eagle", "model": "d", "num_speculative_tokens": 3},
        ),
        ("method='mtp', model='m', num_spec_tokens=1", {"method": "mtp", "num_speculative_tokens": 1}),
        ("draft_model='d', num_spec_tokens=5", {"model": "d", "num_speculative_tokens": 5}),
    ],
)
def test_the_engines_configuration_names_the_draft_model(shown, config):
    line = f"Initializing a V1 LLM engine (v0.19.0) with config: model='m', speculative_config=SpeculativeConfig({shown}), a=1"
    assert effective_mapping(follow(logged(line)).run.launch, "--speculative-config") == config


def test_the_arguments_line_names_a_draft_model_in_parts():
    line = "non-default args: {'model': 'm', 'speculative_config': {'method': 'eagle'}, 'spec_model': 'd', 'spec_tokens': 2}"
    config = effective_mapping(follow(logged(line)).run.launch, "--speculative-config")
    assert config == {"method": "eagle", "model": "d", "num_speculative_tokens": 2}


def test_arguments_that_are_cut_off_are_not_complete_and_give_no_half_value():
    launch = follow(logged("non-default args: {'model': 'm', 'max_num_seqs': 8, 'max_model_len': 81")).run.launch
    assert (launch.flags, launch.flags_complete) == ({"--max-num-seqs": "8"}, False)
