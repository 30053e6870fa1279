"""Memory that no tensor accounts for: the CUDA context, NCCL, libraries, CUDA graphs and the allocator's gaps.

These can't be derived. The figures for large GPUs are from start-up logs of vLLM 0.19 on H100s with NVLink; those for
other cards are from a few public logs, and have wider errors.
"""

from oomwatch.engine.flags import effective, effective_int, effective_mapping, parse_int
from oomwatch.engine.placement import gpu_count
from oomwatch.engine.weights import quantization_of
from oomwatch.memory.figure import Figure, estimate
from oomwatch.memory.setup import Setup
from oomwatch.records.units import GIB, MIB

_GRAPH_BASE_BYTES = 0.15 * GIB
# For each layer in each captured graph.
_GRAPH_LAYER_BYTES = 0.148 * MIB
# A layer of experts launches more kernels.
_SPARSE_LAYER_WEIGHT = 2.6
_GRAPH_POOL_COPIES = 4
# From 0.30, as a share of what they took before.
_LATER_GRAPH_SHARE = 0.6


def context_size(setup: Setup) -> Figure:
    """Taken before vLLM first looks at the free memory. From 0.11 that includes NCCL's communicators."""
    size, error = (0.51, 0.08) if setup.large_gpu else (0.35, 0.15)
    if setup.version >= (0, 11, 0):
        communicators, doubt = _communicator_gib(setup)
        size, error = size + communicators, error + doubt
    return estimate(size * GIB, error * GIB)


def non_torch_size(setup: Setup) -> Figure:
    if setup.tensor == 1:
        size, error = (0.25, 0.1) if setup.large_gpu and not _is_spread(setup) else (0.07, 0.08)
    else:
        size, error = (2.02 + 0.03 * setup.tensor, 0.2) if setup.large_gpu else (0.25, 0.3)
    if setup.version < (0, 11, 0) and _is_spread(setup):
        # Then it held the communicators, and not yet the later versions' buffers.
        size, error = (size, 1.0) if setup.large_gpu else (size, error + 0.3)
    elif setup.large_gpu and setup.tensor > 1 and not (0, 17, 0) <= setup.version < (0, 21, 0):
        error = 0.8
    if setup.version >= (0, 28, 0):
        # It is read from the drop in free memory, which includes what PyTorch keeps.
        size, error = size + (0.4 if setup.large_gpu else 0.2), error + 0.2
    return estimate(size * GIB, error * GIB)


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
    if setup.version < (0, 11, 0):
        return estimate(size, 0.5 * GIB + size / 2)
    if setup.version >= (0, 30, 0):
        return estimate(size * _LATER_GRAPH_SHARE, size * (1 - _LATER_GRAPH_SHARE))
    return estimate(size, size * (0.2 if setup.large_gpu else 0.4))


def stranded_size(setup: Setup) -> Figure:
    """What PyTorch held and couldn't use in two starts of gpt-oss-20b on 0.19. Elsewhere it may be there or not."""
    quantization = quantization_of(setup.shape, setup.launch)
    expandable = any("expandable_segments:True" in value for value in setup.launch.env.values())
    if quantization and quantization.method == "mxfp4" and setup.large_gpu and not expandable:
        size, error = (1.5, 0.6) if setup.version[:2] == (0, 19) else (0.75, 0.75)
        return estimate(size * GIB, error * GIB)
    return Figure(0)


def _is_spread(setup: Setup) -> bool:
    return gpu_count(setup.launch) > 1


def _communicator_gib(setup: Setup) -> tuple[float, float]:
    if not _is_spread(setup):
        return 0, 0
    if not setup.large_gpu:
        return 0.2, 0.2
    # Experts get a communicator of their own.
    return (1.52 if setup.shape.experts else 1.02), 0.05


def _captured_sizes(setup: Setup) -> tuple[list[int], list[int]]:
    """The batch sizes of piecewise graphs and of whole ones."""
    config = effective_mapping(setup.launch, "--compilation-config")
    mode = str(config.get("cudagraph_mode", "FULL_AND_PIECEWISE" if setup.version >= (0, 11, 0) else "PIECEWISE"))
    if setup.eager or mode.upper() in ("NONE", "0"):
        return [], []
    listed = (
        config.get("cudagraph_capture_sizes") or (effective(setup.launch, "--cudagraph-capture-sizes") or "").split()
    )
    sizes = [size for item in listed if (size := parse_int(str(item)))] if isinstance(listed, list) else []
    if not sizes:
        largest = min(_largest_capture(setup, config), setup.batched_tokens, 2**14)
        steps = [*range(8, min(largest + 1, 256), 8), *range(256, largest + 1, 16)]
        sizes = [size for size in (1, 2, 4) if size <= largest] + steps
    decoding = [size for size in sizes if size <= setup.sequences]
    if setup.is_v0:
        return [], decoding
    # Chunked attention can't be captured whole.
    whole = "FULL" in mode.upper() and "chunked" not in setup.shape.layer_kinds
    return sizes if "PIECEWISE" in mode.upper() else [], decoding if whole else []


def _largest_capture(setup: Setup, config: dict[str, object]) -> int:
    given = effective_int(setup.launch, "--max-cudagraph-capture-size") or effective_int(
        setup.launch, "--cuda-graph-sizes"
    )
    if given := given or parse_int(str(config.get("max_cudagraph_capture_size"))):
        return given
    if setup.shape.model_type == "gpt_oss":
        return 1024
    return 512 if setup.version < (0, 10, 0) else min(2 * setup.sequences, 512)
