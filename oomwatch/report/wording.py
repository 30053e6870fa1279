"""The words that every format uses for phases, times, changes and sizes."""

import re
from datetime import datetime, timezone

from oomwatch.records.incident import UNSAVED_INPUT, UNSEEN_FLAGS, Change, Event, Fix, Forecast, Gap, Incident, Value
from oomwatch.records.origin import Origin
from oomwatch.records.units import format_bytes, format_duration
from oomwatch.records.vocabulary import Phase, Provenance, Stage

UNKNOWN = "unknown"
MIXED = "mixed"

STAGE_NAMES: dict[Stage, str] = {
    "init": "initializing",
    "weights": "loading weights",
    "profile": "memory profile",
    "kv_alloc": "allocating the KV pool",
    "graph_capture": "CUDA graph capture",
    "warmup": "warm-up",
}
# The mark, and what it means. Real data carries none.
PROVENANCE_MARKS: dict[Provenance, tuple[str, str]] = {
    "simulated": ("Simulated", "Real vLLM, simulated GPU. These are not a real GPU's figures."),
    "replay": ("Replay", "A recording, played back: real vLLM, simulated GPU."),
}
SOURCE_NAMES = {
    "nvml": "GPU (NVML)",
    "vllm_metrics": "vLLM metrics",
    "log": "vLLM log",
    "process": "Processes",
    "kubernetes": "Kubernetes",
    "probe": "Probe",
}
_PLAIN_FIRST_WORD = re.compile(r"(?!(?:vllm|oomwatch|kubectl|docker|dmesg|journalctl|pip)\b)[a-z][a-z']*[,;]?(?: |$)")
_ACTIONS = {
    "free_gpu": "Free the GPU",
    "smaller_weights": "Use smaller weights",
    "raise_host_memory": "Raise the host memory limit",
    "raise_shm": "Enlarge /dev/shm",
    "limit_requests": "Limit the requests",
}


def provenance_mark(provenance: Provenance, notice: str | None) -> tuple[str, str] | None:
    """The mark, with a demo's own notice in place of the general meaning."""
    mark = PROVENANCE_MARKS.get(provenance)
    return (mark[0], sentence(notice.removeprefix(f"{mark[0]}: "))) if mark and notice else mark


def phase_name(phase: Phase, stage: Stage | None = None) -> str:
    if stage and phase == "load":
        return f"load ({STAGE_NAMES[stage]})"
    return "KV growth" if phase == "kv_growth" else phase


def size(value: float | None) -> str:
    return UNKNOWN if value is None else format_bytes(value)


def size_of(used: float | None, limit: float | None) -> str:
    return f"{size(used)} of {size(limit)}" if limit else size(used)


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def sentence(text: str) -> str:
    """The text with a capital and a full stop. A first word such as `vLLM`, `kubectl` or a flag keeps its case."""
    return _closed(text[0].upper() + text[1:] if _PLAIN_FIRST_WORD.match(text) else text)


def cost_text(fix: Fix) -> str:
    """The cost, and whether the fix was proved by a restart or has a value that nothing checked."""
    unchecked = not fix.checked and any(change.direction in ("up", "down") for change in fix.changes)
    checks = ["The value is unchecked."] * unchecked
    checks += ["Checked by a restart: it survived a rehearsal."] * (fix.checked == "restart")
    return " ".join([f"Cost: {_closed(fix.cost)}"] * bool(fix.cost) + checks)


def fix_reasons(fix: Fix) -> str:
    return f"{sentence(fix.why)} {cost_text(fix)}".strip()


def replay_hint(command: str) -> str:
    """What the replay command does, and what to fill in."""
    hints = ["This starts a server of its own, and sends it requests of the same shape."]
    no_gpu = "" if " --gpu-memory " in command else ", or --gpu-memory CARD if you have no free GPU"
    hints.append(f"Before --replay, add --fix to prove a fix{no_gpu}.")
    if UNSAVED_INPUT in command:
        hints.append(f"Save the input to a file, and put its name in place of {UNSAVED_INPUT}.")
    if UNSEEN_FLAGS in command:
        hints.append(f"The server's whole command wasn't seen: put yours in place of the one with {UNSEEN_FLAGS}.")
    return " ".join(hints)


def gap_text(gap: Gap) -> str:
    return f"{sentence(gap.what)} {sentence(gap.remedy)}".strip()


def utc(time: float, pattern: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    try:
        return datetime.fromtimestamp(time, timezone.utc).strftime(pattern)
    except (OverflowError, ValueError, OSError):
        return UNKNOWN


def elapsed(seconds: float) -> str:
    """'+0:05', '+12:30', '+3:00:00'."""
    minutes, second = divmod(round(abs(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    clock = f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"
    return ("-" if seconds <= -0.5 else "+") + clock


def incident_time(incident: Incident) -> str | None:
    if incident.time is not None:
        return utc(incident.time)
    return f"{incident.stamp} (the log's clock)" if incident.stamp else None


def place_text(origin: Origin) -> str | None:
    """'serving/chat-0' for a pod, and otherwise the host."""
    return "/".join(filter(None, [origin.namespace, origin.pod])) if origin.pod else origin.host


def origin_text(origin: Origin) -> str | None:
    """'pod serving/chat-0, workload chat, node gpu-3', or 'host gpu-3'."""
    parts = {"pod" if origin.pod else "host": place_text(origin), "workload": origin.workload, "node": origin.node}
    return ", ".join(f"{kind} {name}" for kind, name in parts.items() if name) or None


def event_time(event: Event) -> str:
    if event.time is not None:
        return utc(event.time, "%m-%d %H:%M:%S")
    return event.stamp or (f"line {event.line}" if event.line else "")


def outcome(incident: Incident) -> str:
    if incident.fatal:
        return "fatal"
    if incident.time is None:
        return "not fatal"
    if incident.end is None:
        return "ongoing"
    lasted = incident.end - incident.time
    return f"not fatal, lasted {format_duration(lasted)}" if lasted >= 1 else "not fatal"


def is_action(change: Change) -> bool:
    return change.name.startswith("action:")


def change_text(change: Change, arrow: str = "->") -> str:
    """'--max-num-seqs 1024 -> 256', 'add --enforce-eager', 'Free the GPU'."""
    name, before, after = change.name.removeprefix("env:"), _value(change.from_), _value(change.to)
    if is_action(change):
        action = name.removeprefix("action:")
        name = _ACTIONS.get(action, action.replace("_", " ").capitalize())
        return name if after is None else f"{name}: {after}" if before is None else f"{name}: {before} {arrow} {after}"
    if change.direction == "unset":
        return f"remove {name}"
    if after is None:
        verb = {"up": "raise", "down": "lower", "set": "set"}.get(change.direction or "", "change")
        return f"{verb} {name}" + (f" (now {before})" if before is not None else "")
    if change.name.startswith("env:"):
        return f"{name}={after}" + (f" (was {before})" if before is not None else "")
    if after == "true":
        return f"add {name}"
    return f"{name} {after}" if before is None else f"{name} {before} {arrow} {after}"


def fix_text(fix: Fix, arrow: str = "->") -> str:
    return " and ".join(change_text(change, arrow) for change in fix.changes)


def warning_text(warning: Forecast) -> str:
    return f"{sentence(warning.summary)} {sentence(warning.advice)}".strip()


def _closed(text: str) -> str:
    return text if not text or text.endswith((".", "!", "?")) else f"{text}."


def _value(value: Value) -> str | None:
    if isinstance(value, bool):
        return str(value).lower()
    return None if value is None else str(value)
