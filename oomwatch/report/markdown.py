"""Reports as Markdown for a ticket. Foreign text goes through `prose`, `code` or `code_block`."""

import re

from oomwatch.records.incident import Change, Fix, Incident
from oomwatch.records.ledger import Ledger
from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.records.start import Start
from oomwatch.records.vocabulary import Provenance
from oomwatch.report import facts, host_view, start_view, steps, wording
from oomwatch.report.container import container_yaml
from oomwatch.report.ledger_view import ledger_rows, ledger_scope, ledger_unknowns
from oomwatch.report.safe import printable, printable_command

# Trackers turn these into links, mentions or emoji even when escaped, but not inside a code span.
_LIVE_WORD = re.compile(r"//|www\.|@|#\d|:\w*[a-z]\w*:|^--\w|\w\.[a-z]{2}", re.IGNORECASE)
_PUNCTUATION = re.compile(r"[\\`*_\[\]<>|~&#$]")
_LIST_OPENER = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[-+=]))")


def explanation_markdown(explanation: Explanation) -> str:
    warnings = section("Warnings", [prose(wording.warning_text(warning)) for warning in explanation.warnings])
    if explanation.reports:
        blocks = [block for report in explanation.reports for block in report_blocks(report)] + warnings
    else:
        verdict = facts.quiet_verdict(explanation)
        blocks = [f"# {verdict.title}", prose(verdict.summary), *warnings, *ledger_blocks(explanation.ledger)]
        blocks += _setup(facts.launch_rows(explanation.launch))
    blocks += _starts(explanation.starts)
    return "\n\n".join(blocks + section("Notes", [prose(note) for note in explanation.notes]))


def report_blocks(report: PostMortem) -> list[str]:
    incident = report.incident
    blocks = [f"# {prose(incident.title)}", *provenance_blocks(incident.provenance)]
    details = [f"Confidence: **{incident.confidence}**", wording.outcome(incident)]
    details += [prose(wording.incident_time(incident) or ""), steps.rank_text(incident) or ""]
    details.append(prose(wording.origin_text(incident.origin) or ""))
    details.append(f"{code(incident.cause)} {code(incident.id)}")
    request = steps.first_request(incident)
    blocks += [
        " · ".join(filter(None, details)),
        prose(incident.summary),
        *([_named(request)] if request else []),
        *map(prose, facts.repeat_lines(incident, "→")),
    ]
    blocks += _advice(incident) + _host_blocks(host_view.incident_table(incident)) + ledger_blocks(incident.ledger)
    blocks += section("The step that failed", [f"{label}: {text}" for label, text in steps.failed_step_rows(incident)])
    blocks += section("Requests in the step, costliest first", [*map(_named, steps.request_lines(incident))])
    if replay := incident.replay:
        blocks += ["## Reproduce it", code_block([printable_command(replay)], "sh"), prose(wording.replay_hint(replay))]
    if timeline := report.timeline:
        rows = [prose(" ".join(row)) for row in facts.timeline_rows(timeline)]
        blocks += section(f"Timeline ({facts.timeline_scope(timeline)})", rows)
        largest = facts.largest_step_rows(timeline)
        blocks += section("Largest steps", [f"{prose(time)} {_named(line)}" for time, line in largest])
    blocks += section("Impact", [f"{label}: {value}" for label, value in facts.impact_rows(incident)])
    blocks += section("Events", [prose(f"{time} {text}") for time, text in facts.event_rows(incident)])
    if incident.evidence:
        lines = [f"{each.source}{f':{each.line}' * (each.line is not None)}: {each.text}" for each in incident.evidence]
        blocks += ["## Evidence", code_block(lines)]
    blocks += _setup(facts.setup_rows(incident))
    gaps = [prose(wording.gap_text(gap)) for gap in incident.not_observed]
    return blocks + section("Not observed", gaps)


def provenance_blocks(provenance: Provenance) -> list[str]:
    mark = wording.PROVENANCE_MARKS.get(provenance)
    return [f"> **{mark[0]}.** {mark[1]}"] if mark else []


def _advice(incident: Incident) -> list[str]:
    blocks = ["## Fix"] if incident.fixes else []
    for number, fix in enumerate(incident.fixes):
        blocks += fix_blocks(fix, "Or: " if number else "")
    if not incident.fixes:
        blocks += section("Next", [prose(wording.sentence(gap.remedy)) for gap in incident.not_observed])
    return blocks + section("Avoid", [prose(f"{avoid.change}: {avoid.why}") for avoid in incident.avoid])


def fix_blocks(fix: Fix, lead: str = "") -> list[str]:
    blocks = [lead + " and ".join(map(_change, fix.changes)), prose(wording.fix_reasons(fix))]
    if fix.command:
        blocks.append(
            code_block([printable_command(fix.command)], "python" if fix.command.startswith("LLM(") else "sh")
        )
    if fix.container:
        blocks.append(code_block(container_yaml(fix.container), "yaml"))
    return blocks


def _change(change: Change) -> str:
    text = wording.change_text(change, "→")
    return prose(text) if wording.is_action(change) else code(text)


def ledger_blocks(ledger: Ledger) -> list[str]:
    rows = ledger_rows(ledger)
    if not rows:
        return []
    table = ["| Part | Size | Share | | Basis |", "|:--|--:|--:|:--|:--|"]
    for row in rows:
        share = "" if row.share is None else prose(wording.percent(row.share))
        bar = "█" * round(row.width * 20)
        cells = [f"{row.label} ({row.meaning})", wording.size(row.size_bytes), share, bar, row.basis]
        table.append(f"| {' | '.join(cells)} |")
    unknowns = [prose(line) for line in ledger_unknowns(ledger)]
    return [f"## Where the memory went ({ledger_scope(ledger)})", "\n".join(table), *unknowns]


def _host_blocks(table: host_view.Table) -> list[str]:
    if not table:
        return []
    # A bar would end its cell even inside a code span.
    cells = [(code(name.replace("|", "/")), *figures) for name, *figures in table[1:]]
    rows = [table[0], (":--", *["--:"] * (len(table[0]) - 1)), *cells]
    return [f"## {host_view.HEADING}", "\n".join(f"| {' | '.join(row)} |" for row in rows), host_view.NOTE]


def _starts(starts: list[Start]) -> list[str]:
    rows = [[*row.cells, " ".join(map(wording.sentence, row.notes))] for row in start_view.start_rows(starts, "→")]
    # Even in a code span, a bar ends the cell.
    table = [f"| {' | '.join(prose(cell.replace('|', '/')) for cell in row)} |" for row in rows]
    head = [f"| {' | '.join(start_view.COLUMNS)} | Notes |", "|:--|:--|--:|--:|:--|:--|"]
    return ["## Starts, newest first", "\n".join(head + table)] if rows else []


def _setup(rows: list[facts.Row]) -> list[str]:
    return section("Setup", [f"{label}: {code(value)}" for label, value in rows])


def section(title: str, items: list[str]) -> list[str]:
    return [f"## {title}", "\n".join(f"- {item}" for item in items)] if items else []


def _named(line: steps.Named) -> str:
    """Only the id is foreign text."""
    return f"{line.before}{code(line.id) if line.id else ''}{line.after}"


def prose(text: str) -> str:
    return _LIST_OPENER.sub(r"\1\\", " ".join(map(_word, printable(text).split())))


def _word(word: str) -> str:
    if not _LIVE_WORD.search(word):
        return _PUNCTUATION.sub(r"\\\g<0>", word)
    core = word.rstrip(".,;:")
    return code(core) + word[len(core) :]


def code(text: str) -> str:
    text = printable(text).strip() or " "
    ticks = _fence(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"{ticks}{text}{ticks}"


def code_block(lines: list[str], language: str = "text") -> str:
    text = "\n".join(map(printable, lines))
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, least: int) -> str:
    """A run of backticks that is longer than any in `text`."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
