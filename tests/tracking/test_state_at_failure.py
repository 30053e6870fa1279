import pytest

from oomwatch.records.failure import FailedStep, Failure
from oomwatch.records.machine import Workload
from oomwatch.tracking.phases import PhaseTrack
from oomwatch.tracking.server_run import ServerRun
from oomwatch.tracking.serving import Serving
from oomwatch.tracking.state_at_failure import StateAtFailure, case_of, incident_of

IDLE, LOGGED, SCRAPED = Workload(0, 0, 0.0), Workload(3, 0, 0.25), Workload(9, 0, 0.5)


@pytest.mark.parametrize(
    ("kind", "step", "logged", "scraped", "expected"),
    [
        ("gpu_allocation", FailedStep(prefill_requests=3), LOGGED, SCRAPED, LOGGED),
        ("gpu_allocation", None, LOGGED, SCRAPED, SCRAPED),
        # These readings came before the step that failed.
        ("gpu_allocation", FailedStep(prefill_requests=4), LOGGED, None, Workload()),
        ("gpu_allocation", None, IDLE, IDLE, Workload()),
        ("process_died", None, IDLE, IDLE, IDLE),
    ],
)
def test_the_impact_has_the_freshest_figures_that_can_be_the_failing_steps(kind, step, logged, scraped, expected):
    failure = Failure(kind, "", serving=True, step=step, workload=logged)
    case = case_of(failure, ServerRun(0, Serving(PhaseTrack()), None), StateAtFailure(workload=scraped), lambda _: None)
    impact = incident_of(case, [], None).impact
    assert (impact.running, impact.kv_usage) == (expected.running, expected.kv_usage)
