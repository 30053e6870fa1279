"""The probe on a real GPU and real PyTorch, in a stand-in for vLLM's worker."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from oomwatch.records.probe import ProbeOom, ProbeSteps
from oomwatch.records.units import GIB, MIB
from oomwatch.sources.nvml.once import read_gpus
from oomwatch.sources.probe.listener import listen
from oomwatch.sources.probe.messages import LONGEST_BYTES, TurnedOff, read_message
from oomwatch.sources.probe.setup import private_address, with_probe
from tests.support.daemon import PATIENCE_SECONDS, Daemon, clean_env, eventually
from tests.support.metrics_endpoint import MetricsEndpoint
from tests.support.real_gpu import REAL_GPU

pytestmark = REAL_GPU

WORKER = [sys.executable, Path(__file__).parents[1] / "support/torch_worker.py"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
ALLOCATORS = ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]


def ask(process, method, **options):
    """Return the worker's answer, or None if it died."""
    print(json.dumps([method, options]), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline() or "null")


@contextlib.contextmanager
def probed_worker(allocator="backend:native"):
    """Yield the worker's process, and a function that returns the probe's next message of a kind."""
    address = private_address()
    env = with_probe({**clean_env(), "PYTORCH_CUDA_ALLOC_CONF": allocator}, address)
    with listen(address) as listener, subprocess.Popen(WORKER, env=env, **PIPES) as process:
        listener.settimeout(PATIENCE_SECONDS)
        with listener.accept()[0] as connection:

            def receive(kind):
                message = read_message(connection.recv(LONGEST_BYTES), time.monotonic())
                assert not isinstance(message, TurnedOff), message
                return message if isinstance(message, kind) else None

            yield process, lambda kind: eventually(lambda: receive(kind), kind.__name__)


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_steps_peaks_are_the_sizes_of_its_tensors(allocator):
    with probed_worker(allocator) as (worker, receive):
        # The second step fits into what PyTorch has cached, so NVML wouldn't see it.
        for forward, sampler in ((3 * GIB, 128 * MIB), (64 * MIB, 2 * GIB)):
            answer = ask(worker, "prefill", id="prompt", forward=forward, sampler=sampler)
            steps = receive(ProbeSteps)
            [step] = steps.largest
            assert (step.work, step.forward_bytes, step.sampler_bytes) == ("prefill", forward, sampler)
            assert step.resident_bytes == answer["allocated"]

        ask(worker, "replay", id="prompt", sampler=32 * MIB)
        [step] = receive(ProbeSteps).largest
        assert (step.work, step.forward_bytes, step.sampler_bytes) == ("decode", 0, 32 * MIB)
        [gpu] = [gpu for gpu in read_gpus() if gpu.uuid == steps.worker.uuid]
        assert gpu.used_bytes > steps.resident_bytes


def test_the_probe_never_waits_for_the_gpu_but_reports_the_gpus_time():
    with probed_worker() as (worker, receive):
        answer = ask(worker, "run_ahead")
        assert answer["still_busy"]
        steps = receive(ProbeSteps)
        assert steps.prefill_seconds >= answer["seconds"] > steps.decode_seconds


def test_an_oom_comes_with_the_allocators_state():
    with probed_worker() as (worker, receive):
        holes = ask(worker, "fragment", segment=GIB, hole=600 * MIB)["holes"]
        resident = ask(worker, "prefill", id="fits", forward=512 * MIB, sampler=MIB // 2)["allocated"]
        assert ask(worker, "prefill", id="too-large", forward=512 * MIB, sampler=2 * GIB) is None
        oom = receive(ProbeOom)
    assert [request.id for request in oom.step.requests] == ["too-large"]
    assert oom.step.forward_bytes == 512 * MIB
    assert oom.requested_bytes == 2 * GIB > oom.free_bytes
    assert oom.message.startswith("CUDA out of memory. Tried to allocate 2.00 GiB")
    assert oom.allocator.live_bytes == resident
    assert oom.allocator.cached_bytes == pytest.approx(holes * 600 * MIB, abs=2 * MIB)
    assert oom.allocator.largest_free_block_bytes == 600 * MIB
    assert oom.allocator.graph_pool_bytes == pytest.approx(256 * MIB, abs=2 * MIB)


def test_under_run_a_step_reaches_the_timeline_and_fragmentation_is_diagnosed(tmp_path):
    # More than the fatal step will need, with all that is live by then.
    began, large = time.time(), read_gpus()[0].total_bytes // GIB // 2 * GIB + 3 * GIB
    with MetricsEndpoint() as refusing:
        options = ["--vllm-url", refusing.url, "--listen", "127.0.0.1:0", "--data-dir", tmp_path / "data"]
        with Daemon(tmp_path, ["run", "--probe", *options, "--", *WORKER], **PIPES) as daemon:
            daemon.wait_ready().wait_source("probe", "up")
            ask(daemon.process, "prefill", id="large", forward=large, sampler=128 * MIB)
            [step] = eventually(lambda: daemon.timeline(began)["steps"], "the step")
            assert (step["phase"], step["working_bytes"], step["requests"][0]["id"]) == ("prefill", large, "large")
            [gpu] = [gpu["state"] for gpu in daemon.status()["gpus"] if gpu["state"]["uuid"] == step["uuid"]]
            assert gpu["gpu"] == step["gpu"] and gpu["used_bytes"] > large

            ask(daemon.process, "fragment", segment=GIB, hole=600 * MIB)
            print(json.dumps(["prefill", {"id": "fatal", "forward": 2 * GIB, "sampler": 0}]), file=daemon.process.stdin)
            daemon.process.communicate()
    assert daemon.process.returncode == 1
    command = ["report", "latest", "--format", "json", "--data-dir", tmp_path / "data"]
    incident = json.loads(subprocess.check_output([sys.executable, "-m", "oomwatch", *command], env=clean_env()))
    assert (incident["cause"], incident["phase"]) == ("fragmentation", "prefill")
    assert [request["id"] for request in incident["requests"]] == ["fatal"]
    assert incident["allocator"]["largest_free_block_bytes"] == 600 * MIB
