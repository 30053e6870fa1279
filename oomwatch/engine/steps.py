"""What an engine's set-up says of its steps, and of the gauges that only a step updates."""

import re

from oomwatch.engine import releases
from oomwatch.engine.flags import effective, effective_int
from oomwatch.engine.version import NEWEST, engine_of, parse_version
from oomwatch.records.launch import Launch

# The default of VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS: with several workers, vLLM itself gives up on a longer step.
LONGEST_STEP_SECONDS = 300
# Twice the largest default of --max-num-batched-tokens with chunked prefill.
_SHORT_STEP_TOKENS = 32768
# What Triton, FlashInfer, DeepGEMM and Inductor start when a request needs a kernel that the warm-up didn't build.
COMPILERS = ("nvcc", "cicc", "ptxas", "cc1plus", "ninja", "hipcc")
# In a process's title and in its lines' prefix.
_ENGINE = re.compile(r"_DP(\d{1,4})")


def may_show_no_step_for_minutes(launch: Launch) -> bool:
    """Whether a prompt may take that long without moving a metric."""
    tokens = effective_int(launch, "--max-num-batched-tokens") or 0
    hidden = (parse_version(launch.version) or NEWEST) in releases.HIDES_PREFILL_STEPS
    on_cpu = launch.platform == "cpu" or (launch.version or "").endswith(("+cpu", ".cpu"))
    return on_cpu or tokens > _SHORT_STEP_TOKENS or hidden


def gauges_may_outlive_aborts(launch: Launch) -> bool:
    return engine_of(launch) == "V1" and (parse_version(launch.version) or NEWEST) in releases.GAUGES_OUTLIVE_ABORTS


def says_it_waits_when_idle(launch: Launch) -> bool:
    return (parse_version(launch.version) or NEWEST) in releases.LOGS_IDLE_WAITS


def transfers_kv(launch: Launch) -> bool:
    return effective(launch, "--kv-transfer-config") is not None


def engine_named_in(name: str) -> int | None:
    """Return the data-parallel engine that a process belongs to."""
    match = _ENGINE.search(name)
    return int(match[1]) if match else None
