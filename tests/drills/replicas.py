"""A real leader and a real headless worker, each on a simulated GPU of its own, and what goes wrong between them."""

import contextlib
import json
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from oomwatch.records.units import GIB
from tests.drills.attempt import RECORDER
from tests.drills.catalog import CARD_24, MIDDLE, SEVEN_B
from tests.support import real_vllm
from tests.support.daemon import eventually
from tests.support.install_vllm import NEWEST

FOLDER = Path(__file__).parents[1] / "recordings/replicas"
SMALL = "Qwen/Qwen2.5-0.5B-Instruct"
TOO_SMALL = replace(CARD_24, gib=6)
# A node that has lost the other may never end by itself.
LINGER_SECONDS = 30
# Both nodes are on one machine, where vLLM would try to reach the other's GPU directly.
_FLAGS = (
    "--enforce-eager --max-model-len 8192 --max-num-seqs 8 --gpu-memory-utilization 0.7 --disable-custom-all-reduce"
)


@dataclass
class Node:
    environment: dict
    port: int
    argv: list
    process: subprocess.Popen = None


def worker_runs_out(server, nodes):
    with real_vllm.neighbour(nodes[1].environment) as take:
        for step in (GIB, GIB // 16):
            while take(step):
                pass
        # The GPU's processes are listed once a second.
        time.sleep(2)
        server.complete(7000, 5, prompt_logprobs=1)
        time.sleep(2)


def worker_is_killed(server, nodes):
    for process in psutil.Process(nodes[1].process.pid).children(recursive=True):
        if "".join(process.cmdline()[:1]).startswith(("VLLM::Worker", "VLLM::EngineCore")):
            process.kill()
    time.sleep(3)
    server.request("/v1/completions", {"model": server.model, "prompt": [5] * 200}, timeout=40)


def leader_is_stopped(server, nodes):
    nodes[0].process.terminate()


@dataclass(frozen=True)
class Story:
    # The causes on the leader and on the worker.
    causes: tuple
    parallelism: str = "tensor"
    act: Callable | None = None
    model: str = SMALL
    cards: tuple = (CARD_24, CARD_24)
    version: str = NEWEST


# The simulated NCCL never waits for a rank. So only with pipeline parallelism does a serving leader miss its worker.
STORIES = {
    "worker-weights": Story(("not_memory", "weights_too_large"), model=SEVEN_B, cards=(CARD_24, TOO_SMALL)),
    "leader-weights": Story(("weights_too_large", "not_memory"), model=SEVEN_B, cards=(TOO_SMALL, CARD_24)),
    "leader-stopped": Story((None, "not_memory"), act=leader_is_stopped),
    "worker-runs-out": Story(("undetermined", "other_process"), "pipeline", worker_runs_out),
    "worker-killed": Story(("not_memory", "killed"), "pipeline", worker_is_killed, version=MIDDLE),
    "engine-killed": Story((None, "killed"), "data", worker_is_killed),
}


@contextlib.contextmanager
def two_nodes(story):
    """Yield the leader and the worker, not yet started."""
    port = real_vllm.free_port()
    flags = [f"--nnodes 2 --node-rank {rank} --master-addr 127.0.0.1 --master-port {port}" for rank in (0, 1)]
    if story.parallelism == "data":
        both = f"--data-parallel-size-local 1 --data-parallel-address 127.0.0.1 --data-parallel-rpc-port {port}"
        flags = [f"{both} --api-server-count 1", f"{both} --data-parallel-start-rank 1"]
    with contextlib.ExitStack() as stack:
        nodes = []
        for card, own in zip(story.cards, (flags[0], f"{flags[1]} --headless"), strict=True):
            machine = real_vllm.machine(story.version, card, VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS="25")
            words, port = f"{_FLAGS} --{story.parallelism}-parallel-size 2 {own}".split(), real_vllm.free_port()
            nodes.append(Node(stack.enter_context(machine), port, real_vllm.command(port, story.model, *words)))
        yield nodes


def record(story, folder):
    """Return the recorder's events of each node."""
    files = [folder / f"{rank}.jsonl" for rank in (0, 1)]
    with two_nodes(story) as nodes, contextlib.ExitStack() as stack:
        for node, file in zip(nodes, files, strict=True):
            environment = {**node.environment, "RECORDED_COMMAND": json.dumps(node.argv)}
            options = {"cwd": real_vllm.models_folder(), "stdout": subprocess.DEVNULL, "start_new_session": True}
            node.process = subprocess.Popen([*RECORDER, file], env=environment, **options)
            stack.enter_context(real_vllm.ended_afterwards(node.process))
        server = real_vllm.Server(nodes[0].process, nodes[0].port, story.model)
        if story.act:
            assert server.wait_started() and all(server.complete(200, 20, count=2))
            # Long enough for a worker that prints no last line to count as ready.
            time.sleep(3 if story.version == NEWEST else 35)
            story.act(server, nodes)
        eventually(lambda: any(node.process.poll() is not None for node in nodes), "an end", real_vllm.START_SECONDS)
        for node in nodes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                node.process.wait(LINGER_SECONDS)
            node.process.terminate()
            node.process.wait(LINGER_SECONDS * 2)
    return [[json.loads(line) for line in file.read_text().splitlines()] for file in files]
