"""`oomwatch run` around a simulated server. Whatever happens to the watcher, the server goes on."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import termios

import psutil
import pytest

from oomwatch.supervisor.signal_targets import is_running
from tests.support import scripted_server, vllm_log
from tests.support.daemon import OOMWATCH, PATIENCE_SECONDS, Daemon, eventually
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
        daemon = run("--listen", f"127.0.0.1:{busy.getsockname()[1]}", "--data-dir", tmp_path / "file/data")
        daemon.tell("out", START + vllm_log.prefill_oom())
        assert daemon.finish() == 1
    assert "without the page" in daemon.err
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
    eventually(lambda: shows(b"ready"))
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
