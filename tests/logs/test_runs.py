"""Which errors are one failure, which are several, and which are none."""

import pytest

from oomwatch.logs.parser import KEPT_RUNS
from oomwatch.records.failure import FailedStep, Frame
from oomwatch.records.machine import Workload
from oomwatch.records.run import Step
from tests.support import logs
from tests.support.logs import (  # fmt: skip
    ACCESS,
    API,
    SHUTDOWN,
    crash,
    failures,
    follow,
    logged,
    only_failure,
    printed,
    read,
    serving,
    stats,
)

ILLEGAL_ACCESS = "RuntimeError: CUDA error: an illegal memory access was encountered"


def test_eight_ranks_and_three_processes_are_one_failure():
    failure = only_failure(serving() + stats(60) + crash(ranks=8))
    assert (failure.kind, failure.serving, failure.stage) == ("gpu_allocation", True, None)
    assert (failure.gpus, failure.stamp, failure.time) == (list(range(8)), "03-04 10:01:40", None)
    assert [frame.function for frame in failure.frames[:3]] == ["worker_busy_loop", "execute_model", "forward"]
    assert Frame("vllm/v1/engine/core.py", "run_busy_loop") in failure.frames
    assert failure.step == FailedStep(1, 2046, 2, 2, 6000, 700, requests=failure.step.requests)
    assert [request.id for request in failure.step.requests] == ["new-1", "old-1", "old-2"]
    assert failure.workload == Workload(3, 7, 0.25)
    assert failure.evidence[0].line == 28


def test_interleaved_ranks_keep_their_own_frames():
    other = logs.traceback(
        "vllm/distributed/parallel_state.py:all_reduce " * 3, "RuntimeError: Connection closed by peer"
    )
    first = logged(f"WorkerProc hit an exception.\n{other}", 100, "Worker_TP0 pid=50", "ERROR").splitlines(
        keepends=True
    )
    second = logs.rank_crash(1).splitlines(keepends=True)
    failure = only_failure("".join(line for pair in zip(first, second, strict=True) for line in pair))
    assert (failure.kind, failure.gpus) == ("gpu_allocation", [1])
    assert [frame.function for frame in failure.frames] == [
        "worker_busy_loop",
        "execute_model",
        "forward",
        "all_reduce",
    ]


def test_a_failure_is_there_at_its_root_error_and_keeps_its_key():
    log_parser = follow(serving())
    head, _, root = logs.rank_crash(0).rstrip("\n").rpartition("\n")
    log_parser.feed(head.encode() + b"\n", time=5.0)
    assert log_parser.run.failures == []
    revision = log_parser.revision
    log_parser.feed(root.encode() + b"\n", time=6.0)
    [failure] = log_parser.run.failures
    key = failure.key
    assert (failure.time, failure.step) == (6.0, None)
    assert log_parser.revision > revision
    log_parser.feed(logs.engine_crash().encode(), time=7.0)
    assert log_parser.run.failures[0] is failure
    assert (failure.key, failure.time, failure.step.prefill_tokens, log_parser.run.stopping) == (key, 6.0, 2046, False)
    assert only_failure(ACCESS * 3 + crash()).key == key


def test_a_log_rotated_in_mid_traceback_still_shows_the_error():
    lines = crash().splitlines(keepends=True)
    for lost in range(11):
        log_parser = follow(serving() + ACCESS * 2000 + "".join(lines[:lost]))
        log_parser.feed(lines[lost][:30].encode() + "".join(lines[min(lost + 3, 11) :]).encode())
        assert [(each.kind, each.allocation.gpu) for each in log_parser.run.failures] == [("gpu_allocation", 0)]


@pytest.mark.parametrize("pause", [0, 100])
def test_a_crash_loop_is_a_failure_for_each_start(pause):
    found = failures(
        "".join(logs.start(n * pause) + logs.sized(n * pause + 20) + logs.refusal(n * pause + 26) for n in range(3))
    )
    assert [(each.kind, each.serving, each.stage) for each in found] == [("context_too_long", False, "kv_alloc")] * 3
    assert len({each.key for each in found}) == 3


def test_failures_far_apart_are_two_although_the_start_between_is_missing():
    assert len(failures(logs.refusal(0) + logs.refusal(300))) == 2
    first, second = failures(crash(0) + logs.rank_crash(0, 900, logs.torch_oom(wanted="2.00 GiB")))
    assert (first.allocation.requested_bytes, second.allocation.requested_bytes) == (448 * 2**20, 2**31)
    assert second.frames[0].function == "worker_busy_loop"


def test_late_timeouts_and_a_dead_engine_repeating_itself_are_the_same_failure():
    timeout = logs.rank_crash(1, 700, "RuntimeError: NCCL watchdog caught collective operation timeout")
    assert (
        only_failure(serving() + crash() + timeout + logs.request_error(900, logs.torch_oom())).kind == "gpu_allocation"
    )


def test_an_error_pasted_above_its_log_is_the_same_run():
    [run], _ = read(logged(logs.CONTEXT_ERROR, 26, level="ERROR") + logs.start() + logs.sized())
    assert (len(run.failures), run.memory.weights_bytes, run.launch.version) == (1, 15 * 2**30, "0.11.0")


@pytest.mark.parametrize("start", [logs.start(), ""])
def test_an_error_quoted_without_a_stamp_belongs_to_the_start_below_it(start):
    for again in ("", logs.torch_oom()):
        [run], _ = read(logs.torch_oom() + "\n" + start + logs.sized() + again)
        assert [(failure.kind, failure.stage) for failure in run.failures] == [("gpu_allocation", "kv_alloc")]
    assert [len(run.failures) for run in read(logs.torch_oom() + "\n" + serving())[0]] == [1, 0]


def test_start_up_lines_long_before_an_error_do_not_place_it_in_start_up():
    def placed(second):
        failure = only_failure(logs.sized() + logged(logs.torch_oom(), second, level="ERROR"))
        return failure.serving, failure.stage

    assert (placed(60), placed(7200)) == ((False, "kv_alloc"), (None, None))


def test_a_clean_stop_is_no_failure_whatever_its_tracebacks_say():
    noise = logged("Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.", 90, API, "ERROR")
    dead = printed(logs.traceback("vllm/v1/engine/async_llm.py:output_handler", logs.ENGINE_DEAD), API)
    [run], _ = read(serving() + SHUTDOWN + noise + dead)
    assert (run.stopping, run.failures) == (True, [])
    assert failures(logs.start() + printed(logs.traceback("bin/vllm:<module>", "KeyboardInterrupt"), API)) == []


def test_errors_of_single_requests_are_no_failure():
    log = serving() + logs.request_error(50) + ACCESS + logs.request_error(55)
    assert failures(log) == follow(log).run.failures == []
    assert failures(logs.request_error(50)) == []


def test_a_request_error_is_not_blamed_for_a_later_death():
    died = logged("Worker proc VllmWorker-0 died unexpectedly (exit code: -9)", 51, level="ERROR")
    failure = only_failure(serving() + logs.request_error(50) + died + logs.engine_crash(51, "RuntimeError: cancelled"))
    assert (failure.kind, failure.figures.exit_status) == ("process_died", -9)


def test_memory_running_out_in_a_request_is_not_fatal():
    log = serving() + (logs.request_error(50, logs.torch_oom()) + ACCESS) * 2 + stats(60)
    assert [(each.kind, each.fatal) for each in failures(log)] == [("gpu_allocation", False)]
    assert [each.fatal for each in failures(log + crash())] == [False, True]


def test_a_server_that_works_on_has_recovered():
    error = logged(logs.traceback("vllm/v1/worker/gpu_worker.py:wake_up", logs.torch_oom()), 50, level="ERROR")
    assert only_failure(serving() + error + stats(55)).fatal
    assert not only_failure(serving() + error + stats(55) + stats(90)).fatal
    assert not only_failure(logs.start() + error + logs.sized(51) + logs.ready(60)).fatal


def test_an_error_that_start_up_survives_is_not_the_cause_of_a_later_one():
    survived = logged("ModuleNotFoundError: No module named 'fast_kernels'", 8, level="ERROR")
    assert failures(logs.start() + survived + logs.sized() + logs.ready()) == []
    assert (
        "divisible" in only_failure(logs.start() + survived + logs.refusal(9, "AssertionError: not divisible")).message
    )


def test_another_error_is_quoted_from_its_root():
    failure = only_failure(
        serving() + logs.rank_crash(0, error=ILLEGAL_ACCESS) + logs.engine_crash(error="RuntimeError: cancelled")
    )
    assert (failure.kind, failure.message) == ("other_error", ILLEGAL_ACCESS)


def test_a_wrapper_without_a_root_is_a_death_only_in_a_whole_log():
    wrapper = printed(logs.traceback("bin/vllm:<module>", logs.INIT_FAILED), API)
    assert only_failure(logs.start() + wrapper).kind == "process_died"
    assert only_failure(wrapper).kind == "other_error"


def test_a_restart_without_a_word_is_a_death():
    failure = only_failure(logs.start() + serving(60))
    assert (failure.kind, failure.stage) == ("process_died", "weights")
    assert failures(serving() + SHUTDOWN + serving(60)) == []
    assert failures(serving() + serving(7200)) == []


def test_engines_of_one_server_are_one_run():
    engines = "".join(
        logged(
            "Initializing a V1 LLM engine (v0.11.0) with config: model='example/chat-8b', ",
            8,
            f"EngineCore_DP{n} pid=4{n}",
        )
        for n in (1, 2)
    )
    assert len(read(logs.start() + engines + logs.sized() + logs.ready())[0]) == 1


def test_begin_run_is_the_run_of_the_next_start():
    log_parser = follow(serving() + crash())
    log_parser.begin_run()
    log_parser.feed(serving(200).encode())
    assert [len(run.failures) for run in log_parser.take_finished()] == [1]
    assert (log_parser.run.serving, log_parser.take_finished()) == (True, [])


def test_flush_takes_a_last_line_and_feeding_goes_on():
    log_parser = follow(logs.torch_oom())
    assert log_parser.run.failures == []
    log_parser.flush()
    assert len(log_parser.run.failures) == 1
    log_parser.feed(b"\n" + logs.start().encode())
    assert len(log_parser.take_finished()) == 1


@pytest.mark.parametrize("before", [0, 5000])
def test_steps_and_stats_are_counted_among_ordinary_lines(before):
    step = "Iteration(7): 1 context requests, 200 context tokens, 3 generation requests, 3 generation tokens, iteration elapsed time: 50.00 ms"
    log_parser = follow(ACCESS * before + logged(step) + "".join(stats(second) for second in range(500)))
    assert (log_parser.run.serving, log_parser.take_steps()) == (True, [Step(200, 3, 0.05)])
    assert [reading.stats for reading in log_parser.take_readings()] == log_parser.run.stats
    assert log_parser.run.stats[-1].workload == Workload(4, 0, 0.2)
    assert len(log_parser.run.stats) < 500
    assert log_parser.take_steps() == []


def test_a_long_crash_loop_keeps_the_latest_starts_and_says_so():
    runs, notes = read((logged("vLLM API server version 0.11.0") + logs.torch_oom() + "\n") * (KEPT_RUNS + 50))
    assert len(runs) == KEPT_RUNS + 1
    assert notes == [f"Only the last {KEPT_RUNS + 1} of {KEPT_RUNS + 50} starts are explained."]


@pytest.mark.parametrize(
    ("dump", "step"),
    [
        (logs.DUMP.replace("prompt_logprobs=None", "prompt_logprobs=1"), {"prompt_logprobs": True}),
        (logs.DUMP.replace("encoder_inputs={}", "encoder_inputs={new-1: [0]}"), {"multimodal": True}),
        (logs.DUMP.replace("[5, 9]", "[0, 9]"), {"prefill_requests": 2, "decode_requests": 1}),
        (logs.DUMP.replace("old-1: 1", "old-1: 4"), {"prefill_tokens": 2050, "decode_tokens": 1}),
        (
            logs.DUMP.replace("old-1: 1", "old-1: 4").replace("decode_tokens={}", "decode_tokens={old-1: [-1, -1, -1]}"),
            {"prefill_tokens": 2046, "decode_tokens": 5},
        ),
        (logs.DUMP.partition("block_ids")[0], {"prefill_requests": 1, "longest_prompt_tokens": 6000}),
        (logs.DUMP.replace("mm_features=[]", "mm_features=[Item(tensor([[0.1],\n [0.2]]))]"), {"prefill_tokens": 2046, "multimodal": True}),
    ],
)  # fmt: skip
def test_the_failed_step(dump, step):
    found = only_failure(logged(dump, level="ERROR", origin="dump_input.py") + logs.torch_oom()).step
    assert {name: getattr(found, name) for name in step} == step


@pytest.mark.parametrize("work", [stats(105) + stats(140), stats(170)], ids=["a second line", "a late line"])
def test_a_crash_is_fatal_unless_the_same_server_works_on(work):
    assert not only_failure(serving() + crash().replace(SHUTDOWN, "") + work).fatal
    assert only_failure(serving() + crash() + work).fatal
    assert only_failure(crash().replace(SHUTDOWN, "") + work).fatal


@pytest.mark.parametrize("answers", [12, 1100])
def test_answers_of_open_streams_never_undo_a_crash(answers):
    lines = crash().replace(SHUTDOWN, "").splitlines(keepends=True)
    for cut in range(1, len(lines) + 1, 4):
        failure = only_failure(serving() + "".join([*lines[:cut], ACCESS * answers, *lines[cut:]]))
        assert (failure.kind, failure.fatal) == ("gpu_allocation", True), cut
    assert only_failure(serving() + "".join(lines) + ACCESS * answers).fatal


def test_the_first_stats_line_after_a_death_counts_tokens_from_before_it():
    assert only_failure(
        serving() + crash().replace(SHUTDOWN, "") + stats(135) + stats(145, prompt=0, generated=0)
    ).fatal


@pytest.mark.parametrize("death", [logged(logs.ENGINE_DEAD, 145, API, "ERROR"), "Killed\n"], ids=["engine", "shell"])
@pytest.mark.parametrize(
    "outlived", [logs.torch_oom() + "\n" + ACCESS * 20, logs.rank_crash(0) + stats(135)], ids=["answers", "stats"]
)
def test_a_death_soon_after_a_recovery_undoes_it(outlived, death):
    log = serving() + stats(95) + outlived
    assert not only_failure(log).fatal
    assert [(each.kind, each.fatal) for each in failures(log + death)] == [("gpu_allocation", True)]
    later = stats(900) + death.replace(logs.stamp(145), logs.stamp(905))
    assert [(each.kind, each.fatal) for each in failures(log + later)] == [
        ("gpu_allocation", False),
        ("process_died", True),
    ]


@pytest.mark.parametrize(
    ("ending", "kinds"),
    [
        ("TERM_RUNLIMIT: job killed after reaching LSF run time limit.\nExited with exit code 140.", []),
        ("=>> PBS: job killed: walltime 3605 exceeded limit 3600", []),
        (logged("Waiting for the engine", 3000, API) + "TERM_RUNLIMIT: job killed", ["process_died"]),
        ("slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-03-04T10:01:01 ***", ["process_died"]),
        ("^C", ["process_died"]),
    ],
)
def test_only_a_stop_that_no_crash_brings_about_explains_a_dead_engine(ending, kinds):
    dead = logged(logs.ENGINE_DEAD, 60, API, "ERROR")
    assert [each.kind for each in failures(f"{serving()}{dead}{ending}\n")] == kinds


def test_streams_that_begin_while_a_worker_hangs_prove_nothing():
    assert only_failure(serving() + logs.rank_crash(0) + ACCESS * 50).fatal


@pytest.mark.parametrize("earlier_work", ["", stats(8) + ACCESS], ids=["after it", "around it"])
@pytest.mark.parametrize(
    "error",
    [logs.refusal(), logs.traceback("bin/vllm:<module> vllm/worker/worker.py:load_model", logs.torch_oom()) + "\n"],
    ids=["announced", "unannounced"],
)
def test_a_failed_start_is_fatal_though_another_server_writes_on(error, earlier_work):
    other = ACCESS * 20 + "INFO:     Application startup complete.\n" + stats(70) + stats(80)
    assert only_failure(logs.start() + earlier_work + error + other).fatal


@pytest.mark.parametrize("caught_in", ["batch.py:score", "batch.py:<module>"])
def test_an_error_that_a_script_catches_does_not_end_it(caught_in):
    done = "Processed prompts: 100%|##########| 64/64 [00:10<00:00,  6.10it/s]\n"
    log = logs.sized() + done + logs.traceback(caught_in, logs.torch_oom()) + "\n"
    assert [each.fatal for each in failures(log + done)] == [False] * caught_in.endswith("<module>")
    assert only_failure(log + done.replace("100%", " 45%")).fatal
    assert only_failure(log + "Exception ignored in: <function LLM.__del__>\n").fatal
    assert bool(failures(log + "retrying with half the batch\n")) == caught_in.endswith("<module>")
    assert only_failure(log.replace(done, "") + done.replace("100%", "  0%")).fatal


@pytest.mark.parametrize("before", [logs.start(), serving() + ACCESS * 2000], ids=["loading", "serving"])
@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-03-04T10:00:00 DUE TO TIME LIMIT ***", "time limit"),
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-04T10:00:00 DUE TO PREEMPTION ***", "Preempted"),
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-04T10:00:00 ***", "Cancelled"),
        ("=>> PBS: job killed: walltime 3605 exceeded limit 3600", "time limit"),
        (SHUTDOWN + "TERM_RUNLIMIT: job killed after reaching LSF run time limit.", "time limit"),
        ("^C", "Ctrl-C"),
        ("^C" + logged("Shutting down FastAPI HTTP server.", 90, API), "Ctrl-C"),
        (logs.traceback("bin/vllm:<module>", "KeyboardInterrupt"), "Ctrl-C"),
        ("serve.sh: line 3:  4120 Terminated              vllm serve m", "SIGTERM"),
    ],
)
def test_a_log_that_says_why_it_ended_is_believed(before, ending, words):
    [run], _ = read(f"{before}{ending}\nserve.sh: line 3:  4120 Killed                  python3 worker.py\n")
    assert words in run.stop_reason and run.failures == []
    assert only_failure(before + crash() + ending).fatal


@pytest.mark.parametrize("error", ["Killed", logs.torch_oom(), logs.traceback("bin/vllm:<module>", "OSError: in use")])
def test_a_second_server_that_fails_to_start_is_the_only_failure(error):
    failure = only_failure(serving() + stats(50) + logs.start(55) + f"{error}\n" + ACCESS * 20 + stats(120))
    assert failure.fatal and error.endswith(failure.message)


@pytest.mark.parametrize(("minute", "kinds"), [("01", []), ("59", ["process_died"])])
def test_a_death_at_the_time_limit_is_the_schedulers_doing(minute, kinds):
    died = logged("Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.", 60, API, "ERROR")
    limit = f"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-04T10:{minute}:01 DUE TO TIME LIMIT ***\n"
    assert [each.kind for each in failures(serving() + died + limit)] == kinds


@pytest.mark.parametrize(
    ("arguments", "after", "fails"),
    [
        ("{'disable_log_stats': True, 'model': 'm'}", "", False),
        ("{'disable_log_stats': True, 'model': 'm'}", logs.traceback("job.py:<module>", "EngineDeadError: EngineCore encountered an issue"), True),
        ("{'model_tag': 'm', 'model': 'm'}", "", True),
    ],
)  # fmt: skip
def test_an_engine_that_a_scripts_exit_stops_has_not_died(arguments, after, fails):
    start = logged(f"non-default args: {arguments}", 0) + "Processed prompts: 100%| 1/1\n"
    death = logged("Engine core proc EngineCore died unexpectedly, shutting down client.", 9, level="ERROR")
    assert bool(failures(start + logged("Shutdown initiated (timeout=0)", 9) + death + after)) == fails
    assert failures(start + death + after)
