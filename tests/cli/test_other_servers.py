"""Commands that name an incident, on a machine where `run` has started several servers."""

import json

import pytest

from oomwatch.records.batch import Batch
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.units import MIB
from oomwatch.store.slots import Slot, slot_folders, write_slot
from oomwatch.store.store import Store
from tests.support import reports
from tests.support.command_line import runner


@pytest.mark.parametrize("seconds", [(1, 3, 2), (3, 1, 2), (None, None, 3)])
def test_the_latest_incident_is_the_latest_of_any_server(seconds, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for folder, second in zip(slot_folders(), seconds, strict=False):
        with Store.open(folder, 86400, 64 * MIB) as store:
            write_slot(folder, Slot(label="a server"))
            if second:
                incident = reports.incident(id=f"abc{second}", time=reports.START + second)
                store.write(Batch(reports=[PostMortem(incident)]))
    run = runner(monkeypatch, capsys)
    assert json.loads(run("report", "latest", "--format", "json").out)["id"] == "abc3"
    assert "abc3" in run("report", "--format", "markdown").out
