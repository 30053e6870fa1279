"""Simulated GPUs behind the stand-in NVML library, which the real pynvml loads."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from oomwatch.gpusim.build import SOURCES
from oomwatch.records.units import GIB, MIB

NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, DRIVER_MISMATCH = 3, 4, 9, 15, 18


@functools.cache
def build_library(driver=None):
    """The folder of the built library. `driver` is one of the variants that nvml.c lists."""
    folder = tempfile.mkdtemp(prefix="fake-nvml-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    source = SOURCES / "nvml.c"
    options = [f"-D{driver}"] if driver else []
    subprocess.run(["gcc", "-shared", "-fPIC", *options, "-o", f"{folder}/libnvidia-ml.so.1", source], check=True)
    return Path(folder)


class FakeGpus:
    """Start a process with `env` (a whole environment) and it sees these GPUs. Every change shows at once.

    A GPU's use is the sum of its processes and its hidden memory. `pid` is the process that `use` speaks for.
    """

    def __init__(self, folder, count=1, pid=None, total=24 * GIB, reserved=400 * MIB, name="NVIDIA A10", driver=None):
        self.count, self.pid = count, pid
        # As CUDA and oomwatch report it.
        self.total_bytes = total - reserved
        self.state_file = Path(folder) / "nvml-state"
        self.library = build_library(driver) / "libnvidia-ml.so.1"
        search_path = os.pathsep.join(filter(None, [str(self.library.parent), os.environ.get("LD_LIBRARY_PATH")]))
        self.env = {**os.environ, "LD_LIBRARY_PATH": search_path, "GPUSIM_NVML_STATE": str(self.state_file)}
        self._devices = {gpu: f"gpu {gpu} {total} {reserved} {name}" for gpu in range(count)}
        self._memory, self._lost, self._rules, self._xids = {}, set(), [], []
        self._write()

    @staticmethod
    def uuid(gpu):
        return f"GPU-00000000-0000-4000-8000-{gpu:012x}"

    def use(self, used, gpu=None, pid=None, kind="compute"):
        """Set what a process holds on one GPU or on all. 0 removes it; None lists it without a figure."""
        pid = pid or self.pid
        assert pid, "say which process holds the memory"
        for index in range(self.count) if gpu is None else [gpu]:
            line = f"proc {index} {pid} {-1 if used is None else used} {kind}"
            self._memory[index, pid, kind] = "" if used == 0 else line
        self._write()

    def hide(self, used, gpu=0):
        """Set the memory of processes that the driver doesn't list, as it doesn't those of other containers."""
        self._memory[gpu, "hidden"] = f"proc {gpu} 0 {used} hidden"
        self._write()

    def partition(self, gpu, *sizes):
        """Split a GPU into MIG devices, and return the numbers by which `use` and `uuid` know them."""
        numbers = [len(self._devices) + offset for offset in range(len(sizes))]
        for number, size in zip(numbers, sizes, strict=True):
            self._devices[number] = f"mig {number} {gpu} {size}"
        self._write()
        return numbers

    def xid(self, code, gpu=0):
        self._xids.append(f"xid {gpu} {code}")
        self._write()

    def fail(self, code, function="*"):
        self._rules.append(f"error {function} {code}")
        self._write()

    def delay(self, milliseconds, function="*"):
        self._rules.append(f"delay {function} {milliseconds}")
        self._write()

    def hang(self, function="*"):
        self.delay(3_600_000, function)

    def lose(self, gpu):
        self._lost.add(gpu)
        self._write()

    def recover(self):
        """End every failure, delay and loss."""
        self._rules, self._lost = [], set()
        self._write()

    def _write(self):
        lost = [f"lost {gpu}" for gpu in self._lost]
        draft = self.state_file.with_suffix(".new")
        draft.write_text(
            "\n".join([*self._devices.values(), *self._memory.values(), *lost, *self._rules, *self._xids, ""])
        )
        draft.replace(self.state_file)
