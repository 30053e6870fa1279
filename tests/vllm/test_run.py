"""The drills that CI runs, on the newest vLLM: each failure is reported once, and its first fix ends it."""

import threading
from dataclasses import replace

import psutil
import pytest

from tests.drills.attempt import Attempt
from tests.drills.catalog import DRILLS, SEVEN_B, SHORT
from tests.drills.runner import run_drill
from tests.support import package, real_vllm
from tests.support.install_vllm import NEWEST
from tests.support.truth import agreement, true_phases

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1500)]


def passed(name, folder, **options):
    result = run_drill(DRILLS[f"{name}-{NEWEST}"], folder, **options)
    assert not result.shortfalls, f"{result}\n{result.failure.output[-3000:]}"
    assert result.restart.status == 0
    assert {incident["provenance"] for incident in result.failure.incidents} == {"simulated"}
    return result.failure


def test_from_load_through_every_phase_to_a_real_out_of_memory_error(tmp_path):
    failure = passed("every-phase", tmp_path, recorded=True)
    (exhaustion, fatal), timeline = failure.incidents, failure.timeline
    assert any("torch.OutOfMemoryError" in evidence["text"] for evidence in fatal["evidence"])
    assert (failure.status, fatal["title"] in failure.output) == (1, True)
    assert exhaustion["impact"]["preemptions"] > 0

    found = [(span["start"], span["end"], span["phase"]) for span in timeline["phases"]]
    truth = [span for span in true_phases(failure.events) if span[1] <= found[-1][1]]
    scores = agreement(truth, found)
    print("agreement with vLLM's own steps:", scores)
    assert scores.keys() >= {"prefill", "decode", "kv_growth"}
    assert min(scores.values()) >= 0.9, scores
    assert {"init", "weights"} <= {span["stage"] for span in timeline["phases"] if span["phase"] == "load"}
    peaks = {(peak["memory"], peak["phase"]) for peak in timeline["peaks"]}
    assert {("gpu", "load"), ("kv", "kv_growth"), ("host", "load")} <= peaks


def test_kv_exhaustion_and_its_cure(tmp_path):
    assert passed("full-pool", tmp_path).status == 0


def test_an_installed_wheel_builds_the_simulation_and_cures_a_refused_start(tmp_path):
    wheel = package.wheel(tmp_path)
    assert wheel.name.endswith("py3-none-any.whl")
    assert passed("no-pool", tmp_path, installed=package.install(wheel, tmp_path)).status == 1
    assert list(tmp_path.glob("cache/oomwatch/gpusim/*/*/libgpusim.so"))


def kill_the_engine_while_it_decodes(attempt):
    client = threading.Thread(target=attempt.ask, args=(20, 8000))
    client.start()
    attempt.daemon.wait_phase("decode")
    family = psutil.Process(attempt.server.process.pid).children(recursive=True)
    next(process for process in family if process.name().startswith("VLLM::Engine")).kill()
    client.join()


def test_a_killed_engine(tmp_path):
    port = real_vllm.free_port()
    drill = replace(DRILLS[f"every-phase-{NEWEST}"], load=kill_the_engine_while_it_decodes)
    outcome = Attempt(drill, tmp_path / "run").run(real_vllm.command(port, SEVEN_B, *SHORT.split()), port)
    assert (outcome.verdicts, outcome.status) == ([("killed", "decode")], 1)
