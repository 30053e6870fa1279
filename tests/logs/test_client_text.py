"""Whatever a client makes the server log, the log reads as it would without that."""

import json

import pytest

from tests.support import logs
from tests.support.logs import ACCESS, API, crash, failures, follow, logged, printed, read, serving, stats

STEP = "Iteration(7): 1 context requests, 200 context tokens, 3 generation requests, 3 generation tokens, iteration elapsed time: 5.00 ms"
QUOTED = {
    "a crash": crash(60),
    "a refused start": logs.start(55) + logs.refusal(60),
    "a bare error": logs.torch_oom(),
    "stats": stats(60, 99, 9, extra="Preemptions: 3, ") + stats(70, 99, 9),
    "a step": logged(STEP, 60),
    "a kill": "Out of memory: Killed process 40 (python3) total-vm:900kB\nKilled",
    "a shutdown": logs.SHUTDOWN + "KeyboardInterrupt",
    "carriage returns": crash(60).replace("\n", "\r"),
}
ASGI = "uvicorn/protocols/http/h11_impl.py:run_asgi starlette/routing.py:app vllm/entrypoints/chat_utils.py:parse"
GRAMMAR = "vllm/v1/structured_output/backend_xgrammar.py:compile_grammar"
CHANNELS = {
    "a 404": lambda text: logged(f"Error with model error=ErrorInfo(message={text!r})", 60, API, "ERROR", "serving.py"),
    "a 404 without a process": lambda text: logged(f"Error with model {text!r}", 60, None, "ERROR", "serving.py"),
    "a parser's warning": lambda text: logged(f"Failed to parse: {text}", 60, API, "WARNING", "glm4_tool_parser.py"),
    "a parser's error": lambda text: logged(f"Failed to parse: {text}", 60, API, "ERROR", "phi4_tool_parser.py"),
    "a tool's name": lambda text: logged(f"Tool call has non-simple name: {text!r}", 60, API, "WARNING", "utils.py"),
    "ignored fields": lambda text: logged(f"The fields were ignored: {text!r}", 60, API, "WARNING", "protocol.py"),
    "a response": lambda text: logged(f"Generated response a: output: {text!r}", 60, API, origin="logger.py"),
    "a response's body": lambda text: logged(f"response_body={{{json.dumps(text)}}}", 60, API, origin="api_server.py"),
    "a bad request": lambda text: logged(f"Request a failed (bad request): {text!r}.", 60, API, origin="async_llm.py"),
    "an error's heading": lambda text: logged(f"Error in create_messages: {text!r}", 60, API, "ERROR", "api_router.py"),
    "a processor's error": lambda text: logs.request_error(
        60, f"RuntimeError: Failed to apply AProcessor on data={text!r}"
    ),
    "a refusal's traceback": lambda text: logs.request_error(60, f"ValueError: Unknown part type: {text}"),
    "uvicorn's traceback": lambda text: printed(
        logs.traceback(ASGI, f"ValueError: Unknown part type: {text.replace(logs.SHUTDOWN, '')}"), API
    ),
    "a grammar": lambda text: logged(
        logs.traceback(GRAMMAR, f"RuntimeError: {text}"), 60, None, "ERROR", "__init__.py"
    ),
    "an application's logger": lambda text: f"2026-03-04 10:01:00 INFO gateway: answer={text!r}\n",
    "an application's JSON": lambda text: json.dumps({"level": "info", "prompt": "why?", "response": text}) + "\n",
    "JSON without a level": lambda text: json.dumps({"trace": "x" * 500, "user_input": text}) + "\n",
    "a list of messages": lambda text: f"10:01:00 - app - INFO - messages={[{'role': 'user', 'content': text}]}\n",
    "logfmt": lambda text: f"level=info event=chat query={json.dumps(text)}\n",
    "a script's output": lambda text: f"Generated text: {text!r}\n",
    "in Docker's envelope": lambda text: json.dumps({"log": CHANNELS["a 404"](text), "stream": "stdout"}) + "\n",
}


@pytest.mark.parametrize("before", ["", ACCESS * 1100], ids=["at the head", "deep in the log"])
@pytest.mark.parametrize("channel", CHANNELS)
def test_a_quotation_changes_nothing(channel, before):
    for name, text in QUOTED.items():
        log_parser = follow(serving() + before + CHANNELS[channel](text))
        log_parser.finish()
        run = log_parser.run
        found = (run.failures, run.stats, run.stopping, run.handled_allocation, log_parser.take_steps())
        assert (log_parser.take_finished(), *found) == ([], [], [], False, False, []), name


@pytest.mark.parametrize("channel", CHANNELS)
def test_a_real_crash_in_the_same_second_is_still_read(channel):
    [failure] = failures(serving() + CHANNELS[channel](logs.CONTEXT_ERROR) + crash(60))
    assert (failure.kind, failure.fatal, failure.step.prefill_tokens) == ("gpu_allocation", True, 2046)


@pytest.mark.parametrize("status", ["404 Not Found", "500 Internal Server Error"])
@pytest.mark.parametrize("path", ["torch.OutOfMemoryError", "v1/models?q=std::bad_alloc", "EngineDeadError"])
def test_a_path_is_no_error(path, status):
    assert failures(serving() + f'INFO:     10.0.0.7:41000 - "GET /{path} HTTP/1.1" {status}\n') == []


@pytest.mark.parametrize(
    "log",
    [
        printed("INFO rollout: prompt='2+2?'\n" + logs.traceback("train.py:<module>", logs.torch_oom()), "Actor pid=7"),
        f"ERROR app: prompt='2+2?' failed: {logs.torch_oom()}\n",
        json.dumps({"level": "error", "prompt": "2+2?", "error": logs.torch_oom()}) + "\n",
        logged(
            logs.traceback("vllm/v1/engine/core.py:step", logs.torch_oom()), 60, level="ERROR", origin="protocol.py"
        ),
    ],
    ids=["after a prompt", "an application's error", "the same as JSON", "the engine in a parser's module"],
)
def test_a_real_error_beside_a_clients_text_is_read(log):
    assert [failure.kind for failure in failures(serving() + log)] == ["gpu_allocation"]


def test_settings_are_read_though_they_hold_a_label():
    [run], _ = read(serving(arguments="'chat_template': \"{'content': 'x'}\", 'max_num_seqs': 7"))
    assert "--max-num-seqs" in run.launch.flags


def test_a_warning_of_any_module_cannot_announce_a_crash():
    [run], _ = read(serving() + logged(f"Could not read this: {crash(60)}", 60, API, "WARNING", "plugin.py"))
    assert (run.failures, run.stopping) == ([], False)


def test_a_paste_without_line_breaks_keeps_the_crash_after_a_warning():
    log = serving() + CHANNELS["ignored fields"]("best_of") + logged(logs.torch_oom(), 70, level="ERROR")
    assert [failure.kind for failure in failures(log.replace("\n", " "))] == ["gpu_allocation"]


def test_the_end_of_a_log_is_read_after_a_response():
    log = serving() + logged("Generated response a: output: 'Yes', finish_reason: stop", 60, API, origin="logger.py")
    assert [each.kind for each in failures(log + "serve.sh: line 3:  41 Killed    vllm serve m\n")] == ["process_died"]


def test_a_processor_that_fails_on_the_profiles_dummy_input_is_the_cause():
    error = "ValueError: Failed to apply AProcessor on data={}"
    assert [failure.message for failure in failures(logs.start() + logs.refusal(error=error))] == [error]
