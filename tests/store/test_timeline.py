import dataclasses
import itertools
import math
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomwatch.records.batch import Batch
from oomwatch.records.timeline import GpuSample, Peak, PhaseSpan, Sample, Trace
from oomwatch.store import peaks, phases, samples, traces
from oomwatch.store.store import Store
from tests.support.history import START, busy, record, sample, uuid

SECONDS = 3 * 3600
RECORDED = busy(START, START + SECONDS, gpus=2)
RECORDED_ONE_GPU = busy(START, START + 300).samples


@pytest.fixture(scope="module")
def hours(tmp_path_factory):
    with Store.open(tmp_path_factory.mktemp("hours")) as store:
        record(store, START, START + SECONDS, gpus=2)
        yield store


def assert_apart(spans):
    assert all(span.start < span.end for span in spans)
    assert all(one.end <= other.start for one, other in itertools.pairwise(spans))


def test_every_field_of_the_records_is_stored():
    def names(kind):
        return [field.name for field in dataclasses.fields(kind)]

    assert set(names(Sample)) == {"time", "phase", "gpus", *samples.FIGURES}
    assert names(GpuSample) == list(samples.GPU_FIELDS)
    assert names(Peak) == list(peaks.FIELDS)


@pytest.mark.parametrize("first", [0, 4321, SECONDS - 900], ids=["oldest", "unaligned", "partly unsealed"])
def test_a_short_range_is_returned_as_it_was_written(hours, first):
    timeline = hours.timeline(START + first, START + first + 899.9)
    assert timeline.step_seconds == 1
    assert timeline.samples == RECORDED.samples[first : first + 900]
    assert timeline.peaks == RECORDED.peaks[first : first + 900]


def test_an_hour_has_every_phase_and_peak(hours):
    timeline = hours.timeline(START + 1234, START + 1234 + 3600)
    assert timeline.phases == RECORDED.phases[1234 : 1234 + 3600]
    assert timeline.peaks == RECORDED.peaks[1234 : 1234 + 3600]


@settings(max_examples=40)
@given(st.integers(-50, SECONDS), st.integers(0, SECONDS), st.sampled_from([1, 2, 7, 30, 200, 1000]))
def test_each_step_holds_the_extremes_of_exactly_its_seconds(hours, first, length, max_samples):
    timeline = hours.timeline(START + first, START + first + length, max_samples)
    step = timeline.step_seconds
    inside = [one for one in RECORDED.samples if START + first <= one.time <= START + first + length]
    groups = [list(group) for _, group in itertools.groupby(inside, lambda one: one.time // step)]
    assert len(timeline.samples) == len(groups) <= max_samples
    for merged, group in zip(timeline.samples, groups, strict=True):
        assert merged.time == group[0].time
        for figure in samples.FIGURES:
            values = [getattr(one, figure) for one in group]
            assert getattr(merged, figure) == (round(sum(values), 3) if figure.endswith("_seconds") else max(values))
        counts = Counter(one.phase for one in group)
        assert counts[merged.phase] == max(counts.values())
        for index, gpu in enumerate(merged.gpus):
            assert gpu.min_bytes == min(one.gpus[index].min_bytes for one in group)
            assert gpu.max_bytes == max(one.gpus[index].max_bytes for one in group)
            assert gpu.other_bytes == max(one.gpus[index].other_bytes for one in group)


def test_a_long_range_is_bounded_and_keeps_the_greatest_peaks(hours):
    timeline = hours.timeline(START + 17, START + SECONDS)
    assert peaks.MAX_PEAKS / 2 < len(timeline.peaks) <= peaks.MAX_PEAKS
    for gpu, figure in itertools.product((0, 1), ("used_bytes", "rise_bytes")):
        greatest = max(getattr(peak, figure) for peak in RECORDED.peaks[17:] if peak.gpu == gpu)
        assert max(getattr(peak, figure) for peak in timeline.peaks if peak.gpu == gpu) == greatest
    assert len({(peak.time - START) // 900 for peak in timeline.peaks}) == SECONDS // 900
    assert len(timeline.phases) <= phases.MAX_SPANS
    assert_apart(timeline.phases)
    assert sum(span.end - span.start for span in timeline.phases) == SECONDS - 17


def test_a_quiet_week_keeps_its_few_phases_and_peaks_exact(store):
    spans = [PhaseSpan(START + day * 86400, START + day * 86400 + 3.25, "load", "weights") for day in range(7)]
    found = [Peak(span.start + 1, "kv", "kv_growth", "high", kv_usage=0.95) for span in spans]
    for span, peak in zip(spans, found, strict=True):
        store.write(Batch(samples=[sample(int(span.start))], phases=[span], peaks=[peak]))
    timeline = store.timeline(START, START + 7 * 86400)
    assert (timeline.phases, timeline.peaks, len(timeline.samples)) == (spans, found, 7)


def test_a_small_kv_peak_is_not_crowded_out_by_gpu_peaks(store):
    kv = Peak(START + 100.25, "kv", "kv_growth", "high", kv_usage=0.91)
    store.write(Batch(peaks=[kv]))
    record(store, START, START + 700)
    record(store, START + 6 * 86400, START + 6 * 86400 + 5)
    assert kv in store.timeline(START - 1000, START + 7 * 86400).peaks


def test_detail_follows_what_is_recorded_not_what_is_asked_for(store):
    record(store, START, START + 300)
    for start, end in [(0, 1e300), (-math.inf, math.inf)]:
        assert store.timeline(start, end).samples == RECORDED_ONE_GPU


@pytest.mark.parametrize("start, end", [(0, 1), (START + 9, START), (math.nan, START), (1e300, 1e301)])
def test_an_empty_or_senseless_range_holds_nothing(hours, start, end):
    timeline = hours.timeline(start, end)
    assert timeline.samples == timeline.phases == timeline.peaks == []


def test_gaps_and_missing_values_survive_merging(store):
    only_later = GpuSample(1, uuid(1), 5, 6)
    written = [
        Sample(START, "load"),
        Sample(START + 1, "load", running=0, gpus=[only_later]),
        Sample(START + 500, "down"),
    ]
    store.write(Batch(samples=written))
    merged = store.timeline(START, START + 600, max_samples=100).samples
    assert merged == [Sample(START, "load", running=0, gpus=[only_later]), Sample(START + 500, "down")]


def test_a_revision_replaces_its_sample_even_after_the_minute_was_sealed(store):
    record(store, START, START + 200, seconds_at_once=1)
    for second in (START + 5, START + 198):
        store.write(Batch(samples=[Sample(second, "kv_growth", running=999)]))
    exact = store.timeline(START, START + 200).samples
    assert len(exact) == 200
    assert [one.time for one in exact if one.phase == "kv_growth"] == [START + 5, START + 198]
    assert store.timeline(START, START + 119, max_samples=2).samples[0].running == 999


def test_a_peak_is_replaced_by_time_memory_and_gpu(store):
    first = Peak(START, "gpu", "decode", "low", 0, uuid(0), 10, 5)
    others = [
        dataclasses.replace(first, uuid=uuid(1)),
        Peak(START, "host", "load", "high"),
        Peak(START, "kv", "load", "high"),
    ]
    revised = dataclasses.replace(first, phase="prefill")
    store.write(Batch(peaks=[first, *others]))
    store.write(Batch(peaks=[revised]))
    assert Counter(store.timeline(START, START).peaks) == Counter([revised, *others])


def test_what_is_not_a_number_is_stored_as_missing(store):
    nonsense = Batch(
        samples=[Sample(START, "idle", kv_usage=math.nan, prefill_share=math.inf), Sample(math.nan, "idle")],
        phases=[PhaseSpan(START, math.inf, "idle")],
        peaks=[Peak(math.inf, "kv", "idle", "low")],
        traces=[Trace(0, uuid(0), [])],
    )
    store.write(nonsense)
    assert store.timeline(0, math.inf).samples == [Sample(START, "idle")]
    assert store.state().writable


def test_the_open_span_grows_and_hindsight_repaints_it(store):
    for end in range(1, 21):
        store.write(Batch(phases=[PhaseSpan(START, START + end, "decode")]))
    store.write(Batch(phases=[PhaseSpan(START + 12, START + 15, "prefill")]))
    found = [
        (span.start - START, span.end - START, span.phase) for span in store.timeline(START + 2, START + 99).phases
    ]
    assert found == [(2, 12, "decode"), (12, 15, "prefill"), (15, 20, "decode")]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 15), st.sampled_from(["idle", "decode", "load"])), min_size=1)
)
def test_spans_never_overlap_and_the_last_written_is_whole(written):
    spans = [PhaseSpan(START + start, START + start + length, phase) for start, length, phase in written]
    with tempfile.TemporaryDirectory() as name, Store.open(Path(name)) as store:
        store.write(Batch(phases=spans))
        found = store.timeline(START, START + 60).phases
    assert_apart(found)
    assert (spans[-1] in found) == (spans[-1].start < spans[-1].end)


def test_traces_that_touch_the_range_come_whole(store):
    across = Trace(0, uuid(0), [(START + 55.5, 1), (START + 70.25, 2)])
    store.write(Batch(traces=[across, Trace(0, uuid(0), [(START + 10, 1)]), Trace(1, uuid(1), [(START + 100, 1)])]))
    record(store, START + 300, START + 301)
    assert store.timeline(START + 65, START + 80).traces == [across]


def test_traces_are_bounded_and_the_newest_stay(store):
    record(store, START, START + 600, trace_every=1)
    found = store.timeline(START, START + 600).traces
    assert sum(len(trace.points) for trace in found) == traces.MAX_POINTS
    assert found[-1].points[0][0] // 1 == START + 599


@pytest.mark.parametrize("jump", [-90, -3600, -400 * 86400, 400 * 86400])
def test_the_clock_may_jump(store, jump):
    record(store, START, START + 200, seconds_at_once=1)
    after = range(START + 200 + jump, START + 350 + jump)
    for second in after:
        store.write(Batch([sample(second, phase="idle")], [PhaseSpan(after[0], second + 1, "idle")]))
    assert store.timeline(after[0], after[-1]).samples == [sample(second, phase="idle") for second in after]
    assert store.timeline(START, START + 99).samples == RECORDED_ONE_GPU[:100]
    everything = store.timeline(0, math.inf)
    assert_apart(everything.phases)
    assert all(one.time < other.time for one, other in itertools.pairwise(everything.samples))
