"""A week's timeline against an hour's, on a full store with eight GPUs, while the writing goes on.

The history is constructed and far busier than a real server's: every figure of every GPU and the phase change every
second, with a peak every second and a 50-point trace every ten. Each second has two steps, and each step has eight
requests with ids of 60 random characters. Exits 1 if the week takes more than five times as long as the hour, if the
folder ever outgrows its limit, or if a sample of the week is missing.

Run from the repository's root: python -m benchmarks.timeline_speed
"""

import argparse
import json
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import urllib3

from oomwatch.records.snapshot import Snapshot
from oomwatch.records.units import MIB
from oomwatch.server.app import create_app
from oomwatch.server.listener import HttpServer, bind
from oomwatch.store.store import Store
from tests.support.history import START, busy, folder_bytes

MAX_RATIO = 5
SHAPE = {"gpus": 8, "trace_every": 10, "probed": True}


class Recorder:
    """Stands in for the daemon: one batch for each second, with the pruning that it does every minute."""

    def __init__(self, store):
        self.store = store
        self.second = START
        self.most_bytes = 0
        self.write_seconds = []
        self.cpu_seconds = []

    def snapshot(self):
        return Snapshot(self.second, provenance="simulated")

    def record(self, seconds):
        batch = busy(self.second, self.second + seconds, **SHAPE)
        self.second += seconds
        began, cpu = time.perf_counter(), time.thread_time()
        self.store.write(batch)
        if self.second % 60 == 0:
            self.store.prune(self.second)
        self.write_seconds.append(time.perf_counter() - began)
        self.cpu_seconds.append(time.thread_time() - cpu)
        self.most_bytes = max(self.most_bytes, folder_bytes(self.store.data_dir))

    def record_until(self, done):
        """Twenty times as fast as the daemon, so that many writes meet a read."""
        self.write_seconds, self.cpu_seconds = [], []
        while not done():
            self.record(1)
            time.sleep(0.05)


def time_timelines(recorder, url, rounds):
    """Alternating, through HTTP. The pause lets the server's own pacing of greedy clients stay out of the figures."""
    seconds = {3600: [], 7 * 86400: []}
    for _ in range(rounds):
        for length, taken in seconds.items():
            began = time.perf_counter()
            address = f"{url}/api/v1/timeline?start={recorder.second - length}"
            response = urllib3.request("GET", address, headers={"Accept-Encoding": "gzip"}, timeout=60)
            taken.append(time.perf_counter() - began)
            assert response.status == 200 and len(json.loads(response.data)["samples"]) > 100
            time.sleep(5 * taken[-1])
    return [statistics.median(taken) for taken in seconds.values()]


def describe_writes(label, recorder):
    waits, cpu = recorder.write_seconds, statistics.mean(recorder.cpu_seconds)
    print(f"{len(waits)} writes {label}: mean CPU {cpu * 1e3:.2f} ms,", end=" ")
    print(f"median wait {statistics.median(waits) * 1e3:.2f} ms, longest {max(waits) * 1e3:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--days", type=float, default=7)
    parser.add_argument("--retention-mib", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    limit, length = arguments.retention_mib * MIB, int(arguments.days * 1440) * 60

    with tempfile.TemporaryDirectory() as name, Store.open(Path(name), length, limit) as store:
        recorder = Recorder(store)
        # An hour more than is kept, so that expiry is at work too.
        while recorder.second < START + length + 3600:
            recorder.record(60)
        oldest = store.timeline(0, recorder.second).samples[0].time
        kept_days = (recorder.second - oldest) / 86400
        minutes = range(recorder.second - length, recorder.second, 600)
        detailed = next(minute for minute in minutes if len(store.timeline(minute, minute + 59.99).steps) > 2)
        print(f"each second's steps are kept for {(recorder.second - detailed) / 3600:.1f} hours, then each minute's")
        recorder.record_until(lambda: len(recorder.write_seconds) == 240)
        describe_writes("alone", recorder)

        sock = bind("127.0.0.1:0")
        server, finished = HttpServer(create_app(recorder), sock), threading.Event()
        server.start()
        writer = threading.Thread(target=recorder.record_until, args=(finished.is_set,))
        writer.start()
        try:
            hour, week = time_timelines(recorder, f"http://127.0.0.1:{sock.getsockname()[1]}", arguments.rounds)
        finally:
            finished.set()
            writer.join()
            server.stop()
        describe_writes("beside the reads", recorder)

    print(
        f"timeline: hour {hour * 1e3:.0f} ms, week {week * 1e3:.0f} ms, ratio {week / hour:.2f} (at most {MAX_RATIO})"
    )
    print(f"disk: at most {recorder.most_bytes / MIB:.1f} of {arguments.retention_mib} MiB, for {kept_days:.2f} days")
    return week > MAX_RATIO * hour or recorder.most_bytes > limit or recorder.second - oldest < length


if __name__ == "__main__":
    sys.exit(main())
