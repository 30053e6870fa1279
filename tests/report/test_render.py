import dataclasses
import json
import subprocess
import sys

import pytest

from oomwatch.records.incident import Change, Event, Fix, Forecast, Gap, Impact, Incident
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.records.units import GIB
from oomwatch.report import facts
from oomwatch.report.ledger_view import footprint, ledger_rows
from oomwatch.report.links import report_url
from oomwatch.report.render import render_explanation, render_report
from oomwatch.report.terminal import brief
from oomwatch.report.wording import change_text, outcome, sentence
from tests.support import reports
from tests.support.html_tree import Page

readable = pytest.mark.parametrize("format", ["text", "markdown", "html"])


def read(record, format):
    """The words that a reader sees."""
    text = (render_report if isinstance(record, PostMortem) else render_explanation)(record, format)
    return Page(text).text if format == "html" else " ".join(text.replace("`", "").replace("\\", "").split())


@readable
def test_a_report_runs_from_the_verdict_to_what_was_not_observed(format):
    text = read(reports.report(), format)
    position = 0
    for phrase in [
        "Out of GPU memory during prefill",
        "high",
        "needed 592 MiB",
        "3 times since 2026-05-28 19:26:40 UTC",
        "last good start: --gpu-memory-utilization 0.9",
        "--gpu-memory-utilization 0.95",
        reports.COMMAND,
        "--kv-cache-dtype fp8",
        "Where the memory went",
        "estimated",
        "vLLM prints it only at DEBUG level",
        "Timeline",
        "20:29:58 GPU 0 rose by 512 MiB to 23.9 GiB during prefill",
        "74 s",
        "The engine died",
        "1207",
        "Tried to allocate 592.00 MiB",
        "0.19.0",
        "Xorg (PID 77, another process) holds 768 MiB",
        "Add --enable-logging-iteration-details",
    ]:
        assert phrase in text[position:]
        position = text.index(phrase, position)


def test_the_brief_is_one_screen_with_an_unbroken_command():
    command = "vllm serve acme/chat-7b" + " --max-model-len 4096" * 8
    text = brief(reports.incident(fixes=[Fix([Change("--max-model-len", 8192, 4096, "down")], "Fits", "", command)]))
    assert command in text
    assert len(text.splitlines()) <= 24
    assert all(len(line) <= 100 for line in text.splitlines() if command not in line)
    assert "Evidence" not in text


def test_colour_only_on_request():
    assert "\x1b" not in render_report(reports.report(), "text")
    assert "\x1b[1;31mOut of GPU memory" in render_report(reports.report(), "text", color=True)


@readable
def test_an_incident_with_nothing_known_shows_no_empty_section_and_no_zero(format):
    text = read(PostMortem(Incident("x", "undetermined", "unknown", "low", "Out of memory", "No figures.")), format)
    assert "No figures." in text
    for absent in ("None", "0 B", "Where the memory went", "Timeline", "Evidence", "Fix", "running", "1970"):
        assert absent not in text


@readable
def test_without_a_fix_it_says_what_to_collect(format):
    report = reports.report(fixes=[], not_observed=[Gap("The traceback", "Pass the whole log")])
    text = read(report, format)
    assert text.index("Pass the whole log") < text.index("Where the memory went")


@readable
@pytest.mark.parametrize("provenance", ["simulated", "replay"])
def test_made_data_is_marked_before_any_figure(format, provenance):
    text = read(reports.report(provenance=provenance), format).lower()
    assert text.index(provenance) < text.index("592 mib")
    assert provenance not in read(reports.report(), format).lower()


@readable
def test_a_log_without_year_or_zone_keeps_its_own_clock(format):
    text = read(PostMortem(reports.incident(time=None, end=None, stamp="05-28 20:30:00", impact=Impact())), format)
    assert "05-28 20:30:00 (the log's clock)" in text


@readable
def test_a_healthy_log_explains_why_a_small_model_fills_the_gpu(format):
    text = read(reports.healthy(), format)
    assert "No memory failure" in text
    assert "The weights take 5 GiB, yet vLLM holds about 22 GiB" in text
    assert "16 GiB aside as the KV pool (room for 400,000 tokens)" in text
    assert "Where the memory went" in text


@pytest.mark.parametrize(
    ("launch", "advice"),
    [
        (Launch(), "Lowering --gpu-memory-utilization"),
        (Launch(flags={"--kv-cache-memory-bytes": "16G"}), "Lowering --kv-cache-memory-bytes"),
        (Launch(platform="cpu"), "not a leak."),
    ],
)
def test_the_footprint_names_only_the_flag_that_sizes_the_pool(launch, advice):
    text = footprint(reports.healthy().ledger, launch)
    assert advice in text
    assert text.count("Lowering") == advice.count("Lowering")


@readable
def test_a_log_that_ends_during_load_is_not_called_healthy(format):
    text = read(dataclasses.replace(reports.healthy(), served=False, notes=["The log ends during load."]), format)
    assert "doesn't show the server serving" in text
    assert "The log ends during load." in text
    assert "healthy" not in text
    assert "started and served" not in text


@readable
def test_a_warning_is_not_called_healthy(format):
    warning = Forecast("low_headroom", "Only 100 MiB are left", "Lower the utilization")
    text = read(dataclasses.replace(reports.healthy(), warnings=[warning]), format)
    assert "Only 100 MiB are left. Lower the utilization." in text
    assert "healthy" not in text


@readable
def test_a_crash_loop_is_shown_once_and_before_lesser_incidents(format):
    loop = [PostMortem(reports.incident(id=f"loop{number}")) for number in range(30)]
    episode = PostMortem(reports.incident(id="episode", fingerprint="f2", fatal=False))
    text = read(Explanation([*loop, episode]), format)
    assert text.index("loop29") < text.index("episode")
    assert "loop28" not in text
    assert "Showing 2 of 31 incidents" in text


@pytest.mark.parametrize(
    ("phase", "served", "recovered"), [("load", True, True), ("load", False, False), ("prefill", True, False)]
)
def test_it_says_when_a_later_start_served(phase, served, recovered):
    explanation = Explanation([PostMortem(reports.incident(phase=phase, impact=Impact()))], served=served)
    assert ("A later start" in read(explanation, "text")) == recovered


def test_explanation_json_lists_every_incident_oldest_first():
    loop = [reports.report(id=f"loop{number}") for number in range(3)]
    value = json.loads(render_explanation(Explanation(loop, reports.ledger()), "json"))
    assert [incident["id"] for incident in value["incidents"]] == ["loop0", "loop1", "loop2"]
    assert value["incidents"][0]["fixes"][0]["changes"][0]["from"] == 0.95
    assert value["ledger"]["kv_pool_bytes"] == 7 * GIB
    assert json.loads(render_explanation(reports.healthy(), "json"))["incidents"] == []


def test_the_ledger_bar_fills_the_gpu_without_overlap():
    rows = ledger_rows(reports.ledger())
    assert [row.offset for row in rows[1:]] == pytest.approx([row.offset + row.width for row in rows[:-1]])
    assert rows[-1].offset + rows[-1].width == pytest.approx(1)
    assert rows[0].width == pytest.approx(14 / 24)


def test_an_overdrawn_ledger_keeps_its_sign_and_its_bar_within_bounds():
    ledger = Ledger(total_bytes=24 * GIB, weights_bytes=26 * GIB, kv_pool_bytes=-2 * GIB)
    assert [row.width for row in ledger_rows(ledger)] == [1, 0]
    text = read(Explanation(ledger=ledger), "text")
    assert "-2 GiB" in text
    assert "short by this much" in text


def test_a_lone_part_of_an_unknown_total_gets_no_bar():
    assert [row.width for row in ledger_rows(Ledger(kv_pool_bytes=GIB))] == [0]


def test_a_long_report_ends_with_its_verdict_where_a_terminal_stops():
    assert render_report(reports.report(), "text").splitlines()[-2:] == [
        "Out of GPU memory during prefill, GPU 0 (high confidence)",
        "Fix    --gpu-memory-utilization 0.95 -> 0.9",
    ]


@pytest.mark.parametrize("word", ["vLLM", "kubectl", "nvidia-smi", "--log", "max_num_seqs", "fp8"])
def test_a_sentence_gets_a_capital_unless_it_starts_with_a_name(word):
    assert sentence(f"{word} tells") == f"{word} tells."
    assert sentence(f"add {word}") == f"Add {word}."


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (Change("--max-num-seqs", 1024, 256, "down"), "--max-num-seqs 1024 -> 256"),
        (Change("--max-num-seqs", None, 256, "down"), "--max-num-seqs 256"),
        (Change("--max-num-seqs", 1024, None, "down"), "lower --max-num-seqs (now 1024)"),
        (Change("--swap-space", 4, 0, "down"), "--swap-space 4 -> 0"),
        (Change("--enforce-eager", False, True, "set"), "add --enforce-eager"),
        (Change("--enforce-eager", "true", None, "unset"), "remove --enforce-eager"),
        (Change("env:PYTORCH_ALLOC_CONF", None, "expandable_segments:True", "set"), "PYTORCH_ALLOC_CONF=expandable_segments:True"),
        (Change("action:free_gpu"), "Free the GPU"),
        (Change("action:something_new"), "Something new"),
    ],
)  # fmt: skip
def test_changes_read_as_instructions(change, text):
    assert change_text(change) == text


def test_an_episode_is_ongoing_until_it_ends():
    assert outcome(reports.incident(fatal=False, end=None)) == "ongoing"
    assert outcome(reports.incident(fatal=False, time=100, end=145)) == "not fatal, lasted 45 s"


def test_a_report_link_keeps_the_prefix_and_quotes_the_id():
    assert (
        report_url("https://ops.example/a/", "x/y?")
        == "https://ops.example/a/api/v1/incidents/x%2Fy%3F/report?format=html"
    )


def test_jinja_is_imported_only_for_html():
    code = "import sys, oomwatch.report.render, oomwatch.server.page; sys.exit('jinja2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_failure_takes_its_place_among_the_events():
    def order(events, **fields):
        return [text for _, text in facts.event_rows(reports.incident(title="failure", events=events, **fields))]

    timed = [Event("serving", 5), Event("read with it", 9, line=3), Event("exit", 9), Event("restart", 20)]
    assert order(timed, time=9) == ["serving", "read with it", "failure", "exit", "restart"]
    assert order([Event("serving", stamp="05-28 20:27:00")], time=None) == ["serving", "failure"]
    assert order(timed[:1], fatal=False) == ["serving"]
