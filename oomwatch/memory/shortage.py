"""What ran short in a failure, and the figures that say by how much."""

from dataclasses import dataclass
from typing import Literal, get_args

from oomwatch.engine.frames import Work

# The model's checks. In `graph_estimate` vLLM captures graphs only to measure them.
# `provisional` is the first of the two checks of an extensible pool.
Step = Literal[
    "free_check",
    "weights",
    "profile",
    "graph_estimate",
    "provisional",
    "budget",
    "context",
    "state",
    "allocation",
    "graphs",
    "sampler",
    "serving",
    "demand",
]
STEPS: tuple[Step, ...] = get_args(Step)
# What no check of the model describes.
_OfTheGpu = Literal["neighbour", "fragments", "leak", "media", "decoders", "trainer"]
Unmodelled = Literal[_OfTheGpu, "requests", "swap", "pinned_swap", "host", "cpu_share", "shm", "probe"]


@dataclass(frozen=True, slots=True)
class Shortage:
    step: Step | Unmodelled
    # What the failed step of a running server was computing.
    work: Work | None = None
    # What was missing, where the error has no figures but the kind of failure suggests a size.
    missing_bytes: int | None = None
    # Where the evidence leaves several steps open: the words "if it failed ..." for this one.
    condition: str | None = None
