"""A report's sections as plain labelled text, so that every format says the same."""

from dataclasses import dataclass, replace

from oomwatch.records.incident import Event, Incident
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuProcess, GpuState, HostState
from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.records.timeline import Peak, Timeline
from oomwatch.records.units import GIB, counted, format_duration
from oomwatch.report import wording
from oomwatch.report.ledger_view import footprint
from oomwatch.report.mixing import Mix, split_mixed
from oomwatch.report.steps import Named, largest_by_phase, step_line
from oomwatch.report.thinning import trimmed
from oomwatch.report.wording import percent, size, size_of

Row = tuple[str, str]

MAX_SHOWN_REPORTS = 20
_SHOWN_PEAKS = 6
# Errors give sizes to a hundredth of a GiB.
_ROUNDING_BYTES = GIB // 100
_OWNERS = {"vllm": "this server", "other": "another process", "leftover": "leftover vLLM", "unknown": "owner unknown"}


@dataclass(frozen=True, slots=True)
class Verdict:
    """What a log without incidents amounts to."""

    healthy: bool
    title: str
    summary: str


def quiet_verdict(explanation: Explanation) -> Verdict:
    served, warnings = explanation.served, explanation.warnings
    title = "No memory failure in this log"
    summary = "The server started and served." if served else "The log doesn't show the server serving."
    if served and warnings:
        title = f"No failure in this log, but {counted(len(warnings), 'warning')}"
    if reason := explanation.stop_reason:
        summary += f" How it ended: {reason[0].lower()}{reason[1:]}."
    elif not served:
        title = "No failure in this log, but it doesn't show the server serving"
        summary = (
            "The server may still be loading, or the log may be cut short. A process that is killed for host memory "
            "leaves no last line either. Check the server's exit status, and pass the whole log."
        )
    return Verdict(served and not warnings, title, f"{summary} {footprint(explanation.ledger, explanation.launch)}")


def for_reading(explanation: Explanation) -> Explanation:
    """Return it with only the last report of each distinct failure, fatal and newest first, and notes that say so."""
    latest: dict[str, PostMortem] = {}
    for report in reversed(explanation.reports):
        latest.setdefault(report.incident.fingerprint or report.incident.id, report)
    shown = sorted(latest.values(), key=lambda report: not report.incident.fatal)[:MAX_SHOWN_REPORTS]
    notes = list(explanation.notes)
    last_fatal = next((report.incident for report in shown if report.incident.fatal), None)
    if last_fatal and explanation.served and (last_fatal.phase == "load" or last_fatal.impact.down_seconds is not None):
        notes.append("A later start in this log reached serving.")
    if len(shown) < len(explanation.reports):
        notes.append(
            f"Showing {len(shown)} of {len(explanation.reports):,} incidents: the latest of each kind. "
            "--format json lists them all."
        )
    # One start is the whole report.
    starts = explanation.starts if len(explanation.starts) > 1 else []
    return replace(explanation, reports=shown, notes=notes, starts=starts)


def repeat_lines(incident: Incident, arrow: str = "->") -> list[str]:
    repeat, lines = incident.repeat, []
    if repeat.count > 1:
        since = f" since {wording.utc(repeat.first_time)}" if repeat.first_time is not None else ""
        lines.append(f"This has happened {repeat.count:,} times{since}.")
    if incident.comparison and incident.comparison.summary:
        lines.append(incident.comparison.summary)
    if repeat.changed_flags:
        changes = "; ".join(wording.change_text(change, arrow) for change in repeat.changed_flags)
        lines.append(f"Changed since the last good start: {changes}")
    return lines


def impact_rows(incident: Incident) -> list[Row]:
    impact = incident.impact
    counts = [
        ("Requests running", impact.running),
        ("Requests waiting", impact.waiting),
        ("Preemptions", impact.preemptions),
    ]
    rows = [(label, f"{count:,}") for label, count in counts if count is not None]
    if impact.kv_usage is not None:
        rows.append(("KV pool in use", percent(impact.kv_usage)))
    if impact.down_seconds is not None:
        rows.append(("Time down", format_duration(impact.down_seconds)))
    elif incident.fatal:
        rows.append(("Time down", "unknown, or still down"))
    return rows


def event_rows(incident: Incident) -> list[Row]:
    """The events, with a fatal failure in its place among them."""
    events = list(incident.events)
    if events and incident.fatal and all(event.text != incident.title for event in events):
        failure = Event(incident.title, incident.time, incident.stamp)
        events.insert(next((at for at, event in enumerate(events) if _follows(event, failure)), len(events)), failure)
    return [(wording.event_time(event), event.text) for event in events]


def _follows(event: Event, failure: Event) -> bool:
    """Lines that were read together share a time, so only an event from elsewhere may follow at an equal one."""
    if event.time is None or failure.time is None:
        return False
    return event.time > failure.time or (event.time == failure.time and event.line is None)


def launch_rows(launch: Launch) -> list[Row]:
    details = ", ".join(part for part in (launch.engine and f"engine {launch.engine}", launch.platform) if part)
    version = (launch.version or "version unknown") + (f" ({details})" if details else "")
    model = launch.model and launch.model + (f" ({launch.architecture})" if launch.architecture else "")
    in_effect = {flag: value for flag, value in launch.resolved.items() if launch.flags.get(flag) != value}
    rows = [
        ("Model", model),
        ("vLLM", version if launch.version or details else None),
        ("Flags set" if launch.flags_complete else "Flags seen", _flags(launch.flags)),
        ("In effect", _flags(in_effect)),
        ("Environment", " ".join(f"{name}={value}" for name, value in launch.env.items())),
    ]
    return [(label, value) for label, value in rows if value]


def setup_rows(incident: Incident) -> list[Row]:
    gpus = [(f"GPU {gpu.gpu}", _gpu_text(incident, gpu)) for gpu in sorted(incident.gpus, key=lambda gpu: gpu.gpu)]
    return launch_rows(incident.launch) + gpus + _host_rows(incident.host or HostState())


def _gpu_text(incident: Incident, gpu: GpuState) -> str:
    """The ledger's GPU has the ledger's figure. Any other figure says when it was read."""
    ledger, used, processes, free = incident.ledger, gpu.used_bytes, gpu.processes, None
    when = "just before the failure" if incident.fatal else "during the incident"
    if (gpu.gpu, gpu.uuid) == (ledger.gpu, ledger.uuid) and ledger.basis.get("headroom_bytes") == "measured":
        used, when = (ledger.total_bytes or 0) - (ledger.headroom_bytes or 0), "at the worst peak"
        # What the server itself held was read at another moment.
        processes = [replace(each, used_bytes=None) if each.owner == "vllm" else each for each in processes]
        free = free_text(incident)
    elif not gpu.uuid:
        # Only NVML gives a UUID.
        when = "when nvidia-smi was run"
    total = size(gpu.total_bytes) if gpu.total_bytes else None
    use = total if used is None else f"{size_of(used, gpu.total_bytes)} in use {when}"
    head = ", ".join(filter(None, [gpu.name, use, gpu.note])) or "use unknown"
    return "; ".join(filter(None, [head, free, *map(process_text, processes)]))


def free_text(incident: Incident) -> str | None:
    free, headroom = incident.impact.free_bytes, incident.ledger.headroom_bytes
    if free is None:
        return None
    fell = headroom is not None and free - headroom > _ROUNDING_BYTES
    return "use fell after the peak, and " * fell + f"{size(free)} were free when it failed"


def process_text(process: GpuProcess) -> str:
    holds = "" if process.used_bytes is None else f" holds {size(process.used_bytes)}"
    return f"{process.name or 'process'} (PID {process.pid}, {_OWNERS[process.owner]}){holds}"


def _host_rows(host: HostState) -> list[Row]:
    rows = []
    if host.tree_bytes is not None:
        rows.append(("vLLM's RAM", size(host.tree_bytes)))
    if (used := host.cgroup_held_bytes) is not None:
        rows.append(("Container RAM", size_of(used, host.cgroup_limit_bytes)))
    elif host.cgroup_limit_bytes is not None:
        rows.append(("Container RAM", f"limit {size(host.cgroup_limit_bytes)}"))
    if host.available_bytes is not None:
        rows.append(("Host RAM", f"{size_of(host.available_bytes, host.total_bytes)} available"))
    if host.shm_used_bytes is not None:
        rows.append(("/dev/shm", size_of(host.shm_used_bytes, host.shm_total_bytes)))
    if host.stale_files:
        more = f" and {len(host.stale_files) - 1} more" * (len(host.stale_files) > 1)
        rows.append(("Stale files", f"{size(host.stale_bytes)} in {host.stale_files[0].path}{more}"))
    return rows


def _moment(timeline: Timeline, time: float) -> str:
    if timeline.relative:
        return wording.elapsed(time - timeline.start)
    return wording.utc(time, "%H:%M:%S" if timeline.end - timeline.start < 86400 else "%m-%d %H:%M:%S")


def timeline_scope(timeline: Timeline) -> str:
    length = format_duration(timeline.end - trimmed(timeline).start)
    return f"{length} on the log's own clock" if timeline.relative else f"{length} up to {wording.utc(timeline.end)}"


def timeline_rows(timeline: Timeline) -> list[Row]:
    """The time spent in each phase, and the last peaks, for the formats without a chart."""
    plain, mixed = split_mixed(timeline)
    spans = [(span.start, span.end, wording.phase_name(span.phase)) for span in plain]
    seconds: dict[str, float] = {}
    for start, end, name in sorted(spans + [(span.start, span.end, wording.MIXED) for span in mixed]):
        overlap = min(end, timeline.end) - max(start, timeline.start)
        if overlap > 0:
            seconds[name] = seconds.get(name, 0) + overlap
    phases = ", ".join(
        f"{name} {format_duration(total) if total >= 1 else 'under 1 s'}"
        for name, total in seconds.items()
        if total >= 1 or name != "unknown"
    )
    rows = [("Phases:", phases)] * bool(phases)
    if wording.MIXED in seconds:
        rows.append(("Mixed:", "prefill and decode in the same second"))
    prefill = sum(sample.prefill_seconds or 0 for sample in timeline.samples)
    if busy := prefill + sum(sample.decode_seconds or 0 for sample in timeline.samples):
        rows.append(("Steps:", Mix(prefill / busy, timed=True).text()))
    return rows + peak_rows(timeline)


def largest_step_rows(timeline: Timeline) -> list[tuple[str, Named]]:
    """The largest step of each phase, with its time as the label."""
    rows = [(step, step_line(step)) for step in largest_by_phase(timeline.steps)]
    return [(_moment(timeline, step.time), replace(line, before=f"{step.phase}: {line.before}")) for step, line in rows]


def peak_text(peak: Peak) -> str:
    down = "as vLLM went down" if peak.owner == "vllm" else "while vLLM was down"
    during = down if peak.phase == "down" else f"during {wording.phase_name(peak.phase, peak.stage)}"
    if peak.confidence != "high":
        during += f", {peak.confidence} confidence"
    if peak.memory == "kv":
        return f"KV pool reached {size(peak.used_bytes) if peak.kv_usage is None else percent(peak.kv_usage)} {during}"
    what = "Host memory" if peak.memory == "host" else "GPU" if peak.gpu is None else f"GPU {peak.gpu}"
    rise = f"rose by {size(peak.rise_bytes)} to" if peak.rise_bytes else "reached"
    if peak.working_bytes is not None:
        moved = f"; its use {rise} {size(peak.used_bytes)}" if peak.rise_bytes else ""
        return f"A step took {size(peak.working_bytes)} of {'the ' * (peak.gpu is None)}{what} {during}{moved}"
    return f"{what} {rise} {size(peak.used_bytes)} {'by another process' if peak.owner == 'neighbour' else during}"


def distinct_peaks(timeline: Timeline) -> list[Peak]:
    """The peaks in order of time. Where GPUs rose together, only the fullest GPU's is kept."""
    moments: dict[tuple[int, str], Peak] = {}
    for peak in sorted(timeline.peaks, key=lambda peak: peak.used_bytes or 0):
        moments[int(peak.time), peak.memory] = peak
    return sorted(moments.values(), key=lambda peak: peak.time)


def peak_rows(timeline: Timeline) -> list[Row]:
    """The last few peaks: those nearest to the incident."""
    return [(_moment(timeline, peak.time), peak_text(peak)) for peak in distinct_peaks(timeline)[-_SHOWN_PEAKS:]]


def _flags(flags: dict[str, str]) -> str:
    return " ".join(flag if value == "true" else f"{flag}={value}" for flag, value in flags.items())
