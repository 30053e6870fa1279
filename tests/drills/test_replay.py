"""The saved drills, replayed through the daemon's analysis without vLLM."""

import functools
import json
import lzma
import re
from pathlib import Path

import pytest

from oomwatch.engine.model_config import read_shape
from oomwatch.sources.recording import read_recording
from tests.drills import saved, stalls
from tests.drills.catalog import DRILLS
from tests.support.analysis import Records
from tests.support.truth import agreement, true_phases

RECORDED = {**DRILLS, stalls.RECORDED.id: stalls.RECORDED}


@functools.lru_cache(maxsize=1)
def lines(name):
    with lzma.open(saved.path_of(RECORDED[name]), "rt") as file:
        return file.readlines()


def replay(name, first_poll):
    records = Records(shape=read_shape(json.loads(lines(name)[0])["config"]))
    records.observe(*read_recording(lines(name), first_poll))
    return records.advance_to(records.now + 3)


@pytest.mark.parametrize("first_poll", [0.1, 0.6])
@pytest.mark.parametrize("name", DRILLS)
def test_the_cause_and_phase_are_right_and_the_first_fix_is_checked(name, first_poll):
    drill, records = DRILLS[name], replay(name, first_poll)
    # A start that is refused before the weights may end between two readings of the GPU.
    if drill.verdicts != [("utilization_too_high", "load")]:
        assert ("load", "gpu") in {(peak.phase, peak.memory) for peak in records.peaks()}
    assert records.spans[-1].phase == "down" and records.stalled_at is None
    assert records.verdicts == drill.verdicts
    first = next(fix for fix in records.incidents[-1].fixes if fix.command or fix.changes[0].name == "action:free_gpu")
    assert (first.checked == "model") == drill.curable


@pytest.mark.parametrize("first_poll", [0.05, 0.3, 0.55, 0.8])
@pytest.mark.parametrize("name", [name for name in DRILLS if name.startswith("every-phase")])
def test_the_phases_agree_with_vllms_own_steps(name, first_poll):
    found = [(span.start, span.end, span.phase) for span in replay(name, first_poll).spans]
    scores = agreement(true_phases([json.loads(line) for line in lines(name)]), found)
    assert scores.keys() >= {"prefill", "decode", "kv_growth"}
    assert min(scores.values()) >= 0.9, scores


def test_every_recording_is_a_drills_and_names_no_path_of_the_machine_that_made_it():
    assert set(saved.FOLDER.iterdir()) <= {saved.path_of(drill) for drill in RECORDED.values()}
    for name in RECORDED:
        folders = set(re.findall(r"(?<![\w.:/<-])/(\w+)/[\w./-]*(?:python|cache|\.py)", "".join(lines(name))))
        assert folders <= {"opt", "usr", "home", "tmp"}, name


def test_the_docs_give_each_drills_result():
    page = (Path(__file__).parents[2] / "docs/gpusim.md").read_text()
    versions = re.search(r"^\| Drill \|.*?\| Cause \|(.*)\|$", page, re.MULTILINE)[1].replace(" ", "").split("|")
    rows = {
        name: cells.split("|")[-len(versions) :] for name, cells in re.findall(r"(?m)^\| `([\w-]+)` \|(.*)\|$", page)
    }
    for drill in DRILLS.values():
        cell = rows[drill.name][versions.index(drill.version)]
        assert ("works" in cell) == drill.curable, drill.id
