"""A running daemon, as terminal text."""

from oomwatch.records.snapshot import Snapshot
from oomwatch.report import facts, host_view, live_view, wording
from oomwatch.report.console import Console, Style
from oomwatch.report.links import report_url
from oomwatch.report.terminal import write_host_table, write_ledger, write_provenance

_STATE_STYLES: dict[str, Style] = {"up": "good", "down": "bad"}


def status_text(snapshot: Snapshot, url: str, color: bool = False) -> str:
    """The status, without a final newline. `url` is where the daemon answered."""
    console = Console(color)
    write_provenance(console, snapshot.provenance, snapshot.notice)
    launch = snapshot.launch
    subject = [
        wording.place_text(snapshot.origin),
        launch.model,
        launch.version and f"vLLM {launch.version}",
        wording.utc(snapshot.time),
    ]
    console.write(" | ".join(filter(None, subject)), "bold")
    console.gap()
    if stall := live_view.stall(snapshot):
        console.write(wording.warning_text(stall), "bad")
        console.gap()
    for figure in live_view.figures(snapshot):
        text = f"{figure.value} ({figure.detail})" if figure.detail else figure.value
        console.write(text, "warn" if figure.alarming else None, label=figure.label, label_style="dim", indent=16)
    console.bullets(map(wording.warning_text, live_view.forecasts(snapshot)), "Warnings")
    if mark := snapshot.last_incident:
        console.heading(f"Last incident ({live_view.ago(snapshot, mark.time)})")
        console.write(mark.title, "bad" if mark.fatal else "warn", indent=2)
        console.write(report_url(snapshot.public_url or url, mark.id), indent=2, wrap=False)
    write_ledger(console, live_view.present_ledger(snapshot))
    working = [(label, line.terminal_text()) for label, line in live_view.working_rows(snapshot)]
    console.rows(working, "Working memory by phase")
    console.rows(_gpu_rows(snapshot), "GPUs, and what each phase has added to the peak")
    for note in live_view.gpu_notes(snapshot):
        console.write(note, "dim", indent=2)
    write_host_table(console, host_view.process_table(snapshot.host))
    console.heading("Sources")
    for source in live_view.source_rows(snapshot):
        label = f"  {source.name:<13} {source.state}"
        text = f"{source.reason} {source.remedy}".strip()
        console.write(text, label=label, label_style=_STATE_STYLES.get(source.state, "dim"), indent=25)
    return console.text()


def _gpu_rows(snapshot: Snapshot) -> list[facts.Row]:
    rows = []
    for gpu in snapshot.gpus:
        state = gpu.state
        rises = [
            f"{wording.phase_name(phase)} +{wording.size(gpu.rise_bytes[phase])}"
            for phase in live_view.growth_phases(snapshot)
            if gpu.rise_bytes.get(phase)
        ]
        parts = [f"in use {wording.size_of(state.used_bytes, state.total_bytes)}", ", ".join(rises)]
        rows.append((f"GPU {state.gpu}", "; ".join(filter(None, parts))))
    return rows
