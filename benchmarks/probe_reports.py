"""Simulated reports of a busy server's probe, for the daemon's benchmarks."""

from oomwatch.records.launch import StartupMemory
from oomwatch.records.probe import ProbeStart, ProbeSteps
from oomwatch.records.step import Request, StepReading
from oomwatch.records.units import GIB, MIB


def probe_reports(workers, age, now, seconds, chance):
    """Each worker's report of the last `seconds`, with a burst every five minutes. Ranks name the same requests."""
    requests = [Request(f"{chance.getrandbits(240):060x}", chance.randrange(8192), 1, False) for _ in range(8)]
    sizes = {"prefill": chance.randrange(200 * MIB if age % 300 else 2 * GIB), "decode": chance.randrange(50 * MIB)}
    for worker in workers:
        if age % 3 == 1:
            yield ProbeStart(now, worker, StartupMemory(total_bytes=24 * GIB, activation_bytes=GIB))
        largest = [
            StepReading(now - seconds * chance.random(), 0.02, work, 1, 500, 16, 16, size, 0, 19 * GIB, requests)
            for work, size in sizes.items()
        ]
        prefill = seconds * chance.random()
        yield ProbeSteps(
            now, worker, now - seconds, 50, prefill, seconds - prefill, 19 * GIB, 20 * GIB, largest, 0, 900, 600
        )
