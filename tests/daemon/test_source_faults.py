"""Faults of NVML, the metrics endpoint and the log, against the running daemon. Latencies: benchmarks/fault_latency.py."""

import time

import psutil
import pytest

from oomwatch.records.units import GIB, MIB
from tests.support.daemon import Rig, eventually
from tests.support.gpus import DRIVER_MISMATCH
from tests.support.metrics_endpoint import exposition

PREFIX = "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:1] "
TRACEBACK = (
    f"{PREFIX}EngineCore encountered a fatal error.\n"
    f"{PREFIX}Traceback (most recent call last):\n"
    f'{PREFIX}  File "/env/vllm/v1/worker/gpu_model_runner.py", line 9, in execute_model\n'
    f"{PREFIX}torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity of 23.61 GiB of which 200.00 MiB is free.\n"
)
REQUEST_LINE = '(APIServer pid=6) INFO:     127.0.0.1:5000 - "POST /v1/completions HTTP/1.1" 200 OK\n'


@pytest.fixture
def watched(tmp_path):
    with Rig(tmp_path, gpu_count=2) as rig:
        rig.gpus.use(10 * GIB)
        rig.endpoint.start()
        daemon = rig.watch()
        for source in ("nvml", "vllm_metrics", "log"):
            daemon.wait_source(source, "up")
        yield rig, daemon


def wait_down(daemon, source, reason):
    eventually(lambda: reason in (daemon.source(source)["reason"] or ""), f"{source} to say {reason!r}")
    assert daemon.source(source)["state"] == "down"
    assert f'oomwatch_source_up{{source="{source}"}} 0' in daemon.text("/metrics")


def wait_use(daemon, *sizes):
    """As exported, by GPU. None: no figure at all, rather than a stale one."""

    def exported():
        prefix = "oomwatch_gpu_memory_used_bytes"
        lines = dict(line.split() for line in daemon.text("/metrics").splitlines() if line.startswith(prefix))
        values = [lines.get(f'{prefix}{{gpu="{gpu}"}}') for gpu in range(len(sizes))]
        return tuple(value and float(value) for value in values)

    eventually(lambda: exported() == sizes, f"GPU use of {sizes}")


def test_nvml_hangs_returns_and_does_not_hold_up_the_shutdown(watched):
    rig, daemon = watched
    rig.gpus.hang()
    wait_down(daemon, "nvml", "no answer")
    wait_use(daemon, None, None)
    rig.endpoint.text = exposition(running=3)
    eventually(lambda: daemon.status()["workload"]["running"] == 3, "the other sources to go on")

    rig.gpus.recover()
    daemon.wait_source("nvml", "up")
    wait_use(daemon, 10 * GIB, 10 * GIB)
    rig.gpus.hang()
    eventually(lambda: daemon.source("nvml")["age_seconds"] > 0.5, "a call to be stuck")
    assert daemon.stop() == 0


def test_nvml_loses_a_gpu_then_mismatches_its_driver_and_returns(watched):
    rig, daemon = watched
    rig.gpus.lose(0)
    wait_down(daemon, "nvml", "GPU 0: GPU is lost")
    rig.gpus.use(12 * GIB)
    wait_use(daemon, None, 12 * GIB)

    rig.gpus.fail(DRIVER_MISMATCH)
    wait_down(daemon, "nvml", "version mismatch")
    rig.gpus.recover()
    daemon.wait_source("nvml", "up")
    wait_use(daemon, 12 * GIB, 12 * GIB)
    assert daemon.incidents() == []


def test_the_metrics_endpoint_misbehaves_in_every_way_and_returns(watched):
    rig, daemon = watched
    memory = psutil.Process(daemon.process.pid).memory_info
    before = memory().rss
    # Neighbours in this order differ in their reasons, so each fault is seen for itself.
    stalled, too_large = "didn't finish", "more than 8 MiB"
    faults = {"500": "status 500", "hang": stalled, "html": "web page", "huge": too_large, "nan": "NaN"}
    for fault, reason in {**faults, "endless": too_large, "drip": stalled}.items():
        rig.endpoint.fault = fault
        wait_down(daemon, "vllm_metrics", reason)
    assert memory().rss - before < 30 * MIB
    assert daemon.status()["workload"]["running"] is None
    daemon.wait_source("nvml", "up")

    rig.endpoint.text, rig.endpoint.fault = exposition(running=2), None
    daemon.wait_source("vllm_metrics", "up")
    eventually(lambda: daemon.status()["workload"]["running"] == 2, "the figures to return")
    assert daemon.incidents() == []


def flood(rig, seconds):
    for _ in range(seconds * 10):
        rig.write_log(REQUEST_LINE * 5000)
        time.sleep(0.1)


def assert_found(daemon):
    (incident,) = daemon.wait_incidents()
    assert incident["fatal"] and any("1.50 GiB" in evidence["text"] for evidence in incident["evidence"])


def test_the_fatal_error_is_found_in_a_flood_with_a_rotation_in_its_midst(watched):
    rig, daemon = watched
    flood(rig, seconds=1)
    middle = TRACEBACK.index("Tried")
    rig.write_log(TRACEBACK[:middle])
    rig.log.rename(rig.log.with_suffix(".log.1"))
    rig.write_log(TRACEBACK[middle:])
    flood(rig, seconds=1)
    assert_found(daemon)


def test_the_fatal_error_is_found_in_a_deleted_log(watched):
    rig, daemon = watched
    with open(rig.log, "a") as writer:
        rig.log.unlink()
        daemon.wait_source("log", "waiting")
        writer.write(TRACEBACK)
    assert_found(daemon)
