"""The closed sets of words that appear in JSON and in metric labels."""

from typing import Literal, get_args

Phase = Literal["load", "prefill", "decode", "kv_growth", "idle", "down", "unknown"]
Stage = Literal["init", "weights", "profile", "kv_alloc", "graph_capture", "warmup"]
Confidence = Literal["high", "medium", "low"]
Cause = Literal[
    "weights_too_large",
    "utilization_too_high",
    "no_kv_budget",
    "context_exceeds_kv",
    "state_cache_too_small",
    "profile_activations",
    "cuda_graphs",
    "sampler_warmup",
    "prefill_activations",
    "decode_batch",
    "logprobs",
    "multimodal_encoder",
    "kv_exhaustion",
    "fragmentation",
    "memory_leak",
    "other_process",
    "wake_up",
    "trainer",
    "host_memory",
    "shared_memory",
    "undetermined",
    "killed",
    "not_memory",
]
Memory = Literal["gpu", "kv", "host"]
SourceName = Literal["nvml", "vllm_metrics", "log", "process", "kubernetes", "probe"]
Basis = Literal["measured", "estimated"]
# Where data came from: a watched server or its log, the demo's default story, or any other run on the simulated GPU.
Provenance = Literal["real", "replay", "simulated"]
WarningKind = Literal[
    "low_headroom",
    "neighbour_growing",
    "gpu_creep",
    "host_creep",
    "kv_filling",
    "stalled",
    "shrunk",
    "cache_filling",
    "stale_files",
]

PHASES: tuple[Phase, ...] = get_args(Phase)
STAGES: tuple[Stage, ...] = get_args(Stage)
CAUSES: tuple[Cause, ...] = get_args(Cause)
WARNING_KINDS: tuple[WarningKind, ...] = get_args(WarningKind)
