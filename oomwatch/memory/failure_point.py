"""Where in a server's run a failure happened, from the frames, the scheduler dump, the log and the timeline."""

from dataclasses import dataclass, replace

from oomwatch.engine import signs
from oomwatch.engine.frames import FrameHints, Work
from oomwatch.engine.signs import says
from oomwatch.engine.version import engine_of
from oomwatch.records.case import Case
from oomwatch.records.failure import Allocation, FailureKind
from oomwatch.records.units import GIB
from oomwatch.records.vocabulary import Confidence, Phase, Stage

_REFUSALS: dict[FailureKind, Stage] = {
    "free_memory_check": "init",
    "swap_space_too_large": "init",
    "profiling_disturbed": "profile",
    "no_kv_blocks": "kv_alloc",
    "context_too_long": "kv_alloc",
    "state_cache": "kv_alloc",
}
_MODEL_WORK = ("forward", "prefill", "decode")
_SERVING_PHASES = ("prefill", "decode", "kv_growth", "idle")


@dataclass(frozen=True, slots=True)
class FailurePoint:
    phase: Phase
    serving: bool | None
    stage: Stage | None = None
    work: Work | None = None
    # Whether the frames or the error itself gave the stage. A log's last line is weaker: pastes skip lines.
    certain: bool = False

    @property
    def confidence(self) -> Confidence:
        return "high" if self.certain else "medium" if self.stage else "low"


def failure_point(case: Case, hints: FrameHints) -> FailurePoint:
    failure = case.failure
    if failure.kind == "context_too_long" and failure.serving and not failure.fatal:
        return FailurePoint("prefill", True, certain=True)
    if failure.kind in _REFUSALS:
        return FailurePoint("load", False, _REFUSALS[failure.kind], certain=True)
    if says(failure, *signs.CPU_REFUSED):
        return FailurePoint("load", False, "init" if says(failure, *signs.AT_FIRST_LOOK) else "kv_alloc", certain=True)
    if failure.kind == "kv_pressure":
        return FailurePoint("kv_growth", True, certain=True)
    if says(failure, *signs.SAMPLER_WARM_UP):
        return FailurePoint("load", False, "profile" if hints.stage == "profile" else "warmup", "sampler", certain=True)
    if hints.stage == "weights" and has_graphs(failure.allocation):
        hints = replace(hints, serving=None, stage=None)  # a trainer is updating the weights of a running engine
    serving = _serving(case, hints)
    if serving is False:
        if hints.stage is None and says(case.failure, *signs.LOADING):
            return FailurePoint("load", False, "weights", certain=True)
        return FailurePoint("load", False, _stage(case, hints), hints.work, certain=hints.stage is not None)
    return FailurePoint(_serving_phase(case, hints), serving, work=hints.work)


def has_graphs(allocation: Allocation | None) -> bool:
    """Captured graphs live in private pools. So does everything under sleep mode, hence the upper limit."""
    if allocation is None or not allocation.private_pool_bytes:
        return False
    return allocation.private_pool_bytes < (allocation.torch_allocated_bytes or 0) / 4


def _serving(case: Case, hints: FrameHints) -> bool | None:
    if case.failure.step is not None or (case.failure.serving and case.phase in _SERVING_PHASES):
        return True
    if hints.stage is not None or hints.serving:
        return hints.serving
    if says(case.failure, *signs.LOADING):
        return False
    if hints.serving is None and case.failure.stage == "warmup" and engine_of(case.launch) == "V0":
        return True  # capturing graphs is the last thing that V0 does
    if case.failure.serving is not None and (hints.serving is None or case.live):
        return case.failure.serving
    if hints.serving is not None:
        return hints.serving
    if case.failure.stage == "weights" and hints.work is None and not has_graphs(case.failure.allocation):
        return False  # standard error overtook the loader's progress bar
    return True if case.phase in _SERVING_PHASES else False if case.phase == "load" else None


def _stage(case: Case, hints: FrameHints) -> Stage | None:
    logged, allocation = case.failure.stage, case.failure.allocation
    if hints.work in _MODEL_WORK and (
        hints.stage == "kv_alloc" or (hints.stage, logged) == ("warmup", "graph_capture")
    ):
        return "graph_capture"
    if hints.stage is not None:
        return hints.stage
    if logged in ("graph_capture", "warmup"):
        return logged
    if has_graphs(allocation):
        return "warmup" if hints.work == "sampler" else "graph_capture"
    if logged == "kv_alloc":
        return logged if hints.work is None else "warmup" if hints.work == "sampler" else "graph_capture"
    if logged == "weights" and (hints.work is not None or case.memory.weights_bytes is not None):
        return "profile" if hints.work is not None else logged
    if logged == "init" and allocation and (allocation.torch_allocated_bytes or 0) > GIB:
        return None  # lines are missing
    return logged


def _serving_phase(case: Case, hints: FrameHints) -> Phase:
    step = case.failure.step
    if case.phase == "kv_growth" and case.failure.kind not in ("gpu_allocation", "host_allocation"):
        return "kv_growth"
    if step and step.prefill_tokens:
        return "prefill"
    if step and step.decode_tokens:
        return "decode"
    if hints.work in ("prefill", "encoder"):
        return "prefill"
    if hints.work == "decode":
        return "decode"
    # A failed allocation is never the pool's doing.
    return case.phase if case.phase in ("prefill", "decode", "idle") else "unknown"
