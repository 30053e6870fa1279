"""Simulated vLLM logs, written from vLLM's and PyTorch's message templates, and ways to read them."""

import tempfile
from pathlib import Path

from oomwatch.cli.log_input import read_runs
from oomwatch.logs.parser import LogParser
from oomwatch.tracking.explanation import saved_failures

PACKAGES = "/opt/env/lib/python3.12/site-packages"
API, ENGINE = "APIServer pid=1", "EngineCore_DP0 pid=40"
ACCESS = 'INFO:     10.0.0.7:41000 - "POST /v1/chat/completions HTTP/1.1" 200 OK\n'
SHUTDOWN = (
    "INFO:     Shutting down\nINFO:     Waiting for application shutdown.\nINFO:     Finished server process [1]\n"
)
INIT_FAILED = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
ENGINE_DEAD = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue. See stack trace (above) for the root cause."
CONTEXT_ERROR = (
    "ValueError: To serve at least one request with the model's max seq len (131072), (16.00 GiB KV cache is needed, which is "
    "larger than the available KV cache memory (5.00 GiB). Based on the available memory, the estimated maximum model length is 40960. "
    "Try increasing `gpu_memory_utilization` or decreasing `max_model_len` when initializing the engine."
)


def stamp(second):
    return f"03-04 {10 + second // 3600:02}:{second // 60 % 60:02}:{second % 60:02}"


def logged(text, second=0, by=ENGINE, level="INFO", origin="core.py"):
    """As vLLM's logger prints it, `second` seconds after ten o'clock."""
    process = f"({by}) " if by else ""
    return "".join(f"{process}{level} {stamp(second)} [{origin}:77] {line}\n" for line in text.split("\n"))


def printed(text, by=ENGINE):
    """As a process prints to standard error."""
    return "".join(f"({by}) {line}\n" for line in text.split("\n"))


def traceback(frames, error):
    """`frames` holds words such as "vllm/v1/engine/core.py:step"."""
    places = (frame.split(":") for frame in frames.split())
    lines = [
        f'  File "{PACKAGES}/{file}", line 12, in {function}\n    return call()\n           ^^^^^^'
        for file, function in places
    ]
    return "\n".join(["Traceback (most recent call last):", *lines, error])


def torch_oom(gpu=0, wanted="448.00 MiB", free="210.50 MiB"):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {wanted}. GPU {gpu} has a total capacity of 23.50 GiB "
        f"of which {free} is free. Including non-PyTorch memory, this process has 23.25 GiB memory in use. Of the allocated "
        "memory 22.50 GiB is allocated by PyTorch, with 30.00 MiB allocated in private pools (e.g., CUDA Graphs), and 120.00 MiB "
        "is reserved by PyTorch but unallocated. If reserved but unallocated memory is large try setting "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."
    )


def start(second=0, arguments="'gpu_memory_utilization': 0.95, 'max_model_len': 8192", model="example/chat-8b"):
    return (
        logged("vLLM API server version 0.11.0", second, API)
        + logged(f"non-default args: {{'model_tag': '{model}', 'model': '{model}', {arguments}}}", second, API)
        + logged("Resolved architecture: LlamaForCausalLM", second + 1, API)
        + logged("Chunked prefill is enabled with max_num_batched_tokens=2048.", second + 1, API)
        + logged(
            f"Initializing a V1 LLM engine (v0.11.0) with config: model='{model}', speculative_config=None, "
            "dtype=torch.bfloat16, tensor_parallel_size=1, quantization=None, enforce_eager=False, device_config=cuda, seed=0",
            second + 5,
        )
        + logged(f"Starting to load model {model}...", second + 7)
    )


def sized(second=20, pool="5.00"):
    return logged("Model loading took 15.0000 GiB and 9.1 seconds", second) + logged(
        f"Available KV cache memory: {pool} GiB", second + 5
    )


def ready(second=30):
    return (
        logged("GPU KV cache size: 40,960 tokens\nMaximum concurrency for 8,192 tokens per request: 5.00x", second)
        + printed(
            "\rCapturing CUDA graphs (decode, FULL):   0%|    | 0/35\rCapturing CUDA graphs (decode, FULL): 100%|████| 35/35"
        )
        + logged("Graph capturing finished in 6 secs, took 0.50 GiB", second + 6)
        + logged("init engine (profile, create kv cache, warmup model) took 17.00 seconds", second + 7)
        + logged("Starting vLLM API server 0 on http://0.0.0.0:8000", second + 8, API)
        + "INFO:     Application startup complete.\n"
    )


def serving(second=0, **settings):
    return start(second, **settings) + sized(second + 20) + ready(second + 30)


def stats(second, usage=20.0, waiting=0, running=4, prompt=100.0, generated=50.0, extra="", engine=0):
    return logged(
        f"Engine {engine:03}: Avg prompt throughput: {prompt} tokens/s, Avg generation throughput: {generated} tokens/s, Running: "
        f"{running} reqs, Waiting: {waiting} reqs, {extra}GPU KV cache usage: {usage}%, Prefix cache hit rate: 0.0%",
        second,
        API,
        origin="loggers.py",
    )


def refusal(second=26, error=CONTEXT_ERROR):
    trace = traceback("vllm/v1/engine/core.py:run_engine_core vllm/v1/engine/core.py:_initialize_kv_caches", error)
    outer = traceback("bin/vllm:<module> vllm/v1/engine/utils.py:wait_for_engine_startup", INIT_FAILED)
    return logged(f"EngineCore failed to start.\n{trace}", second, level="ERROR") + printed(trace) + printed(outer, API)


DUMP = (
    "Dumping scheduler output for model execution: SchedulerOutput(scheduled_new_reqs=[NewRequestData(req_id=new-1,"
    "prompt_token_ids_len=6000,mm_features=[],sampling_params=SamplingParams(n=1, stop=['a private stop word'], logprobs=None, "
    "prompt_logprobs=None),block_ids=([1, 2, 3],),num_computed_tokens=0,lora_request=None)], scheduled_cached_reqs="
    "CachedRequestData(req_ids=['old-1', 'old-2'],new_block_ids=[null, null],num_computed_tokens=[700, 90],num_output_tokens=[5, 9]), "
    "num_scheduled_tokens={old-1: 1, new-1: 2046, old-2: 1}, total_num_scheduled_tokens=2048, scheduled_spec_decode_tokens={}, "
    "scheduled_encoder_inputs={})\n"
    "Dumping scheduler stats: SchedulerStats(num_running_reqs=3, num_waiting_reqs=7, step_counter=0, kv_cache_usage=0.25, spec=None)"
)
STEP_FRAMES = "vllm/v1/worker/gpu_worker.py:execute_model vllm/model_executor/models/llama.py:forward"


def rank_crash(rank, second=100, error=None):
    trace = traceback(
        f"vllm/v1/executor/multiproc_executor.py:worker_busy_loop {STEP_FRAMES}", error or torch_oom(rank)
    )
    by = f"Worker_TP{rank} pid={50 + rank}"
    return logged(f"WorkerProc hit an exception.\n{trace}", second, by, "ERROR", "multiproc_executor.py")


def engine_crash(
    second=100, error="RuntimeError: Worker failed with error 'CUDA out of memory.', please check the stack trace above"
):
    core = traceback("vllm/v1/engine/core.py:run_engine_core vllm/v1/engine/core.py:run_busy_loop", error)
    api = traceback("vllm/v1/engine/async_llm.py:output_handler", ENGINE_DEAD)
    return (
        logged(DUMP, second, level="ERROR", origin="dump_input.py")
        + logged(f"EngineCore encountered a fatal error.\n{core}", second, level="ERROR")
        + logged(f"AsyncLLM output_handler failed.\n{api}", second, API, "ERROR", "async_llm.py")
        + SHUTDOWN
    )


def crash(second=100, ranks=1):
    return "".join(rank_crash(rank, second) for rank in range(ranks)) + engine_crash(second)


def request_error(second, error="ValueError: Cannot identify the image file"):
    trace = traceback(
        "vllm/entrypoints/openai/serving_chat.py:create_chat_completion vllm/multimodal/utils.py:load", error
    )
    return logged(f"Error in preprocessing prompt inputs\n{trace}", second, API, "ERROR", "serving_chat.py")


def follow(log, size=None):
    """The log parser of a daemon that has been fed `log`, in chunks of `size` bytes."""
    log_parser, data = LogParser(), log.encode() if isinstance(log, str) else log
    for offset in range(0, len(data), size or len(data) or 1):
        log_parser.feed(data[offset : offset + (size or len(data))])
    return log_parser


def read(*logs):
    """The runs and notes of `explain` for these files."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.log") for number in range(len(logs))]
        for path, log in zip(paths, logs, strict=True):
            path.write_bytes(log.encode() if isinstance(log, str) else log)
        return read_runs([str(path) for path in paths])


def failures(*logs):
    return [failure for run in read(*logs)[0] for failure in saved_failures(run)]


def only_failure(*logs):
    [failure] = failures(*logs)
    return failure
