"""Every call into NVML. Failures are `pynvml.NVMLError`, and any call may hang."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any, Literal

import pynvml
from pynvml import NVMLError

from oomwatch.sources.source import Unavailable

_LIBRARY = "libnvidia-ml.so.1"
_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION)
MAX_XIDS_PER_READ = 32
RETRY_SECONDS = 2.0
_REMEDIES = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "Load the NVIDIA driver; nvidia-smi should then work.",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "The driver was upgraded while in use: reboot, or reload the driver and restart oomwatch."
    ),
    pynvml.NVML_ERROR_GPU_IS_LOST: "Look for Xid 79 in dmesg. The GPU needs a reset or a reboot.",
    pynvml.NVML_ERROR_NO_PERMISSION: "Give oomwatch's user or container access to /dev/nvidia*.",
    pynvml.NVML_ERROR_UNKNOWN: "A container can lose its GPUs when systemd reloads. Create the container again.",
}
_MIG_REMEDY = (
    "Use `oomwatch run` in vLLM's container, or give oomwatch's container the GPUs through CDI. "
    "NVIDIA_VISIBLE_DEVICES=all leaves MIG devices out."
)

# A PID, and the bytes that it holds if the driver tells.
Holder = tuple[int, int | None]


def explain(error: Any, subject: str = "NVML") -> Unavailable:
    if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        remedy = (
            "For GPU memory, run where nvidia-smi works. A container needs NVIDIA's runtime, "
            "NVIDIA_VISIBLE_DEVICES=all and NVIDIA_DRIVER_CAPABILITIES=utility."
        )
        return Unavailable(f"NVIDIA's library {_LIBRARY} was not found", remedy, "off", RETRY_SECONDS)
    mismatch = error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    text = "Driver/library version mismatch" if mismatch else str(error)
    remedy = _REMEDIES.get(error.value, "See whether nvidia-smi works, and look for Xid errors in dmesg.")
    return Unavailable(f"{subject}: {text}", remedy, retry_seconds=RETRY_SECONDS)


def explain_refusal(device: "Device") -> Unavailable:
    """Why a GPU whose memory is `refused` can't be read."""
    remedy = _MIG_REMEDY if device.hides_parts else _REMEDIES[pynvml.NVML_ERROR_NO_PERMISSION]
    return Unavailable(f"GPU {device.index}: {device.note}", remedy)


class Device:
    """A GPU, or one MIG device of a GPU."""

    def __init__(self, index: int, handle: Any, parent_uuid: str | None = None) -> None:
        self.index, self.handle = index, handle
        self.uuid: str = pynvml.nvmlDeviceGetUUID(handle)
        self.parent_uuid = parent_uuid or self.uuid
        self.name: str | None = None
        with contextlib.suppress(NVMLError, UnicodeError):
            self.name = pynvml.nvmlDeviceGetName(handle)
        # As of the last call of `used_bytes`, and without the driver's reserve.
        self.total_bytes = 0
        self._version, self.note = pynvml.nvmlMemory_v2, None
        if self._memory_error() in (*_ABSENT, pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH):
            self._version, self.note = None, "this driver counts its own reserve as used memory"
        error = self._memory_error()
        # A GPU that is split is watched only where none of its parts can be. Its own figures aren't vLLM's.
        self.hides_parts = parent_uuid is None and _is_split(handle)
        self.refused = self.hides_parts or error == pynvml.NVML_ERROR_NO_PERMISSION
        self.has_memory = not self.refused and (self.total_bytes > 0 if error is None else error not in _ABSENT)
        if self.hides_parts:
            self.note = (
                "this GPU is in MIG mode, and oomwatch sees none of its MIG devices, so it can't read their memory"
            )
        elif self.refused:
            self.note = "oomwatch has no permission to read this GPU's memory"
        elif not self.has_memory:
            self.note = "this GPU reports no memory; it may share the host's"
        # The hot loop avoids pynvml's wrapper, which costs 50% more. `sample` sets `sampled`, and returns 0 if it did.
        memory = pynvml.c_nvmlMemory_v2_t(self._version) if self._version else pynvml.c_nvmlMemory_t()
        function = ctypes.CDLL(_LIBRARY)["nvmlDeviceGetMemoryInfo_v2" if self._version else "nvmlDeviceGetMemoryInfo"]
        self.sample = functools.partial(function, handle, ctypes.byref(memory))
        self.sampled = ctypes.c_ulonglong.from_buffer(memory, type(memory).used.offset)

    def used_bytes(self) -> int:
        memory = pynvml.nvmlDeviceGetMemoryInfo(self.handle, self._version)
        self.total_bytes = memory.total - (memory.reserved if self._version else 0)
        return int(memory.used)

    def holders(self, kind: Literal["Compute", "Graphics", "MPSCompute"]) -> list[Holder] | None:
        """The processes of that kind, or None where the driver doesn't tell."""
        with contextlib.suppress(NVMLError):
            for version in ("v3", "v2"):
                with contextlib.suppress(pynvml.NVMLError_FunctionNotFound):
                    rows = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}")(self.handle)
                    return [(row.pid, row.usedGpuMemory) for row in rows]
        return None

    def utilization(self) -> float | None:
        """0 to 1."""
        try:
            return float(pynvml.nvmlDeviceGetUtilizationRates(self.handle).gpu) / 100
        except NVMLError:
            return None

    def _memory_error(self) -> int | None:
        try:
            self.used_bytes()
        except NVMLError as error:
            return int(error.value)
        return None


class _LongProcessRow(ctypes.Structure):
    _fields_ = (*pynvml.c_nvmlProcessInfo_v2_t._fields_, ("usedGpuCcProtectedMemory", ctypes.c_ulonglong))


class Driver:
    def __init__(self) -> None:
        pynvml.nvmlInit()
        self.version: str | None = None
        with contextlib.suppress(NVMLError):
            self.version = pynvml.nvmlSystemGetDriverVersion()
        # Early 535 drivers, known by these two functions, list processes in longer rows than pynvml expects.
        has = functools.partial(hasattr, ctypes.CDLL(_LIBRARY))
        if has("nvmlDeviceGetConfComputeMemSizeInfo") and not has("nvmlDeviceGetRunningProcessDetailList"):
            pynvml.c_nvmlProcessInfo_v3_t = _LongProcessRow
        self._events: Any = None
        with contextlib.suppress(NVMLError):
            self._events = pynvml.nvmlEventSetCreate()
        # By the address of its handle, the UUID of each GPU whose Xid errors are delivered.
        self._registered: dict[int | None, str] = {}

    def close(self) -> None:
        if self._events:
            with contextlib.suppress(NVMLError):
                pynvml.nvmlEventSetFree(self._events)
        with contextlib.suppress(NVMLError):
            pynvml.nvmlShutdown()

    def count(self) -> int:
        return int(pynvml.nvmlDeviceGetCount())

    def devices(self, index: int) -> list[Device]:
        """The GPU, or its MIG devices."""
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        gpu = Device(index, handle)
        if self._events and _address(handle) not in self._registered:
            self._registered[_address(handle)] = gpu.uuid
            with contextlib.suppress(NVMLError):
                pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._events)
        return [Device(index, part, gpu.uuid) for part in _mig_handles(handle)] or [gpu]

    def xids(self) -> Iterator[tuple[str, int]]:
        """The UUID and code of each Xid error since the last call."""
        with contextlib.suppress(NVMLError):
            for _ in range(MAX_XIDS_PER_READ if self._events else 0):
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
                if uuid := self._registered.get(_address(event.device)):
                    yield uuid, event.eventData


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _is_split(handle: Any) -> bool:
    with contextlib.suppress(NVMLError):
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _mig_handles(handle: Any) -> list[Any]:
    handles = []
    with contextlib.suppress(NVMLError):
        if _is_split(handle):
            for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(NVMLError):
                    handles.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot))
    return handles
