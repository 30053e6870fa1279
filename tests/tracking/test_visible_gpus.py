import pytest

from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.units import GIB
from oomwatch.tracking.visible_gpus import usable_gpus


def machine(*used_gib, watched=None):
    return [
        GpuState(index, f"GPU-{index}abc", None, 80 * GIB, used and used * GIB, watched=watched in (None, index))
        for index, used in enumerate(used_gib)
    ]


@pytest.mark.parametrize(
    ("gpus", "env", "usable"),
    [
        ([], {}, None),
        ([], {"CUDA_VISIBLE_DEVICES": "$GPUS"}, None),
        ([], {"CUDA_VISIBLE_DEVICES": "2,3,5"}, 3),
        (machine(75), {}, 1),
        (machine(75, 1, 40, None), {}, 2),
        (machine(0, 75, 0, watched=1), {}, 3),
        (machine(75, 0, 0, 0), {"CUDA_VISIBLE_DEVICES": "0"}, 1),
        (machine(0, 0, 75, 60), {"CUDA_VISIBLE_DEVICES": "2,3,0"}, 2),
        (machine(0, 0, 75, 60), {"CUDA_VISIBLE_DEVICES": "GPU-2a,GPU-3a"}, 1),
        (machine(0, 0, 75, 60), {"NVIDIA_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "0,1"}, 1),
        (machine(75, 60), {"NVIDIA_VISIBLE_DEVICES": "2,3"}, 1),
        (machine(75, 0), {"NVIDIA_VISIBLE_DEVICES": "all"}, 2),
    ],
)
def test_usable_gpus_are_its_own_and_the_idle_ones_that_it_sees(gpus, env, usable):
    assert usable_gpus(Launch(env=env), gpus) == usable


def test_every_gpu_of_a_parallel_launch_is_its_own():
    assert usable_gpus(Launch(flags={"--tensor-parallel-size": "2"}), machine(75, 75, 75, 0)) == 3
