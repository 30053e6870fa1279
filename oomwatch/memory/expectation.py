"""What the planner expects of this server, for figures that the log never got to print."""

from collections.abc import Sequence

from oomwatch.memory.failure_context import Scene
from oomwatch.memory.model import Rank, estimate_outlook
from oomwatch.memory.setup import Setup
from oomwatch.records.incident import Change
from oomwatch.records.machine import GpuState


def expected(scene: Scene, changes: Sequence[Change] = ()) -> Rank | None:
    """The tightest GPU after these changes. None without the model's shape, the whole command and the GPU's size."""
    shape = scene.case.shape
    if shape is None or not scene.total or not scene.launch.flags_complete:
        return None
    name = scene.gpu.name if scene.gpu else None
    gpu = GpuState(0, name=name, total_bytes=scene.total, other_bytes=scene.ledger.other_processes_bytes)
    return estimate_outlook(Setup(scene.launch, shape, gpu).changed(list(changes))).tightest
