"""Where one GPU's memory went."""

from dataclasses import dataclass, field

from oomwatch.records.vocabulary import Basis, Phase

LEDGER_PARTS = (
    "weights_bytes",
    "kv_pool_bytes",
    "cuda_graph_bytes",
    "context_bytes",
    "non_torch_bytes",
    "activation_bytes",
    "other_processes_bytes",
    "unattributed_bytes",
    "headroom_bytes",
)


@dataclass(slots=True)
class Ledger:
    """For the tightest GPU. Where `total_bytes` is known, the known parts add up to it."""

    gpu: int | None = None
    uuid: str | None = None
    total_bytes: int | None = None
    weights_bytes: int | None = None
    kv_pool_bytes: int | None = None
    cuda_graph_bytes: int | None = None
    # CUDA and NCCL, before the weights.
    context_bytes: int | None = None
    non_torch_bytes: int | None = None
    # The profiled peak, or what the worst step took where that is more.
    activation_bytes: int | None = None
    other_processes_bytes: int | None = None
    unattributed_bytes: int | None = None
    # What is left at the worst peak so far.
    headroom_bytes: int | None = None
    kv_tokens: int | None = None
    # By field name, for each known figure.
    basis: dict[str, Basis] = field(default_factory=dict)
    # By field name, why a figure is unknown.
    unknown: dict[str, str] = field(default_factory=dict)
    # Where `activation_bytes` is a step's: its phase, and the profiled peak that it passed.
    activation_phase: Phase | None = None
    profiled_bytes: int | None = None
