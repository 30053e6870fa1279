import pytest

from oomwatch.engine.logs.pod_description import parse_quantity
from oomwatch.records.observation import StopRequest
from oomwatch.records.units import GIB
from oomwatch.sources.kubernetes.formats import parse_nanoseconds

KILLING = "Container vllm failed startup probe, will be restarted"


def test_reads_the_command_the_environment_and_the_limit(cluster, new_sidecar):
    cluster.container |= {
        "args": ["--max-model-len", "$(LENGTH)", "--api-key", "$(KEY)", "$$(LENGTH)"],
        "env": [{"name": "LENGTH", "value": "8192"}, {"name": "KEY", "valueFrom": {"secretKeyRef": {}}}],
        "resources": {"limits": {"memory": "16Gi"}},
    }
    cluster.start()
    sidecar = new_sidecar()
    sidecar.poll()
    [survey] = sidecar.surveys
    assert survey.argv == [
        "vllm",
        "serve",
        "example/model",
        "--max-model-len",
        "8192",
        "--api-key",
        "$(KEY)",
        "$(LENGTH)",
    ]
    assert (survey.env, survey.memory_limit_bytes) == ({"LENGTH": "8192"}, 16 * GIB)
    assert (survey.running, survey.restarts, survey.termination) == (True, 0, None)


def test_no_limit_is_unknown(sidecar):
    assert sidecar.surveys[-1].memory_limit_bytes is None


def test_a_quiet_pod_costs_a_request_every_five_seconds(cluster, sidecar):
    cluster.requests.clear()
    sidecar.run_for(21)
    assert [resource for resource, _ in cluster.requests] == ["pods"] * 4


@pytest.mark.parametrize("reason", ["OOMKilled", "Error"])
def test_a_kill_is_reported_once_as_kubernetes_tells_it(cluster, sidecar, new_sidecar, reason):
    died = int(cluster.clock())
    cluster.end(137, reason)
    termination = sidecar.until_terminated()
    assert (termination.exit_code, termination.reason, termination.finished) == (137, reason, died)
    assert (termination.probe_failure, termination.requested) == (None, False)
    cluster.start()
    sidecar.until(lambda: sidecar.surveys[-1].running)
    assert (sidecar.surveys[-1].restarts, sidecar.terminations) == (1, [termination])
    latecomer = new_sidecar()
    assert latecomer.until_terminated() == termination
    # That the next run is up tells the analysis that this end is history.
    assert (latecomer.surveys[0].termination, latecomer.surveys[0].running) == (termination, True)


def test_each_run_of_a_crash_loop_has_its_own_key(cluster, sidecar):
    for count in (1, 2, 3):
        cluster.end(1)
        cluster.start()
        sidecar.until_terminated(count)
    assert len({termination.key for termination in sidecar.terminations}) == 3


def test_an_exit_that_the_kubelet_made_up_is_no_termination(cluster, sidecar):
    cluster.end(137, "ContainerStatusUnknown")
    cluster.start()
    cluster.write("second run\n", at=cluster.clock() + 1)
    sidecar.until_read("second run")
    assert sidecar.terminations == []


def test_a_probe_kill_quotes_the_events_and_does_not_stick_to_the_next_run(cluster, sidecar):
    cluster.clock.now += 60
    cluster.record_event("Unhealthy", "Readiness probe failed: timeout")
    cluster.record_event("Unhealthy", "Startup probe failed: connection refused")
    cluster.record_event("Killing", KILLING)
    cluster.end(137)
    cluster.start()
    assert sidecar.until_terminated().probe_failure == f"{KILLING} (Startup probe failed: connection refused)"
    cluster.end(137)
    assert sidecar.until_terminated(2).probe_failure is None


@pytest.mark.parametrize(
    "event",
    [
        {"reason": "Killing", "message": KILLING, "container": "proxy"},
        {"reason": "Killing", "message": KILLING, "ago": 3600},
        {"reason": "Killing", "message": "Stopping container vllm"},
        {"reason": "Unhealthy", "message": "Startup probe failed: connection refused"},
    ],
)
def test_other_events_make_no_probe_kill(cluster, sidecar, event):
    cluster.clock.now += 60
    cluster.record_event(**event)
    cluster.end(137)
    assert sidecar.until_terminated().probe_failure is None


@pytest.mark.parametrize(
    ("lifetime", "passed", "ending", "inferred"),
    [
        (330, False, (137, "Error"), True),
        (100, False, (137, "Error"), False),
        (330, True, (137, "Error"), False),
        (330, False, (137, "OOMKilled"), False),
        (330, False, (1, "Error"), False),
    ],
)
def test_without_its_event_a_probe_kill_is_inferred_only_when_the_probe_had_run_out(
    cluster, sidecar, lifetime, passed, ending, inferred
):
    cluster.container["startupProbe"] = {"periodSeconds": 10, "failureThreshold": 30}
    cluster.probe_passed = passed
    cluster.clock.now += lifetime
    sidecar.poll()
    cluster.end(*ending)
    failure = sidecar.until_terminated().probe_failure
    assert "inferred" in failure if inferred else failure is None


def test_a_termination_and_the_next_log_wait_out_a_short_failure_of_the_events(cluster, sidecar):
    cluster.clock.now += 60
    cluster.faults["events"] = 503
    cluster.record_event("Killing", KILLING)
    cluster.end(137)
    cluster.start()
    cluster.write("second run\n")
    sidecar.until(lambda: sidecar.state("kubernetes") == "down")
    sidecar.run_for(2)
    cluster.faults.clear()
    assert sidecar.until_terminated().probe_failure == KILLING
    sidecar.until_read("second run")
    assert sidecar.story == "first\n<exit 137>\nsecond run\n"


@pytest.mark.parametrize("forced", [False, True])
def test_a_deletion_is_a_requested_end_although_the_status_never_shows_it(cluster, sidecar, forced):
    if forced:
        cluster.faults = {"pods": 404, "pods/log": 404}
    else:
        cluster.delete()
    sidecar.run_for(6)
    assert sidecar.terminations == []
    assert sum(isinstance(one, StopRequest) for one in sidecar.observations) == 1
    cluster.write("shutting down\n")
    cluster.end(137)
    assert sidecar.until_terminated().requested
    assert sidecar.story == "first\nshutting down\n<exit None>\n"


def test_a_kill_before_the_deletion_was_not_requested(cluster, sidecar):
    cluster.end(137, "OOMKilled")
    cluster.clock.now += 3
    cluster.delete()
    assert not sidecar.until_terminated().requested


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1.5Gi", 3 * GIB // 2),
        ("500M", 500_000_000),
        ("2k", 2000),
        ("12e9", 12 * 10**9),
        ("1E", 10**18),
        ("1288490188800m", 1288490188),
        ("1024", 1024),
        ("16GB", None),
        ("16mi", None),
        ("-1Gi", None),
        (None, None),
    ],
)
def test_quantities(text, size):
    assert parse_quantity(text) == size


@pytest.mark.parametrize(
    ("text", "nanoseconds"),
    [
        ("1970-01-01T00:00:01.000000002Z", 1_000_000_002),
        ("1970-01-01T08:00:01.5+08:00", 1_500_000_000),
        ("1970-13-01T00:00:01Z", None),
        ("unable", None),
    ],
)
def test_times(text, nanoseconds):
    assert parse_nanoseconds(text) == nanoseconds


def test_a_termination_does_not_wait_for_a_log_that_is_read_from_a_file(cluster, new_sidecar):
    cluster.start()
    sidecar = new_sidecar()
    del sidecar.sources[1]
    sidecar.poll()
    cluster.end(137)
    cluster.clock.now += 6
    sidecar.poll()
    assert [termination.exit_code for termination in sidecar.terminations] == [137]
