"""A simulated server with the probe. Every figure is made up."""

from oomwatch.records.launch import StartupMemory
from oomwatch.records.probe import ProbeOom, ProbeStart, ProbeSteps, Worker
from oomwatch.records.step import Request, StepReading
from oomwatch.records.units import GIB, MIB
from tests.support.analysis import Scripted

WORKER = Worker(11, uuid="GPU-0")
MEMORY = StartupMemory(0, 24 * GIB, 23 * GIB, 8 * GIB, 100 * MIB, GIB, kv_pool_bytes=10 * GIB)
RESIDENT = 18 * GIB


def reading(time, mib, work="prefill", name="request", seconds=0.05):
    tokens = {"decode_tokens": 16} if work == "decode" else {"prefill_tokens": 500}
    return StepReading(time, seconds, work, forward_bytes=mib * MIB, requests=[Request(name)], **tokens)


def steps(time, *largest, worker=WORKER, prefill=0.2, decode=0.8, seconds=1, **figures):
    figures = {
        "resident_bytes": RESIDENT,
        "reserved_bytes": 19 * GIB,
        "prefill_tokens": 300,
        "decode_tokens": 900,
    } | figures
    return ProbeSteps(time, worker, time - seconds, 50, prefill, decode, largest=list(largest), **figures)


def oom(time, worker=WORKER, message="CUDA out of memory. Tried to allocate 4.00 GiB."):
    return ProbeOom(time, worker, reading(time - 0.3, 900, "logprobs", "fatal", 0.3), message, 4 * GIB + 1, GIB)


class Probed(Scripted):
    """Each worker repeats its start every second once it has `warmed_up`. Empty `workers` to silence the probe."""

    def __init__(self, *workers):
        super().__init__()
        self.workers, self.warmed_up = dict.fromkeys(workers or [WORKER], MEMORY), False

    def serve(self, **how):
        super().serve(**how)
        self.warmed_up = True
        return self.second()

    def work(self, count=1, mib=20, kind="prefill", name="request", **figures):
        """Let busy seconds pass, each with a largest step of `mib` in its middle. The metrics call them all prefill."""
        for _ in range(count):
            self.second(**({"running": 16, "prompt_tokens": 5000, "generation_tokens": 900} if self.metrics else {}))
            largest = [reading(self.time - 0.7, 10, "decode"), reading(self.time - 0.5, mib, kind, name)]
            for worker in self.workers:
                self.observe(steps(self.time, *largest, worker=worker, **figures))
        return self

    def _polls(self, time):
        yield from super()._polls(time)
        if self.warmed_up and self.server:
            yield from (ProbeStart(time, worker, memory) for worker, memory in self.workers.items())
