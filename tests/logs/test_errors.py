"""Each wording of a failure, as the only thing in a paste."""

import pytest

from oomwatch.records.failure import Allocation, Frame
from oomwatch.records.units import GIB, KIB, MIB
from tests.support.logs import CONTEXT_ERROR, failures, logged, only_failure, printed, torch_oom, traceback

WORDINGS = {
    "gpu_allocation": [
        torch_oom(),
        torch_oom().replace("CUDA out", "HIP out"),
        torch_oom().replace("CUDA out", "XPU out"),
        torch_oom()[60:],
        "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB. GPU",
        "torch.OutOfMemoryError: Allocation on device",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: HIP error: out of memory",
        "RuntimeError: CUDA driver error: out of memory",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "RuntimeError: CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`",
        "node:7:7 [0] include/alloc.h:228 NCCL WARN Cuda failure 2 'out of memory'",
        "node:7:7 [1] NCCL WARN Failed to CUDA calloc 10485760 bytes",
        "Failed: Cuda error /build/csrc/custom_all_reduce.cuh:364 'out of memory'",
        "CUDA Error: out of memory at /build/csrc/cumem_allocator.cpp:119",
        "cupy_backends.cuda.api.runtime.CUDARuntimeError: cudaErrorMemoryAllocation: out of memory",
        'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/src/c10/cuda/CUDACachingAllocator.cpp":995, please report',
        "RuntimeError: could not load the model, CUDA failed with error out of memory",
        logged("Received request a: prompt: 'hello', lora_request: None.") + "Triton Error [CUDA]: out of memory",
        "MemoryError: CUDA out of memory. Tried to allocate 4.00 GiB.",
        "ray.exceptions.RayTaskError(OutOfMemoryError): ray::Worker.load_model() (pid=3)\n" + torch_oom(),
        "RuntimeError: CUDA out of memory occurred when warming up pooler (task='embed') with 256 dummy requests.",
        "Queue aborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES: no resources. Code: 0x1008 Available Free mem : 0 MB",
        "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: out of memory",
        "RuntimeError: NCCL error: unhandled cuda error\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'",
        '{"error": "CUDA out of memory. Tried to allocate 1.00 GiB.", "code": 500}',
    ],
    "host_allocation": [
        "RuntimeError: [enforce fail at alloc_cpu.cpp:117] err == 0. DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.",
        "MemoryError",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 3.00 GiB for an array with shape (9, 9)",
        "OSError: [Errno 12] Cannot allocate memory",
        "RuntimeError: unable to mmap 9000 bytes from file <m.safetensors>: Cannot allocate memory (12)",
        "terminate called after throwing an instance of 'std::bad_alloc'",
        "memory allocation of 4096 bytes failed",
        "RuntimeError: cudaHostAlloc failed: out of memory",
        "RuntimeError: Cannot map 8.00 GiB of 2 MiB HugeTLB pages: [Errno 22] Invalid argument. Reserve the pages on the host",
        "RuntimeError: Cannot populate 8.00 GiB of ordinary pages: Bad address. The container's memory or hugetlb limit is too small.",
        "ValueError: HiSparse pinned host pool needs ~90 GiB but only 60 GiB of RAM is available.",
        "ValueError: Available memory on node 0 (3.0/16.0 GiB) on startup is less than desired CPU memory utilization (0.92, 14.72 GiB).",
    ],
    "host_oom_kill": [
        "[ 811.204311] Out of memory: Killed process 40 (python3) total-vm:900kB, anon-rss:800kB, file-rss:1kB",
        "Mar 04 10:00:00 node1 kernel: Memory cgroup out of memory: Killed process 40 (VLLM::EngineCor) total-vm:900kB",
        "[Wed Mar  4 10:00:00 2026] oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),task=pt_main_thread,pid=40,uid=0",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch. Some of the step tasks have been OOM Killed.",
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
        "(raylet) node_manager.cc:1: 10 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers crashed",
        "slurmstepd: error: Exceeded job memory limit\nslurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-04T10:00:00 ***",
        "srun: error: n1: task 0: Out Of Memory",
        "=>> PBS: job killed: mem 9000kb exceeded limit 8000kb",
        "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.",
        "chat.service: A process of this unit has been killed by the OOM killer.",
        "chat-7d9f-x2k   0/1     OOMKilled   3 (40s ago)   9m",
        '            "OOMKilled": true,',
        "    Last State:     Terminated\n      Reason:       OOMKilled\n      Exit Code:    137",
        "  lastState:\n    terminated:\n      exitCode: 137\n      reason: OOMKilled",
    ],
    "shared_memory": [
        "RuntimeError: Insufficient space in /dev/shm for the message queue: 160 MiB required, 64 MiB free.",
        "node:7:9 [0] NCCL WARN Error: failed to extend /dev/shm/nccl-abc to 9637892 bytes",
        "OSError: [Errno 28] No space left on device: '/psm_1234'",
        "OSError: [Errno 14] Pre-faulting the mapping failed with EFAULT, most likely because the memory backing it ran out.",
    ],
    "swap_space_too_large": [
        "ValueError: Too large swap space. 16.00 GiB out of the 20.00 GiB total CPU memory is allocated"
    ],
    "free_memory_check": [
        "ValueError: Free memory on device (3.0/8.0 GiB) on startup is less than desired GPU memory utilization (0.9, 7.2 GiB).",
        "ValueError: Free memory on device cuda:2 (3.0/8.0 GiB) on sta",
    ],
    "profiling_disturbed": [
        "AssertionError: Error in memory profiling. Initial free memory 7 GiB, current free memory 9 GiB."
    ],
    "no_kv_blocks": [
        "ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`",
        "ValueError: Cannot auto-fit max_model_len: not enough GPU memory available to serve even a single token.",
        "ValueError: Externally held weights on device cuda:0 (70.0/80.0 GiB) exceed the desired GPU memory utilization (0.8, 64.0 GiB).",
        "INFO 03-04 10:00:00 gpu_executor.py:122] # GPU blocks: 0, # CPU blocks: 2048",
    ],
    "context_too_long": [
        CONTEXT_ERROR,
        "ValueError: The model\u2019s max seq len (32768) is larger than the maximum number of tokens that can be stored in KV cache (9000).",
        traceback("vllm/v1/core/kv_cache_utils.py:check_enough_kv_cache_memory", ""),
    ],
    "state_cache": [
        "ValueError: max_num_seqs (1024) exceeds available Mamba cache blocks (300). Lower it to at most 300"
    ],
    "kv_pressure": ["RuntimeError: Aborted due to the lack of CPU swap space. Please increase the swap space"],
    "process_died": [
        logged("Worker proc VllmWorker-1 died unexpectedly, shutting down executor.", level="ERROR"),
        logged("Starting to load model m...")
        + "Loading safetensors checkpoint shards:  50% Completed | 1/2 [00:08<00:08,  8.00s/it]Killed",
        logged("Received request a: prompt: 'cut off") + "Killed",
        "serve.sh: line 3:  4120 Killed                  vllm serve m",
        "[1]+  Killed                  vllm serve m",
        "[1]    4120 killed     vllm serve m",
        "zsh: killed     vllm serve m",
        "srun: error: n1: task 0: Killed",
        "fish: Job 1, 'vllm' terminated by signal SIGKILL (Forced quit)",
        "  traceback : Signal 9 (SIGKILL) received by PID 4120",
        "(RayWorkerWrapper pid=9) *** SIGBUS received at time=1 on cpu 2 ***",
        "ray.exceptions.ActorDiedError: The actor died unexpectedly. (1) The process is killed by SIGKILL by OOM killer due to high memory usage.",
    ],
    "other_error": [
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 200000, Hardware limit: 101376.",
        "ImportError: libtorch_cuda.so: cannot allocate memory in static TLS block",
        "RuntimeError: NCCL error: Call to ibv_reg_mr failed with error Cannot allocate memory",
        "RuntimeError: Failed to allocate memory for batch_prefill_tmp_v with size 9 and alignment 16 in AlignedAllocator of the CUDA workspace",
        "usage: vllm [-h] [-v] {chat,complete,serve} ...\nvllm: error: unrecognized arguments: --no-such-flag",
        "vllm serve: error: argument --dtype: invalid choice: 'int3'",
        "vllm serve: error: ambiguous option: --max could match --max-loras, --max-model-len",
        "RuntimeError: CUDA error: too many resources requested for launch",
        "RuntimeError: The vLLM engine died, which may be caused by running out of memory",
        "OSError: [Errno 28] No space left on device: '/root/.cache/huggingface/blob'",
        "RuntimeError: NCCL error: Error while attaching to shared memory segment /dev/shm/nccl-abc (size 0), error: No such file",
    ],
}

HARMLESS = [
    logged("Capturing the model for CUDA graphs. If you are running out of memory, consider decreasing `gpu_memory_utilization`."),
    logged("The model has a long context length (131072). This may cause OOM errors during the profiling phase.", level="WARNING"),
    logged("This setting may cause CUDA out of memory errors.", level="WARNING"),
    logged("Possibly too large swap space. 16.00 GiB out of the 31.00 GiB total CPU memory is allocated", level="WARNING"),
    logged("# GPU blocks: 0, # CPU blocks: 0\nMaximum concurrency for 512 tokens per request: 0.00x"),
    logged("Received request a: prompt: 'it said") + "CUDA out of memory. Tried to allocate 2.00 GiB', lora: None.",
    "We get CUDA out of memory whenever the load is high",
    "[Bug]: CUDA out of memory with a small model",
    logged("No available shared memory broadcast block found in 60 seconds."),
    logged("Free memory on device (23.1/23.5 GiB) on startup. Desired GPU memory utilization is (0.9, 21.15 GiB). If OOM'ed, check"),
    "[rank0]:[W304 10:00:00.1 CUDACachingAllocator.cpp:3] memory allocation failed with OOM on device 0 while trying to allocate 9 bytes (free: 1, total: 99).",
    "[W304 10:00:00.1 CUDACachingAllocator.cpp:3] expandable_segments: memory mapping failed with OOM on device 0",
    printed("2026-03-04 10:00:00,001 - WARNING - autotuner.py:1 - flashinfer.jit: Skipping tactic 3: " + torch_oom()),
    logged("Kernel warm-up failed, falling back to the default\n" + traceback("vllm/a.py:warm", torch_oom()), level="WARNING"),
    logged("Batch failed with CUDA out of memory, retrying with half of it", level="ERROR"),
    "2026-03-04 10:00:00,001 WARNING services.py:1 -- The object store is using /tmp instead of /dev/shm because /dev/shm has only 67108864 bytes available. ray",
    "(raylet) node_manager.cc:1: 0 Workers (tasks / actors) killed due to memory pressure (OOM), 2 Workers crashed",
    "[ 811.2] Out of memory: Killed process 77 (chrome) total-vm:900kB\n[ 812.0] NVRM: loading the driver",
    '"Image": "vllm/vllm-openai",\n"OOMKilled": false,',
    logged(f"Received request cmpl-1: prompt: 'Why do I get {torch_oom()}\\nTraceback (most recent call last):', params: SamplingParams()"),
    logged("Generated response cmpl-1: output: 'RuntimeError: CUDA error: out of memory', finish_reason: stop"),
    printed("Exception ignored in: <function LLM.__del__>\n" + traceback("vllm/entrypoints/llm.py:__del__", "AttributeError: engine")),
    logged("Started") + "/usr/lib/python3.12/multiprocessing/resource_tracker.py:123: UserWarning: resource_tracker: process died unexpectedly, relaunching.",
    logged("Starting to load model m...") + traceback("multiprocessing/resource_tracker.py:main", "KeyError: '/psm_1234'"),
    "resource_tracker: There appear to be 1 leaked shared_memory objects to clean up at shutdown (vllm)",
]  # fmt: skip


@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind, texts in WORDINGS.items() for text in texts])
def test_each_wording_is_one_fatal_failure_of_its_kind(kind, text):
    failure = only_failure(f"$ vllm serve example/chat-8b\n{text}\n")
    assert (failure.kind, failure.fatal) == (kind, True)


@pytest.mark.parametrize("text", HARMLESS)
def test_harmless_mentions_are_no_failure(text):
    assert failures(text) == []


@pytest.mark.parametrize(
    ("text", "allocation"),
    [
        (
            torch_oom(gpu=3),
            Allocation(3, 448 * MIB, round(23.5 * GIB), round(210.5 * MIB), round(23.25 * GIB), [], round(22.5 * GIB), 120 * MIB, 30 * MIB),
        ),
        (
            "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 1; 16.00 GiB total capacity; 12.00 GiB already "
            "allocated; 0 bytes free; 15.00 GiB reserved in total by PyTorch)",
            Allocation(1, 2 * GIB, 16 * GIB, 0, torch_allocated_bytes=12 * GIB, torch_unallocated_bytes=3 * GIB),
        ),
        (
            "CUDA out of memory. Tried to allocate 512.00 KiB. GPU \x01 has a total capacty of 8.00 GiB of which 1.00 MiB is free. Process "
            "7 has 1.00 GiB memory in use. Process 812 has 6.00 GiB memory in use. 7.00 GiB allowed; Of the allocated memory 5.0",
            Allocation(None, 512 * KIB, 8 * GIB, MIB, listed_processes=[(7, GIB), (812, 6 * GIB)], allowed_bytes=7 * GIB),
        ),
        (
            "torch.cuda.OutOfMemoryError: Allocation on device 0 would exceed allowed memory. (out of memory)\n"
            "Currently allocated     : 6.00 GiB\nRequested               : 2.00 GiB\nDevice limit            : 8.00 GiB\n"
            "Free (according to CUDA): 0 bytes",
            Allocation(0, 2 * GIB, 8 * GIB, 0, torch_allocated_bytes=6 * GIB),
        ),
        (WORDINGS["free_memory_check"][1], Allocation(2, total_bytes=8 * GIB, free_bytes=3 * GIB)),
        ("RuntimeError: CUDA error: out of memory", None),
    ],
)  # fmt: skip
def test_the_figures_of_an_allocation(text, allocation):
    assert only_failure(text).allocation == allocation


def test_a_line_cut_anywhere_gives_no_wrong_figure():
    whole = only_failure(torch_oom()).allocation
    for end in range(45, len(torch_oom()), 3):
        cut = only_failure(torch_oom()[:end]).allocation or Allocation()
        for name in Allocation.__slots__:
            assert getattr(cut, name) in (None, getattr(whole, name)), (end, name)


@pytest.mark.parametrize(
    ("text", "figures"),
    [
        (CONTEXT_ERROR, {"kv_needed_bytes": 16 * GIB, "kv_available_bytes": 5 * GIB, "fitting_tokens": 40960}),
        (CONTEXT_ERROR.partition("960")[0], {"fitting_tokens": None}),
        (WORDINGS["context_too_long"][1], {"fitting_tokens": 9000}),
        (WORDINGS["state_cache"][0], {"state_blocks": 300}),
        (WORDINGS["swap_space_too_large"][0], {"swap_bytes": 16 * GIB, "host_limit_bytes": 20 * GIB}),
        (WORDINGS["shared_memory"][0], {"shm_needed_bytes": 160 * MIB, "shm_free_bytes": 64 * MIB}),
        (WORDINGS["shared_memory"][1], {"shm_needed_bytes": 9637892}),
        (WORDINGS["host_oom_kill"][0], {"host_used_bytes": 800 * KIB}),
        (WORDINGS["host_allocation"][-1], {"host_used_bytes": 13 * GIB, "host_limit_bytes": 16 * GIB}),
        (
            WORDINGS["host_oom_kill"][4] + "\nMemory on the node (IP: 10.0.0.2) was 30.00GB / 31.00GB (0.97), which exceeds",
            {"host_used_bytes": 30 * GIB, "host_limit_bytes": 31 * GIB},
        ),
        ("vllm: Worker VllmWorkerProcess pid 9 died, exit code: -9", {"exit_status": -9}),
        ("vllm-1 exited with code 137", {"exit_status": -9}),
        ("RuntimeError: Engine core initialization failed. Failed core proc(s): {'EngineCore_DP0': -11}", {"exit_status": -11}),
        (WORDINGS["process_died"][-2], {"exit_status": -7}),
    ],
)  # fmt: skip
def test_the_figures_of_other_errors(text, figures):
    found = only_failure(text).figures
    assert {name: getattr(found, name) for name in figures} == figures


RUNNER = "/usr/lib/python3.11/site-packages/vllm/worker/model_runner.py"
SHOWN_CODE = 'raise ValueError("No available memory for the cache blocks.")'


@pytest.mark.parametrize(
    "frames",
    [
        f'  File "{RUNNER}", line 9, in profile_run\n    {SHOWN_CODE}\n',
        f'File "{RUNNER}", line 9, in profile_run\n{SHOWN_CODE}\n',
        f"File \u201c{RUNNER}\u201d, line 9, in profile_run\n",
        f'  |   File "{RUNNER}", line 9, in profile_run\n',
        '  File "C:\\env\\Lib\\site-packages\\vllm\\worker\\model_runner.py", line 9, in profile_run\n',
        f"File {RUNNER}:9, in GPUModelRunnerBase.profile_run(self)\n      8     {SHOWN_CODE}\n----> 9 run()\n",
        f"[{RUNNER}](https://localhost:8080/#) in profile_run(self)\n--> 9 {SHOWN_CODE}\n",
        f"│ {RUNNER}:9 in profile_run │\n│    8 │   │   {SHOWN_CODE}   │\n│ ❱  9 │   │   run()   │\n",
        f"│ {RUNNER[:50]} │\n│ {RUNNER[50:]}:9 in profile_run      │\n",
        f"│ {RUNNER}:9 in │\n│ profile_run      │\n",
        f"{RUNNER}:9: in profile_run\nE   ",
        f'Traceback (most recent call last): File "{RUNNER}", line 9, in profile_run self.run() ',
        f'job failed: \'Traceback (most recent call last):\\n  File "{RUNNER}", line 9, in profile_run\\n    run()\\n',
    ],
)
def test_each_style_of_traceback(frames):
    failure = only_failure(frames + torch_oom())
    assert failure.frames == [Frame("vllm/worker/model_runner.py", "profile_run")]
    assert (failure.kind, failure.allocation.requested_bytes) == ("gpu_allocation", 448 * MIB)


def test_a_method_that_an_error_names_is_a_frame():
    text = f"Exception in worker VllmWorkerProcess while processing method load_model: {torch_oom()}"
    assert only_failure(logged(text, level="ERROR")).frames == [Frame("", "load_model")]


def test_a_message_broken_at_uneven_places_keeps_its_figures():
    text = torch_oom()
    broken = "\n".join([text[:34], text[34:70], text[70:163], text[163:201], text[201:]])
    assert only_failure(broken).allocation == only_failure(text).allocation


def test_a_validation_error_says_what_was_invalid():
    text = (
        "pydantic_core.ValidationError: 1 validation error for VllmConfig\n  Value error, heads must be divisible by 3"
    )
    assert "divisible by 3" in only_failure(text).message
