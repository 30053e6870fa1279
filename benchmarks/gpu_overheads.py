"""The GPU memory that the driver and NVIDIA's libraries take, outside PyTorch's allocator.

    python benchmarks/gpu_overheads.py
    python -m oomwatch.gpusim --card H100 --python PYTHON_WITH_VLLM -- python benchmarks/gpu_overheads.py

The first measures a real GPU, which nothing else may use. The second shows what the simulation charges for the same
calls. It needs only PyTorch and nvidia-ml-py.
"""

import contextlib
import os
import tempfile

import pynvml
import torch

KIB, MIB, GIB = 2**10, 2**20, 2**30
GRAPHS = 64


def read_nvml():
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0), pynvml.nvmlMemory_v2)


def outside_pytorch():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return read_nvml().used - torch.cuda.memory_reserved()


def show(what, size, unit=MIB):
    print(f"{what:<64}{size / unit:>10.1f} {'MiB' if unit == MIB else 'KiB'}", flush=True)


@contextlib.contextmanager
def measured(what, count=1):
    before = outside_pytorch()
    yield
    show(what, (outside_pytorch() - before) / count, MIB if count == 1 else KIB)


def measure_libraries():
    with measured("The CUDA context"):
        total = torch.cuda.mem_get_info()[1]
    show("The total that CUDA reports", total)
    with measured("The first kernel"):
        matrix = torch.ones(512, 4096, dtype=torch.bfloat16, device="cuda")
    weight, allocated = matrix.repeat(8, 1), torch.cuda.memory_allocated()
    with measured("cuBLAS, with its first product"):
        torch.nn.functional.linear(matrix, weight)
    show("Its workspace, inside PyTorch", torch.cuda.memory_allocated() - allocated)
    with measured("A product with a bias, and products of other sizes"):
        for rows in (1, 8, 64, 512):
            torch.nn.functional.linear(matrix[:rows], weight, weight[0])
    with measured("A sampler's kernels"):
        scores = torch.ones(256, 152_064, device="cuda")
        scores.sort().values.softmax(-1).cumsum(-1).log_softmax(-1).topk(20)
        scores.exponential_().argmax(-1)
    return matrix, weight


def measure_nccl():
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        with measured("NCCL with one rank, not used"):
            torch.distributed.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
        with measured("Its first collective"):
            torch.distributed.all_reduce(torch.ones(8, device="cuda"))
        with measured("A second communicator"):
            torch.distributed.all_reduce(torch.ones(8, device="cuda"), group=torch.distributed.new_group([0]))
        torch.distributed.destroy_process_group()


def measure_graphs(kernels):
    pool, kept = torch.cuda.graph_pool_handle(), []

    def capture(kernel, nodes):
        kept.append(torch.cuda.CUDAGraph())
        kept[-1].capture_begin(pool)
        for _ in range(nodes):
            kernel()
        kept[-1].capture_end()
        kept[-1].replay()

    with torch.cuda.stream(torch.cuda.Stream()):
        for name, kernel in kernels.items():
            kernel()
            with measured(f"The first graph of {name}"):
                capture(kernel, 1)
            for nodes in (1, 10, 100, 400):
                with measured(f"Each further graph of {nodes} {name}", GRAPHS):
                    for _ in range(GRAPHS):
                        capture(kernel, nodes)


def measure_filling():
    held = []
    torch.cuda.empty_cache()
    with measured("Beyond their own size, 100 allocations of 22 MiB"):
        held += [torch.empty(22 * MIB, dtype=torch.uint8, device="cuda") for _ in range(100)]
    with measured("Beyond their own size, allocations that fill the GPU"):
        for size in (GIB, 32 * MIB, MIB):
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    show("Free when 2 MiB more are refused", torch.cuda.mem_get_info()[0])


def main():
    pynvml.nvmlInit()
    name = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
    print(f"{name}, driver {pynvml.nvmlSystemGetDriverVersion()}, PyTorch {torch.__version__}")
    empty = read_nvml()
    show("The total that NVML reports", empty.total)
    show("The driver's reserve", empty.reserved)
    show("Used before any process", empty.used)
    matrix, weight = measure_libraries()
    measure_nccl()
    rows = matrix[:8]
    measure_graphs({"additions": lambda: rows.add_(1), "products": lambda: torch.nn.functional.linear(rows, weight)})
    measure_filling()


if __name__ == "__main__":
    main()
