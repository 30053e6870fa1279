"""Memory that no tensor accounts for: the CUDA context, NCCL, libraries, CUDA graphs and the allocator's gaps.

These can't be derived. The figures for large GPUs are from start-up logs of vLLM 0.19 on H100s with NVLink; those for
other cards are from a few public logs, and have wider errors.
"""

from oomwatch.engine import releases
from oomwatch.engine.cards import CARDS
from oomwatch.engine.flags import effective, effective_int, effective_mapping, parse_int
from oomwatch.engine.placement import gpu_count
from oomwatch.engine.weights import quantization_of
from oomwatch.memory.figure import Figure, estimate
from oomwatch.memory.setup import Setup, is_large
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.units import GIB, MIB

_GRAPH_BASE_BYTES = 0.15 * GIB
# For each layer in each captured graph.
_GRAPH_LAYER_BYTES = 0.148 * MIB
# A layer of experts launches more kernels.
_SPARSE_LAYER_WEIGHT = 2.6
_GRAPH_POOL_COPIES = 4
# As shares of what they took before: in public logs of 0.32, and between those and 0.35 on the simulated GPU.
_LATER_GRAPH_SHARE, _LATEST_GRAPH_SHARE = 0.6, 0.8


def context_size(launch: Launch, gpu: GpuState | None, has_experts: bool = False) -> Figure:
    """Return what is taken before vLLM first looks at the free memory. From 0.11 that includes NCCL's communicators."""
    size, error = (0.51, 0.08) if is_large(gpu) else (0.35, 0.15)
    version, slack = releases.likely_version(launch), 0.0
    if version in releases.NCCL_BEFORE_FIRST_LOOK and gpu_count(launch) > 1:
        # Experts get a communicator of their own.
        communicators, doubt = (1.52 if has_experts else 1.02, 0.05) if _has_switch(gpu) else (0.2, 0.2)
        size, error = size + communicators, error + doubt
    elif version in releases.EXTENSIBLE_POOL:
        # On the simulated GPU, NCCL's code is then loaded for one GPU too. It may be smaller on a real one.
        slack = 0.25 if is_large(gpu) else 0.15
    return estimate((size + slack) * GIB, error * GIB, slack * GIB)


def non_torch_size(setup: Setup) -> Figure:
    version, slack = setup.version, 0.0
    if setup.tensor == 1:
        size, error = (0.25, 0.1) if setup.large_gpu and not _is_spread(setup) else (0.07, 0.1)
    elif not _has_switch(setup.gpu):
        size, error = (0.12 if version in releases.NCCL_BEFORE_FIRST_LOOK else 0.25), 0.3
    else:
        size, error = 2.02 + 0.03 * setup.tensor, 0.2
        if setup.eager or version not in releases.LIKE_MEASURED:
            # Most of it is buffers of the fused all-reduce, which other versions and eager mode may not make.
            error, slack = 0.8, 1.0
        if version in releases.LARGE_NCCL_BUFFERS and setup.tensor > 2:
            # Eight H200s took 7.2 GiB each on 0.6.4. How that goes with fewer GPUs is a guess.
            size, slack = 0.9 * min(setup.tensor, 8), 0.9 * min(setup.tensor, 8) - 1.3
    if version not in releases.NCCL_BEFORE_FIRST_LOOK and _is_spread(setup):
        # Then it held the communicators too.
        error = 1.0 if _has_switch(setup.gpu) else error + 0.3
    if version in releases.READS_NON_TORCH_FROM_FREE:
        # It is read from the drop in free memory, which includes what PyTorch keeps.
        size, error = size + 0.03, error + 0.15
    if version in releases.MOST_ON_SECOND_RUNNER and setup.samples:
        # PenaltiesState in vllm/v1/worker/gpu/sample/penalties.py: a 32-bit count of each token, for each sequence.
        size += setup.sequences * setup.shape.vocab_size * 4 / GIB
    return estimate(size * GIB, error * GIB, slack * GIB)


def graph_size(setup: Setup, stage: range) -> Figure:
    piecewise, full = _captured_sizes(setup)
    if not piecewise and not full:
        return Figure(0)
    shape = setup.shape
    sparse = len(set(shape.experts.layers).intersection(stage)) if shape.experts else 0
    layers = len(stage) + sparse * (_SPARSE_LAYER_WEIGHT - 1)
    widest = 3 * shape.intermediate_size // setup.tensor + 4 * shape.hidden_size
    pool = _GRAPH_POOL_COPIES * max(piecewise + full) * widest * setup.element_bytes
    size = _GRAPH_BASE_BYTES + (len(piecewise) + len(full)) * layers * _GRAPH_LAYER_BYTES + pool
    if setup.version not in releases.CAPTURES_WHOLE_STEPS:
        return estimate(size, 0.5 * GIB + size / 2)
    if setup.version in releases.SECOND_RUNNER:
        return estimate(
            size * (_LATEST_GRAPH_SHARE if setup.version in releases.EXTENSIBLE_POOL else _LATER_GRAPH_SHARE),
            0.4 * size,
        )
    # On 0.12, an A100's took 0.5 GiB more than this, and an RTX 3090's half of it.
    error = (
        0.2 * size
        if setup.large_gpu
        else max(0.4 * size, 0.5 * GIB if setup.version in releases.GRAPHS_VARY_BY_CARD else 0)
    )
    # Before 0.29 the second model runner charges nothing for them, so the pool may be larger.
    return estimate(size, error, size if setup.version in releases.MAY_NOT_CHARGE_GRAPHS else 0)


def stranded_size(setup: Setup) -> Figure:
    """What PyTorch held and couldn't use in two starts of gpt-oss-20b on 0.19. Elsewhere it may be there or not."""
    quantization = quantization_of(setup.shape, setup.launch)
    expandable = any("expandable_segments:True" in value for value in setup.launch.env.values())
    if quantization and quantization.method == "mxfp4" and setup.large_gpu and not expandable:
        size, error = (1.5, 0.6) if setup.version[:2] == releases.MEASURED[:2] else (0.75, 0.75)
        return estimate(size * GIB, error * GIB)
    return Figure(0)


def _is_spread(setup: Setup) -> bool:
    return gpu_count(setup.launch) > 1


def _has_switch(gpu: GpuState | None) -> bool:
    """Return whether it is a data-centre GPU from the H100 on, between which vLLM and NCCL keep large buffers."""
    card = CARDS.get((gpu and gpu.name) or "")
    return card.capability[0] in (9, 10) if card else is_large(gpu)


def _captured_sizes(setup: Setup) -> tuple[list[int], list[int]]:
    """The batch sizes of piecewise graphs and of whole ones."""
    config = effective_mapping(setup.launch, "--compilation-config")
    mode = str(
        config.get(
            "cudagraph_mode", "FULL_AND_PIECEWISE" if setup.version in releases.CAPTURES_WHOLE_STEPS else "PIECEWISE"
        )
    )
    if setup.eager or mode.upper() in ("NONE", "0"):
        return [], []
    listed = (
        config.get("cudagraph_capture_sizes") or (effective(setup.launch, "--cudagraph-capture-sizes") or "").split()
    )
    sizes = [size for item in listed if (size := parse_int(str(item)))] if isinstance(listed, list) else []
    if not sizes:
        largest = min(largest_capture(setup), setup.batched_tokens, 2**14)
        steps = [*range(8, min(largest + 1, 256), 8), *range(256, largest + 1, 16)]
        sizes = [size for size in (1, 2, 4) if size <= largest] + steps
    decoding = [size for size in sizes if size <= setup.sequences]
    if setup.is_v0:
        return [], decoding
    # Chunked attention can't be captured whole.
    whole = "FULL" in mode.upper() and "chunked" not in setup.shape.layer_kinds
    return sizes if "PIECEWISE" in mode.upper() else [], decoding if whole else []


def largest_capture(setup: Setup) -> int:
    config = effective_mapping(setup.launch, "--compilation-config")
    given = effective_int(setup.launch, "--max-cudagraph-capture-size") or effective_int(
        setup.launch, "--cuda-graph-sizes"
    )
    if given := given or parse_int(str(config.get("max_cudagraph_capture_size"))):
        return given
    if setup.shape.model_type == "gpt_oss":
        return 1024
    return min(2 * setup.sequences, 512) if setup.version in releases.GRAPH_SIZES_FOLLOW_SEQUENCES else 512
