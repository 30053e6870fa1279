"""A snapshot as Prometheus metrics. docs/metrics.md lists them.

Rendering keeps no state, so a scrape resets nothing. An unknown figure has no series.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Literal

from prometheus_client import CollectorRegistry, Metric, generate_latest

from oomwatch import __version__
from oomwatch.records.ledger import LEDGER_PARTS
from oomwatch.records.snapshot import PEAK_WINDOW_SECONDS, GpuStatus, Snapshot
from oomwatch.records.vocabulary import CAUSES, PHASES, STAGES, WARNING_KINDS, Phase
from oomwatch.report.links import report_url

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_LABEL_LENGTH = 300
SOURCE_STATES = ("up", "down", "waiting", "off")
WINDOW = f"in the last {PEAK_WINDOW_SECONDS} seconds"

Series = Iterable[tuple[dict[str, object], float | None]]


def render_metrics(snapshot: Snapshot) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector(snapshot))
    return generate_latest(registry)


class _Collector:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    def collect(self) -> list[Metric]:
        groups = (_server, _gpus, _ledger, _kv_pool, _host, _incidents, _forecasts, _health)
        return [metric for group in groups for metric in group(self.snapshot) if metric.samples]


def _metric(name: str, meaning: str, series: Series | float | None) -> Metric:
    """A counter where the name ends in `_total`, else a gauge."""
    name = f"oomwatch_{name}"
    kind: Literal["counter", "gauge"] = "counter" if name.endswith("_total") else "gauge"
    metric = Metric(name.removesuffix("_total"), meaning, kind)
    added: list[dict[str, str]] = []
    for labels, value in series if isinstance(series, Iterable) else [({}, series)]:
        texts = {key: _label(text) for key, text in labels.items() if text is not None}
        # Prometheus drops a whole scrape, or a sample at random, over a repeated series.
        if value is not None and math.isfinite(value) and texts not in added:
            added.append(texts)
            metric.add_sample(name, texts, value)
    return metric


def _label(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "".join(character if character.isprintable() else " " for character in str(value)[:MAX_LABEL_LENGTH])


def _server(snapshot: Snapshot) -> Iterator[Metric]:
    identity: dict[str, object] = {
        "version": __version__,
        "model": snapshot.launch.model,
        "vllm_version": snapshot.launch.version,
        "provenance": snapshot.provenance,
    }
    yield _metric("info", "What is watched. Provenance is real, replay or simulated.", [(identity, 1)])
    phases: Series = [({"phase": phase}, phase == snapshot.phase) for phase in PHASES]
    yield _metric("phase", "1 for the current phase.", phases)
    loading = snapshot.stage if snapshot.phase == "load" else None
    stages: Series = [({"stage": stage}, stage == loading) for stage in STAGES]
    yield _metric("load_stage", "1 for the current stage of a load.", stages)
    yield _metric("prefill_share_ratio", "Prompt tokens' share of the tokens computed.", snapshot.prefill_share)
    requests: Series = [
        ({"state": "running"}, snapshot.workload.running),
        ({"state": "waiting"}, snapshot.workload.waiting),
    ]
    yield _metric("requests", "Requests in vLLM's scheduler.", requests)
    yield _metric("restarts_total", "Starts of vLLM seen after the first.", snapshot.restarts)


def _gpus(snapshot: Snapshot) -> Iterator[Metric]:
    gpus = [(_gpu_labels(gpu.state.gpu, gpu.state.uuid), gpu) for gpu in snapshot.gpus]
    yield _metric(
        "gpu_info",
        "A GPU of vLLM's, by its NVML index.",
        [({**key, "uuid": gpu.state.uuid, "name": gpu.state.name}, 1) for key, gpu in gpus],
    )
    yield _metric(
        "gpu_memory_capacity_bytes",
        "GPU memory, without the driver's reserve.",
        [(key, gpu.state.total_bytes) for key, gpu in gpus],
    )
    yield _metric("gpu_memory_used_bytes", "GPU memory in use.", [(key, gpu.state.used_bytes) for key, gpu in gpus])
    yield _metric(
        "gpu_memory_owner_bytes",
        "GPU memory in use, by owner.",
        [({**key, "owner": owner}, size) for key, gpu in gpus for owner, size in _owners(gpu).items()],
    )
    yield _metric("gpu_memory_peak_bytes", f"Greatest use {WINDOW}.", [(key, gpu.peak_bytes) for key, gpu in gpus])
    yield _metric(
        "gpu_memory_headroom_bytes",
        "What is left at the worst peak since vLLM started.",
        [(key, gpu.headroom_bytes) for key, gpu in gpus],
    )
    yield _metric(
        "gpu_memory_rise_bytes",
        "What each phase has added to the high-water mark since vLLM started.",
        [({**key, "phase": phase}, size) for key, gpu in gpus for phase, size in _rises(gpu).items()],
    )
    yield _metric("gpu_xid_errors_total", "Xid errors seen.", [(key, gpu.xid_errors) for key, gpu in gpus])


def _gpu_labels(index: int | None, uuid: str | None) -> dict[str, object]:
    """MIG devices share their parent's index."""
    return {"gpu": index, "uuid": uuid if uuid and uuid.startswith("MIG-") else None}


def _owners(gpu: GpuStatus) -> dict[str, int | None]:
    return {"vllm": gpu.state.vllm_bytes, "other": gpu.state.other_bytes, "unattributed": gpu.state.unattributed_bytes}


def _rises(gpu: GpuStatus) -> dict[Phase, int]:
    # On a measured GPU, no rise while serving is a finding. A load may have come before oomwatch did.
    measured: dict[Phase, int] = {} if gpu.state.used_bytes is None else {"prefill": 0, "decode": 0}
    return measured | gpu.rise_bytes


def _ledger(snapshot: Snapshot) -> Iterator[Metric]:
    ledger = snapshot.ledger
    parts: Series = [
        ({"part": part.removesuffix("_bytes"), "basis": ledger.basis.get(part)}, getattr(ledger, part))
        for part in LEDGER_PARTS
    ]
    yield _metric("ledger_bytes", "Where the tightest GPU's memory went. The parts add up to its capacity.", parts)
    capacity: Series = [(_gpu_labels(ledger.gpu, ledger.uuid), ledger.total_bytes)]
    yield _metric("ledger_capacity_bytes", "Capacity of the tightest GPU.", capacity)


def _kv_pool(snapshot: Snapshot) -> Iterator[Metric]:
    usage = snapshot.workload.kv_usage
    yield _metric("kv_pool_tokens", "Tokens that the KV pool holds.", snapshot.ledger.kv_tokens)
    yield _metric("kv_usage_ratio", "Share of the KV pool in use, in the fullest engine.", usage)
    yield _metric("kv_peak_usage_ratio", f"Greatest share of the KV pool in use {WINDOW}.", snapshot.kv_peak_usage)
    exhausted = snapshot.kv_exhausted if snapshot.kv_exhausted or usage is not None else None
    yield _metric("kv_exhausted", "1 while an episode of KV exhaustion is open.", exhausted)
    yield _metric("kv_preemptions_total", "Requests preempted since vLLM started.", snapshot.workload.preemptions)


def _host(snapshot: Snapshot) -> Iterator[Metric]:
    host = snapshot.host
    yield _metric("host_memory_resident_bytes", "Resident memory of vLLM's processes.", host.tree_bytes)
    yield _metric("host_memory_peak_bytes", f"vLLM's greatest use of host memory {WINDOW}.", snapshot.host_peak_bytes)
    yield _metric("host_memory_cgroup_bytes", "Memory charged to vLLM's cgroup.", host.cgroup_used_bytes)
    yield _metric("host_memory_limit_bytes", "Memory limit of vLLM's cgroup or container.", host.cgroup_limit_bytes)
    yield _metric("host_memory_available_bytes", "Memory available on the machine.", host.available_bytes)
    yield _metric("host_memory_capacity_bytes", "The machine's memory.", host.total_bytes)
    yield _metric("host_oom_kills_total", "Processes that the kernel killed in vLLM's cgroup.", host.cgroup_oom_kills)
    yield _metric("shm_used_bytes", "Use of vLLM's /dev/shm.", host.shm_used_bytes)
    yield _metric("shm_capacity_bytes", "Size of vLLM's /dev/shm.", host.shm_total_bytes)


def _incidents(snapshot: Snapshot) -> Iterator[Metric]:
    counts = {(cause, fatal): 0 for cause in CAUSES for fatal in (True, False)}
    for entry in snapshot.incident_counts:
        counts[entry.cause, entry.fatal] += entry.count
    totals: Series = [({"cause": cause, "fatal": fatal}, count) for (cause, fatal), count in counts.items()]
    yield _metric("incidents_total", "Incidents since oomwatch started.", totals)
    if last := snapshot.last_incident:
        labels: dict[str, object] = {
            "cause": last.cause,
            "phase": last.phase,
            "fatal": last.fatal,
            "report": report_url(snapshot.public_url or "", last.id),
        }
        yield _metric("last_incident_timestamp_seconds", "When the latest incident began.", [(labels, last.time)])


def _forecasts(snapshot: Snapshot) -> Iterator[Metric]:
    active = {warning.kind for warning in snapshot.warnings}
    warnings: Series = [({"kind": kind}, kind in active) for kind in WARNING_KINDS]
    yield _metric("warning", "1 while a forecast of this kind holds.", warnings)
    timed = sorted((one.seconds_to_limit, one.kind) for one in snapshot.warnings if one.seconds_to_limit is not None)
    soonest_first: Series = [({"kind": kind}, seconds) for seconds, kind in timed]
    yield _metric("warning_time_to_limit_seconds", "Estimated time until the limit is reached.", soonest_first)


def _health(snapshot: Snapshot) -> Iterator[Metric]:
    sources = snapshot.sources
    yield _metric(
        "source_up",
        "1 while the source delivers readings.",
        [({"source": source.source}, source.state == "up") for source in sources],
    )
    yield _metric(
        "source_state",
        "1 for the source's state. Only down is a fault.",
        [({"source": one.source, "state": state}, one.state == state) for one in sources for state in SOURCE_STATES],
    )
    yield _metric(
        "source_age_seconds",
        "Time since the source's last good reading.",
        [({"source": source.source}, source.age_seconds) for source in sources],
    )
    yield _metric(
        "source_read_seconds",
        "How long the source's last reading took.",
        [({"source": source.source}, source.read_seconds) for source in sources],
    )
    yield _metric("store_writable", "0 while the disk refuses writes.", snapshot.storage.writable)
    yield _metric("store_size_bytes", "Size of the store on disk.", snapshot.storage.size_bytes)
