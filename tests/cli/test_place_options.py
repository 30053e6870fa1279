import os

import pytest

from oomwatch.daemon import service
from tests.support.command_line import runner


@pytest.fixture
def started(monkeypatch):
    """The settings that `watch` would start with."""
    settings = []
    monkeypatch.setattr(service, "watch", settings.append)
    for name in [name for name in os.environ if name.startswith("KUBERNETES_")]:
        monkeypatch.delenv(name)
    return settings


@pytest.fixture
def watch(monkeypatch, capsys, started):
    return lambda *arguments: runner(monkeypatch, capsys)("watch", "--vllm-url", "http://127.0.0.1:1", *arguments)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--public-url http://{ip}:9877", "'{ip}' is no placeholder; a template may hold {host}, {namespace}, {pod}"),
        ("--public-url http://ops.test/{pod.__class__}", "'{pod.__class__}' is no placeholder"),
        ("--public-url http://ops.test/{}", "'{}' is no placeholder"),
        ("--public-url http://ops.test/{pod", "a brace has no partner"),
        ("--public-url http://ops.test/{{pod}}", "a brace has no partner"),
        ("--public-url {address}:9877", "expected a URL"),
        ("--public-url http://[{address}]:9877", "expected a URL"),
        ("--public-url http://{address}:9877", "holds {address}, which is not known here; give --pod-ip"),
        ("--public-url http://ops.test/{pod}", "give --pod"),
        ("--pod-ip $(POD_IP)", "expected an IPv4 or IPv6 address"),
        ("--workload a\x1bb", "printable characters"),
        ("--kubernetes-events", "needs --kubernetes-container"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(watch, started, arguments, complaint):
    result = watch(*arguments.split())
    assert complaint in " ".join(result.err.split())
    assert started == []


@pytest.mark.parametrize(
    "arguments", ["http://localhost:9877", "http://{host}:{port}/", "http://{node}/{pod} --kubernetes-container vllm"]
)
def test_a_url_or_a_template_that_can_be_filled_is_taken(watch, started, arguments):
    watch("--public-url", *arguments.split())
    assert started[0].public_url == arguments.split()[0]


@pytest.mark.parametrize(
    ("listen", "addresses", "listens_on"),
    [
        ("0.0.0.0:9877", "fd00::7,10.1.2.3", "[::]:9877"),
        ("0.0.0.0:9877", "10.1.2.3,fd00::7", "0.0.0.0:9877"),
        ("127.0.0.1:9877", "fd00::7", "127.0.0.1:9877"),
    ],
)
def test_listening_everywhere_includes_the_pods_ipv6_address(watch, started, listen, addresses, listens_on):
    watch("--listen", listen, "--pod-ip", addresses)
    assert (started[0].listen, started[0].pod_ip) == (listens_on, addresses.partition(",")[0])
