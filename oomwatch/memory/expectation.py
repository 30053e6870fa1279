"""What the planner expects of this server, for figures that the log never got to print."""

from collections.abc import Sequence

from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.model import Rank, estimate_model
from oomwatch.memory.setup import Setup
from oomwatch.records.incident import Change
from oomwatch.records.machine import GpuState


def expected(ctx: FailureContext, changes: Sequence[Change] = ()) -> Rank | None:
    """The tightest GPU after these changes. None without the model's shape, the whole command and the GPU's size."""
    shape = ctx.case.shape
    if shape is None or not ctx.total or not ctx.launch.flags_complete:
        return None
    name = ctx.gpu.name if ctx.gpu else None
    gpu = GpuState(0, name=name, total_bytes=ctx.total, other_bytes=ctx.ledger.other_processes_bytes)
    return estimate_model(Setup(ctx.launch, shape, gpu).changed(list(changes))).tightest
