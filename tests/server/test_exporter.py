import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from oomwatch.records.incident import Forecast
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuProcess, GpuState, HostProcess, HostState, Workload
from oomwatch.records.snapshot import GpuStatus, Snapshot
from oomwatch.records.vocabulary import CAUSES, PHASES
from oomwatch.server.exporter import MAX_LABEL_LENGTH, render_metrics
from tests.support.saved_metrics import SAVED, current_text, full_snapshot


def samples(snapshot, name=None):
    families = text_string_to_metric_families(render_metrics(snapshot).decode())
    return [one for family in families for one in family.samples if name in (None, one.name.removeprefix("oomwatch_"))]


def names(snapshot):
    return {sample.name.removeprefix("oomwatch_") for sample in samples(snapshot)}


def test_the_output_is_the_saved_copy():
    assert current_text() == SAVED.read_text(), "if that is meant: python -m tests.support.saved_metrics --write"


def test_the_manual_lists_exactly_these_metrics():
    manual = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    assert set(re.findall(r"(?m)^\| `oomwatch_(\w+)`", manual)) == names(full_snapshot())


def test_every_incident_counter_starts_at_zero():
    counters = {(*one.labels.values(), one.value) for one in samples(Snapshot(0), "incidents_total")}
    assert counters == {(cause, fatal, 0) for cause in CAUSES for fatal in ("true", "false")}


def test_unknown_figures_have_no_series():
    blind = Snapshot(0, gpus=[GpuStatus(GpuState(0))], workload=Workload(kv_usage=None), prefill_share=float("nan"))
    always = {"info", "phase", "load_stage", "restarts_total", "incidents_total", "warning", "store_writable"}
    assert names(blind) == always | {"server_info", "should_serve", "gpu_info", "gpu_xid_errors_total"}


def test_a_measured_zero_is_exported():
    [usage] = samples(Snapshot(0, workload=Workload(kv_usage=0.0)), "kv_usage_ratio")
    assert usage.value == 0


@pytest.mark.parametrize("phase", PHASES)
def test_one_phase_is_on_and_a_stage_only_during_load(phase):
    snapshot = Snapshot(0, phase, stage="weights")
    assert [one.labels["phase"] for one in samples(snapshot, "phase") if one.value] == [phase]
    assert [one.labels["stage"] for one in samples(snapshot, "load_stage") if one.value] == ["weights"] * (
        phase == "load"
    )


def test_an_incident_without_a_time_has_no_timestamp():
    snapshot = full_snapshot()
    snapshot.last_incident = replace(snapshot.last_incident, time=None)
    assert "last_incident_timestamp_seconds" not in names(snapshot)


def test_without_a_public_url_the_report_is_a_path():
    [last] = samples(replace(full_snapshot(), public_url=None), "last_incident_timestamp_seconds")
    assert last.labels["report"] == "/api/v1/incidents/a1b2c3/report?format=html"


def test_of_two_forecasts_of_a_kind_the_sooner_is_exported():
    warnings = [Forecast("gpu_creep", "", "", gpu, seconds) for gpu, seconds in enumerate((600, None, 60))]
    assert [one.value for one in samples(Snapshot(0, warnings=warnings), "warning_time_to_limit_seconds")] == [60]


def test_devices_that_share_an_index_are_told_apart_by_uuid():
    halves = [GpuStatus(GpuState(0, f"MIG-{left}", used_bytes=100 - left), headroom_bytes=left) for left in (50, 5)]
    snapshot = Snapshot(0, gpus=halves)
    assert [(one.labels, one.value) for one in samples(snapshot, "gpu_memory_headroom_bytes")] == [
        ({"gpu": "0", "uuid": "MIG-50"}, 50),
        ({"gpu": "0", "uuid": "MIG-5"}, 5),
    ]


def test_no_label_clashes_with_those_that_prometheus_gives_a_pod():
    labels = {label for sample in samples(full_snapshot()) for label in sample.labels}
    assert not labels & {"job", "instance", "namespace", "pod", "container", "endpoint", "node", "host", "workload"}


def test_processes_of_one_name_are_added_up_and_an_unknown_kind_has_no_series():
    host = HostState(processes=[HostProcess(1, "python", 30, 0), HostProcess(2, "python", 12), HostProcess(3, "vllm")])
    assert [(one.labels, one.value) for one in samples(Snapshot(0, host=host), "host_memory_process_bytes")] == [
        ({"process": "python", "kind": "anonymous"}, 42),
        ({"process": "python", "kind": "file"}, 0),
    ]


def test_a_living_neighbour_is_no_leftover():
    gpu = GpuState(0, other_bytes=9, processes=[GpuProcess(1, "other", None, 5), GpuProcess(2, "leftover", None, 4)])
    assert [one.value for one in samples(Snapshot(0, gpus=[GpuStatus(gpu)]), "gpu_memory_leftover_bytes")] == [4]


@settings(max_examples=30)
@given(st.text(st.characters()))
@example('x"} 1\noomwatch_phase{phase="down"} 1 \\')
@example("\udcff\x1b[31m\u2028" + "long" * 1000)
def test_a_name_stays_one_bounded_label(text):
    snapshot = Snapshot(0, launch=Launch(model=text))
    assert len(samples(snapshot)) == len(samples(Snapshot(0)))
    label = samples(snapshot, "info")[0].labels["model"]
    assert label.isprintable()
    assert len(label) == min(len(text), MAX_LABEL_LENGTH)
    assert all(kept == given for kept, given in zip(label, text, strict=False) if given.isprintable())
