"""`oomwatch run` around a simulated server. Whatever happens to the watcher, the server goes on."""

import contextlib
import fcntl
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import termios
import time
from pathlib import Path

import psutil
import pytest

from oomwatch.supervisor.signal_targets import is_running
from tests.support import scripted_server, vllm_log
from tests.support.daemon import OOMWATCH, PATIENCE_SECONDS, Daemon, clean_env, eventually
from tests.support.metrics_endpoint import MetricsEndpoint
from tests.support.real_vllm import ended_afterwards

SERVER = [sys.executable, scripted_server.__file__]
START = vllm_log.start_up() + vllm_log.ready()


class Supervised(Daemon):
    def tell(self, action, argument=None):
        self.process.stdin.write(json.dumps([action, argument]).encode() + b"\n")
        self.process.stdin.flush()

    def finish(self, status=0):
        self.tell("exit", status)
        return self.process.wait(PATIENCE_SECONDS)

    def watcher(self):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if scripted_server.__file__ not in child.cmdline())

    def assert_server_works(self):
        proof = self.out_file.with_suffix(".proof")
        self.tell("touch", str(proof))
        eventually(proof.exists, "the server to go on")
        proof.unlink()


@pytest.fixture
def run(tmp_path):
    with contextlib.ExitStack() as stack:
        endpoint = stack.enter_context(MetricsEndpoint())

        def start(*options, argv=SERVER, **popen):
            own = ["--vllm-url", endpoint.url, "--listen", "127.0.0.1:0", "--data-dir", tmp_path / "data"]
            arguments = ["run", *own, *options, "--", *argv]
            daemon = Supervised(tmp_path, arguments, stdin=subprocess.PIPE, start_new_session=True, **popen)
            stack.enter_context(ended_afterwards(daemon.process))
            return daemon

        yield start


def test_output_passes_unchanged_and_a_clean_end_is_zero(run):
    daemon = run()
    daemon.tell("out", "\x1b[1mone\r\ntwo \N{SNOWMAN} without a newline")
    daemon.tell("err", "progress 10%\rprogress 100%\n")
    assert daemon.finish() == 0
    assert daemon.out_file.read_bytes() == "ready\n\x1b[1mone\r\ntwo \N{SNOWMAN} without a newline".encode()
    assert b"progress 10%\rprogress 100%\n" in daemon.err_file.read_bytes()


def test_a_dead_engine_is_diagnosed_last_and_ends_non_zero_although_vllm_exits_zero(run, tmp_path):
    daemon = run("--termination-log", tmp_path / "termination")
    daemon.tell("out", START + vllm_log.prefill_oom())
    daemon.tell("err", vllm_log.shutdown())
    assert daemon.finish(0) == 1
    (incident,) = daemon.printed_incidents()
    assert incident["cause"] == "prefill_activations"
    assert incident["title"] in daemon.err.partition("Application shutdown complete")[2]
    assert incident["title"] in (tmp_path / "termination").read_text()


@pytest.mark.parametrize(
    ("function", "status", "fatal"), [("score", 0, False), ("score", 1, True), ("<module>", 0, True)]
)
def test_a_job_keeps_its_status_after_an_oom_in_its_own_code(run, tmp_path, function, status, fatal):
    daemon = run("--termination-log", tmp_path / "termination").wait_ready()
    error = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 448.00 MiB."
    daemon.tell("out", f'Traceback (most recent call last):\n  File "/app/job.py", line 3, in {function}\n{error}\n')
    daemon.wait_incidents()
    assert daemon.finish(status) == status
    assert [incident["fatal"] for incident in daemon.printed_incidents()] == [fatal]
    assert bool((tmp_path / "termination").read_text()) == fatal


def test_the_commands_own_status_is_kept(run):
    assert run().finish(7) == 7


def test_a_kill_is_reported_and_ends_as_a_shell_would(run):
    daemon = run()
    daemon.tell("out", START)
    daemon.tell("signal", signal.SIGKILL)
    assert daemon.process.wait(PATIENCE_SECONDS) == 137
    assert [incident["cause"] for incident in daemon.printed_incidents()] == ["killed"]


def test_signals_pass_through_and_a_requested_stop_is_no_incident(run):
    daemon = run().wait_ready()
    daemon.tell("out", START)
    eventually(lambda: "Starting vLLM" in daemon.out)
    for number in (signal.SIGUSR1, signal.SIGHUP, signal.SIGINT):
        daemon.process.send_signal(number)
        eventually(lambda number=number: f"got signal {number:d}" in daemon.out, number.name)
    assert daemon.stop() == 143
    assert (daemon.out.count("got signal"), daemon.printed_incidents()) == (3, [])


def test_a_crashed_watcher_is_started_again_with_the_ledger(run):
    daemon = run().wait_ready()
    daemon.tell("out", START)
    eventually(lambda: daemon.status()["ledger"]["weights_bytes"])
    daemon.watcher().kill()
    daemon.assert_server_works()
    daemon.wait_ready(starts=2)
    daemon.tell("out", vllm_log.prefill_oom())
    assert daemon.finish() == 1
    (incident,) = daemon.printed_incidents()
    assert incident["ledger"]["weights_bytes"] == 14.25 * 2**30


@pytest.mark.parametrize("was_reported", [False, True])
def test_a_watcher_that_dies_after_the_failure_neither_loses_it_nor_repeats_it(run, was_reported):
    daemon = run().wait_ready()
    daemon.tell("out", START)
    daemon.tell("flood", 1)
    daemon.assert_server_works()
    eventually(lambda: daemon.status()["ledger"]["weights_bytes"])
    watcher = daemon.watcher()
    if not was_reported:
        watcher.suspend()
    daemon.tell("out", vllm_log.prefill_oom())
    eventually(daemon.printed_incidents if was_reported else lambda: "OutOfMemoryError" in daemon.out)
    watcher.kill()
    eventually(lambda: not watcher.is_running())
    assert daemon.finish() == 1
    assert [incident["cause"] for incident in daemon.printed_incidents()] == ["prefill_activations"]


def test_a_stuck_watcher_holds_up_no_output_and_still_gets_the_failure(run):
    daemon = run().wait_ready()
    watcher = daemon.watcher()
    watcher.suspend()
    daemon.tell("flood", 30)
    daemon.tell("out", vllm_log.prefill_oom())
    daemon.assert_server_works()
    watcher.resume()
    assert daemon.finish() == 1
    assert daemon.out.count("x" * 99 + "\n") == 300_000


def test_a_flood_loses_neither_the_error_nor_the_start_and_is_said_to_be_cut(run, tmp_path):
    request = "ERROR 05-01 11:00:20 [serving.py:1] Error in chat completion stream generator.\n"
    (tmp_path / "log").write_text(START + "x" * 99 + "\n" * 4_000_000 + vllm_log.prefill_oom() + request * 50_000)
    daemon = run(argv=["sh", "-c", 'read go; cat "$0"; touch "$0.done"; read go', tmp_path / "log"]).wait_ready()
    (watcher,) = [child for child in psutil.Process(daemon.process.pid).children() if child.name() != "sh"]
    watcher.suspend()
    daemon.tell("go")
    eventually((tmp_path / "log.done").exists)
    watcher.resume()
    (incident,) = daemon.wait_incidents()
    assert (incident["cause"], incident["ledger"]["weights_bytes"]) == ("prefill_activations", 14.25 * 2**30)
    assert "dropped" in daemon.err and "dropped" in str(incident["not_observed"])


def is_full(pipe):
    waiting = int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
    return waiting > fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) / 2


@pytest.mark.parametrize("watcher_dies", [False, True])
def test_with_a_stalled_reader_one_signal_stops_a_command_that_logs_its_shutdown(run, watcher_dies):
    script = 'trap "seq 200000; exit 5" TERM; while :; do echo busy; done'
    daemon = run(argv=["sh", "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    eventually(lambda: is_full(daemon.process.stdout))
    if watcher_dies:
        children = psutil.Process(daemon.process.pid).children
        (watcher,) = eventually(lambda: [child for child in children() if child.name() != "sh"])
        watcher.kill()
        eventually(lambda: not watcher.is_running())
    assert daemon.stop() == 5
    assert b"\n200000\n" in daemon.process.stdout.read()


def test_it_ends_with_the_command_and_a_stalled_reader_still_gets_every_byte(run):
    daemon = run(argv=["seq", "30000"], stdout=subprocess.PIPE)
    assert daemon.process.wait(PATIENCE_SECONDS) == 0
    assert daemon.process.stdout.read() == b"".join(b"%d\n" % number for number in range(1, 30001))


def test_a_script_needs_no_first_line(run, tmp_path):
    (tmp_path / "start").write_text('echo "started $1"; exit 3')
    (tmp_path / "start").chmod(0o755)
    daemon = run(argv=[tmp_path / "start", "a $b"])
    assert (daemon.process.wait(PATIENCE_SECONDS), daemon.out) == (3, "started a $b\n")


@pytest.mark.parametrize("option", ["--token-file", "--log", "--termination-log"])
def test_a_folder_in_place_of_a_file_gets_a_line_and_the_diagnosis_still_comes(run, tmp_path, option):
    daemon = run(option, tmp_path)
    daemon.tell("out", START + vllm_log.prefill_oom())
    assert (daemon.finish(), len(daemon.printed_incidents())) == (1, 1)
    assert "s a directory" in daemon.err
    # A page that was to have a token is never served without one.
    assert ("the live page is at" in daemon.err) == (option != "--token-file")


def test_standard_input_stays_the_commands_and_a_port_alone_is_on_loopback(run):
    daemon = run("--log", "-", "--listen", "0").wait_ready()
    daemon.tell("out", START + vllm_log.prefill_oom())
    assert (daemon.finish(), len(daemon.printed_incidents())) == (1, 1)
    assert "standard input, which is the command's" in daemon.err and daemon.url.startswith("http://127.0.0.1:")


def test_a_second_run_has_its_own_page_records_and_probe_and_the_commands_find_them(tmp_path):
    env = {**clean_env(), "XDG_STATE_HOME": str(tmp_path)}

    def oomwatch(*arguments):
        return subprocess.run([*OOMWATCH, *arguments], env=env, capture_output=True, text=True, check=True)

    with contextlib.ExitStack() as stack:
        daemons = []
        for _ in range(2):
            arguments = ["run", "--probe", "--vllm-url", stack.enter_context(MetricsEndpoint()).url, "--", *SERVER]
            daemons.append(Supervised(tmp_path, arguments, env, stdin=subprocess.PIPE, start_new_session=True))
            stack.enter_context(ended_afterwards(daemons[-1].process))
        first, second = sorted((daemon.wait_ready() for daemon in daemons), key=lambda each: "servers/2" in each.err)
        assert first.url != second.url and f"are in {tmp_path}/oomwatch/servers/2" in second.err
        assert "in use" not in str([daemon.source("probe") for daemon in daemons])
        assert f"oomwatch status {second.url}" in oomwatch("status").stderr
        second.tell("out", START + vllm_log.prefill_oom())
        assert (second.finish(), first.finish()) == (1, 0)
    [incident] = second.printed_incidents()
    assert incident["title"] in oomwatch("report", incident["id"][:8]).stdout
    assert f"--data-dir {tmp_path}/oomwatch/servers/2" in oomwatch("report").stderr


def test_where_no_watch_can_be_set_up_the_command_runs_unwatched(run):
    def allow_few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (6, 6))

    daemon = run(argv=["sh", "-c", "echo started; kill $$"], preexec_fn=allow_few_files)
    assert (daemon.process.wait(PATIENCE_SECONDS), daemon.out) == (-signal.SIGTERM, "started\n")
    assert "runs unwatched" in daemon.err


def test_a_repeated_option_gets_a_warning_unless_it_is_a_list_or_the_commands(run):
    options = ["--token", "first", "--token=second", "--gpu", "0", "--gpu", "1"]
    daemon = run(*options, argv=["echo", "--pid", "1", "--pid", "2"])
    assert daemon.process.wait(PATIENCE_SECONDS) == 0
    assert [line for line in daemon.err.splitlines() if "warning" in line] == [
        "oomwatch: warning: --token takes one value but was given 2 times; the last is used"
    ]


@pytest.mark.parametrize(("model", "is_back"), [(None, True), ("other/model", False)])
def test_time_down_ends_when_the_next_run_serves_the_same_model(run, tmp_path, model, is_back):
    first = run()
    first.tell("out", START + vllm_log.prefill_oom())
    assert first.finish() == 1
    (failure,) = first.printed_incidents()
    second = run("--termination-log", tmp_path / "termination").wait_ready()
    before = time.time()
    second.tell("out", START.replace(failure["launch"]["model"], model or failure["launch"]["model"]))
    eventually(lambda: second.status()["ledger"]["kv_tokens"])
    assert second.finish() == 0
    down = json.loads((tmp_path / f"data/reports/{failure['id']}.json").read_text())["impact"]["down_seconds"]
    assert before - 1 < failure["time"] + down < time.time() if is_back else down is None
    assert "oomwatch: incident" not in second.err and not (tmp_path / "termination").exists()


def test_time_down_ends_when_the_command_starts_vllm_again(run):
    daemon = run().wait_ready()
    daemon.tell("out", START + vllm_log.prefill_oom() + vllm_log.shutdown())
    daemon.wait_incidents()
    daemon.tell("out", START)
    eventually(lambda: daemon.incidents()[0]["impact"]["down_seconds"], "the time down")
    assert daemon.finish() == 0


def test_closed_output_never_reaches_the_server(run):
    daemon = run(stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    daemon.process.stdout.close()
    daemon.tell("flood", 1)
    daemon.tell("err", "more\n")
    daemon.assert_server_works()
    daemon.tell("out", START + vllm_log.prefill_oom())
    assert daemon.finish() == 1


def test_streams_that_are_closed_from_the_start_reach_the_command_open(tmp_path):
    with MetricsEndpoint() as endpoint:
        own = ["--vllm-url", endpoint.url, "--listen", "127.0.0.1:0", "--data-dir", str(tmp_path)]
        command = [*OOMWATCH, "run", *own, "--", "sh", "-c", "cat && echo out && echo err >&2 && exit 7"]
        assert subprocess.run(["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *command], timeout=60).returncode == 7


def test_a_busy_port_and_an_unusable_folder_get_a_line_each_and_the_diagnosis_still_comes(run, tmp_path):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        listen = ["--listen", f"127.0.0.1:{busy.getsockname()[1]}", "--public-url", "http://box:{port}"]
        daemon = run(*listen, "--data-dir", tmp_path / "file/data")
        daemon.tell("out", START + vllm_log.prefill_oom())
        assert daemon.finish() == 1
    assert "without the page" in daemon.err and "http://box" not in daemon.err
    assert "records are kept only until" in daemon.err
    assert len(daemon.printed_incidents()) == 1


@pytest.mark.parametrize(("argv", "named"), [([], "name the command"), (["no-such-vllm"], "no-such-vllm")])
def test_a_command_that_cannot_run_gets_one_line(run, argv, named):
    daemon = run(argv=argv)
    assert daemon.process.wait(PATIENCE_SECONDS) == 2
    assert (daemon.err.count("\n"), named in daemon.err) == (1, True)


def test_in_front_of_a_terminal_the_server_has_one(run):
    ours, theirs = os.openpty()
    daemon = run(stdout=theirs)
    daemon.tell("terminal")
    assert daemon.finish() == 0
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"terminal: True\r\n" in terminal.read(1000)


def test_a_command_that_is_not_vllm_gets_no_diagnosis_and_nothing_of_ours(run):
    daemon = run("--token", "sesame", argv=["sh", "-c", "env; exit 1"])
    assert (daemon.process.wait(PATIENCE_SECONDS), daemon.printed_incidents()) == (1, [])
    assert "PYTHONUNBUFFERED" in daemon.out
    assert "sesame" not in daemon.out


def test_a_script_that_dies_of_a_stop_signal_does_not_orphan_the_server(run):
    daemon = run(argv=["sh", "-c", '"$@"; echo not reached', "sh", *SERVER])
    eventually(lambda: "ready" in daemon.out)
    descendants = psutil.Process(daemon.process.pid).children(recursive=True)
    assert daemon.stop() == 143
    assert [process for process in descendants if is_running(process.pid)] == []


def test_a_process_that_the_command_leaves_running_keeps_its_output(run):
    daemon = run(argv=["sh", "-c", 'exec 3<&0; "$@" <&3 &', "sh", *SERVER])
    assert daemon.process.wait(PATIENCE_SECONDS) == 0
    daemon.tell("out", "still here\n")
    eventually(lambda: "still here" in daemon.out)
    daemon.tell("exit", 0)


@pytest.mark.parametrize("wrapper", [[], ["setsid"]])
def test_in_a_terminal_ctrl_c_arrives_once_and_no_json_buries_the_diagnosis(run, wrapper):
    ours, theirs = os.openpty()
    os.set_blocking(ours, False)
    shown = bytearray()

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(ours, 65536))
        return text in shown

    def take_terminal():
        fcntl.ioctl(1, termios.TIOCSCTTY, 0)

    daemon = run(argv=[*wrapper, *SERVER], stdout=theirs, stderr=theirs, preexec_fn=take_terminal)
    # After Ctrl-C the watcher gets only seconds, too few to start in on a busy machine.
    eventually(lambda: shows(b"ready") and shows(b"http://127.0.0.1:"))
    os.write(ours, b"\x03")
    eventually(lambda: shows(b"got signal 2"))
    daemon.tell("out", START + vllm_log.prefill_oom())
    daemon.tell("exit", 0)
    eventually(lambda: shows(b"Report: "))
    assert (daemon.process.wait(PATIENCE_SECONDS), shown.count(b"got signal"), shows(b"oomwatch_incident")) == (
        1,
        1,
        False,
    )
    os.close(ours)
    os.close(theirs)


def test_as_pid_1_it_reaps_orphans_and_obeys_signals(run):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this kernel allows no PID namespace")
    daemon = run(command=[*unshare, *OOMWATCH]).wait_ready()
    (init,) = psutil.Process(daemon.process.pid).children()
    daemon.tell("orphan")
    daemon.assert_server_works()
    eventually(lambda: len(init.children()) == 2, "the orphan to be reaped")
    init.terminate()
    assert daemon.process.wait(PATIENCE_SECONDS) == 143


def test_the_command_is_the_one_that_run_was_given(run, tmp_path):
    (tmp_path / "vllm").write_text(f"#!{sys.executable}\n{Path(scripted_server.__file__).read_text()}")
    (tmp_path / "vllm").chmod(0o755)
    typed = ["env", "A=1", f"{tmp_path}/vllm", "serve", "org/m", "--api-key"]
    daemon = run(argv=[*typed, "hunter22"])
    daemon.wait_ready()
    eventually(lambda: daemon.status()["launch"]["argv"] == [*typed, "REDACTED"], "the command to be read")
