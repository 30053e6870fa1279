"""From an excerpt of a simulated log to its verdict, which must claim no more than the excerpt shows."""

import pytest

from oomwatch.tracking.explanation import explain_runs
from tests.support.logs import (
    ACCESS,
    API,
    engine_crash,
    follow,
    logged,
    printed,
    read,
    request_error,
    serving,
    start,
    stats,
    torch_oom,
    traceback,
)

WITHOUT_GRAPHS = torch_oom().replace("with 30.00 MiB allocated in private pools (e.g., CUDA Graphs), ", "")
FORWARD = "vllm/model_executor/layers/activation.py:forward_cuda"
LOADING = "vllm/v1/worker/gpu_worker.py:load_model"
PROFILE_ERROR = (
    "AssertionError: Error in memory profiling. Initial free memory {}, current free memory {}. This happens"
)


def explained(log):
    return explain_runs(read(log)[0], lambda model: None)


def incident(log):
    [report] = explained(log).reports
    return report.incident


def error(frames, text, **where):
    return logged(traceback(frames, text), 9, level="ERROR", **where)


@pytest.mark.parametrize(
    ("log", "cause", "confidence"),
    [
        (error(FORWARD, "KeyError: 'scale'"), "not_memory", "high"),
        (error(FORWARD, "").rstrip(), "not_memory", "low"),
        (error(FORWARD, "TimeoutError: RPC call timed out"), "not_memory", "low"),
        (error(FORWARD, "RuntimeError: CUBLAS_STATUS_NOT_INITIALIZED in cublasCreate"), "not_memory", "low"),
        (error(FORWARD, "RuntimeError: NCCL error: unhandled system error"), "not_memory", "low"),
        (PROFILE_ERROR.format("20.5 GiB", "20.5 GiB"), "not_memory", "medium"),
        (PROFILE_ERROR.format("2050", "2050"), "not_memory", "medium"),
        (PROFILE_ERROR.format("20.5 GiB", "20.55 GiB"), "other_process", "high"),
        (error("vllm/v1/core/kv_cache_utils.py:check_enough_kv_cache_memory", ""), "context_exceeds_kv", "low"),
        (
            error("multiprocessing/synchronize.py:__init__", "OSError: [Errno 28] No space left on device"),
            "shared_memory",
            "high",
        ),
        (error(LOADING, "OSError: [Errno 28] No space left on device"), "not_memory", "high"),
        ("vllm serve m\n  what():  std::bad_alloc\nAborted (core dumped)", "not_memory", "low"),
        (serving() + printed("MemoryError: std::bad_alloc"), "host_memory", "high"),
        (error("vllm/model_executor/layers/marlin.py:_repack_experts", WITHOUT_GRAPHS), "weights_too_large", "high"),
        ("Bus error (core dumped)", "shared_memory", "low"),
        (f"Fatal Python error: Bus error\n{traceback(LOADING, '')}", "killed", "medium"),
        ("Out of memory: Killed process (VLLM::Worker)", "host_memory", "high"),
        ("Memory on the node was 9GB / 9.4GB. Ray killed this worker", "host_memory", "high"),
        (error(FORWARD, WITHOUT_GRAPHS), "undetermined", "low"),
        (error(FORWARD, WITHOUT_GRAPHS, origin="serving_chat.py"), "prefill_activations", "medium"),
        (printed(f"{WITHOUT_GRAPHS}\nLoading safetensors checkpoint shards: 5%"), "weights_too_large", "medium"),
        (f"vllm serve ./llama30b\n{WITHOUT_GRAPHS}", "weights_too_large", "low"),
        (f"vllm serve ./snapshots/0fa30b\n{WITHOUT_GRAPHS}", "undetermined", "low"),
        (
            f'File "/x/vllm/ops/scan.py", line 3,\n    in chunk_scan_fwd\n{WITHOUT_GRAPHS}',
            "prefill_activations",
            "medium",
        ),
        (
            f"File [~/vllm/worker/cache_engine.py:6](http://host/{'a' * 99}), in Cache._allocate_kv_cache(self)\n{WITHOUT_GRAPHS}",
            "utilization_too_high",
            "medium",
        ),
    ],
)
def test_verdict_and_confidence(log, cause, confidence):
    found = incident(log)
    assert (found.cause, found.confidence) == (cause, confidence)


def test_a_failure_to_pin_offloaded_weights_is_not_answered_with_more_offloading():
    frames = f"{LOADING} vllm/model_executor/models/utils.py:maybe_offload_to_cpu"
    found = incident(error(frames, "RuntimeError: CUDA error: out of memory"))
    assert found.cause == "host_memory"
    assert [change.name for fix in found.fixes for change in fix.changes] == ["action:raise_host_memory"]


def test_an_error_that_vllm_only_warns_of_is_a_note_unless_it_then_fails():
    warned = (
        serving() + stats(50) + logged(f"Kernel tuning failed\n{traceback(FORWARD, torch_oom())}", 55, level="WARNING")
    )
    assert explained(warned).reports == []
    assert "the error was handled" in explained(warned).notes[0]
    assert incident(warned + logged("EngineCore encountered a fatal error.", 56, level="ERROR")).fatal


BAD_ADAPTER = logged(
    "WorkerProc hit an exception.\n" + traceback("vllm/lora/worker_manager.py:_load_adapter", "ValueError: rank 64"),
    55,
    "Worker_TP0 pid=5",
    "ERROR",
)


@pytest.mark.parametrize(
    "lines",
    [
        'INFO:     10.0.0.7:5 - "GET /EngineDeadError HTTP/1.1" 404 Not Found\n',
        'INFO:     10.0.0.7:5 - "GET /KeyboardInterrupt HTTP/1.1" 404 Not Found\n',
        logged("Error with model: The model `EngineDeadError` does not exist.", 55, API, "ERROR", "serving_chat.py"),
        request_error(55, "ValueError: unknown tool: No available memory for the cache blocks"),
        BAD_ADAPTER,
    ],
)
def test_a_bad_request_to_a_live_server_is_no_failure_and_hides_none(lines):
    log = serving() + stats(50) + lines
    assert follow(log).run.failures == []
    assert [failure.fatal for failure in follow(log + engine_crash(56)).run.failures] == [True]


def test_each_pasted_attempt_keeps_its_own_command():
    no_pool = "ValueError: No available memory for the cache blocks."
    high, low, untried = (f"vllm serve m --gpu-memory-utilization {share}" for share in (0.99, 0.5, 0.7))
    found = explained("\n".join([high, torch_oom(), low, no_pool, untried]))
    firsts = [report.incident.fixes[0].changes[0] for report in found.reports]
    assert [(change.from_, change.direction) for change in firsts] == [(0.99, "down"), (0.5, "up")]
    assert found.launch.flags["--gpu-memory-utilization"] == "0.5"
    assert incident(f"{torch_oom()}\n{high}").fixes[0].changes[0].from_ == 0.99


@pytest.mark.parametrize(
    ("log", "first"),
    [
        (error(f"{LOADING} vllm/lora/layers.py:create_lora_weights", WITHOUT_GRAPHS), "--max-lora"),
        (
            error(
                FORWARD, torch_oom().replace("22.50", "19.50").replace("120.00 MiB", "3.10 GiB"), origin="serving.py"
            ),
            "env:PYTORCH",
        ),
        (
            "Free memory on device (102.0/121.7 GiB) on startup is less than desired GPU memory utilization (0.9, 109.5 GiB)",
            "--gpu",
        ),
        (
            "Free memory on device (120.0/139.8 GiB) on startup is less than desired GPU memory utilization (0.9, 125.8 GiB)",
            "action:free",
        ),
    ],
)
def test_the_cheapest_fix_that_fits_the_evidence_is_first(log, first):
    assert incident(log).fixes[0].changes[0].name.startswith(first)


def test_swap_space_is_offered_only_where_it_ran_out():
    def flags(log):
        return [change.name for fix in incident(log).fixes for change in fix.changes]

    assert "--swap-space" in flags("RuntimeError: Aborted due to the lack of CPU swap space.")
    assert "--swap-space" not in flags(stats(10, 99.0, 5) + stats(20, 99.0, 5))


def test_a_name_that_the_loaded_bytes_contradict_gives_no_figures():
    found = incident(start(model="example/chat-8b") + error(LOADING, WITHOUT_GRAPHS))
    assert "14.9" not in found.summary + "".join(fix.why for fix in found.fixes)
    assert (
        "Going by the model's name"
        in incident(start(model="example/chat-14b") + error(LOADING, WITHOUT_GRAPHS)).summary
    )


def test_the_ledger_of_a_failed_start_misses_no_later_line_and_invents_no_neighbour():
    ledger = incident(start() + error(LOADING, WITHOUT_GRAPHS)).ledger
    assert ledger.unknown["kv_pool_bytes"] == ledger.unknown["cuda_graph_bytes"] == "vLLM failed before it got that far"
    assert ledger.other_processes_bytes == 0


def test_figures_that_look_sufficient_are_explained():
    assert "the driver refused although it counted 60 MiB" in incident(torch_oom(0, "50.00 MiB", "60.00 MiB")).summary
    refusal = "ValueError: Free memory on device (17.98/20.0 GiB) on startup is less than desired GPU memory utilization (0.9, 18.0 GiB)."
    assert "20.5 MiB too little" in incident(refusal).summary


@pytest.mark.parametrize(
    ("wanted", "first"), [("600.00 MiB", "--gpu-memory-utilization"), ("1.74 GiB", "--max-num-seqs")]
)
def test_a_sampler_that_would_cost_much_of_the_pool_is_shrunk_first(wanted, first):
    found = incident(error("vllm/v1/worker/gpu_model_runner.py:_dummy_sampler_run", torch_oom(0, wanted)))
    assert found.fixes[0].changes[0].name == first


def advice(found):
    return [f"{fix.changes[0].name}:{fix.changes[0].direction}" for fix in found.fixes]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "RuntimeError: No valid configs. OutOfMemoryError: out of resource: mm Required: 9 Hardware limit:8",
            "not_memory",
        ),
        ("RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 2: out of memory", "not_memory"),
        ("RuntimeError: failed to register address 0x10: Cannot allocate memory", "not_memory"),
        ("RuntimeError: No valid configs. OutOfMemoryError: out of resource: m", "not_memory"),
        ("RuntimeError: CUDA error: out of range", "not_memory"),
        ("RuntimeError: CUDA out of", "undetermined"),
        ("RuntimeError: CUDA error: out of mem", "undetermined"),
        ("RuntimeError: CUDA OOM in the kernel", "undetermined"),
        ("RuntimeError: MODULE:PT_DEVMEM Allocation failed for size::64", "undetermined"),
    ],
)
def test_words_about_memory_are_read_in_their_context(text, cause):
    assert incident(error(FORWARD, text)).cause == cause


@pytest.mark.parametrize(
    "text", ["ValueError: Out of memory! No free blocks are available.", "vllm.core.NoFreeBlocksError"]
)
def test_a_scheduler_without_blocks_is_not_told_to_shrink_the_pool(text):
    found = incident(error("vllm/engine/llm_engine.py:step", text))
    assert (found.cause, found.fatal) == ("kv_exhaustion", True)
    assert "--gpu-memory-utilization:up" in advice(found)
    assert "swap" not in found.summary + str(advice(found))


@pytest.mark.parametrize("before", ["", ACCESS * 1500], ids=["at the head", "deep in the log"])
def test_prompts_that_the_pool_turns_away_are_one_incident(before):
    warning = "Input prompt (512 tokens) is too long and exceeds the capacity of block_manager"
    found = incident(before + "".join(logged(warning, second, None, "WARNING") + ACCESS for second in (9, 900)))
    assert (found.cause, found.phase, found.fatal) == ("context_exceeds_kv", "prefill", False)
    assert advice(found)[:2] == ["--gpu-memory-utilization:up", "--max-model-len:down"]
    assert found.fixes[1].changes[0].to is None  # 512 may be only the first chunk


def test_a_profile_that_saw_no_weights_blames_no_neighbour():
    cut = "AssertionError: Error in memory profiling"
    assert incident(logged("Loading model weights took 0.0000 GB") + cut).cause == "not_memory"
    assert incident(logged("Loading model weights took 3.0000 GB") + cut).confidence == "medium"


def test_a_checkpoint_that_cannot_be_mapped_fails_the_load():
    found = incident(
        "vllm serve m\nRuntimeError: unable to mmap 900 bytes from file </m/a.safetensors>: Cannot allocate memory (12)"
    )
    assert (found.cause, found.phase) == ("host_memory", "load")
    assert not any("limit_requests" in each for each in advice(found))


def test_an_announced_encoder_profile_stands_in_for_cut_frames():
    announced = logged("Starting profile run for multi-modal models.", 8, None, origin="enc_dec_model_runner.py")
    found = incident(announced + error("vllm/worker/worker.py:determine_num_available_blocks", WITHOUT_GRAPHS, by=None))
    assert (found.cause, advice(found)[0]) == ("multimodal_encoder", "--max-num-seqs:down")


@pytest.mark.parametrize(
    ("line", "place", "change"),
    [
        ("Estimated CUDA graph memory: 40.00 GiB total", 0, "--enforce-eager"),
        ("Estimated CUDA graph memory: 1.00 GiB total", 0, "--gpu-memory-utilization"),
    ],
)
def test_an_empty_budget_is_mended_where_it_went(line, place, change):
    found = incident(logged(line) + "ValueError: No available memory for the cache blocks.")
    assert found.fixes[place].changes[0].name == change


@pytest.mark.parametrize(("share", "lowered_early"), [(0.5, False), (0.9, True)])
def test_a_gpu_filled_far_beyond_the_budget_was_not_filled_by_the_pool(share, lowered_early):
    found = incident(f"vllm serve example/chat-3b --gpu-memory-utilization {share}\n{WITHOUT_GRAPHS}")
    assert ("--gpu-memory-utilization:down" in advice(found)[:2]) == lowered_early


def test_the_method_that_a_worker_names_places_its_error():
    log = logged(
        f"Exception in worker VllmWorkerProcess while processing method load_model: {WITHOUT_GRAPHS}", level="ERROR"
    )
    found = incident(log)
    assert (found.cause, found.phase) == ("weights_too_large", "load")


@pytest.mark.parametrize("ending", ["Killed", "Segmentation fault (core dumped)"])
def test_a_shells_last_word_is_not_the_rest_of_a_line_as_wide_as_a_terminal(ending):
    line = logged("Available KV cache memory: 5.00 GiB", by="").rstrip().ljust(80, ".")
    assert incident(f"{line}\n{ending}\n").cause == "killed"


def test_a_frame_or_an_error_is_no_prefix_of_the_line_that_it_ran_into():
    after = logged("Shutdown complete", by="")
    assert incident(f"torch.OutOfMemoryError: CUDA out of memory. {after}").cause == "undetermined"
    frame = '  File "vllm/model_executor/models/siglip.py", line 9, in forward '
    assert incident(frame + logged(WITHOUT_GRAPHS, by="", level="ERROR")).cause == "multimodal_encoder"


def test_sigterm_is_not_put_down_to_the_oom_killer():
    assert "sends SIGKILL" in incident(logged("Worker pid 5 died, exit code: -15", level="ERROR")).summary


def test_frames_that_follow_the_loading_rule_out_the_weights():
    found = incident(
        error("vllm/engine/llm_engine.py:_initialize_kv_caches", "torch.OutOfMemoryError: CUDA out of memory")
    )
    assert found.cause == "undetermined"
    assert "weights" not in found.summary + "".join(fix.why for fix in found.fixes)


def test_swap_space_is_not_blamed_before_it_exists():
    text = "RuntimeError: unable to mmap 5000000000 bytes from file <a.safetensors>: Cannot allocate memory (12)"
    found = incident(error("vllm/worker/worker.py:load_model", text))
    assert [change.name for fix in found.fixes for change in fix.changes] == ["action:raise_host_memory"]


def test_a_retyped_fatal_error_is_read():
    assert incident(start() + "Fatal python error:Bus error\n").cause == "shared_memory"
