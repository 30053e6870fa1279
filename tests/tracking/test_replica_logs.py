"""What `explain` makes of one node's log, and of several."""

import pytest

from oomwatch.records.origin import Elsewhere, Replica
from oomwatch.tracking.replica_logs import explain_nodes
from tests.support import logs
from tests.support.logs import engine_crash, logged, rank_crash
from tests.support.node_logs import CLOSED, TIMED_OUT, died, leader, leaving, store_lost, worker, worker_start

PASSED_ON = f"RuntimeError: Worker failed with error '{logs.torch_oom().partition(': ')[2]}', please check the stack"
WATCHDOG = (
    "  what():  [PG ID 2 Rank 0] Process group watchdog thread terminated with exception: [Rank 0] Watchdog caught "
    "collective operation timeout: WorkNCCL(OpType=ALLREDUCE)\n"
)
OF_NO_RANK = (
    "torch.distributed.DistNetworkError: The server socket has failed to listen on any local network address.",
    "RuntimeError: [enforce fail at gloo/transport/tcp/device.cc:83] ifa != nullptr. Unable to find address for: eth0",
    "requests.exceptions.ConnectionError: ('Connection aborted.', ConnectionResetError(104, 'Connection reset by peer'))",
    "redis.exceptions.ConnectionError: Error while reading: [Errno 104] Connection reset by peer",
)
RAN_OUT, WAITED = worker() + rank_crash(1), leader() + engine_crash(400, TIMED_OUT)


def explained(*files):
    return explain_nodes(logs.read(*files)[0], lambda model: None)


def incidents(*files):
    return [report.incident for report in explained(*files).reports]


@pytest.mark.parametrize(
    ("flags", "ending", "nodes", "ranks", "words"),
    [
        ("'tensor_parallel_size': 2, 'nnodes': 2", rank_crash(0, error=CLOSED), [1], [1], "Look at node 1 (rank 1)"),
        ("'tensor_parallel_size': 16, 'nnodes': 2", engine_crash(error=TIMED_OUT), [1], range(8, 16), "(ranks 8 to 15)"),
        ("'tensor_parallel_size': 8, 'nnodes': 4", engine_crash(error=TIMED_OUT), [1, 2, 3], range(2, 8), "doesn't say which"),
        ("'tensor_parallel_size': 2, 'nnodes': 2", WATCHDOG + died(code=-6), [1], [1], "didn't answer in time"),
    ],
)  # fmt: skip
def test_a_leader_names_the_nodes_and_ranks_that_it_can_have_lost(flags, ending, nodes, ranks, words):
    [incident] = incidents(leader(flags) + ending)
    assert (incident.cause, incident.confidence, incident.fixes) == ("not_memory", "low", [])
    assert (incident.elsewhere.nodes, incident.elsewhere.ranks) == (tuple(nodes), tuple(ranks))
    assert words in incident.summary and "seen from node 0" in incident.title and "person" not in incident.summary


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (leader() + rank_crash(0) + engine_crash(400, TIMED_OUT), "prefill_activations"),
        (leader() + rank_crash(0) + engine_crash(error=PASSED_ON), "prefill_activations"),
        (leader() + died(code=-9) + rank_crash(0, error=CLOSED), "killed"),
        (leader() + rank_crash(0, error=CLOSED) + died(code=-9), "killed"),
        *((leader() + rank_crash(0, error=error), "not_memory") for error in OF_NO_RANK),
        (leader() + died() + store_lost() + rank_crash(0, error=CLOSED), "killed"),
        (leader() + rank_crash(0, error="ValueError: bad shape") + engine_crash(400, TIMED_OUT), "not_memory"),
        (logs.serving() + engine_crash(error=TIMED_OUT), "not_memory"),
    ],
)
def test_a_nodes_own_failure_is_not_put_on_another(log, cause):
    [incident] = incidents(log)
    assert (incident.cause, incident.elsewhere) == (cause, None)


def test_an_error_that_was_passed_on_in_a_step_is_of_the_last_stages_first_rank():
    flags = "'tensor_parallel_size': 4, 'pipeline_parallel_size': 3, 'nnodes': 3"
    [incident] = incidents(leader(flags) + engine_crash(error=PASSED_ON))
    assert (incident.cause, incident.elsewhere) == ("prefill_activations", Elsewhere((2,), (8,)))
    assert incident.summary.startswith("This error was raised on node 2 (rank 8).")


@pytest.mark.parametrize(("writer", "address"), [("pid=9, ip=10.0.0.6", "10.0.0.6"), ("pid=9", None)])
def test_ray_names_the_node_of_a_worker_that_is_not_beside_the_driver(writer, address):
    crash = rank_crash(1).replace("Worker_TP1 pid=51", f"RayWorkerWrapper {writer}")
    [incident] = incidents(logs.serving() + crash)
    assert (incident.elsewhere and incident.elsewhere.address) == address


@pytest.mark.parametrize("files", [(WAITED, RAN_OUT), (RAN_OUT, WAITED), (WAITED + RAN_OUT,), (RAN_OUT + WAITED,)])
def test_both_logs_give_the_workers_cause_with_the_leaders_flags_and_batch(files):
    [incident] = incidents(*files)
    assert (incident.cause, incident.replica) == ("prefill_activations", Replica("head", 1, 2, headless=True))
    assert incident.requests and incident.launch.flags["--tensor-parallel-size"] == "2"
    assert "seen from node 0" in incident.events[-1].text and incident.impact.down_seconds is None


def test_a_log_that_mixes_the_nodes_lines_claims_no_node():
    lines = (WAITED + worker(1) + rank_crash(1)).splitlines(keepends=True)
    [incident] = incidents(
        "".join(sorted((line for line in lines if "03-04" in line), key=lambda line: line.split("03-04")[1][:9]))
    )
    assert (incident.cause, incident.replica.node_rank) == ("prefill_activations", None)


def test_each_round_of_a_crash_loop_is_one_incident():
    leaders = "".join(
        leader(second=at) + rank_crash(0, at + 101, CLOSED) + engine_crash(at + 102, TIMED_OUT) for at in (0, 200)
    )
    workers = "".join(worker(at) + rank_crash(1, at + 100) for at in (0, 200))
    found = incidents(leaders, workers)
    assert [(each.replica.node_rank, each.repeat.count, each.elsewhere) for each in found] == [
        (1, 1, None),
        (1, 2, None),
    ]


def test_of_three_nodes_the_one_that_failed_is_told():
    waited = leader("'tensor_parallel_size': 3, 'nnodes': 3") + engine_crash(400, TIMED_OUT)
    [incident] = incidents(waited, worker(node=1) + store_lost(401), worker(node=2) + died())
    assert (incident.cause, incident.replica.node_rank) == ("killed", 2)


def test_another_replicas_worker_is_not_joined_to_this_leader():
    assert len(incidents(WAITED, worker(address="other:29501") + rank_crash(1))) == 2


@pytest.mark.parametrize("together", [False, True])
def test_a_healthy_replica_has_no_incident(together):
    files = [leader() + logs.stats(60), worker()]
    explanation = explained(*(["".join(files)] if together else files))
    assert explanation.served and not explanation.reports and not explanation.notes


def test_a_worker_that_outlives_its_stopped_leader_says_so():
    [incident] = incidents(leader() + logs.SHUTDOWN, worker() + store_lost() + leaving(200))
    assert incident.elsewhere == Elsewhere((0,), address="head")
    assert "How it ended: asked to stop." in incident.summary and "The leader failed" not in incident.summary


@pytest.mark.parametrize(
    "log", [worker() + store_lost() + leaving(103), worker() + leaving(99) + store_lost(), leader() + store_lost()]
)
def test_nodes_that_are_stopped_together_have_no_incident(log):
    assert incidents(log) == []


@pytest.mark.parametrize(
    ("version", "said", "causes"),
    [("0.19.0", "", ["killed"]), ("0.19.0", "Waiting up to 0 seconds for processes to exit\n", []), ("0.11.0", "", [])],
)
def test_headless_engines_that_end_unasked_have_died(version, said, causes):
    log = (
        logged(
            "Launching 2 data parallel engine(s) in headless mode, with head node address tcp://head:29550.", by=None
        )
        + logged(f"Initializing a V1 LLM engine (v{version}) with config: model='m', seed=0", 5)
        + logs.sized()
        + logged("init engine (profile, create kv cache, warmup model) took 17.00 seconds", 40)
        + logged(f"{said}Shutting down.", 100, by=None)
    )
    assert [incident.cause for incident in incidents(log)] == causes


def test_a_worker_that_is_started_again_keeps_its_first_failure_apart():
    first, second = incidents(worker_start() + died(10) + worker(30) + rank_crash(1, 300))
    assert (first.cause, first.phase, second.cause) == ("killed", "load", "prefill_activations")


def test_a_workers_log_that_ends_at_the_pool_may_be_of_a_node_that_serves():
    log = worker_start() + logs.sized()
    assert "Add the leader's log" in explained(log).notes[-1]
    assert [incidents(log + died(second))[0].phase for second in (30, 300)] == ["load", "unknown"]


def test_a_leader_whose_own_engines_said_nothing_has_lost_another_nodes():
    flags = "'data_parallel_size': 4, 'data_parallel_size_local': 2"
    error = logs.traceback("vllm/v1/engine/async_llm.py:output_handler", logs.ENGINE_DEAD)
    log = logs.serving(arguments=flags) + logged(f"AsyncLLM output_handler failed.\n{error}", 100, logs.API, "ERROR")
    [incident] = incidents(log)
    assert (incident.cause, incident.elsewhere) == ("not_memory", Elsewhere((1,), (2, 3)))
