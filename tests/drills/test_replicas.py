"""A real leader and a real headless worker: live, recorded, and replayed."""

import contextlib
import json
import lzma
import os

import pytest

from oomwatch.engine.model_config import read_shape
from oomwatch.records.codec import from_json
from oomwatch.records.incident import Incident
from oomwatch.records.observation import ScrapeFailed
from oomwatch.sources.recording import read_recording
from oomwatch.tracking.replica_groups import group_by_failure
from oomwatch.tracking.replica_logs import explain_nodes
from tests.drills import saved
from tests.drills.replicas import FOLDER, STORIES, record, two_nodes
from tests.support import logs, real_vllm
from tests.support.analysis import Records
from tests.support.daemon import Daemon, eventually


def lines_of(name, rank):
    with lzma.open(FOLDER / f"{name}-{rank}.jsonl.xz", "rt") as file:
        return file.readlines()


def replay(lines, rank):
    """The worker's metrics source is off."""
    records = Records(shape=read_shape(json.loads(lines[0])["config"]))
    records.observe(*(each for each in read_recording(lines, 0.1) if not (rank and isinstance(each, ScrapeFailed))))
    return records.advance_to(records.now + 3)


def assert_one_story(story, by_node, log_texts):
    assert [[each.cause for each in found] for found in by_node] == [[cause] * bool(cause) for cause in story.causes]
    incidents = [incident for found in by_node for incident in found]
    for rank, found in enumerate(by_node):
        for incident in found:
            assert (incident.replica.node_rank, incident.replica.nodes) == (rank, 2)
            assert f"node {rank} of 2" in incident.title
            follows = incident.cause in ("not_memory", "undetermined")
            assert (incident.elsewhere and incident.elsewhere.nodes) == ((1 - rank,) if follows else None)
    [[told, *_]] = group_by_failure(incidents)
    assert told.elsewhere is None or len(incidents) == 1
    [report] = explain_nodes(logs.read(*log_texts)[0], lambda model: None).reports
    assert (report.incident.cause, report.incident.replica) == (told.cause, told.replica)


def assert_recording_tells(story, nodes):
    replayed = [replay(lines, rank) for rank, lines in enumerate(nodes)]
    texts = ["".join(f"{event['log']}\n" for event in map(json.loads, lines) if "log" in event) for lines in nodes]
    assert_one_story(story, [records.incidents for records in replayed], texts)
    assert max(replayed[1].peaks(), key=lambda peak: peak.rise_bytes * (peak.owner == "vllm")).phase == "load"
    phases = [span.phase for span in replayed[1].spans]
    assert set(phases) == {"load", "unknown", "down"}
    assert phases[-2] == ("unknown" if story.act else "load")


@pytest.mark.parametrize("name", STORIES)
def test_a_saved_replica_gives_one_story(name):
    assert_recording_tells(STORIES[name], [lines_of(name, rank) for rank in (0, 1)])


@pytest.mark.drill
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", STORIES, ids=lambda name: f"{name}-{STORIES[name].version}")
def test_a_real_replica_gives_one_story(tmp_path, name):
    story = STORIES[name]
    texts = [saved.as_text(story.model, events) for events in record(story, tmp_path)]
    for rank, text in enumerate(texts if os.environ.get("RECORD") else []):
        (FOLDER / f"{name}-{rank}.jsonl.xz").write_bytes(lzma.compress(text.encode()))
    assert_recording_tells(story, [text.splitlines() for text in texts])


@pytest.mark.vllm
@pytest.mark.timeout(1200)
def test_two_daemons_give_one_story_of_a_worker_that_runs_out(tmp_path):
    story = STORIES["worker-runs-out"]
    with two_nodes(story) as nodes, contextlib.ExitStack() as stack:
        daemons = []
        for rank, node in enumerate(nodes):
            url = [] if rank else ["--vllm-url", f"http://127.0.0.1:{node.port}"]
            arguments = ["run", *url, "--listen", "127.0.0.1:0", "--data-dir", tmp_path / str(rank), "--", *node.argv]
            options = {"cwd": real_vllm.models_folder(), "start_new_session": True}
            daemons.append(Daemon(tmp_path, arguments, node.environment, **options))
            node.process = stack.enter_context(real_vllm.ended_afterwards(daemons[-1].process))
        leader, worker = (daemon.wait_ready() for daemon in daemons)
        worker.wait_phase("load")
        server = real_vllm.Server(leader.process, nodes[0].port, story.model)
        assert server.wait_started() and all(server.complete(200, 20))
        worker.wait_phase("unknown")
        assert worker.source("vllm_metrics")["state"] == "off" and not worker.status()["warnings"]
        assert worker.status()["replica"] == {**leader.status()["replica"], "node_rank": 1, "headless": True}

        story.act(server, nodes)
        eventually(lambda: leader.process.poll() is not None, "the leader to end")
        by_node = [leader.printed_incidents(), worker.wait_incidents()]
    by_node = [[from_json(Incident, incident) for incident in found] for found in by_node]
    assert by_node[0][0].elsewhere.ranks == (1,)
    assert_one_story(story, by_node, [daemon.out + daemon.err for daemon in daemons])
