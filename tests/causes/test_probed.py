"""Failures that the probe saw."""

import pytest

from oomwatch.records.failure import FailedStep, Failure
from oomwatch.records.step import Request
from tests.support.made_cases import (
    SHAPE_7B,
    allocation,
    diagnosed,
    findings,
    gib,
    launch,
    new_values,
    oom,
    reading,
    started,
)

FLAGS = "--max-model-len 8192 --max-num-batched-tokens 8192"


def failed(seen, failure=None, version="0.19.0", shape=SHAPE_7B):
    failure = failure or oom(serving=True)
    return diagnosed(failure, launch(FLAGS, version), started(), shape=shape, live=True, probe=seen)


@pytest.mark.parametrize(
    ("step", "cause", "phase"),
    [
        (reading("prefill", 1, 8000), "prefill_activations", "prefill"),
        (reading("logprobs", 1, 2000, 16, prompt_logprobs=1), "logprobs", "prefill"),
        (reading("encoder", 1, 2000, media_items=1), "multimodal_encoder", "prefill"),
        (reading("decode", 1, 900, 200), "decode_batch", "decode"),
    ],
)
def test_without_a_traceback_the_probe_names_the_work_the_rank_and_the_request(step, cause, phase):
    incident = failed(findings(failed=step))
    assert (incident.cause, incident.phase, incident.confidence) == (cause, phase, "high")
    assert (incident.rank, incident.requests, incident.allocator.cached_bytes) == (1, step.requests, gib(0.05))


def test_the_probes_step_wins_over_a_dump_of_the_next_one():
    dumped = FailedStep(1, 2048, requests=[Request("cmpl-next-0")])
    incident = failed(findings(failed=reading("logprobs", 1, 2000, prompt_logprobs=1)), oom(step=dumped))
    assert (incident.requests[0].id, incident.step.prefill_tokens) == ("cmpl-mine-0", 2000)


def test_an_oom_that_the_server_outlived_does_not_explain_another_ending():
    incident = failed(findings(failed=reading("prefill", 1, 8000)), Failure("process_died", "gone", serving=True))
    assert (incident.cause, incident.requests, incident.allocator) == ("killed", [], None)


@pytest.mark.parametrize(
    ("earlier", "cached", "resident", "cause"),
    [
        (reading("prefill", 1.6, 8000), 1.2, 21, "fragmentation"),
        (reading("prefill", 1.6, 4000), 1.2, 21, "prefill_activations"),
        (reading("prefill", 1.6, 8000), 0.6, 21, "prefill_activations"),
        (reading("prefill", 1.6, 8000), 1.2, 22, "prefill_activations"),
    ],
    ids=["it fitted before", "it is larger", "the cache is the usual waste", "more stays allocated"],
)
def test_fragmentation_is_the_cause_only_where_it_was_measured(earlier, cached, resident, cause):
    seen = findings(earlier, failed=reading("prefill", 1, 8000, resident=resident), cached=cached, block=0.25)
    incident = failed(seen)
    assert (incident.cause, incident.confidence) == (cause, "high")
    assert ("in pieces of at most 256 MiB" in incident.summary) == (cached > 1)


def test_the_unused_part_of_graph_pools_is_not_blamed():
    failure = oom(serving=True, step=FailedStep(1, 8000), allocation=allocation(stranded=2))
    assert "unused" in failed(None, failure).summary
    incident = failed(findings(failed=reading("prefill", 1, 8000)), failure)
    assert "unused" not in incident.summary and "expandable" not in str(incident.fixes)


@pytest.mark.parametrize("shape", [SHAPE_7B, None])
@pytest.mark.parametrize("gib_per_1000", [0.8, 1.43, 3])
def test_a_fix_leaves_room_for_this_servers_own_bytes_a_token(gib_per_1000, shape):
    earlier = reading("logprobs", gib_per_1000 / 2, 500, prompt_logprobs=1)
    seen = findings(earlier, failed=reading("logprobs", 2, 7000, prompt_logprobs=1))
    fix = failed(seen, shape=shape).fixes[0]
    values = new_values(fix)
    assert values.keys() <= {"--gpu-memory-utilization", "--max-num-batched-tokens", "--max-num-seqs"}
    # The failed step had 2.1 GiB.
    room = 2.1 + 24 * (0.9 - values.get("--gpu-memory-utilization", 0.9))
    needed = gib_per_1000 * values.get("--max-num-batched-tokens", 8192) / 1000
    assert needed < room < 3 * needed


@pytest.mark.parametrize(("version", "offered"), [("0.19.0", True), ("0.6.3", False), ("0.8.2", False)])
def test_a_report_says_what_the_probe_would_have_added(version, offered):
    gaps = failed(None, oom(serving=True, step=FailedStep(1, 8000)), version).not_observed
    assert any("--probe" in gap.remedy for gap in gaps) == offered
    assert not any("--probe" in gap.remedy for gap in failed(findings(), version=version).not_observed)


def room_after_the_fix(held):
    """A step of 2,048 tokens with logprobs, which is estimated at 3.2 GiB, held so much and asked for 1.16 GiB more."""
    seen = findings(failed=reading("logprobs", held, 2048, prompt_logprobs=1), requested=1.16)
    failure = oom(serving=True, allocation=allocation(requested=1.16, free=0.6))
    incident = diagnosed(failure, launch("--max-model-len 8192"), started(), shape=SHAPE_7B, live=True, probe=seen)
    return held + 0.6 + 24 * (0.9 - new_values(incident.fixes[0])["--gpu-memory-utilization"])


def test_only_a_step_beyond_its_estimate_gets_room_for_another_such_tensor():
    assert 1.35 * 3.2 < room_after_the_fix(1.75) < 1.35 * 3.2 + 1.16 < room_after_the_fix(2.3)
