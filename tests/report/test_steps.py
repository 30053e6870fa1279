"""The fatal step, its requests and the probe's steps, in every format. Ids are whatever a client sent."""

import html
import json
import re

import pytest
from markdown_it import MarkdownIt

from oomwatch.records.failure import FailedStep
from oomwatch.records.incident import Change, Fix
from oomwatch.records.machine import GpuState
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.step import LONGEST_ID, Request
from oomwatch.records.timeline import Peak
from oomwatch.records.units import GIB, MIB
from oomwatch.report import facts, steps
from oomwatch.report.chart.build import build_chart
from oomwatch.report.html import render_fragment
from oomwatch.report.record import incident_line, read_reports
from oomwatch.report.render import render_report
from oomwatch.report.slack import slack_message
from oomwatch.report.status import status_text
from oomwatch.report.terminal import brief
from oomwatch.server.exporter import render_metrics
from tests.support import reports
from tests.support.html_tree import Page

MARKDOWN = MarkdownIt("gfm-like", {"html": True})
AWKWARD_IDS = [
    reports.HOSTILE,
    "\x1b]8;;https://evil.example\x07click\x1b]8;;\x07",
    "a\n\nFix    rm -rf /",
    "<!channel> <@U123> <https://evil.example|x> @here :smile: #1 GH-2",
    "`` ` **b** | [a](b)",
    "\u2067\u05e9\u05dc\u05d5\u05dd\u200b",
    "\U000e0001" * 500,
    "&" * 100_000,
    " ",
    "",
]
formats = pytest.mark.parametrize("format", ["text", "markdown", "html", "slack"])
awkward = pytest.mark.parametrize("id", AWKWARD_IDS, ids=range(len(AWKWARD_IDS)))


def as_read(report, format):
    """What a person sees, on one line."""
    if format == "slack":
        blocks = slack_message(report.incident, None)["blocks"]
        text = html.unescape(" ".join(block["text"]["text"] for block in blocks if "text" in block))
    else:
        text = render_report(report, format)
    if format in ("markdown", "html"):
        text = Page(MARKDOWN.render(text) if format == "markdown" else text).text
    return " ".join(text.split())


def live_page(id):
    incident = reports.probed_report(id).incident
    return render_fragment("live_now.html", snapshot=reports.probed_snapshot(id), incidents=[incident], starts=[])


@formats
def test_every_format_has_the_requests_the_rank_the_allocator_and_the_replay(format):
    report = reports.probed_report()
    text = as_read(report, format)
    for expected in (
        "cmpl-order-17-0 (a prompt of 3,000 tokens, 2,048 of them in this step, prompt_logprobs=1)",
        "chatcmpl-photo (a prompt of 900 tokens, all in this step, 2 media items)",
        "chatcmpl-talk (a prompt of 40 tokens, decoding 1 token, frequency_penalty=0.5, top_p=0.9)",
        "2 requests, 2,948 tokens",
        "rank 1",
        "21 GiB live, 900 MiB cached (largest free block: 20 MiB), and 512 MiB unused in CUDA graphs' pools",
        report.incident.replay,
    ):
        assert expected in text
    assert text.index("cmpl-order-17-0") < text.index("0.95") < text.index("chatcmpl-photo")


@formats
def test_without_them_their_sections_are_left_out(format):
    assert not re.search("step that failed|in the step|Reproduce|rank|Largest", as_read(reports.report(), format))


@formats
def test_a_fix_that_survived_a_rehearsal_says_so(format):
    def text(checked):
        fix = Fix([Change("--max-num-seqs", 8, 4, "down")], "Why", "Some", checked=checked)
        return as_read(reports.report(fixes=[fix]), format)

    assert "it survived a rehearsal" in text("restart") and "unchecked" not in text("restart")
    assert "rehearsal" not in text("model")


@pytest.mark.parametrize(
    ("step", "lead"),
    [
        (FailedStep(1, 9), "The only request in the step was"),
        (FailedStep(1, 9, 1500, 1500), "The costliest of the step's 1,501 requests was"),
        (None, "The step's costliest request was"),
    ],
)
def test_the_first_screen_says_how_many_requests_there_were(step, lead):
    assert f"\n{lead} r1 (9 tokens" in brief(reports.incident(requests=[Request("r1", None, 9)], step=step))


def test_one_of_many_equal_requests_is_not_called_the_costliest():
    requests = [Request(f"r{length}", length, 1, False) for length in (20, 30)]
    line = steps.first_request(reports.incident(requests=requests, step=FailedStep(0, 0, 256, 256)))
    assert str(line).startswith("No request stands out. One of the costliest was r20 ")


def test_the_first_request_of_a_dump_that_was_cut_is_not_called_the_only_one():
    line = steps.first_request(reports.incident(requests=[Request("r1", 40, None, True)], step=FailedStep(1)))
    assert str(line) == "One request in the step was r1 (a prompt of 40 tokens), by vLLM's log."


def test_tokens_that_the_dump_lacks_are_not_shown_as_zero():
    assert steps.failed_step_rows(reports.incident(step=FailedStep(1))) == [("Prefill", "1 request")]


@pytest.mark.parametrize(("phase", "words"), [(None, "the profiled peak"), ("decode", "the worst decode step")])
def test_the_ledger_says_whose_activations_they_are(phase, words):
    assert words in as_read(reports.report(ledger=reports.ledger(activation_phase=phase)), "text")


def test_rank_0_is_on_the_first_screen_only_among_several_gpus():
    assert "rank" not in brief(reports.incident(rank=0))
    assert "| rank 0 |" in brief(reports.incident(rank=0, gpus=[GpuState(0), GpuState(1)]))
    assert "| rank 0 of engine 1 |" in brief(reports.incident(rank=0, engine=1))


def test_an_option_of_zero_is_shown_and_a_large_one_in_full():
    [line] = steps.request_lines(reports.incident(requests=[Request("r", prompt_logprobs=0, top_k=1234567)]))
    assert str(line) == "r (prompt_logprobs=0, top_k=1234567)"


@awkward
def test_an_id_is_one_bounded_quoted_line(id):
    [line] = steps.request_lines(reports.incident(requests=[Request(id)]))
    assert line.id.isprintable() and len(line.id) <= LONGEST_ID + 2
    assert re.fullmatch(r'"(\\.|[^"\\])*"', line.id)


@pytest.mark.parametrize("id", ['a\\" b', "\\", "x" + '"' * 150, "xx" + '"' * 150])
def test_an_id_cannot_close_its_quotes(id):
    [line] = steps.request_lines(reports.incident(requests=[Request(id)]))
    assert re.fullmatch(r'"(\\.|[^"\\])*"', line.id)


@awkward
def test_an_id_adds_no_control_code_and_no_label_to_a_terminal(id):
    for text in (render_report(reports.probed_report(id), "text"), status_text(reports.probed_snapshot(id), "")):
        assert all(line.isprintable() for line in text.split("\n"))
        assert "\nFix    rm" not in text


@awkward
def test_an_id_is_code_in_markdown_and_html(id):
    def pages(id):
        report = reports.probed_report(id)
        return map(
            Page, (MARKDOWN.render(render_report(report, "markdown")), render_report(report, "html"), live_page(id))
        )

    shown = " ".join(steps.first_request(reports.probed_report(id).incident).id.split())
    for page, plain in zip(pages(id), pages("x"), strict=True):
        assert page.shape() == plain.shape()
        assert shown in page.text


@awkward
def test_an_id_mentions_nobody_in_slack_and_is_no_label(id):
    message = slack_message(reports.probed_report(id).incident, None)
    assert "<" not in json.dumps(message) and "mrkdwn" not in json.dumps(message["blocks"])
    assert message["text"] == slack_message(reports.probed_report("x").incident, None)["text"]
    assert render_metrics(reports.probed_snapshot(id)) == render_metrics(reports.probed_snapshot("x"))


def test_status_and_the_page_show_the_same_working_memory():
    for text in (status_text(reports.probed_snapshot(), ""), Page(live_page("cmpl-order-17-0")).text):
        text = " ".join(text.split())
        for expected in (
            "up to 1.43 GiB in prefill and 1.17 GiB in decode in the last 2 min; 21 GiB stay allocated",
            "1.43 GiB on GPU 0 for prompt logprobs, with 1,000 prompt tokens and 15 decode tokens",
            "cmpl-order-17-0",
            "5,000 since vLLM started: 42 s in prefill, 58 s in decode; the figures of 3 steps were dropped",
            "Probe up",
        ):
            assert expected in text
    assert "Working memory" not in status_text(reports.snapshot(), "")


def test_the_peak_of_a_step_reads_with_and_without_a_rise():
    def text(rise):
        return facts.peak_text(Peak(0, "gpu", "prefill", "high", 0, None, 23 * GIB, rise, working_bytes=3 * GIB))

    assert text(None) == text(0) == "A step took 3 GiB of GPU 0 during prefill"
    assert text(GIB) == "A step took 3 GiB of GPU 0 during prefill; its use rose by 1 GiB to 23 GiB"


def test_the_chart_draws_each_phases_steps_and_marks_the_bursts():
    chart = build_chart(reports.probed_report().timeline)
    [panel] = [panel for panel in chart.panels if panel.title == "Working memory of a step"]
    prefill, decode = (series.values for series in panel.series)
    assert (prefill[100], decode[100], decode[140], prefill[60]) == (1460 * MIB, 20 * MIB, 1200 * MIB, None)
    assert [mark.label for mark in panel.peaks] == ["1.43 GiB prefill", "1.17 GiB decode"]
    assert "cmpl-order-17-0" in chart.hover["steps"][0][1]


def test_the_line_in_the_output_keeps_the_bursts_and_stays_small():
    report = reports.probed_report()
    [read] = read_reports([incident_line(report)])
    assert read.incident == report.incident
    assert len(read.timeline.steps) == 12
    assert facts.largest_step_rows(read.timeline) == facts.largest_step_rows(report.timeline)
    assert "cmpl-order-17-0" in render_report(PostMortem(read.incident, read.timeline), "json")
