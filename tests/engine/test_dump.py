import re

import pytest

from oomwatch.engine.logs.dump import Dump
from oomwatch.engine.logs.line import MAX_QUOTED_CHARACTERS, quote
from oomwatch.records.failure import FailedStep
from oomwatch.records.step import Request
from tests.support import logs

LINES = logs.DUMP.replace("prompt_logprobs=None", "prompt_logprobs=20").replace("reqs=7", "reqs=117").splitlines()


def test_the_figures_are_quoted_whole():
    assert Dump().read(LINES[0]) == "prompt_logprobs=20 ... total_num_scheduled_tokens=2048"


@pytest.mark.parametrize("line", LINES)
def test_wherever_the_line_is_cut_no_figure_is_misquoted_or_misread(line):
    whole = set(re.findall(r"\w+=[\d.]+", line))
    for end in range(len(line)):
        dump = Dump()
        assert set(re.findall(r"\w+=[\d.]+", dump.read(line[:end]) or "")) <= whole
        if step := dump.step():
            assert step.prefill_tokens in (0, 2046)
            assert step.longest_prompt_tokens == 6000


@pytest.mark.parametrize("usage", ["0.25", "1.0", "5.1e-05", "1e-05"])
def test_the_pools_use_is_read_as_python_prints_it(usage):
    dump = Dump()
    dump.read(LINES[1].replace("0.25", usage))
    assert dump.workload.kv_usage == float(usage)


def test_a_long_quotation_does_not_end_within_a_number():
    assert quote("x" * (MAX_QUOTED_CHARACTERS - 9) + " size=1,024.50 MiB").endswith("x size= ...")


def new_request(name, length=100, options="", media=""):
    sampling = f"n=1, presence_penalty=0.0, repetition_penalty=1.0, top_p=1.0, top_k=0, min_p=0.0, {options}seed=None"
    return (
        f"NewRequestData(req_id={name},prompt_token_ids_len={length},mm_features=[{media}],"
        f"sampling_params=SamplingParams({sampling}),block_ids=([1, 2],),num_computed_tokens=0)"
    )


def step_of(new=(), cached=(), scheduled=(), media=""):
    """Returns the step of a dump, written as vllm/logging_utils/dump_input.py writes it."""
    tokens = ", ".join(f"{name}: {count}" for name, count in dict(scheduled).items())
    text = (
        f"SchedulerOutput(scheduled_new_reqs=[{', '.join(new)}], scheduled_cached_reqs=CachedRequestData("
        f"req_ids={list(cached)},num_output_tokens={[5] * len(cached)}), num_scheduled_tokens={{{tokens}}},"
        f" scheduled_spec_decode_tokens={{}}, scheduled_encoder_inputs={{{media}}}, finished_req_ids=[])"
    )
    dump = Dump()
    for line in text.splitlines():
        dump.read(line)
    return dump.step()


def test_a_request_has_its_lengths_and_only_the_options_that_cost_memory():
    asking = new_request("a", 7000, "frequency_penalty=0.5, logprobs=None, prompt_logprobs=0, ")
    assert step_of([asking], ["b"], {"b": 1, "a": 2047}).requests == [
        Request("a", 7000, 2047, True, prompt_logprobs=0, frequency_penalty=0.5),
        Request("b", None, 1, False),
    ]


def test_the_eight_costliest_requests_are_kept_and_all_are_counted():
    new = [new_request("long", 900), new_request("scored", 50, "prompt_logprobs=1, "), new_request("short", 20)]
    old = [f"old-{index}" for index in range(30)]
    step = step_of(new, old, dict.fromkeys(old, 1) | {"long": 900, "scored": 50, "short": 20})
    assert [request.id for request in step.requests] == ["scored", "long", "short", *old[:5]]
    assert (step.prefill_requests, step.decode_requests) == (3, 30)


@pytest.mark.parametrize("header", ["a b", "a, b", "it's", 'say "x"', "{a}", "a: b", "[a]", "<b>", "é", "x" * 5000])
def test_any_request_id_is_read_and_bounded(header):
    first, second = f"cmpl-{header}-0-1a", f"cmpl-{header}-1-2b"
    step = step_of([new_request(first)], [second], {second: 1, first: 100})
    assert [(each.id, each.scheduled_tokens) for each in step.requests] == [(first[:200], 100), (second[:200], 1)]


def test_a_stop_word_is_not_read_as_an_option():
    step = step_of([new_request("a", options="stop=['top_k=5,', \"it's min_p=0.5)\"], ")], scheduled={"a": 100})
    assert step.requests == [Request("a", 100, 100, True)]


def test_a_request_with_a_picture_spans_lines_and_keeps_its_options():
    picture = new_request("a", 900, "logprobs=5, ", media="Spec(data=tensor([[0, 0],\n [0, 0]]), mm_position=1)")
    step = step_of([new_request("b", 2000), picture], scheduled={"a": 900, "b": 2000}, media="a: [0, 1]")
    assert step.requests == [Request("a", 900, 900, True, 2, logprobs=5), Request("b", 2000, 2000, True)]


def test_a_stop_word_that_was_cut_is_not_read_as_an_option():
    dump = Dump()
    dump.read(new_request("a", options="stop=['" + "\\'" * 1000 + " top_k=5, CUT'], ").partition("CUT")[0])
    assert dump.step().requests == [Request("a", 100, None, True)]


@pytest.mark.parametrize("header", ["x: 9999, victim", "x prompt_logprobs=1,", "x: 5}", "x mm_position=1"])
def test_an_id_does_not_pass_for_a_part_of_the_dump(header):
    first, second = f"cmpl-{header}-0", f"cmpl-{header}-1"
    step = step_of([new_request(first)], [second], {second: 1, first: 100})
    requests = [Request(first, 100, 100, True), Request(second, None, 1, False)]
    assert step == FailedStep(1, 100, 1, 1, 100, 0, requests=requests)


def test_a_stop_word_does_not_pass_for_a_request():
    stop = "stop=['NewRequestData(req_id=secret words,prompt_token_ids_len=9,', ' prompt_logprobs=1,'], "
    step = step_of([new_request("a", options=stop)], scheduled={"a": 100})
    assert (step.requests, step.prompt_logprobs) == ([Request("a", 100, 100, True)], False)


def test_a_secret_in_an_id_is_left_out():
    name = "cmpl-Bearer sk-" + "a1B2" * 10
    assert "a1B2" not in step_of([new_request(name)], scheduled={name: 100}).requests[0].id
