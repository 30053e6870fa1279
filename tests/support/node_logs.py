"""Simulated logs of a replica's nodes, written from vLLM's and PyTorch's message templates."""

from tests.support import logs
from tests.support.logs import logged

MAIN, WORKER = "MainProcess pid=1", "Worker_TP1 pid=60"
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:561] Connection closed by peer [10.0.0.6]:17308."
TIMED_OUT = "TimeoutError: RPC call to sample_tokens timed out."


def leader(flags="'tensor_parallel_size': 2, 'nnodes': 2", second=0, address="head"):
    log = logs.serving(second, arguments=f"'master_addr': '{address}', {flags}")
    return log.replace("tensor_parallel_size=1, ", "")


def worker_start(second=0, node=1, address="head:29501"):
    launching = f"Launching vLLM (v0.19.0) headless multiproc executor, with head node address {address} for torch."
    return (
        logged("Resolved architecture: LlamaForCausalLM", second + 1, MAIN)
        + logged(f"Inferred data_parallel_rank 0 from node_rank {node}", second + 2, MAIN)
        + logged(launching, second + 2, MAIN)
        + logged("Starting to load model example/chat-8b...", second + 7, WORKER)
    )


def worker(second=0, **settings):
    return worker_start(second, **settings) + logged(
        "Model loading took 15.0000 GiB and 9.1 seconds\nGraph capturing finished in 6 secs, took 0.50 GiB",
        second + 36,
        WORKER,
    )


def store_lost(second=100):
    return (
        f"[rank1]:[W304 {logs.stamp(second)[6:]}.237204516 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl(fd=5, "
        "addr=[10.0.0.6]:43368, remote=[head]:29501): Connection reset by peer\n"
    )


def leaving(second):
    return logged("Parent process exited, terminating worker queues", second, WORKER)


def died(second=100, code="None"):
    return logged(
        f"Worker proc VllmWorker-1 died unexpectedly (exit code: {code}), shutting down.", second, MAIN, "ERROR"
    )
