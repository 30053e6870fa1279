"""A deployment's settings for the probe, tried on a real daemon and the real plugin, without containers."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support import stand_in_worker

# As text, because another user may be unable to read the repository.
WORKER = Path(stand_in_worker.__file__).read_text() + "print(*sys.path[1:], sep='\\n')"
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
    # The daemon is stopped here: it would make its socket again while the folder is being deleted.
    with daemon, subprocess.Popen(["/usr/bin/python3", "-c", WORKER], env=vllm_env, cwd="/", **user, **pipes) as worker:
        daemon.wait_source("probe", "up")
        return worker.communicate()[0].splitlines()
