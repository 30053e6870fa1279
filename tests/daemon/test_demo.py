import time

import pytest

from oomwatch.cli.demo import command
from oomwatch.demo.stories import STORIES
from tests.support.daemon import Daemon

EXPECTED = {
    "recording": ("replay", [("kv_exhaustion", "kv_growth"), ("logprobs", "prefill")]),
    "prefill": ("simulated", [("prefill_activations", "prefill")]),
    "leftover": ("simulated", [("other_process", "load")]),
    "context": ("simulated", [("context_exceeds_kv", "load")]),
}


def test_every_story_is_offered():
    assert list(command.params[0].type.choices) == list(STORIES) == list(EXPECTED)


@pytest.mark.parametrize("story", STORIES)
def test_a_story_reaches_its_incident_is_marked_everywhere_and_keeps_serving(tmp_path, story):
    provenance, verdicts = EXPECTED[story]
    with Daemon(tmp_path, ["demo", "--story", story, "--listen", "127.0.0.1:0"]) as demo:
        incidents = demo.wait_ready().wait_incidents(len(verdicts))
        assert [(incident["cause"], incident["phase"]) for incident in incidents] == verdicts
        assert {incident["provenance"] for incident in incidents} == {provenance}
        assert (incidents[-1]["confidence"], bool(incidents[-1]["fixes"])) == ("high", True)
        demo.wait_phase("down")
        assert demo.status()["provenance"] == demo.timeline(time.time() - 300)["provenance"] == provenance
        report = f"/api/v1/incidents/{incidents[-1]['id']}/report?format="
        for path in ("/", "/metrics", f"{report}html", f"{report}markdown", f"{report}text"):
            assert provenance in (text := demo.text(path).lower()), path
            assert path == "/metrics" or "real vllm, simulated gpu" in text, path
        assert demo.stop() == 0
        assert provenance in demo.err.lower()
