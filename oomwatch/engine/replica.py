"""A launch as one node of a replica: which replica, which node, and which ranks each node holds."""

import re

from oomwatch.engine.flags import effective, effective_bool, effective_int, parse_int
from oomwatch.engine.placement import data_parallel, pipeline_parallel, tensor_parallel
from oomwatch.records.launch import Launch
from oomwatch.records.origin import Replica

NODE_RANK, NODES, HEADLESS = "--node-rank", "--nnodes", "--headless"
FIRST_ENGINE, LOCAL_ENGINES = "--data-parallel-start-rank", "--data-parallel-size-local"
MASTER = ("--master-addr", "--master-port")
DATA_PARALLEL_MASTER = ("--data-parallel-address", "--data-parallel-rpc-port")
# Those of ParallelConfig in vllm/config/parallel.py.
_DEFAULT_ADDRESS, _DEFAULT_PORTS = "127.0.0.1", (29501, 29550)
# A LeaderWorkerSet gives these to every container of a group.
_LWS_LEADER, _LWS_INDEX, _LWS_SIZE = "LWS_LEADER_ADDRESS", "LWS_WORKER_INDEX", "LWS_GROUP_SIZE"
_ADDRESS = re.compile(r"[\w.:-]{1,253}", re.ASCII)
# Far more than any replica has. It bounds the lists that are made from a command's numbers.
_MOST_RANKS = 4096


def is_headless(launch: Launch) -> bool:
    """Whether it runs engines or workers for another node's API server, and opens no port of its own."""
    return bool(effective_bool(launch, HEADLESS)) or effective_int(launch, "--api-server-count") == 0


def replica_of(launch: Launch) -> Replica | None:
    """Return None unless the launch shows a replica on several nodes."""
    headless, nodes = is_headless(launch), effective_int(launch, NODES)
    if (nodes or 0) > 1 or effective(launch, MASTER[0]):
        master, node_rank = MASTER, _given_int(launch, NODE_RANK, default=None if headless else 0)
    else:
        master, (node_rank, nodes) = DATA_PARALLEL_MASTER, _place_by_engines(launch)
    group_size = parse_int(launch.env.get(_LWS_SIZE)) or 1
    if group_size > 1:
        nodes, index = group_size, parse_int(launch.env.get(_LWS_INDEX))
        node_rank = node_rank if index is None else index
        # A pod that runs only `ray start`.
        headless |= bool(index) and launch.argv is None and launch.model is None
    elif not (headless or (nodes or 0) > 1 or _shares_its_engines(launch)):
        return None
    # The leader may know itself by another name than its workers do. The group's variable is the same in all.
    address = (launch.env.get(_LWS_LEADER) if group_size > 1 else None) or leader_address(launch)
    if address is None and launch.flags_complete and group_size == 1 and not effective(launch, master[0]):
        address = _DEFAULT_ADDRESS
    port = effective_int(launch, master[1])
    name = address if address is None or port in (None, *_DEFAULT_PORTS) else f"{address}:{port}"
    return Replica(name, node_rank, nodes, headless)


def leader_address(launch: Launch) -> str | None:
    """Return None where it isn't given, or is a variable that wasn't expanded."""
    address = effective(launch, MASTER[0]) or effective(launch, DATA_PARALLEL_MASTER[0]) or ""
    return address.lower().rstrip(".") if _ADDRESS.fullmatch(address) else None


def engine_count(launch: Launch) -> int:
    """The engines of a model without experts work apart, and each logs a data-parallel size of 1."""
    return max(data_parallel(launch), parse_int(launch.flags.get("--data-parallel-size")) or 1)


def ranks_of_an_engine(launch: Launch) -> int:
    context_parallel = effective_int(launch, "--prefill-context-parallel-size") or 1
    return tensor_parallel(launch) * pipeline_parallel(launch) * context_parallel


def ranks_by_node(launch: Launch, replica: Replica) -> list[range]:
    """Return each node's ranks, which vLLM deals out in order. It is empty where the launch doesn't tell."""
    world = engine_count(launch) * ranks_of_an_engine(launch)
    by_ray = effective_int(launch, NODES) is None and engine_count(launch) == 1
    if by_ray or not replica.nodes or not 0 < replica.nodes <= world <= _MOST_RANKS or world % replica.nodes:
        return []
    each = world // replica.nodes
    return [range(start, start + each) for start in range(0, world, each)]


def _given_int(launch: Launch, flag: str, default: int | None) -> int | None:
    """A value that is given but can't be read, such as a variable, is unknown."""
    return effective_int(launch, flag) if effective(launch, flag) or not launch.flags_complete else default


def _place_by_engines(launch: Launch) -> tuple[int | None, int | None]:
    """Return the node's rank and the number of nodes, taking every node to hold as many engines as this one."""
    size, local = engine_count(launch), effective_int(launch, LOCAL_ENGINES)
    first = _given_int(launch, FIRST_ENGINE, default=0)
    if local is None or first is None or effective(launch, "--data-parallel-rank"):
        return effective_int(launch, NODE_RANK), None
    if first == 0:
        # The leader may hold no engine at all.
        return (None, None) if is_headless(launch) else (0, size // local if local and size % local == 0 else None)
    return (first // local, size // local) if local and not (first % local or size % local) else (None, None)


def _shares_its_engines(launch: Launch) -> bool:
    local = effective_int(launch, LOCAL_ENGINES)
    one_of_many = effective(launch, "--data-parallel-rank") and effective(launch, DATA_PARALLEL_MASTER[0])
    return bool(one_of_many) or (local is not None and local < engine_count(launch))
