"""vLLM 0.35's rarer errors about memory, from its own format strings, and what is said of a log that has none."""

import pytest

from oomwatch.report.facts import quiet_verdict
from oomwatch.tracking.explanation import explain_runs
from tests.support import logs
from tests.support.made_cases import advised


def explained(log):
    return explain_runs(logs.read(log)[0], lambda model: None)


@pytest.mark.parametrize(
    ("error", "cause", "advice"),
    [
        (
            "ValueError: The worker already uses 15.2 GiB (model weights and runtime), more than the 12.0 GiB of CPU memory reserved for it on node 0, leaving none for the KV cache.",
            "no_kv_budget",
            {"--gpu-memory-utilization:up"},
        ),
        (
            "ValueError: frontend multimodal GPU decoding reserves 6.0 GiB (4.0 GiB raw-frame budget, 2.0 GiB decoder cache budget), but only 5.0 GiB is available for the KV cache.",
            "no_kv_budget",
            {"--mm-ipc-gpu-memory-gb:down"},
        ),
        (
            "RuntimeError: Cannot populate 64.00 GiB of 2 MiB HugeTLB pages: Bad address. The container's memory or hugetlb limit is too small.",
            "host_memory",
            {"action:raise_host_memory:None"},
        ),
        (
            "RuntimeError: Updating weights layer by layer needs about 4.0 GiB of free device memory, at least 2.0 GiB for the largest layer alone, but only 0.5 GiB is free beside the extensible KV cache.",
            "undetermined",
            set(),
        ),
        ("ValueError: HiSparse host pool holds 900 tokens but max_model_len needs 8192", "undetermined", set()),
        ("RuntimeError: Not enough pinned memory for a feature of a later release", "undetermined", set()),
    ],
)
def test_an_error_that_states_a_shortage_is_one_of_memory(error, cause, advice):
    [report] = explained(logs.start() + logs.refusal(error=error)).reports
    assert (report.incident.cause, advised(report.incident)) == (cause, advice)


@pytest.mark.parametrize(
    ("error", "confidence"),
    [
        ("RuntimeError: symmetric memory allocation failed on a rank", "low"),
        ("PeerMemoryError: peer arena allocation failed on some rank", "low"),
        ("AssertionError: Memory usage increased after sleeping.", "low"),
        ("ValueError: Cannot get 8 free blocks from the pool", "low"),
        ("RuntimeError: GEMM-RS/AR requires NVLink multicast memory", "high"),
        ("ValueError: SM90 backward tiles need 240000 bytes of shared memory; SM90 provides 232448", "high"),
    ],
)
def test_memory_is_ruled_out_only_where_the_error_cannot_come_of_a_shortage(error, confidence):
    [report] = explained(logs.start() + logs.refusal(error=error)).reports
    assert (report.incident.cause, report.incident.confidence) == ("not_memory", confidence)


def test_dev_shm_must_hold_what_is_offloaded():
    error = logs.traceback(
        "vllm/v1/kv_offload/cpu/shared_offload_region.py:__init__", "OSError: [Errno 14] Bad address"
    )
    log = logs.start(arguments="'kv_offloading_size': 200.0") + logs.logged(error, 30, level="ERROR")
    [report] = explained(log).reports
    assert report.incident.cause == "shared_memory" and "--shm-size 208g" in report.incident.fixes[0].why
    assert "keeps 200 GiB in it" in report.incident.summary
    assert report.incident.fixes[1].changes[0].name == "--kv-offloading-size"


@pytest.mark.parametrize("log", [logs.start(), logs.serving()], ids=["loading", "serving"])
def test_a_report_without_an_incident_says_how_the_log_ended(log):
    ending = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-04T10:00:00 DUE TO TIME LIMIT ***\n"
    summary = quiet_verdict(explained(log + ending)).summary
    assert "time limit" in summary and "killed" not in summary
