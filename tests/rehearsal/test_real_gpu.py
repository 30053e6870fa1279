"""Whether a real GPU counts as free. The server is the stand-in, which doesn't use it."""

import os
import subprocess
import sys

from tests.support.real_gpu import REAL_GPU

pytestmark = REAL_GPU

# The least that another program holds: its CUDA context.
NEIGHBOUR = "import torch; print(torch.cuda.mem_get_info(), flush=True); input()"


def test_a_real_gpu_is_refused_while_another_process_uses_it(bench):
    real_nvml = {name: os.environ.get(name, "") for name in ("LD_LIBRARY_PATH", "GPUSIM_NVML_STATE")}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline()
        status, _, error = bench.run(**real_nvml)
        assert status == 2 and "GPU 0 is in use" in error
        assert not bench.events("argv")
        other.communicate(b"\n")
    bench.run(**real_nvml)
    assert bench.events("argv")
