"""Wordings that tell how a run is going, beside the start-up figures, errors and stats that other tables read."""

import re

from oomwatch.engine.signs import CPU_BUDGET_SPENT
from oomwatch.records.failure import FailureKind

# The lines' prefixes. vLLM logs below ERROR what it has caught.
QUIET_LEVELS = ("DEBUG", "INFO", "WARNING")
ENCODER_DECODER_MODULE = "enc_dec"
V0_WRITER, V1_WRITERS, RAY_WRITER = "VllmWorkerProcess", ("EngineCore", "Worker", "VllmWorker "), "Ray"

# Start-up.
CPU_POOL = ("CPU KV cache size", "for KV cache on node", *CPU_BUDGET_SPENT)
COMPILED = ("Compiling a graph for",)
POOL_SIZED = ("Available KV",)
NO_ATTENTION = ("blocks: 0, # CPU blocks: 0",)
ENGINE_READY = ("init engine (",)
ENCODER_PROFILE = ("Starting profile run for multi-modal",)

# Serving.
STATS_COUNTS = " reqs, "
REQUEST_BEGINS, REQUEST_ENDS = ("Added request ",), ("None.", ").", "'", '"')
BATCH, BATCH_DONE = "Processed prompts:", "Processed prompts: 100%"
# By their wording: the event's text, for the timeline.
EVENTS = {
    re.compile(r"NVRM: Xid \([^)]{1,30}\): (\d{1,4})"): r"The driver reported Xid \1",
    re.compile(r"^It took .{0,80}to fall asleep"): "Went to sleep",
    re.compile(r"^It took .{0,80}to wake up"): "Woke up",
}

# Errors.
GPU_ERROR = ("CUDA", "HIP", "NCCL", "CUBLAS", "Triton")
ALLOCATION_FIGURES = ("Tried to allocate",)
_BAD_ARGUMENTS = ("error: unrecognized arguments", ": error: argument", ": error: ambiguous", ": error: the following")
ERROR_WITHOUT_CLASS = ("Value error, ", "what():  ", *_BAD_ARGUMENTS)
DETAILS_FOLLOW = re.compile(r"validation error|:\s*$")
IGNORED_ERROR = ("Exception ignored",)
# Python's own helper prints the errors of its clean-up, and goes on.
RESOURCE_TRACKER = "resource_tracker.py"
# V0 alone warns, of a failed step, that it can't save the input.
FATAL_WARNING = ("failed execution",)
# These functions raise nothing else.
REFUSING_FUNCTIONS: dict[str, FailureKind] = {
    "check_enough_kv_cache_memory": "context_too_long",
    "_check_enough_kv_cache_memory": "context_too_long",
    "raise_if_cache_size_invalid": "context_too_long",
    "request_memory": "free_memory_check",
}


def holds(text: str, wordings: tuple[str, ...]) -> bool:
    return any(words in text for words in wordings)


def read_event(text: str) -> str | None:
    return next((match.expand(event) for words, event in EVENTS.items() if (match := words.search(text, 0, 400))), None)
