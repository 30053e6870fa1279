"""`rehearse` on a real vLLM: recorded drills replayed, the largest image, and the pool from an installed wheel."""

import json

import pytest

from oomwatch.engine.cards import CARDS
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.units import GIB
from oomwatch.rehearsal.loads import NAMES
from oomwatch.report.render import render_report
from tests.drills.catalog import DRILLS, LLAMA, MIDDLE
from tests.drills.test_replay import lines, replay
from tests.support import package
from tests.support.install_vllm import NEWEST
from tests.support.real_rehearsal import rehearse

pytestmark = [pytest.mark.drill, pytest.mark.timeout(3000)]


def rehearse_drill(folder, name, options):
    drill = DRILLS[name]
    card = next(name for name, card in CARDS.items() if card == drill.card)
    return rehearse(folder, f"--gpu-memory {card} {options}", f"vllm serve {drill.model} {drill.flags}", drill.version)


def recorded_log(folder, name):
    (folder / "recorded.log").write_text("".join(json.loads(line).get("log", "") for line in lines(name)))
    return folder / "recorded.log"


def only(load):
    return f"--skip {','.join(name for name in NAMES if name != load)}"


@pytest.mark.parametrize(
    "name", [f"4-bit-logprobs-{NEWEST}", f"long-prompts-{MIDDLE}", f"penalties-{MIDDLE}", f"image-{MIDDLE}"]
)
def test_a_replay_of_the_recorded_log_fails_as_the_drill_did(tmp_path, name):
    status, result = rehearse_drill(tmp_path, name, f"--replay {recorded_log(tmp_path, name)}")
    (load,), (incident,) = result["loads"], result["incidents"]
    assert (status, load["name"], load["survived"]) == (1, "replay", False)
    assert (incident["cause"], incident["phase"]) == DRILLS[name].verdicts[-1]
    assert any(note.endswith("was reproduced.") for note in result["notes"])


@pytest.mark.parametrize("name", [f"4-bit-logprobs-{NEWEST}"])
def test_prompt_logprobs_find_a_failure_that_comes_after_a_prompt_s_first_step(tmp_path, name):
    status, result = rehearse_drill(tmp_path, name, only("prompt-logprobs"))
    assert (status, result["attempts"][0]["load"], result["attempts"][0]["phase"]) == (1, "prompt-logprobs", "prefill")


@pytest.mark.parametrize("name", [f"full-pool-{NEWEST}"])
def test_a_replayed_demand_runs_the_pool_out_until_it_is_fixed(tmp_path, name):
    # The episode fell between two of the log's lines. The daemon saw it in the metrics.
    (tmp_path / "report.json").write_text(render_report(PostMortem(replay(name, 0.1).incidents[-1]), "json"))
    status, result = rehearse_drill(tmp_path, name, f"--fix --replay {tmp_path / 'report.json'}")
    assert [(each["survived"], each["phase"]) for each in result["attempts"]] == [(False, "kv_growth"), (True, None)]
    assert (status, result["fix"]["checked"], result["loads"][0]["survived"]) == (0, "restart", True)
    assert any(note.endswith("was reproduced.") for note in result["notes"])


@pytest.mark.parametrize("name", [f"image-{NEWEST}"])
def test_the_largest_image_finds_an_encoder_that_was_not_profiled(tmp_path, name):
    status, result = rehearse_drill(tmp_path, name, only("images"))
    (incident,) = result["incidents"]
    assert (status, result["attempts"][0]["load"], incident["cause"]) == (1, "images", "multimodal_encoder")
    assert "rehearse-images-" in incident["requests"][0]["id"]


@pytest.mark.parametrize("version", [MIDDLE])
def test_an_installed_wheel_finds_a_real_h100_s_pool(tmp_path, monkeypatch, version):
    """llm-d-planner's log of these flags on a real H100 has 58.11 GiB: see benchmarks/gpusim_fidelity.py."""
    installed = package.install(package.wheel(tmp_path), tmp_path)
    flags = "--no-enable-prefix-caching --dtype bfloat16 --max-model-len 8192 --gpu-memory-utilization 0.95"
    # So that it builds the simulation from its own sources.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    command = f"vllm serve {LLAMA} {flags}"
    options = f"--gpu-memory H100 {only('long-prompt')}"
    status, result = rehearse(tmp_path, options, command, version, oomwatch=[installed / "oomwatch"])
    assert (status, result["simulated"]) == (0, True)
    assert result["ledger"]["kv_pool_bytes"] == pytest.approx(58.11 * GIB, abs=0.1 * GIB)
