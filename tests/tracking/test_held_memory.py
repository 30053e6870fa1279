"""A simulated leak with the probe, beside what only looks like one."""

import pytest

from oomwatch.records.units import GIB, MIB
from tests.support.probed import RESIDENT, Probed

RESERVED, USED = RESIDENT + 2 * GIB, RESIDENT + 3 * GIB


def grown(resident=lambda t: 0, reserved=lambda t: 0, outside=lambda t: 0, kind="prefill", nvml=True):
    server = Probed().serve(used=USED)
    for second in range(480):
        server.vllm_bytes = USED + reserved(second) + outside(second) if nvml else None
        server.work(kind=kind, resident_bytes=RESIDENT + resident(second), reserved_bytes=RESERVED + reserved(second))
    return server


def creeps(server):
    return [warning for warning in server.snapshot().warnings if warning.kind == "gpu_creep"]


def test_a_leak_shows_while_nvml_stands_still_and_reaches_the_case():
    server = grown(resident=lambda t: t * 2 * MIB)
    (warning,) = creeps(server)
    assert "between steps" in warning.summary
    # What NVML has free, and the cache that steps don't need.
    assert warning.seconds_to_limit == pytest.approx((3072 + 2048 - 960 - 20) / 2, rel=0.05)
    (trend,) = server.analysis._at_failure(server.analysis._server_run, server.time).trends
    assert (trend.what, trend.bytes_per_second) == ("gpu", pytest.approx(2 * MIB))


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param({"outside": lambda t: t * MIB}, id="outside PyTorch"),
        pytest.param({"resident": lambda t: t * MIB, "nvml": False}, id="without NVML"),
        pytest.param({"resident": lambda t: t * 10 * MIB, "kind": "encoder"}, id="more than an encoder cache holds"),
    ],
)
def test_a_leak_warns(shape):
    assert len(creeps(grown(**shape))) == 1


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param({"reserved": lambda t: t // 20 * 80 * MIB}, id="a cache that climbs"),
        pytest.param({"resident": lambda t: (t > 200) * 400 * MIB + (t > 400) * 200 * MIB}, id="lazy buffers"),
        pytest.param({"resident": lambda t: t * MIB, "kind": "encoder"}, id="the encoder cache"),
    ],
)
def test_what_is_no_leak_stays_quiet(shape):
    assert creeps(grown(**shape)) == []
