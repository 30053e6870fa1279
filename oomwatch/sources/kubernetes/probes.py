"""Whether the kubelet ended a run because a probe failed. Its exit status alone looks like any other kill."""

import re

from oomwatch.engine.redaction import redact
from oomwatch.sources.kubernetes.api import Json
from oomwatch.sources.kubernetes.formats import parse_time
from oomwatch.sources.kubernetes.pod import ContainerRun

PROBE_KILL = re.compile(r"failed (startup|liveness) probe")
# An orderly stop, SIGKILL after the grace period, and SIGTERM.
STOPPED_EXIT_CODES = (0, 137, 143)
MAX_MESSAGE_LENGTH = 300


def reported_probe_kill(run: ContainerRun, container: str, events: list[Json]) -> str | None:
    """The kubelet's `Killing` event, with the probe's last complaint."""
    during = [event for event in events if _is_about(event, container) and _happened_during(event, run)]
    for message in _messages(during, "Killing"):
        if kill := PROBE_KILL.search(message):
            complaints = [text for text in _messages(during, "Unhealthy") if text.lower().startswith(kill[1])]
            return f"{message} ({complaints[-1]})" if complaints else message
    return None


def inferred_probe_kill(run: ContainerRun, container: str, allowance: float | None) -> str | None:
    """For a run that was last seen still starting. The kubelet drops events when a pod has had many."""
    if not allowance or run.started is None or run.finished is None or run.exit_code not in STOPPED_EXIT_CODES:
        return None
    lifetime = run.finished - run.started
    if lifetime < allowance:
        return None
    return (
        f"Container {container} had not passed its startup probe when it was stopped after {lifetime:.0f} s. "
        f"The probe can give up after {allowance:.0f} s, so it is the likely cause (inferred: no event says so)"
    )


def _messages(events: list[Json], reason: str) -> list[str]:
    texts = (str(event.get("message")) for event in events if event.get("reason") == reason)
    return [redact(text)[:MAX_MESSAGE_LENGTH] for text in texts]


def _is_about(event: Json, container: str) -> bool:
    subject = event.get("involvedObject")
    return isinstance(subject, dict) and subject.get("fieldPath") == f"spec.containers{{{container}}}"


def _happened_during(event: Json, run: ContainerRun) -> bool:
    """Repeats are folded into one event, which keeps the first time and the last."""
    if run.started is None or run.finished is None:
        return False
    series = event.get("series")
    times = [event.get(key) for key in ("firstTimestamp", "lastTimestamp", "eventTime")]
    times.append(series.get("lastObservedTime") if isinstance(series, dict) else None)
    # Times are whole seconds, and the kill of one run can share its second with the start of the next.
    return any(run.started < int(time) <= run.finished for time in map(parse_time, times) if time is not None)
