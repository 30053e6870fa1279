"""A server's starts as the rows of a table, for every format."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, islice

from oomwatch.records.start import Outcome, Start
from oomwatch.records.units import format_duration, shortened
from oomwatch.report import wording

COLUMNS = ("Started", "vLLM", "KV pool", "Headroom", "End")
LEGEND = "The headroom is what was left at that start's own worst peak, so it depends on the load too."
_MOST_ROWS, _CHANGES_CHARACTERS = 10, 300
_NOTHING = "-"
_ENDS: dict[Outcome, str] = {"unknown": "not seen"}


@dataclass(frozen=True, slots=True)
class StartRow:
    """The newest of some starts in a row that went alike."""

    start: Start
    # By COLUMNS.
    cells: tuple[str, ...]
    notes: list[str]


def start_rows(starts: Iterable[Start], arrow: str = "->") -> list[StartRow]:
    """Return the newest rows, newest first. A loop takes one, so the start before it still shows."""
    newest_first = sorted(starts, key=lambda start: -start.number)
    groups = [list(group) for _, group in islice(groupby(newest_first, key=_kind), _MOST_ROWS)]
    several_models = len({group[0].launch.model for group in groups} - {None}) > 1
    return [StartRow(group[0], _cells(group[0]), _notes(group, several_models, arrow)) for group in groups]


def _kind(start: Start) -> object:
    shrank = start.served and start.comparison and start.comparison.summary
    return start.setup, start.served, start.outcome, start.cause, start.id if shrank else None


def _cells(start: Start) -> tuple[str, ...]:
    ledger, pool, headroom = start.ledger, _NOTHING, _NOTHING
    # The ledger of a failed wake-up has no pool.
    pool_bytes = ledger.kv_pool_bytes or start.memory.kv_pool_bytes
    if start.served and (pool_bytes or ledger.kv_tokens):
        pool = wording.size(pool_bytes) if pool_bytes else f"{ledger.kv_tokens:,} tokens"
    if start.served and ledger.headroom_bytes is not None:
        headroom = "about " * (ledger.basis.get("headroom_bytes") == "estimated") + wording.size(ledger.headroom_bytes)
    end = _ENDS.get(start.outcome, start.outcome)
    if start.outcome == "failed" and not start.served:
        end = "failed to start"
    if start.time is not None and start.end is not None and start.end >= start.time:
        end += f" after {format_duration(start.end - start.time)}"
    return _when(start), start.version or _NOTHING, pool, headroom, end + (f": {start.cause}" if start.cause else "")


def _when(start: Start) -> str:
    return start.stamp or _NOTHING if start.time is None else wording.utc(start.time, "%Y-%m-%d %H:%M UTC")


def _notes(group: list[Start], with_model: bool, arrow: str) -> list[str]:
    start, first = group[0], group[-1]
    notes = [f"Model: {start.launch.model}"] if with_model and start.launch.model else []
    if len(group) > 1:
        since = "" if _when(first) == _NOTHING else f" since {_when(first)}"
        notes.append(f"The last of {len(group):,} starts like this{since}.")
    if first.comparison and first.comparison.changes:
        changes = "; ".join(wording.change_text(change, arrow) for change in first.comparison.changes)
        notes.append(f"Changed: {shortened(changes, _CHANGES_CHARACTERS)}")
    if start.comparison and start.comparison.summary:
        notes.append(start.comparison.summary)
    return notes
