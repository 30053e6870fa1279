"""Warnings for a simulated server: each beside the case that must stay quiet."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from oomwatch.records.machine import HostState, Workload
from oomwatch.records.units import GIB, MIB
from oomwatch.tracking.forecasts import Forecaster
from tests.support.analysis import Scripted

TRENDS = {"gpu_creep", "host_creep", "neighbour_growing", "kv_filling"}


def warnings_after(seconds, gpu=lambda t: 0, other=lambda t: 0, host=lambda t: 0, running=lambda t: 8):
    server = Scripted().serve(18 * GIB)
    for second in range(seconds):
        server.vllm_bytes, server.other_bytes = 18 * GIB + int(gpu(second)), int(other(second))
        server.host = replace(server.host, cgroup_used_bytes=GIB + int(host(second)), cgroup_limit_bytes=4 * GIB)
        server.second(running=running(second), generation_tokens=200)
    return {warning.kind: warning for warning in server.snapshot().warnings if warning.kind in TRENDS}


@pytest.mark.parametrize(
    ("what", "kind", "room_mib"),
    [("gpu", "gpu_creep", 6144), ("host", "host_creep", 3072), ("other", "neighbour_growing", 6144)],
)
def test_a_creep_warns_with_the_time_to_the_limit(what, kind, room_mib):
    warnings = warnings_after(480, **{what: lambda t: t * MIB})
    assert list(warnings) == [kind]
    assert warnings[kind].seconds_to_limit == pytest.approx(room_mib - 480, rel=0.05)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param({"gpu": lambda t: 4.08 * GIB}, id="steady at 92%"),
        pytest.param({"gpu": lambda t: min(t // 60, 5) * 300 * MIB}, id="a staircase that levelled off"),
        pytest.param({"gpu": lambda t: GIB * (1 - 0.993**t)}, id="a rise that slows"),
        pytest.param({"gpu": lambda t: t * MIB, "running": lambda t: 1 + t // 10}, id="growing work"),
        pytest.param({"host": lambda t: (t % 20 == 0) * t * 4 * MIB}, id="spikes"),
        pytest.param({"other": lambda t: (t > 450) * GIB}, id="a neighbour that came and stays"),
    ],
)
def test_what_is_normal_warns_of_nothing(shape):
    assert warnings_after(480, **shape) == {}


@pytest.mark.parametrize(
    ("first", "per_second", "warns"), [(0.7, 0.01, True), (0.8, 0.0001, False), (0.2, 0.02, False)]
)
def test_a_pool_about_to_fill(first, per_second, warns):
    server = Scripted().serve()
    for second in range(14):
        server.second(running=8, kv_usage=first + second * per_second, generation_tokens=2000)
    assert ("kv_filling" in [warning.kind for warning in server.snapshot().warnings]) == warns


def test_a_steady_pool_does_not_flap_and_a_real_rise_still_warns():
    forecaster, noise, warned = Forecaster(), random.Random(1), []
    steady = [0.0]
    for _ in range(6 * 3600):
        steady.append(0.95 * steady[-1] + noise.gauss(0, 0.01))
    for second, usage in enumerate([0.76 + each for each in steady] + [0.8 + 0.004 * n for n in range(45)]):
        forecaster.add(second, second, [], HostState(), Workload(8, 0, usage), {})
        warned.append(bool(forecaster.warnings(second, [], generating=True)))
    assert sum(now and not before for before, now in pairwise(warned[: len(steady)])) <= 2
    assert warned[-1]
