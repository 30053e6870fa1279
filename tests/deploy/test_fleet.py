"""The dashboards and alerts on a real Prometheus, for the simulated fleet and rollout of tests/support/fleet.py."""

from contextlib import ExitStack

import pytest

from oomwatch.records.units import GIB
from tests.support import prometheus
from tests.support.daemon import eventually
from tests.support.fleet import ADDRESS, BIG, CHAT, NEW, OLD, SMALL, TARGET_LABELS, Fleet
from tests.support.prometheus import DASHBOARDS, TARGETS, VARIABLES

pytestmark = pytest.mark.deploy

INSTANCES = {name: labels["instance"] for name, labels in TARGET_LABELS.items()}
LINE = ("namespace", "workload", "vllm_version")
FLEET_TARGETS = [name for name in TARGETS if name.startswith("fleet/")]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ExitStack() as stack:
        yield Fleet(stack, tmp_path_factory.mktemp("fleet"))


def panel(fleet, title, *labels, stage="after", unit=1, **chosen):
    """Its values by the text of `labels`, in the query's order."""
    series = fleet.query(TARGETS[title if title in TARGETS else f"fleet/{title}/A"]["expr"], stage, **chosen)
    keys = [" ".join(filter(None, map(one["metric"].get, labels))) for one in series]
    assert len(set(keys)) == len(keys), "a row or line is there twice"
    return {key: float(one["value"][1]) / unit for key, one in zip(keys, series, strict=True)}


@pytest.mark.parametrize(
    ("name", "chosen", "expected"),
    [
        ("fleet/job", {}, ["annotated", "machines", "pods"]),
        ("fleet/namespace", {}, ["prod", "staging"]),
        ("fleet/namespace", {"job": ["machines"]}, []),
        ("fleet/model", {}, [BIG, CHAT, SMALL, "unknown"]),
        ("fleet/model", {"namespace": ["staging"]}, [SMALL]),
        ("fleet/workload", {}, ["big", "box:9877", "chat", "embed", "fresh:9877", "rank"]),
        ("fleet/workload", {"namespace": ["prod"], "model": [BIG]}, ["big", "rank"]),
        ("server/namespace", {}, ["prod", "staging"]),
        ("server/model", {"namespace": ["prod"]}, [BIG, CHAT]),
        ("server/workload", {"model": [CHAT]}, ["box:9877", "chat"]),
        ("server/instance", {}, sorted(set(INSTANCES.values()))),
        (
            "server/instance",
            {"namespace": ["prod"], "workload": ["chat"]},
            [INSTANCES["new chat"], INSTANCES["old chat"]],
        ),
    ],
)
def test_a_variable_offers_what_those_before_it_leave(fleet, name, chosen, expected):
    assert prometheus.options(fleet.address, VARIABLES[name], **chosen) == expected


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, [7, 6, 3, 1, 4, 0, 1, 0]),
        ({"namespace": ["prod"]}, [4, 3, 2, 1, 2, 0, 1, 0]),
        ({"namespace": ["staging"]}, [1, 1, 0, 0, 1, 0, 0, 0]),
        ({"workload": ["chat", "big"]}, [4, 3, 2, 0, 2, 0, 0, 0]),
        ({"model": [CHAT]}, [2, 2, 0, 0, 2, 0, 0, 0]),
        ({"model": ["unknown"]}, [1, 1, 1, 0, 0, None, 0, None]),
        ({"workload": ["embed"]}, [None, None, None, None, 1, None, None, None]),
        ({"job": ["machines"]}, [2, 2, 1, 0, 1, 0, 0, 0]),
    ],
)
def test_the_figures_count_each_server_once(fleet, chosen, expected):
    titles = [each["title"] for each in DASHBOARDS["fleet"]["panels"] if each["type"] == "stat"]
    assert titles == [
        "Servers",
        "Workloads",
        "Not serving",
        "Stalled",
        "Incidents",
        "KV exhausted",
        "Warned",
        "Partly blind",
    ]
    assert [panel(fleet, f"fleet/{title}/figure", **chosen).get("") for title in titles] == expected


@pytest.mark.parametrize(
    ("title", "unit", "old", "new"),
    [("Headroom", GIB, 4, 3), ("KV pool", 1000, 100, 90), ("Host memory", GIB, 40, 30), ("Servers", 1, 1, 1)],
)
def test_a_workload_is_followed_across_a_rollout_that_also_upgrades_its_sidecar(fleet, title, unit, old, new):
    chosen = {"namespace": ["prod"], "workload": ["chat"], "unit": unit}
    lines = [panel(fleet, f"{title} by version", *LINE, stage=stage, **chosen) for stage in fleet.times]
    old, new = {f"prod chat {OLD}": old}, {f"prod chat {NEW}": new}
    while_loading = old | new if title == "Servers" else old
    assert lines == [old, while_loading, old | new, new]


def test_headroom_is_that_of_the_tightest_node_and_of_the_version_that_ran_then(fleet):
    always = {f"staging chat {NEW}": 1}
    before = {f"prod chat {OLD}": 4, f"prod big {NEW}": 5, f"staging embed {OLD}": 7, f"box:9877 {OLD}": 9}
    after = {f"prod chat {NEW}": 3, f"prod rank {NEW}": 8, f"box:9877 {NEW}": 2}
    assert panel(fleet, "Headroom by version", *LINE, stage="before", unit=GIB) == always | before
    assert panel(fleet, "Headroom by version", *LINE, unit=GIB) == always | after


def test_the_least_headroom_comes_first_and_pods_at_one_address_stay_apart(fleet):
    rows = panel(
        fleet,
        "Least headroom first",
        "namespace",
        "workload",
        "replica_node_rank",
        stage="overlap",
        unit=GIB,
        model=[BIG, SMALL],
    )
    expected = {"staging chat": 1, "prod big 1": 5, "prod big 0": 6, "staging embed": 7, "prod rank": 8, "box:9877": 9}
    assert list(rows.items()) == list(expected.items())


def test_an_incident_stays_with_what_ran_when_it_happened(fleet):
    assert panel(fleet, "Incidents by cause", "cause") == {"logprobs": 2, "host_memory": 1, "decode_batch": 1}
    assert panel(fleet, "Incidents by workload", *LINE) == {"prod chat": 2, "staging embed": 1, "box:9877": 1}
    assert panel(fleet, "Incidents by model", "model") == {CHAT: 2, SMALL: 2}
    assert panel(fleet, "Incidents by vLLM version", "vllm_version") == {OLD: 4}
    assert panel(fleet, "Incidents by cause", "cause", workload=["rank"]) == {}
    listed = fleet.query(TARGETS["fleet/Incidents/A"]["expr"], model=[SMALL])
    assert [(row["metric"]["instance"], row["metric"]["cause"]) for row in listed] == [
        ("box:9877", "decode_batch"),
        (ADDRESS, "host_memory"),
    ]


def test_all_servers_are_listed_with_or_without_a_namespace_or_a_model(fleet):
    assert set(panel(fleet, "All servers", "namespace", "workload", "replica_node_rank", "model", "phase")) == {
        f"prod chat {CHAT} prefill",
        f"staging chat {SMALL} prefill",
        f"prod big 0 {BIG} down",
        f"prod big 1 {BIG} down",
        f"prod rank {BIG} prefill",
        f"box:9877 {CHAT} prefill",
        "fresh:9877 unknown load",
    }


@pytest.mark.parametrize("name", FLEET_TARGETS)
@pytest.mark.parametrize("variable", ["job", "namespace", "model", "workload"])
def test_every_panel_of_the_fleet_obeys_every_filter(fleet, name, variable):
    assert fleet.query(TARGETS[name]["expr"])
    assert fleet.query(TARGETS[name]["expr"], **{variable: ["cha"]}) == []


@pytest.mark.parametrize("name", TARGETS)
def test_no_moment_of_the_rollout_breaks_a_query(fleet, name):
    """Prometheus refuses a whole query over one moment at which a join finds two series."""
    target, span = TARGETS[name], (fleet.times["start"] - 5, fleet.times["after"])
    series = prometheus.query(fleet.address, target["expr"], span=span, instance=ADDRESS)
    assert any(prometheus.legend_labels(target) <= one["metric"].keys() for one in series)
    prometheus.query(fleet.address, target["expr"], span=span, instance=INSTANCES["fresh"])


def test_every_table_column_has_values(fleet):
    tables = [each for board in DASHBOARDS.values() for each in board["panels"] if each["type"] == "table"]
    for table in tables:
        rows = fleet.query(table["targets"][0]["expr"], instance=ADDRESS)
        labels = {"Value", *(label for row in rows for label in row["metric"])}
        assert set(table["transformations"][0]["options"]["include"]["names"]) <= labels


def test_one_server_shows_what_ran_there_and_its_host_memory(fleet):
    def shown(name, *labels, server="box", **options):
        return panel(fleet, f"server/{name}", *labels, instance=INSTANCES[server], **options)

    assert shown("What ran here/A", "model", "vllm_version", stage="before") == {f"{SMALL} {OLD}": 1}
    assert shown("What ran here/A", "model", "vllm_version") == {f"{CHAT} {NEW}": 1}
    assert shown("What ran here/A", *LINE, server="old chat", stage="before") == {f"prod chat {OLD}": 1}
    assert shown("Headroom/figure", unit=GIB) == {"": 2}
    assert shown("Host memory by process/A", "kind") == {"anonymous": 210, "file": 55, "shared": 8}
    assert [shown(f"/dev/shm/{query}")[""] for query in "ABC"] == [11, 3, 64]


def test_the_alerts_fire_for_the_right_servers_and_say_where(fleet):
    def place(name, workload, model=BIG, version=NEW, namespace="prod"):
        pod = TARGET_LABELS[name]["pod"]
        return f"[simulated] Model {model}, vLLM {version}. Workload {workload}. Namespace {namespace}. Pod {pod}. Node node-1."

    staging = place("staging", "chat", SMALL, namespace="staging")
    gone = place("first tenant", "embed", SMALL, OLD, "staging")
    expected = {
        ("ServerDown", "leader"): place("leader", "big") + " Node rank 0.",
        ("Stalled", "second tenant"): place("second tenant", "rank"),
        ("GpuNeighbour", "staging"): staging,
        ("GpuNeighbour", "staging again"): staging,
        ("OutOfMemory", "first tenant"): gone,
        ("OutOfMemory", "box"): f"[simulated] Model {SMALL}, vLLM {OLD}. Host box.",
        ("OutOfMemory", "old chat"): f"[simulated] Model {CHAT}, vLLM {OLD}.",
    }
    seen = {}

    def as_expected():
        seen.clear()
        for alert in prometheus.get(fleet.address, "/api/v1/alerts")["data"]["alerts"]:
            # A pod that is gone is still a target here.
            if (name := alert["labels"]["alertname"].removeprefix("Oomwatch")) != "Unreachable":
                seen[name, alert["labels"]["name"]] = alert["annotations"]["description"]
        return seen == expected

    try:
        eventually(as_expected, "the alerts")
    finally:
        assert seen == expected
