import shlex

import pytest

from oomwatch.engine.replica import ranks_by_node, replica_of
from oomwatch.records.origin import Replica
from oomwatch.tracking.server_run import read_command

LWS = {"LWS_LEADER_ADDRESS": "llm-0.llm.prod", "LWS_GROUP_SIZE": "2"}
DP = "-dp 6 --data-parallel-address 10.0.0.1"


def launch(flags, **env):
    return read_command(["vllm", "serve", "m", *shlex.split(flags)], env)


@pytest.mark.parametrize(
    ("flags", "replica"),
    [
        ("-tp 8", None),
        ("-dp 4", None),
        ("-dp 4 --data-parallel-size-local 4", None),
        ("-tp 2 --nnodes 1 --master-addr 10.0.0.1", None),
        ("-tp 16 --nnodes 2 --master-addr Head.", Replica("head", 0, 2)),
        ("-tp 16 -n 2 -r 1 --master-addr=head --master-port 29501 --headless", Replica("head", 1, 2, True)),
        ("-tp 2 --nnodes 2 --master-port 7000", Replica("127.0.0.1:7000", 0, 2)),
        ("-tp 2 --nnodes 2 --node-rank $RANK --master-addr $HEAD", Replica(None, None, 2)),
        (f"{DP} --data-parallel-size-local 2", Replica("10.0.0.1", 0, 3)),
        (f"{DP} --data-parallel-size-local 2 --data-parallel-start-rank 4 --headless", Replica("10.0.0.1", 2, 3, True)),
        (f"{DP} --data-parallel-size-local 4 --data-parallel-start-rank 2 --headless", Replica("10.0.0.1", headless=True)),
        (f"{DP} --data-parallel-size-local 0", Replica("10.0.0.1", 0)),
        (f"{DP} --data-parallel-size-local 6 --headless", Replica("10.0.0.1", headless=True)),
        (f"{DP} --data-parallel-rank 3 --data-parallel-rpc-port 13345", Replica("10.0.0.1:13345")),
    ],
)  # fmt: skip
def test_the_flags_give_the_replica_and_the_node(flags, replica):
    assert replica_of(launch(flags)) == replica


def test_a_leader_worker_set_names_the_replica_whatever_the_flags_call_the_leader():
    leader = launch("-tp 16 --nnodes 2 --master-addr 10.1.2.3", **LWS, LWS_WORKER_INDEX="0")
    flags = "-tp 16 --nnodes $(LWS_GROUP_SIZE) --node-rank $(LWS_WORKER_INDEX) --master-addr $(LWS_LEADER_ADDRESS)"
    worker = launch(f"{flags} --headless", **LWS, LWS_WORKER_INDEX="1")
    ray_worker = read_command(["ray", "start", "--block"], {**LWS, "LWS_WORKER_INDEX": "1"})
    assert replica_of(leader) == Replica("llm-0.llm.prod", 0, 2)
    assert replica_of(worker) == replica_of(ray_worker) == Replica("llm-0.llm.prod", 1, 2, True)
    assert replica_of(launch("-tp 8", **{**LWS, "LWS_GROUP_SIZE": "1"})) is None


@pytest.mark.parametrize(
    ("flags", "env", "ranks"),
    [
        ("-tp 4 -pp 2 --nnodes 2", {}, [range(4), range(4, 8)]),
        (f"{DP} -tp 2 --data-parallel-size-local 3", {}, [range(6), range(6, 12)]),
        ("-tp 3 --nnodes 2", {}, []),
        ("-tp 999999999 --nnodes 999999999", {}, []),
        # Ray places the ranks.
        ("-tp 16", LWS, []),
    ],
)
def test_each_node_holds_the_next_ranks(flags, env, ranks):
    given = launch(flags, **env)
    assert ranks_by_node(given, replica_of(given)) == ranks
