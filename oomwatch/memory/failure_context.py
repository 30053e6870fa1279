"""A case with everything that several rules need worked out once."""

from dataclasses import dataclass, replace

from oomwatch.engine.budget import BudgetRules, budget_rules
from oomwatch.engine.flags import effective, effective_bool, effective_float, effective_int, flag_exists
from oomwatch.engine.frames import FrameHints, frame_hints
from oomwatch.engine.version import engine_of, parse_version
from oomwatch.memory.failure_point import FailurePoint, failure_point, is_cpu_refusal, says
from oomwatch.memory.holders import torch_bytes
from oomwatch.memory.ledger import build_ledger, explain_unreached
from oomwatch.records.case import Case
from oomwatch.records.failure import Allocation, Failure
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.machine import GpuProcess, GpuState
from oomwatch.records.vocabulary import Stage

UTILIZATION = "--gpu-memory-utilization"
POOL_BYTES = "--kv-cache-memory-bytes"
CONTEXT = "--max-model-len"
SEQUENCES = "--max-num-seqs"
BATCH = "--max-num-batched-tokens"
CHUNKING = "--enable-chunked-prefill"
TENSOR_PARALLEL = "--tensor-parallel-size"
_LOWEST_DEFAULT_UTILIZATION = 0.9


@dataclass(frozen=True, slots=True)
class FailureContext:
    case: Case
    # The case's launch, with the engine and platform that the failure itself gives away.
    launch: Launch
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
    def likely_utilization(self) -> float | None:
        """Where only the version is unknown, the lowest default that vLLM has had."""
        return self.utilization or (_LOWEST_DEFAULT_UTILIZATION if self.at_default(UTILIZATION) else None)

    @property
    def may_be_unchunked(self) -> bool:
        """V0 doesn't chunk the prompts of every model that its default would."""
        seen = CHUNKING in self.launch.flags | self.launch.resolved
        return not self.switch(CHUNKING) if seen else self.launch.engine != "V1"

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
        return effective(self.launch, flag, self.total)

    def count(self, flag: str) -> int | None:
        number = effective_int(self.launch, flag, self.total)
        return number if number and number > 0 else None

    def switch(self, flag: str) -> bool | None:
        return effective_bool(self.launch, flag, self.total)

    def at_default(self, flag: str) -> bool:
        """The whole command was seen without this flag, even if the default's value isn't known."""
        return self.launch.flags_complete and flag not in self.launch.flags

    def has_flag(self, flag: str) -> bool:
        """Whether this vLLM is known to take the flag."""
        return flag in self.launch.flags or flag_exists(flag, parse_version(self.launch.version)) is True

    def may_have_flag(self, flag: str) -> bool:
        return flag_exists(flag, parse_version(self.launch.version)) is not False


def failure_context(case: Case) -> FailureContext:
    hints = frame_hints(case.failure.frames)
    launch, point = _launch(case, hints), failure_point(case, hints)
    on_gpu = case.failure.kind in ("gpu_allocation", "free_memory_check")
    allocation = case.failure.allocation or Allocation()
    gpu = _failed_gpu(case, allocation if on_gpu else Allocation())

    memory, estimated = case.memory, []
    if case.failure.kind == "free_memory_check" and memory.free_at_start_bytes != allocation.free_bytes is not None:
        memory = replace(memory, total_bytes=allocation.total_bytes, free_at_start_bytes=allocation.free_bytes)
    if memory.kv_pool_bytes is None and case.failure.figures.kv_available_bytes is not None:
        memory = replace(memory, kv_pool_bytes=case.failure.figures.kv_available_bytes)
    if point.stage == "weights" and memory.weights_bytes is None and on_gpu and torch_bytes(allocation):
        memory, estimated = replace(memory, weights_bytes=allocation.torch_allocated_bytes), ["weights_bytes"]
    peak = case.peak_used_bytes if case.gpus and gpu is case.gpus[0] else None
    ledger = build_ledger(launch, memory, gpu, peak, allocation if on_gpu else None)
    ledger.basis.update({part: "estimated" for part in estimated if part in ledger.basis})
    if point.stage and case.failure.fatal and (point.certain or case.live):
        explain_unreached(ledger, point.stage)
    return FailureContext(case, launch, point, ledger, budget_rules(launch), allocation, gpu)


def _launch(case: Case, hints: FrameHints) -> Launch:
    launch, failure = case.launch, case.failure
    engine = engine_of(launch) if launch.engine or hints.engine is None else hints.engine
    if engine is None and (failure.step or failure.figures.kv_needed_bytes or failure.kind == "free_memory_check"):
        engine = "V1"
    if engine is None and says(case, "CPU swap space", "can be stored in KV cache"):
        engine = "V0"
    platform = launch.platform
    if platform is None and (is_cpu_refusal(case) or "VLLM_CPU_KVCACHE_SPACE" in launch.env):
        platform = None if case.gpus or failure.kind == "gpu_allocation" else "cpu"
    return replace(launch, engine=engine, platform=platform)


def _failed_gpu(case: Case, allocation: Allocation) -> GpuState | None:
    """Live, the error's index is CUDA's and may not be NVML's, so the tightest GPU is the better guess."""
    named = [gpu for gpu in case.gpus if gpu.gpu == allocation.gpu and not case.live]
    return next(iter(named or case.gpus), None)
