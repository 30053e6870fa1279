"""Host memory by process, as a table for every format."""

from oomwatch.records.incident import Incident
from oomwatch.records.machine import HostProcess, HostState
from oomwatch.records.units import counted
from oomwatch.report.wording import size

HEADING = "Host memory by process"
NOTE = "The kernel can drop file pages. A shared segment shows in each process that maps it."
Table = list[tuple[str, ...]]

_MOST_ROWS = 6
_HOST_CAUSES = ("host_memory", "shared_memory", "memory_leak", "killed")


def process_table(host: HostState) -> Table:
    """The columns' names, then the largest processes. Without processes it is empty."""
    shown = len(host.processes) if len(host.processes) <= _MOST_ROWS else _MOST_ROWS - 1
    rows: Table = [(each.name, *map(size, _sizes(each)), str(each.pid)) for each in host.processes[:shown]]
    if rest := host.processes[shown:]:
        anonymous = sum(each.anonymous_bytes or 0 for each in rest)
        rows.append((f"{counted(len(rest), 'other')}, together", size(anonymous), "", "", ""))
    return [("Process", "Anonymous", "File", "Shared", "PID"), *rows] if rows else []


def incident_table(incident: Incident) -> Table:
    """It is left out where host memory can't have played a part."""
    return process_table(incident.host) if incident.host and incident.cause in _HOST_CAUSES else []


def _sizes(process: HostProcess) -> tuple[int | None, ...]:
    return process.anonymous_bytes, process.file_bytes, process.shared_bytes
