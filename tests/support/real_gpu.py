"""What the tests marked `gpu` need. They take all of GPU 0, so they must run one after another."""

import functools
import importlib.util
import shutil
import subprocess
import sys

import pytest


@functools.cache
def has_gpu():
    if not (shutil.which("nvidia-smi") and importlib.util.find_spec("torch")):
        return False
    return subprocess.run([sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]).returncode == 0


REAL_GPU = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU and PyTorch with CUDA")]
