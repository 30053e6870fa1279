"""What the daemon's benchmarks share: a simulated server under a real `oomwatch watch`, and its cost."""

import contextlib
import lzma
import tempfile
from json import loads
from pathlib import Path

import psutil

from oomwatch.records.units import GIB
from tests.support import vllm_log
from tests.support.daemon import Rig


def real_scrapes():
    with lzma.open(Path(__file__).parents[1] / "tests/recordings/pressure-then-oom.jsonl.xz", "rt") as lines:
        return [event["metrics"] for event in map(loads, lines) if "metrics" in event]


@contextlib.contextmanager
def watched_server(gpu_count=1, probe=False):
    """Yield the rig and its daemon, once the server idles at 16 GiB a GPU."""
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder), gpu_count) as rig:
        rig.write_log(vllm_log.start_up() + vllm_log.ready())
        rig.gpus.use(16 * GIB)
        rig.endpoint.text = real_scrapes()[0]
        rig.endpoint.start()
        daemon = rig.watch(*(["--probe-socket", rig.folder / "probe.sock"] if probe else []))
        daemon.wait_phase("idle")
        yield rig, daemon


def cpu_seconds(pid):
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system
