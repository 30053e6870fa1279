"""Every free text in a record is filled with markup and control characters, and must come out as text."""

import dataclasses
import json
import re
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from oomwatch.records.failure import Evidence
from oomwatch.records.incident import Avoid, Change, Comparison, Forecast
from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.report.render import render_explanation, render_report
from oomwatch.report.safe import printable
from oomwatch.report.status import status_text
from oomwatch.report.terminal import listing_text
from tests.support import reports
from tests.support.history import kept_start
from tests.support.html_tree import Page

MARKDOWN = MarkdownIt("gfm-like", {"html": True})
WARNED = dataclasses.replace(reports.healthy(), warnings=[Forecast("low_headroom", "Low", "Lower")], notes=["Cut"])
SHRUNK = Comparison("s1", [Change("--max-num-seqs", "1", "2", "up")], summary="Smaller")
WARNED.starts = [kept_start(1), kept_start(2, time=None, stamp="03-04 10:00:00", comparison=SHRUNK)]
records = pytest.mark.parametrize(
    "record", [reports.report(), WARNED, Explanation([reports.report(), reports.report(fingerprint="f2")])]
)


def render(record, format):
    return (render_report if isinstance(record, PostMortem) else render_explanation)(record, format)


def is_inert(text):
    return all(line.isprintable() for line in text.split("\n"))


def markdown_shape(text):
    """The elements, without the code spans that disarm a link."""
    return [tag for tag, _ in Page(MARKDOWN.render(text)).elements if tag != "code"]


def test_invisible_characters_are_spelled_out_and_others_kept():
    assert printable("a\x1b[2J\u202eb\r\nc\ud800") == r"a\x1b[2J\u202eb  c\ud800"
    assert printable("模型 é →") == "模型 é →"


@records
@pytest.mark.parametrize("format", ["text", "markdown", "html", "json"])
def test_no_control_character_reaches_any_format(record, format):
    text = render(reports.poisoned(record), format)
    assert "evil.example" in text
    assert is_inert(text)


@pytest.mark.parametrize("format", ["text", "markdown", "html"])
def test_a_command_with_invisible_characters_still_runs_as_it_was(format):
    argument = 'two\nlines, it\'s "quoted"\t\x1b\u202e'
    report = reports.report()
    report.incident.fixes[0].command = shlex.join(["printf", "%s", argument, "END"])
    text = render(report, format)
    shown = re.search(r"printf .* END", Page(text).text if format == "html" else text)[0]
    assert subprocess.run(["bash", "-c", shown], capture_output=True).stdout.decode() == argument + "END"


def test_a_coloured_terminal_gets_only_oomwatchs_own_codes():
    for text in (
        render_report(reports.poisoned(reports.report()), "text", color=True),
        status_text(reports.poisoned(reports.snapshot(notice="Demo")), "http://127.0.0.1:1", color=True),
        listing_text([reports.poisoned(reports.incident())], color=True),
    ):
        assert "evil.example" in text
        assert is_inert(re.sub(r"\x1b\[[\d;]+m", "", text))


@records
def test_html_gains_no_element_and_no_attribute(record):
    hostile = Page(render(reports.poisoned(record), "html"))
    harmless = Page(render(reports.poisoned(record, re.sub(r"\S", "x", reports.HOSTILE)), "html"))
    assert hostile.shape() == harmless.shape()
    assert '<img src=x onerror="alert(1)">' in hostile.text
    assert "{{7*7}}" in hostile.text
    assert "\u202e" not in hostile.text
    for data in hostile.values("data-hover"):
        assert all(text.isprintable() for _, text in json.loads(data)["notes"])


@records
def test_html_refers_to_nothing_outside_itself(record):
    page = Page(render(reports.poisoned(record), "html"))
    assert all(target.startswith(("#", "data:")) for target in page.values("href") + page.values("src"))
    policy = next(value for value in page.values("content") if "default-src" in value)
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy
    assert "connect-src" not in policy


@records
def test_markdown_gains_no_link_heading_or_tag(record):
    hostile = render(reports.poisoned(record), "markdown")
    assert markdown_shape(hostile) == markdown_shape(render(reports.poisoned(record, "x"), "markdown"))
    assert "[click](https://evil.example)" in Page(MARKDOWN.render(hostile)).text


MARKUP = [*"`*_[]()<>|~&#$\\!-+=.:@/ \n\t", "```", "1.", "2)", "a", "www.a.com", "http://a", "a@b.cc", "&lt;", "    "]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(MARKUP), min_size=1, max_size=10).map("".join).filter(str.strip))
def test_any_mix_of_markup_reads_back_from_markdown_as_it_was(text):
    def markdown(value):
        quoted = [Evidence("log", 1, value)]
        return render_report(
            PostMortem(reports.incident(title=value, summary=value, avoid=[Avoid(value, "no")], evidence=quoted)),
            "markdown",
        )

    assert markdown_shape(markdown(text)) == markdown_shape(markdown("x"))
    summary = [token for token in MARKDOWN.parse(markdown(text)) if token.type == "inline"][2]
    assert "".join(child.content for child in summary.children) == " ".join(text.split())
