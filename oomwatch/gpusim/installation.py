"""The parts of a vLLM installation that the stand-in libraries are built against."""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from oomwatch.records.errors import UserError

# It imports none of the packages, so it is quick.
_LOCATE = """
import importlib.util, json, sysconfig
specs = {name: importlib.util.find_spec(name) for name in ("vllm", "nvidia", "triton")}
found = {name: list(spec.submodule_search_locations or []) if spec else [] for name, spec in specs.items()}
print(json.dumps({**found, "headers": sysconfig.get_path("include")}))
"""
INSTALL_VLLM = "install vLLM's official CUDA build there, with `pip install vllm`"
_LIBRARIES = ("cudart", "cublas", "cublasLt", "nccl")


@dataclass(frozen=True, slots=True)
class Installation:
    python: Path
    # NVIDIA's own libraries, by their names without "lib" and the version.
    libraries: dict[str, Path]
    include_folders: list[Path]
    nccl_version: int


def find_installation(python: str | None = None) -> Installation:
    """Return the installation of that interpreter, or of the `vllm` on PATH. A UserError names what is missing."""
    interpreter = _interpreter(python)
    try:
        # Elsewhere, a folder named vllm could pass for the package.
        answer = subprocess.run([interpreter, "-c", _LOCATE], cwd="/", capture_output=True, check=True)
        found = json.loads(answer.stdout)
    except (OSError, subprocess.CalledProcessError, ValueError):
        raise UserError(f"{interpreter} is not a Python that works: name the one that has vLLM") from None
    if not found["vllm"]:
        raise UserError(f"{interpreter} has no vLLM: {INSTALL_VLLM}")

    def file(package: str, pattern: str) -> Path:
        # Where the wheels of two CUDA releases are installed, the later one sorts last.
        paths = [path for folder in found[package] for path in Path(folder).glob(pattern)]
        if not paths:
            raise UserError(f"{interpreter} has no {Path(pattern).name} in its {package} package: {INSTALL_VLLM}")
        return max(paths, key=lambda path: path.name)

    libraries = {name: file("nvidia", f"*/lib/lib{name}.so.*") for name in _LIBRARIES}
    headers = [
        file("nvidia", f"{libraries['cudart'].parents[1].name}/include/cuda_runtime_api.h").parent,
        # The runtime's wheel lacks crt/.
        file("triton", "backends/nvidia/include/crt/host_defines.h").parents[1],
    ]
    if not Path(found["headers"], "Python.h").exists():
        raise UserError(f"{interpreter} has no Python.h, which Triton needs: install python3-dev or python3-devel")
    nccl_header = file("nvidia", "*/include/nccl.h")
    if not (nccl_version := re.search(rb"#define NCCL_VERSION_CODE (\d+)", nccl_header.read_bytes())):
        raise UserError(f"{nccl_header} gives no version: {INSTALL_VLLM}")
    return Installation(interpreter, libraries, headers, int(nccl_version[1]))


def _interpreter(python: str | None) -> Path:
    if python:
        found = shutil.which(python)
    elif vllm := shutil.which("vllm"):
        # pipx and uv link to the program from outside its environment.
        found = shutil.which("python3", path=Path(vllm).resolve().parent) or shutil.which("python3")
    else:
        raise UserError("there is no `vllm` on PATH: install it with `pip install vllm`, or name its Python")
    if not found:
        raise UserError(f"there is no {python or 'python3'}: name the Python that has vLLM")
    # Not resolved: a virtual environment's interpreter is a link to one outside it.
    return Path(found).absolute()
