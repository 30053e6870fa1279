"""The daemon's resident memory and disk use over a simulated week with eight GPUs.

    python -m benchmarks.week [--days 7]

Simulated observations go through the real analysis, store, notifier and HTTP server on a made-up clock. The server
is busy throughout, exhausts its pool every hour, and dies and restarts every six. Its eight workers have the probe.
"""

import argparse
import os
import random
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

from benchmarks.probe_reports import probe_reports
from oomwatch.daemon import service, slot
from oomwatch.daemon.monitor import Monitor
from oomwatch.daemon.place import Place
from oomwatch.daemon.settings import Settings
from oomwatch.records import observation as seen
from oomwatch.records.machine import GpuState, HostState
from oomwatch.records.probe import Worker
from oomwatch.records.units import GIB, MIB
from oomwatch.server.listener import bind
from tests.support import vllm_log

GPUS, HOUR, LIFE = 8, 3600, 6 * 3600
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class MadeUpClock:
    skew = 0

    def __init__(self, now):
        self.time = now

    def now(self):
        return self.time

    def follow_wall(self):
        return False


def observations(second, now, chance):
    pid, age = 100 + second // LIFE, second % LIFE
    clock = time.strftime("%H:%M:%S", time.gmtime(second))
    used = [(20 * GIB + chance.randrange(30) * 2 * MIB) if age else 0 for _ in range(GPUS)]
    yield seen.GpuSurvey(now, [GpuState(n, f"GPU-{n}", "A10", 24 * GIB, u, u, 0, 0) for n, u in enumerate(used)])
    yield seen.ProcessSurvey(now, pid, age, host=HostState(tree_bytes=4 * GIB + chance.randrange(100) * MIB))
    if age == 0:
        yield seen.LogChunk(now, (vllm_log.start_up(pid, clock) + vllm_log.ready(pid, clock)).encode())
    elif age == LIFE - 5:
        yield seen.LogChunk(now, vllm_log.prefill_oom(pid, clock).encode())
    elif age < LIFE - 5:
        crowded, prompted = 600 < age % HOUR < 700, age // 3 * 900
        usage = chance.uniform(0.92, 1) if crowded else chance.uniform(0.3, 0.5)
        engine = seen.EngineMetrics("0", 20, 9 * crowded, usage, prompted, None, age * 600, prompted, 0, 0, age)
        yield seen.Scrape(now, [engine], started=pid)
        workers = [Worker(100 * pid + rank, rank, 0, rank, f"GPU-{rank}") for rank in range(GPUS)]
        yield from probe_reports(workers, age, now, 1, chance)
        if age % 10 == 0:
            yield seen.LogChunk(now, vllm_log.stats(20, 0, 40.0).encode(), cursor=str(second))
        if age % 30 == 0:
            gpu = chance.randrange(GPUS)
            yield seen.GpuUse(now + 0.1, f"GPU-{gpu}", 21 * GIB)
            yield seen.GpuUse(now + 0.15, f"GPU-{gpu}", used[gpu])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--days", type=int, default=7)
    service.prepare_process()
    days, chance = parser.parse_args().days, random.Random(1)
    clock, residents = MadeUpClock(int(time.time()) - days * 86400), []
    with tempfile.TemporaryDirectory() as folder, bind("127.0.0.1:0") as listener, open(os.devnull, "w") as nowhere:
        settings = Settings("", folder)
        place = Place(settings)
        with (
            slot.open_store(settings) as store,
            service.notifying(settings, store, place, nowhere, lines=False) as notifier,
        ):
            monitor = Monitor(store, notifier.publish, clock, place)
            with service.serving(monitor, listener, token=None):
                for second in range(days * 86400):
                    clock.time += 1
                    for observation in observations(second, clock.time - 0.5, chance):
                        monitor.inbox.put(observation)
                    monitor.step(clock.time)
                    if second % HOUR == 0:
                        for path in ("metrics", "", f"api/v1/timeline?start=0&end={clock.time}"):
                            LOOPBACK.open(service.address_of(listener) + path).read()
                    if (second + 1) % 86400 == 0:
                        residents.append(psutil.Process().memory_info().rss / MIB)
                        disk = sum(path.stat().st_size for path in Path(folder).rglob("*")) / MIB
                        incidents = sum(count.count for count in monitor.snapshot().incident_counts)
                        print(f"day {len(residents)}: {residents[-1]:.1f} MiB resident, {disk:.0f} on disk", end="")
                        print(f", {incidents} incidents", flush=True)
    print(f"last day against first: {residents[-1] / residents[0]:.2f}")


if __name__ == "__main__":
    main()
