import pytest

from oomwatch.records.timeline import PhaseSpan, Sample, Timeline
from oomwatch.report import facts, live_view
from oomwatch.report.chart.build import build_chart
from oomwatch.report.mixing import Mix, mix_of, split_mixed
from oomwatch.report.thinning import thin_samples
from tests.support import reports


def busy(seconds=100, **figures):
    samples = [Sample(second, "prefill", **figures) for second in range(seconds)]
    return Timeline(0, seconds, 1, samples, [PhaseSpan(0, seconds, "prefill")])


@pytest.mark.parametrize(
    ("phase", "share", "prefill", "decode", "expected"),
    [
        ("prefill", 0.9, None, None, Mix(0.9, timed=False)),
        ("prefill", 0.9, 0.25, 0.75, Mix(0.25, timed=True)),
        ("decode", None, 0.25, 0.75, Mix(0.25, timed=True)),
        ("prefill", 0.9, 0, 0, Mix(0.9, timed=False)),
        # Every step computed a prompt, and decoded beside it.
        ("prefill", 0.9, 1.0, 0, Mix(0.9, timed=False)),
        # A lone prompt and its first token.
        ("prefill", 3000 / 3001, None, None, None),
        ("prefill", 1.0, 1.0, 0, None),
        ("prefill", None, None, None, None),
        ("decode", 0.0, 0, 1.0, None),
        ("kv_growth", 0.5, 0.5, 0.5, None),
    ],
)
def test_what_is_mixed(phase, share, prefill, decode, expected):
    assert mix_of(Sample(0, phase, share, prefill_seconds=prefill, decode_seconds=decode)) == expected


@pytest.mark.parametrize(("seconds", "mixed_until"), [(None, 1.5), (0.5, 2)])
def test_only_the_mixed_second_is_cut_out_of_its_spans(seconds, mixed_until):
    samples = [Sample(0, "prefill", 1.0), Sample(1, "prefill", 0.5, prefill_seconds=seconds, decode_seconds=seconds)]
    spans = [PhaseSpan(0, 1.5, "prefill"), PhaseSpan(1.5, 3, "decode")]
    plain, mixed = split_mixed(Timeline(0, 3, 1, [*samples, Sample(2, "decode", 0.0)], spans))
    assert plain == [PhaseSpan(0, 1, "prefill"), PhaseSpan(mixed_until, 3, "decode")]
    assert (mixed[0].start, mixed[-1].end) == (1, mixed_until)


@pytest.mark.parametrize(
    ("figures", "timed", "basis", "prefill_top"),
    [
        ({"prefill_share": 0.8}, [], "tokens", 20),
        (
            {"prefill_seconds": 0.42, "decode_seconds": 0.58},
            [("Steps:", "prefill 42% and decode 58% of the time")],
            "time",
            58,
        ),
    ],
)
def test_a_busy_server_is_not_called_prefill(figures, timed, basis, prefill_top):
    assert facts.timeline_rows(busy(**figures)) == [
        ("Phases:", "mixed 100 s"),
        ("Mixed:", "prefill and decode in the same second"),
        *timed,
    ]
    chart = build_chart(busy(**figures))
    assert [(lane.label, lane.prefill_path) for lane in chart.lanes] == [("mixed", f"M0 100V{prefill_top}H100V100Z")]
    assert chart.mix_note.endswith(basis)
    assert set(chart.hover["phases"]) == {"mixed"} and basis in chart.hover["mixes"][0]


def test_merged_samples_add_their_seconds_up():
    timeline = busy(1000, prefill_seconds=0.25, decode_seconds=0.5)
    timeline.samples[0] = Sample(0, "prefill", prefill_seconds=1.0, decode_seconds=0)
    first = thin_samples(timeline, 100).samples[0]
    assert (first.prefill_seconds, first.decode_seconds) == (3.25, 4.5)
    assert thin_samples(busy(1000), 100).samples[0].prefill_seconds is None


def test_the_step_that_failed_keeps_its_own_phase():
    report = reports.probed_report()
    hover = build_chart(report.timeline, 0, [report.incident]).hover
    assert hover["phases"][198:201] == ["mixed", "prefill", "down"]


@pytest.mark.parametrize(
    ("phase", "share", "shown"),
    [("prefill", 0.8, "mixed"), ("decode", 0.3, "mixed"), ("prefill", 1.0, "prefill"), ("kv_growth", 0.5, "KV growth")],
)
def test_the_present_is_mixed_too(phase, share, shown):
    assert live_view.figures(reports.snapshot(phase=phase, prefill_share=share))[0].value == shown
