"""A deployment's settings for the probe, tried on a real daemon and the real plugin, without containers."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

# It finds plugins as vLLM does. It has no GPU, and a probe that reaches the daemon says so.
WORKER = """
import importlib.metadata, sys, types

for name in ("vllm", "vllm.v1", "vllm.v1.worker", "vllm.v1.worker.worker_base"):
    sys.modules[name] = module = types.ModuleType(name)

class WorkerWrapperBase:
    def init_device(self):
        self.worker = type("Worker", (), {"__module__": "vllm.v1.worker.cpu_worker"})()

module.WorkerWrapperBase = WorkerWrapperBase
for plugin in importlib.metadata.entry_points(group="vllm.general_plugins"):
    plugin.load()()
wrapper = WorkerWrapperBase()
wrapper.init_device()
print(*sys.path[1:], sep="\\n", flush=True)
sys.stdin.read()
"""
# The least that oomwatch's user could share.
STRICT_UMASK = 0o077


@contextlib.contextmanager
def shared_folder():
    """Unlike pytest's folders, every user may enter it."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


def check_probe_connects(rig, daemon_env, vllm_env):
    """Return the worker's module path. It runs in a Python without oomwatch, and under root as another user."""
    daemon = rig.watch(env=daemon_env, umask=STRICT_UMASK)
    daemon.wait_source("probe", "waiting")
    user = {"user": 1000, "group": 1000, "extra_groups": []} if os.geteuid() == 0 else {}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["/usr/bin/python3", "-c", WORKER], env=vllm_env, cwd="/", **user, **pipes) as worker:
        assert "it needs a CUDA GPU" in daemon.wait_source("probe", "down")["reason"]
        return worker.communicate()[0].splitlines()
