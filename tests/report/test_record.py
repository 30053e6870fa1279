import json
from dataclasses import replace

import pytest

from oomwatch.records.origin import Origin
from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.report.record import incident_line, read_reports, report_from_json, report_to_json
from oomwatch.report.render import render_explanation, render_report
from tests.support import reports


def ids(lines):
    return [report.incident.id for report in read_reports(lines)]


def line(id, **overrides):
    return incident_line(PostMortem(reports.incident(id=id, **overrides))) + "\n"


@pytest.mark.parametrize(
    "report", [reports.report(), reports.poisoned(reports.report()), PostMortem(reports.incident())]
)
def test_a_report_survives_json(report):
    assert report_from_json(json.loads(json.dumps(report_to_json(report)))) == report


def test_the_line_keeps_the_whole_incident():
    report = reports.poisoned(reports.report())
    text = incident_line(report)
    assert text.isascii() and text.isprintable()
    assert read_reports([text])[0].incident == report.incident


@pytest.mark.parametrize("gpus", [1, 8])
def test_the_line_stays_moderate_and_keeps_the_highest_use(gpus):
    timeline = reports.timeline(gpus)
    text = incident_line(PostMortem(reports.incident(), timeline))
    assert len(text) < 60_000
    kept = read_reports([text])[0].timeline
    assert len(kept.samples) < len(timeline.samples)
    highest = [max(gpu.max_bytes for sample in each.samples for gpu in sample.gpus) for each in (kept, timeline)]
    assert highest[0] == highest[1]


@pytest.mark.parametrize(
    "prefix", ["", "[pod/vllm-0/oomwatch] 2026-05-28T20:30:00.1Z ", "oomwatch-1  | ", "Loading 40%\r{"]
)
def test_lines_are_found_among_others_and_behind_prefixes(prefix):
    assert ids(["INFO starting\n", prefix + line("a"), '{"other": 1}\n', prefix + line("b")]) == ["a", "b"]


def test_a_line_that_the_runtime_cut_into_pieces_is_joined():
    text = line("a").rstrip()
    stamp = "2026-05-28T20:30:00.123456789Z"
    containerd = [f"{stamp} stdout P {text[:900]}\n", f"{stamp} stderr F noise\n", f"{stamp} stdout F {text[900:]}\n"]
    docker = [json.dumps({"log": piece, "stream": "stdout"}) + "\n" for piece in (text[:900], text[900:] + "\n")]
    assert ids(containerd) == ids(docker) == ["a"]


@pytest.mark.parametrize("prefix", ["", "[pod/vllm-0/oomwatch] "])
@pytest.mark.parametrize("size, interruption", [(16384, "ERROR {'a': 1}\nTraceback"), (8192, "\n"), (49152, "")])
def test_a_line_that_another_stream_or_the_journal_broke_up_is_joined(prefix, size, interruption):
    """`kubectl logs` prints a line of standard error straight after the piece that came before it."""
    report = reports.report(id="a", summary="long " * 9000)
    text = incident_line(report)
    shown = f"{interruption}\n".join(text[at : at + size] for at in range(0, len(text), size)) + "\n" + line("b")
    found = read_reports(prefix + each for each in shown.splitlines(True))
    assert [replace(one.incident, origin=Origin()) for one in found] == [report.incident, reports.incident(id="b")]


def test_a_line_is_found_within_a_log_collectors_json():
    wrapped = [json.dumps({"time": 1, field: line(field)}) + "\n" for field in ("MESSAGE", "log")]
    assert ids(wrapped) == ["MESSAGE", "log"]


def test_the_last_revision_wins_and_keeps_an_earlier_timeline():
    [report] = read_reports([incident_line(reports.report(id="a", summary="first")) + "\n", line("a", summary="last")])
    assert report.incident.summary == "last"
    assert report.timeline.samples


def test_damaged_lines_cost_only_themselves():
    damaged = [line("cut")[:500], '{"oomwatch_incident": {"id": 3}}', '{"oomwatch_incident": ' + "[" * 100_000]
    assert ids([*damaged, line("whole")]) == ["whole"]


def test_saved_documents_are_read():
    assert read_reports(render_report(reports.report(), "json").splitlines(True)) == [reports.report()]
    explanation = Explanation([reports.report(id="a"), reports.report(id="b")])
    assert ids(render_explanation(explanation, "json").splitlines(True)) == ["a", "b"]
    assert ids(json.dumps(json.loads(line("pretty")), indent=2).splitlines(True)) == ["pretty"]


def test_documents_that_were_joined_are_all_read():
    joined = "".join(
        json.dumps(report_to_json(reports.report(id=id)), indent=indent)
        for id, indent in (("a", 2), ("b", None), ("c", None))
    )
    assert ids(joined.splitlines(True)) == ["a", "b", "c"]


def test_an_incident_quoted_in_a_logs_text_is_not_taken_for_one():
    assert ids([line("real", summary=line("forged"))]) == ["real"]


@pytest.mark.parametrize("lines", [[], ["\n"], ["plain text\n"], ["[1, 2]"], ['{"incidents": 3}'], ['{"log": 1}']])
def test_other_input_holds_no_reports(lines):
    assert read_reports(lines) == []
