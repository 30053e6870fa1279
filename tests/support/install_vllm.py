"""Install vLLM's official CUDA build, each version in an environment of its own: `python install_vllm.py [VERSION..]`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[2] / ".tools"
NEWEST = "0.35.0"
# Later releases of these no longer work with that vLLM.
PINS = {"0.6.3.post1": ["transformers==4.46.1", "setuptools<76", "fastapi<0.116"]}
# Old vLLMs need it through `outlines`, but the name now belongs to an unrelated package.
EXCLUDED = "pyairports"
NEEDED_GB = 12


def home(version):
    return TOOLS / f"vllm-{version}"


def install(version):
    done = home(version) / "installed"
    if done.exists():
        return
    TOOLS.mkdir(exist_ok=True)
    if shutil.disk_usage(TOOLS).free < NEEDED_GB * 10**9:
        sys.exit(f"vLLM {version} needs {NEEDED_GB} GB of free disk in {TOOLS}")
    # The cache is beside the environment, so that files are linked instead of copied.
    with tempfile.TemporaryDirectory(dir=TOOLS) as cache:
        uv, excludes = [sys.executable, "-m", "uv", "--quiet", "--cache-dir", cache], Path(cache, "excludes.txt")
        excludes.write_text(EXCLUDED)
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, home(version)], check=True)
        options = ["--python", home(version) / "bin/python", "--only-binary", ":all:", "--excludes", excludes]
        subprocess.run([*uv, "pip", "install", *options, f"vllm=={version}", *PINS.get(version, [])], check=True)
    done.touch()


if __name__ == "__main__":
    for wanted in sys.argv[1:] or [NEWEST]:
        install(wanted)
