"""Freezing one process of a real vLLM under load."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.drills.catalog import MIDDLE, SHORT, Drill
from tests.drills.probed import SMALL
from tests.support.daemon import eventually
from tests.support.install_vllm import NEWEST

WARNED_WITHIN_SECONDS = 90
# vLLM's own limit is 300 s.
TIME_OUT = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "100"}


def warning(daemon):
    return next((each for each in daemon.status()["warnings"] if each["kind"] == "stalled"), None)


@contextlib.contextmanager
def frozen_under_load(attempt, is_it):
    """Yield the process, once it is stopped. The clients give up when the block ends."""
    server, daemon = attempt.server, attempt.daemon
    process = next(each for each in psutil.Process(daemon.process.pid).children(recursive=True) if is_it(each))
    body = {"model": SMALL, "prompt": [200] * 100, "max_tokens": 8000, "ignore_eos": True}
    with ThreadPoolExecutor(4) as clients:
        for _ in range(4):
            clients.submit(server.request, "/v1/completions", body, timeout=WARNED_WITHIN_SECONDS)
        eventually(
            lambda: (now := daemon.status())["phase"] == "decode" and now["workload"]["running"] == 4, "load", 80
        )
        process.suspend()
        yield process


def freeze_and_thaw(attempt, is_it):
    daemon = attempt.daemon
    with frozen_under_load(attempt, is_it) as process:
        began = time.monotonic()
        found = eventually(lambda: warning(daemon), "the warning", WARNED_WITHIN_SECONDS)
        warned = time.monotonic()
        assert f"(pid {process.pid}) is stopped" in found["summary"] and daemon.status()["phase"] == "unknown"
        process.resume()
        eventually(lambda: not warning(daemon), "the warning to end")
        print(f"RESULT {attempt.drill.id}: warned after {warned - began:.0f} s, ended {time.monotonic() - warned:.1f} s after SIGCONT: {found}")  # fmt: skip
    # Every request was aborted, and that must leave no count in the gauges.
    daemon.wait_phase("idle")


def titled(title):
    return lambda process: process.cmdline()[0].startswith(title)


def freeze_a_worker(attempt):
    """The second stays frozen until vLLM gives up. It is rank 0, as only the wait for its answer has a time-out."""
    freeze_and_thaw(attempt, titled("VLLM::Worker_TP1"))
    with frozen_under_load(attempt, titled("VLLM::Worker_TP0")):
        eventually(attempt.daemon.printed_incidents, "vLLM's time-out", 200)


def freeze_the_engine_and_the_api_server(attempt):
    freeze_and_thaw(attempt, titled("VLLM::EngineCore"))
    freeze_and_thaw(attempt, lambda process: any(map(titled("VLLM::EngineCore"), process.children())))


WORKERS = {
    version: Drill("frozen-worker", version, [("not_memory", "decode")], f"{SHORT} -tp 2", freeze_a_worker, SMALL, count=2, variables=TIME_OUT)
    for version in (NEWEST, MIDDLE)
}  # fmt: skip
ENGINES = {
    version: Drill("frozen-engine", version, [], SHORT, freeze_the_engine_and_the_api_server, SMALL)
    for version in (NEWEST, MIDDLE)
}
RECORDED = WORKERS[NEWEST]
