"""A node without an API server is found, and its metrics source asks no port."""

import pytest

from oomwatch.sources.address import parse_url
from oomwatch.sources.metrics.source import MetricsSource
from oomwatch.sources.process.source import ProcessSource
from oomwatch.sources.source import Unavailable
from oomwatch.sources.target import Target
from tests.support.metrics_endpoint import MetricsEndpoint, exposition


@pytest.mark.parametrize("flags", [["--headless"], ["--api-server-count", 0]])
def test_a_headless_server_has_no_port_even_between_two_starts(proc, watch, flags):
    proc.add_vllm(100, *flags, age=60)
    watcher = watch()
    assert watcher.server() == 100 and watcher.target.has_no_port
    proc.end(101, 100)
    assert watcher.server() is None and watcher.target.has_no_port


def test_the_command_of_run_tells_before_its_process_does(proc, watch):
    watch()
    target = Target(["vllm", "serve", "m", "--headless"])
    with pytest.raises(Unavailable):
        ProcessSource(None, None, target, lambda: 0).poll(lambda _: None)
    assert target.has_no_port


@pytest.mark.parametrize(
    ("names", "network", "has_no_port"),
    [(["raylet"], "ours", True), (["raylet", "gcs_server"], "ours", False), (["raylet"], "theirs", False)],
)
def test_only_a_worker_of_rays_has_no_port(proc, watch, names, network, has_no_port):
    for pid, name in enumerate(names, 50):
        proc.add(pid, [f"/opt/ray/{name}"], network=network)
    watcher = watch()
    watcher.poll()
    assert watcher.target.has_no_port == has_no_port
    proc.add_vllm(100)
    assert watcher.server() == 100 and not watcher.target.has_no_port


def test_a_sidecars_default_url_does_not_hide_its_headless_server(proc, watch, monkeypatch):
    proc.add_vllm(100, "--headless")
    assert watch(url="localhost:8000").server() is None
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert watch(url="localhost:8000").server() == 100


def test_only_a_given_url_is_scraped(monkeypatch):
    target, seen = Target(searched=True, has_no_port=True), []
    with MetricsEndpoint(exposition()) as endpoint:
        MetricsSource(parse_url(endpoint.start().url), target, lambda: 0).poll(seen.append)
    assert len(seen) == 1
    monkeypatch.setattr(MetricsSource, "_get", lambda *_: pytest.fail("it asked a port"))
    with pytest.raises(Unavailable) as trouble:
        MetricsSource(None, target, lambda: 0).poll(seen.append)
    assert (trouble.value.state, seen[-1].refused) == ("off", False) and "no API server" in trouble.value.reason
