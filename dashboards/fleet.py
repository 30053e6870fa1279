"""Every server: which is closest to failing, what a rollout changed, and what the failures have in common."""

from grafana_foundation_sdk.builders import bargauge, dashboard, stat, table, timeseries
from grafana_foundation_sdk.builders.common import VizLegendOptions
from grafana_foundation_sdk.models.common import LegendDisplayMode, LegendPlacement

from dashboards import identity, parts
from dashboards.identity import LABELS, SERVER, chosen
from dashboards.parts import bars, chart, figure, rows, setting

JOB = '{job=~"$job"}'
PRESENT = chosen(identity.present(JOB))
SEEN = chosen(identity.present_or_gone(JOB))
PLACE_COLUMNS = {"instance": "Server", "namespace": "Namespace", "workload": "Workload", "origin_node": "Node"}
MODEL_COLUMNS = {"model": "Model", "vllm_version": "vLLM", "provenance": "Data"}


def _described(series: str, servers: str = PRESENT) -> str:
    """Those of `series` that are of `servers`, with the labels that say what runs where."""
    return f"({series}) * on ({SERVER}) group_left ({LABELS}) {servers}"


def _incident_times() -> str:
    """A server's address may outlive its model and version, so an incident is described as things were then."""
    times = f"max by ({SERVER}, report, cause, phase, fatal) ({parts.incident_times(JOB)})"
    then = f"count_over_time(oomwatch_last_incident_info{JOB}[$__range])"
    incident = f"{SERVER}, report"
    described = chosen(f"topk by ({incident}) (1, {then})", by=f"{incident}, {LABELS}")
    of_older_sidecars = _described(f"{times} unless on ({incident}) {then}", SEEN)
    return f"{times} * on ({incident}) group_left ({LABELS}) {described} or {of_older_sidecars}"


def _incident_counts() -> str:
    """Reports miss all but the last incident between two scrapes. The counters add those."""
    counted = f"round(max by ({SERVER}, cause, fatal) (increase(oomwatch_incidents_total{JOB}[$__range])))"
    unreported = f"{counted} or -group by ({SERVER}, report, cause) ({parts.incident_times(JOB)})"
    # A revised incident stays counted under its first cause. So a server's total decides whether any was missed.
    missed = f"sum by ({SERVER}, cause) ({unreported}) > 0 and on ({SERVER}) sum by ({SERVER}) ({unreported}) > 0"
    return f"group by ({SERVER}, report, cause, {LABELS}) ({_incident_times()}) or {_described(missed, SEEN)}"


def fleet() -> dashboard.Dashboard:
    job = parts.variable("job", "Job", "label_values(oomwatch_info, job)").multi(True).include_all(True).all_value(".+")
    board = parts.new_dashboard(parts.FLEET_UID, "oomwatch / Fleet", "now-24h", [job, *parts.filters(JOB)])
    incidents = _linked(parts.incident_rows(_incident_times(), PLACE_COLUMNS | {"vllm_version": "vLLM"}))
    for panel in [*_figures(), _headroom(), *_rollouts(), *_breakdowns(), incidents, _servers()]:
        board.with_panel(panel)
    return board


def _phase(pattern: str) -> str:
    return f'oomwatch_phase{{job=~"$job", phase=~"{pattern}"}}'


def _figures() -> list[stat.Panel]:
    def servers_with(series: str) -> str:
        return f"sum(max by ({SERVER}) ({series}) and on ({SERVER}) {PRESENT})"

    blind = 'oomwatch_source_state{job=~"$job", state="down"}'
    stalled = 'oomwatch_warning{job=~"$job", kind="stalled"}'
    figures = [
        figure("Servers", "Sidecars that answer.", f"count({PRESENT})"),
        figure("Workloads", "With a sidecar that answers.", f"count(count by (namespace, workload) ({PRESENT}))"),
        figure("Not serving", "Servers that are down or loading.", servers_with(_phase("down|load"))),
        figure("Stalled", "Servers that have requests and make no progress.", servers_with(stalled)),
        figure(
            "Incidents", "In the chosen time range, fatal or not.", f"sum({_incident_counts()}) or 0 * count({SEEN})"
        ),
        figure("KV exhausted", "Servers whose pool is full now.", servers_with(f"oomwatch_kv_exhausted{JOB}")),
        figure("Warned", "Servers with a warning, low headroom included.", servers_with(f"oomwatch_warning{JOB}")),
        figure("Partly blind", "Servers with a source that is down.", servers_with(blind)),
    ]
    return [panel.span(3) for panel in figures]


def _headroom() -> table.Panel:
    panel = rows(
        "Least headroom first",
        "What each server's tightest GPU has left at its worst peak. A server without GPU figures isn't listed.",
        f"sort({_described(f'min by ({SERVER}) (oomwatch_gpu_memory_headroom_bytes{JOB})')})",
        {"instance": "Server", "Value": "Headroom", **PLACE_COLUMNS, **MODEL_COLUMNS},
    )
    return _linked(panel).override_by_name("Headroom", setting(unit="bytes")).height(10)


def _rollouts() -> list[timeseries.Panel]:
    """A line for each workload and version, whichever pods it has at the time."""
    line = "namespace, workload, model, vllm_version"
    legend = "{{namespace}} {{workload}}: {{model}}, vLLM {{vllm_version}}"

    def by_version(title: str, description: str, unit: str, expr: str, *shown: str) -> timeseries.Panel:
        listed = VizLegendOptions().show_legend(True).placement(LegendPlacement.BOTTOM)
        listed = listed.display_mode(LegendDisplayMode.TABLE).calcs([*shown, "lastNotNull"])
        return chart(title, description, unit, {legend: expr}).legend(listed).height(11)

    def of_serving(pick: str, metric: str) -> str:
        # A GPU that vLLM hasn't filled yet has headroom that says nothing about the version.
        serving = f"oomwatch_{metric}{JOB} unless on ({SERVER}) {_phase('down|load')} == 1"
        return f"{pick} by ({line}) ({_described(f'{pick} by ({SERVER}) ({serving})')})"

    return [
        by_version(
            "Headroom by version",
            "The least among a workload's servers, without those that are down or loading.",
            "bytes",
            of_serving("min", "gpu_memory_headroom_bytes"),
            "min",
        ),
        by_version(
            "KV pool by version",
            "The tokens that the smallest pool among a workload's servers holds.",
            "short",
            of_serving("min", "kv_pool_tokens"),
            "min",
        ),
        by_version(
            "Host memory by version",
            "The greatest among a workload's servers.",
            "bytes",
            of_serving("max", "host_memory_resident_bytes"),
            "max",
        ),
        by_version(
            "Servers by version", "Two overlap during a rollout.", "short", f"count by ({line}) ({PRESENT})", "max"
        ),
    ]


def _breakdowns() -> list[bargauge.Panel]:
    groups = {
        "cause": ["cause"],
        "workload": ["namespace", "workload"],
        "model": ["model"],
        "vLLM version": ["vllm_version"],
    }
    return [
        bars(
            f"Incidents by {title}",
            "In the chosen time range, pods that are gone included.",
            labels,
            f"sum by ({', '.join(labels)}) ({_incident_counts()})",
        )
        for title, labels in groups.items()
    ]


def _servers() -> table.Panel:
    panel = rows(
        "All servers",
        "With or without GPU figures. Each node of a replica has a row.",
        _described(f"max by ({SERVER}, phase) (oomwatch_phase{JOB} == 1)"),
        {**PLACE_COLUMNS, "replica_node_rank": "Node rank", "phase": "Phase", **MODEL_COLUMNS},
    )
    return _linked(panel)


def _linked(panel: table.Panel) -> table.Panel:
    server = parts.link(parts.SERVER_UID, instance="__value.text")
    workload = parts.link(parts.FLEET_UID, workload="__value.text")
    panel.override_by_name("Server", setting(links=[{"title": "Open this server", "url": server}]))
    return panel.override_by_name("Workload", setting(links=[{"title": "Show only this workload", "url": workload}]))
