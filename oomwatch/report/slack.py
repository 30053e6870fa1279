"""An incident as a Slack message. Whatever came from a log or a process goes in plain-text blocks, escaped."""

import html
from typing import Any
from urllib.parse import quote

from oomwatch.records.incident import Incident
from oomwatch.report import facts, steps, wording
from oomwatch.report.safe import printable, printable_command

# Slack refuses the whole message if one text is longer.
HEADER_CHARACTERS, SECTION_CHARACTERS = 150, 3000
_ARROW = "→"


def slack_message(incident: Incident, link: str | None, grouped: int = 1) -> dict[str, Any]:
    """`grouped` is how many incidents of one crash loop this message stands for."""
    mark = wording.PROVENANCE_MARKS.get(incident.provenance)
    title = (f"[{mark[0]}] " if mark else "") + (incident.title or incident.cause)
    origin = wording.origin_text(incident.origin)
    details = [origin, incident.launch.model, f"confidence: {incident.confidence}", wording.outcome(incident)]
    details += [wording.incident_time(incident), steps.rank_text(incident), f"{incident.cause} {incident.id}"]
    repeats = [f"{grouped:,} incidents like this since the last message; this is the latest."] if grouped > 1 else []
    fixes = [f"{'or' if at else 'Fix'}: {wording.fix_text(fix, _ARROW)}" for at, fix in enumerate(incident.fixes[:3])]
    command = _whole_command(incident.fixes[0].command if incident.fixes else None)
    step = [f"{label}: {text}" for label, text in steps.failed_step_rows(incident)]
    step += [f"• {line}" for line in steps.request_lines(incident)]
    replay = _whole_command(incident.replay)
    sections = [
        [mark[1] if mark else "", incident.summary],
        [str(steps.first_request(incident) or "")],
        [*repeats, *facts.repeat_lines(incident, _ARROW)],
        [*fixes[:1], *map(wording.fix_reasons, incident.fixes[:1]), *fixes[1:]]
        or [f"Next: {gap.remedy}" for gap in incident.not_observed[:3]],
        [command],
        [f"Avoid {avoid.change}: {avoid.why}" for avoid in incident.avoid[:3]],
        ["The step that failed", *step] if step else [],
        [f"Reproduce it. {wording.replay_hint(replay)}"] if replay else [],
        [replay],
    ]
    blocks: list[dict[str, Any]] = [
        {"type": "header", "text": _plain([title], HEADER_CHARACTERS)},
        {"type": "context", "elements": [_plain([" | ".join(filter(None, details))], SECTION_CHARACTERS)]},
        *({"type": "section", "text": _plain(lines, SECTION_CHARACTERS)} for lines in sections if any(lines)),
    ]
    # What a phone shows, and all that receivers without blocks show. They may read mentions, so no request is in it.
    text = _fit([title, origin or "", incident.launch.model or "", *repeats, *fixes[:1]], SECTION_CHARACTERS)
    if link:
        anchor = f"<{_escape(quote(link, safe=':/?=&%[]', errors='replace'))}|Open the report>"
        blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": anchor, "verbatim": True}})
        text += f"\n{anchor}"
    return {"text": text, "blocks": blocks, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


def _whole_command(command: str | None) -> str:
    """The command, or nothing where it is too long: one that is cut short would do something else."""
    text = printable_command(command or "")
    return text if len(_escape(text)) <= SECTION_CHARACTERS else ""


def _plain(lines: list[str], limit: int) -> dict[str, Any]:
    return {"type": "plain_text", "text": _fit(lines, limit), "emoji": False}


def _fit(lines: list[str], limit: int) -> str:
    text = "\n".join(_escape(line) for line in lines if line)
    if len(text) <= limit:
        return text
    kept = text[: limit - 1]
    inside_escape = kept.rfind("&") > kept.rfind(";")
    return (kept[: kept.rfind("&")] if inside_escape else kept) + "…"


def _escape(text: str) -> str:
    return html.escape(printable(text), quote=False)
