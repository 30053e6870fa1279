"""How long a running daemon takes to show each fault of a source as down, and its end as up again.

The GPUs and the metrics endpoint are stand-ins. Faults begin and end at random moments of the daemon's cycle, and the
slowest of the rounds is shown. Exits 1 if any takes over 5 s, or if shutting down waits for a hanging NVML.

Run from the repository's root: python -m benchmarks.fault_latency
"""

import argparse
import functools
import random
import sys
import tempfile
import time
from pathlib import Path

from oomwatch.records.units import GIB
from tests.support.daemon import Rig
from tests.support.gpus import DRIVER_MISMATCH
from tests.support.metrics_endpoint import FAULTS

LIMIT_SECONDS = 5


def faults_of(rig):
    """(source, name, how it begins, how it ends)."""
    yield "nvml", "hang", rig.gpus.hang, rig.gpus.recover
    yield "nvml", "lost GPU", functools.partial(rig.gpus.lose, 1), rig.gpus.recover
    yield "nvml", "mismatch", functools.partial(rig.gpus.fail, DRIVER_MISMATCH), rig.gpus.recover
    set_fault = functools.partial(setattr, rig.endpoint, "fault")
    for fault in FAULTS:
        yield "vllm_metrics", fault, functools.partial(set_fault, fault), functools.partial(set_fault, None)


def seconds_until(daemon, source, state, change, chance):
    time.sleep(chance.uniform(0, 2))
    change()
    began = time.monotonic()
    daemon.wait_source(source, state)
    return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, chance, latencies = parser.parse_args().rounds, random.Random(1), []
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder), gpu_count=8) as rig:
        rig.gpus.use(10 * GIB)
        rig.endpoint.start()
        daemon = rig.watch()
        print(f"{'source':14}{'fault':14}{'down after':>12}{'up after':>12}")
        for source, name, begin, end in faults_of(rig):
            daemon.wait_source(source, "up")
            downs, ups = [], []
            for _ in range(rounds):
                downs.append(seconds_until(daemon, source, "down", begin, chance))
                ups.append(seconds_until(daemon, source, "up", end, chance))
            print(f"{source:14}{name:14}{max(downs):10.1f} s{max(ups):10.1f} s", flush=True)
            latencies += downs + ups

        seconds_until(daemon, "nvml", "down", rig.gpus.hang, chance)
        began = time.monotonic()
        daemon.stop()
        latencies.append(time.monotonic() - began)
        print(f"shutdown while NVML hangs: {latencies[-1]:.1f} s")
    return int(max(latencies) > LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
