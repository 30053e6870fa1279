"""One server: where its memory went, in which phase."""

from collections.abc import Sequence
from typing import Any, TypeVar

from grafana_foundation_sdk.builders import dashboard, stat, statetimeline, timeseries
from grafana_foundation_sdk.builders.common import StackingConfig
from grafana_foundation_sdk.models.common import StackingMode

from dashboards import identity, parts
from dashboards.parts import bands, chart, color, figure, limit_line, setting

Panel = TypeVar("Panel", timeseries.Panel, statetimeline.Panel)

HERE = '{instance="$instance"}'
# Only a MIG device has a `uuid`.
GPU_LEGEND = "GPU {{gpu}} {{uuid}}"
PHASE_COLORS = {
    "load": "purple",
    "prefill": "orange",
    "decode": "blue",
    "kv_growth": "yellow",
    "idle": "green",
    "down": "red",
    "unknown": "text",
}


def server() -> dashboard.Dashboard:
    variables = [*parts.filters(""), parts.label_variable("instance", "Server", "", identity.FILTERS)]
    board = parts.new_dashboard(parts.SERVER_UID, "oomwatch / Server", "now-1h", variables)
    board.annotation(_incident_marks())
    sections: dict[str, Sequence[Any]] = {
        "Now": [*_figures(), _what_ran(), _phases()],
        "GPU": _gpu_charts(),
        "Steps, from the probe": _step_charts(),
        "KV pool and host": [*_pool_and_host_charts(), *_host_details()],
        "Incidents and sources": [parts.incident_rows(parts.incident_times(HERE), {}), _sources()],
    }
    for title, panels in sections.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    return board


def _now(metric: str) -> str:
    return f"oomwatch_{metric}{HERE}"


def _greatest(metric: str) -> str:
    """Zooming out must not skip a peak."""
    return f"max_over_time({_now(metric)}[$__rate_interval])"


def _incident_marks() -> dashboard.AnnotationQuery:
    return (
        dashboard.AnnotationQuery()
        .name("Incidents")
        .datasource(parts.DATASOURCE)
        .icon_color("red")
        .expr(f"{_greatest('last_incident_timestamp_seconds')} * 1000")
        .use_value_for_time(True)
        .title_format("{{cause}}")
        .text_format("During {{phase}}: {{report}}")
        .tag_keys("cause,phase")
    )


def _figures() -> list[stat.Panel]:
    report = dashboard.DashboardLink("Open the report").url("${__field.labels.report:raw}").target_blank(True)
    last_incident = f"topk(1, max_over_time({_now('last_incident_timestamp_seconds')}[$__range]))"
    return [
        figure("Model", "With vLLM's version.", _now("info"), "{{model}} {{vllm_version}}").span(6),
        figure("Data", "Real, or a demo's replayed or simulated data.", _now("info"), "{{provenance}}").span(3),
        figure("Phase", "What the server is doing.", f"{_now('phase')} == 1", "{{phase}}").span(3),
        figure(
            "Headroom", "Left on the tightest GPU at its worst peak.", f"min({_now('gpu_memory_headroom_bytes')})"
        ).unit("bytes"),
        figure("Warnings", "Those that hold now. The live page explains them.", f"sum({_now('warning')})").span(3),
        figure("Last cause", "Click for the report.", last_incident, "{{cause}}")
        .data_links([report])
        .no_value("none")
        .span(5),
    ]


def _what_ran() -> statetimeline.Panel:
    running = identity.chosen(identity.present(HERE), filters=())
    legend = "{{namespace}} {{workload}} {{origin_node}}: {{model}}, vLLM {{vllm_version}}"
    description = "Namespace, workload and node. Click for the workload's other servers, across rollouts."
    fleet = dashboard.DashboardLink("Follow this workload").url(
        parts.link(parts.FLEET_UID, workload="__field.labels.workload")
    )
    return bands("What ran here", description, legend, running).data_links([fleet]).height(4)


def _phases() -> statetimeline.Panel:
    current = f"{_now('phase')} == 1"
    return _colored_by_phase(bands("Phases", "As scraped. The live page has every second.", "{{phase}}", current))


def _gpu_charts() -> list[timeseries.Panel]:
    stacked = StackingConfig().mode(StackingMode.NORMAL)
    ledger = {
        "{{part}}": 'sum by (part) (oomwatch_ledger_bytes{instance="$instance", part!="headroom"})',
        "capacity": f"max({_now('ledger_capacity_bytes')})",
    }
    use = {
        GPU_LEGEND: _greatest("gpu_memory_peak_bytes"),
        "capacity": f"min({_now('gpu_memory_capacity_bytes')})",
    }
    rises = 'max by (phase) (oomwatch_gpu_memory_rise_bytes{instance="$instance", phase!="load"})'
    return [
        chart("Ledger", "The tightest GPU at its worst peak. The gap below capacity is the headroom.", "bytes", ledger)
        .stacking(stacked)
        .fill_opacity(70)
        .override_by_name("capacity", limit_line()),
        chart("Peak use", "The greatest use of the two minutes before.", "bytes", use).override_by_name(
            "capacity", limit_line()
        ),
        _colored_by_phase(
            chart(
                "Peaks by phase",
                "What each phase has added to the high-water mark since load. A staircase that levels off is healthy.",
                "bytes",
                {"{{phase}}": rises},
            )
        ).span(8),
        chart(
            "Headroom",
            "What is left at the worst peak since vLLM started.",
            "bytes",
            {GPU_LEGEND: f"min_over_time({_now('gpu_memory_headroom_bytes')}[$__rate_interval])"},
        ).span(8),
        chart(
            "Use by owner",
            "Summed over vLLM's GPUs. A process in another container may show as unattributed.",
            "bytes",
            {"{{owner}}": f"sum by (owner) ({_now('gpu_memory_owner_bytes')})"},
        )
        .stacking(stacked)
        .fill_opacity(70)
        .span(8),
    ]


def _step_charts() -> list[timeseries.Panel]:
    def rate(metric: str) -> str:
        return f"rate({_now(metric)}[$__rate_interval])"

    working = chart(
        "Working memory by phase",
        "The most that one step took in the two minutes before, on any GPU. The live page names the request.",
        "bytes",
        {"{{phase}}": f"max by (phase) ({_greatest('gpu_memory_working_bytes')})"},
    )
    busy = chart(
        "Time by phase",
        "The share of the time in steps that computed a prompt, and in those that only decoded.",
        "percentunit",
        {"{{phase}}": rate("step_seconds_total")},
    )
    resident = chart(
        "Allocated between steps",
        "What PyTorch keeps while no step runs. If it keeps growing, memory leaks.",
        "bytes",
        {GPU_LEGEND: _now("gpu_memory_resident_bytes")},
    )
    steps = chart(
        "Steps a second",
        "A dropped step ran as usual, but its figures didn't reach oomwatch.",
        "short",
        {"steps": rate("steps_total"), "dropped": rate("steps_dropped_total")},
    )
    panels = [
        _colored_by_phase(working),
        _colored_by_phase(busy).stacking(StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(70),
        resident,
        steps.override_by_name("dropped", color("red")),
    ]
    return [panel.no_value("Needs the probe") for panel in panels]


def _colored_by_phase(panel: Panel) -> Panel:
    for phase, name in PHASE_COLORS.items():
        panel.override_by_name(phase, color(name))
    return panel


def _pool_and_host_charts() -> list[timeseries.Panel]:
    usage = {"now": _now("kv_usage_ratio"), "peak": _greatest("kv_peak_usage_ratio")}
    queue = {
        "{{state}}": _greatest("requests"),
        "preemptions a minute": f"60 * rate({_now('kv_preemptions_total')}[$__rate_interval])",
    }
    host = {
        "resident": _now("host_memory_resident_bytes"),
        "peak": _greatest("host_memory_peak_bytes"),
        "limit": f"min({_now('host_memory_limit_bytes')}) or min({_now('host_memory_capacity_bytes')})",
    }
    return [
        chart("KV pool use", "A full pool queues and preempts; it takes no more GPU memory.", "percentunit", usage)
        .max(1)
        .span(8),
        chart("Requests and preemptions", "Preemptions mean that the pool ran out.", "short", queue)
        .override_by_name("preemptions a minute", color("red") + setting(custom_axisPlacement="right"))
        .span(8),
        chart("Host memory", "vLLM's processes, against the container's limit or else the machine's.", "bytes", host)
        .override_by_name("limit", limit_line())
        .span(8),
    ]


def _host_details() -> list[timeseries.Panel]:
    processes = {"{{process}}: {{kind}}": f"max by (process, kind) ({_now('host_memory_process_bytes')})"}
    shm = {
        "used": _greatest("shm_used_bytes"),
        "stale files": _now("shm_stale_bytes"),
        "size": _now("shm_capacity_bytes"),
    }
    return [
        chart(
            "Host memory by process",
            "A leak shows as anonymous memory that keeps growing. Processes may have the other pages in common.",
            "bytes",
            processes,
        ),
        chart(
            "/dev/shm", "Stale files were left by an earlier vLLM, and no process uses them.", "bytes", shm
        ).override_by_name("size", limit_line()),
    ]


def _sources() -> statetimeline.Panel:
    return (
        bands(
            "Source health",
            "Only `down` is a fault. `oomwatch status` gives its reason and remedy.",
            "{{source}}: {{state}}",
            f"{_now('source_state')} == 1",
        )
        .override_by_regexp("/: down$/", color("red"))
        .override_by_regexp("/: (waiting|off)$/", color("text"))
        .height(8)
    )
