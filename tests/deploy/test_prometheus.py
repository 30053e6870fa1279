"""A real Prometheus and Alertmanager, on a real `oomwatch watch` that sees a simulated server run out of memory."""

import time

import pytest

from oomwatch.probe.oomwatch_probe.link import Link
from oomwatch.records.codec import to_json
from oomwatch.records.probe import ProbeStart, Worker
from oomwatch.records.units import GIB
from tests.support import probed, prometheus
from tests.support.daemon import Rig, eventually
from tests.support.deploy_tools import ROOT, TOOLS, attempt, free_ports
from tests.support.deployed_log import LOADING, PROMPT_LOGPROBS_OOM, SERVING
from tests.support.metrics_endpoint import exposition
from tests.support.prometheus import TARGETS

pytestmark = pytest.mark.deploy

TOKEN = "a-test-token"
INSTANCE = "pod-a"


class Stack:
    def __init__(self, rig):
        self.rig, self.began = rig, time.time()
        listen, self.prometheus, self.alertmanager = (f"127.0.0.1:{port}" for port in free_ports(3))
        socket = str(rig.folder / "probe.sock")
        options = ["--listen", listen, "--public-url", f"http://{listen}", "--probe-socket", socket]
        self.daemon, self._probe = rig.watch(*options, token=TOKEN), Link(socket)
        rig.callback(self._probe.close)
        eventually(lambda: self._probe.send("loading", {}), "the probe's socket")
        target = {"targets": [listen], "labels": {"instance": INSTANCE}}
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(ROOT / "deploy/prometheus/alerts.yaml")],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [self.alertmanager]}]}]},
            "scrape_configs": [
                {"job_name": "oomwatch", "authorization": {"credentials": TOKEN}, "static_configs": [target]}
            ],
        }
        alertmanager = {"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]}
        # Where .ci/install-deploy-tools has told Alertmanager to look for its templates.
        (rig.folder / "usr").symlink_to(TOOLS / "debian/usr")
        flags = ["--storage.path=alerts", "--cluster.listen-address="]
        prometheus.start(rig, rig.folder, "prometheus-alertmanager", alertmanager, self.alertmanager, *flags)
        flags = ["--storage.tsdb.path=series", "--rules.alert.resend-delay=1s"]
        prometheus.start(rig, rig.folder, "prometheus", config, self.prometheus, *flags)

    def query(self, expr, over_time=False):
        span = (self.began, time.time()) if over_time else None
        return prometheus.query(self.prometheus, expr, span=span, instance=INSTANCE)

    def wait_for(self, expr):
        eventually(lambda: self.query(expr), expr)

    def take_steps(self):
        """Send what a worker's probe would, for the last tenth of a second."""
        now, worker = time.monotonic(), Worker(11, uuid=self.rig.gpus.uuid(0))
        step = probed.reading(now - 0.1, 900)
        steps = probed.steps(now, step, worker=worker, prefill=0.05, decode=0.05, seconds=0.1)
        assert self._probe.send("start", to_json(ProbeStart(now, worker, probed.MEMORY)))
        assert self._probe.send("steps", to_json(steps))

    def alerts(self):
        return prometheus.get(self.alertmanager, "/api/v2/alerts")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Load, a long prompt, the failure, and a second start."""
    with Rig(tmp_path_factory.mktemp("stack")) as rig:
        stack = Stack(rig)
        rig.write_log(LOADING)
        rig.gpus.use(15 * GIB)
        stack.wait_for('oomwatch_phase{phase="load"} == 1')
        rig.gpus.use(22 * GIB)
        rig.write_log(SERVING)
        rig.endpoint.start()
        stack.wait_for('sum_over_time(oomwatch_phase{phase="idle"}[1m]) >= 3')
        rig.endpoint.text = exposition(running=1, kv_usage=0.2, prefix_queries=6000)
        rig.gpus.use(23 * GIB)
        stack.wait_for('oomwatch_gpu_memory_rise_bytes{phase="prefill"} > 0')
        stack.take_steps()
        stack.wait_for("count_over_time(oomwatch_gpu_memory_working_bytes[1m]) >= 3")
        stack.alerts_while_nearly_full = stack.query("count_over_time(ALERTS[1h])")

        rig.write_log(PROMPT_LOGPROBS_OOM)
        rig.endpoint.stop()
        rig.gpus.use(0)
        stack.wait_for('oomwatch_incidents_total{cause="logprobs",fatal="true"} == 1')
        rig.write_log(LOADING + SERVING)
        rig.gpus.use(22 * GIB)
        rig.endpoint.text = exposition(started=time.time())
        rig.endpoint.start()
        stack.wait_for('oomwatch_phase{phase="idle"} == 1 and on () oomwatch_restarts_total == 1')
        yield stack


def test_the_alert_reaches_alertmanager_with_a_link_to_its_report(stack):
    assert stack.alerts_while_nearly_full == []
    [alert] = eventually(stack.alerts, "an alert")
    assert (alert["labels"]["alertname"], alert["labels"]["cause"]) == ("OomwatchOutOfMemory", "logprobs")
    assert "example/model" in alert["annotations"]["description"]
    link = alert["annotations"]["report_url"]
    assert link.startswith(stack.daemon.url)
    assert stack.daemon.incidents()[0]["title"] in stack.daemon.text(link.removeprefix(stack.daemon.url))


def test_the_running_daemons_metrics_pass_the_linter(stack):
    result = attempt("promtool", "check", "metrics", input=stack.daemon.text("/metrics"))
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


@pytest.mark.parametrize("name", TARGETS)
def test_every_query_returns_data_off_kubernetes(stack, name):
    target = TARGETS[name]
    series = eventually(lambda: stack.query(target["expr"], over_time=not target.get("instant")), name)
    labels = prometheus.legend_labels(target) - {"namespace", "origin_node"}
    assert all(labels <= one["metric"].keys() for one in series)


@pytest.mark.parametrize(
    ("panel", "labels"),
    [
        ("cause", {"cause": "logprobs"}),
        ("model", {"model": "example/model"}),
        ("vLLM version", {"vllm_version": "0.11.0"}),
    ],
)
def test_the_fleet_counts_the_incident_once(stack, panel, labels):
    [series] = stack.query(TARGETS[f"fleet/Incidents by {panel}/A"]["expr"])
    assert (series["metric"], series["value"][1]) == (labels, "1")
