"""The failing step on the chart, and the figures beside it."""

import dataclasses

import pytest

from oomwatch.records.incident import Fix, Impact
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.timeline import GpuSample, Peak, PhaseSpan, Sample, Timeline
from oomwatch.records.units import GIB, MIB
from oomwatch.report import facts, live_view
from oomwatch.report.chart.build import build_chart
from oomwatch.report.render import render_report
from tests.support import reports
from tests.support.reports import START, TOTAL

FAILED = START + 20.4


def failure(**overrides):
    impact = Impact(running=4, waiting=1, kv_usage=0.15, free_bytes=GIB)
    return reports.incident(**{"time": FAILED, "impact": impact, "ledger": reports.ledger(uuid="GPU-0")} | overrides)


def idle_until_the_failure(step=1, rise_at=None):
    """As the metrics have it: they never hear of the step that fails."""
    gpus = [GpuSample(0, "GPU-0", 22 * GIB, 22 * GIB, TOTAL)]
    samples = [Sample(START + at, "idle", None, 0.0, 0, 0, gpus=gpus) for at in range(0, 21, step)]
    samples[0] = dataclasses.replace(samples[0], phase="decode", running=2)
    phases = [PhaseSpan(START, START + 1, "decode"), PhaseSpan(START + 1, FAILED, "idle")]
    peaks = [] if rise_at is None else [Peak(START + rise_at, "gpu", "prefill", "high", 0, "GPU-0", 22 * GIB, GIB)]
    return Timeline(START, START + 30, step, samples, phases, peaks, incidents=[reports.mark(failure())])


def hovered(timeline, seconds, incident=None):
    hover = build_chart(timeline, 0, [incident or failure()]).hover
    index = next(index for index, (start, end) in enumerate(hover["spans"]) if start <= seconds < end)
    values = {series["label"]: series["values"][index] for series in hover["series"]}
    return hover["phases"][index], values["Running"], values["KV pool in use"], values["GPU 0 in use"]


@pytest.mark.parametrize("step", [1, 10])
def test_the_last_second_has_the_failures_figures_and_the_errors_gpu_use(step):
    timeline = idle_until_the_failure(step)
    assert hovered(timeline, 20.3) == ("prefill", 4, 15, 23 * 1024)
    assert hovered(timeline, 19) == ("idle", 0, 0, 22 * 1024)
    assert hovered(timeline, 20.5) == ("down", None, None, 22 * 1024)
    assert timeline == idle_until_the_failure(step)


def test_a_long_step_reaches_back_to_its_rise_but_not_past_earlier_work():
    assert hovered(idle_until_the_failure(rise_at=15.5), 15.5)[:3] == ("prefill", 4, 15)
    assert hovered(idle_until_the_failure(rise_at=0.5), 15.5)[:3] == ("idle", 0, 0)


def test_a_failure_without_figures_shows_none_in_place_of_stale_ones():
    assert hovered(idle_until_the_failure(), 20.3, failure(impact=Impact())) == ("prefill", None, None, 22 * 1024)


def test_an_episodes_worst_figures_are_not_drawn_at_its_start():
    assert hovered(idle_until_the_failure(), 20.3, failure(cause="kv_exhaustion"))[:3] == ("idle", 0, 0)


def test_setup_gives_the_ledgers_use_and_says_when_any_other_was_read():
    stale = dataclasses.replace(reports.gpu_state(), used_bytes=2 * GIB)
    pasted = dataclasses.replace(reports.gpu_state(2), uuid=None)
    rows = dict(facts.setup_rows(failure(gpus=[stale, reports.gpu_state(1), pasted])))
    assert (
        "23.9 GiB of 24 GiB in use at the worst peak; use fell after the peak, and 1 GiB were free when it failed"
        in rows["GPU 0"]
    )
    assert "holds 23 GiB" not in rows["GPU 0"]
    assert "in use just before the failure" in rows["GPU 1"]
    assert "in use when nvidia-smi was run" in rows["GPU 2"]


def test_a_process_is_to_be_stopped_only_while_it_holds_the_gpu():
    incident, snapshot = failure(cause="other_process"), reports.snapshot()
    state = snapshot.gpus[0].state
    state.other_bytes = 768 * MIB
    assert live_view.processes_to_stop(snapshot, incident) == ["Xorg (PID 77, another process) holds 768 MiB of GPU 0"]
    assert live_view.processes_to_stop(snapshot, failure()) is None
    state.processes[1] = dataclasses.replace(state.processes[1], pid=78)
    assert live_view.processes_to_stop(snapshot, incident) == []
    state.other_bytes = None
    assert live_view.processes_to_stop(snapshot, incident) is None


@pytest.mark.parametrize(("command", "language"), [("LLM(..., max_model_len=8)", "python"), ("vllm serve m", "sh")])
def test_markdown_names_the_commands_language(command, language):
    report = PostMortem(failure(fixes=[Fix([], "", "", command)]))
    assert f"```{language}\n{command}\n" in render_report(report, "markdown")
