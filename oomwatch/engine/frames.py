"""What the frames of a traceback say about where vLLM was, and what it was computing.

Pastes are often cut, so every level of the call stack has to be recognised alone.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from oomwatch.engine.signs import IN_VLLM
from oomwatch.records.failure import Frame
from oomwatch.records.vocabulary import Stage

# `forward` is the language model itself, where no frame tells prompt tokens from generated ones.
Work = Literal["wake_up", "logprobs", "encoder", "sampler", "graphs", "prefill", "decode", "forward"]


@dataclass(frozen=True, slots=True)
class FrameHints:
    # None where the frames are common to start-up and serving.
    serving: bool | None = None
    stage: Stage | None = None
    work: Work | None = None
    # Set where a frame exists in only one engine.
    engine: Literal["V0", "V1"] | None = None


def _marks(functions: str, files: str | None = None) -> re.Pattern[str]:
    """A pattern for "file:function": whole function names, or parts of a path."""
    whole_names = f":(?:{'|'.join(functions.split())})$"
    return re.compile(f"{whole_names}|{files}" if files else whole_names)


_CAPTURE = _marks(
    r"capture_model _?capture_cudagraphs _warmup_and_capture capture_begin capture_end profile_cudagraph_memory"
    r" capture_graphs? graph_capture _init_minimal_kv_cache_for_profiling",
    r"torch/cuda/graphs\.py:__e|(?:model_runner|cudagraph_utils)\.py:capture$",
)

# First match wins: 0.18 to 0.33 capture graphs and allocate a small pool inside the profile, and every stage's
# dummy batch runs through the serving code.
_STAGES: tuple[tuple[Stage, re.Pattern[str]], ...] = (
    (
        "profile",
        _marks(
            "profile_run determine_available_memory determine_num_available_blocks profile_num_available_blocks"
            " memory_profiling profile_cudagraph_memory _init_minimal_kv_cache_for_profiling"
        ),
    ),
    ("graph_capture", _CAPTURE),
    (
        "kv_alloc",
        _marks(
            r"_?allocate_kv_cache\w* initialize_kv_cache initialize_kv_cache_tensors init_kv_cache _?init_cache_engine"
            r" allocate_[gc]pu_cache _reshape_kv_cache\w* extend_kv_cache get_kv_cache_configs?",
            r"worker/cache_engine\.py:__init__",
        ),
    ),
    (
        "warmup",
        _marks(
            r"_dummy_sampler_run _dummy_pooler_run\w* kernel_warmup warmup_kernels flashinfer_autotune \w*gemm\w*warmup"
            r" _?compile_or_warm_up_model run_\w+_warmup",
            "model_executor/warmup/",
        ),
    ),
    # V0 warms up only in order to capture.
    ("graph_capture", _marks("_warm_up_model")),
    # These go on to the warm-up too, but its own frames would show that.
    ("kv_alloc", _marks("initialize_cache initialize_from_config")),
    (
        "weights",
        _marks(
            r"load_model get_model _?initialize_model create_weights _?load_weights \w*weight_loader\w* make_layers"
            r" process_weights_after_loading load_lora_model create_lora_weights create_lora_manager"
            r" \w*repack\w* prepare_\w+_for_marlin\w* \w*weights_iterator device_loading_context",
            r"model_loader|model_executor/(?:models|layers)/\S+:__init__$|vllm/models/\S+:__init__$",
        ),
    ),
    (
        "init",
        _marks(
            "init_device init_worker_distributed_environment init_distributed_environment initialize_model_parallel"
            " ensure_model_parallel_initialized request_memory create_engine_config",
        ),
    ),
)

_STARTING = _marks(
    "_initialize_kv_caches _init_cache from_engine_args from_vllm_config"
    " _init_executor wait_for_engine_startup launch_core_engines wait_for_ready make_async_mp_client",
    r"vllm/(?:entrypoints/llm|(?:v1/)?(?:engine|executor|worker)/\w*(?:engine|llm|core|client|executor|runner))"
    r"\.py:__init__$",
)
_DUMMY_BATCH = _marks("_dummy_run")
# An idle data-parallel rank runs dummy batches while serving.
_SERVING_DUMMY_BATCH = _marks("execute_dummy_batch")
_SERVING = _marks(
    "run_busy_loop _process_engine_step step_with_batch_queue run_engine_loop engine_step step_async _run_engine"
    " output_handler sample_tokens execute_model_async start_worker_execution_loop _log_task_completion"
    " _execute_mm_encoder _get_prompt_logprobs_dict execute_model_with_error_logging"
    r" create_(?:chat_)?completion (?:chat_)?completion_(?:stream|full)_generator",
    # A model runner's execute_model also runs the profile, in V0 and in runner V2. These never do.
    r"vllm/(?:v1/)?engine/\w+\.py:(?:step|generate)$|entrypoints/llm\.py:(?:generate|chat)$"
    r"|(?:executor/\w+|worker_base|worker/(?:gpu_)?worker|gpu_model_runner)\.py:execute_model$",
)

_WORK: dict[Work, re.Pattern[str]] = {
    "wake_up": _marks("wake_up create_and_map"),
    "logprobs": _marks(r"\w*prompt_logprobs\w* _?get_logprobs gather_logprobs _get_ranks compute_\w*logprobs"),
    "encoder": _marks(
        r"_?execute_(?:mm_)?encoder embed_multimodal get_multimodal_embeddings _?merge_multimodal_embeddings"
        r" _process_(?:image|video|audio)_(?:input|pixels) _image_pixels_to_features extract_feature"
        r" get_vision_\w+ _gather_mm_embeddings rot_pos_emb all_gather_interleave encode_images?"
        r" _?parse_and_validate_(?:image|video|audio)_input get_encoder_outputs",
        r"/(?:clip|siglip\w*|\w+_vit|moonvit|resampler|\w*vision\w*|mm_encoder_attention|vit_attn_wrappers)\.py:",
    ),
    "sampler": _marks(
        r"_dummy_sampler_run _dummy_pooler_run\w* compute_logits _get_logits",
        r"/(?:\w*sampler|penalties|logits_processor)\.py:",
    ),
    "graphs": _CAPTURE,
    "prefill": _marks(
        r"(?!\w*decode)\w*prefill\w* chunk_\w+ \w*chunk_scan\w* causal_conv1d_fn context_attention_fwd forward_mha"
        r" \w*memory_efficient\w*",
        r"fla/ops/chunk",
    ),
    "decode": _marks(
        r"_?forward_decode forward_mqa paged_attention_v[12] fused_recurrent\w* causal_conv1d_update"
        r" decode_attention_fwd",
        r"multi_step_model_runner\.py:_advance|torch/cuda/graphs\.py:replay",
    ),
    "forward": _marks(
        "_model_forward", r"(?:model_executor/(?:models|layers)/|vllm/models/|inductor|attention/)\S*:(?!__init__)"
    ),
}

_V0 = _marks(
    "determine_num_available_blocks step_async run_mp_engine",
    r"vllm/(?:worker/(?!worker_base)|engine/multiprocessing/|attention/backends/|engine/llm_engine\.py:(?:step|_init))"
    r"|model_executor/layers/sampler\.py|multiproc_worker_utils\.py",
)


_COMMON_NAME = _marks("load_model get_model _?initialize_model init_device initialize_cache", "model_loader")


def frame_hints(frames: Sequence[Frame]) -> FrameHints:
    names = {f"{frame.file}:{frame.function}" for frame in frames if not _is_the_applications(frame)}

    def seen(pattern: re.Pattern[str]) -> bool:
        return any(pattern.search(name) for name in names)

    work = next((work for work, pattern in _WORK.items() if seen(pattern)), None)
    stage = next((stage for stage, pattern in _STAGES if seen(pattern)), None)
    engine: Literal["V0", "V1"] | None = "V1" if any("vllm/v1/" in name for name in names) else None
    if engine is None and seen(_V0):
        engine = "V0"
    if work == "wake_up":
        return FrameHints(True, None, work, engine)
    serving = seen(_SERVING)
    if stage == "weights" and serving and not seen(_STARTING):
        stage = None  # a LoRA adapter, or a trainer's update, loaded by a running server
    if stage or seen(_STARTING) or (seen(_DUMMY_BATCH) and not seen(_SERVING_DUMMY_BATCH)):
        return FrameHints(False, stage, work, engine)
    return FrameHints(serving or seen(_SERVING_DUMMY_BATCH) or None, None, work, engine)


def is_embedded(frames: Sequence[Frame]) -> bool:
    """Return whether a program made the engine with `LLM(...)`."""
    return any(frame.file.endswith("vllm/entrypoints/llm.py") for frame in frames)


def _is_the_applications(frame: Frame) -> bool:
    """A program that embeds vLLM often calls all of start-up from a `load_model` of its own.

    A frame with no file is a worker's method that vLLM's own message named.
    """
    elsewhere = bool(frame.file) and not IN_VLLM.search(frame.file)
    return elsewhere and bool(_COMMON_NAME.search(f"{frame.file}:{frame.function}"))
