"""One GPU's ledger, from what vLLM printed and what the GPU showed."""

from collections.abc import Mapping
from dataclasses import replace

from oomwatch.engine.budget import budget_rules, inside_bytes
from oomwatch.engine.flags import effective_bool, effective_float, effective_int
from oomwatch.engine.kv_cache import kv_layout
from oomwatch.engine.network import most_network_bytes
from oomwatch.memory.holders import CONTEXT_OR_DESKTOP_BYTES, other_ranks_bytes, others_in, used_bytes
from oomwatch.memory.overheads import context_size
from oomwatch.memory.probed import held_bytes
from oomwatch.records.failure import Allocation
from oomwatch.records.launch import Launch, StartupMemory
from oomwatch.records.ledger import LEDGER_PARTS, Ledger
from oomwatch.records.machine import GpuState
from oomwatch.records.probe import ProbeFindings
from oomwatch.records.shape import ModelShape
from oomwatch.records.units import GIB, MIB, format_bytes
from oomwatch.records.vocabulary import STAGES, Basis, Phase, Stage

_WHY_UNKNOWN = {
    "total_bytes": "neither the log nor NVML gave the GPU's size; nvidia-smi's output beside a log would",
    "weights_bytes": "the log's line on loading the model wasn't seen",
    "kv_pool_bytes": "the log's line on the KV cache's memory wasn't seen",
    "cuda_graph_bytes": "the log's line on graph capture wasn't seen",
    "context_bytes": "the free memory at start-up wasn't seen; some versions log it only at DEBUG level",
    "non_torch_bytes": "the memory profile wasn't seen; some versions log it only at DEBUG level",
    "activation_bytes": "the memory profile wasn't seen; some versions log it only at DEBUG level",
    "other_processes_bytes": "the GPU's process list wasn't seen",
    "unattributed_bytes": "the GPU's use wasn't measured",
    "headroom_bytes": "the GPU's size or use wasn't seen",
    "kv_tokens": "neither the log nor the metrics gave the pool's size in tokens",
}
_PROFILED = ("non_torch_bytes", "activation_bytes")
_GPU_ONLY = ("total_bytes", "cuda_graph_bytes", "context_bytes", "other_processes_bytes", "headroom_bytes")
# Those most sure to be resident come first.
_HELD = (
    "other_processes_bytes",
    "weights_bytes",
    "context_bytes",
    "kv_pool_bytes",
    "non_torch_bytes",
    "cuda_graph_bytes",
    "activation_bytes",
)
# Logs round each figure to 0.01 GiB.
_ROUNDING_BYTES = GIB // 50
# The driver's own use lies between PyTorch's figures too, and no CUDA context is this small.
_NO_PROCESS_BYTES = 64 * MIB
_KNOWN_FROM: dict[str, Stage] = {
    "weights_bytes": "weights",
    "non_torch_bytes": "profile",
    "activation_bytes": "profile",
    "kv_pool_bytes": "kv_alloc",
    "kv_tokens": "kv_alloc",
    "cuda_graph_bytes": "graph_capture",
}


def build_ledger(
    launch: Launch,
    memory: StartupMemory,
    gpu: GpuState | None = None,
    peak_used_bytes: int | None = None,
    allocation: Allocation | None = None,
    shape: ModelShape | None = None,
    pool_allocated: bool = True,
    findings: ProbeFindings | None = None,
    step_rise_bytes: Mapping[Phase, int] | None = None,
) -> Ledger:
    """Return a ledger whose known parts add up to the total, where that is known. None is negative.

    With `allocation`, which may be empty, it shows the moment of a failure. Without, it shows the worst peak so far.
    """
    ledger = Ledger()
    if launch.platform == "cpu" and not (gpu and gpu.vllm_bytes):
        _add_logged(ledger, launch, memory)
        _settle_pool(ledger, launch, None, pool_allocated)
        return _with_reasons(ledger, dict.fromkeys(_GPU_ONLY, "vLLM runs on the CPU"))

    at_failure, allocation = allocation is not None, allocation or Allocation()
    if shape and memory.kv_blocks and memory.kv_pool_bytes is None:
        # V0 logs only the blocks.
        memory = replace(memory, kv_pool_bytes=memory.kv_blocks * kv_layout(shape, launch).block_bytes)
    indexes = (gpu.gpu if gpu else None, allocation.gpu, memory.gpu)
    ledger.gpu, ledger.uuid = next((index for index in indexes if index is not None), None), gpu.uuid if gpu else None
    totals = (allocation.total_bytes, gpu.total_bytes if gpu else None, memory.total_bytes)
    total = next((size for size in totals if size and size > 0), None)
    _put(ledger, "total_bytes", total)
    reasons = {}
    if effective_bool(launch, "--enforce-eager"):
        ledger.unknown["cuda_graph_bytes"] = "with --enforce-eager, vLLM captures none"
    if effective_int(launch, "--kv-cache-memory-bytes"):
        ledger.unknown |= dict.fromkeys(_PROFILED, "vLLM doesn't measure it when a flag sets the pool's size")
    if total and (memory.weights_bytes or 0) + (memory.kv_pool_bytes or 0) > total and not allocation.total_bytes:
        reasons = dict.fromkeys(_HELD[1:], "the log's figures exceed this GPU, so they describe another")
        memory = StartupMemory(kv_tokens=memory.kv_tokens)
    _add_logged(ledger, launch, memory)
    if total is None:
        _settle_pool(ledger, launch, None, pool_allocated)
        return _with_reasons(ledger, reasons)

    resident = (ledger.weights_bytes or 0) + (ledger.kv_pool_bytes or 0) * pool_allocated
    used = _worst_use(resident, gpu, peak_used_bytes, allocation)
    _settle_pool(ledger, launch, total if used is None else used, pool_allocated)
    _add_budget_remainder(ledger, launch, memory, total)
    _add_context_and_others(ledger, launch, memory, gpu, allocation)
    if findings:
        used = _add_steps(ledger, used, findings, ran_out=allocation != Allocation())
    elif used and step_rise_bytes:
        _add_rises(ledger, used, step_rise_bytes)
    if used is not None:
        if not at_failure and ledger.basis.get("activation_bytes") == "measured":
            # A server that is idle has given the profiled peak back, and will take it again.
            used = max(used, sum(getattr(ledger, part) or 0 for part in _HELD))
        _balance(ledger, min(used, total), "unattributed_bytes")
        _put(ledger, "headroom_bytes", total - min(used, total))
    else:
        # Until the pool is sized, what is left is no headroom yet.
        sized = ledger.kv_pool_bytes is not None or memory.kv_pool_bytes is not None
        _balance(ledger, total, "headroom_bytes" if sized else "unattributed_bytes")
    return _with_reasons(ledger, reasons)


def explain_unreached(ledger: Ledger, failed_in: Stage) -> None:
    """Of a start that failed, the later figures aren't missing from the log: they never existed."""
    for part, stage in _KNOWN_FROM.items():
        if part in ledger.unknown and STAGES.index(stage) > STAGES.index(failed_in):
            ledger.unknown[part] = "vLLM failed before it got that far"


def _put(ledger: Ledger, part: str, size: int | None, basis: Basis = "measured") -> None:
    if size is not None:
        setattr(ledger, part, max(0, size))
        ledger.basis[part] = basis


def _take_out(ledger: Ledger, part: str, reason: str) -> None:
    setattr(ledger, part, None)
    ledger.basis.pop(part, None)
    ledger.unknown[part] = reason


def _add_logged(ledger: Ledger, launch: Launch, memory: StartupMemory) -> None:
    for part in ("weights_bytes", "kv_pool_bytes", "non_torch_bytes", "activation_bytes", "kv_tokens"):
        _put(ledger, part, getattr(memory, part))
    _put(ledger, "cuda_graph_bytes", memory.cuda_graph_estimate_bytes, "estimated")
    _put(ledger, "cuda_graph_bytes", memory.cuda_graph_bytes)
    if memory.kv_tokens is None and memory.kv_blocks is not None:
        block_size = effective_int(launch, "--block-size")
        _put(ledger, "kv_tokens", memory.kv_blocks * (block_size or 16), "measured" if block_size else "estimated")


def _settle_pool(ledger: Ledger, launch: Launch, at_most: int | None, allocated: bool) -> None:
    """Take out a pool that was only planned, or put in one that only its flag tells of."""
    pinned = effective_int(launch, "--kv-cache-memory-bytes")
    if not allocated:
        planned = f"; it had planned {format_bytes(ledger.kv_pool_bytes)}" if ledger.kv_pool_bytes else ""
        for part in ("kv_pool_bytes", "kv_tokens"):
            _take_out(ledger, part, f"vLLM failed before it had allocated the pool{planned}")
    elif ledger.kv_pool_bytes is None and pinned and (at_most is None or pinned <= at_most):
        _put(ledger, "kv_pool_bytes", pinned, "estimated")


def _worst_use(resident: int, gpu: GpuState | None, peak: int | None, allocation: Allocation) -> int | None:
    at_failure = used_bytes(allocation)
    if at_failure is not None:
        return max(at_failure, peak or 0)
    readings = [size for size in (peak, gpu.used_bytes if gpu else None) if size is not None]
    # A smaller reading was taken before the pool existed, or while vLLM slept.
    return max(readings) if readings and max(readings) >= max(0, resident - _ROUNDING_BYTES) else None


def _add_budget_remainder(ledger: Ledger, launch: Launch, memory: StartupMemory, total: int) -> None:
    """Without the profile's line, the peak is what the budget didn't give to the weights or the pool."""
    rules, utilization = budget_rules(launch), effective_float(launch, "--gpu-memory-utilization")
    if ledger.activation_bytes is not None or rules.pinned or rules.extensible or not utilization:
        return
    if memory.weights_bytes is None or memory.kv_pool_bytes is None:
        return
    remainder = round(total * utilization) - inside_bytes(rules, ledger) - memory.kv_pool_bytes
    if remainder > 0:
        _put(ledger, "activation_bytes", remainder, "estimated")
        if ledger.non_torch_bytes is None:
            ledger.unknown["non_torch_bytes"] = "counted in the activations: the memory profile's line wasn't seen"


def _add_context_and_others(
    ledger: Ledger, launch: Launch, memory: StartupMemory, gpu: GpuState | None, allocation: Allocation
) -> None:
    typical, total = context_size(launch, GpuState(0, total_bytes=ledger.total_bytes)).size, ledger.total_bytes or 0
    apart = budget_rules(launch).extensible or allocation.allowed_bytes is not None
    others = others_in(allocation, typical, ledger.kv_pool_bytes if apart else 0, most_network_bytes(launch, total))
    if others:
        others = others[0] - other_ranks_bytes(allocation, gpu), others[1]
    if others and others[0] < _NO_PROCESS_BYTES:
        others = 0, "estimated"
    if gpu and gpu.other_bytes is not None and (others is None or others[1] == "estimated"):
        others = gpu.other_bytes, "measured"
    if others:
        _put(ledger, "other_processes_bytes", *others)

    if memory.free_at_start_bytes is not None:
        held = max(0, (memory.total_bytes or total) - memory.free_at_start_bytes)
        largest = max(CONTEXT_OR_DESKTOP_BYTES, most_network_bytes(launch, total, before_weights=True))
        if held <= largest and (others is None or others[0] <= _ROUNDING_BYTES):
            _put(ledger, "context_bytes", held or None)
        else:
            # The neighbours may have come or gone since the start.
            own = held - others[0] if others else typical
            own = own if typical // 2 < own <= largest else min(held, typical)
            _put(ledger, "context_bytes", own or None, "estimated")
            if others is None:
                _put(ledger, "other_processes_bytes", held - typical, "estimated")
    elif budget_rules(launch).context_inside:
        ledger.unknown["context_bytes"] = "this version counts it as non-torch memory"
    elif ledger.weights_bytes is not None:
        _put(ledger, "context_bytes", typical, "estimated")


def _add_steps(ledger: Ledger, used: int | None, findings: ProbeFindings, ran_out: bool) -> int | None:
    """Put in the worst step that the probe saw. Return the use without the cache beyond it, which is headroom."""
    if oom := findings.oom:
        # PyTorch has freed what it could, so what is still cached is the step's waste.
        waste = oom.allocator.cached_bytes if oom.allocator else 0
        _raise_activations(ledger, held_bytes(oom) + waste, oom.step.phase)
    elif worst := max(findings.largest.values(), key=lambda step: step.working_bytes, default=None):
        _raise_activations(ledger, worst.working_bytes, worst.phase)
        if used and not ran_out:
            return used - findings.cache_bytes + (ledger.activation_bytes or 0)
    return used


def _add_rises(ledger: Ledger, used: int, rises: Mapping[Phase, int]) -> None:
    """Without the probe, a step's peak and the cache that it left can't be told apart."""
    risen = min(sum(rises.values()), used - sum(getattr(ledger, part) or 0 for part in _HELD))
    phase = max(rises, key=lambda phase: rises[phase])
    _raise_activations(ledger, (ledger.activation_bytes or 0) + risen, phase, "estimated")


def _raise_activations(ledger: Ledger, size: int, phase: Phase, basis: Basis = "measured") -> None:
    if size > (ledger.activation_bytes or 0) + _ROUNDING_BYTES:
        _put(ledger, "profiled_bytes", ledger.activation_bytes, ledger.basis.get("activation_bytes", basis))
        _put(ledger, "activation_bytes", size, basis)
        ledger.activation_phase = phase


def _balance(ledger: Ledger, target: int, rest: str) -> None:
    """Make the parts add up to `target`, with `rest` taking what they don't explain.

    A measured part is shown whole or not at all. An estimate may lose up to half.
    """
    for part in sorted(_HELD, key=lambda part: ledger.basis.get(part) != "measured"):
        if (size := getattr(ledger, part)) is None:
            continue
        measured = ledger.basis[part] == "measured"
        if size - target > min(_ROUNDING_BYTES if measured else size, size // 2):
            source = "measured" if measured else "estimated"
            _take_out(ledger, part, f"{source} at {format_bytes(size)}, but less than that was in use at this moment")
        else:
            setattr(ledger, part, min(size, target))
            target -= min(size, target)
    _put(ledger, rest, target, "estimated")


def _with_reasons(ledger: Ledger, reasons: dict[str, str]) -> Ledger:
    reasons = _WHY_UNKNOWN | ledger.unknown | reasons
    ledger.unknown = {
        name: reasons[name] for name in ("total_bytes", *LEDGER_PARTS, "kv_tokens") if getattr(ledger, name) is None
    }
    return ledger
