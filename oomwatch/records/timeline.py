"""Memory and work over time."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from oomwatch.records.incident import Incident
from oomwatch.records.step import Step
from oomwatch.records.vocabulary import Cause, Confidence, Memory, Phase, Provenance, Stage


@dataclass(frozen=True, slots=True)
class GpuSample:
    gpu: int
    uuid: str
    # The least and greatest use within the sample.
    min_bytes: int
    max_bytes: int
    total_bytes: int | None = None
    other_bytes: int | None = None


@dataclass(slots=True)
class Sample:
    """From `time` on: one whole second as recorded, `Timeline.step_seconds` with each figure's maximum when merged."""

    time: float
    phase: Phase
    prefill_share: float | None = None
    kv_usage: float | None = None
    running: int | None = None
    waiting: int | None = None
    host_bytes: int | None = None
    host_limit_bytes: int | None = None
    # Per GPU, from the ledger of the server that was running.
    weights_bytes: int | None = None
    kv_pool_bytes: int | None = None
    gpus: list[GpuSample] = field(default_factory=list)
    # From the probe: the time in steps that computed a prompt, and in the others. Merged samples hold the sum.
    prefill_seconds: float | None = None
    decode_seconds: float | None = None


# A merged sample holds the sum of these figures, and the maximum of the others.
SUMMED = ("prefill_seconds", "decode_seconds")


def total_seconds(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(sum(known), 3) if known else None


@dataclass(frozen=True, slots=True)
class PhaseSpan:
    start: float
    end: float
    phase: Phase
    stage: Stage | None = None


@dataclass(frozen=True, slots=True)
class Peak:
    time: float
    memory: Memory
    phase: Phase
    confidence: Confidence
    gpu: int | None = None
    uuid: str | None = None
    # Of a KV peak, None where the pool's size is unknown.
    used_bytes: int | None = None
    rise_bytes: int | None = None
    kv_usage: float | None = None
    stage: Stage | None = None
    owner: Literal["vllm", "neighbour", "unknown"] = "vllm"
    # Of a step that the probe saw: its peak above what stays allocated between steps.
    working_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class Trace:
    """Every change of one GPU's use around a peak or an incident, as (time, used bytes)."""

    gpu: int
    uuid: str
    points: list[tuple[float, int]]


@dataclass(frozen=True, slots=True)
class IncidentMark:
    id: str
    time: float | None
    end: float | None
    cause: Cause
    phase: Phase
    fatal: bool
    title: str
    # Of the start in which it happened.
    model: str | None = None
    vllm_version: str | None = None


def mark_of(incident: Incident) -> IncidentMark:
    what = (incident.cause, incident.phase, incident.fatal, incident.title)
    return IncidentMark(incident.id, incident.time, incident.end, *what, incident.launch.model, incident.launch.version)


@dataclass(slots=True)
class Timeline:
    """Samples more than `step_seconds` apart have a gap between them."""

    start: float
    end: float
    step_seconds: float = 1
    samples: list[Sample] = field(default_factory=list)
    phases: list[PhaseSpan] = field(default_factory=list)
    peaks: list[Peak] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    incidents: list[IncidentMark] = field(default_factory=list)
    # Drawn from a log that fixes no year or zone: times are seconds on the log's own clock, not Unix seconds.
    relative: bool = False
    provenance: Provenance = "real"
    # From the probe: the largest step of each phase in each `step_seconds`.
    steps: list[Step] = field(default_factory=list)
