"""What the probe says of steps, in each release's shapes."""

import fractions
import tracemalloc

import pytest

from oomwatch.engine.logs import dump
from oomwatch.probe.oomwatch_probe import batch, meter
from oomwatch.records import step as records
from oomwatch.records.probe import ProbeOom, ProbeStart, ProbeSteps
from oomwatch.records.step import AllocatorState, Request
from tests.support.stand_in_worker import (
    DRAFT,
    ENCODER,
    FORWARD,
    GIB,
    LOGPROBS,
    MIB,
    OOM_TEXT,
    RESIDENT,
    SAMPLER,
    UUID,
    new,
    segment,
)

OTHERS = [f"other-{number}" for number in range(16)]


def only_step(probed):
    (steps,) = probed.go_idle(ProbeSteps)
    (step,) = steps.largest
    return step


def ids(step):
    return [request.id for request in step.requests]


def test_the_start_has_each_figure_that_the_release_keeps(probed):
    (start,) = probed.go_idle(ProbeStart)
    memory, release = start.memory, probed.worker.release
    assert (start.worker.uuid, start.worker.rank, start.worker.engine) == (f"GPU-{UUID}", 0, 0)
    assert (memory.total_bytes, memory.free_at_start_bytes) == (24 * GIB, 23 * GIB)
    assert (memory.weights_bytes, memory.cuda_graph_bytes) == (8 * GIB, GIB // 2)
    assert (memory.non_torch_bytes, memory.activation_bytes) == ((None, None) if release == "0.8.5" else (200 * MIB, GIB))  # fmt: skip
    pool = memory.kv_pool_bytes, memory.pool_committed, memory.provisional_pool_bytes, memory.transient_bytes
    expected = {"0.8.5": (None, False, None, None), "0.35.0": (11000 * MIB, True, 12 * GIB, 2 * GIB)}
    assert pool == expected.get(release, (12 * GIB, False, None, None))


def test_a_long_prompt_among_decodes(probed):
    probed.step(new("short", 20), new("long", 9000, scheduled=8000), decoding=OTHERS)
    step = only_step(probed)
    assert (step.work, step.forward_bytes, step.sampler_bytes) == ("prefill", 8036 * FORWARD, 18 * SAMPLER)
    assert (step.prefill_requests, step.prefill_tokens, step.decode_requests, step.decode_tokens) == (2, 8020, 16, 16)
    assert step.resident_bytes == RESIDENT
    assert step.requests[:2] == [Request("long", 9000, 8000, True), Request("short", 20, 20, True)]
    assert step.requests[2:] == [Request(id, None, 1, False) for id in OTHERS[:6]]


def test_a_later_chunk_keeps_its_options_and_outranks_a_longer_prompt(probed):
    probed.step(new("scored", 1100, scheduled=100, prompt_logprobs=0))
    probed.step(new("longer", 4000), chunks={"scored": 1000}, decoding=OTHERS)
    step = only_step(probed)
    assert (step.work, step.forward_bytes, step.sampler_bytes) == ("logprobs", 5016 * FORWARD, 1000 * LOGPROBS)
    assert step.requests[0] == Request("scored", 1100, 1000, True, prompt_logprobs=0)


@pytest.mark.parametrize(("tokens", "work"), [(300, "encoder"), (9000, "prefill")])
def test_images_have_the_peak_only_where_their_encoder_has(probed, tokens, work):
    probed.step(new("text", tokens), new("images", 200, images=2))
    step = only_step(probed)
    assert (step.work, step.forward_bytes) == (work, max(2 * ENCODER, (tokens + 200) * FORWARD))
    assert [request.media_items for request in step.requests] == ([2, None] if work == "encoder" else [None, 2])


def test_the_sampler_of_a_mixed_step_is_decodes_and_names_the_costly_options(probed):
    options = [{}, {"top_p": 0.9}, {"frequency_penalty": 0.5}, {"frequency_penalty": 0.5, "top_p": 0.9}, {"logprobs": -1}]  # fmt: skip
    probed.step(*(new(str(number), 5, **each) for number, each in enumerate(options)))
    probed.go_idle(ProbeSteps)
    probed.step(new("prompt", 100), decoding=[*OTHERS, *"01234"])
    step = only_step(probed)
    assert (step.work, step.sampler_bytes, ids(step)[:4]) == ("decode", 22 * SAMPLER, ["4", "3", "2", "1"])
    assert step.requests[1] == Request("3", 5, 1, False, frequency_penalty=0.5, top_p=0.9)


@pytest.mark.parametrize(("count", "work"), [(1, "prefill"), (200, "decode")])
def test_the_sampler_after_short_prompts_is_decodes_only_for_many(probed, count, work):
    probed.step(*(new(str(number), 2) for number in range(count)))
    step = only_step(probed)
    assert (step.work, step.working_bytes) == (work, count * SAMPLER)


def test_draft_tokens_are_decodes_and_a_draft_models_prompt_is_prefills(probed):
    probed.worker.model_runner.drafts = True
    probed.step(new("prompt", 1000), decoding=["a"], drafts={"a": 3})
    step = only_step(probed)
    assert (step.work, step.forward_bytes, step.sampler_bytes) == ("prefill", 1004 * DRAFT, 2 * SAMPLER)
    assert (step.prefill_tokens, step.decode_tokens) == (1000, 4)


def test_a_chunk_of_one_token_is_a_prompts_where_the_release_tells(probed):
    probed.step(chunks={"last": 1})
    assert only_step(probed).prefill_tokens == (probed.worker.release in ("0.19.0", "0.35.0"))


def test_a_pipelines_first_stage_has_no_sampler(probed):
    probed.worker.model_runner.last_stage = False
    assert probed.step(new("long", 1000)) == "hidden states"
    probed.step(new("short", 5), decoding=OTHERS)
    (steps,) = probed.go_idle(ProbeSteps)
    found = [(step.work, step.forward_bytes, step.sampler_bytes) for step in steps.largest]
    assert found == [("prefill", 1000 * FORWARD, 0), ("decode", 21 * FORWARD, 0)]


def test_a_pooling_model_with_embeddings_for_a_prompt(probed):
    probed.worker.model_runner.pools = True
    request = new("embed", 500)
    request.sampling_params, request.prompt_embeds, request.prompt_token_ids = None, range(500), None
    assert probed.step(request) == "embeddings"
    assert only_step(probed).requests == [Request("embed", 500, 500, True)]


def test_dummy_batches_are_no_steps(probed):
    probed.worker.take_step(probed.scheduler.step(decoding=["dummy"]), dummy_run=True)
    assert probed.go_idle(ProbeSteps) == []


def test_many_steps_are_one_message_with_their_sums_and_the_largest_of_each_work(probed):
    began = probed.now
    for number in range(100):
        probed.step(decoding=OTHERS[: 1 + number % 16], seconds=0.001)
        probed.step(new(f"prompt-{number}", 5000 if number == 40 else 100), seconds=0.003)
    (steps,) = probed.go_idle(ProbeSteps)
    assert (steps.count, steps.prefill_tokens, steps.decode_tokens) == (200, 14900, 826)
    times = steps.start - began, steps.time - began, steps.prefill_seconds, steps.decode_seconds
    assert times == pytest.approx((0, 0.4, 0.3, 0.1), abs=1e-6)
    assert [(step.work, step.working_bytes) for step in steps.largest] == [("decode", 16 * SAMPLER), ("prefill", 5000 * FORWARD)]  # fmt: skip
    assert (steps.resident_bytes, steps.reserved_bytes) == (RESIDENT, RESIDENT + 5000 * FORWARD)
    assert probed.go_idle(ProbeSteps) == []


def test_decodes_like_an_earlier_one_share_a_reading_and_their_peak_still_counts(probed):
    probed.step(decoding=OTHERS)
    probed.torch.calls.clear()
    sampler = probed.worker.model_runner.sampler
    sample, sampler.forward = sampler.forward, lambda: (sample(), probed.torch.use(GIB))
    probed.step(decoding=OTHERS)
    sampler.forward = sample
    for _ in range(9):
        probed.step(decoding=OTHERS)
    (steps,) = probed.go_idle(ProbeSteps)
    (step,) = steps.largest
    assert (probed.torch.calls.count("read"), steps.count, steps.decode_tokens) == (1, 11, 11 * 16)
    assert (steps.decode_seconds, step.seconds) == pytest.approx((0.11, 0.01))
    assert (step.work, step.forward_bytes, step.sampler_bytes) == ("decode", 16 * FORWARD, GIB)


def test_a_pause_after_repeated_decodes_is_neither_their_time_nor_their_memory(probed):
    for _ in range(5):
        probed.step(decoding=OTHERS)
    probed.torch.use(5 * GIB)
    probed.now += 0.5
    probed.step(decoding=OTHERS)
    (steps,) = probed.go_idle(ProbeSteps)
    assert (steps.count, steps.largest[0].working_bytes) == (6, 16 * SAMPLER)
    assert steps.decode_seconds == pytest.approx(0.06, abs=0.011)


def test_an_oom_in_a_repeated_decode_is_not_among_the_steps_that_fitted(probed):
    for _ in range(5):
        probed.step(decoding=OTHERS)
    probed.torch.limit = RESIDENT + 16 * SAMPLER - 1
    with pytest.raises(RuntimeError, match="Tried to allocate"):
        probed.step(decoding=OTHERS)
    steps, oom = probed.received((ProbeSteps, ProbeOom))
    assert (steps.count, oom.step.work, oom.step.decode_requests) == (5, "decode", 16)


def test_a_steps_time_is_the_gpus_although_the_host_runs_ahead(probed):
    began = probed.now
    probed.step(new("long", 8000), seconds=3, wait=False)
    probed.step(decoding=["long"], seconds=0.02, wait=False)
    probed.now += 2
    assert probed.go_idle(ProbeSteps) == []
    probed.now += 2
    (steps,) = probed.go_idle(ProbeSteps)
    found = [figure for step in steps.largest for figure in (step.time - began, step.seconds)]
    assert [steps.prefill_seconds, steps.decode_seconds, *found] == pytest.approx([3, 0.02, 0, 3, 3, 0.02], abs=1e-6)


def test_a_last_step_that_no_other_follows_is_still_sent(probed):
    probed.step(new("last", 100))
    probed.now += meter.LONGEST_PREFILL_SECONDS
    probed.flush()
    assert [steps.count for steps in probed.received(ProbeSteps)] == [1]
    probed.step(decoding=["last"], wait=False)
    probed.step(finished=["last"])
    probed.now += meter.LONGEST_DECODE_SECONDS
    probed.flush()
    assert [steps.count for steps in probed.received(ProbeSteps)] == [1]
    probed.step(new("before the exit", 100))
    probed.reporter.close()
    assert [steps.count for steps in probed.received(ProbeSteps)] == [1]


def test_what_other_code_allocates_between_steps_is_not_a_steps(probed):
    probed.step(new("first", 10))
    probed.go_idle(ProbeSteps)
    probed.torch.use(5 * GIB)
    probed.torch.allocated += GIB
    probed.now += 1
    probed.step(decoding=["first"])
    step = only_step(probed)
    assert (step.resident_bytes, step.working_bytes) == (RESIDENT + GIB, SAMPLER)


def test_free_memory_in_graph_pools_is_not_reserved_for_steps(unstarted):
    unstarted.torch.segments = [segment(MIB, -100 * MIB, pool=(0, 1))]
    unstarted.start().step(new("a", 2000))
    assert unstarted.go_idle(ProbeSteps)[0].reserved_bytes == RESIDENT + 2000 * FORWARD - 100 * MIB


def test_a_preempted_request_and_a_finished_one_keep_their_options(probed):
    probed.step(new("back", 100, top_k=5))
    probed.step(decoding=OTHERS)
    probed.go_idle(ProbeSteps)
    probed.step(chunks={"back": 130})
    probed.step(finished=["back"])
    assert only_step(probed).requests == [Request("back", 100, 130, True, top_k=5)]


def test_requests_leave_nothing_behind(probed):
    def serve(numbers):
        for number in numbers:
            probed.step(new(f"request-{number}", 10))
            probed.step(finished=[f"request-{number}", "never scheduled"])

    serve(range(10))
    tracemalloc.start()
    serve(range(10, 1000))
    probed.torch.calls.clear()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 50_000


def test_a_clients_ids_and_options_are_bounded_and_its_text_stays_in_the_worker(probed):
    odd = {"top_k": 10**40, "repetition_penalty": float("inf"), "top_p": fractions.Fraction(1, 2)}
    probed.step(*(new(f"{number}\ud83d" + "😀" * 9000, 50, **odd) for number in range(9)))
    request = only_step(probed).requests[0]
    assert (request.id, request.top_k, request.repetition_penalty, request.top_p) == ("0?" + "😀" * 198, 2**50, None, 0.5)  # fmt: skip
    assert not [data for data in probed.raw if b"31337," in data or b"secret" in data]


def test_it_describes_a_request_as_the_reader_of_the_crash_dump_does():
    assert (batch.MOST_REQUESTS, batch.LONGEST_ID) == (records.MOST_REQUESTS, records.LONGEST_ID)
    assert {name: (None, *values) for name, values in dump._FREE_VALUES.items()} == batch._FREE_AT


@pytest.mark.parametrize(
    ("work", "culprit", "sequences", "requested"),
    [
        ("prefill", new("culprit", 9000), 16, 9017 * FORWARD),
        ("logprobs", new("culprit", 600, prompt_logprobs=5), 16, 600 * LOGPROBS),
        ("encoder", new("culprit", 10, images=3), 16, 3 * ENCODER),
        ("decode", new("culprit", 10, presence_penalty=1.0), 1100, 1102 * SAMPLER),
    ],
)
def test_an_oom_is_sent_at_once_after_the_steps_before_it(probed, work, culprit, sequences, requested):
    probed.torch.limit = RESIDENT + GIB
    probed.torch.segments = [segment(-MIB, 4 * MIB, -2 * MIB), segment(-8 * MIB, pool=(1, 0)), segment(-GIB, device=1)]
    probed.step(new("before", 10))
    for _queued_behind_it in range(2):
        with pytest.raises(RuntimeError, match="Tried to allocate"):
            probed.step(culprit, decoding=["before", *map(str, range(sequences))])
    steps, oom = probed.received((ProbeSteps, ProbeOom))
    assert (steps.count, oom.step.work, ids(oom.step)[0], oom.message) == (1, work, "culprit", OOM_TEXT)
    assert (oom.requested_bytes, oom.free_bytes) == (requested, GIB)
    assert oom.allocator == AllocatorState(RESIDENT + 4 * MIB, 3 * MIB, 2 * MIB, 8 * MIB)
    probed.now += meter.AFTERMATH_SECONDS
    probed.step(new("a job that goes on", 10))
    assert ids(only_step(probed)) == ["a job that goes on"]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError("CUDA error: out of memory\nSearch for"), "CUDA error: out of memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when"), "CUBLAS_STATUS_ALLOC_FAILED when"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), None),
        (ValueError("bad prompt 'CUDA out of memory, my secret'"), None),
    ],
)
def test_a_failure_outside_the_allocator_gets_nothing_of_a_caught_one(probed, error, message):
    def fail():
        with pytest.raises(RuntimeError):
            probed.torch.use(100 * GIB)
        raise error

    probed.worker.model_runner.sampler.forward = fail
    with pytest.raises(type(error)) as raised:
        probed.step(new("a", 10))
    assert raised.value is error
    found = [(oom.message, oom.requested_bytes, oom.allocator) for oom in probed.go_idle(ProbeOom)]
    assert found == ([(message, None, None)] if message else [])


def test_an_allocator_without_blocks_still_gives_the_failed_step(unstarted):
    unstarted.torch.backend, unstarted.torch.cuda.memory_snapshot = "cudaMallocAsync", None
    with pytest.raises(RuntimeError):
        unstarted.start().step(new("huge", 200_000))
    assert [(ids(oom.step), oom.allocator) for oom in unstarted.received(ProbeOom)] == [(["huge"], None)]
