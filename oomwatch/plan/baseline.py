"""A real start, from its log or its incident, for a what-if to begin from."""

from dataclasses import replace

from oomwatch.causes.diagnosis import diagnose
from oomwatch.memory.calibration import Baseline
from oomwatch.memory.ledger import build_ledger
from oomwatch.records.case import Case
from oomwatch.records.failure import Allocation
from oomwatch.records.incident import Incident
from oomwatch.records.run import Run
from oomwatch.records.shape import ModelShape


def baseline_of_incident(incident: Incident) -> Baseline:
    ledger = incident.ledger
    if ledger.kv_pool_bytes == 0:
        # The ledger doesn't keep by how much the budget was overdrawn.
        ledger = replace(ledger, kv_pool_bytes=None)
    served = incident.phase not in ("load", "unknown")
    return Baseline(incident.launch, ledger, served, incident.cause if incident.fatal else None)


def baseline_of_runs(runs: list[Run]) -> Baseline:
    """The last start that measured anything."""
    measured = [run for run in runs if run.memory.weights_bytes or run.memory.kv_pool_bytes or run.memory.kv_tokens]
    run = (measured or runs)[-1]
    failure = next((failure for failure in run.failures if failure.fatal), None)
    allocation = (failure and failure.allocation) or Allocation()
    memory = replace(run.memory, total_bytes=run.memory.total_bytes or allocation.total_bytes)
    if failure and memory.kv_pool_bytes is None:
        memory.kv_pool_bytes = failure.figures.kv_available_bytes
    if failure and failure.kind == "free_memory_check":
        memory.free_at_start_bytes = allocation.free_bytes
    ledger = build_ledger(run.launch, memory)
    # Balancing the ledger trims figures that never all count at once; a what-if needs them as printed.
    for field in ("weights_bytes", "kv_pool_bytes", "activation_bytes", "non_torch_bytes", "cuda_graph_bytes"):
        if getattr(memory, field) is not None:
            setattr(ledger, field, getattr(memory, field))
            ledger.basis[field] = "measured"
    request = memory.kv_pool_bytes / memory.max_concurrency if memory.kv_pool_bytes and memory.max_concurrency else 0
    if failure is None:
        return Baseline(run.launch, ledger, bool(run.serving), request_bytes=int(request) or None)
    incident = diagnose(Case(failure, run.launch, run.memory, gpus=run.gpus))
    served = bool(run.serving) or incident.phase not in ("load", "unknown")
    shortfall = max(0, (allocation.requested_bytes or 0) - (allocation.free_bytes or 0)) or None
    return Baseline(
        run.launch, ledger, served, incident.cause, shortfall, failure.figures.kv_needed_bytes or int(request) or None
    )


def stand_in_shape(baseline: Baseline, max_positions: int | None) -> ModelShape | None:
    """An ordinary dense model of the measured size. It only has to tell how each part moves with a flag."""
    weights, ledger = baseline.measured("weights_bytes"), baseline.ledger
    if not weights or not (baseline.request_bytes or (ledger.kv_pool_bytes and ledger.kv_tokens)):
        return None
    hidden = 128 * min(64, max(4, round(32 * (weights / 16e9) ** (1 / 3))))
    return ModelShape(32, hidden, hidden * 7 // 2, 32, 8, hidden // 32, 128_000, max_positions=max_positions)
