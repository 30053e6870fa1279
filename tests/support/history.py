"""Constructed history for a store, and disks that refuse it. None of the figures is a measurement."""

import os
import random
import resource
from contextlib import contextmanager

from oomwatch.records.batch import Batch
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.start import Start, WorstPeak
from oomwatch.records.step import Request, Step
from oomwatch.records.timeline import GpuSample, Peak, PhaseSpan, Sample, Trace
from oomwatch.records.units import GIB, MIB

# A multiple of every step that the store keeps.
START = 1_780_000_200
NOBODY = 65534


def uuid(gpu):
    return f"GPU-{gpu:08x}-7c1e-4b5a-9d03-5f2a61c8e4b7"


def kept_start(number, version="0.19.0", **changes):
    flags = {"--max-model-len": "8192"}
    fields = {
        "time": START + 100 * number,
        "served": True,
        "outcome": "stopped",
        "end": START + 100 * number + 90,
        "ledger": Ledger(0, total_bytes=24 * GIB, kv_pool_bytes=6 * GIB, headroom_bytes=2 * GIB),
        "worst_peak": WorstPeak(22 * GIB, START + 100 * number + 50, "prefill"),
        "launch": Launch(version, model="example/model", flags=flags),
    }
    return Start(f"s{number}", number, version=version, flags=flags, **fields | changes)


def sample(second, gpus=1, phase=None):
    """The same for the same second. Every figure changes every second, and no two GPUs agree."""
    draw = random.Random(second)
    readings = []
    for gpu in range(gpus):
        least = 70 * GIB + draw.randrange(2048) * 2 * MIB
        most = least + draw.randrange(512) * 2 * MIB
        readings.append(GpuSample(gpu, uuid(gpu), least, most, 80 * GIB, draw.randrange(512) * 2 * MIB))
    return Sample(
        time=second,
        phase=phase or ("prefill", "decode")[second % 2],
        prefill_share=draw.random(),
        kv_usage=draw.random(),
        running=draw.randrange(256),
        waiting=draw.randrange(64),
        host_bytes=20 * GIB + draw.randrange(2**18) * 4096,
        host_limit_bytes=64 * GIB,
        weights_bytes=16 * GIB,
        kv_pool_bytes=50 * GIB,
        gpus=readings,
        prefill_seconds=draw.randrange(500) / 1000,
        decode_seconds=draw.randrange(500) / 1000,
    )


def step(second, phase, gpus=1):
    """The same for the same second and phase. It has eight requests, with ids of 60 random characters."""
    draw = random.Random(f"{second}{phase}")
    requests = [
        Request(f"{draw.getrandbits(240):060x}", draw.randrange(8192), draw.randrange(8192), phase == "prefill")
        for _ in range(8)
    ]
    gpu, tokens = draw.randrange(gpus), (draw.randrange(8192), draw.randrange(256))
    time, size = second + draw.random(), draw.randrange(2**32)
    return Step(time, gpu, phase, *tokens, size, requests, uuid(gpu), gpu, draw.random(), phase)


def busy(first, last, gpus=1, peak_every=1, trace_every=None, probed=False):
    """A server that changes phase every second."""
    batch = Batch(samples=[sample(second, gpus) for second in range(first, last)])
    for one in batch.samples:
        batch.phases.append(PhaseSpan(one.time, one.time + 1, one.phase))
        gpu = one.gpus[one.time % gpus]
        if one.time % peak_every == 0:
            rise = gpu.max_bytes - gpu.min_bytes
            batch.peaks.append(Peak(one.time + 0.5, "gpu", one.phase, "high", gpu.gpu, gpu.uuid, gpu.max_bytes, rise))
        if probed:
            batch.steps += [step(one.time, phase, gpus) for phase in ("prefill", "decode")]
        if trace_every and one.time % trace_every == 0:
            draw = random.Random(one.time)
            points = [(one.time + (tick + draw.random()) / 50, draw.randrange(gpu.max_bytes)) for tick in range(50)]
            batch.traces.append(Trace(gpu.gpu, gpu.uuid, points))
    return batch


def record(store, first, last, seconds_at_once=60, **shape):
    for second in range(first, last, seconds_at_once):
        store.write(busy(second, min(second + seconds_at_once, last), **shape))


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@contextmanager
def refusing_writes():
    """The kernel fails every write of this process to a file, for root too."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def without_write_access(folder):
    """Root ignores modes, so it becomes somebody else meanwhile. That user must be able to reach `folder`."""
    paths = [folder, *folder.rglob("*")]
    root = os.geteuid() == 0
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    if root:
        os.seteuid(NOBODY)
    try:
        yield
    finally:
        if root:
            os.seteuid(0)
        for path in paths:
            path.chmod(0o755 if path.is_dir() else 0o644)
