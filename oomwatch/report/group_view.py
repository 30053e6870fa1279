"""A fleet's groups of failures, in words."""

from oomwatch.records.group import Group, GroupWorkload
from oomwatch.records.units import counted, listing
from oomwatch.report import wording
from oomwatch.report.console import Console
from oomwatch.report.facts import Row

MAX_SHOWN_GROUPS = 20
_SHOWN_WORKLOADS, _SHOWN_NAMES = 8, 4
_MARGIN = 9


def groups_text(groups: list[Group], color: bool = False) -> str:
    """The groups for a terminal, without a final newline."""
    console = Console(color)
    console.heading(f"{counted(len(groups), 'kind')} of failure")
    for group in groups[:MAX_SHOWN_GROUPS]:
        console.gap()
        console.write(_headline(group), "bad" if group.fatal else "warn")
        for label, text in _rows(group):
            console.write(text, label=f"  {label}", label_style="good" if label == "Fix" else "dim", indent=_MARGIN)
    for note in _left_out(groups):
        console.gap()
        console.write(note)
    return console.text()


def group_notes(groups: list[Group]) -> list[str]:
    """The groups as a report's notes."""
    notes = [
        " ".join([f"{_headline(group)}.", *(f"{label}: {text}." for label, text in _rows(group))])
        for group in groups[:MAX_SHOWN_GROUPS]
    ]
    return [
        f"This is the latest report. The input holds {counted(len(groups), 'kind')} of failure.",
        *notes,
        *_left_out(groups),
    ]


def _left_out(groups: list[Group]) -> list[str]:
    return [f"These are the first {MAX_SHOWN_GROUPS}; --format json lists them all."] * (len(groups) > MAX_SHOWN_GROUPS)


def _headline(group: Group) -> str:
    mark = "" if group.provenance == "real" else f"[{group.provenance}] "
    return f"{_times(group.count).capitalize()}: {mark}{group.title}"


def _rows(group: Group) -> list[Row]:
    kind = [
        group.cause,
        "fatal" if group.fatal else "not fatal",
        group.model,
        group.fingerprint and f"fingerprint {group.fingerprint}",
    ]
    rows = [("What", ", ".join(filter(None, kind)))]
    if group.first_time is not None and group.last_time is not None:
        rows.append(("When", " to ".join(dict.fromkeys(map(wording.utc, (group.first_time, group.last_time))))))
    if group.earlier_count:
        since = "" if group.earlier_time is None else f", since {wording.utc(group.earlier_time)}"
        rows.append(("Before", f"{group.earlier_count:,} more that the input lacks{since}"))
    for workload in sorted(group.workloads, key=lambda each: -each.count)[:_SHOWN_WORKLOADS]:
        fix = wording.fix_text(workload.fix) if workload.fix else "none; see its report"
        rows += [("Where", _where(workload)), ("Fix", fix), ("Latest", workload.latest)]
    if (more := len(group.workloads) - _SHOWN_WORKLOADS) > 0:
        rows.append(("Where", f"{more:,} more; --format json lists them all"))
    if followers := group.follower_incidents:
        names = [name for origin in group.follower_origins if (name := origin.pod or origin.host)]
        rows.append(("Also", f"{_some(names) if names else 'other nodes'} went down with it; see {followers[0]}"))
    return rows


def _where(workload: GroupWorkload) -> str:
    pods = [origin.pod for origin in workload.origins if origin.pod and origin.pod != workload.name]
    hosts = [
        origin.host for origin in workload.origins if origin.host and not origin.pod and origin.host != workload.name
    ]
    nodes = list(dict.fromkeys(origin.node for origin in workload.origins if origin.node))
    name = "/".join(filter(None, [workload.namespace, workload.name])) or "the input doesn't say"
    parts = [f"{name}, {_times(workload.count)}"]
    parts += [
        f"{counted(len(names), noun)}: {_some(names)}"
        for noun, names in (("pod", pods), ("host", hosts), ("node", nodes))
        if names
    ]
    return "; ".join(parts)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def _some(names: list[str]) -> str:
    more = len(names) - _SHOWN_NAMES
    return listing(names[:_SHOWN_NAMES] + [f"{more:,} more"] * (more > 0))
