"""A ledger as rows and sentences, for every format."""

from dataclasses import dataclass

from oomwatch.records.launch import Launch
from oomwatch.records.ledger import LEDGER_PARTS, Ledger
from oomwatch.records.units import MIB
from oomwatch.report.wording import size

_PARTS = {
    "weights_bytes": ("Weights", "the model itself"),
    "kv_pool_bytes": ("KV pool", "set aside at start-up"),
    "cuda_graph_bytes": ("CUDA graphs", "captured at start-up"),
    "context_bytes": ("CUDA context", "with NCCL, before the weights"),
    "non_torch_bytes": ("Non-PyTorch", "kernels and libraries"),
    "activation_bytes": ("Activations", "the profiled peak"),
    "other_processes_bytes": ("Other processes", "not part of this server"),
    "unattributed_bytes": ("Unattributed", "not in any figure above"),
    "headroom_bytes": ("Headroom", "left at the worst peak"),
}
_POOL_FLAGS = ("--num-gpu-blocks-override", "--kv-cache-memory-bytes")


@dataclass(frozen=True, slots=True)
class LedgerRow:
    # The ledger's field without `_bytes`.
    key: str
    label: str
    meaning: str
    size_bytes: int
    # Of the GPU; None where its total is unknown.
    share: float | None
    basis: str
    # Its place in the bar, from 0 to 1. An overdrawn figure has no width.
    offset: float
    width: float


def ledger_rows(ledger: Ledger) -> list[LedgerRow]:
    known: dict[str, int] = {part: getattr(ledger, part) for part in LEDGER_PARTS if getattr(ledger, part) is not None}
    # These two are remainders of rounded figures, so a sliver of either is no finding.
    for part in ("other_processes_bytes", "unattributed_bytes"):
        if abs(known.get(part, MIB)) < MIB:
            del known[part]
    # One part of an unknown whole would fill the bar, and seem to be everything.
    has_bar = bool(ledger.total_bytes) or len(known) > 1
    whole = max(sum(max(value, 0) for value in known.values()), ledger.total_bytes or 0, 1)
    rows, offset = [], 0.0
    for part, value in known.items():
        label, meaning = _PARTS[part]
        if value < 0:
            meaning = "short by this much" if part != "unattributed_bytes" else "the figures above overlap"
        elif part == "kv_pool_bytes" and ledger.kv_tokens:
            meaning = f"room for {ledger.kv_tokens:,} tokens"
        elif part == "activation_bytes" and ledger.activation_phase:
            meaning = f"the worst {ledger.activation_phase} step"
        share = value / ledger.total_bytes if ledger.total_bytes else None
        width = max(value, 0) / whole if has_bar else 0
        key = part.removesuffix("_bytes")
        rows.append(LedgerRow(key, label, meaning, value, share, ledger.basis.get(part, ""), offset, width))
        offset += width
    return rows


def ledger_scope(ledger: Ledger) -> str:
    """'GPU 0, 79.2 GiB'."""
    total = size(ledger.total_bytes) if ledger.total_bytes else "only the known parts"
    return total if ledger.gpu is None else f"GPU {ledger.gpu}, {total}"


def ledger_unknowns(ledger: Ledger) -> list[str]:
    """One line per reason, naming the figures that it keeps unknown."""
    labels = {"total_bytes": "Total"} | {part: label for part, (label, _) in _PARTS.items()}
    by_reason: dict[str, list[str]] = {}
    for part, label in labels.items():
        if getattr(ledger, part) is None and part in ledger.unknown:
            by_reason.setdefault(ledger.unknown[part], []).append(label)
    return [f"{', '.join(names)} unknown: {reason}" for reason, names in by_reason.items()]


def footprint(ledger: Ledger, launch: Launch) -> str:
    """Why a server holds so much more than its weights. Empty where the weights or the pool are unknown."""
    weights, pool = ledger.weights_bytes, ledger.kv_pool_bytes
    if not weights or not pool or pool < 0:
        return ""
    rest = sum(
        max(part or 0, 0)
        for part in (ledger.cuda_graph_bytes, ledger.context_bytes, ledger.non_torch_bytes, ledger.activation_bytes)
    )
    room = f" (room for {ledger.kv_tokens:,} tokens)" if ledger.kv_tokens else ""
    text = (
        f"The weights take {size(weights)}, yet vLLM holds about {size(weights + pool + rest)}. At start-up it sets "
        f"{size(pool)} aside as the KV pool{room} and keeps it, busy or idle. That is by design, not a leak."
    )
    usual = None if launch.platform == "cpu" else "--gpu-memory-utilization"
    flag = next((flag for flag in _POOL_FLAGS if flag in launch.flags), usual)
    return f"{text} Lowering {flag} shrinks the pool, and fewer tokens fit at once." if flag else text
