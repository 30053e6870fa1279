"""When alerts fire, by `promtool test rules` on the exporter's own output for simulated servers, a scrape a minute."""

from collections import defaultdict
from dataclasses import replace

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from oomwatch.records.incident import Forecast
from oomwatch.records.machine import GpuProcess, GpuState
from oomwatch.records.snapshot import GpuStatus, Snapshot
from oomwatch.records.timeline import IncidentMark
from oomwatch.records.units import GIB
from oomwatch.records.vocabulary import WARNING_KINDS
from oomwatch.server.exporter import render_metrics
from tests.support.deploy_tools import ROOT, run

pytestmark = pytest.mark.deploy

# In place of a snapshot: the scrape fails, or the target is gone.
REFUSED, DELETED = "refused", "deleted"
PHASES = {"s": "decode", "l": "load", "d": "down", "?": "unknown"}


def assert_fires(folder, scrapes, alert, minutes):
    """`alert` is a pattern of names. It must fire in just these minutes."""
    series = defaultdict(dict)
    for minute, scrape in enumerate(scrapes):
        if scrape is not DELETED:
            series['up{job="j",instance="a"}'][minute] = int(scrape is not REFUSED)
        text = render_metrics(scrape).decode() if isinstance(scrape, Snapshot) else ""
        # No case needs the counters of incidents, and they are half of the text.
        lines = [line for line in text.splitlines() if "oomwatch_incidents_total" not in line]
        for sample in (
            sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples
        ):
            labels = "".join(f',{name}="{value}"' for name, value in sample.labels.items())
            series[f'{sample.name}{{job="j",instance="a"{labels}}}'][minute] = sample.value
    inputs = [
        {"series": name, "values": " ".join(str(values.get(minute, "stale")) for minute in range(len(scrapes)))}
        for name, values in series.items()
    ]
    firing = f'count(ALERTS{{alertname=~"{alert}",alertstate="firing"}})'
    checks = [
        {"expr": firing, "eval_time": f"{minute}m", "exp_samples": [{"labels": "{}", "value": 1}] * (minute in minutes)}
        for minute in range(len(scrapes))
    ]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    file = {"rule_files": [str(ROOT / "deploy/prometheus/alerts.yaml")], "evaluation_interval": "1m", "tests": [case]}
    (folder / "case.yaml").write_text(yaml.safe_dump(file))
    assert "SUCCESS" in run("promtool", "test", "rules", folder / "case.yaml")


def life(minutes):
    """A letter a minute: a phase, `-` for a failed scrape, `x` for a deleted pod, `w` for down on purpose.

    Between them, `+` is a restart, and `!` a start that failed with an incident.
    """
    scrapes, snapshot = [], Snapshot(0)
    for letter in minutes:
        now = 60 * len(scrapes)
        if letter == "+":
            snapshot = replace(snapshot, restarts=snapshot.restarts + 1)
        elif letter == "!":
            snapshot = replace(snapshot, last_incident=IncidentMark(str(now), now, now, "not_memory", "load", True, ""))
        elif letter in "-x":
            scrapes.append(REFUSED if letter == "-" else DELETED)
        else:
            scrapes.append(replace(snapshot, phase=PHASES.get(letter, "down"), should_serve=letter != "w"))
    return scrapes


@pytest.mark.parametrize(
    ("minutes", "firing"),
    [
        pytest.param("ss" + "d" * 15 + "+lllss", range(12, 20), id="down, until it serves again"),
        pytest.param("lll!d+" * 8, range(13, 32), id="a crash loop"),
        pytest.param("ss+" + "ll!+" * 10, range(14, 22), id="a loop in which no scrape sees it down"),
        pytest.param(("l" * 25 + "!dd+") * 3, range(35, 81), id="a loop of slow loads"),
        pytest.param("ss" + "+lll" * 8, range(15, 26), id="a loop without incidents"),
        pytest.param("l" * 12 + "+" + "l" * 20, range(22, 32), id="a first load that began again"),
        pytest.param("ll" + "!--?l" * 6, range(14, 26), id="a loop under oomwatch run"),
        pytest.param("lll!d+" * 4 + "xxx", range(13, 16), id="a loop that a rollout ends"),
        pytest.param("d" * 12 + "+????", range(10, 13), id="back, but with no way to see its phase"),
        pytest.param("d" + "l" * 45 + "ss", [], id="a slow first load"),
        pytest.param("w" * 25 + "l" * 25 + "ss", [], id="a slow image pull"),
        pytest.param("sss" + "d" * 8 + "+" + "l" * 40 + "ss", [], id="one restart with a slow load"),
        pytest.param("ll!d+llsss" + "s" * 5 + "+" + "l" * 30, [], id="a failed start that was mended"),
        pytest.param("llsss" + "w" * 30, [], id="a finished job"),
        pytest.param("sssdd" + "x" * 20, [], id="a pod that a rollout replaced"),
        pytest.param("ll!dd" + "x" * 20, [], id="a failed pod that was deleted"),
    ],
)
def test_a_server_that_stays_down(tmp_path, minutes, firing):
    assert_fires(tmp_path, life(minutes), "OomwatchServerDown", firing)


def beside(neighbour, own=36, share=0.45, owner="other", warnings=()):
    """vLLM and a neighbour on a GPU of 80 GiB. Sizes are in GiB. An `owner` of None is in another container."""
    own, size = int(own * GIB), int(neighbour * GIB)
    listed = [GpuProcess(7, owner, None, size)] if owner else []
    state = GpuState(0, "GPU-0", None, 80 * GIB, own + size, own, *((size, 0) if owner else (0, size)), None, listed)
    gpu = GpuStatus(state, budget_bytes=share and int(share * 80 * GIB))
    return Snapshot(0, "decode", gpus=[gpu], warnings=[Forecast(kind, "", "") for kind in warnings])


START = [0] * 25 + [0.5, 8, 15, 15, 17, 17, 35, 36] + [36.3] * 5 + [37] * 8 + [37.3] * 25


@pytest.mark.parametrize(
    ("scrapes", "firing"),
    [
        pytest.param([beside(size) for size in START], [], id="a second server starts"),
        pytest.param([beside(size, owner=None) for size in START], [], id="it starts in another pod"),
        pytest.param([beside(37, own) for own in START], [], id="this one is the second"),
        pytest.param([beside(39, 39, 0.48)] * 10, [], id="two that leave 2 GiB"),
        pytest.param([beside(70, 1, None)] * 10, [], id="one that sleeps while the other serves"),
        pytest.param([beside(5, owner="leftover")] * 8 + [beside(0)], range(5, 8), id="a leftover"),
        pytest.param([beside(9, 68, 0.9)] * 8, range(5, 8), id="vLLM's budget is no longer free"),
        pytest.param([beside(1.75, 78, None, None)] * 8, range(5, 8), id="the GPU is full"),
        pytest.param([beside(5, warnings=["neighbour_growing"])] * 8, range(5, 8), id="it grows evenly"),
        pytest.param([beside(2 + minute // 10, owner=None) for minute in range(45)], range(35, 45), id="or in jumps"),
    ],
)
def test_a_shared_gpu(tmp_path, scrapes, firing):
    assert_fires(tmp_path, scrapes, "OomwatchGpuNeighbour", firing)


@pytest.mark.parametrize("kind", WARNING_KINDS)
def test_a_warning_fires_one_alert_unless_it_needs_no_action(tmp_path, kind):
    waits = {"stalled": 1, "stale_files": 5, "low_headroom": 8, "cache_filling": 8}.get(kind, 2)
    assert_fires(tmp_path, [Snapshot(0, "decode", warnings=[Forecast(kind, "", "")])] * 8, ".*", range(waits, 8))
