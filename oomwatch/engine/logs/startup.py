"""The lines of a start: its stage, its settings and the figures that it measured."""

import functools
import re
from dataclasses import dataclass, field
from typing import Literal, get_args

from oomwatch.engine.logs.phrases import count, phrase, required_words, size_bytes, squeeze
from oomwatch.engine.redaction import redact
from oomwatch.records.launch import Launch, StartupMemory
from oomwatch.records.vocabulary import Stage

# The lines that a start prints once, in their order.
Milestone = Literal["banner", "arguments", "engine", "load"]
MILESTONES: tuple[Milestone, ...] = get_args(Milestone)
_MILESTONE = re.compile(
    r"(?P<banner>vLLM (?:API )?server version |[█▀] {1,4}version )|(?P<arguments>non-default args: |args: Namespace\()"
    r"|(?P<engine>Initializing an? (?:V[01] )?LLM engine)|(?P<load>Starting to load model|Loading model from scratch)"
)
_MODEL = re.compile(r"(?:Starting to load model |[█▀] {1,4}model {1,4}|, serving model )(\S{1,300}?)(?:\.\.\.)?$")
_VERSION = re.compile(r"(?:vLLM (?:API )?server|[█▀] ?) +version (\d[\w.+]{0,60})|^vLLM Version\s*: (\d[\w.+]{0,60})")
_ARCHITECTURE = re.compile(r"Resolved architecture: (\w{1,100})")
_PLATFORM = re.compile(r"detected platform (cuda|rocm|cpu)")


class _Template:
    def __init__(self, mark: str, pattern: str = "", names: str = "", stage: Stage | None = None, implies: str = ""):
        # The mark must be in the line as printed: it is quicker to test than the pattern.
        self.mark, self.pattern = mark, phrase(pattern)
        # Where each group goes: a field of StartupMemory, a flag, or a name that `apply_figures` knows.
        self.names = names.split()
        # The stage that has begun once this line is printed.
        self.stage = stage
        # What the line shows just by being there, as `name=value`.
        self.implies = dict(pair.split("=") for pair in implies.split())


_UTILIZATION = "--gpu-memory-utilization"
_TEMPLATES = (
    _Template("max model len", r"using max model len (\d{1,10})", "--max-model-len", "init"),
    _Template("Auto-fit", r"reduced from \d+ to (\d{1,10})", "--max-model-len"),
    _Template("auto reduced", r"from \d+ to (\d{1,10})", "--max-model-len"),
    _Template("Chunked prefill is en", r"max_num_batched_tokens = (\d{1,10})\.", "--max-num-batched-tokens", "init"),
    _Template("Chunked prefill is en", implies="--enable-chunked-prefill=true"),
    _Template("Defaulting max_num_seqs", r"to (\d{1,10}) for", "--max-num-seqs"),
    _Template("init memory snap", "free_memory = {size}, total_memory = {size}", "free_at_start_bytes total_bytes"),
    _Template("Starting to load model", stage="weights"),
    _Template("Loading model from scratch", stage="weights"),
    _Template("checkpoint shards", stage="weights"),
    _Template("Loading weights took", stage="weights"),
    _Template(" took ", "(?:loading model weights | model loading) took {size}", "weights_bytes", "profile"),
    _Template("Compiling a graph for"),
    _Template("torch.compile t", stage="profile"),
    _Template("Encoder cache will be", "budget of {count} tokens", "multimodal_tokens", "profile"),
    _Template("multi-modal embeddings", r"worst case \({count} tokens", "multimodal_tokens", "profile"),
    _Template("Computed max_num_seqs", r"// {count}\)", "multimodal_tokens", "profile"),
    _Template("Estimated CUDA graph memory", "memory: {size} total", "cuda_graph_estimate_bytes", "profile"),
    _Template(
        "Memory profiling results",
        "total_gpu_memory = {size} .{0,200} non_torch_memory = {size} kv_cache_size = {size} [a-z_]+ = {number}",
        f"total_bytes non_torch_bytes kv_pool_bytes {_UTILIZATION}",
        "kv_alloc",
    ),
    _Template("Memory profiling results", "peak_torch_memory = {size}", "weights_and_activation"),
    _Template(
        "instance can use",
        r"total_gpu_memory \({size}\) x gpu_memory_utilization \({number}\)",
        f"total_bytes {_UTILIZATION}",
        "kv_alloc",
    ),
    _Template("instance can use", r"gpu_memory_utilization \([\d.]+\) = {size}", "requested_bytes"),
    _Template("worker requested memory", "memory: {size}", "requested_bytes"),
    _Template("Desired GPU memory", r"utilization is \([\d.]+, {size}", "requested_bytes"),
    _Template("model weights take", "model weights take {size}", "weights_bytes", "kv_alloc"),
    _Template("non_torch_memory takes", "non_torch_memory takes {size}", "non_torch_bytes"),
    _Template("peak memory takes", "peak memory takes {size}", "activation_bytes"),
    _Template("reserved for KV Cache is", "kv cache is {size}", "kv_pool_bytes", "kv_alloc"),
    _Template("torch peak memory increase", "peak memory increase: {size}", "activation_bytes"),
    _Template("non-torch forward", "increase memory: {size}", "non_torch_bytes"),
    _Template("Available KV cache memory", "memory: {size}", "kv_pool_bytes", "kv_alloc"),
    _Template(
        "as specified by kv_cache_memory",
        "free memory {size}, reserved {size}",
        "free_at_start_bytes kv_pool_bytes",
        "kv_alloc",
    ),
    _Template("for KV cache on node", r"\({number} / {number}\) gib", "kv_pool_bytes total_bytes", "kv_alloc"),
    _Template(" blocks: ", "# (?:gpu|cuda|rocm) blocks: {count},", "kv_blocks", "kv_alloc"),
    _Template("KV cache size: ", "size: {count} tokens", "kv_tokens", "kv_alloc"),
    _Template(
        "Maximum concurrency for",
        "for {count} tokens per request: {number} x",
        "--max-model-len max_concurrency",
        "kv_alloc",
    ),
    _Template("Capturing ", "capturing (?:the model for)? cuda graph", stage="graph_capture"),
    _Template("Graph capturing finished", stage="warmup"),
    _Template("Graph capturing finished", "took {size}", "cuda_graph_bytes"),
    _Template(
        "graph pool memory",
        r"{size} \(actual\), {size} \(estimated",
        "cuda_graph_bytes cuda_graph_estimate_bytes",
        "warmup",
    ),
    _Template(
        "Desired GPU memory",
        r"\({number} / {number} gib\) on startup\. desired gpu memory utilization is \({number},",
        f"free_at_start_bytes total_bytes {_UTILIZATION}",
    ),
    _Template(
        "Actual usage is",
        "{size} for weight, {size} for peak activation, {size} for non-torch",
        "weights_bytes activation_bytes non_torch_bytes",
    ),
    _Template(
        "Actual usage is",
        r"{size} for consumed memory \([^)]{0,40}\), {size} for peak activation",
        "weights_and_non_torch activation_and_estimate",
    ),
    _Template("Actual usage is", "{size} for cudagraph memory", "cuda_graph_bytes"),
    _Template(
        "Memory after warmup",
        r"{size} kept for transient .{0,300}? ; {count} kv cache blocks \({size}\)",
        "activation_bytes kv_blocks final_pool",
        "warmup",
    ),
    _Template("Memory after warmup", "{size} kept for transient", "transient_bytes"),
    _Template("Memory after warmup", "within the requested {size}", "requested_bytes"),
    _Template("Disabling the extensible KV cache", implies="--enable-extensible-kv-cache=false"),
    _Template("Extended KV cache", r"to {count} blocks \({size}\)", "kv_blocks final_pool", "warmup"),
    _Template("init engine (", stage="warmup"),
)
# Every line of a start holds one of these, but for the logo's line with the model, which follows the version's.
START_MARKS = {each.mark for each in _TEMPLATES} | required_words([_MILESTONE, _VERSION, _ARCHITECTURE, _PLATFORM])
# Where ranks differ, the tightest GPU has the least of these and the most of the others.
_LEAST = {"total_bytes", "free_at_start_bytes", "kv_pool_bytes", "kv_blocks", "kv_tokens", "max_concurrency"}
_LEAST |= {"requested_bytes"}


@dataclass(slots=True)
class Reading:
    stage: Stage | None = None
    figures: dict[str, float] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)


def could_be_of_start(text: str) -> bool:
    """One quick test before the others."""
    return _has_mark(text[:300])


@functools.lru_cache(maxsize=512)
def _has_mark(head: str) -> bool:
    return " model " in head or any(mark in head for mark in START_MARKS)


def read_milestone(text: str) -> Milestone | None:
    match = _MILESTONE.search(text, 0, 300)
    return next((name for name in MILESTONES if match[name]), None) if match else None


def read_identity(text: str, launch: Launch) -> bool:
    """The version, model, architecture or platform, where this line names one."""
    text = text[:500].strip()
    if version := _VERSION.search(text):
        launch.version = version[1] or version[2]
    if model := _MODEL.search(text):
        launch.model = launch.model or redact(model[1])
    if architecture := _ARCHITECTURE.search(text):
        # A second one is the draft model's.
        launch.architecture = launch.architecture or architecture[1]
    if platform := _PLATFORM.search(text):
        launch.platform = "cuda" if platform[1] == "cuda" else "rocm" if platform[1] == "rocm" else "cpu"
    return bool(version or model or architecture or platform)


def engine_of(text: str) -> Literal["V0", "V1"] | None:
    """Of a start-up line that only one of the engines prints."""
    if any(words in text for words in ("CPU blocks", "total_gpu_memory", "model weights", "cudagraphs for decoding")):
        return "V0"
    return "V1" if "Available KV cache" in text or "KV cache size: " in text else None


def read_startup(text: str) -> Reading | None:
    text = text[:2000]
    reading = None
    for template in [template for template in _TEMPLATES if template.mark in text]:
        if match := template.pattern.search(squeeze(text)):
            reading = reading or Reading()
            reading.stage = template.stage or reading.stage
            reading.settings.update(template.implies)
            for name, value in zip(template.names, match.groups(), strict=True):
                if name.startswith("--"):
                    reading.settings[name] = value.replace(",", "")
                elif name.endswith(("_tokens", "_blocks")):
                    reading.figures[name] = count(value)
                else:
                    reading.figures[name] = float(value) if name == "max_concurrency" else size_bytes(value)
    return reading


def apply_figures(figures: dict[str, float], memory: StartupMemory) -> bool:
    """Whether anything changed."""
    figures = dict(figures)
    weights = memory.weights_bytes
    if weights is not None and "weights_and_activation" in figures:
        figures["activation_bytes"] = max(0, figures["weights_and_activation"] - weights)
    if weights is not None and "weights_and_non_torch" in figures:
        figures["non_torch_bytes"] = max(0, figures["weights_and_non_torch"] - weights)
    if "activation_and_estimate" in figures:
        estimate = memory.cuda_graph_estimate_bytes or 0
        figures["activation_bytes"] = max(0, figures["activation_and_estimate"] - estimate)
    if "final_pool" in figures:
        figures["kv_pool_bytes"] = figures["final_pool"]
        if not memory.pool_committed:
            memory.pool_committed, memory.provisional_pool_bytes = True, memory.kv_pool_bytes
            memory.kv_pool_bytes = None
            # "Extended KV cache" follows the final token count; "Memory after warmup" comes before it.
            if "transient_bytes" in figures:
                memory.kv_blocks = memory.kv_tokens = memory.max_concurrency = None
    changed = False
    for name, value in figures.items():
        if hasattr(memory, name):
            before = getattr(memory, name)
            after = value if before is None else min(before, value) if name in _LEAST else max(before, value)
            setattr(memory, name, after)
            changed |= after != before
    return changed
