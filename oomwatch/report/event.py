"""An incident as the reason and the message of a Kubernetes Event."""

from oomwatch.records.incident import Incident
from oomwatch.records.units import shortened
from oomwatch.records.vocabulary import Cause
from oomwatch.report import wording
from oomwatch.report.safe import printable

# The API's limit for an event's note (NoteLengthLimit in its validation).
MESSAGE_BYTES = 1024
_REASONS: dict[Cause, str] = {"kv_exhaustion": "VLLMKVPoolFull", "killed": "VLLMFailed", "not_memory": "VLLMFailed"}
_TITLE_BYTES, _FIX_BYTES, _LINK_BYTES = 200, 300, 300


def event_reason(incident: Incident) -> str:
    return _REASONS.get(incident.cause, "VLLMOutOfMemory")


def event_message(incident: Incident, link: str | None) -> str:
    """One line. The summary gets the room that the verdict, the fix and the way to the report leave."""
    mark = wording.PROVENANCE_MARKS.get(incident.provenance)
    title = _fit((f"[{mark[0]}] " if mark else "") + incident.title, _TITLE_BYTES)
    verdict = f"{title} ({incident.cause}, {incident.confidence} confidence)."
    fixes = [f"Fix: {wording.fix_text(fix)}." for fix in incident.fixes]
    remedies = [f"Next: {wording.sentence(gap.remedy)}" for gap in incident.not_observed]
    advice = _fit([*fixes, *remedies, ""][0], _FIX_BYTES)
    whole_link = link and len(printable(link).encode()) <= _LINK_BYTES
    report = printable(f"Report: {link}" if whole_link else f"Report: oomwatch report {incident.id}")
    room = MESSAGE_BYTES - len(f"{verdict}  {advice} {report}".encode())
    return " ".join(filter(None, [verdict, _fit(incident.summary, room), advice, report]))


def _fit(text: str, most_bytes: int) -> str:
    text = printable(text)
    if len(text.encode()) <= most_bytes:
        return text
    return shortened(text, len(text.encode()[: most_bytes - len(" ...")].decode(errors="ignore")))
