import dataclasses
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomwatch.records.postmortem import PostMortem
from oomwatch.records.timeline import GpuSample, Peak, PhaseSpan, Sample, Timeline, Trace
from oomwatch.records.units import GIB
from oomwatch.records.vocabulary import PHASES
from oomwatch.report.chart.build import MAX_COLUMNS, build_chart
from oomwatch.report.chart.geometry import time_ticks
from oomwatch.report.chart.owners import split_by_owner
from oomwatch.report.render import render_report
from oomwatch.report.thinning import thin_samples
from tests.support import reports
from tests.support.reports import START

sizes = st.none() | st.integers(0, 30 * GIB)


def use(used, other=None, total=24 * GIB, gpu=0):
    return GpuSample(gpu, f"GPU-{gpu}", used, used, total, other)


def steady(seconds, used=lambda second: 12 * GIB):
    return Timeline(
        START, START + seconds, 1, [Sample(START + at, "decode", gpus=[use(used(at))]) for at in range(seconds)]
    )


def levels(path):
    return [float(level) for level in re.findall(r"V([\d.]+)H", path)]


def titles(chart):
    return [panel.title.partition(":")[0] for panel in chart.panels]


def test_use_is_split_by_owner():
    sample = Sample(0, "decode", kv_usage=0.25, weights_bytes=10 * GIB, kv_pool_bytes=8 * GIB)
    expected = {"weights": 10, "kv_used": 2, "kv_free": 6, "working": 3, "other_processes": 1}
    assert split_by_owner(sample, use(22 * GIB, GIB)) == {layer: size * GIB for layer, size in expected.items()}


@pytest.mark.parametrize(
    ("sample", "layers"),
    [
        (Sample(0, "decode"), {"unattributed"}),
        (Sample(0, "decode", weights_bytes=10 * GIB), {"weights", "unattributed"}),
        (Sample(0, "load", weights_bytes=10 * GIB), {"weights", "working"}),
        (Sample(0, "unknown", weights_bytes=10 * GIB, kv_pool_bytes=8 * GIB), {"weights", "kv_pool", "working"}),
        (Sample(0, "idle", weights_bytes=23 * GIB, kv_pool_bytes=GIB), {"unattributed"}),
    ],
)
def test_what_is_unknown_is_not_drawn_as_free_or_as_working_memory(sample, layers):
    assert set(split_by_owner(sample, use(22 * GIB))) == layers


@given(st.integers(0, 30 * GIB), sizes, sizes, sizes, st.none() | st.floats(0, 1.1), st.sampled_from(PHASES))
def test_the_layers_always_add_up_to_the_use(used, other, weights, pool, usage, phase):
    sample = Sample(0, phase, kv_usage=usage, weights_bytes=weights, kv_pool_bytes=pool)
    assert sum(split_by_owner(sample, use(used, other)).values()) == used


def test_the_fatal_second_keeps_its_owners():
    alive = Sample(START, "prefill", weights_bytes=12 * GIB, gpus=[use(20 * GIB)])
    dying = [Sample(START + at, "down", gpus=[use(20 * GIB)]) for at in (1, 60)]
    series = build_chart(Timeline(START, START + 61, 1, [alive, *dying])).hover["series"]
    assert next(row["values"] for row in series if row["label"] == "Weights") == [12 * 1024, 12 * 1024, None]


def test_a_layer_is_named_only_where_the_name_fits_inside_it():
    names = {name.text: name for name in build_chart(reports.timeline()).panels[0].names}
    assert names["Weights"].y == pytest.approx(100 - 100 * 7 / 24, abs=0.1)
    assert "Other processes" not in names


def test_the_stack_is_drawn_against_capacity():
    panel = build_chart(steady(10, lambda second: (6 if second < 5 else 18) * GIB)).panels[0]
    assert panel.areas == [("unattributed", "M0 100V75H50V25H100V100Z")]
    assert ("limit", "M0 0H100") in panel.lines
    assert panel.note == "peak 18 GiB of 24 GiB"


def test_a_gap_stays_a_gap():
    chart = build_chart(reports.timeline(gap=range(88, 110)))
    assert [lane.path for lane in chart.lanes if lane.label == "no data"] == ["M40 0H50V100H40Z"]
    for panel in chart.panels:
        assert all("H40V100ZM50 " in path for _, path in panel.areas), panel.title
    assert "no data" not in [lane.label for lane in build_chart(reports.timeline()).lanes]


def test_a_missing_value_is_not_drawn_as_zero():
    samples = [Sample(START + at, "decode", kv_usage=usage) for at, usage in enumerate([0.5, None, None, 0.5])]
    chart = build_chart(Timeline(START, START + 4, 1, samples))
    assert chart.panels[0].areas == [("kv_used", "M0 100V50H25V100ZM75 100V50H100V100Z")]
    assert chart.hover["series"][0]["values"] == [50, None, None, 50]


def test_a_spike_and_a_phase_of_one_second_survive_a_long_range():
    timeline = steady(20_000, lambda second: (24 if second == 7777 else 12) * GIB)
    timeline.phases = [PhaseSpan(START, START + 7777, "decode"), PhaseSpan(START + 7777, START + 7778, "prefill")]
    chart = build_chart(timeline)
    assert levels(chart.panels[0].areas[0][1]) == [50, 0, 50]
    assert len(chart.hover["spans"]) <= MAX_COLUMNS + 1
    left, right = re.match(
        r"M([\d.]+) 0H([\d.]+)", next(lane.path for lane in chart.lanes if lane.style == "prefill")
    ).groups()
    assert float(right) - float(left) > 0.2
    assert "the maximum of every 45 s" in chart.caption


def test_thinning_keeps_extremes_and_gaps():
    timeline = steady(100, lambda second: second * GIB)
    del timeline.samples[40:70]
    thinned = thin_samples(timeline, 10)
    assert thinned.step_seconds == 10
    assert [(sample.gpus[0].min_bytes // GIB, sample.gpus[0].max_bytes // GIB) for sample in thinned.samples] == [
        (first, first + 9) for first in (0, 10, 20, 30, 70, 80, 90)
    ]


def test_of_eight_gpus_one_is_large_and_the_rest_are_strips():
    chart = build_chart(reports.timeline(gpus=8), focus_gpu=5)
    assert chart.panels[0].title == "GPU 5 memory, of 8 GPUs"
    assert [panel.title for panel in chart.panels if panel.height == "strip"] == [
        f"GPU {gpu}" for gpu in (0, 1, 2, 3, 4, 6, 7)
    ]


def test_without_a_choice_the_tightest_gpu_is_large():
    gpus = [use(40 * GIB, total=80 * GIB), use(23 * GIB, gpu=1)]
    assert (
        build_chart(Timeline(START, START + 1, 1, [Sample(START, "idle", gpus=gpus)]))
        .panels[0]
        .title.startswith("GPU 1")
    )


def test_without_a_gpu_the_pool_and_the_host_remain():
    assert titles(build_chart(reports.timeline(gpus=0))) == ["KV pool in use", "Host memory", "Requests"]


def test_rises_near_capacity_get_a_close_up_with_their_phases():
    chart = build_chart(reports.timeline())
    assert titles(chart)[:2] == ["GPU 0 memory", "Close-up"]
    assert sorted(peak.label for peak in chart.panels[1].peaks) == ["+384 MiB prefill", *["+512 MiB prefill"] * 2]
    assert "Close-up" not in titles(build_chart(steady(10, lambda second: 23 * GIB)))


def test_a_peaks_label_covers_no_other_mark():
    timeline = steady(100)
    timeline.peaks = [
        Peak(START + at, "gpu", "prefill", "high", 0, None, 12 * GIB, rise * GIB)
        for at, rise in [(10, 1), (45, 1), (50, 2), (55, 1)]
    ]
    marks = build_chart(timeline).panels[0].peaks
    assert [(mark.x, mark.label) for mark in marks] == [(50, "+2 GiB prefill"), (55, None), (10, "+1 GiB prefill")]


def test_a_log_alone_is_drawn_on_its_own_clock():
    samples = [Sample(5060 + at, "decode", kv_usage=0.5, running=3) for at in range(0, 60, 10)]
    phases = [PhaseSpan(5000, 5060, "load", "weights"), PhaseSpan(5060, 5120, "decode")]
    chart = build_chart(Timeline(5000, 5120, 10, samples, phases, relative=True))
    assert [tick.label for tick in chart.ticks] == ["+0:00", "+0:30", "+1:00", "+1:30", "+2:00"]
    assert chart.caption == "2 min on the log's own clock"
    assert chart.hover["start"] is None
    assert chart.hover["phases"][:2] == ["load (loading weights)", "decode"]
    assert chart.hover["series"][0]["values"][:2] == [None, 50]


@pytest.mark.parametrize("seconds", [2, 10, 59, 120, 900, 3600, 6 * 3600, 86400, 7 * 86400, 90 * 86400])
def test_any_range_gets_a_few_distinct_time_labels(seconds):
    ticks = time_ticks(Timeline(START + 0.4, START + 0.4 + seconds))
    assert 2 <= len({tick.label for tick in ticks}) == len(ticks) <= 8


def test_time_before_the_recording_began_is_left_out():
    chart = build_chart(dataclasses.replace(steady(10), start=START - 86400))
    assert chart.hover["start"] == START
    assert chart.caption.startswith("10 s")


def test_nothing_recorded_gives_no_chart():
    assert build_chart(None) is build_chart(Timeline(START, START + 60)) is None


gpu_samples = st.builds(use, st.integers(0, 30 * GIB), sizes, sizes, st.integers(0, 2))
counts = st.none() | st.integers(0, 10**6)
samples = st.builds(
    Sample,
    st.floats(-10, 200),
    st.sampled_from(PHASES),
    st.none(),
    st.none() | st.floats(0, 1),
    counts,
    counts,
    sizes,
    sizes,
    sizes,
    sizes,
    st.lists(gpu_samples, max_size=2),
)


@settings(max_examples=60)
@given(
    st.builds(
        Timeline,
        st.floats(0, 50),
        st.floats(0, 200),
        st.floats(0, 60),
        st.lists(samples, max_size=6),
        relative=st.booleans(),
    )
)
def test_any_timeline_is_drawn_within_its_frame(timeline):
    html = render_report(PostMortem(reports.incident(), timeline), "html")
    for path in re.findall(r'<path transform="scale\(.01\)" d="([^"]*)"', html):
        assert re.fullmatch(r"[MHVZ\d. ]*", path)
        assert all(0 <= float(number) <= 100 for number in re.findall(r"[\d.]+", path))


def test_mig_devices_of_one_gpu_are_drawn_apart():
    uses = [
        GpuSample(0, uuid, used * GIB, used * GIB, 10 * GIB) for uuid, used in (("MIG-aaaa-1", 9), ("MIG-bbbb-1", 4))
    ]
    peak = Peak(START, "gpu", "decode", "high", 0, "MIG-bbbb-1", 4 * GIB)
    chart = build_chart(Timeline(START, START + 1, 1, [Sample(START, "decode", gpus=uses)], peaks=[peak]), 0)
    assert [(panel.title, panel.note, panel.peaks) for panel in chart.panels] == [
        ("MIG-aaaa memory, of 2 GPUs", "peak 9 GiB of 10 GiB", []),
        ("MIG-bbbb", "peak 4 GiB of 10 GiB", []),
    ]


def test_the_close_up_shows_how_short_a_spike_was():
    timeline = steady(10, lambda second: (24 if second == 5 else 21) * GIB)
    spike = [(START + 5, 21 * GIB), (START + 5.2, 24 * GIB), (START + 5.3, 21 * GIB)]
    timeline.traces = [Trace(0, "GPU-0", spike), Trace(1, "GPU-1", spike), Trace(0, "GPU-0", spike[:2])]
    assert dict(build_chart(timeline).panels[1].lines)["trace"] == "M50 75H52V0H53V75"
