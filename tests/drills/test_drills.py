"""Every drill, on its own vLLM."""

import os

import pytest

from tests.drills import saved
from tests.drills.catalog import DRILLS
from tests.drills.runner import run_drill

pytestmark = [pytest.mark.drill, pytest.mark.timeout(2400)]


@pytest.mark.parametrize("name", DRILLS)
def test_the_cause_is_right_and_the_first_restart_works(tmp_path, name):
    drill, saving = DRILLS[name], bool(os.environ.get("RECORD"))
    result = run_drill(drill, tmp_path, recorded=saving)
    print("RESULT", result)
    if saving:
        saved.save(drill, result.failure.events)
    assert not result.shortfalls
