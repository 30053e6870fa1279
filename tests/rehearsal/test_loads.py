import shlex
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomwatch.engine.cards import gpu_from_text
from oomwatch.engine.command import parse_command
from oomwatch.engine.model_config import read_shape
from oomwatch.rehearsal import loads
from oomwatch.rehearsal.limits import Limits, limits_of
from oomwatch.rehearsal.loads import worst_loads
from tests.support.dummy_models import MODELS

TEXT, VISION = (read_shape(MODELS[f"Qwen/{name}-7B-Instruct"]) for name in ("Qwen2.5", "Qwen2-VL"))
USUAL = Limits("m", context=32768, step_tokens=8192, sequences=256, kv_tokens=400_000)


def limits(flags="", version="0.19.0", gpu="RTX-4090", shape=TEXT, context=32768):
    launch = replace(parse_command(["vllm", "serve", "m", *shlex.split(flags)]), version=version)
    return limits_of(launch, 100_000, shape, gpu_from_text(gpu), "m", context)


def by_name(limits, **options):
    return {load.name: load for load in worst_loads(limits, **options)}


def prompts(load):
    return [tokens for burst in load.bursts for tokens in burst.prompts]


@pytest.mark.parametrize(
    ("start", "step_tokens", "sequences"),
    [
        ({}, 2048, 256),
        ({"gpu": "H100"}, 8192, 1024),
        ({"gpu": "A100-80GB"}, 2048, 256),
        ({"flags": "--max-num-seqs 16 --max-num-batched-tokens 16K"}, 16384, 16),
        ({"flags": "--max-model-len auto --no-enable-chunked-prefill", "context": 9000}, 9000, 256),
        ({"version": "0.6.3.post1"}, 32768, 256),
        ({"shape": None}, 2048, 256),
    ],
)
def test_the_limits_follow_the_flags_the_version_and_the_card(start, step_tokens, sequences):
    found = limits(**start)
    assert (found.step_tokens, found.sequences) == (step_tokens, sequences)


@pytest.mark.parametrize(
    ("start", "images"),
    [
        ({}, 32),
        ({"version": "0.6.3.post1"}, 1),
        ({"flags": "--limit-mm-per-prompt image=3"}, 3),
        ({"flags": """--limit-mm-per-prompt '{"image": {"count": 2, "width": 512}}'"""}, 2),
        ({"flags": """--limit-mm-per-prompt '{"image": 0}'"""}, None),
        ({"flags": "--language-model-only"}, None),
    ],
)
def test_images_are_sent_as_far_as_the_flags_admit_them(start, images):
    load = by_name(limits(shape=VISION, **start)).get("images")
    assert (load and load.bursts[0].images) == images


def test_what_cannot_be_known_is_listed_and_not_sent():
    found = by_name(replace(limits(shape=None), kv_tokens=None))
    assert [name for name, load in found.items() if not load.bursts and load.note] == ["images", "full-pool"]


def test_the_usual_loads_in_their_order():
    assert [(load.name, load.description, load.note) for load in worst_loads(USUAL)] == [
        ("long-prompt", "1 prompt of 32,767 tokens", None),
        ("full-step", "1 prompt of 8,192 tokens, for a step of 8,192", None),
        ("full-batch", "256 sequences with penalties, top-p and logprobs", None),
        ("prompt-logprobs", "1 prompt of 24,576 tokens with prompt_logprobs=5", None),
        ("full-pool", "49 prompts of 8,192 tokens at once, for a pool of 400,000", None),
    ]


def test_where_a_step_takes_little_of_each_prompt_many_fill_it():
    load = by_name(limits("--long-prefill-token-threshold 512"))["full-step"]
    assert load.description == "12 prompts of 512 tokens, for a step of 2,048"


def test_a_skipped_load_is_listed_and_not_sent():
    load = by_name(USUAL, skip={"prompt-logprobs"})["prompt-logprobs"]
    assert (load.bursts, load.note) == ((), "Left out with --skip.")


def test_context_and_concurrency_narrow_every_load():
    found = by_name(replace(USUAL, images=4), context=1000, concurrency=3)
    assert found["full-step"].description == "3 prompts of 999 tokens, for a step of 2,997"
    assert len(prompts(found["full-batch"])) == len(prompts(found["full-pool"])) == 3
    assert max(tokens for load in found.values() for tokens in prompts(load)) == 999
    assert found["images"].bursts[0].image_tokens == 999


def test_a_context_that_the_server_does_not_admit_is_noted():
    assert "admits only 32,768 tokens of --context 50,000" in worst_loads(USUAL, context=50_000)[0].note


def test_a_pooling_model_gets_prompts_of_its_whole_context_and_no_sampling():
    found = by_name(replace(USUAL, context=512, route="/v1/embeddings"))
    assert list(found) == ["long-prompt", "full-step"] and prompts(found["long-prompt"]) == [512]
    assert not any(burst.options or burst.held_steps for load in found.values() for burst in load.bursts)


def test_each_bound_that_cuts_a_load_is_noted():
    found = by_name(Limits("m", 10_000_000, 16384, 8192, 50_000_000, logprobs=150_000))
    assert "Cut from 9,999,999 tokens" in found["long-prompt"].note
    assert "Cut from 8,192 sequences" in found["full-batch"].note
    assert "2 of the 150,000 logprobs" in found["prompt-logprobs"].note
    assert "Cut from" in found["full-pool"].note


def test_every_engine_gets_its_full_batch():
    assert len(prompts(by_name(replace(USUAL, engines=4))["full-batch"])) == 1024


@st.composite
def any_limits(draw):
    def pick(*values):
        return draw(st.sampled_from(values))

    context, step = pick(2, 16, 512, 4096, 131072, 10**7), pick(16, 256, 2048, 16384, 131072)
    sequences, pool = min(step, pick(1, 2, 64, 256, 1024, 20000)), context * pick(1, 3, 40, 2000)
    rest = {"engines": pick(1, 8), "logprobs": pick(0, 20, 150_000), "images": pick(0, 5)}
    return Limits("m", context, step, sequences, pool, **rest)


@settings(max_examples=300)
@given(any_limits())
def test_any_limits_give_loads_that_are_admitted_bounded_and_as_large_as_they_say(limits):
    context, step, sequences, pool = limits.context, limits.step_tokens, limits.sequences, limits.kv_tokens
    found = by_name(limits)
    for load in found.values():
        assert sum(prompts(load)) <= 2 * loads.MOST_TOKENS and 0 < len(prompts(load)) <= loads.MOST_SEQUENCES + 1
        for burst in load.bursts:
            assert min(*burst.prompts, burst.answer_tokens) >= 1 and max(burst.prompts) + burst.answer_tokens <= context
            assert max(burst.options.get(name, 0) for name in ("logprobs", "prompt_logprobs")) <= limits.logprobs
    step_prompts = found["full-step"].bursts[-1].prompts[:sequences]
    if len(step_prompts) < loads.MOST_SEQUENCES:
        assert sum(step_prompts) >= min(step - 1, sequences * (context - 1))
    assert len(prompts(found["full-batch"])) == sequences * limits.engines or "Cut" in found["full-batch"].note
    (burst,) = found["full-pool"].bursts
    admitted = min(sequences * limits.engines, loads.MOST_SEQUENCES) * min(context, loads.LONGEST_PROMPT)
    reached = sum(burst.prompts) + len(burst.prompts) * burst.answer_tokens
    assert reached >= min(pool * limits.engines, admitted) or "Cut" in found["full-pool"].note
