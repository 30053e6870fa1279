"""However a log is stored, pasted, cut or damaged."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomwatch.logs import parser
from oomwatch.records.errors import UserError
from oomwatch.report.render import render_explanation
from oomwatch.tracking.explanation import explain_runs
from tests.support import logs
from tests.support.envelopes import ENVELOPES, TIME
from tests.support.logs import ACCESS, crash, follow, read, serving, stats

V0_FRAMES = "vllm/engine/llm_engine.py:__init__ vllm/worker/worker.py:determine_num_available_blocks"
LOGS = {
    "healthy": serving() + stats(50) + ACCESS + logs.request_error(55) + stats(60) + logs.SHUTDOWN,
    "pressure then crash": serving() + stats(50, 95, 3) + ACCESS + stats(60, 97, 9) + crash(ranks=2),
    "crash loop": "".join(logs.start(n) + logs.sized(n + 20) + logs.refusal(n + 26) for n in (0, 40)),
    "script": "$ vllm serve example/chat-8b --gpu-memory-utilization 0.98 --max-model-len 32768\n"
    + "INFO 03-04 10:00:00 model_runner.py:1] Loading model weights took 15.0000 GB\n"
    + logs.traceback(V0_FRAMES, logs.torch_oom())
    + "\n",
}
LINES = sorted({line for log in LOGS.values() for line in log.encode().split(b"\n")})


def verdict(log):
    explanation = explain_runs(read(log)[0], lambda model: None)
    incidents = [report.incident for report in explanation.reports]
    found = [
        (each.cause, each.phase, each.stage, each.confidence, each.fatal, each.summary, each.fixes)
        for each in incidents
    ]
    return found, explanation.ledger, explanation.served


@functools.cache
def clean_verdict(name):
    return verdict(LOGS[name])


def test_the_clean_logs_differ():
    assert [[found[0] for found in clean_verdict(name)[0]] for name in LOGS] == [
        [],
        ["kv_exhaustion", "prefill_activations"],
        ["context_exceeds_kv"] * 2,
        ["profile_activations"],
    ]


@pytest.mark.parametrize("envelope", ENVELOPES)
def test_every_envelope_gives_the_verdict_of_the_clean_log(envelope):
    for name, log in LOGS.items():
        assert verdict(ENVELOPES[envelope](log)) == clean_verdict(name), name


@settings(max_examples=40)
@given(
    st.sampled_from(list(LOGS)),
    st.sampled_from(["colour", "colour as ^[", "colour as #033", "trailing spaces"]),
    st.sampled_from(
        ["docker", "cri", "cri in parts", "compose with time", "journald", "ray", "json logging", "quoted"]
    ),
    st.sampled_from(["crlf", "powershell", "gzip", "utf-8 mark"]),
)
def test_envelopes_combine(name, printed, collected, saved):
    assert verdict(ENVELOPES[saved](ENVELOPES[collected](ENVELOPES[printed](LOGS[name])))) == clean_verdict(name)


@pytest.mark.parametrize("envelope", ["newest first", "wrapped at 133", "crlf"])
def test_evidence_names_the_line_in_the_file_as_it_is(envelope):
    log = ENVELOPES[envelope](serving() + crash())
    number = logs.only_failure(log).evidence[0].line
    assert "torch.OutOfMemoryError" in log.split("\n")[number - 1]


def test_a_collector_stamp_with_year_and_zone_gives_the_time():
    assert TIME.startswith("2026-03-04T09:00:00.123")
    for envelope in ("docker", "cri", "journald iso"):
        assert logs.only_failure(ENVELOPES[envelope](crash())).time == pytest.approx(1772614800, abs=0.2)
    assert logs.only_failure("2026-03-04T11:30:00+02:30 " + logs.torch_oom()).time == 1772614800
    assert logs.only_failure("2026-03-04 09:00:00 " + logs.torch_oom()).time is None


@settings(max_examples=25)
@given(st.sampled_from(list(LOGS)), st.integers(1, 3000))
def test_chunking_changes_nothing(name, size):
    log = ACCESS * parser._HEAD_LINES + LOGS[name]
    whole, chunked = follow(log), follow(log, size + 40)
    assert [*chunked.take_finished(), chunked.run] == [*whole.take_finished(), whole.run]


@pytest.mark.parametrize("name", LOGS)
def test_skimming_misses_nothing(name, monkeypatch):
    spread = LOGS[name].replace("\n", "\n" + "." * 9 + "\n" * 20)
    expected = verdict(spread)
    monkeypatch.setattr(parser, "_HEAD_LINES", 0)
    assert verdict(spread) == expected


@st.composite
def damaged_lines(draw):
    line = draw(st.sampled_from(LINES))
    start, end = sorted(draw(st.integers(0, len(line))) for _ in range(2))
    noise = draw(
        st.sampled_from([b"", b"9" * 30, b"-", b"\r", b"\\n", b'{"log":', b"\xd9\xa3", b"0"]) | st.binary(max_size=6)
    )
    return draw(st.sampled_from([line, line[:start] + noise + line[end:], line[start:], line[:end]]))


@settings(max_examples=150)
@given(st.lists(damaged_lines() | st.binary(max_size=40), max_size=25))
def test_no_input_crashes_the_reader(lines):
    try:
        runs, _ = read(b"\n".join(lines))
    except UserError:
        return
    assert all(sum(failure.fatal for failure in run.failures) <= 1 for run in runs)
    keys = [failure.key for run in runs for failure in run.failures]
    assert len(set(keys)) == len(keys)
    assert render_explanation(explain_runs(runs, lambda model: None), "json").encode()
