import json
import math
import subprocess
import sys

import pytest

from oomwatch.records.codec import from_json, json_bytes, to_json
from oomwatch.records.incident import Change, Incident
from oomwatch.records.launch import Launch
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.timeline import IncidentMark, Timeline, Trace
from oomwatch.report.record import report_to_json
from tests.support import reports


@pytest.mark.parametrize("value", ["0.9", 1, 1.0, True, None, "caf\udce9"])
def test_a_change_keeps_its_values_and_their_types_under_the_key_from(value):
    (written,) = to_json([Change("--flag", value, value)])
    assert json.dumps(written) == json.dumps({"name": "--flag", "from": value, "to": value, "direction": None})
    assert repr(from_json(Change, written)) == repr(Change("--flag", value, value))


def test_a_whole_report_comes_back():
    report = reports.poisoned(reports.report())
    assert from_json(PostMortem, to_json(report)) == report


@pytest.mark.parametrize("write", [json_bytes, lambda record: json.dumps(to_json(record)).replace(" ", "").encode()])
def test_whole_numbers_stay_whole_and_what_is_no_number_becomes_null(write):
    written = write(Timeline(math.nan, math.inf, 5, traces=[Trace(0, "a", [(-math.inf, 2)])]))
    assert written.startswith(b'{"start":null,"end":null,"step_seconds":5,')
    assert b'"points":[[null,2]]' in written


def test_undecodable_bytes_never_reach_a_strict_parser():
    mark = IncidentMark("a", 1, 1, "killed", "load", True, "caf\udce9 é")
    written = json_bytes(Timeline(0, 1, incidents=[mark]))
    assert json.loads(written.decode())["incidents"][0]["title"] == "caf? é"
    assert json.loads(json_bytes(Launch(env={"caf\udce9": "\udce9"})).decode())["env"] == {"caf?": "?"}


def test_a_post_mortem_s_bytes_are_the_incident_with_its_timeline():
    assert json.loads(json_bytes(reports.report())) == report_to_json(reports.report())


def test_unknown_keys_are_ignored_and_missing_ones_take_their_default():
    assert from_json(Change, {"name": "a", "later": 1}) == Change("a")


@pytest.mark.parametrize(
    "wrong, named",
    [({"cause": "new"}, "cause"), ({"title": 3}, "title"), ({"ledger": {"gpu": "one"}}, "ledger.gpu")],
)
def test_another_shape_is_refused_with_the_field_s_name(wrong, named):
    with pytest.raises(ValueError, match=named):
        from_json(Incident, to_json(reports.incident()) | wrong)


def test_commands_start_without_pydantic():
    script = "import sys; from oomwatch.cli import explain, plan, run; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
