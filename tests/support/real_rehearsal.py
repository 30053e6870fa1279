"""`oomwatch rehearse` on a real vLLM, with a made-up model."""

import json
import shlex
import subprocess

from tests.support import real_vllm
from tests.support.daemon import OOMWATCH, clean_env
from tests.support.install_vllm import home


def rehearse(folder, options, command, version=None, environment=None, oomwatch=OOMWATCH):
    """Return the exit status and the JSON. With `version`, its `vllm` is on the PATH of an ordinary environment."""
    if version:
        environment = {**clean_env(), **real_vllm.SETTINGS}
        environment["PATH"] = f"{home(version)}/bin:{environment['PATH']}"
    words = [
        *oomwatch,
        "rehearse",
        "--format",
        "json",
        "--log-dir",
        folder,
        *options.split(),
        "--",
        *shlex.split(command),
    ]
    done = subprocess.run(words, env=environment, cwd=real_vllm.models_folder(), capture_output=True, text=True)
    assert done.stdout, done.stderr
    (folder / "rehearsal.json").write_text(done.stdout)
    return done.returncode, json.loads(done.stdout)
