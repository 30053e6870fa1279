"""What only the daemon knows of a node decides whether another node is pointed to."""

from oomwatch.records.failure import Failure
from oomwatch.records.machine import HostState
from oomwatch.records.observation import Member
from oomwatch.records.stall import Stall, StallSigns
from tests.support.made_cases import diagnosed, launch
from tests.support.node_logs import TIMED_OUT

TWO_NODES = launch("-tp 2 --nnodes 2")


def test_a_time_out_is_this_nodes_if_its_own_worker_was_stopped():
    stalls = Stall(300), Stall(300, signs=StallSigns(stopped=[Member(7, "VLLM::Worker_TP0", "worker")]))
    silent, stopped = (diagnosed(Failure("other_error", TIMED_OUT), TWO_NODES, stall=stall) for stall in stalls)
    assert (silent.elsewhere.nodes, stopped.elsewhere) == ((1,), None)


def test_this_nodes_cgroup_says_nothing_of_a_ray_worker():
    died = Failure("process_died", "ray.exceptions.ActorDiedError: The actor died unexpectedly")
    leader = launch("-tp 16", env={"LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": "0"})
    incident = diagnosed(died, leader, host=HostState(cgroup_oom_kills=0), live=True)
    assert "any node" in incident.summary and "cgroup" not in incident.summary and "node 0" not in incident.title


def test_without_its_log_a_death_may_follow_from_another_nodes():
    incident = diagnosed(Failure("process_died", ""), TWO_NODES, live=True, log_followed=False)
    assert incident.cause == "killed" and "another node" in incident.summary
