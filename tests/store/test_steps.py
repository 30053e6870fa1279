"""Constructed steps in the store."""

import itertools
import math
from dataclasses import fields, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomwatch.records.batch import Batch
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.step import Request, Step
from oomwatch.records.timeline import Peak, Sample
from oomwatch.records.units import GIB, MIB
from oomwatch.store import steps
from oomwatch.store.store import Store
from tests.support import reports
from tests.support.history import START, busy, folder_bytes, record, refusing_writes, step

SECONDS = 1500
RECORDED = busy(START, START + SECONDS, probed=True).steps


@pytest.fixture(scope="module")
def minutes(tmp_path_factory):
    with Store.open(tmp_path_factory.mktemp("minutes")) as store:
        record(store, START, START + SECONDS, probed=True)
        yield store


def largest(found, seconds):
    groups = itertools.groupby(
        sorted(found, key=lambda one: (one.phase, one.time)), lambda one: (one.phase, one.time // seconds)
    )
    return sorted((max(group, key=lambda one: one.working_bytes) for _, group in groups), key=lambda one: one.time)


def with_first_request(found):
    return [replace(one, requests=one.requests[:1]) for one in found]


def test_every_field_is_stored():
    assert {field.name for field in fields(Step)} == {"requests", *steps.FIELDS}
    options = Request("\udcff<b>", 0, 0, False, 1, 0, 5, 0.5, -1.0, 1.1, 0.9, 40, 0.1)
    whole = replace(step(START, "decode"), requests=[options, Request("")])
    assert steps.from_row(steps.to_row(whole)) == whole


@settings(max_examples=25)
@given(st.integers(0, SECONDS), st.integers(1, SECONDS), st.sampled_from([1, 3, 10, 30, 200, 1000]))
def test_a_range_has_the_largest_step_of_each_phase_for_each_sample(minutes, first, length, max_samples):
    timeline = minutes.timeline(START + first, START + first + length, max_samples)
    inside = [one for one in RECORDED if START + first <= one.time <= START + first + length]
    assert with_first_request(timeline.steps) == with_first_request(largest(inside, timeline.step_seconds))


def test_only_the_largest_steps_keep_all_their_requests(minutes):
    found = minutes.timeline(START, START + 900).steps
    whole = [one for one in found if len(one.requests) > 1]
    assert len(found) == 1800 and len(whole) <= 2 * steps.WHOLE_IN_A_TIMELINE
    assert all(one in whole for one in largest(RECORDED[:1800], math.inf))


def test_a_larger_step_replaces_its_seconds_also_after_the_minute_was_sealed(folder):
    late = replace(step(START + 5, "prefill"), time=START + 5.99, working_bytes=9 * GIB)
    with Store.open(folder) as store:
        record(store, START, START + 200, probed=True)
        store.write(Batch(steps=[late]))
        for max_samples in (1000, 1):
            assert late in store.timeline(START, START + 200, max_samples).steps
        assert len(store.timeline(START + 5, START + 5.999).steps) == 2


def test_seconds_without_the_probe_add_nothing_to_a_merged_sample(folder):
    with Store.open(folder) as store:
        probed = [Sample(START + second, "decode", prefill_seconds=0.1, decode_seconds=0.7) for second in range(3)]
        store.write(Batch(samples=[*probed, Sample(START + 3, "decode"), Sample(START + 15, "decode")]))
        merged = store.timeline(START, START + 19, max_samples=2).samples
    assert [(one.prefill_seconds, one.decode_seconds) for one in merged] == [(0.3, 2.1), (None, None)]


def test_a_long_range_keeps_the_peak_of_a_large_step_that_moved_nothing(folder):
    peak = Peak(START + 100.25, "gpu", "prefill", "high", 0, busy(0, 1).peaks[0].uuid, GIB, 0, working_bytes=4 * GIB)
    with Store.open(folder) as store:
        store.write(Batch(peaks=[peak]))
        record(store, START, START + 300)
        record(store, START + 86400, START + 86460)
        assert peak in store.timeline(0, math.inf).peaks


def test_each_seconds_steps_give_way_before_samples_and_each_minutes_largest_stay(folder):
    with Store.open(folder, retention_bytes=3 * MIB // 2) as store:
        record(store, START, START + 3600, probed=True, peak_every=100)
        assert folder_bytes(folder) <= 3 * MIB // 2
        oldest = store.timeline(START, START + 119.999)
        assert len(oldest.samples) == 120 and oldest.steps == largest(RECORDED[:240], 60)
        assert len(store.timeline(START + 3540, START + 3600).steps) == 120


def test_steps_expire_and_a_report_keeps_its_own(folder):
    with Store.open(folder, retention_seconds=600) as store:
        record(store, START, START + 100, probed=True)
        report = PostMortem(reports.incident(), store.timeline(START, START + 100))
        store.write(Batch(reports=[report]))
        store.prune(START + 1200)
        assert [store.timeline(START, START + 1200, most).steps for most in (1, 1000)] == [[], []]
        assert store.report(report.incident.id) == report and len(report.timeline.steps) == 200


def test_steps_are_held_while_the_disk_refuses(folder):
    with Store.open(folder) as store, refusing_writes():
        record(store, START, START + 180, probed=True)
        assert not store.state().writable and len(store.timeline(START, START + 180).steps) == 360
    with Store.open(folder) as store:
        assert len(store.timeline(START, START + 180).steps) == 360
