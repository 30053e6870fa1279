"""PyTorch fills a real GPU under `oomwatch watch`. It takes all the free memory of GPU 0 for a few seconds."""

import json
import subprocess
import sys
import time

import pytest

from oomwatch.records.units import MIB
from tests.support.daemon import Daemon, eventually
from tests.support.metrics_endpoint import MetricsEndpoint
from tests.support.real_gpu import REAL_GPU

pytestmark = REAL_GPU

# Each step ends with a line of figures, and waits to be told to go on.
WORKLOAD = """
import json, sys, torch

def pause():
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    uuid = str(torch.cuda.get_device_properties(0).uuid)
    print(json.dumps({"used": total - free, "total": total, "uuid": uuid}), flush=True)
    sys.stdin.readline()

def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")

held = [take(2**28)]
pause()
held.append(take(torch.cuda.mem_get_info()[0] // 2))
pause()
while True:
    held.append(take(2**28))
"""


def test_a_real_gpu_is_measured_as_cuda_sees_it_and_its_oom_is_reported(tmp_path):
    began, log = time.time(), tmp_path / "workload.log"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        open(log, "w") as errors,
        subprocess.Popen([sys.executable, "-c", WORKLOAD], stderr=errors, **pipes) as workload,
        MetricsEndpoint() as refusing,
    ):
        first = json.loads(workload.stdout.readline())
        arguments = ["watch", "--pid", workload.pid, "--log", log, "--vllm-url", refusing.url]
        with Daemon(tmp_path, [*arguments, "--listen", "127.0.0.1:0", "--data-dir", tmp_path / "data"]) as daemon:

            def our_gpu():
                gpus = [gpu["state"] for gpu in daemon.status()["gpus"]]
                return next((gpu for gpu in gpus if gpu["uuid"].endswith(first["uuid"])), None)

            daemon.wait_ready().wait_source("nvml", "up")
            gpu = eventually(our_gpu, "the GPU to be watched")
            assert gpu["total_bytes"] == pytest.approx(first["total"], abs=16 * MIB)
            assert gpu["used_bytes"] == pytest.approx(first["used"], abs=64 * MIB)
            # In a container the driver may give PIDs that can't be placed, but never ours as a neighbour's.
            assert gpu["vllm_bytes"] is None or gpu["vllm_bytes"] >= 256 * MIB

            print(file=workload.stdin, flush=True)
            second = json.loads(workload.stdout.readline())

            def has_peak():
                peaks = [peak for peak in daemon.timeline(began)["peaks"] if peak["memory"] == "gpu"]
                return any(abs(peak["used_bytes"] - second["used"]) < 64 * MIB for peak in peaks)

            eventually(has_peak, "the rise to be a peak")
            print(file=workload.stdin, flush=True)
            assert workload.wait(120) == 1

            (incident,) = daemon.wait_incidents()
            assert incident["fatal"] and incident["cause"] not in ("killed", "not_memory", "host_memory")
            assert any("CUDA out of memory" in evidence["text"] for evidence in incident["evidence"])
            assert incident["ledger"]["total_bytes"] == pytest.approx(first["total"], abs=16 * MIB)
