"""The probe in a real vLLM, with each of its model runners."""

import re
import subprocess
import time

import pytest

from oomwatch.records.units import MIB
from tests.drills.attempt import EXIT_SECONDS
from tests.drills.catalog import CARD_24, EAGER, MIDDLE, SEVEN_B, SHORT, VISION, pool
from tests.drills.probed import PLUGINS, SMALL, run_probed, serve_probed, serve_whatever_befalls_the_probe, steps_led_by
from tests.support import real_vllm
from tests.support.daemon import eventually
from tests.support.install_vllm import NEWEST

pytestmark = [pytest.mark.drill, pytest.mark.timeout(2400), pytest.mark.parametrize("version", [NEWEST, MIDDLE])]

JOB = f"""
import sys, vllm
llm = vllm.LLM({SMALL!r}, load_format="dummy", enforce_eager=True, max_model_len=8192)
llm.generate([{{"prompt_token_ids": [100] * 5000}}], vllm.SamplingParams(max_tokens=5, ignore_eos=True))
print("generated", flush=True)
sys.stdin.read()
"""


def test_vllm_serves_whatever_befalls_the_probe(tmp_path, version):
    serve_whatever_befalls_the_probe(tmp_path, version)


def test_an_offline_job_is_seen_and_has_the_same_pool_as_without_the_probe(tmp_path, version):
    def pool_tokens(output):
        return re.findall(r"KV cache size: ([\d,]+) tokens", output)[-1]

    began = time.time()
    with (
        real_vllm.machine(version, CARD_24) as environment,
        run_probed(tmp_path, environment, "python", "-c", JOB) as job,
    ):
        eventually(lambda: "generated" in job.out or job.process.poll(), "the job", real_vllm.START_SECONDS)
        steps = steps_led_by(job, "", began, 2)
        assert [(step["phase"], step["requests"][0]["prompt_tokens"]) for step in steps[:2]] == [("prefill", 5000), ("decode", 5000)]  # fmt: skip
        job.process.stdin.close()
        assert job.process.wait(EXIT_SECONDS) == 0
    with real_vllm.machine(version, CARD_24) as environment:
        options = {"env": environment, "cwd": real_vllm.models_folder(), "input": "", "text": True}
        alone = subprocess.run(["python", "-c", JOB], capture_output=True, check=True, **options)
    assert pool_tokens(job.out + job.err) == pool_tokens(alone.stdout + alone.stderr)


def test_each_stage_of_a_pipeline_has_its_steps_and_the_gpus_time(tmp_path, version):
    flags = f"{SHORT} --pipeline-parallel-size 2 --max-num-batched-tokens 8192 {pool(2)}"
    with (
        real_vllm.machine(version, CARD_24, 2) as environment,
        serve_probed(tmp_path, environment, SEVEN_B, flags) as (server, daemon),
    ):
        assert all(server.complete(100, 5))
        began = time.time()
        assert all(server.complete(8000, 5, request_id="long"))
        took = time.time() - began
        steps = [step for step in steps_led_by(daemon, "long", began, 2) if step["phase"] == "prefill"]
        assert steps
        # Half the layers have 3.3 billion weights, and the card does 165 trillion operations a second.
        assert all(step["prefill_tokens"] * 2 * 3.3e9 / 165e12 * 0.9 < step["seconds"] < took for step in steps)
        eventually(lambda: [gpu["working_bytes"].get("prefill", 0) > 400 * MIB for gpu in daemon.status()["gpus"]] == [True] * 2)  # fmt: skip


def test_an_oom_on_the_second_gpu_names_its_rank_and_the_request(tmp_path, version):
    flags = f"{SHORT} --tensor-parallel-size 2 --worker-extension-cls cacheless.Extension {pool(2)}"
    with (
        real_vllm.machine(version, CARD_24, 2, VLLM_SERVER_DEV_MODE="1", PYTHONPATH=PLUGINS) as environment,
        serve_probed(tmp_path, environment, SEVEN_B, flags) as (server, daemon),
        real_vllm.neighbour(environment) as take,
    ):
        assert all(server.complete(100, 5, 4))
        assert server.request("/collective_rpc", {"method": "empty_cache"})
        while take(64 * MIB, gpu=1):
            pass
        # The answer may never come: the other rank waits for the one that failed.
        body = {"model": SEVEN_B, "prompt": [200] * 2000, "max_tokens": 1, "request_id": "culprit"}
        server.request("/v1/completions", body, timeout=10)
        (incident,) = eventually(daemon.printed_incidents, "the incident")
        assert (incident["rank"], incident["phase"]) == (1, "prefill")
        assert "culprit" in incident["requests"][0]["id"]
        assert incident["allocator"]["live_bytes"] > 0


def test_an_images_peak_is_the_encoders(tmp_path, version):
    flags = f"{EAGER} --max-model-len 8192 --max-num-batched-tokens 512 --skip-mm-profiling {pool(1)}"
    with (
        real_vllm.machine(version, CARD_24) as environment,
        serve_probed(tmp_path, environment, VISION, flags) as (server, daemon),
    ):
        began = time.time()
        assert all(server.describe_image(2000))
        step = max(steps_led_by(daemon, "chatcmpl", began), key=lambda step: step["working_bytes"])
        assert (step["work"], step["requests"][0]["media_items"]) == ("encoder", 1)
