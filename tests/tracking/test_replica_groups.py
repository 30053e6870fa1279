import pytest

from oomwatch.records.incident import Impact, Incident
from oomwatch.records.origin import Elsewhere, Origin, Replica
from oomwatch.tracking.replica_groups import group_by_failure


def incident(name, node, time, cause="weights_too_large", replica="head", **more):
    if cause == "lost":
        cause, more["elsewhere"] = "not_memory", Elsewhere()
    return Incident(name, cause, "load", "high", "", "", time=time, replica=replica and Replica(replica, node), **more)


def grouped(*incidents):
    return [" ".join(each.id for each in group) for group in group_by_failure(incidents)]


def test_the_node_that_ran_out_comes_first_even_if_its_clock_is_later():
    others = incident("lost", 0, 100, "lost"), incident("died", 2, 101, "killed")
    assert grouped(*others, incident("ran-out", 1, 105)) == ["ran-out died lost"]


def test_a_node_that_was_killed_comes_before_one_that_lost_it():
    assert grouped(incident("lost", 0, 400, "lost"), incident("died", 1, 100, "killed")) == ["died lost"]


def test_each_round_of_a_crash_loop_is_a_group_in_any_order_of_the_input():
    leader = [incident(f"l{at}", 0, at * 60 + 2, "lost") for at in (2, 1)]
    assert grouped(*leader, incident("w1", 1, 60), incident("w2", 1, 120)) == ["w2 l2", "w1 l1"]


def test_saved_logs_are_joined_by_their_stamps():
    logs = incident("l", 0, None, "lost", stamp="01-01 00:00:03"), incident("w", 1, None, stamp="12-31 23:59:58")
    assert grouped(*logs) == ["w l"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"replica": "other"}),
        ({"replica": None}, {"replica": None}),
        ({}, {"time": 5000}),
        ({}, {"time": None}),
        ({}, {"fatal": False}),
        ({}, {"node": 0}),
        ({"impact": Impact(down_seconds=50)}, {"time": 200}),
        ({"origin": Origin(namespace="a")}, {"origin": Origin(namespace="b")}),
        ({"replica": "127.0.0.1", "origin": Origin("a")}, {"replica": "127.0.0.1", "origin": Origin("b")}),
    ],
)
def test_other_failures_stay_apart(first, second):
    one, other = {"node": 0, "time": 100, **first}, {"node": 1, "time": 101, **second}
    assert grouped(incident("a", **one), incident("b", **other)) == ["a", "b"]
