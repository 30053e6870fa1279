from dataclasses import replace

import pytest

from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.rehearsal import LoadResult
from oomwatch.records.snapshot import GpuStatus, Snapshot
from oomwatch.records.step import Step
from oomwatch.records.timeline import GpuSample, Peak, Sample, Timeline
from oomwatch.records.units import GIB
from oomwatch.rehearsal.figures import with_figures

LOAD = LoadResult("load", "", True)


def gpu(index, used_gib):
    state = GpuState(index, total_bytes=24 * GIB, used_bytes=used_gib * GIB)
    return GpuStatus(state, resident_bytes=18 * GIB, reserved_bytes=21 * GIB)


def figures(result):
    return result.phase, result.working_bytes and result.working_bytes / GIB, result.headroom_bytes / GIB


@pytest.mark.parametrize(("version", "headroom"), [("0.19.0", 3), ("0.35.0", 2.5)])
def test_the_cache_counts_as_free_and_the_tightest_gpu_decides(version, headroom):
    steps = [Step(1, 0, "decode", 0, 8, 2 * GIB), Step(1, 1, "prefill", 8, 0, GIB)]
    after = Snapshot(2, launch=Launch(version=version), gpus=[gpu(0, 21), gpu(1, 23)])
    assert figures(with_figures(LOAD, Timeline(0, 2, steps=steps), after, after)) == ("decode", 2, headroom)


def test_without_steps_only_a_rise_that_nvml_saw_has_a_phase():
    idle = Snapshot(0, gpus=[gpu(0, 21)])
    flat = Timeline(0, 2, samples=[Sample(1, "prefill", gpus=[GpuSample(0, "", 0, 23 * GIB, 24 * GIB)])])
    risen = replace(flat, peaks=[Peak(1, "gpu", "prefill", "high", 0, used_bytes=23 * GIB)])
    assert figures(with_figures(LOAD, flat, idle, idle)) == (None, None, 1)
    assert figures(with_figures(LOAD, risen, idle, idle)) == ("prefill", 2, 1)
