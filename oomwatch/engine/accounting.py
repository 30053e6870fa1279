"""Which figures of two starts mean the same, given how each version of vLLM counts."""

from oomwatch.engine import releases
from oomwatch.engine.budget import CPU_POOL, budget_rules
from oomwatch.engine.flags import effective
from oomwatch.engine.releases import Span, likely_version
from oomwatch.engine.version import engine_of
from oomwatch.records.launch import Launch, StartupMemory
from oomwatch.records.units import GIB

UTILIZATION = "--gpu-memory-utilization"
# Settings that give the pool's size itself, named as in a Change.
POOL_SETTINGS = ("--kv-cache-memory-bytes", "--num-gpu-blocks-override", f"env:{CPU_POOL}")
# Compiling times kernels on an input the size of the embeddings: 1.02 GiB for Qwen2.5-7B, 0.98 for Llama-3.1-8B.
COMPILING_BYTES = 5 * GIB // 4
# The log, and later the metrics, count a pool's tokens as its concurrency times the context's length.
_TOKENS_BY_CONCURRENCY = (Span((0, 20, 2)), Span((0, 24, 0)))


def splits_overhead_alike(one: Launch, other: Launch) -> bool:
    """Whether both draw the line between the activations and the memory outside PyTorch in the same place."""
    alike = _within_same(one, other, releases.READS_NON_TORCH_FROM_FREE) and engine_of(one) == engine_of(other)
    return alike and budget_rules(one).extensible == budget_rules(other).extensible


def counts_context_alike(one: Launch, other: Launch) -> bool:
    """Whether both draw the line between the context and the rest of the memory outside PyTorch in the same place."""
    alike = budget_rules(one).context_inside == budget_rules(other).context_inside
    return alike and _within_same(one, other, releases.NCCL_BEFORE_FIRST_LOOK)


def counts_tokens_alike(before: Launch, after: Launch) -> bool:
    """Whether fewer tokens mean a smaller pool. For a hybrid model, the count depends on the version and the length."""
    flags = ["--kv-cache-dtype", "--dtype"]
    if engine_of(before) != "V0":
        if engine_of(after) == "V0" or not _within_same(before, after, *_TOKENS_BY_CONCURRENCY):
            return False
        flags += ["--max-model-len"] * (likely_version(after) in _TOKENS_BY_CONCURRENCY[0])
    return all(len({effective(before, flag), effective(after, flag)} - {None}) < 2 for flag in flags)


def compiling_costs_pool(launch: Launch) -> bool:
    """Whether a start without a compile cache measures a higher peak, and so takes a smaller pool."""
    rules, eager = budget_rules(launch), effective(launch, "--enforce-eager") == "true"
    return likely_version(launch) in releases.TUNES_KERNELS and not (eager or rules.extensible or rules.pinned)


def graph_bytes(launch: Launch, memory: StartupMemory) -> int | None:
    """Return what the CUDA graphs took."""
    return 0 if effective(launch, "--enforce-eager") == "true" else memory.cuda_graph_bytes


def charged_graph_bytes(launch: Launch, memory: StartupMemory) -> int | None:
    """Return what the pool gave up for the CUDA graphs."""
    rules, taken = budget_rules(launch), graph_bytes(launch, memory)
    if not rules.graphs_inside:
        return 0
    return taken if rules.extensible or taken == 0 else memory.cuda_graph_estimate_bytes


def _within_same(one: Launch, other: Launch, *spans: Span) -> bool:
    return all((likely_version(one) in span) == (likely_version(other) in span) for span in spans)
