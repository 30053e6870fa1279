import base64
import itertools
import struct
import zlib
from dataclasses import replace

import pytest

from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch
from oomwatch.rehearsal.loads import Burst, Load
from oomwatch.rehearsal.sender import Sender
from tests.support.inference_endpoint import HANG, HANG_UP, OK, inference_endpoint

LAUNCH = Launch(version="0.19.0", flags={"--max-num-seqs": "1024"})
PROMPT = Load("one", "", (Burst((100,)),))
HELD = Burst((8,) * 10, 500, held_steps=3)
BATCH = Load("batch", "", (HELD, Burst((100,))))
POOL = Load("pool", "", (HELD,), fills_pool=True)
DEMAND = replace(POOL, pool_must_hold=True)
TOO_LONG = 400, {"error": {"message": "The prompt is too long."}}


@pytest.fixture
def server():
    with inference_endpoint() as endpoint:
        yield endpoint


def ready(server, key=None):
    sender = Sender(server.url, key)
    sender.limits(LAUNCH, 50_000, None, None)
    return sender


def answers_loads_with(server, answer):
    """The smallest request is still answered."""
    server.answer = lambda path, body: OK if "prompt" in body and len(body["prompt"][0]) == 1 else answer


def holds(server, *scrapes):
    """Long answers never come. Once their prompts have arrived, the metrics go through `scrapes`."""
    script = itertools.chain(scrapes, itertools.repeat(scrapes[-1]))
    server.answer = lambda path, body: HANG if body["max_tokens"] > 1 else OK
    server.figures = lambda: dict(next(script)) if server.hanging else {}


def test_the_server_names_the_model_and_its_context(server):
    limits = Sender(server.url).limits(LAUNCH, 50_000, None, None)
    assert (limits.model, limits.context, limits.route) == ("served-name", 4096, "/v1/completions")


@pytest.mark.parametrize("models", [(401, {"error": "Unauthorized"}), (200, {"data": []}), (200, "<html>")])
def test_without_a_list_of_models_nothing_is_sent(server, models):
    server.models = models
    with pytest.raises(UserError, match=f"names no model with its context: status {models[0]}"):
        ready(server)
    assert server.posts == []


@pytest.mark.parametrize("refusal", [(404, {"detail": "Not Found"}), (200, {"object": "error", "message": "No API"})])
def test_a_pooling_model_gets_its_own_route(server, refusal):
    server.answer = lambda path, body: OK if path == "/classify" else refusal
    assert ready(server).send(PROMPT).end == "answered"
    assert [sorted(body) for body in server.sent("one")] == [["input", "model"]]


def test_a_model_that_takes_no_text_is_refused_by_name(server):
    server.answer = lambda path, body: (400, {"error": {"message": "The model does not support it"}})
    with pytest.raises(UserError, match=r"served-name neither completes nor pools text.*does not support it"):
        ready(server)


def test_many_prompts_share_few_requests_and_no_beginning(server):
    sender, load = ready(server, "secret"), Load("many", "", (Burst((40,) * 1000, 7, {"top_p": 0.9}),))
    assert sender.send(load).end == sender.send(load).end == "answered"
    bodies = server.sent("many")
    prompts = [prompt for body in bodies for prompt in body["prompt"]]
    assert len(bodies) == 8 and {len(prompt) for prompt in prompts} == {40}
    assert len({tuple(prompt[:16]) for prompt in prompts}) == 2000
    assert all((body["max_tokens"], body["ignore_eos"], body["top_p"]) == (7, True, 0.9) for body in bodies)
    assert len({headers["X-Request-Id"] for _, headers, _ in server.posts}) == len(server.posts)
    assert {headers["Authorization"] for _, headers, _ in server.posts} == {"Bearer secret"}


def test_it_uses_no_proxy(server, monkeypatch):
    with inference_endpoint() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        monkeypatch.setenv("no_proxy", "")
        proxy.models = 502, {}
        assert ready(server).send(PROMPT).end == "answered" and proxy.posts == []


@pytest.mark.parametrize(
    ("answer", "end", "words"),
    [
        (TOO_LONG, "refused", 'status 400: "The prompt is too long."'),
        ((503, {"error": {"message": "The queue is full"}}), "refused", "status 503"),
        ((500, {"error": {"message": "EngineCore encountered an issue"}}), "failed", "EngineCore"),
        ((500, "Internal Server Error"), "failed", "status 500."),
        (HANG_UP, "failed", "closed the connection"),
        (HANG, "timeout", "didn't answer within"),
    ],
)
def test_each_way_to_go_unanswered_has_its_own_end(server, answer, end, words):
    answers_loads_with(server, answer)
    outcome = ready(server).send(replace(PROMPT, seconds=0.2) if answer == HANG else PROMPT)
    assert outcome.end == end and words in outcome.note


@pytest.mark.parametrize("last_answer", [OK, TOO_LONG])
def test_an_engine_that_dies_with_its_last_answer_has_failed(server, last_answer):
    sender, answers = ready(server), iter([last_answer])
    server.answer = lambda path, body: next(answers, (500, {}))
    assert sender.send(PROMPT).end == "failed"


def test_the_last_prompt_waits_until_the_whole_batch_has_generated(server):
    sender, seen = ready(server), []
    growing = [{"running": 10, "first_tokens": 4}, {"running": 10, "first_tokens": 10, "generation_tokens": 20}]
    holds(server, *growing, {**growing[1], "generation_tokens": 49}, {**growing[1], "generation_tokens": 50})
    figures, answer = server.figures, server.answer
    server.figures = lambda: seen.append(figures()) or dict(seen[-1])
    server.answer = lambda path, body: seen.append(len(body["prompt"][0])) or answer(path, body)
    outcome = sender.send(BATCH)
    assert (outcome.end, outcome.note, server.hanging_before[2]) == ("answered", None, 10)
    assert seen[seen.index(100) - 1]["generation_tokens"] == 50
    with server.changed:
        assert server.changed.wait_for(lambda: not server.hanging, 60)


def test_a_batch_that_the_pool_cannot_hold_says_so(server):
    holds(server, {"running": 6, "waiting": 4, "kv_usage": 0.99})
    outcome = ready(server).send(BATCH)
    assert (outcome.end, outcome.note) == (
        "answered",
        "The pool ran out at 99%, with 6 of 10 requests running at once.",
    )


def test_a_batch_that_never_runs_is_a_timeout_but_a_slow_pool_is_cut_short(server):
    holds(server, {"running": 2, "waiting": 8, "kv_usage": 0.2})
    sender = ready(server)
    assert [sender.send(replace(load, seconds=0.3)).end for load in (BATCH, DEMAND)] == ["timeout", "timeout"]
    outcome = sender.send(replace(POOL, seconds=0.3))
    assert outcome.end == "answered" and outcome.note.startswith("Stopped after") and not outcome.pool_ran_out


@pytest.mark.parametrize(
    ("scrapes", "ran_out"),
    [
        ([{"running": 9, "kv_usage": 0.8, "preemptions": 1}], True),
        ([{"running": 7, "waiting": 3, "kv_usage": 0.88}, {"running": 6, "finished": 1}], True),
        # The last one only waits for its turn in a step.
        (
            [
                {"running": 9, "waiting": 1, "kv_usage": 0.89},
                {"running": 10, "kv_usage": 0.99, "first_tokens": 10},
                {"running": 10, "kv_usage": 0.99, "first_tokens": 10, "generation_tokens": 30},
            ],
            False,
        ),
    ],
)
def test_whether_the_pool_ran_out(server, scrapes, ran_out):
    holds(server, *scrapes)
    outcome = ready(server).send(DEMAND)
    assert (outcome.end, outcome.pool_ran_out) == ("answered", ran_out)


def test_a_demand_that_never_came_together_has_not_held(server):
    holds(server, {"running": 4, "kv_usage": 0.3, "finished": 1})
    outcome = ready(server).send(DEMAND)
    assert outcome.end == "refused" and "4 of 10 requests" in outcome.note


def test_without_metrics_it_claims_no_full_batch_and_no_pool_that_held(server):
    server.figures = lambda: None
    sender = ready(server)
    outcome = sender.send(BATCH)
    assert outcome.end == "answered" and "unknown how many requests ran at once" in outcome.note
    assert sender.send(DEMAND).end == "refused"


def pictures(body):
    return [base64.b64decode(part["image_url"]["url"].split(",")[1]) for part in body["messages"][0]["content"]]


def side_of(png):
    width, height = struct.unpack(">II", png[16:24])
    assert png[:8] == b"\x89PNG\r\n\x1a\n" and len(zlib.decompress(png[41:-16])) == (width + 1) * height
    return width


@pytest.mark.parametrize(
    ("tokens_of", "least", "count"),
    [
        (lambda side: (side // 28) ** 2, 3900, 1),
        (lambda side: (side // 32) ** 2, 3900, 1),
        (lambda side: (side // 16) ** 2, 2000, 1),
        (lambda side: 256, 2048, 8),
    ],
    ids=["qwen2-vl", "qwen3-vl", "pixtral", "gemma-3"],
)
def test_images_grow_or_multiply_to_what_the_server_takes(server, tokens_of, least, count):
    taken = []

    def answer(path, body):
        tokens = sum(tokens_of(side_of(png)) for png in pictures(body)) if "messages" in body else 1
        if tokens > 4095:
            return TOO_LONG
        taken.append(tokens)
        return 200, {"usage": {"prompt_tokens": tokens}}

    server.answer = answer
    outcome = ready(server).send(Load("images", "", (Burst((2048,), images=32, image_tokens=4095),)))
    assert outcome.end == "answered" and max(taken) >= least
    assert len(set(pictures(server.sent("images")[-1]))) == count


def test_a_server_that_takes_one_image_at_a_time_has_answered(server):
    server.answer = lambda path, body: TOO_LONG if "messages" in body and len(pictures(body)) > 1 else OK
    outcome = ready(server).send(Load("images", "", (Burst((2,), images=32, image_tokens=1),)))
    assert outcome.end == "answered" and "Then 2 were sent in one request. vLLM refused it" in outcome.note


def test_the_bound_on_images_is_noted(server):
    outcome = ready(server).send(Load("images", "", (Burst((2048,), images=32, image_tokens=1),)))
    assert outcome.note.endswith("Then 32 were sent in one request, though more would fit.")


def test_a_server_that_takes_no_image_has_refused_the_load(server):
    answers_loads_with(server, (400, {"error": {"message": "No chat template"}}))
    outcome = ready(server).send(Load("images", "", (Burst((2048,), images=1, image_tokens=4095),)))
    assert outcome.end == "refused" and "No chat template" in outcome.note
