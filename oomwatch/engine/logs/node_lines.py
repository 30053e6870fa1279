"""Lines that tell which node of a replica wrote a log, and what that node saw of the others."""

import re

from oomwatch.engine import replica
from oomwatch.engine.logs.phrases import finder
from oomwatch.engine.releases import Span

_NODE_RANK = re.compile(r"Inferred data_parallel_rank \d+ from node_rank (\d{1,5})")
_HEADLESS = re.compile(
    r"Launching (?:vLLM \(v(?P<version>[\w.+]{1,60})\) headless multiproc executor"
    r"|(?P<engines>\d{1,5}) data parallel engine\(s\) in headless mode)"
    r", with head node address (?:tcp://)?\[?(?P<host>[\w.:-]{1,253})\]?:(?P<port>\d{1,5})",
    re.ASCII,
)
# A headless start prints no banner, so this is its first line.
FIRST_OF_START = ("Resolved architecture: ",)
# The last lines of a headless engine's start, and of a worker's where the pool is extensible. Others print none.
LAST_OF_START = ("init engine (", "Extended KV cache to")
# The leader's first rank keeps the group's store. PyTorch polls it from every rank, and warns without end.
_STORE_LOST = "failed on SocketImpl("
_TORCH_STAMP = re.compile(r"\[[WE](\d\d)(\d\d) (\d\d:\d\d:\d\d)|\[[WE](\d)(\d\d) (\d\d:\d\d:\d\d)")
# A worker was told to end.
LEAVING = ("Parent process exited",)
# From this release on, a node of headless engines prints the first only when it is told to stop. The second it
# prints then too, and as its only word when one of its engines has died.
TELLS_OF_A_STOP, TOLD_TO_STOP, ENGINES_ENDED = Span((0, 19, 0)), "seconds for processes to exit", "Shutting down."
NODE_MARKS = {TOLD_TO_STOP, ENGINES_ENDED}
NODE_MARKS |= {"from node_rank", "with head node address", _STORE_LOST, *FIRST_OF_START, *LAST_OF_START, *LEAVING}
could_be_of_node = finder("|".join(map(re.escape, sorted(NODE_MARKS))), within=300)

# In the words of Gloo, NCCL and PyTorch's store.
_lost_connection = finder(
    r"Connection (?:closed|reset) by (?:remote )?peer|remote process exit|ncclRemoteError|DistNetworkError"
    rf"|gloo/transport/.{{0,200}}(?:Read error|Broken pipe)|{re.escape(_STORE_LOST)}"
)
# A port that is taken here, and Python's own connections, as to a model hub or a cache server.
_is_of_no_rank = finder(r"failed to listen|ConnectionResetError|\[Errno \d")
waited_in_vain = finder(
    r"RPC call to \w+ timed out|collective operation timeout|DistStoreError|Timed out waiting|^TimeoutError\s*$"
    r"|Did not receive response from front-end"
)
# The engine repeats the error of a worker that answered with one. A worker logs its own error first.
is_passed_on = finder(r"Worker failed with error '", within=100)
ray_worker_died = finder(r"worker died or was killed|(?:ActorDied|RayActor|WorkerCrashed)Error")
_PEER = re.compile(r"by peer \[([\w.:]{2,45})\]|Read error \[([\w.:]{2,45})\]")
# Ray names the address only in the lines of a worker that isn't on the driver's node.
_RAY_NODE = re.compile(r"\((?:RayWorker\w{0,20}|\w{0,20}EngineCoreActor) pid=\d+, ip=([\w.:]{2,45})\)")


def read_node(text: str) -> dict[str, str]:
    """Return the flags that the line shows to be in effect."""
    if match := _NODE_RANK.search(text, 0, 300):
        return {replica.NODE_RANK: match[1]}
    if match := _HEADLESS.search(text, 0, 600):
        master = replica.DATA_PARALLEL_MASTER if match["engines"] else replica.MASTER
        engines = {replica.LOCAL_ENGINES: match["engines"]} if match["engines"] else {}
        return {replica.HEADLESS: "true", **dict(zip(master, match.group("host", "port"), strict=True)), **engines}
    return {}


def read_version(text: str) -> str | None:
    match = _HEADLESS.search(text, 0, 600)
    return match["version"] if match else None


def lost_peer(text: str) -> bool:
    return _lost_connection(text) and not _is_of_no_rank(text)


def lost_the_store(text: str) -> bool:
    return _STORE_LOST in text[:300]


def torch_stamp(text: str) -> str | None:
    """Return the time of a line of PyTorch's C++ code, in the form of vLLM's own."""
    match = _TORCH_STAMP.search(text, 0, 100)
    return "{:0>2}-{} {}".format(*filter(None, match.groups())) if match else None


def peer_address(text: str) -> str | None:
    match = _PEER.search(text)
    return match[1] or match[2] if match else None


def ray_node(quoted_line: str) -> str | None:
    """Return the address of the other node whose Ray worker wrote the line. An error's own text doesn't count."""
    match = _RAY_NODE.search(quoted_line.partition("Error")[0], 0, 300)
    return match[1] if match else None
