from dataclasses import replace

import pytest

from oomwatch.records.errors import UserError
from oomwatch.records.failure import FailedStep
from oomwatch.records.incident import Impact
from oomwatch.records.launch import Launch
from oomwatch.records.rehearsal import LoadResult
from oomwatch.records.step import Request
from oomwatch.rehearsal.limits import Limits
from oomwatch.rehearsal.loads import worst_loads
from oomwatch.rehearsal.replay import check_replayable, replay_loads, replay_note
from tests.drills.test_replay import replay
from tests.support.reports import incident, ledger

LIMITS = Limits("m", context=32768, step_tokens=16384, sequences=256, kv_tokens=100_000, images=4)
LOGPROBS = incident(
    cause="logprobs",
    step=FailedStep(1, 2048, 3, 3),
    requests=[Request("a", 7000, 2048, True, prompt_logprobs=5), Request("b", 90, 1, False, top_p=0.5)],
)


def full_pool(running, waiting, usage=1.0, pool=56_000):
    impact = Impact(running, waiting, kv_usage=usage)
    return incident(cause="kv_exhaustion", phase="kv_growth", impact=impact, ledger=ledger(kv_tokens=pool))


def test_the_step_is_sent_with_its_lengths_options_and_batch():
    (load,) = replay_loads(LOGPROBS, LIMITS)
    held, prompt = load.bursts
    assert (len(held.prompts), held.options, held.held_steps > 0) == (3, {"top_p": 0.5}, True)
    assert (prompt.prompts, prompt.options) == ((7000,), {"prompt_logprobs": 5})
    assert load.description == "1 prompt of 7,000 tokens with prompt_logprobs, beside 3 sequences generating"


def test_prompts_that_are_not_listed_share_the_rest_of_the_step():
    listed = [Request(str(number), 1000, 1000, True) for number in range(8)]
    (load,) = replay_loads(incident(step=FailedStep(20, 14000), requests=listed), LIMITS)
    assert load.bursts[-1].prompts == (1000,) * 8 + (500,) * 12


def test_an_incident_of_the_last_release_has_no_step_and_gets_its_cause_s_load():
    (load,) = replay_loads(incident(cause="logprobs"), LIMITS)
    assert load.name == "prompt-logprobs" and "doesn't record its requests" in load.note
    names = [load.name for load in replay_loads(incident(cause="undetermined"), LIMITS)]
    assert names == ["long-prompt", "full-step", "full-batch", "prompt-logprobs", "images"]


def test_a_dump_of_the_step_after_a_fatal_prompt_is_not_replayed_as_decoding():
    (load,) = replay_loads(incident(step=FailedStep(0, 0, 4, 4)), LIMITS)
    assert load.name == "full-step"


def test_a_batch_whose_sampling_is_unknown_gets_the_costliest():
    (load,) = replay_loads(incident(cause="decode_batch", phase="decode", step=FailedStep(0, 0, 900, 900)), LIMITS)
    (burst,) = load.bursts
    assert len(burst.prompts) == 256 and "frequency_penalty" in burst.options and "costliest" in load.note


@pytest.mark.parametrize(
    ("failed", "limit", "words"),
    [
        (LOGPROBS, {"context": 7000}, "prompts of more than 6,999 tokens"),
        (LOGPROBS, {"logprobs": 1}, "more than 1 logprob"),
        (LOGPROBS, {"route": "/pooling"}, "logprobs"),
        (incident(step=FailedStep(1, 900), requests=[Request("a", 900, 900, True, 2)]), {"images": 1}, "1 image"),
        (incident(cause="multimodal_encoder"), {"images": 0}, "such requests"),
        (full_pool(7, 1), {"context": 4096}, "requests of 8,000 tokens"),
    ],
)
def test_a_request_that_the_command_no_longer_admits_gives_way_to_the_worst_that_it_does(failed, limit, words):
    load, *others = replay_loads(failed, replace(LIMITS, **limit))
    assert any(each.bursts for each in others)
    assert all(each in worst_loads(replace(LIMITS, **limit)) for each in others)
    assert load.bursts == () and "doesn't admit" in load.note and words in load.note


@pytest.mark.parametrize(("running", "waiting", "usage"), [(7, 1, 0.87), (100, 0, 0.95), (19, 500, 1.0), (1, 1, None)])
def test_a_demand_overfills_the_pool_that_it_did_but_not_one_that_holds_it(running, waiting, usage):
    limits = replace(LIMITS, context=131072, kv_tokens=56_000)
    (load,) = replay_loads(full_pool(running, waiting, usage), limits)
    assert load.pool_must_hold and sum(load.bursts[0].prompts) >= 56_000
    assert max(load.bursts[0].prompts) <= 56_000 / running + 1
    (load,) = replay_loads(full_pool(running, waiting, usage), replace(limits, kv_tokens=10**7, sequences=1024))
    assert len(load.bursts[0].prompts) == running + max(waiting, 1)


def test_a_failure_at_start_up_needs_only_the_start():
    failed = incident(cause="host_memory", phase="load")
    check_replayable(failed)
    assert replay_loads(failed, LIMITS) == []


@pytest.mark.parametrize(
    ("failed", "reason"),
    [
        (incident(cause="memory_leak"), "hours of traffic"),
        (incident(cause="killed"), "no request is known"),
        (incident(launch=Launch(embedded=True)), "embeds vLLM"),
        (full_pool(None, 3), "how many requests were running"),
        (full_pool(7, 1, pool=None), "the pool's size"),
    ],
)
def test_what_cannot_be_replayed_is_refused_with_the_reason(failed, reason):
    with pytest.raises(UserError, match=f"can't be replayed: .*{reason}"):
        check_replayable(failed)


@pytest.mark.parametrize(
    "failed",
    [
        incident(step=FailedStep(10**9, 10**8)),
        incident(step=FailedStep(1, 7000), requests=[Request("a", 7000, 7000, True, prompt_logprobs=-1)]),
        incident(phase="decode", step=FailedStep(0, 0, 200, 200), requests=[Request("a", prefill=False, logprobs=-1)]),
    ],
)
def test_a_step_past_the_bounds_is_refused(failed):
    with pytest.raises(UserError, match="over 2,097,152 tokens or 8,388,608 logprobs"):
        replay_loads(failed, replace(LIMITS, logprobs=150_000, vocabulary=150_000))


@pytest.mark.parametrize(
    ("failed", "found", "result", "ending"),
    [
        (LOGPROBS, [LOGPROBS], (False, "prefill"), "was reproduced."),
        (LOGPROBS, [incident()], (False, "prefill"), "but the server failed with prefill_activations."),
        (
            LOGPROBS,
            [incident(cause="fragmentation")],
            (False,),
            "was reproduced. This time the cause is fragmentation.",
        ),
        (LOGPROBS, [], (True,), "was not reproduced."),
        (LOGPROBS, [], (None,), "this command doesn't take its requests."),
        (full_pool(7, 1), [], (False, "kv_growth"), "was reproduced."),
        (full_pool(7, 1), [replace(full_pool(7, 1), fatal=False)], (True,), "was not reproduced."),
    ],
)
def test_the_note_says_whether_it_came_back(failed, found, result, ending):
    assert replay_note(failed, found, [LoadResult("replay", "", *result)]).endswith(ending)


@pytest.mark.parametrize(
    ("drill", "description"),
    [
        ("long-prompts-0.19.0", "3 prompts of 8,000 tokens, beside 1 sequence generating"),
        ("4-bit-logprobs-0.19.0", "1 prompt of 7,000 tokens with prompt_logprobs"),
        # Its dump is of the step after the fatal one, without the prompt's length or options.
        ("4-bit-logprobs-0.35.0", "1 prompt of 4,096 tokens with prompt_logprobs"),
        ("image-0.35.0", "1 prompt of 15,627 tokens with images"),
        # The drill's requests grow from 6,800 to 7,100 tokens.
        ("full-pool-0.35.0", "8 requests of 7,049 tokens at once"),
    ],
)
def test_a_recorded_drill_gets_back_the_requests_that_it_sent(drill, description):
    (load,) = replay_loads(replay(drill, 0.1).incidents[-1], LIMITS)
    assert load.description == description and load.bursts
