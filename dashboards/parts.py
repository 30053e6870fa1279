"""What both dashboards are made of."""

from typing import Any

from grafana_foundation_sdk.builders import bargauge, dashboard, prometheus, stat, statetimeline, table, timeseries
from grafana_foundation_sdk.builders.common import ReduceDataOptions, VizLegendOptions, VizTooltipOptions
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from dashboards import identity

DATASOURCE = common.DataSourceRef(type_val="prometheus", uid="${datasource}")
SERVER_UID, FLEET_UID = "oomwatch-server", "oomwatch-fleet"

Settings = list[model.DynamicConfigValue]


def new_dashboard(uid: str, title: str, since: str, variables: list[dashboard.QueryVariable]) -> dashboard.Dashboard:
    other = dashboard.DashboardLink("oomwatch").type(model.DashboardLinkType.DASHBOARDS).tags(["oomwatch"])
    return (
        dashboard.Dashboard(title)
        .uid(uid)
        .tags(["oomwatch"])
        .time(since, "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(other.keep_time(True))
        .variables([dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"), *variables])
    )


def variable(name: str, title: str, query: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(title)
        .datasource(DATASOURCE)
        .query(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )


def label_variable(label: str, title: str, selector: str, narrowed_by: tuple[str, ...]) -> dashboard.QueryVariable:
    """The values that `label` had within the dashboard's range."""
    values = identity.chosen(identity.ever(selector), by=label, filters=narrowed_by)
    return variable(label, title, f"query_result({values})").regex(f'/{label}="(.+)"/')


def filters(selector: str) -> list[dashboard.QueryVariable]:
    """Each narrows the next. "All" also lets through a server without that label."""
    return [
        label_variable(label, label.title(), selector, identity.FILTERS[:index])
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(text=["All"], value=["$__all"]))
        for index, label in enumerate(identity.FILTERS)
    ]


def link(uid: str, **sources: str) -> str:
    """A dashboard's URL for the same time range. `sources` maps its variables to Grafana's, which give the values."""
    variables = "&".join(f"var-{name}=${{{source}:percentencode}}" for name, source in sources.items())
    return f"/d/{uid}?{variables}&${{datasource:queryparam}}&${{__url_time_range}}"


def setting(**values: object) -> Settings:
    """Overrides of a field's settings. `custom_x` stands for `custom.x`."""
    return [model.DynamicConfigValue(name.replace("_", "."), value) for name, value in values.items()]


def color(name: str) -> Settings:
    return setting(color={"mode": "fixed", "fixedColor": name})


def limit_line() -> Settings:
    dashes = {"fill": "dash", "dash": [8, 6]}
    unstacked = {"mode": "none", "group": "limit"}
    return color("red") + setting(custom_lineStyle=dashes, custom_fillOpacity=0, custom_stacking=unstacked)


def report_column() -> Settings:
    wording = {"type": "regex", "options": {"pattern": "/.+/", "result": {"text": "Open"}}}
    return setting(
        links=[{"title": "Open the report", "url": "${__value.raw}", "targetBlank": True}], mappings=[wording]
    )


def chart(title: str, description: str, unit: str, queries: dict[str, str]) -> timeseries.Panel:
    """`queries` maps each legend to its expression."""
    panel = timeseries.Panel()
    _fill(panel, title, description, [_query(expr).legend_format(legend).range() for legend, expr in queries.items()])
    return (
        panel.unit(unit)
        .min(0)
        .line_interpolation(common.LineInterpolation.STEP_AFTER)
        .show_points(common.VisibilityMode.NEVER)
        .legend(VizLegendOptions().show_legend(True).placement(common.LegendPlacement.BOTTOM))
        .tooltip(VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI))
        .span(12)
        .height(8)
    )


def bands(title: str, description: str, legend: str, expr: str) -> statetimeline.Panel:
    """A row for each series, filled wherever it has a value."""
    panel = statetimeline.Panel()
    _fill(panel, title, description, [_query(expr).legend_format(legend).range()])
    return (
        panel.show_value(common.VisibilityMode.NEVER)
        .legend(VizLegendOptions().show_legend(False))
        .color_scheme(_fixed("green"))
        .span(24)
        .height(6)
    )


def figure(title: str, description: str, expr: str, shown_label: str | None = None) -> stat.Panel:
    """One number, or in its place the text of `shown_label`."""
    panel = stat.Panel()
    _fill(panel, title, description, [_query(expr).legend_format(shown_label or title).instant()])
    return (
        panel.text_mode(common.BigValueTextMode.NAME if shown_label else common.BigValueTextMode.VALUE)
        .reduce_options(ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(common.BigValueGraphMode.NONE)
        .color_mode(common.BigValueColorMode.NONE)
        .no_value("unknown")
        .span(4)
        .height(4)
    )


def bars(title: str, description: str, labels: list[str], expr: str) -> bargauge.Panel:
    """A bar for each series, named by `labels`."""
    panel, legend = bargauge.Panel(), " ".join("{{" + label + "}}" for label in labels)
    _fill(panel, title, description, [_query(f"sort_desc({expr})").legend_format(legend).instant()])
    return (
        panel.orientation(common.VizOrientation.HORIZONTAL)
        .display_mode(common.BarGaugeDisplayMode.BASIC)
        .reduce_options(ReduceDataOptions().calcs(["lastNotNull"]))
        # Without it, Grafana leaves a lone bar unnamed. Prometheus's series have no name of their own.
        .display_name(" ".join("${__field.labels." + label + "}" for label in labels))
        .color_scheme(_fixed("orange"))
        .no_value("none")
        .min(0)
        .decimals(0)
        .span(6)
        .height(8)
    )


def rows(title: str, description: str, expr: str, columns: dict[str, str]) -> table.Panel:
    """`columns` maps the labels to show, and "Value", to their headings. The rows keep the query's order."""
    panel = table.Panel()
    _fill(panel, title, description, [_query(expr).format(PromQueryFormat.TABLE).instant()])
    only = model.DataTransformerConfig("filterFieldsByName", options={"include": {"names": list(columns)}})
    order = {"indexByName": {name: index for index, name in enumerate(columns)}, "renameByName": columns}
    return (
        panel.transformations([only, model.DataTransformerConfig("organize", options=order)])
        .filterable(True)
        .span(24)
        .height(8)
    )


def incident_rows(times: str, columns: dict[str, str]) -> table.Panel:
    columns = {"Value": "Time", **columns, "cause": "Cause", "phase": "Phase", "fatal": "Fatal", "report": "Report"}
    return (
        rows(
            "Incidents",
            "Newest first. Of several within one scrape, only the last is listed. A report is served by its pod.",
            f"sort_desc(1000 * ({times}))",
            columns,
        )
        .override_by_name("Time", setting(unit="dateTimeAsIso"))
        .override_by_name("Report", report_column())
    )


def incident_times(selector: str) -> str:
    """A series for each incident that began within the dashboard's range. A revised one is as it was for longest."""
    times = f"oomwatch_last_incident_timestamp_seconds{selector}[$__range]"
    settled = f"topk by ({identity.SERVER}, report) (1, count_over_time({times}))"
    return f"max_over_time({times}) > time() - $__range_s and {settled}"


def _fixed(name: str) -> dashboard.FieldColor:
    return dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(name)


def _query(expr: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATASOURCE).expr(expr)


def _fill(panel: Any, title: str, description: str, queries: list[prometheus.Dataquery]) -> None:
    panel.title(title).description(description).datasource(DATASOURCE)
    for index, query in enumerate(queries):
        panel.with_target(query.ref_id(chr(ord("A") + index)))
