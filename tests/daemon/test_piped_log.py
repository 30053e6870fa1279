"""A real `oomwatch watch` at the end of a pipe."""

import os
import subprocess
import time
from datetime import datetime, timezone

from tests.support import vllm_log
from tests.support.daemon import OOMWATCH, PATIENCE_SECONDS, eventually

START = vllm_log.start_up() + vllm_log.ready()


def docker_logs(text, age=0):
    """As `docker logs -t` prints it."""
    stamp = datetime.fromtimestamp(time.time() - age, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")
    return "".join(f"{stamp} {line}\n" for line in text.splitlines()).encode()


def test_an_old_failure_keeps_its_time_and_none_is_reported_twice(rig):
    def watch(history):
        daemon = rig.watch("--log", "-", log=False, stdin=subprocess.PIPE)
        daemon.process.stdin.write(history)
        daemon.process.stdin.flush()
        return daemon

    def life(pid):
        return vllm_log.start_up(pid) + vllm_log.ready(pid) + vllm_log.prefill_oom(pid)

    history = docker_logs(life(1), 7200) + docker_logs(life(2), 3600) + docker_logs(START, 60)
    first = watch(history)
    [old] = first.wait_incidents()
    assert time.time() - 3600 - 10 * PATIENCE_SECONDS < old["time"] < time.time() - 3600

    began, failure = time.time(), docker_logs(vllm_log.prefill_oom())
    first.process.stdin.write(failure.rstrip())
    first.process.stdin.close()
    new = first.wait_incidents(2)[-1]
    assert (new["cause"], new["ledger"]["weights_bytes"]) == ("prefill_activations", 14.25 * 2**30)
    assert new["time"] > began - 1
    # The old one must fire no alert.
    assert 'oomwatch_incidents_total{cause="prefill_activations",fatal="true"} 1.0' in first.text("/metrics")
    assert "standard input has ended" in first.wait_source("log", "down")["reason"]
    assert first.stop() == 0

    second = watch(history + failure + docker_logs(life(3)))
    eventually(second.printed_incidents, "the failure that was missed")
    assert second.stop() == 0
    assert len(second.printed_incidents()) == 1 and second.printed_incidents()[0]["repeat"]["count"] == 3


def test_a_terminal_is_refused(rig):
    ours, theirs = os.openpty()
    command = [*OOMWATCH, "watch", "--log", "-", "--vllm-url", rig.endpoint.url, "--data-dir", rig.data_dir]
    result = subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    os.close(ours)
    os.close(theirs)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and "is a terminal" in result.stderr


def test_a_link_to_standard_output_is_refused(rig):
    """Images link a log file to /dev/stdout. In oomwatch, that leads to its own."""
    (rig.folder / "link").symlink_to("/dev/stdout")
    command = [*OOMWATCH, "watch", "--log", rig.folder / "link", "--vllm-url", rig.endpoint.url]
    command += ["--data-dir", rig.data_dir, "--listen", "127.0.0.1:0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert result.returncode == 2 and "oomwatch's own output" in result.stderr
