import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import model_configs
from tests.support.daemon import OOMWATCH, clean_env, eventually
from tests.support.gpus import FakeGpus

ROOT = Path(__file__).resolve().parents[2]
# One load is enough for most tests, and each takes seconds.
ONE_LOAD = ("--skip", "full-step,full-batch,prompt-logprobs,full-pool")


class Bench:
    """A machine whose `vllm` is the stand-in, with a made-up NVML that counts as real."""

    def __init__(self, folder):
        self.folder, self.gpus, self._record = folder, FakeGpus(folder, 2), folder / "record.jsonl"
        model_configs.write_model(folder / "example/model", model_configs.QWEN25_7B)
        (folder / "bin").mkdir()
        (folder / "bin/vllm").write_text(
            f"#!{sys.executable}\nimport sys\nsys.path.insert(0, {str(ROOT)!r})\n"
            "from tests.support.stand_in_vllm import main\nmain()\n"
        )
        (folder / "bin/vllm").chmod(0o755)
        self._record.touch()
        own = {
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
            "STAND_IN_RECORD": str(self._record),
            "HF_HUB_OFFLINE": "1",
        }
        self.environment = {**clean_env(self.gpus.env), **own, "TMPDIR": str(folder)}
        self.environment.pop("CUDA_VISIBLE_DEVICES", None)
        self.launched = []

    def as_simulated(self):
        """As inside `python -m oomwatch.gpusim`."""
        (self.folder / "faults").touch()
        self.environment |= {"GPUSIM_LEDGER": str(self.folder / "ledger"), "GPUSIM_FAULTS": str(self.folder / "faults")}

    def launch(self, command="vllm serve example/model", *options, stderr=subprocess.PIPE, **variables):
        skip = () if "--replay" in options else ONE_LOAD
        words = [*OOMWATCH, "rehearse", *skip, *options, "--", *command.split()]
        streams = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True}
        # A shell's background job ignores SIGINT, and its children would inherit that.
        as_in_a_terminal = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        environment = self.environment | variables
        self.launched.append(
            subprocess.Popen(words, env=environment, cwd=self.folder, preexec_fn=as_in_a_terminal, **streams)
        )
        return self.launched[-1]

    def run(self, command="vllm serve example/model", *options, **variables):
        """Return the exit status, the JSON if there is any, and standard error."""
        process = self.launch(command, "--format", "json", *options, **variables)
        out, err = process.communicate()
        assert not self.left_running()
        return process.returncode, out and json.loads(out), err

    def events(self, key):
        return [event for line in self._record.read_text().splitlines() if key in (event := json.loads(line))]

    def wait_started(self):
        eventually(lambda: self.events("argv"), "the stand-in to start")

    def left_running(self):
        """Every process of a rehearsal has its working directory."""
        found = psutil.process_iter(["cwd", "status"])
        return [each for each in found if each.info["cwd"] == str(self.folder) and each.info["status"] != "zombie"]


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    for process in bench.launched:
        process.kill()
        process.communicate()
