"""The failure that the probe's OOM makes where the log has none."""

from oomwatch.engine.logs.allocation import read_allocation
from oomwatch.engine.logs.line import quote
from oomwatch.engine.logs.phrases import squeeze
from oomwatch.records.failure import Allocation, Evidence, Failure
from oomwatch.records.probe import ProbeOom


def key_of(oom: ProbeOom) -> str:
    return f"probe {oom.worker.pid} {oom.time:.3f}"


def failure_of_oom(oom: ProbeOom, fatal: bool) -> Failure:
    message = quote(oom.message) or "A step ran out of GPU memory"
    allocation = read_allocation(squeeze(oom.message)) or Allocation()
    allocation.gpu = oom.worker.device
    # The message rounds these two.
    allocation.requested_bytes = oom.requested_bytes or allocation.requested_bytes
    allocation.free_bytes = allocation.free_bytes if oom.free_bytes is None else oom.free_bytes
    return Failure(
        "gpu_allocation",
        message,
        key=key_of(oom),
        fatal=fatal,
        time=oom.time,
        end=oom.time,
        serving=True,
        gpus=[oom.worker.device],
        allocation=allocation,
        evidence=[Evidence("probe", None, message)],
    )
