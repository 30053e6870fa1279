"""How a server was started, and what it measured while starting."""

from dataclasses import dataclass, field
from typing import Literal

# The value of a flag that the log shows in a form that can't be typed, such as an object's repr.
UNREADABLE = "<unreadable>"
# What stands in a secret's place.
REDACTED = "REDACTED"


@dataclass(frozen=True, slots=True)
class ContainerCommand:
    """What starts a container on Kubernetes, as its manifest spells it. In a fix, only what changes."""

    command: list[str] | None = None
    args: list[str] | None = None
    # Variables to set, or with None to remove.
    env: dict[str, str | None] = field(default_factory=dict)
    # How many GPUs it must ask for.
    gpus: int | None = None


@dataclass(slots=True)
class Launch:
    """Everything here is already free of secrets.

    Flag names are canonical (`--tensor-parallel-size`, never `-tp` or underscores). Values are text as they would be
    typed; a switch is "true" or "false".
    """

    version: str | None = None
    engine: Literal["V0", "V1"] | None = None
    platform: Literal["cuda", "rocm", "cpu"] | None = None
    model: str | None = None
    architecture: str | None = None
    # The command's words, where it was seen.
    argv: list[str] | None = None
    # The same as shell text, where it was pasted: its variables and `~` are still to be expanded.
    typed: str | None = None
    # What the user set. `flags_complete`: a whole command or argument line was seen, so the rest are defaults.
    flags: dict[str, str] = field(default_factory=dict)
    flags_complete: bool = False
    # Values that vLLM reported as being in effect, under their flags' names. They win over `flags`.
    resolved: dict[str, str] = field(default_factory=dict)
    # Only variables that bear on memory or devices.
    env: dict[str, str] = field(default_factory=dict)
    # A program made the engine with `LLM(...)`, which has other defaults and no command line.
    embedded: bool = False
    container: ContainerCommand | None = None


@dataclass(slots=True)
class StartupMemory:
    """Figures that vLLM printed for one GPU: the tightest, where ranks differ. Nothing here is derived."""

    gpu: int | None = None
    total_bytes: int | None = None
    # Free at vLLM's first look: after the CUDA and NCCL context, before the weights.
    free_at_start_bytes: int | None = None
    weights_bytes: int | None = None
    non_torch_bytes: int | None = None
    # The profiled peak, without the CUDA graph estimate that some versions add to it.
    activation_bytes: int | None = None
    cuda_graph_estimate_bytes: int | None = None
    cuda_graph_bytes: int | None = None
    # Negative where the budget was overdrawn. An extensible pool's is provisional until `pool_committed`.
    kv_pool_bytes: int | None = None
    kv_tokens: int | None = None
    kv_blocks: int | None = None
    max_concurrency: float | None = None
    # The budget: the utilization's share of the total.
    requested_bytes: int | None = None
    # An extensible pool was sized again after the warm-up. The figures below are known only then.
    pool_committed: bool = False
    # What `kv_pool_bytes` was before.
    provisional_pool_bytes: int | None = None
    # Kept free for transient activations.
    transient_bytes: int | None = None
