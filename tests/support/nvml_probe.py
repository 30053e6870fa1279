"""Steps the NVML and process sources in a child process, where the real pynvml loads the stand-in library.

The child's clock moves only when told, so a test decides when a sample or a survey is due.
"""

import pickle
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Step:
    observations: list
    # (state, reason, remedy), or None while the source is up.
    trouble: tuple | None
    delay: float
    rises: int

    def all(self, kind):
        return [each for each in self.observations if isinstance(each, kind)]

    @property
    def gpus(self):
        return [each for each in self.observations if hasattr(each, "gpus")][-1].gpus

    @property
    def watched(self):
        return [gpu.gpu for gpu in self.gpus if gpu.watched]


class NvmlProbe:
    """With `frozen=False` real time passes as well, so that slow calls are seen to be slow."""

    def __init__(self, env, proc_root, pid=None, gpu_ids=(), frozen=True):
        command = [sys.executable, "-m", "tests.support.nvml_probe"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._child = subprocess.Popen(command, env=env, cwd=Path(__file__).parents[2], **pipes)
        self._send((str(proc_root), pid, gpu_ids, frozen))

    def step(self, seconds):
        self._send(seconds)
        return Step(*pickle.load(self._child.stdout))

    def sample(self):
        return self.step(0.02)

    def survey(self):
        return self.step(1.01)

    def close(self):
        self._child.kill()
        self._child.communicate()

    def _send(self, value):
        pickle.dump(value, self._child.stdin)
        self._child.stdin.flush()


def main():
    proc_root, pid, gpu_ids, frozen = pickle.load(sys.stdin.buffer)
    skipped, real = [1000.0], time.monotonic
    time.monotonic = lambda: skipped[0] + (0 if frozen else real())

    from oomwatch.sources.nvml.source import NvmlSource
    from oomwatch.sources.process.source import ProcessSource
    from oomwatch.sources.source import Unavailable
    from oomwatch.sources.target import Target

    def poll(source, emit):
        try:
            return None, source.poll(emit)
        except Unavailable as error:
            return (error.state, error.reason, error.remedy), error.retry_seconds

    psutil.PROCFS_PATH, target, rises = proc_root, Target(), []
    process = ProcessSource(pid, None, target, time.monotonic)
    nvml = NvmlSource(gpu_ids, target, time.monotonic, lambda: rises.append(1))
    while sys.stdin.buffer.peek():
        skipped[0] += pickle.load(sys.stdin.buffer)
        poll(process, lambda _: None)
        observations = []
        trouble, delay = poll(nvml, observations.append)
        pickle.dump((observations, trouble, delay, len(rises)), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
