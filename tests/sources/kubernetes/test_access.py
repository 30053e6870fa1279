import pytest
import trustme

from oomwatch.records.errors import UserError
from oomwatch.sources.kubernetes.api import MAX_ANSWER_BYTES


def until_down(sidecar, name):
    sidecar.until(lambda: sidecar.state(name) == "down")
    return sidecar.problems[name]


def test_a_rotated_token_is_used_at_once(cluster, sidecar):
    cluster.rotate_token("second-token")
    cluster.cut_connections()
    cluster.write("after\n")
    states = set()
    sidecar.until(lambda: states.update(map(sidecar.state, ("kubernetes", "log"))) or "after" in sidecar.story)
    assert states == {"up"}


@pytest.mark.parametrize(
    ("resource", "source", "permission"),
    [("pods", "kubernetes", "get pods"), ("pods/log", "log", "get pods/log"), ("events", "kubernetes", "list events")],
)
def test_a_denial_names_the_missing_permission_and_ends_when_it_is_granted(
    cluster, new_sidecar, resource, source, permission
):
    cluster.faults[resource] = 403
    cluster.start()
    sidecar = new_sidecar()
    problem = until_down(sidecar, source)
    assert "denied" in problem.reason
    assert f"to {permission} in namespace serving" in problem.remedy
    cluster.faults.clear()
    sidecar.until(lambda: sidecar.state("kubernetes") == sidecar.state("log") == "up")


def test_terminations_arrive_while_events_are_denied(cluster, sidecar):
    cluster.faults["events"] = 403
    cluster.end(137)
    assert sidecar.until_terminated().exit_code == 137


@pytest.mark.parametrize(
    ("content", "reason"),
    [("expired-secret", "rejects"), ("two\nlines-secret", "holds no token"), (None, "cannot read")],
)
def test_a_bad_token_is_named_but_not_shown(cluster, new_sidecar, content, reason):
    token = cluster.account / "token"
    token.write_text(content) if content else token.unlink()
    problem = until_down(new_sidecar(), "kubernetes")
    assert reason in problem.reason
    assert "-secret" not in problem.reason + problem.remedy


def test_a_server_with_another_certificate_gets_no_request(cluster, new_sidecar):
    trustme.CA().cert_pem.write_to_path(cluster.account / "ca.crt")
    assert "TLS certificate" in until_down(new_sidecar(), "kubernetes").reason
    assert cluster.requests == []


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (500, "answered 500"),
        (429, "answered 429"),
        (302, "answered 302"),
        (b"<html>", "JSON object"),
        pytest.param(b'{"a": "' + b"x" * MAX_ANSWER_BYTES + b'"}', "more than 4 MiB", id="huge"),
        (b'{"spec": {"containers": 7}}', "not a pod"),
    ],
)
def test_the_log_goes_on_while_the_status_is_unusable(cluster, sidecar, fault, reason):
    cluster.faults["pods"] = fault
    assert reason in until_down(sidecar, "kubernetes").reason
    cluster.write("meanwhile\n")
    sidecar.until_read("meanwhile")
    cluster.faults.clear()
    sidecar.until(lambda: sidecar.state("kubernetes") == "up")


def test_a_wrong_name_gets_the_right_remedy(new_sidecar):
    assert until_down(new_sidecar(container="server"), "log").remedy == "Set --kubernetes-container to one of: vllm."
    assert until_down(new_sidecar(pod="other"), "kubernetes").remedy == "Check --pod and --namespace."


def test_a_name_cannot_change_the_request(new_sidecar):
    with pytest.raises(UserError, match=r"--pod: .* is not a Kubernetes name"):
        new_sidecar(pod="vllm-0/../x")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("KUBERNETES_SERVICE_HOST", "", "only inside a pod"), ("KUBERNETES_SERVICE_PORT", "https", "not a port")],
)
def test_outside_a_pod_it_is_refused(new_sidecar, monkeypatch, variable, value, message):
    with monkeypatch.context() as patch, pytest.raises(UserError, match=message):
        patch.setenv(variable, value)
        new_sidecar()


def test_without_a_namespace_file_the_flag_is_asked_for(cluster, new_sidecar):
    (cluster.account / "namespace").unlink()
    with pytest.raises(UserError, match="give --namespace"):
        new_sidecar()
