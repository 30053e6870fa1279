"""The stand-in libraries and the plugin, built for the newest vLLM and used as its PyTorch uses them."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest

from oomwatch.engine.cards import CARDS
from oomwatch.records.units import GIB, MIB
from tests.support import real_vllm
from tests.support.install_vllm import NEWEST, home

pytestmark = pytest.mark.vllm

CARD = CARDS["H100"]
GPUSIM = [sys.executable, "-m", "oomwatch.gpusim", "--card", "h100", "--python", home(NEWEST) / "bin/python"]
READ_NVML = """
import json, pynvml as n
n.nvmlInit()
gpu = n.nvmlDeviceGetHandleByIndex(1)
memory = n.nvmlDeviceGetMemoryInfo(gpu, n.nvmlMemory_v2)
print(json.dumps([memory.total, memory.used, [p.usedGpuMemory for p in n.nvmlDeviceGetComputeRunningProcesses(gpu)]]))
"""


def python(code, *options):
    return subprocess.run(
        [*GPUSIM, *options, "--", "python", "-c", textwrap.dedent(code)], capture_output=True, text=True
    )


def test_processes_share_a_gpu_and_nvml_sees_them_until_they_end():
    def nvml():
        return json.loads(subprocess.check_output([sys.executable, "-c", READ_NVML], env=environment))

    with real_vllm.machine(NEWEST, CARD, count=2) as environment:
        by_uuid = {**environment, "CUDA_VISIBLE_DEVICES": "GPU-00000000-0000-4000-8000-000000000001"}
        with real_vllm.neighbour(environment) as first, real_vllm.neighbour(by_uuid) as second:
            assert first(50 * GIB, gpu=1)
            assert not second(50 * GIB)
            assert second(1)
            total, used, processes = nvml()
        assert nvml()[1:] == [0, []]
    # A real H100 shows 81,559 MiB, and its first process 0.51 GiB.
    assert abs(total - 81559 * MIB) <= MIB
    assert sorted(processes) == [524 * MIB, 50 * GIB + 522 * MIB]
    assert used == sum(processes)


def test_pytorch_gets_no_stale_bytes_real_sizes_and_a_real_out_of_memory_error():
    done = python("""
        import torch, oomwatch_gpusim
        oomwatch_gpusim.install()
        old = torch.tensor([2**40] * 64, device="cuda")
        address = old.data_ptr()
        del old
        result = torch.arange(64, device="cuda")
        assert result.data_ptr() == address and result.tolist() == [0] * 64

        ids = torch.tensor([3, -1, 3, 7], device="cuda")
        assert [part.tolist() for part in ids.unique(return_counts=True)] == [[-1, 3, 7], [1, 2, 1]]
        assert ids[torch.tensor([True, False, True, True], device="cuda")].shape == (3,)
        assert ids.repeat_interleave(torch.tensor([1, 2, 3, 4], device="cuda")).shape == (10,)
        assert ids.repeat_interleave(result[:4], output_size=9).shape == (9,)
        starts = torch.tensor([0, 100, 300], device="cuda")
        assert ((starts[1:] - starts[:-1] + 63) // 64).tolist() == [2, 4]
        assert torch.cuda.max_memory_allocated() < 2**20

        matrix = torch.empty(8192, 8192, dtype=torch.bfloat16, device="cuda")
        matrix @ matrix
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            product = matrix @ matrix @ matrix
        graph.replay()
        try:
            torch.empty(79 * 2**30, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError as error:
            print(error)
    """)
    assert done.returncode == 0, done.stderr
    assert "Tried to allocate 79.00 GiB. GPU 0 has a total capacity of 79.19 GiB" in done.stdout
    assert "in private pools" in done.stdout


@pytest.mark.parametrize(
    ("library", "call"),
    [
        (None, "cudaMallocManaged"),
        (None, "cublasZgemm_v2"),
        (None, "ncclCommSplit"),
        ("libcuda.so.1", "cuMemAllocManaged"),
    ],
)
def test_a_call_that_is_not_simulated_fails_and_voids_a_run_that_ignores_it(library, call):
    done = python(f"import ctypes; print(ctypes.CDLL({library!r}).{call}())")
    assert int(done.stdout) != 0
    assert done.returncode == 3
    assert done.stderr.endswith(f"this run proves nothing: {call} is not simulated\n")


def test_a_size_that_depends_on_values_that_were_not_kept_voids_the_run():
    done = python("import torch, oomwatch_gpusim as p; p.install(); torch.ones(2**21, device='cuda').nonzero()")
    assert done.returncode == 3
    assert "nonzero" in done.stderr.splitlines()[-1]


def test_a_host_without_address_space_is_not_taken_for_a_full_gpu():
    done = python("""
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
        ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(2**33))
    """)
    assert done.returncode == 3
    assert "address space" in done.stderr


def test_an_unsimulated_nccl_call_does_not_speak_of_memory():
    done = python(
        "import ctypes as c; p = c.CDLL(None); p.ncclCommSplit(); p.ncclGetLastError.restype = c.c_char_p; print(p.ncclGetLastError())"
    )
    assert done.stdout == "b''\n"


def test_the_shells_choice_of_real_gpus_does_not_hide_the_simulated_one(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert python("import ctypes; print(ctypes.CDLL(None).cudaSetDevice(0))").stdout == "0\n"


def test_a_server_for_every_address_gets_loopback():
    done = python("import socket; s = socket.socket(); s.bind(('', 0)); print(s.getsockname()[0])")
    assert done.stdout == "127.0.0.1\n"


def test_the_commands_status_and_signals_pass_through():
    assert python("raise SystemExit(7)").returncode == 7
    with subprocess.Popen([*GPUSIM, "--", "sh", "-c", "echo; exec sleep 60"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
