"""How a launch spreads a model over GPUs, and in which precision."""

from itertools import accumulate, pairwise

from oomwatch.engine.flags import effective, effective_int
from oomwatch.records.launch import Launch
from oomwatch.records.shape import ModelShape

EXECUTOR = "--distributed-executor-backend"
# With one of these, a launch may have GPUs on other nodes.
CLUSTER_FLAGS = ("--nnodes", "--data-parallel-size-local", "--data-parallel-rank")
# As on an HGX board.
_MOST_GPUS_OF_A_NODE = 8


def tensor_parallel(launch: Launch) -> int:
    return max(1, effective_int(launch, "--tensor-parallel-size") or 1)


def data_parallel(launch: Launch) -> int:
    return max(1, effective_int(launch, "--data-parallel-size") or 1)


def pipeline_parallel(launch: Launch) -> int:
    return max(1, effective_int(launch, "--pipeline-parallel-size") or 1)


def gpu_count(launch: Launch) -> int:
    return tensor_parallel(launch) * pipeline_parallel(launch) * data_parallel(launch)


def node_gpu_count(launch: Launch) -> int:
    """Return how many of the GPUs are on one node. Ray decides that itself, and usually gives a node one stage."""
    if effective(launch, EXECUTOR) == "ray":
        return min(tensor_parallel(launch), _MOST_GPUS_OF_A_NODE)
    if (nodes := effective_int(launch, "--nnodes") or 1) > 1:
        return max(1, gpu_count(launch) // nodes)
    engines = effective_int(launch, "--data-parallel-size-local") or data_parallel(launch)
    return (
        tensor_parallel(launch) * pipeline_parallel(launch) * (1 if "--data-parallel-rank" in launch.flags else engines)
    )


def pipeline_stages(shape: ModelShape, launch: Launch) -> list[range]:
    """Each stage's layers. The last stage, which also samples, is spared the remainder."""
    count = min(pipeline_parallel(launch), shape.layers)
    given = launch.env.get("VLLM_PP_LAYER_PARTITION", "").split(",")
    sizes = [int(size) for size in given if size.strip().isdecimal() and len(size) < 6]
    if len(sizes) != count or sum(sizes) != shape.layers or 0 in sizes:
        each, remainder = divmod(shape.layers, count)
        sizes = [each + (count - 1 - remainder <= stage < count - 1) for stage in range(count)]
    return [range(start, end) for start, end in pairwise([0, *accumulate(sizes)])]


def dtype_bytes(launch: Launch) -> int:
    """Return an element's size. With `auto`, vLLM serves even a float32 checkpoint in 16 bits."""
    return 4 if (effective(launch, "--dtype") or "").removeprefix("torch.") in ("float32", "float") else 2
