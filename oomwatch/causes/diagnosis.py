"""From the facts of one failure to an incident with its cause and fixes."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from oomwatch.advice.incident import advise
from oomwatch.causes.gaps import common_gaps
from oomwatch.causes.other_nodes import add_node, without_this_node
from oomwatch.causes.rules import judge
from oomwatch.causes.sentences import quoted
from oomwatch.causes.stall import after_stall
from oomwatch.causes.verdict import Verdict
from oomwatch.engine import releases
from oomwatch.fleet.fingerprint import steady_words
from oomwatch.memory.failure_context import FailureContext, failure_context
from oomwatch.records.case import Case
from oomwatch.records.failure import Evidence
from oomwatch.records.incident import Gap, Impact, Incident
from oomwatch.records.machine import Workload
from oomwatch.records.units import format_bytes, listing
from oomwatch.records.vocabulary import Cause, Phase, Stage

T = TypeVar("T")

_STAGE_NAMES: dict[Stage, str] = {
    "init": "start-up checks",
    "weights": "weights",
    "profile": "memory profile",
    "kv_alloc": "KV pool",
    "graph_capture": "CUDA graph capture",
    "warmup": "warm-up",
}
_DURING: dict[Phase, str] = {
    "load": " during load",
    "prefill": " during prefill",
    "decode": " during decode",
    "idle": " while idle",
}
_CAUSES_BY_KIND: dict[str, Cause] = {"process_died": "killed", "other_error": "not_memory", "probe_kill": "not_memory"}


def diagnose(case: Case) -> Incident:
    """Never raises: a fault in a rule must not lose the incident."""
    try:
        return diagnose_or_raise(case)
    except Exception as error:
        cause = _CAUSES_BY_KIND.get(case.failure.kind, "undetermined")
        incident = _incident(case, cause, "unknown", "vLLM failed", quoted(case.failure.message))
        incident.not_observed = [Gap(f"The diagnosis, which failed with {error!r:.200}", "report this as a bug")]
        return incident


def diagnose_or_raise(case: Case) -> Incident:
    ctx = failure_context(without_this_node(case))
    verdict = judge(ctx)
    phase = verdict.phase or ctx.point.phase
    implied: Stage | None = "weights" if verdict.cause == "weights_too_large" else None
    stage = (ctx.point.stage or implied) if phase == "load" else None
    title = _title(ctx, verdict, phase, stage)
    outlived = not case.failure.fatal and case.failure.kind not in ("kv_pressure", "context_too_long")
    outcome = "This did not end vLLM." if outlived else None
    summary = " ".join(_present([*verdict.summary, outcome, releases.newer_than_known(case.launch.version)]))
    incident = _incident(ctx.case, verdict.cause, phase, title, summary, stage)
    if ctx.probed:
        worker, incident.allocator = ctx.probed.worker, ctx.probed.allocator
        incident.rank, incident.engine = worker.rank, worker.engine
    incident.confidence, incident.ledger = verdict.confidence, ctx.ledger
    incident.fixes, incident.avoid = advise(ctx, _present(verdict.shortages))
    if not incident.fixes and verdict.confidence == "low":
        incident.avoid = []
    incident.not_observed = _present(verdict.gaps) + common_gaps(ctx, incident.fixes)
    if verdict.cause == "other_process":
        incident.evidence += _process_evidence(ctx)
    add_node(incident, case)
    return after_stall(incident, case.stall) if case.stall else incident


def _incident(case: Case, cause: Cause, phase: Phase, title: str, summary: str, stage: Stage | None = None) -> Incident:
    failure = case.failure
    workload = failure.workload or Workload()
    wording = steady_words(failure.message) if cause == "not_memory" else ""
    explains_memory = cause not in ("not_memory", "killed")
    return Incident(
        id=_digest(failure.key),
        cause=cause,
        phase=phase,
        confidence="low",
        title=title,
        summary=summary,
        fatal=failure.fatal,
        stage=stage,
        time=failure.time,
        end=failure.time if failure.fatal and failure.end is None else failure.end,
        stamp=failure.stamp,
        fingerprint=_digest(f"{cause}|{stage if explains_memory else ''}|{case.launch.model}|{wording}"),
        evidence=list(dict.fromkeys([*failure.evidence, *(case.memory_evidence if explains_memory else [])])),
        impact=Impact(workload.running, workload.waiting, workload.preemptions),
        launch=case.launch,
        gpus=case.gpus,
        host=case.host,
        requests=failure.step.requests if failure.step else [],
        step=failure.step and replace(failure.step, requests=[]),
    )


def _title(ctx: FailureContext, verdict: Verdict, phase: Phase, stage: Stage | None) -> str:
    title = (verdict.headline or "Out of GPU memory") + _DURING.get(phase, "")
    if stage and verdict.headline is None:
        title += f" ({'sampler warm-up' if verdict.cause == 'sampler_warmup' else _STAGE_NAMES[stage]})"
    elif phase == "unknown" and ctx.point.serving and verdict.cause != "wake_up":
        title += " while serving"
    gpus = sorted({*ctx.failure.gpus, *_present([ctx.allocation.gpu])})
    if ctx.case.live and len(ctx.case.gpus) == 1 and gpus:
        gpus = [ctx.case.gpus[0].gpu]  # the log's index is CUDA's
    if not gpus or ctx.on_cpu:
        return title
    names = f"{len(gpus)} GPUs" if len(gpus) > 4 else f"GPU{'s' * (len(gpus) > 1)} {listing([*map(str, gpus)])}"
    return f"{title}, {names}"


def _process_evidence(ctx: FailureContext) -> list[Evidence]:
    if not ctx.case.live or ctx.gpu is None:
        return []
    return [
        Evidence(
            "nvml",
            None,
            f"GPU {ctx.gpu.gpu}: PID {process.pid} ({process.name or 'name unknown'}, {process.owner})"
            + (f" holds {format_bytes(process.used_bytes)}" if process.used_bytes else ""),
        )
        for process in sorted(ctx.gpu.processes, key=lambda process: -(process.used_bytes or 0))[:8]
    ]


def _present(items: Iterable[T | None]) -> list[T]:
    return [item for item in items if item is not None]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
