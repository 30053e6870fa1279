import json
import random
import re
from pathlib import Path
from typing import get_args

import pytest

from oomwatch.causes import diagnosis
from oomwatch.records.case import Case
from oomwatch.records.codec import to_json
from oomwatch.records.failure import Allocation, FailedStep, Failure, FailureKind, Figures
from oomwatch.records.launch import Launch, StartupMemory
from oomwatch.records.ledger import LEDGER_PARTS
from oomwatch.records.machine import GpuState, HostState, Workload
from oomwatch.records.units import GIB
from oomwatch.records.vocabulary import CAUSES, PHASES, STAGES
from tests.support.made_cases import SHAPE_7B, allocation, diagnosed, frames, launch, oom

SIZES = (None, None, 0, 1, GIB // 3, 2 * GIB, 9 * GIB, 23 * GIB, 24 * GIB, 2**64)
COUNTS = (None, 0, 1, 9, 4096)
FLAGS = """gpu-memory-utilization max-model-len max-num-seqs max-num-batched-tokens kv-cache-memory-bytes swap-space
    num-gpu-blocks-override tensor-parallel-size limit-mm-per-prompt enable-chunked-prefill cpu-offload-gb"""
VALUES = ("0", "-1", "1", "0.9", "4096", "8G", "auto", "false", '{"image": "x"}', "")
FUNCTIONS = """load_model profile_run capture_model _dummy_sampler_run initialize_kv_cache run_busy_loop wake_up
    _get_prompt_logprobs_dict embed_multimodal _model_forward init_device profile_cudagraph_memory"""


def random_case(rng):
    """Every figure is missing, zero, absurd or plausible, with no regard for the others."""

    def maybe(*values):
        return rng.choice((None, *values))

    def record(kind, **given):
        return kind(**{name: rng.choice(SIZES) for name in kind.__slots__ if name.endswith("_bytes")} | given)

    failure = Failure(
        rng.choice([*get_args(FailureKind), *["gpu_allocation"] * 8]),
        "text",
        serving=maybe(True, False),
        stage=maybe(*STAGES),
        allocation=maybe(record(Allocation), allocation()),
        frames=frames(*(f"vllm/file.py:{name}" for name in rng.sample(FUNCTIONS.split(), rng.randrange(3)))),
        step=maybe(None, FailedStep(), FailedStep(1, 512), FailedStep(0, 0, 1, 1)),
        workload=maybe(Workload(*rng.choices(COUNTS, k=2))),
        figures=record(
            Figures, fitting_tokens=maybe(*COUNTS), state_blocks=maybe(*COUNTS), exit_status=maybe(-9, -7, 999)
        ),
    )
    given = Launch(
        version=maybe("0.4.2", "0.8.5", "0.19.0", "0.35.0", "9.9"),
        platform=maybe(None, "cpu", "rocm"),
        model=maybe("a-0b", "a-70b"),
        flags={f"--{flag}": rng.choice(VALUES) for flag in rng.sample(FLAGS.split(), rng.randrange(5))},
        flags_complete=rng.random() < 0.5,
    )
    logged = record(
        StartupMemory, kv_pool_bytes=maybe(-GIB, *SIZES), kv_tokens=maybe(*COUNTS), max_concurrency=maybe(0.0, 2.0)
    )
    gpus = [record(GpuState, gpu=0)] * rng.randrange(2)
    state = {"host": maybe(record(HostState)), "live": rng.random() < 0.5, "phase": maybe(*PHASES)}
    return Case(failure, given, logged, [], maybe(SHAPE_7B), gpus, maybe(1, 8), **state)


@pytest.mark.parametrize("seed", range(3))
def test_any_case_gets_a_well_formed_incident(seed):
    rng = random.Random(seed)
    for _ in range(200):
        check_incident_of(random_case(rng))


def check_incident_of(case):
    incident = diagnosis.diagnose_or_raise(case)
    json.dumps(to_json(incident))
    assert incident.summary and "None" not in incident.summary
    assert incident.fixes or incident.cause in ("killed", "not_memory")
    parts = [getattr(incident.ledger, part) or 0 for part in LEDGER_PARTS]
    assert min(parts) >= 0 and incident.ledger.total_bytes in (None, sum(parts))
    for change in (change for fix in incident.fixes for change in fix.changes):
        if change.direction in ("up", "down") and {type(change.from_), type(change.to)} <= {int, float}:
            assert change.to >= 0 and (
                change.to > change.from_ if change.direction == "up" else change.to < change.from_
            )


def test_a_fault_in_a_rule_still_gives_the_incident(monkeypatch):
    monkeypatch.setattr(diagnosis, "judge", lambda scene: 1 / 0)
    incident = diagnosis.diagnose(Case(oom(key="first")))
    assert (incident.cause, incident.id) == ("undetermined", diagnosis.diagnose(Case(oom(key="first"))).id)
    assert "ZeroDivisionError" in incident.not_observed[0].what


def test_repeats_share_a_fingerprint_and_not_an_id():
    first = diagnosed(oom("r.py:capture_model", key="a", time=5.0), launch())
    again = diagnosed(oom("r.py:capture_model", key="b", allocation=allocation(0.3)), launch())
    other = diagnosed(oom("vllm/r.py:load_model", key="c"), launch())
    assert first.fingerprint == again.fingerprint != other.fingerprint
    assert first.id != again.id and first.end == 5.0


def test_unrelated_errors_are_not_repeats():
    first, again, other = (
        diagnosed(Failure("other_error", text)) for text in ("port 1 busy", "port 22 busy", "no file")
    )
    assert first.fingerprint == again.fingerprint != other.fingerprint


def test_the_manual_covers_every_cause():
    manual = (Path(__file__).parents[2] / "docs/causes.md").read_text()
    assert set(re.findall(r"^### `(\w+)`", manual, re.MULTILINE)) == set(CAUSES)
