"""Two simulated servers on one GPU of 80 GiB. The second is listed by the driver, or hidden in another container."""

import pytest

from oomwatch.records.machine import GpuProcess, GpuState, HostState, Workload
from oomwatch.records.units import GIB, MIB
from oomwatch.tracking.forecasts import Forecaster

ARRIVES = 600


def warned(neighbour, seen_as, own=36 * GIB, seconds=3000):
    """Every kind of warning that holds at any time, and those that hold at the end."""
    forecaster, ever = Forecaster(), set()
    for now in range(0, seconds, 5):
        size = int(neighbour(now - ARRIVES)) if now >= ARRIVES else 0
        listed = [] if seen_as == "hidden" else [GpuProcess(7, "other", None, size, other_server=seen_as == "vllm")]
        other, hidden = (size, 0) if listed else (0, size)
        gpus = [GpuState(0, "GPU-0", None, 80 * GIB, own + size, own, other, hidden, processes=listed)]
        forecaster.add(now, now, gpus, HostState(), Workload(8), {})
        last = {warning.kind for warning in forecaster.warnings(now, gpus, generating=True)}
        ever |= last
    return ever, last


def start(seconds):
    """Six even steps, and then the stairs of its first requests."""
    return lambda t: min(6, 1 + t * 5 // seconds) * 5.5 * GIB + min(3, max(0, t - seconds) // 120) * 300 * MIB


@pytest.mark.parametrize("seen_as", ["vllm", "hidden"])
@pytest.mark.parametrize("seconds", [60, 300, 600])
def test_a_second_server_that_starts_in_the_room_left_for_it_warns_of_nothing(seen_as, seconds):
    assert warned(start(seconds), seen_as) == (set(), set())


@pytest.mark.parametrize("seen_as", ["vllm", "hidden", "program"])
def test_one_that_goes_on_growing_is_a_growing_neighbour_and_no_leak_of_the_watched_server(seen_as):
    assert warned(lambda t: 20 * GIB + t * 2 * MIB, seen_as) == ({"neighbour_growing"}, {"neighbour_growing"})


@pytest.mark.parametrize(("seen_as", "own"), [("program", 36), ("vllm", 72), ("hidden", 72)])
def test_another_program_or_any_neighbour_without_room_is_noticed_within_two_minutes(seen_as, own):
    _, last = warned(lambda t: 2 * GIB + t * 20 * MIB, seen_as, own * GIB, seconds=ARRIVES + 120)
    assert last == {"neighbour_growing"}
