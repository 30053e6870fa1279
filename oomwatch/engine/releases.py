"""What changed between vLLM's releases, as far as memory goes. Use it as `version in releases.TUNES_KERNELS`."""

from dataclasses import dataclass

from oomwatch.engine.version import NEWEST, Version, engine_of, format_version, parse_version
from oomwatch.records.launch import Launch


@dataclass(frozen=True, slots=True)
class Span:
    since: Version = (0, 0, 0)
    before: Version = (10**4, 0, 0)

    def __contains__(self, version: Version) -> bool:
        return self.since <= version < self.before


# The last release that ran V0 by default.
LAST_V0: Version = (0, 7, 3)
# Its budget's rules are those of the longest run of releases, and the estimates were measured on it.
MEASURED: Version = (0, 19, 0)
# A flag of this release and of MEASURED is in nearly every server whose version isn't known.
OLDEST_IN_USE: Version = (0, 6, 3)

CHECKS_STATE_BLOCKS = Span((0, 20, 0))
ESTIMATES_LONGEST_CONTEXT = Span((0, 9, 0))
ESTIMATES_GRAPHS = Span((0, 18, 0), (0, 34, 0))
PROBED = Span((0, 8, 5), (0, NEWEST[1] + 1, 0))
FITS_CONTEXT_ITSELF = Span((0, 14, 0))
# V1's default attention backend had no 8-bit cache there: vllm-project/vllm#26431.
NO_FP8_CACHE_ON_AMPERE = Span((0, 8, 0), (0, 11, 1))
# For some models. A public log of 0.8.2 still starts with it; the exact release wasn't looked up.
REFUSES_FLOAT16 = Span((0, 10, 0))
MEDIA_LIMITS_AS_JSON = Span((0, 8, 5))
# With dummy weights, `--quantization fp8` creates them in host RAM and never quantizes them there.
NO_FP8_FOR_DUMMY_WEIGHTS = Span((0, 19, 0), (0, 20, 0))

# Stalls. Gauges that outlived aborts were reported until December 2025 (vllm-project/vllm#22545 and #29928), and 0.19
# is the oldest release in which they were seen not to.
GAUGES_OUTLIVE_ABORTS = Span(before=(0, 19, 0))
# The gauges move only when a request gets a token.
HIDES_PREFILL_STEPS = Span((0, 9, 1), (0, 10, 2))
# An idle worker may log the same notice as an engine that waits for a worker. The exact release wasn't looked up.
LOGS_IDLE_WAITS = Span(before=(0, 11, 0))

# The second model runner: for some models, for most, and computing prompt logprobs in pieces by default.
SOME_ON_SECOND_RUNNER, MOST_ON_SECOND_RUNNER, SECOND_RUNNER = Span((0, 22, 0)), Span((0, 29, 0)), Span((0, 30, 0))
EXTENSIBLE_POOL = Span((0, 34, 0))

# The peak of the memory profile.
SORTS_LOGITS = Span(before=(0, 17, 0))
PREFERS_FLASHINFER_SAMPLER = Span(before=(0, 11, 1))
TUNES_KERNELS = Span((0, 11, 1))
KEEPS_EXPERT_BUFFERS = Span((0, 13, 0))
# The releases around MEASURED, with its sampler and its fused all-reduce.
LIKE_MEASURED = Span((0, 17, 0), (0, 21, 0))

# What lies outside PyTorch.
NCCL_BEFORE_FIRST_LOOK = Span((0, 11, 0))
LARGE_NCCL_BUFFERS = Span(before=(0, 9, 0))
READS_NON_TORCH_FROM_FREE = Span((0, 28, 0))

# CUDA graphs.
GRAPH_SIZES_FOLLOW_SEQUENCES = Span((0, 10, 0))
CAPTURES_WHOLE_STEPS = Span((0, 11, 0))
GRAPHS_VARY_BY_CARD = Span(before=(0, 17, 0))
# Where it is used, the second runner then charges nothing for graphs.
MAY_NOT_CHARGE_GRAPHS = Span((0, 22, 0), (0, 29, 0))

# It takes Ray unasked where one node has too few GPUs. vllm-project/vllm#25775 ended that.
FALLS_BACK_TO_RAY = Span(before=(0, 11, 1))

# Host memory. The first two came with vllm-project/vllm#50094 and #50358.
OFFLOADS_KV_TO_SHM = CHECKS_SHM = Span((0, 27, 0))
LMCACHE_IN_ITS_OWN_SERVER = Span((0, 23, 0))


def likely_version(launch: Launch) -> Version:
    """Return the launch's version, or else the one to assume for its engine."""
    return parse_version(launch.version) or (LAST_V0 if engine_of(launch) == "V0" else MEASURED)


def newer_than_known(text: str | None) -> str | None:
    """Return the note for a version whose rules may have changed."""
    if (parse_version(text) or NEWEST)[:2] <= NEWEST[:2]:
        return None
    return f"vLLM {text} is newer than any known here; the rules of {format_version(NEWEST)} were used."
