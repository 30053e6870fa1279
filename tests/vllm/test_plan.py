"""`plan` against a real vLLM's own account of its pool."""

import json
import re
import subprocess
import sys

import pytest

from oomwatch.engine.cards import CARDS
from tests.support import real_vllm
from tests.support.install_vllm import NEWEST

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1500)]

MODEL = "Qwen/Qwen2.5-7B-Instruct"
FLAGS = ["--enforce-eager", "--kv-cache-memory-bytes", "1000000000", "--max-model-len"]


def plan(*flags, options=()):
    command = [sys.executable, "-m", "oomwatch", "plan", "--format", "json", *options, "--", *flags]
    done = subprocess.run(command, cwd=real_vllm.models_folder(), capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return done.returncode, json.loads(done.stdout)


def plan_for(length):
    command = real_vllm.command(0, MODEL, *FLAGS, length)
    return plan(*command, options=["--vllm-version", NEWEST, "--gpu-memory", "RTX-4090"])


def test_tokens_and_longest_context_match_the_servers_log(tmp_path):
    status, refused = plan_for(32768)
    longest = refused["longest_context"]
    assert (status, refused["cause"]) == (1, "context_exceeds_kv")
    assert plan_for(longest + 1)[0] == 1
    status, accepted = plan_for(longest)
    assert status == 0

    # Left to choose, vLLM takes the longest context that it accepts, so one start shows both sides of the limit.
    log_file = tmp_path / "vllm.log"
    with (
        real_vllm.machine(NEWEST, CARDS["RTX-4090"]) as environment,
        real_vllm.serve(environment, log_file, MODEL, *FLAGS, -1) as server,
    ):
        assert server.wait_started(), log_file.read_text()[-3000:]
        log = log_file.read_text()
    tokens = int(re.search(r"KV cache size: ([\d,]+) tokens", log)[1].replace(",", ""))
    assert int(re.search(r"reduced max_model_len from 32768 to (\d+)", log)[1]) == longest
    assert accepted["ledger"]["kv_tokens"] == tokens
    assert accepted["concurrency"] == float(re.search(r"per request: ([\d.]+)x", log)[1])

    _, replanned = plan("--max-model-len", str(longest + 1), options=["--from", str(log_file)])
    assert (replanned["cause"], replanned["longest_context"]) == ("context_exceeds_kv", longest)
