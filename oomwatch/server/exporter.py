"""A snapshot as Prometheus metrics. docs/metrics.md lists them.

Rendering keeps no state, so a scrape resets nothing. An unknown figure has no series.
"""

import math
from collections import Counter
from functools import partial
from typing import Literal

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from oomwatch import __version__
from oomwatch.records.ledger import LEDGER_PARTS
from oomwatch.records.machine import HostProcess
from oomwatch.records.origin import Replica
from oomwatch.records.snapshot import PEAK_WINDOW_SECONDS, GpuStatus, Snapshot
from oomwatch.records.vocabulary import CAUSES, PHASES, STAGES, WARNING_KINDS, Phase
from oomwatch.report.links import report_url

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_LABEL_LENGTH = 300
SOURCE_STATES = ("up", "down", "waiting", "off")
WINDOW = f"in the last {PEAK_WINDOW_SECONDS} seconds"


def render_metrics(snapshot: Snapshot) -> bytes:
    metrics = _Metrics()
    for add_group in (_server, _gpus, _steps, _ledger, _kv_pool, _host, _incidents, _forecasts, _health):
        add_group(snapshot, metrics)
    return generate_latest(metrics)


class _Metrics(Collector):
    def __init__(self) -> None:
        self._by_name: dict[str, Metric] = {}

    def add(self, name: str, meaning: str, value: float | None, /, **labels: object) -> None:
        """One series: of a counter where the name ends in `_total`, else of a gauge."""
        name = f"oomwatch_{name}"
        kind: Literal["counter", "gauge"] = "counter" if name.endswith("_total") else "gauge"
        if name not in self._by_name:
            self._by_name[name] = Metric(name.removesuffix("_total"), meaning, kind)
        metric = self._by_name[name]
        texts = {key: _label(text) for key, text in labels.items() if text is not None}
        # Prometheus drops a whole scrape, or a sample at random, over a repeated series.
        if value is not None and math.isfinite(value) and all(sample.labels != texts for sample in metric.samples):
            metric.add_sample(name, texts, value)

    def collect(self) -> list[Metric]:
        return [metric for metric in self._by_name.values() if metric.samples]


def _label(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "".join(character if character.isprintable() else " " for character in str(value)[:MAX_LABEL_LENGTH])


def _server(snapshot: Snapshot, metrics: _Metrics) -> None:
    identity = {
        "version": __version__,
        "model": snapshot.launch.model,
        "vllm_version": snapshot.launch.version,
        "provenance": snapshot.provenance,
    }
    metrics.add("info", "What is watched. Provenance is real, replay or simulated.", 1, **identity)
    metrics.add("server_info", "What runs where.", 1, **_server_labels(snapshot))
    meaning = "0 where it is no fault that nothing serves: a headless worker, a finished job, a pod not yet started."
    metrics.add("should_serve", meaning, snapshot.should_serve)
    for phase in PHASES:
        metrics.add("phase", "1 for the current phase.", phase == snapshot.phase, phase=phase)
    loading = snapshot.stage if snapshot.phase == "load" else None
    for stage in STAGES:
        metrics.add("load_stage", "1 for the current stage of a load.", stage == loading, stage=stage)
    metrics.add("prefill_share_ratio", "Prompt tokens' share of the tokens computed.", snapshot.prefill_share)
    for state, count in (("running", snapshot.workload.running), ("waiting", snapshot.workload.waiting)):
        metrics.add("requests", "Requests in vLLM's scheduler.", count, state=state)
    metrics.add("restarts_total", "Starts of vLLM seen after the first.", snapshot.restarts)


def _server_labels(snapshot: Snapshot) -> dict[str, object]:
    """The prefixes keep these labels apart from a target's own `namespace`, `pod` or `node`."""
    origin, replica = snapshot.origin, snapshot.replica or Replica()
    return {
        "model": snapshot.launch.model,
        "vllm_version": snapshot.launch.version,
        "provenance": snapshot.provenance,
        **{f"origin_{name}": getattr(origin, name) for name in ("host", "namespace", "pod", "node", "workload")},
        **{f"replica_{name}": getattr(replica, name) for name in ("id", "node_rank", "nodes")},
    }


def _gpus(snapshot: Snapshot, metrics: _Metrics) -> None:
    for gpu in snapshot.gpus:
        state = gpu.state
        add = partial(metrics.add, **_gpu_labels(state.gpu, state.uuid))
        add("gpu_info", "A GPU of vLLM's, by its NVML index.", 1, uuid=state.uuid, name=state.name)
        add("gpu_memory_capacity_bytes", "GPU memory, without the driver's reserve.", state.total_bytes)
        add("gpu_memory_used_bytes", "GPU memory in use.", state.used_bytes)
        for owner, size in _owners(gpu).items():
            add("gpu_memory_owner_bytes", "GPU memory in use, by owner.", size, owner=owner)
        add("gpu_memory_leftover_bytes", "GPU memory held by what an earlier vLLM left running.", _leftover_bytes(gpu))
        add("gpu_memory_budget_bytes", "The part of the GPU that vLLM's flags claim for it.", gpu.budget_bytes)
        add("gpu_memory_peak_bytes", f"Greatest use {WINDOW}.", gpu.peak_bytes)
        add("gpu_memory_headroom_bytes", "What is left at the worst peak since vLLM started.", gpu.headroom_bytes)
        for phase, size in _rises(gpu).items():
            meaning = "What each phase has added to the high-water mark since vLLM started."
            add("gpu_memory_rise_bytes", meaning, size, phase=phase)
        for phase, size in gpu.working_bytes.items():
            meaning = f"The most that a step took {WINDOW}, above what stays allocated between steps."
            add("gpu_memory_working_bytes", meaning, size, phase=phase)
        add("gpu_memory_resident_bytes", "What PyTorch keeps allocated between steps.", gpu.resident_bytes)
        add("gpu_xid_errors_total", "Xid errors seen.", gpu.xid_errors)


def _gpu_labels(index: int | None, uuid: str | None) -> dict[str, object]:
    """MIG devices share their parent's index."""
    return {"gpu": index, "uuid": uuid if uuid and uuid.startswith("MIG-") else None}


def _owners(gpu: GpuStatus) -> dict[str, int | None]:
    return {"vllm": gpu.state.vllm_bytes, "other": gpu.state.other_bytes, "unattributed": gpu.state.unattributed_bytes}


def _leftover_bytes(gpu: GpuStatus) -> int | None:
    if gpu.state.other_bytes is None:
        return None
    return sum(process.used_bytes or 0 for process in gpu.state.processes if process.owner == "leftover")


def _rises(gpu: GpuStatus) -> dict[Phase, int]:
    # On a measured GPU, no rise while serving is a finding. A load may have come before oomwatch did.
    measured: dict[Phase, int] = {} if gpu.state.used_bytes is None else {"prefill": 0, "decode": 0}
    return measured | gpu.rise_bytes


def _steps(snapshot: Snapshot, metrics: _Metrics) -> None:
    if probe := snapshot.probe:
        metrics.add("steps_total", "The engine's steps since vLLM started.", probe.steps)
        metrics.add("steps_dropped_total", "Steps whose figures the probe could not send.", probe.dropped_steps)
        for phase, seconds in (("prefill", probe.prefill_seconds), ("decode", probe.decode_seconds)):
            meaning = "Time in steps since vLLM started. A step that computes a prompt is prefill's."
            metrics.add("step_seconds_total", meaning, seconds, phase=phase)


def _ledger(snapshot: Snapshot, metrics: _Metrics) -> None:
    ledger = snapshot.ledger
    meaning = "Where the tightest GPU's memory went. The parts add up to its capacity."
    for part in LEDGER_PARTS:
        labels = {"part": part.removesuffix("_bytes"), "basis": ledger.basis.get(part)}
        metrics.add("ledger_bytes", meaning, getattr(ledger, part), **labels)
    gpu = _gpu_labels(ledger.gpu, ledger.uuid)
    metrics.add("ledger_capacity_bytes", "Capacity of the tightest GPU.", ledger.total_bytes, **gpu)


def _kv_pool(snapshot: Snapshot, metrics: _Metrics) -> None:
    usage = snapshot.workload.kv_usage
    metrics.add("kv_pool_tokens", "Tokens that the KV pool holds.", snapshot.ledger.kv_tokens)
    metrics.add("kv_usage_ratio", "Share of the KV pool in use, in the fullest engine.", usage)
    metrics.add("kv_peak_usage_ratio", f"Greatest share of the KV pool in use {WINDOW}.", snapshot.kv_peak_usage)
    exhausted = snapshot.kv_exhausted if snapshot.kv_exhausted or usage is not None else None
    metrics.add("kv_exhausted", "1 while an episode of KV exhaustion is open.", exhausted)
    metrics.add("kv_preemptions_total", "Requests preempted since vLLM started.", snapshot.workload.preemptions)


def _host(snapshot: Snapshot, metrics: _Metrics) -> None:
    host = snapshot.host
    metrics.add("host_memory_resident_bytes", "Anonymous and shared memory of vLLM's processes.", host.tree_bytes)
    metrics.add("host_memory_shared_bytes", "vLLM's shared memory, with each segment once.", host.shared_bytes)
    metrics.add("host_memory_peak_bytes", f"vLLM's greatest use of host memory {WINDOW}.", snapshot.host_peak_bytes)
    metrics.add("host_memory_cgroup_bytes", "Memory charged to vLLM's cgroup.", host.cgroup_used_bytes)
    metrics.add(
        "host_memory_unreclaimable_bytes", "The cgroup's use without page cache.", host.cgroup_unreclaimable_bytes
    )
    metrics.add("host_memory_limit_bytes", "Memory limit of vLLM's cgroup or container.", host.cgroup_limit_bytes)
    metrics.add("host_memory_available_bytes", "Memory available on the machine.", host.available_bytes)
    metrics.add("host_memory_capacity_bytes", "The machine's memory.", host.total_bytes)
    metrics.add("host_oom_kills_total", "Processes that the kernel killed in vLLM's cgroup.", host.cgroup_oom_kills)
    metrics.add("shm_used_bytes", "Use of vLLM's /dev/shm.", host.shm_used_bytes)
    metrics.add("shm_capacity_bytes", "Size of vLLM's /dev/shm.", host.shm_total_bytes)
    metrics.add("shm_stale_bytes", "Size of the files in /dev/shm that an earlier vLLM left.", host.stale_bytes)
    for (process, kind), size in _by_name_and_kind(host.processes).items():
        meaning = "Resident memory of vLLM's processes, by name and kind."
        metrics.add("host_memory_process_bytes", meaning, size, process=process, kind=kind)


def _by_name_and_kind(processes: list[HostProcess]) -> Counter[tuple[str, str]]:
    """A PID would make new series with every start."""
    sizes: Counter[tuple[str, str]] = Counter()
    for process in processes:
        kinds = {"anonymous": process.anonymous_bytes, "file": process.file_bytes, "shared": process.shared_bytes}
        sizes.update({(_label(process.name), kind): size for kind, size in kinds.items() if size is not None})
    return sizes


def _incidents(snapshot: Snapshot, metrics: _Metrics) -> None:
    counts = {(cause, fatal): 0 for cause in CAUSES for fatal in (True, False)}
    for entry in snapshot.incident_counts:
        counts[entry.cause, entry.fatal] += entry.count
    for (cause, fatal), count in counts.items():
        metrics.add("incidents_total", "Incidents since oomwatch started.", count, cause=cause, fatal=fatal)
    if last := snapshot.last_incident:
        labels = {
            "cause": last.cause,
            "phase": last.phase,
            "fatal": last.fatal,
            "report": report_url(snapshot.public_url or "", last.id),
        }
        metrics.add("last_incident_timestamp_seconds", "When the latest incident began.", last.time, **labels)
        then = {"model": last.model, "vllm_version": last.vllm_version, "report": labels["report"]}
        meaning = "What ran where when the latest incident began."
        metrics.add("last_incident_info", meaning, 1, **_server_labels(snapshot) | then)


def _forecasts(snapshot: Snapshot, metrics: _Metrics) -> None:
    active = {warning.kind for warning in snapshot.warnings}
    for kind in WARNING_KINDS:
        metrics.add("warning", "1 while a forecast of this kind holds.", kind in active, kind=kind)
    timed = [(one.seconds_to_limit, one.kind) for one in snapshot.warnings if one.seconds_to_limit is not None]
    # Of two of a kind, the sooner is kept.
    for seconds, kind in sorted(timed):
        metrics.add("warning_time_to_limit_seconds", "Estimated time until the limit is reached.", seconds, kind=kind)


def _health(snapshot: Snapshot, metrics: _Metrics) -> None:
    for source in snapshot.sources:
        add = partial(metrics.add, source=source.source)
        add("source_up", "1 while the source delivers readings.", source.state == "up")
        for state in SOURCE_STATES:
            add("source_state", "1 for the source's state. Only down is a fault.", source.state == state, state=state)
        add("source_age_seconds", "Time since the source's last good reading.", source.age_seconds)
        add("source_read_seconds", "How long the source's last reading took.", source.read_seconds)
    metrics.add("store_writable", "0 while the disk refuses writes.", snapshot.storage.writable)
    metrics.add("store_size_bytes", "Size of the store on disk.", snapshot.storage.size_bytes)
