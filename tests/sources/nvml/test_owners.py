import pytest

from oomwatch.records.units import GIB, MIB
from tests.support.gpus import NOT_SUPPORTED, FakeGpus
from tests.support.proc import SPAWNED, FakeProc, serve


def owners(gpu):
    return {process.pid: process.owner for process in gpu.processes}


def split(gpu):
    return gpu.vllm_bytes, gpu.other_bytes, gpu.unattributed_bytes


def test_use_is_split_and_neighbours_are_named_without_their_arguments(watch):
    gpus, probe, proc = watch()
    gpus.use(10 * GIB)
    gpus.use(10 * GIB, kind="graphics")
    gpus.use(GIB, pid=proc.add(200, ["/usr/bin/python3", "-u", "/home/me/train.py", "--token", "hunter2"]), kind="mps")
    gpus.use(300 * MIB, pid=proc.add(201, ["/usr/lib/xorg/Xorg", "vt1"]), kind="graphics")
    (gpu,) = probe.survey().gpus
    assert split(gpu)[:2] == (10 * GIB, GIB + 300 * MIB)
    assert sorted(process.name for process in gpu.processes) == ["VLLM::EngineCore", "Xorg", "python3 train.py"]


def test_a_long_process_list_is_read_whole(watch):
    gpus, probe, _ = watch()
    for pid in range(5000, 5100):
        gpus.use(MIB, pid=pid)
    assert len(probe.survey().gpus[0].processes) == 100


def test_only_a_worker_whose_server_is_gone_is_a_leftover(watch):
    gpus, probe, proc = watch()
    proc.add(200, ["VLLM::EngineCore"], parent=1, age=600)
    proc.add(201, ["VLLM::Worker_TP0"], parent=200, age=600)
    proc.add_vllm(300, "--port", 8001, workers=1)
    proc.add(400, ["python", "app.py"])
    proc.add(401, ["VLLM::EngineCore"], parent=400)
    proc.add(500, ["/opt/ray/raylet"])
    proc.add(501, ["ray::RayWorkerWrapper"], parent=500)
    proc.add(601, ["VLLM::EngineCore"], parent=0)
    for pid in (101, 201, 302, 401, 501, 601):
        gpus.use(GIB, pid=pid)
    (gpu,) = probe.survey().gpus
    assert owners(gpu) == {101: "vllm", 201: "leftover", 302: "other", 401: "other", 501: "unknown", 601: "unknown"}
    assert split(gpu) == (GIB, 3 * GIB, 2 * GIB)
    assert [each.pid for each in gpu.processes if each.other_server] == [302, 401]


def test_an_engine_becomes_a_leftover_a_while_after_its_server_or_when_the_next_starts(watch, tmp_path):
    proc = FakeProc(tmp_path)
    proc.add(100, serve(), age=60)
    proc.add(101, SPAWNED, parent=100, age=50)
    gpus, probe, _ = watch(proc=proc)
    gpus.use(GIB)
    probe.survey()
    proc.end(100)
    assert owners(probe.survey().gpus[0]) == {101: "vllm"}
    assert owners(probe.step(6).gpus[0]) == {101: "leftover"}
    proc.add_vllm(300)
    gpus.use(GIB, pid=301)
    assert owners(probe.survey().gpus[0]) == {101: "leftover", 301: "vllm"}


def test_host_pids_are_never_taken_for_a_neighbour(watch, tmp_path):
    proc = FakeProc(tmp_path, host_pids=False)
    proc.add_vllm(100)
    proc.add(7000, ["bash"])
    gpus, probe, _ = watch(2, proc=proc)
    gpus.use(20 * GIB, gpu=1, pid=54321)
    gpus.use(GIB, gpu=1, pid=7000)
    step = probe.survey()
    assert owners(step.gpus[1]) == {54321: "unknown", 7000: "unknown"}
    assert split(step.gpus[1]) == (None, None, None) and "can't be recognised" in step.gpus[1].note
    assert step.watched == [0, 1]


def test_translated_pids_are_trusted_and_omitted_processes_are_unattributed(watch, tmp_path):
    proc = FakeProc(tmp_path, host_pids=False)
    proc.add_vllm(100)
    gpus, probe, _ = watch(proc=proc)
    gpus.hide(3 * GIB)
    assert split(probe.survey().gpus[0]) == (None, None, None)
    gpus.use(GIB, pid=proc.add(200, ["python", "train.py"]))
    proc.open_file(200, "/dev/nvidiactl")
    assert split(probe.survey().gpus[0]) == (None, GIB, 3 * GIB)
    gpus.use(GIB, pid=proc.add(201, ["python", "unreadable.py"]))
    gpus.use(10 * GIB)
    assert split(probe.survey().gpus[0]) == (10 * GIB, 2 * GIB, 3 * GIB)


def test_a_thread_stands_for_its_process_and_its_zero_is_no_figure(watch):
    gpus, probe, proc = watch()
    proc.write(102, "status", "Name:\tx\nTgid:\t101\n")
    gpus.use(None, pid=102)
    gpus.hide(10 * GIB)
    (gpu,) = probe.survey().gpus
    assert owners(gpu) == {101: "vllm"} and split(gpu) == (None, None, None) and "no figure" in gpu.note


def test_a_driver_that_lists_no_processes(watch):
    gpus, probe, _ = watch()
    gpus.use(GIB)
    gpus.fail(NOT_SUPPORTED, "nvmlDeviceGetComputeRunningProcesses")
    step = probe.survey()
    assert (step.gpus[0].used_bytes, split(step.gpus[0]), step.trouble) == (GIB, (None, None, None), None)


def test_another_pods_vllm_is_a_neighbour_and_its_gpu_is_not_ours(watch, tmp_path):
    proc = FakeProc(tmp_path)
    proc.add_vllm(300, network="theirs", age=600)
    gpus, probe, _ = watch(3, proc=proc, pid=None, env={"KUBERNETES_SERVICE_HOST": "127.0.0.1"})
    gpus.use(20 * GIB, gpu=0, pid=301)
    before = probe.survey()
    assert owners(before.gpus[0]) == {301: "other"} and before.watched == [1, 2]
    proc.add_vllm(100)
    gpus.use(GIB, gpu=2)
    assert probe.survey().watched == [2]


@pytest.mark.parametrize(
    ("env", "mounts", "watched"),
    [
        ({"NVIDIA_VISIBLE_DEVICES": FakeGpus.uuid(2)}, 2, [2]),
        ({"CUDA_VISIBLE_DEVICES": "1,2"}, 1, [1, 2]),
        ({"CUDA_VISIBLE_DEVICES": "0"}, 2, [0, 1, 2]),
    ],
    ids=["uuid", "numbers in our container", "numbers in another"],
)
def test_the_environment_narrows_the_gpus_only_where_it_is_certain(watch, tmp_path, env, mounts, watched):
    proc = FakeProc(tmp_path, host_pids=False)
    proc.add_vllm(100, env=env, mounts=mounts)
    _, probe, _ = watch(3, proc=proc)
    assert probe.survey().watched == watched
