"""CPU and memory of `oomwatch watch` beside nvitop-exporter at its fastest, and the 50 ms spikes that it catches.

    python -m benchmarks.overhead PYTHON_WITH_NVITOP_EXPORTER [--gpus 8] [--probe]

Both read the same stand-in GPUs in one run, so time in a real driver is left out. With --probe, a stand-in
worker on each GPU also sends what the probe of a busy server does.
"""

import argparse
import contextlib
import itertools
import json
import random
import socket
import subprocess
import threading
import time

import psutil

from benchmarks.probe_reports import probe_reports
from benchmarks.surroundings import cpu_seconds, real_scrapes, watched_server
from oomwatch.records.codec import to_json
from oomwatch.records.probe import ProbeStart, Worker
from oomwatch.records.units import GIB, MIB
from tests.support.real_vllm import free_port

SPIKES = 60
# Left alone, the exporter opens a socket to a private address to guess its own.
EXPORTER = "from nvitop_exporter import cli; cli.get_ip_address = lambda: '127.0.0.1'; cli.main()"


def send_reports(rig, daemon):
    """Twice a second for the first rank and once for each other, as the probe does, until the daemon ends."""
    states, chance = [gpu["state"] for gpu in daemon.status()["gpus"]], random.Random(2)
    links = {
        Worker(100 + rank, rank, 0, rank, state["uuid"]): socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for rank, state in enumerate(states)
    }
    for link in links.values():
        link.connect(str(rig.folder / "probe.sock"))
    first, *others = links
    with contextlib.suppress(ConnectionError):
        for tick in itertools.count():
            reports = [*probe_reports([first], tick / 2, time.monotonic(), 0.5, chance)]
            reports += probe_reports(others if tick % 2 == 0 else [], tick / 2, time.monotonic(), 1, chance)
            for report in reports:
                kind = "start" if isinstance(report, ProbeStart) else "steps"
                links[report.worker].send(json.dumps({"kind": kind, **to_json(report)}).encode())
            time.sleep(0.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python")
    parser.add_argument("--gpus", type=int, default=8)
    parser.add_argument("--probe", action="store_true")
    arguments, scrapes, chance = parser.parse_args(), real_scrapes(), random.Random(1)
    heights = [17 * GIB + spike * 64 * MIB for spike in range(SPIKES)]
    with watched_server(arguments.gpus, arguments.probe) as (rig, daemon):
        if arguments.probe:
            daemon.wait_source("probe", "waiting")
            threading.Thread(target=send_reports, args=(rig, daemon), daemon=True).start()
            daemon.wait_source("probe", "up")
        address = ["--hostname", "127.0.0.1", "--bind-address", "127.0.0.1", "--port", str(free_port())]
        command = [arguments.python, "-c", EXPORTER, *address, "--interval", "0.25"]
        with subprocess.Popen(command, env=rig.gpus.env, stderr=subprocess.DEVNULL) as peer:
            try:
                time.sleep(3)
                pids, began = (daemon.process.pid, peer.pid), time.time()
                before = [cpu_seconds(pid) for pid in pids]
                for spike, height in enumerate(heights):
                    rig.endpoint.text = scrapes[spike * 5]
                    rig.gpus.use(height, gpu=spike % arguments.gpus)
                    time.sleep(0.05)
                    rig.gpus.use(16 * GIB)
                    time.sleep(chance.uniform(1, 2))
                ours, theirs = (cpu_seconds(pid) - was for pid, was in zip(pids, before, strict=True))
                seconds = time.time() - began
            finally:
                peer.kill()
        resident = psutil.Process(daemon.process.pid).memory_info().rss
        time.sleep(2)
        caught = set(heights) & {peak["used_bytes"] for peak in daemon.timeline(began)["peaks"]}
    print(f"{arguments.gpus} GPUs: {ours / seconds:.2%} of a core against {theirs / seconds:.2%}: {ours / theirs:.2f}")
    print(f"resident: {resident / MIB:.0f} MiB; 50 ms spikes caught: {len(caught)} of {SPIKES}")


if __name__ == "__main__":
    main()
