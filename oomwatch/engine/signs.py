"""Words of vLLM's errors, and names in its tracebacks, that the rules for a cause look for."""

import re

from oomwatch.records.failure import Failure

SAMPLER_WARM_UP = ("warming up sampler", "warming up pooler")
# The last two end the name of a checkpoint that couldn't be mapped.
LOADING = ("Failed to load model - not enough", "Failed to create unquantized", ".safetensors>:", ".bin>:")
CPU_SHARE_REFUSED = ("CPU memory utilization",)
CPU_REFUSED = (*CPU_SHARE_REFUSED, "Available memory on node")
CPU_BUDGET_SPENT = ("CPU memory reserved for it",)
AT_FIRST_LOOK = ("on startup",)
ONLY_IN_V0 = ("CPU swap space", "can be stored in KV cache")
CONTEXT_REFUSED = ("seq len", "KV cache")
# It follows the estimate of the longest context, so a refusal with it wasn't cut before that.
AFTER_THE_ESTIMATE = ("Try increasing",)
NO_FREE_BLOCK = ("No free blocks", "NoFreeBlocksError")
SLEEP_ALLOCATOR = ("cumem_allocator",)
# Errors that stand for whatever ended a worker, which may have been memory.
WRAPPERS = ("See root cause above", "See stack trace", "EngineDeadError", "failed to start")
# Libraries that allocate outside PyTorch report a full GPU in the words that they use for any fault.
VAGUE = re.compile(
    r"unhandled (?:cuda|system) error|cublasCreate|Error 2: out of|(?:CUBLAS|CUDNN)_STATUS_(?:NOT_INIT|INTERNAL)"
    r"|allocation(?:/export)? failed|Memory usage increased after sleeping|free blocks|staging_device='host' could not"
)
# An error that has no rule of its own, but says that some memory is too small.
STATES_A_SHORTAGE = re.compile(
    r"(?:not enough|insufficient|ran out of)(?: \w+){0,2} (?:memory|V?RAM)\b|host pool holds"
    r"|memory(?: \w+){0,3} (?:ran out|is too small)|\b[GM]iB\b.{0,200}but only [\d.]+ [GM]iB",
    re.I,
)
# These pages are set aside on the host, and a container asks for them by name.
HUGE_PAGES = ("HugeTLB", "hugetlb")
# The API server's decoders take their GPU memory out of the KV pool.
MEDIA_DECODERS = ("frontend multimodal GPU decoding",)
BOTH_READINGS = ("current",)
SAME_READINGS = re.compile(r"Initial \w+ memory ([\d.]+)(?: GiB)?, current\D{1,20}\1(?: GiB|\.\s)")

# These match "file:function".
CONVERTING_WEIGHTS = re.compile(r":process_weights_after_loading$")
LORA_SLOTS = re.compile(r":create_lora_(weights|manager)$")
PAST_THE_WEIGHTS = re.compile(r":(_initialize_kv_caches|_init_cache)$")
ENCODER_DECODER = re.compile(r"enc_dec_model_runner\.py:")
# V0 allocates a hybrid model's states in the first forward pass.
STATES_IN_THE_PROFILE = re.compile(r"(mamba|minimax)_cache\.py:")
CACHE_ENGINE = re.compile(r"cache_engine\.py:")
SWAP_SPACE = re.compile(r":allocate_cpu_cache$")
OFFLOADING = re.compile(r"offload|cumem\.py:sleep$")
SLEEP_MODE = re.compile(r"cumem")
# These create nothing on disk, so their "No space left on device" is about /dev/shm.
SHARED_MEMORY = re.compile(r"(multiprocessing/(shared_memory|synchronize)|shm_\w+|shared_offload_region)\.py:")
# Writing to a mapped page of a full /dev/shm fails with EFAULT.
NO_SHARED_MEMORY = ("No space left on device", "Bad address")
IN_VLLM = re.compile(r"^vllm\w*/|model_executor/|model_runner\.py|gpu_worker\.py")


def says(failure: Failure, *phrases: str) -> bool:
    """Return whether the error, or one that wraps it, has one of these phrases."""
    return any(phrase in text for text in (failure.message, *failure.related) for phrase in phrases)


def passes_through(failure: Failure, frame_pattern: re.Pattern[str]) -> bool:
    return any(frame_pattern.search(f"{frame.file}:{frame.function}") for frame in failure.frames)
