"""A real vLLM is killed, and what it left in a /dev/shm of its own makes the next start fail."""

import json
import lzma
import os
import subprocess
from pathlib import Path

import pytest

from oomwatch.records.units import GIB
from oomwatch.sources.recording import read_recording
from tests.drills import saved
from tests.drills.attempt import RECORDER
from tests.drills.catalog import CARD_24
from tests.drills.probed import SMALL
from tests.support import real_vllm
from tests.support.analysis import Records
from tests.support.install_vllm import NEWEST

RECORDING = Path(__file__).parents[1] / "recordings/stale-offload-file.jsonl.xz"
# Without tiers, this release unlinks the file as soon as it has mapped it.
TIERED = '{"kv_connector_extra_config": {"spec_name": "TieringOffloadingSpec"}}'
FLAGS = ("--enforce-eager", "--max-model-len", 4096, "--kv-offloading-size", 1, "--kv-transfer-config", TIERED)
CONTAINER = ["unshare", "--mount", "sh", "-c", "mount -t tmpfs -o size=1536m tmpfs /dev/shm && echo && exec cat"]


def check(lines):
    records = Records().observe(*read_recording(lines))
    (incident,) = records.advance_to(records.now + 3).incidents
    (file,) = incident.host.stale_files
    assert (incident.cause, incident.phase) == ("shared_memory", "load")
    assert file.path.startswith("/dev/shm/vllm_offload_") and file.size_bytes == pytest.approx(GIB, rel=0.01)
    assert "An earlier vLLM left" in incident.summary
    assert incident.fixes[0].changes[0].name == "action:remove_stale_files"


def test_the_recording_gives_the_same_verdict():
    with lzma.open(RECORDING, "rt") as lines:
        check(lines)


@pytest.mark.drill
@pytest.mark.timeout(2400)
@pytest.mark.skipif(os.geteuid() != 0, reason="only root may mount a /dev/shm")
@pytest.mark.parametrize("version", [NEWEST])
def test_the_file_of_a_killed_server_is_named(tmp_path, version):
    with (
        subprocess.Popen(CONTAINER, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as container,
        real_vllm.machine(version, CARD_24) as environment,
    ):
        assert container.stdout.readline()
        inside = ["nsenter", "--mount", f"--target={container.pid}", f"--wdns={real_vllm.models_folder()}"]
        # The end of this block is a SIGKILL.
        with real_vllm.serve(environment, tmp_path / "first.log", SMALL, *FLAGS, wrapper=inside) as server:
            assert server.wait_started()
        argv = [*inside, *real_vllm.command(real_vllm.free_port(), SMALL, *FLAGS)]
        environment["RECORDED_COMMAND"] = json.dumps(argv)
        recorder = subprocess.Popen([*RECORDER, tmp_path / "events"], env=environment, start_new_session=True)
        with real_vllm.ended_afterwards(recorder):
            assert recorder.wait(real_vllm.START_SECONDS) != 0
    events = [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]
    text = saved.as_text(SMALL, events)
    if os.environ.get("RECORD"):
        RECORDING.write_bytes(lzma.compress(text.encode()))
    check(text.splitlines())
