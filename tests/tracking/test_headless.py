"""A headless node under the daemon. It has no port, so nothing is scraped."""

import pytest

from oomwatch.records.launch import StartupMemory
from oomwatch.records.observation import ScrapeFailed, StopRequest
from oomwatch.records.probe import ProbeStart, Worker
from oomwatch.records.units import GIB
from oomwatch.report.status import status_text
from tests.support import node_logs
from tests.support.analysis import Scripted
from tests.support.logs import logged

FLAGS = ["-tp", "2", "--nnodes", "2", "--node-rank", "1", "--master-addr", "head", "--headless"]


class Headless(Scripted):
    """With `polled`, it was given a URL at which nothing listens."""

    def __init__(self, polled=False):
        super().__init__()
        self.argv, self._polled = [*self.argv, *FLAGS], polled

    def _polls(self, time):
        return [each for each in super()._polls(time) if self._polled or not isinstance(each, ScrapeFailed)]

    @property
    def phase(self):
        return self.snapshot().phase


def ready(polled=False):
    return Headless(polled).second().log(node_logs.worker()).use(21 * GIB).second(35)


@pytest.mark.parametrize("polled", [False, True])
def test_it_leaves_load_and_claims_no_phase(polled):
    node = ready(polled)
    assert [span.phase for span in node.spans][-2:] == ["load", "unknown"]
    snapshot = node.second(120).snapshot()
    assert (snapshot.phase, snapshot.warnings, node.incidents, snapshot.replica.node_rank) == ("unknown", [], [], 1)


def test_its_status_says_why_the_phase_is_unknown():
    assert "its leader knows the phase" in status_text(ready().snapshot(), "")


def test_the_last_line_of_a_start_ends_the_load():
    node = Headless().second().log(node_logs.worker()).second()
    assert node.phase == "load"
    assert node.log(logged("Extended KV cache to 100 blocks (5.00 GiB).", 40)).second(4).phase == "unknown"


def test_the_probes_greeting_comes_before_the_pool_is_full():
    node = Headless().second().log(node_logs.worker())
    node.observe(ProbeStart(node.time, Worker(60, rank=1), StartupMemory()))
    assert node.second(3).phase == "load"


def test_without_a_log_the_pool_ends_the_load():
    node = Headless().second().use(14 * GIB).second(60)
    assert node.phase == "load"
    assert node.use(21 * GIB).second(35).phase == "unknown"


def test_it_may_wait_long_for_its_weights_or_its_leader():
    assert Headless().second().log(node_logs.worker_start()).use(21 * GIB).second(400).phase == "load"


def test_a_death_after_the_load_is_not_one_of_the_load():
    [incident] = ready().log(node_logs.died()).second(3).incidents
    assert (incident.cause, incident.phase, incident.stage) == ("killed", "unknown", None)


def test_a_stop_of_which_no_line_tells_is_no_incident():
    assert ready().log(node_logs.leaving(100)).exit().second(20).incidents == []


def test_a_lost_leader_is_reported_once_the_worker_has_not_been_stopped_too():
    node = ready().log(node_logs.store_lost()).second(10)
    assert (node.phase, node.incidents) == ("down", [])
    [incident] = node.log(node_logs.store_lost(110)).second(10).incidents
    assert incident.elsewhere.nodes == (0,) and incident.title.startswith("Lost the leader")


def test_a_worker_that_is_stopped_just_after_its_leader_has_no_incident():
    node = ready().log(node_logs.store_lost()).second(3)
    node.observe(StopRequest(node.time))
    assert node.log(node_logs.leaving(103)).second(2).exit(status=0).second(30).incidents == []
