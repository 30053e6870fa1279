"""Reports as terminal text. Nothing here ends in a newline."""

from collections.abc import Callable
from itertools import groupby
from operator import attrgetter

from oomwatch.records.incident import Avoid, Fix, Incident
from oomwatch.records.ledger import Ledger
from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.records.start import Start
from oomwatch.records.vocabulary import Provenance
from oomwatch.report import facts, host_view, start_view, steps, wording
from oomwatch.report.console import WIDTH, Console, Style
from oomwatch.report.container import container_yaml
from oomwatch.report.ledger_view import ledger_rows, ledger_scope, ledger_unknowns
from oomwatch.report.safe import printable_command

_MARGIN = 7
_BAR_WIDTH = 24
_SCREEN_LINES = 30


def brief(incident: Incident, color: bool = False) -> str:
    """The first screen: what happened and what to change."""
    console = Console(color)
    _write_brief(console, incident)
    return console.text()


def replay_text(incident: Incident) -> str:
    """The section with the replay command, or nothing."""
    console = Console()
    _write_replay(console, incident)
    return console.text()


def explanation_text(explanation: Explanation, color: bool = False) -> str:
    console = Console(color)
    reports = explanation.reports
    for number, report in enumerate(reports):
        if number:
            console.gap()
            console.write("-" * WIDTH, "dim")
        write_report(console, report)
    if not reports:
        verdict = facts.quiet_verdict(explanation)
        console.write(verdict.title, "good" if verdict.healthy else "warn")
        console.gap()
        console.write(verdict.summary)
    console.bullets(map(wording.warning_text, explanation.warnings), "Warnings")
    if not reports:
        write_ledger(console, explanation.ledger)
        console.rows(facts.launch_rows(explanation.launch), "Setup")
    _write_starts(console, explanation.starts)
    console.bullets(explanation.notes, "Notes")
    if reports and len(console.lines) > _SCREEN_LINES:
        _write_recap(console, reports[0].incident)
    return console.text()


def listing_text(
    incidents: list[Incident], color: bool = False, name_of: Callable[[Incident], str] = attrgetter("id")
) -> str:
    """One line for each incident, with its id first."""
    console = Console(color)
    table = [("ID", "WHEN", "OUTCOME", "WHERE", "WHAT")] + [
        (
            name_of(incident),
            wording.incident_time(incident) or "time unknown",
            wording.outcome(incident).partition(",")[0],
            wording.place_text(incident.origin) or "-",
            incident.title if incident.provenance == "real" else f"[{incident.provenance}] {incident.title}",
        )
        for incident in incidents
    ]
    any_place = any(wording.place_text(incident.origin) for incident in incidents)
    console.table([row if any_place else row[:3] + row[4:] for row in table])
    return console.text()


def write_provenance(console: Console, provenance: Provenance, notice: str | None = None) -> None:
    if mark := wording.provenance_mark(provenance, notice):
        console.write(f"[{mark[0].upper()}] {mark[1]}", "warn")


def write_ledger(console: Console, ledger: Ledger, heading: str = "Where the memory went") -> None:
    rows = ledger_rows(ledger)
    if not rows:
        return
    console.heading(f"{heading} ({ledger_scope(ledger)})")
    for row in rows:
        bar = "#" * round(row.width * _BAR_WIDTH) or ("." if row.width else "")
        share = "" if row.share is None else wording.percent(row.share)
        figures = f"{row.label:<15} {wording.size(row.size_bytes):>9} {share:>4}  {bar:<{_BAR_WIDTH}}"
        console.write(f"{figures}  {row.basis:<9}  {row.meaning}", indent=2, wrap=False)
    for line in ledger_unknowns(ledger):
        console.write(line, "dim", indent=2)


def write_host_table(console: Console, table: host_view.Table) -> None:
    if table:
        console.heading(host_view.HEADING)
        console.table(table, indent=2)
        console.write(host_view.NOTE, "dim", indent=2)


def _write_starts(console: Console, starts: list[Start]) -> None:
    if rows := start_view.start_rows(starts):
        console.heading("Starts, newest first")
        console.table([start_view.COLUMNS, *(row.cells for row in rows)], 2, [[], *(row.notes for row in rows)])


def _write_brief(console: Console, incident: Incident) -> None:
    write_provenance(console, incident.provenance)
    console.write(incident.title, "bad" if incident.fatal else "warn")
    details = [f"confidence: {incident.confidence}", wording.outcome(incident), wording.incident_time(incident)]
    details += [steps.rank_text(incident), f"{incident.cause} {incident.id}"]
    console.write(" | ".join(filter(None, details)), "dim", wrap=False)
    if origin := wording.origin_text(incident.origin):
        console.write(origin, "dim", wrap=False)
    console.gap()
    console.write(incident.summary)
    if request := steps.first_request(incident):
        console.write(request.terminal_text())
    for line in facts.repeat_lines(incident):
        console.write(line)
    console.gap()
    if not incident.fixes:
        _write_labelled(console, "Next", "good", [wording.sentence(gap.remedy) for gap in incident.not_observed])
    write_advice(console, incident.fixes, incident.avoid)


def _write_labelled(console: Console, label: str, style: Style, paragraphs: list[str]) -> None:
    for number, paragraph in enumerate(paragraphs):
        console.write(paragraph, label="" if number else label, label_style=style, indent=_MARGIN)


def write_advice(console: Console, fixes: list[Fix], avoid: list[Avoid]) -> None:
    for number, fix in enumerate(fixes):
        label = "or" if number else "Fix"
        console.write(wording.fix_text(fix), "bold", label=label, label_style="good", indent=_MARGIN)
        console.write(wording.fix_reasons(fix), indent=_MARGIN)
        if fix.command and number == 0:
            console.gap()
            console.write(printable_command(fix.command), indent=_MARGIN, wrap=False)
            console.gap()
        if fix.container and number == 0:
            for line in container_yaml(fix.container):
                console.write(line.lstrip(" "), indent=_MARGIN + len(line) - len(line.lstrip(" ")), wrap=False)
            console.gap()
    _write_labelled(console, "Avoid", "warn", [f"{each.change}: {each.why}" for each in avoid])


def write_report(console: Console, report: PostMortem) -> None:
    incident = report.incident
    _write_brief(console, incident)
    write_host_table(console, host_view.incident_table(incident))
    write_ledger(console, incident.ledger)
    console.rows(steps.failed_step_rows(incident), "The step that failed")
    requests = [line.terminal_text() for line in steps.request_lines(incident)]
    console.bullets(requests, "Requests in the step, costliest first")
    _write_replay(console, incident)
    if timeline := report.timeline:
        console.rows(facts.timeline_rows(timeline), f"Timeline ({facts.timeline_scope(timeline)})")
        largest = [(time, line.terminal_text()) for time, line in facts.largest_step_rows(timeline)]
        console.rows(largest, "Largest steps")
    console.rows(facts.impact_rows(incident), "Impact")
    console.rows(facts.event_rows(incident), "Events")
    if incident.evidence:
        console.heading("Evidence")
    for source, quoted in groupby(incident.evidence, key=lambda evidence: evidence.source):
        console.write(source, "dim", indent=2, wrap=False)
        for evidence in quoted:
            number = "" if evidence.line is None else evidence.line
            console.write(evidence.text, label=f"{number:>8} |", label_style="dim", wrap=False)
    console.rows(facts.setup_rows(incident), "Setup")
    console.bullets(map(wording.gap_text, incident.not_observed), "Not observed")


def _write_replay(console: Console, incident: Incident) -> None:
    if incident.replay:
        console.heading("Reproduce it")
        console.write(printable_command(incident.replay), indent=2, wrap=False)
        console.write(wording.replay_hint(incident.replay), "dim", indent=2)


def _write_recap(console: Console, incident: Incident) -> None:
    """A terminal shows the end of a long report, so the end repeats the verdict."""
    console.heading("In short")
    write_provenance(console, incident.provenance)
    console.write(f"{incident.title} ({incident.confidence} confidence)", "bad" if incident.fatal else "warn")
    if request := steps.first_request(incident):
        console.write(request.terminal_text())
    if incident.fixes:
        console.write(wording.fix_text(incident.fixes[0]), "bold", label="Fix", label_style="good", indent=_MARGIN)
