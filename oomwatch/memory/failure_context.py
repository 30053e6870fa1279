"""A case with everything that several rules need worked out once."""

import math
from dataclasses import dataclass, replace

from oomwatch.engine import signs
from oomwatch.engine.budget import CPU_POOL, BudgetRules, budget_rules
from oomwatch.engine.flags import effective, effective_bool, effective_float, effective_int, size_for_defaults
from oomwatch.engine.frames import FrameHints, frame_hints, is_embedded
from oomwatch.engine.host_buffers import HostBuffer, host_buffers
from oomwatch.engine.version import engine_of
from oomwatch.memory.checks import STEP_WASTE, WHILE_SERVING
from oomwatch.memory.dumped import ordered_for
from oomwatch.memory.facts import Facts, likely_weights
from oomwatch.memory.failure_point import FailurePoint, failure_point
from oomwatch.memory.ledger import build_ledger, explain_unreached
from oomwatch.memory.probed import failed_step, failed_work
from oomwatch.memory.shortage import Shortage
from oomwatch.records.case import Case
from oomwatch.records.failure import Allocation, Failure
from oomwatch.records.launch import Launch, StartupMemory
from oomwatch.records.ledger import Ledger
from oomwatch.records.machine import GpuProcess, GpuState, HostState
from oomwatch.records.probe import ProbeOom
from oomwatch.records.vocabulary import Stage

UTILIZATION = "--gpu-memory-utilization"
CONTEXT = "--max-model-len"
SEQUENCES = "--max-num-seqs"
BATCH = "--max-num-batched-tokens"
TENSOR_PARALLEL = "--tensor-parallel-size"
_POOL_REFUSALS = ("context_too_long", "state_cache")


@dataclass(frozen=True, slots=True)
class FailureContext:
    case: Case
    # The case's launch, with the engine and platform that the failure itself gives away.
    launch: Launch
    # What was logged, with the figures of a refusal.
    memory: StartupMemory
    point: FailurePoint
    ledger: Ledger
    rules: BudgetRules
    # Empty where the error had no figures.
    allocation: Allocation
    # The GPU that failed, where it was watched or pasted.
    gpu: GpuState | None

    @property
    def failure(self) -> Failure:
        return self.case.failure

    @property
    def probed(self) -> ProbeOom | None:
        """The failure as the probe saw it."""
        return self.case.probe.oom if self.case.probe else None

    @property
    def cached_bytes(self) -> int | None:
        """What PyTorch held unused. The error's own figure counts the CUDA graphs' pools, which no step can use."""
        allocator = self.probed.allocator if self.probed else None
        return allocator.cached_bytes if allocator else self.allocation.torch_unallocated_bytes

    @property
    def on_cpu(self) -> bool:
        return self.launch.platform == "cpu"

    @property
    def on_v0(self) -> bool:
        return engine_of(self.launch) == "V0"

    @property
    def total(self) -> int | None:
        return self.ledger.total_bytes

    @property
    def neighbours(self) -> list[GpuProcess]:
        """The other processes on the GPU, largest first."""
        processes = self.gpu.processes if self.gpu else []
        found = [process for process in processes if process.owner in ("other", "leftover")]
        return sorted(found, key=lambda process: -(process.used_bytes or 0))

    @property
    def utilization(self) -> float | None:
        share = effective_float(self.launch, UTILIZATION)
        return share if share and 0 < share <= 1 else None

    @property
    def shortfall(self) -> int | None:
        """What the failed allocation lacked."""
        requested = self.allocation.requested_bytes
        if requested is None:
            return None
        missing = requested - (self.allocation.free_bytes or 0)
        return missing if missing > 0 else requested  # refused by a cap, with memory free

    def failed_loading(self, *stages: Stage | None) -> bool:
        """Whether a GPU allocation failed in one of these stages of start-up."""
        return self.failure.kind == "gpu_allocation" and self.point.serving is False and self.point.stage in stages

    def failed_serving(self) -> bool:
        """Whether a GPU allocation failed while serving, or in frames that can hardly be anything else."""
        if self.failure.kind != "gpu_allocation" or self.point.serving is False:
            return False
        return bool(self.point.serving) or self.point.work in ("logprobs", "prefill", "decode", "encoder")

    def text(self, flag: str) -> str | None:
        return effective(self.launch, flag, self._size_for_defaults)

    def count(self, flag: str) -> int | None:
        number = effective_int(self.launch, flag, self._size_for_defaults)
        return number if number and number > 0 else None

    def switch(self, flag: str) -> bool | None:
        return effective_bool(self.launch, flag, self._size_for_defaults)

    def at_default(self, flag: str) -> bool:
        """The whole command was seen without this flag, even if the default's value isn't known."""
        return self.launch.flags_complete and flag not in self.launch.flags

    @property
    def host_limit(self) -> int | None:
        return self.failure.figures.host_limit_bytes or (self.case.host or HostState()).cgroup_limit_bytes

    @property
    def offloaded_bytes(self) -> dict[str, float]:
        """By flag, what vLLM keeps in host RAM on purpose."""
        return {each.flag: each.size_bytes for each in host_buffers(self.launch) if each.is_asked_for(self.launch)}

    @property
    def shm_buffers(self) -> list[HostBuffer]:
        """Where /dev/shm ran out inside the offloading code, its buffer is there, whatever the version."""
        seen = any(signs.OFFLOADING.search(frame.file) for frame in self.failure.frames)
        return [each for each in host_buffers(self.launch) if each.in_shm or (seen and each.holds_kv)]

    @property
    def _size_for_defaults(self) -> int | None:
        return size_for_defaults(self.launch, self.gpu.name if self.gpu else None, self.total)

    @property
    def host_room(self) -> int | None:
        """What the host, or the cgroup, has left."""
        host = self.case.host or HostState()
        limited = host.cgroup_limit_bytes and host.cgroup_limit_bytes - (host.tree_bytes or host.cgroup_used_bytes or 0)
        return min((max(0, room) for room in (host.available_bytes, limited) if room is not None), default=None)

    def facts(self, shortage: Shortage | None = None) -> Facts:
        """Return what the memory model is fitted to."""
        case, gpu, served = self.case, self.gpu or GpuState(0), bool(self.point.serving)
        gpu = replace(gpu, total_bytes=self.total, other_bytes=self.ledger.other_processes_bytes)
        step = shortage.step if shortage else None
        watched = case.live and step == "demand" and self.ledger.basis.get("headroom_bytes") == "measured"
        # The probe gives a step's allocated peak, and the step needs more than that.
        worst_step = self.ledger.activation_bytes if case.probe and self.ledger.activation_phase else None
        waste = int(STEP_WASTE * (worst_step or 0))
        return Facts(
            self.launch,
            self.memory,
            served or step in WHILE_SERVING,
            case.shape,
            gpu=gpu,
            usable_gpus=case.usable_gpus,
            headroom_bytes=(self.ledger.headroom_bytes or 0) - waste if watched else None,
            # The other half is for activations and the API server.
            host_room_bytes=self.host_room and self.host_room // 2 if self.on_cpu else None,
            failure=self.failure,
            shortage=shortage,
            probe=case.probe,
        )

    @property
    def weights(self) -> int | None:
        """Each GPU's weights, as logged or as the model's config or name suggests."""
        return likely_weights(self.facts(Shortage("weights") if self.point.stage == "weights" else None))


def failure_context(case: Case) -> FailureContext:
    hints = frame_hints(case.failure.frames)
    if dumped := case.failure.step:
        case = replace(case, failure=replace(case.failure, step=ordered_for(dumped, hints.work)))
    case, hints = _with_probe(case, hints)
    launch, point = _launch(case, hints), failure_point(case, hints)
    on_gpu = case.failure.kind in ("gpu_allocation", "free_memory_check")
    allocation = case.failure.allocation or Allocation()
    gpu = _failed_gpu(case, allocation if on_gpu else Allocation())

    memory, estimated = case.memory, []
    if case.failure.kind == "free_memory_check" and memory.free_at_start_bytes != allocation.free_bytes is not None:
        memory = replace(memory, total_bytes=allocation.total_bytes, free_at_start_bytes=allocation.free_bytes)
    if memory.kv_pool_bytes is None and case.failure.figures.kv_available_bytes is not None:
        memory = replace(memory, kv_pool_bytes=case.failure.figures.kv_available_bytes)
    rules, held = budget_rules(launch), memory
    # The logged weights may be those of another rank, which got further.
    loaded = allocation.torch_allocated_bytes if point.stage == "weights" and on_gpu else None
    if loaded and loaded < (memory.weights_bytes or math.inf):
        held, estimated = replace(memory, weights_bytes=loaded), ["weights_bytes"]
    no_pool_yet = rules.extensible and point.serving is False and on_gpu and not memory.pool_committed
    # vLLM sizes the pool, checks it, and only then allocates it.
    refused = case.failure.kind in _POOL_REFUSALS and not point.serving
    allocated = not (no_pool_yet or refused or (point.stage == "kv_alloc" and on_gpu))
    peak = case.peak_used_bytes if case.gpus and gpu is case.gpus[0] else None
    failed = allocation if on_gpu else Allocation()
    ledger = build_ledger(launch, held, gpu, peak, failed, case.shape, allocated, case.probe, case.step_rise_bytes)
    ledger.basis.update({part: "estimated" for part in estimated if part in ledger.basis})
    if point.stage and case.failure.fatal and (point.certain or case.live):
        explain_unreached(ledger, point.stage)
    if no_pool_yet:
        ledger.unknown["kv_pool_bytes"] = "this version allocates the pool after the warm-up"
    return FailureContext(case, launch, memory, point, ledger, rules, allocation, gpu)


def _with_probe(case: Case, hints: FrameHints) -> tuple[Case, FrameHints]:
    """Return the case with the step that the probe saw fail. Frames name its work more closely than the probe."""
    if case.probe is None or case.probe.oom is None:
        return case, hints
    if case.failure.kind != "gpu_allocation":
        return replace(case, probe=replace(case.probe, oom=None)), hints
    reading = case.probe.oom.step
    failure = replace(case.failure, step=failed_step(reading, case.failure.step))
    return replace(case, failure=failure), replace(hints, work=hints.work or failed_work(reading))


def _launch(case: Case, hints: FrameHints) -> Launch:
    launch, failure = case.launch, case.failure
    engine = engine_of(launch) if launch.engine or hints.engine is None else hints.engine
    if engine is None and (failure.step or failure.figures.kv_needed_bytes or failure.kind == "free_memory_check"):
        engine = "V1"
    if engine is None and signs.says(failure, *signs.ONLY_IN_V0):
        engine = "V0"
    platform = launch.platform
    if platform is None and (signs.says(failure, *signs.CPU_REFUSED) or CPU_POOL in launch.env):
        platform = None if case.gpus or failure.kind == "gpu_allocation" else "cpu"
    embedded = launch.embedded or is_embedded(failure.frames)
    return replace(launch, engine=engine, platform=platform, embedded=embedded)


def _failed_gpu(case: Case, allocation: Allocation) -> GpuState | None:
    """Live, the error's index is CUDA's and may not be NVML's. The first is the probe's GPU, or the tightest."""
    named = [gpu for gpu in case.gpus if gpu.gpu == allocation.gpu and not case.live]
    return next(iter(named or case.gpus), None)
