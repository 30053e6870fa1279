"""A rehearsal in each format."""

import json
from dataclasses import replace
from typing import Literal

from oomwatch.records.codec import to_json
from oomwatch.records.rehearsal import Attempt, LoadResult, Rehearsal
from oomwatch.records.units import format_bytes, format_duration
from oomwatch.records.vocabulary import Provenance
from oomwatch.report import html, markdown, wording
from oomwatch.report.console import WIDTH, Console
from oomwatch.report.record import report_to_json
from oomwatch.report.safe import printable_command
from oomwatch.report.terminal import write_advice, write_ledger, write_provenance, write_report

Tone = Literal["good", "bad", "warn"]
_TONES: dict[bool | None, Tone] = {True: "good", False: "bad", None: "warn"}
_COLUMNS = ("Load", "Result", "Phase", "Peak", "Left", "Time", "What it sends")
_LEGEND = "Peak is the working memory of the load's largest step. Left is the headroom at that peak."


def render_rehearsal(rehearsal: Rehearsal, format: str, color: bool = False) -> str:
    if format == "json":
        fields = to_json(replace(rehearsal, reports=[]))
        del fields["reports"]
        return json.dumps({**fields, "incidents": [*map(report_to_json, rehearsal.reports)]}, indent=2) + "\n"
    view = _View(rehearsal)
    if format == "html":
        return html.render_document("rehearsal.html", view=view, rehearsal=rehearsal) + "\n"
    return (_markdown(rehearsal, view) if format == "markdown" else _text(rehearsal, view, color)) + "\n"


class _View:
    """The words that all formats share."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self.provenance: Provenance = "simulated" if rehearsal.simulated else "real"
        # The first line is often quoted alone.
        self.title = f"[simulated] {rehearsal.summary}" if rehearsal.simulated else rehearsal.summary
        self.tone = _TONES[rehearsal.survived]
        self.details = [
            each for each in (rehearsal.gpu_name, rehearsal.version and f"vLLM {rehearsal.version}") if each
        ]
        self.columns = _COLUMNS
        self.loads = [_load_row(load) for load in rehearsal.loads]
        self.legend = _LEGEND if any(load.headroom_bytes is not None for load in rehearsal.loads) else None
        self.load_notes = [f"{load.name}: {load.note}" for load in rehearsal.loads if load.note]
        tried = rehearsal.attempts
        self.attempts = [(str(number), _attempt_text(each)) for number, each in enumerate(tried, 1)] * (len(tried) > 1)
        # After an attempt without a verdict, the result is an earlier one's.
        log = next((each.log for each in reversed(tried) if each.log), None)
        self.notes = [*rehearsal.notes, *([f"vLLM's own output is in {log}"] if log else [])]
        self.fix = rehearsal.fix and replace(rehearsal.fix, command=rehearsal.command)
        # A post-mortem has its own.
        self.shows_ledger = all(report.incident.ledger != rehearsal.ledger for report in rehearsal.reports)


def _load_row(load: LoadResult) -> tuple[str, ...]:
    unanswered = "not sent" if load.seconds is None else "refused"
    result = {True: "survived", False: "failed", None: unanswered}[load.survived]
    sizes = ["-" if size is None else format_bytes(size) for size in (load.working_bytes, load.headroom_bytes)]
    seconds = "-" if load.seconds is None else "<1 s" if load.seconds < 1 else format_duration(load.seconds)
    return load.name, result, wording.phase_name(load.phase) if load.phase else "-", *sizes, seconds, load.description


def _attempt_text(attempt: Attempt) -> str:
    change = wording.fix_text(attempt.fix) if attempt.fix else "Your command"
    if attempt.survived is not False:
        result = "survived" if attempt.survived else "too close to call" if attempt.log else "no verdict"
        return f"{change}: {result}."
    where = " at start-up" if attempt.phase == "load" else f" under the load {attempt.load}" if attempt.load else ""
    return f"{change}: failed{where}{f' ({attempt.cause})' if attempt.cause else ''}."


def _text(rehearsal: Rehearsal, view: _View, color: bool) -> str:
    console = Console(color)
    console.write(view.title, view.tone, wrap=False)
    write_provenance(console, view.provenance)
    if view.details:
        console.write(" | ".join(view.details), "dim", wrap=False)
    console.gap()
    if view.fix:
        write_advice(console, [view.fix], [])
    else:
        console.write(printable_command(rehearsal.command), indent=2, wrap=False)
    if view.loads:
        console.heading("Loads")
        console.table([view.columns, *view.loads], indent=2)
        console.gap()
    for line in filter(None, [view.legend, *view.load_notes]):
        console.write(line, "dim", indent=2)
    if view.shows_ledger:
        write_ledger(console, rehearsal.ledger)
    console.rows(view.attempts, "Attempts")
    console.bullets(view.notes, "Notes")
    for report in rehearsal.reports:
        console.gap()
        console.write("-" * WIDTH, "dim")
        write_report(console, report)
    if rehearsal.reports:
        # A terminal shows the end of a long report.
        console.heading("In short")
        console.write(view.title, view.tone, wrap=False)
        fixes = rehearsal.reports[-1].incident.fixes if not rehearsal.survived else []
        for fix in fixes[:1]:
            console.write(wording.fix_text(fix), "bold", label="Fix", label_style="good", indent=7)
    return console.text()


def _markdown(rehearsal: Rehearsal, view: _View) -> str:
    prose = markdown.prose
    blocks = [
        f"# {prose(view.title)}",
        *markdown.provenance_blocks(view.provenance),
        " · ".join(map(prose, view.details)),
    ]
    command = markdown.code_block([printable_command(rehearsal.command)], "sh")
    blocks += ["## Fix", *markdown.fix_blocks(view.fix)] if view.fix else [command]
    if view.loads:
        rows = [view.columns, (":--",) * len(view.columns), *(map(prose, row) for row in view.loads)]
        blocks += ["## Loads", "\n".join(f"| {' | '.join(row)} |" for row in rows), view.legend or ""]
        blocks.append("\n".join(f"- {prose(note)}" for note in view.load_notes))
    if view.shows_ledger:
        blocks += markdown.ledger_blocks(rehearsal.ledger)
    if view.attempts:
        blocks += ["## Attempts", "\n".join(f"{number}. {prose(text)}" for number, text in view.attempts)]
    blocks += markdown.section("Notes", [*map(prose, view.notes)])
    blocks += [block for report in rehearsal.reports for block in markdown.report_blocks(report)]
    return "\n\n".join(filter(None, blocks))
