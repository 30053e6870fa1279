"""What the builder says when something is missing. The installations here are empty files in the right places."""

import os
import re
import subprocess
import sys
import venv

import pytest

from oomwatch.engine.cards import CARDS, MULTIPROCESSORS
from oomwatch.gpusim.build import SOURCES
from oomwatch.gpusim.simulation import MAX_GPUS

FILES = {
    "vllm/__init__.py": "",
    **{f"nvidia/cu13/lib/lib{name}.so.13": "" for name in ("cudart", "cublas", "cublasLt", "nccl")},
    "nvidia/cu13/include/cuda_runtime_api.h": "",
    "nvidia/cu13/include/cuda.h": "#include <crt/absent.h>\n",
    "nvidia/nccl/include/nccl.h": "#define NCCL_VERSION_CODE 22705\n",
    "triton/backends/nvidia/include/crt/host_defines.h": "",
}


def installation(folder, without=None):
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for name, text in FILES.items():
        if not (without and without in name):
            (packages / name).parent.mkdir(parents=True, exist_ok=True)
            (packages / name).write_text(text)
    return folder / "bin/python"


def refusal(tmp_path, *options, **variables):
    environment = {**os.environ, "XDG_CACHE_HOME": tmp_path / "cache", **variables}
    command = [sys.executable, "-m", "oomwatch.gpusim", *options, "--", "echo", "ran"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert not list(tmp_path.glob("cache/oomwatch/gpusim/*/*")), "a failed build is left in the cache"
    return line


@pytest.mark.parametrize(
    ("missing", "named"),
    [("vllm", "no vLLM"), ("libcudart", "libcudart.so"), ("runtime_api", "cuda_runtime_api.h"), ("triton", "triton")],
)
def test_a_missing_package_or_header_is_named_with_what_to_install(tmp_path, missing, named):
    line = refusal(tmp_path, "--python", installation(tmp_path / "venv", without=missing))
    assert named in line and "pip install vllm" in line


def test_without_vllm_on_path(tmp_path):
    assert "pip install vllm" in refusal(tmp_path, PATH=tmp_path)


@pytest.mark.parametrize("python", ["/no/such/python", "true"])
def test_a_python_that_is_none(tmp_path, python):
    assert re.search(f"{python}.*name the .* that has vLLM", refusal(tmp_path, "--python", python))


def test_without_a_compiler(tmp_path):
    assert "install gcc" in refusal(tmp_path, "--python", installation(tmp_path / "venv"), PATH=tmp_path, CC="")


def test_without_the_c_librarys_headers(tmp_path):
    assert "libc6-dev" in refusal(tmp_path, "--python", installation(tmp_path / "venv"), CC="gcc -nostdinc")


def test_without_cudas_headers_behind_a_link_such_as_pipx_makes(tmp_path):
    program = installation(tmp_path / "venv").with_name("vllm")
    program.touch(0o755)
    (tmp_path / "vllm").symlink_to(program)
    assert re.search(r"crt/absent\.h: install vLLM", refusal(tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}"))


@pytest.mark.parametrize("cache", ["a file", "with space", "with:colon"])
def test_a_cache_folder_that_cannot_be_used(tmp_path, cache):
    (tmp_path / "file").touch()
    folder = tmp_path / ("file" if cache == "a file" else cache)
    assert "XDG_CACHE_HOME" in refusal(tmp_path, "--python", installation(tmp_path / "venv"), XDG_CACHE_HOME=folder)


def test_python_and_c_allow_as_many_gpus():
    assert re.search(rf"#define MAX_GPUS {MAX_GPUS}\b", (SOURCES / "gpusim.h").read_text())


def test_every_card_has_an_architecture_and_only_the_h100_is_fitted():
    assert {card.capability for card in CARDS.values()} == MULTIPROCESSORS.keys()
    assert [name for name, card in CARDS.items() if not card.overheads.guessed] == ["H100"]
