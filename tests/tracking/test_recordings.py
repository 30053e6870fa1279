"""Recordings of a real vLLM 0.32 on a CPU, against its own account of its steps."""

import functools
import json
import lzma
from pathlib import Path

import pytest

from oomwatch.sources.recording import read_recording
from tests.support.analysis import Records
from tests.support.truth import agreement

FOLDER = Path(__file__).parents[1] / "recordings"
NAMES = sorted(path.name.removesuffix(".truth.json") for path in FOLDER.glob("*.truth.json"))


@functools.cache
def events(name):
    with lzma.open(FOLDER / f"{name}.jsonl.xz", "rt") as file:
        return file.readlines()


@pytest.mark.parametrize("first_poll", [0.05, 0.3, 0.55, 0.8])
@pytest.mark.parametrize("name", NAMES)
def test_phases_and_incidents_are_right_whenever_the_polls_fall(name, first_poll):
    truth = json.loads((FOLDER / f"{name}.truth.json").read_text())
    records = Records().observe(*read_recording(events(name), first_poll))
    records.advance_to(records.now + 3)

    found = [(span.start, span.end, span.phase) for span in records.spans]
    scores = agreement([(1, 20, "load"), *truth["phases"]], found)
    assert min(scores.values()) >= 0.9, scores
    assert len(records.verdicts) == len(truth["incidents"]), records.verdicts
    for (cause, phase), expected in zip(records.verdicts, truth["incidents"], strict=True):
        assert cause in expected["cause"]
        assert phase in expected["phase"]
    assert ("kv_growth" in scores) == any(peak.phase == "kv_growth" for peak in records.peaks("kv"))
    assert records.spans[-1].phase == "down"
