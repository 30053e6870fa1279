"""Compiles the stand-in libraries for one vLLM installation, into the user's cache folder."""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from oomwatch.gpusim.installation import INSTALL_VLLM, Installation
from oomwatch.records.errors import UserError

SOURCES = Path(__file__).with_name("src")
PLUGIN = "oomwatch_gpusim"

_PLUGIN_SOURCE = Path(__file__).with_name("plugin.py")
_CORE = ("card.c", "context.c", "faults.c", "ledger.c", "memory.c", "streams.c")
_FLAGS = ("-O2", "-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter", "-Wno-deprecated-declarations")
# What each library returns for "not supported", from its header.
_NOT_SUPPORTED = {"cuda": 801, "cudart": 801, "cublas": 15, "cublasLt": 15, "nccl": 5}


def cache_folder(installation: Installation) -> Path:
    """Return the folder for all that is compiled for this installation."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
    return home / "oomwatch/gpusim" / _digest([os.fsencode(installation.python)])


def build(installation: Installation) -> Path:
    """Return the folder of the libraries and the plugin. They are compiled unless the same inputs were before."""
    sources = [*sorted(SOURCES.iterdir()), _PLUGIN_SOURCE, Path(__file__)]
    originals = [f"{path.name} {path.stat().st_size}".encode() for path in installation.libraries.values()]
    folder = cache_folder(installation) / _digest([*(path.read_bytes() for path in sources), *originals])
    if re.search(r"[\s:]", str(folder)):
        raise UserError(f"LD_PRELOAD can't name {folder}: set XDG_CACHE_HOME to a path without spaces or colons")
    if folder.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            draft = Path(work, "draft")
            draft.mkdir()
            _compile_all(installation, draft)
            _add_plugin(draft)
            # Another process may have finished the same build first.
            with contextlib.suppress(OSError):
                draft.rename(folder)
        folder.stat()
    except OSError as error:
        raise UserError(f"cannot build in {folder.parent}: {error.strerror}; set XDG_CACHE_HOME to a folder") from None
    return folder


def _compile_all(installation: Installation, folder: Path) -> None:
    compiler = os.environ.get("CC", "").split() or ["gcc"]
    for tool in (compiler[0], "nm"):
        if not shutil.which(tool):
            raise UserError(f"the simulated GPU is built with {tool}, which is missing: install gcc and binutils")
    compiler += [f"-I{SOURCES}", *(f"-isystem{headers}" for headers in installation.include_folders)]

    def link(soname: str, *inputs: str | Path) -> None:
        options = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{soname},-rpath,$ORIGIN,-Bsymbolic", f"-L{folder}"]
        _run(*compiler, *_FLAGS, *options, "-o", folder / soname, *inputs)

    def stand_in(name: str, soname: str, functions: Iterable[str], *options: str) -> None:
        """Thousands of symbols must resolve. Each that the source doesn't define fails and says so."""
        body = f"{{ gpusim_unsimulated(__func__); return {_NOT_SUPPORTED[name]}; }}"
        lines = [f"__attribute__((weak)) int {function}(void) {body}\n" for function in sorted(set(functions))]
        rest = folder.parent / f"rest-of-{name}.c"
        rest.write_text('#include "gpusim.h"\n' + "".join(lines))
        link(soname, SOURCES / f"{name}.c", rest, "-lgpusim", *options)

    link("libgpusim.so", *(SOURCES / name for name in _CORE), "-Wl,-z,nodelete")
    driver_header = _run(*compiler, "-E", "-P", "-include", "cuda.h", "-xc", os.devnull)
    stand_in("cuda", "libcuda.so.1", re.findall(r"CUresult\s+(cu\w+)", driver_header), "-ldl")
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    for name, original in installation.libraries.items():
        functions = re.findall(r" [TW] (_*(?:cuda|cublas|nccl)\w*)", _run("nm", "-D", "--defined-only", original))
        # Only NCCL's symbols have no version.
        option = f"-DNCCL_VERSION_CODE={installation.nccl_version}" if name == "nccl" else "-Wl,--default-symver"
        stand_in(name, original.name, functions, "-lcuda", option)
    link("libnvidia-ml.so.1", SOURCES / "nvml.c")
    link("libloopback.so", SOURCES / "loopback.c")


def _add_plugin(folder: Path) -> None:
    """vLLM finds a plugin by its distribution's entry points, in any folder on PYTHONPATH."""
    metadata = folder / "python" / f"{PLUGIN}-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {PLUGIN}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{PLUGIN} = {PLUGIN}:install\n")
    shutil.copyfile(_PLUGIN_SOURCE, metadata.with_name(f"{PLUGIN}.py"))


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env={**os.environ, "LC_ALL": "C"})
    if done.returncode == 0:
        return done.stdout
    if missing := re.search(r"([\w/.-]+\.h)(?:: No such file|' file not found)", done.stderr):
        remedy = INSTALL_VLLM if re.match("cuda|crt/", missing[1]) else "install libc6-dev or glibc-devel"
        raise UserError(f"{command[0]} can't find {missing[1]}: {remedy}")
    # The linker's own line says more than the "collect2: error" after it.
    lines = [line for line in done.stderr.splitlines() if not line.startswith("collect2")] or ["no message"]
    raise UserError(f"{command[0]} failed: {next((line for line in lines if 'error' in line), lines[-1])}")


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
