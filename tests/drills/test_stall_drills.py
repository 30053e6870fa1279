"""A real vLLM that stands still."""

import os

import pytest

from tests.drills import saved, stalls
from tests.drills.attempt import Attempt
from tests.support import real_vllm

pytestmark = [pytest.mark.drill, pytest.mark.timeout(2400)]


@pytest.mark.parametrize("drill", [*stalls.WORKERS.values(), *stalls.ENGINES.values()], ids=lambda drill: drill.id)
def test_a_frozen_process_gives_the_warning_until_it_goes_on(tmp_path, drill):
    port, saving = real_vllm.free_port(), drill is stalls.RECORDED and bool(os.environ.get("RECORD"))
    outcome = Attempt(drill, tmp_path / "run", recorded=saving).run(drill.command(port), port)
    if saving:
        saved.save(drill, outcome.events)
    assert outcome.output.count("oomwatch: Stalled: ") == 2
    assert [incident["cause"] for incident in outcome.incidents] == [cause for cause, _ in drill.verdicts]
    assert all(incident["summary"].startswith("A stall came first") for incident in outcome.incidents)
