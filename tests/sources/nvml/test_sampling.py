import subprocess
import sys

import pytest

from oomwatch.records.errors import UserError
from oomwatch.records.observation import GpuSurvey, GpuUse, Xid
from oomwatch.records.units import GIB, MIB
from oomwatch.sources.local import local_runners
from tests.support.gpus import DRIVER_MISMATCH, NO_PERMISSION, NOT_SUPPORTED, FakeGpus


def uses(step):
    return [(use.uuid, use.used_bytes) for use in step.all(GpuUse)]


def test_a_survey_leaves_out_the_drivers_reserve_and_use_is_sent_only_on_change(watch):
    gpus, probe, _ = watch()
    gpus.use(10 * GIB)
    first = probe.survey()
    (gpu,) = first.gpus
    assert (gpu.uuid, gpu.name, gpu.utilization) == (gpus.uuid(0), "NVIDIA A10", 0.5)
    assert (gpu.total_bytes, gpu.used_bytes) == (24 * GIB - 400 * MIB, 10 * GIB)
    assert first.all(GpuSurvey)[0].driver == "580.65.06"

    quiet = probe.sample()
    assert (quiet.observations, quiet.trouble, quiet.delay) == ([], None, pytest.approx(0.02))
    gpus.use(10 * GIB + 2 * MIB)
    small = probe.sample()
    assert uses(small) == [(gpus.uuid(0), 10 * GIB + 2 * MIB)]
    assert not small.all(GpuSurvey) and small.rises == 0


def test_a_rise_is_surveyed_at_once_and_the_next_after_a_pause(watch):
    gpus, probe, proc = watch()
    gpus.use(10 * GIB)
    probe.survey()
    gpus.use(GIB, pid=proc.add(200, ["python", "train.py"]))
    risen = probe.sample()
    assert (risen.gpus[0].vllm_bytes, risen.gpus[0].other_bytes, risen.rises) == (10 * GIB, GIB, 1)

    gpus.use(11 * GIB)
    soon = probe.sample()
    assert uses(soon) == [(gpus.uuid(0), 12 * GIB)] and not soon.all(GpuSurvey)
    assert probe.step(0.25).gpus[0].vllm_bytes == 11 * GIB


def test_small_steps_add_up_to_a_rise(watch):
    gpus, probe, _ = watch()
    gpus.use(GIB)
    probe.survey()
    rises = []
    for step in range(1, 5):
        gpus.use(GIB + step * 20 * MIB)
        rises.append(probe.sample().rises)
    assert rises == [0, 0, 0, 1]


def test_all_gpus_are_watched_until_vllms_are_known_and_those_after_its_exit(watch):
    gpus, probe, proc = watch(3)
    assert probe.survey().watched == [0, 1, 2]
    gpus.use(GIB, gpu=1)
    assert probe.sample().watched == [1]
    gpus.use(GIB, gpu=0, pid=proc.add(200, ["python", "train.py"]))
    assert probe.sample().observations == []
    assert probe.survey().gpus[0].other_bytes == GIB

    proc.end(101, 100)
    gpus.use(0)
    assert probe.survey().watched == [1]
    proc.add_vllm(300, age=-1)
    gpus.use(GIB, gpu=2, pid=301)
    assert probe.survey().watched == [2]


@pytest.mark.parametrize(
    ("ids", "watched"), [(["0,2"], [0, 2]), ([FakeGpus.uuid(2).upper()], [2])], ids=["indexes", "uuid"]
)
def test_the_gpu_option_wins(watch, ids, watched):
    gpus, probe, _ = watch(3, gpu_ids=ids)
    gpus.use(GIB, gpu=1)
    assert probe.survey().watched == watched
    gpus.lose(1)
    assert probe.survey().trouble is None


def test_a_gpu_that_is_not_there_is_named_and_a_malformed_one_refused(watch):
    _, probe, _ = watch(2, gpu_ids=["7"])
    assert probe.survey().trouble[:2] == ("down", "NVML shows no readable GPU 7")
    with pytest.raises(UserError, match="'cuda:0' is neither"):
        local_runners(vllm_url="127.0.0.1:1", pid=None, gpus=["cuda:0"], clock=float, emit=print)


def test_a_lost_gpu_does_not_stop_the_others_and_is_taken_back(watch):
    gpus, probe, _ = watch(2)
    gpus.use(GIB)
    probe.survey()
    gpus.lose(0)
    lost = probe.survey()
    assert lost.trouble[:2] == ("down", "GPU 0: GPU is lost")
    assert [(gpu.uuid, gpu.used_bytes) for gpu in lost.gpus] == [(gpus.uuid(0), None), (gpus.uuid(1), GIB)]
    assert "lost" in lost.gpus[0].note

    probe.step(3)
    gpus.use(GIB + MIB)
    meanwhile = probe.sample()
    assert uses(meanwhile) == [(gpus.uuid(1), GIB + MIB)] and meanwhile.delay == pytest.approx(0.02)
    gpus.recover()
    back = probe.survey()
    assert back.trouble is None and [gpu.used_bytes for gpu in back.gpus] == [GIB + MIB] * 2


def test_a_gpu_that_was_lost_before_the_start_is_found_later(watch):
    gpus, probe, _ = watch(2)
    gpus.lose(0)
    assert probe.survey().trouble[1] == "GPU 0: GPU is lost"
    gpus.recover()
    assert probe.step(3).watched == [0, 1]


def test_a_driver_mismatch_is_explained_at_the_start_and_later(watch):
    gpus, probe, _ = watch()
    for _ in range(2):
        gpus.fail(DRIVER_MISMATCH)
        broken = probe.step(3)
        assert broken.trouble[:2] == ("down", "NVML: Driver/library version mismatch") and "reboot" in broken.trouble[2]
        gpus.recover()
        back = probe.step(3)
        assert back.trouble is None and back.gpus[0].used_bytes == 0


def test_a_container_without_gpus_is_off_rather_than_down(watch):
    _, probe, _ = watch(0)
    assert probe.survey().trouble[:2] == ("off", "NVML shows no GPU")


def test_each_xid_is_sent_once(watch):
    gpus, probe, _ = watch(2)
    probe.survey()
    gpus.xid(31, gpu=1)
    gpus.xid(79, gpu=0)
    gpus.lose(0)
    assert [(xid.uuid, xid.code) for xid in probe.survey().all(Xid)] == [(gpus.uuid(1), 31), (gpus.uuid(0), 79)]
    assert probe.survey().all(Xid) == []


def test_mig_devices_stand_for_their_gpu(watch):
    gpus, probe, _ = watch()
    _, second = gpus.partition(0, 5 * GIB, 10 * GIB)
    gpus.use(4 * GIB, gpu=second)
    step = probe.survey()
    figures = [(gpu.gpu, gpu.uuid[:3], gpu.total_bytes, gpu.used_bytes, gpu.watched) for gpu in step.gpus]
    assert figures == [(0, "MIG", 5 * GIB, 0, False), (0, "MIG", 10 * GIB, 4 * GIB, True)]
    assert step.trouble is None and step.gpus[1].utilization is None


@pytest.mark.parametrize("function", ["nvmlDeviceGetMigDeviceHandleByIndex", "nvmlDeviceGetMaxMigDeviceCount"])
def test_a_split_gpu_whose_devices_are_hidden_is_down_with_no_figure_until_they_show(watch, function):
    gpus, probe, _ = watch()
    gpus.use(4 * GIB, gpu=gpus.partition(0, 10 * GIB)[0])
    gpus.fail(NO_PERMISSION, function)
    step = probe.survey()
    state, reason, remedy = step.trouble
    assert (state, step.gpus[0].total_bytes) == ("down", None)
    assert "GPU 0: this GPU is in MIG mode" in reason and "oomwatch run" in remedy
    gpus.recover()
    step = probe.step(3)
    assert (step.trouble, step.gpus[0].used_bytes) == (None, 4 * GIB)


@pytest.mark.parametrize(("gpu_ids", "is_up"), [((), True), (["0"], True), (["1"], False), (["0,1"], False)])
def test_hidden_mig_devices_matter_only_on_a_gpu_that_is_watched(watch, gpu_ids, is_up):
    gpus, probe, _ = watch(2, gpu_ids=gpu_ids)
    gpus.partition(1, 10 * GIB)
    gpus.fail(NO_PERMISSION, "nvmlDeviceGetMigDeviceHandleByIndex")
    assert (probe.survey().trouble is None) == is_up
    gpus.use(4 * GIB, gpu=0)
    assert (probe.survey().trouble is None) == is_up


def test_a_gpu_that_refuses_its_memory_is_down(watch):
    gpus, probe, _ = watch()
    gpus.fail(NO_PERMISSION, "nvmlDeviceGetMemoryInfo")
    assert probe.survey().trouble[:2] == ("down", "GPU 0: oomwatch has no permission to read this GPU's memory")


def test_a_gpu_without_a_memory_figure_still_gives_vllms_share(watch):
    gpus, probe, _ = watch()
    gpus.fail(NOT_SUPPORTED, "nvmlDeviceGetMemoryInfo")
    gpus.use(8 * GIB)
    step = probe.survey()
    (gpu,) = step.gpus
    assert (gpu.total_bytes, gpu.used_bytes, gpu.unattributed_bytes, gpu.vllm_bytes) == (None, None, None, 8 * GIB)
    assert "reports no memory" in gpu.note and step.trouble is None and probe.sample().observations == []


def test_a_total_of_zero_is_no_figure(watch):
    _, probe, _ = watch(total=0, reserved=0)
    assert probe.survey().gpus[0].used_bytes is None


@pytest.mark.parametrize(("driver", "reserve"), [("OLD_DRIVER", 400 * MIB), ("LONG_PROCESS_ROWS", 0)])
def test_older_drivers(watch, driver, reserve):
    gpus, probe, proc = watch(driver=driver)
    gpus.use(8 * GIB)
    gpus.use(GIB, pid=proc.add(200, ["python", "train.py"]))
    (gpu,) = probe.survey().gpus
    assert (gpu.used_bytes, gpu.vllm_bytes, gpu.other_bytes) == (9 * GIB + reserve, 8 * GIB, GIB)
    assert bool(gpu.note) == bool(reserve)


def test_slow_calls_are_made_less_often_until_they_are_quick_again(watch):
    gpus, probe, _ = watch(frozen=False)
    gpus.use(GIB)
    probe.survey()
    gpus.delay(30, "nvmlDeviceGetMemoryInfo")
    delays = [probe.step(0).delay for _ in range(5)]
    assert delays[0] < 0.02 and max(delays) > 0.1
    gpus.recover()
    assert any(probe.step(0).delay <= 0.02 for _ in range(200))


def read_once(gpus, deadline=60):
    script = (
        f"from oomwatch.sources.nvml.once import read_gpus; print([gpu.total_bytes for gpu in read_gpus({deadline})])"
    )
    done = subprocess.run([sys.executable, "-c", script], env=gpus.env, capture_output=True, text=True, timeout=120)
    return (done.stdout or done.stderr).splitlines()[-1]


def test_reading_once(tmp_path):
    gpus = FakeGpus(tmp_path, 2)
    assert read_once(gpus) == str([gpus.total_bytes] * 2)
    gpus.fail(DRIVER_MISMATCH)
    assert read_once(gpus).endswith("UserError: NVML: Driver/library version mismatch")
    gpus.hang()
    assert read_once(gpus, 0.2).endswith("UserError: NVML gave no answer in 0.2 s")
