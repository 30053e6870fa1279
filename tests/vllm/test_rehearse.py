"""Rehearsals of a real vLLM. CI runs the first."""

import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from oomwatch.records.units import GIB
from tests.drills import loads
from tests.drills.attempt import Attempt
from tests.drills.catalog import CARD_24, DRILLS, MIDDLE, SEVEN_B, SHORT
from tests.support import real_vllm
from tests.support.daemon import clean_env
from tests.support.install_vllm import NEWEST
from tests.support.real_rehearsal import rehearse

pytestmark = pytest.mark.timeout(3000)
SMALL = "Qwen/Qwen2.5-0.5B-Instruct"


def assert_every_load_was_measured(result):
    named = {load["name"]: load for load in result["loads"]}
    assert named["long-prompt"]["phase"] == named["prompt-logprobs"]["phase"] == "prefill"
    assert named["full-batch"]["phase"] == "decode" or "decode step" in named["full-batch"]["note"]
    for load in result["loads"]:
        assert load["survived"] and load["working_bytes"] > 0 and load["headroom_bytes"] is not None, load
    assert result["incidents"] == []


def cured(folder, version, options=""):
    """Return the command that `--fix` proves for that of the drill with long prompts."""
    command = f"vllm serve {SEVEN_B} {DRILLS[f'long-prompts-{version}'].flags} --port 8000"
    status, result = rehearse(folder, f"--gpu-memory RTX-4090 --fix {options}", command, version)
    first = result["attempts"][0]
    assert (first["survived"], first["cause"], first["phase"]) == (False, "prefill_activations", "prefill")
    assert (status, result["survived"], result["simulated"], result["fix"]["checked"]) == (0, True, True, "restart")
    assert "--port 8000" in result["command"] and "dummy" not in result["command"] and "--host" not in result["command"]
    assert_every_load_was_measured(result)
    return result["command"]


@pytest.mark.vllm
def test_a_tight_command_fails_in_prefill_and_fix_cures_it(tmp_path):
    cured(tmp_path, NEWEST, "--context 8K")


def the_drills_loads(attempt):
    loads.long_prompts(4, 8000)(attempt)
    loads.long_prompts(4, 7000, prompt_logprobs=1)(attempt)
    loads.many_penalties(attempt)


@pytest.mark.drill
@pytest.mark.parametrize("version", [NEWEST, MIDDLE])
def test_in_drills_the_fixed_command_survives_loads_that_it_did_not_choose(tmp_path, version):
    flags, port = shlex.split(cured(tmp_path, version))[3:], real_vllm.free_port()
    drill = replace(DRILLS[f"long-prompts-{version}"], load=the_drills_loads)
    outcome = Attempt(drill, tmp_path / "drill").run(real_vllm.command(port, SEVEN_B, *flags), port)
    assert outcome.survived and not any(incident["fatal"] for incident in outcome.incidents)


@pytest.mark.drill
@pytest.mark.parametrize("version", [NEWEST, MIDDLE])
def test_in_drills_a_safe_command_survives_on_stand_ins_that_were_set_up_from_outside(tmp_path, version):
    # Before 0.34, vLLM leaves no room for prompt logprobs.
    share = "--gpu-memory-utilization 0.8" * (version == MIDDLE)
    with real_vllm.machine(version, CARD_24) as environment:
        command = f"vllm serve {SEVEN_B} {SHORT} {share} --load-format dummy --api-key secret --served-model-name other"
        status, result = rehearse(tmp_path, "", command, environment=environment)
    assert (status, result["survived"], result["simulated"]) == (0, True, True)
    assert result["ledger"]["weights_bytes"] == pytest.approx(14.25 * GIB, rel=0.01)
    assert_every_load_was_measured(result)


@pytest.mark.drill
@pytest.mark.parametrize("version", [MIDDLE])
def test_in_drills_a_command_that_survives_only_its_first_start_fails(tmp_path, version):
    command = f"vllm serve {SEVEN_B} --max-model-len 8192 --max-num-seqs 32 --gpu-memory-utilization 0.875"
    status, result = rehearse(tmp_path, "--gpu-memory RTX-4090 --skip full-pool", command, version)
    assert (status, result["incidents"][0]["cause"]) == (1, "logprobs")
    assert result["summary"].endswith("after a restart.")
    assert "Directly load" in Path(result["attempts"][0]["log"]).read_text()


@pytest.mark.gpu
def test_a_small_model_survives_on_a_real_gpu(tmp_path):
    if not (shutil.which("nvidia-smi") and shutil.which("vllm")) or subprocess.run("nvidia-smi").returncode:
        pytest.skip("needs an NVIDIA GPU, and vLLM on PATH")
    command = f"vllm serve {SMALL} {SHORT} --load-format dummy --gpu-memory-utilization 0.3"
    status, result = rehearse(tmp_path, "", command, environment=clean_env() | {"HF_HUB_OFFLINE": "1"})
    assert (status, result["survived"], result["simulated"]) == (0, True, False)
    assert_every_load_was_measured(result)
