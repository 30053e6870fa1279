"""Recordings of a real vLLM, against its own account of its steps or the load that it was sent."""

import functools
import json
import lzma
from pathlib import Path

import pytest

from oomwatch.records.observation import ProcessExit, ScrapeFailed
from oomwatch.records.units import GIB
from oomwatch.sources.recording import SERVER, read_recording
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
    assert records.stalled_at is None
    assert len(records.verdicts) == len(truth["incidents"]), records.verdicts
    for (cause, phase), expected in zip(records.verdicts, truth["incidents"], strict=True):
        assert cause in expected["cause"]
        assert phase in expected["phase"]
    assert ("kv_growth" in scores) == any(peak.phase == "kv_growth" for peak in records.peaks("kv"))
    assert records.spans[-1].phase == "down"


def test_the_probe_alone_shows_each_burst_of_a_busy_server_and_its_oom():
    """vLLM 0.19 on a simulated H100, with sixteen clients. Each burst's requests have its name in their ids."""
    observations = read_recording(events("probe-bursts-then-oom"))
    records = Records().observe(*(each for each in observations if not isinstance(each, ScrapeFailed)))
    records.observe(ProcessExit(records.now, SERVER, 1)).advance_to(records.now + 3)

    steps = {step.time: step for step in records.steps}
    large = [(peak, steps[peak.time]) for peak in records.peaks() if peak.working_bytes > GIB]
    assert [(step.requests[0].id[5:].split("0-")[0], peak.phase) for peak, step in large] == [
        *[(name, "prefill") for name in ("alone", "long-prompt", "logprobs-small")],
        ("penalties", "decode"),
        *[(name, "prefill") for name in ("logprobs-large", "logprobs-medium", "fatal")],
    ]
    assert len(records.peaks()) <= len(large) + 2
    phases = [sample.phase for sample in records.samples]
    assert phases.count("decode") > 2 * phases.count("prefill") > 0
    (incident,) = records.incidents
    assert (incident.fatal, incident.phase, incident.requests[0].scheduled_tokens) == (True, "prefill", 8176)
