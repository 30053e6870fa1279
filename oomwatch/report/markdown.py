"""Reports as Markdown for a ticket. Foreign text goes through `_prose`, `_code` or `_block`, and never into a table."""

import re

from oomwatch.records.incident import Change, Incident
from oomwatch.records.ledger import Ledger
from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.report import facts, steps, wording
from oomwatch.report.ledger_view import ledger_rows, ledger_scope, ledger_unknowns
from oomwatch.report.safe import printable, printable_command

# Trackers turn these into links, mentions or emoji even when escaped, but not inside a code span.
_LIVE_WORD = re.compile(r"//|www\.|@|#\d|:\w*[a-z]\w*:|^--\w|\w\.[a-z]{2}", re.IGNORECASE)
_PUNCTUATION = re.compile(r"[\\`*_\[\]<>|~&#$]")
_LIST_OPENER = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[-+=]))")


def explanation_markdown(explanation: Explanation) -> str:
    warnings = _section("Warnings", [_prose(wording.warning_text(warning)) for warning in explanation.warnings])
    if explanation.reports:
        blocks = [block for report in explanation.reports for block in _report(report)] + warnings
    else:
        verdict = facts.quiet_verdict(explanation)
        blocks = [f"# {verdict.title}", _prose(verdict.summary), *warnings, *_ledger(explanation.ledger)]
        blocks += _setup(facts.launch_rows(explanation.launch))
    return "\n\n".join(blocks + _section("Notes", [_prose(note) for note in explanation.notes]))


def _report(report: PostMortem) -> list[str]:
    incident = report.incident
    blocks = [f"# {_prose(incident.title)}"]
    if mark := wording.PROVENANCE_MARKS.get(incident.provenance):
        blocks.append(f"> **{mark[0]}.** {mark[1]}")
    details = [f"Confidence: **{incident.confidence}**", wording.outcome(incident)]
    details += [_prose(wording.incident_time(incident) or ""), steps.rank_text(incident) or ""]
    details.append(f"{_code(incident.cause)} {_code(incident.id)}")
    request = steps.first_request(incident)
    blocks += [
        " · ".join(filter(None, details)),
        _prose(incident.summary),
        *([_named(request)] if request else []),
        *map(_prose, facts.repeat_lines(incident, "→")),
    ]
    blocks += _advice(incident) + _ledger(incident.ledger)
    blocks += _section("The step that failed", [f"{label}: {text}" for label, text in steps.failed_step_rows(incident)])
    blocks += _section("Requests in the step, costliest first", [*map(_named, steps.request_lines(incident))])
    if replay := incident.replay:
        blocks += ["## Reproduce it", _block([printable_command(replay)], "sh"), _prose(wording.replay_hint(replay))]
    if timeline := report.timeline:
        rows = [_prose(" ".join(row)) for row in facts.timeline_rows(timeline)]
        blocks += _section(f"Timeline ({facts.timeline_scope(timeline)})", rows)
        largest = facts.largest_step_rows(timeline)
        blocks += _section("Largest steps", [f"{_prose(time)} {_named(line)}" for time, line in largest])
    blocks += _section("Impact", [f"{label}: {value}" for label, value in facts.impact_rows(incident)])
    blocks += _section("Events", [_prose(f"{time} {text}") for time, text in facts.event_rows(incident)])
    if incident.evidence:
        lines = [f"{each.source}{f':{each.line}' * (each.line is not None)}: {each.text}" for each in incident.evidence]
        blocks += ["## Evidence", _block(lines)]
    blocks += _setup(facts.setup_rows(incident))
    gaps = [_prose(wording.gap_text(gap)) for gap in incident.not_observed]
    return blocks + _section("Not observed", gaps)


def _advice(incident: Incident) -> list[str]:
    blocks = ["## Fix"] if incident.fixes else []
    for number, fix in enumerate(incident.fixes):
        blocks.append(("Or: " if number else "") + " and ".join(map(_change, fix.changes)))
        blocks.append(_prose(wording.fix_reasons(fix)))
        if fix.command:
            language = "python" if fix.command.startswith("LLM(") else "sh"
            blocks.append(_block([printable_command(fix.command)], language))
    if not incident.fixes:
        blocks += _section("Next", [_prose(wording.sentence(gap.remedy)) for gap in incident.not_observed])
    return blocks + _section("Avoid", [_prose(f"{avoid.change}: {avoid.why}") for avoid in incident.avoid])


def _change(change: Change) -> str:
    text = wording.change_text(change, "→")
    return _prose(text) if wording.is_action(change) else _code(text)


def _ledger(ledger: Ledger) -> list[str]:
    rows = ledger_rows(ledger)
    if not rows:
        return []
    table = ["| Part | Size | Share | | Basis |", "|:--|--:|--:|:--|:--|"]
    for row in rows:
        share = "" if row.share is None else _prose(wording.percent(row.share))
        bar = "█" * round(row.width * 20)
        cells = [f"{row.label} ({row.meaning})", wording.size(row.size_bytes), share, bar, row.basis]
        table.append(f"| {' | '.join(cells)} |")
    unknowns = [_prose(line) for line in ledger_unknowns(ledger)]
    return [f"## Where the memory went ({ledger_scope(ledger)})", "\n".join(table), *unknowns]


def _setup(rows: list[facts.Row]) -> list[str]:
    return _section("Setup", [f"{label}: {_code(value)}" for label, value in rows])


def _section(title: str, items: list[str]) -> list[str]:
    return [f"## {title}", "\n".join(f"- {item}" for item in items)] if items else []


def _named(line: steps.Named) -> str:
    """Only the id is foreign text."""
    return f"{line.before}{_code(line.id) if line.id else ''}{line.after}"


def _prose(text: str) -> str:
    return _LIST_OPENER.sub(r"\1\\", " ".join(map(_word, printable(text).split())))


def _word(word: str) -> str:
    if not _LIVE_WORD.search(word):
        return _PUNCTUATION.sub(r"\\\g<0>", word)
    core = word.rstrip(".,;:")
    return _code(core) + word[len(core) :]


def _code(text: str) -> str:
    text = printable(text).strip() or " "
    ticks = _fence(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"{ticks}{text}{ticks}"


def _block(lines: list[str], language: str = "text") -> str:
    text = "\n".join(map(printable, lines))
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, least: int) -> str:
    """A run of backticks that is longer than any in `text`."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
