"""What `oomwatch watch` costs and catches on a real GPU, which nothing else may use.

    python -m benchmarks.real_gpu [--spikes 60] [--pairs 5]

It needs PyTorch and nvitop-exporter beside oomwatch. PyTorch stands in for vLLM, and the scrapes are recorded ones.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from benchmarks.overhead import EXPORTER
from benchmarks.surroundings import cpu_seconds, real_scrapes
from oomwatch.records.units import GIB, MIB
from oomwatch.sources.nvml.driver import Driver
from tests.support import vllm_log
from tests.support.daemon import Daemon
from tests.support.metrics_endpoint import MetricsEndpoint
from tests.support.real_vllm import free_port

LOAD_SECONDS = 1.5


@functools.cache
def loads():
    """Return work that is bound by the GPU, by the host, and by the driver's lock, which NVML takes too."""
    import torch

    large, small = (torch.randn(size, size, dtype=torch.bfloat16, device="cuda") for size in (8192, 64))

    def launch():
        for _ in range(200):
            small.mul_(1)

    def allocate():
        torch.empty(GIB, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()

    launch()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch()
    return {"products": lambda: large @ large, "launches": launch, "graph replays": graph.replay, "mallocs": allocate}


def load_names():
    return list(loads())


def rate(name, seconds=LOAD_SECONDS):
    import torch

    work, count, began = loads()[name], 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        work()
        torch.cuda.synchronize()
        count += 1
    return count / elapsed


def spike(size):
    """Hold that much for 50 ms, and return the GPU's use meanwhile."""
    import torch

    held = torch.empty(size, dtype=torch.uint8, device="cuda")
    began, (free, total) = time.perf_counter(), torch.cuda.mem_get_info()
    time.sleep(max(0, began + 0.05 - time.perf_counter()))
    del held
    torch.cuda.empty_cache()
    return total - free


@contextlib.contextmanager
def watching(pid):
    with tempfile.TemporaryDirectory() as name, MetricsEndpoint() as endpoint:
        folder = Path(name)
        (folder / "log").write_text(vllm_log.start_up() + vllm_log.ready())
        endpoint.text = real_scrapes()[0]
        endpoint.start()
        arguments = ["watch", "--pid", pid, "--log", folder / "log", "--vllm-url", endpoint.url]
        with Daemon(folder, [*arguments, "--listen", "127.0.0.1:0", "--data-dir", folder / "data"]) as daemon:
            daemon.wait_ready().wait_source("nvml", "up")
            yield daemon, endpoint


def time_nvml(worker):
    driver = Driver()
    (device,) = driver.devices(0)
    print(f"{device.name}, driver {driver.version}")
    calls = {
        "memory": device.sample,
        "processes": functools.partial(device.holders, "Compute"),
        "utilization": device.utilization,
        "Xids": lambda: list(driver.xids()),
    }
    for name in [None, *worker.submit(load_names).result()]:
        load = worker.submit(rate, name, 3) if name else worker.submit(time.sleep, 3)
        times = {call: [] for call in calls}
        while not load.done():
            for call, function in calls.items():
                began = time.perf_counter()
                function()
                times[call].append((time.perf_counter() - began) * 1e6)
                time.sleep(0.005)
        load.result()
        figures = (f"{call} {statistics.median(each):.0f} ({max(each):.0f})" for call, each in times.items())
        print(f"NVML's median (worst) µs, {name or 'idle'}: {', '.join(figures)}")
    driver.close()


def catch_spikes(worker, pid, count):
    scrapes, chance, heights = real_scrapes(), random.Random(1), []
    address = ["--hostname", "127.0.0.1", "--bind-address", "127.0.0.1", "--port", str(free_port())]
    exporter = [sys.executable, "-c", EXPORTER, *address, "--interval", "0.25"]
    with watching(pid) as (daemon, endpoint), subprocess.Popen(exporter, stderr=subprocess.DEVNULL) as peer:
        try:
            time.sleep(3)
            assert peer.poll() is None, "install nvitop-exporter"
            pids, began = (daemon.process.pid, peer.pid), time.time()
            before = [cpu_seconds(each) for each in pids]
            for number in range(count):
                endpoint.text = scrapes[number * 5 % len(scrapes)]
                heights.append(worker.submit(spike, GIB + number * 64 * MIB).result())
                time.sleep(chance.uniform(1, 2))
            ours, theirs = (cpu_seconds(each) - was for each, was in zip(pids, before, strict=True))
            seconds = time.time() - began
        finally:
            peer.kill()
        resident = psutil.Process(daemon.process.pid).memory_info().rss
        time.sleep(2)
        peaks = [peak["used_bytes"] for peak in daemon.timeline(began)["peaks"]]
    caught = sum(any(abs(peak - height) < 16 * MIB for peak in peaks) for height in heights)
    print(f"{ours / seconds:.2%} of a core against nvitop-exporter's {theirs / seconds:.2%}: {ours / theirs:.2f}")
    print(f"resident: {resident / MIB:.0f} MiB; 50 ms spikes caught: {caught} of {count}")


def compare_rates(worker, pid, pairs):
    ratios = {name: [] for name in worker.submit(load_names).result()}
    for _ in range(pairs):
        alone = {name: worker.submit(rate, name).result() for name in ratios}
        with watching(pid):
            for name, each in ratios.items():
                each.append(worker.submit(rate, name).result() / alone[name])
    for name, each in ratios.items():
        print(f"{name}, watched / alone: median {statistics.median(each):.3f}, {min(each):.3f} to {max(each):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--spikes", type=int, default=60)
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        pid = worker.submit(os.getpid).result()
        time_nvml(worker)
        catch_spikes(worker, pid, arguments.spikes)
        compare_rates(worker, pid, arguments.pairs)


if __name__ == "__main__":
    main()
