"""Which of the probe's simulated steps are peaks, and how they join NVML's rises."""

import random

import pytest

from oomwatch.records.units import GIB, MIB
from oomwatch.tracking.unusual_steps import UnusualSteps
from tests.support.probed import Probed, reading, steps

BASE = 20 * GIB


def busy():
    return Probed().serve().work(5)


def served_peaks(server):
    peaks = [peak for peak in server.peaks() if peak.phase != "load"]
    return [(peak.phase, peak.confidence, (peak.working_bytes or 0) // MIB, peak.rise_bytes // MIB) for peak in peaks]


def test_each_burst_is_a_peak_though_nvml_stands_still():
    server = busy()
    for mib, kind in ((4000, "logprobs"), (2900, "logprobs"), (1200, "decode"), (1000, "prefill")):
        server.work(1, mib, kind).work(5)
    phases = [("prefill", 4000), ("prefill", 2900), ("decode", 1200), ("prefill", 1000)]
    assert served_peaks(server) == [(phase, "high", mib, 0) for phase, mib in phases]
    assert server.peaks()[-1].used_bytes == BASE


def test_a_long_burst_is_one_peak():
    assert len(served_peaks(busy().work(30, 1200, "decode").work(5))) == 1


def test_a_burst_that_climbs_is_one_peak_at_its_top():
    server = busy()
    for mib in (100, 400, 800, 1200, 1250):
        server.work(1, mib, "decode")
    assert served_peaks(server.work(5)) == [("decode", "high", 1250, 0)]


@pytest.mark.parametrize("seconds", [0.05, 3, 20])
def test_a_step_and_its_rise_are_one_peak(seconds):
    server = busy()
    began = server.time + 0.25
    server.use(BASE + GIB).second(int(seconds) + 1, running=16, prompt_tokens=5000, generation_tokens=900)
    step = reading(began, 1100, "decode", seconds=seconds)
    server.observe(steps(server.time, step, seconds=server.time - began)).work(20)
    (peak,) = served_peaks(server)
    # A rise can be revised only for 15 s.
    assert peak == ("decode", "high", 1100, 1024) if seconds < 15 else peak[3] == 1024


def test_a_rise_goes_to_the_step_that_ran_just_then():
    server = busy()
    began = server.time
    server.use(BASE + GIB, after=0.8).second()
    server.observe(steps(server.time, reading(began + 0.1, 4000), reading(began + 0.78, 1000, "decode"))).work(5)
    assert served_peaks(server) == [("prefill", "high", 4000, 0), ("decode", "high", 1000, 1024)]
    assert server.snapshot().gpus[0].rise_bytes["decode"] == GIB


def test_a_neighbours_rise_is_not_the_steps():
    server = busy().use(other=GIB, after=0.52).work(1, 1100).work(5)
    assert sorted((peak.owner, peak.working_bytes) for peak in server.peaks() if peak.phase != "load") == [
        ("neighbour", None),
        ("vllm", 1100 * MIB),
    ]


def test_a_small_step_does_not_explain_a_large_rise():
    ((_, confidence, working, _),) = served_peaks(busy().use(BASE + GIB, after=0.5).work(5))
    assert confidence != "high" and not working


@pytest.mark.parametrize(
    "size",
    [
        pytest.param(lambda chance, second: 1500, id="always large"),
        pytest.param(lambda chance, second: chance.uniform(0, 2000), id="any size"),
        pytest.param(lambda chance, second: chance.lognormvariate(5.5, 1), id="a long tail"),
        pytest.param(lambda chance, second: 20 if second % 15 else 1500, id="a long prompt every 15 s"),
    ],
)
def test_steady_work_is_no_flood_and_hides_no_larger_burst(size):
    finder, chance = UnusualSteps(), random.Random(1)
    unusual = [finder.add(reading(second, int(size(chance, second)))) for second in range(3600)]
    assert sum(unusual) < 45
    assert finder.add(reading(3600, 9000))
