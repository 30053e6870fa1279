"""Which GPUs are vLLM's."""

import functools
import re
from collections.abc import Sequence

from oomwatch.records.errors import UserError
from oomwatch.sources.nvml.driver import Device
from oomwatch.sources.process import procfs
from oomwatch.sources.target import Server

_GPU_ID = re.compile(r"[0-9]{1,4}|(?:GPU|MIG)-[0-9a-f][0-9a-f-]*", re.IGNORECASE)


class Selection:
    def __init__(self, gpu_ids: Sequence[str]) -> None:
        self.given = [part.strip() for text in gpu_ids for part in text.split(",")]
        for gpu_id in self.given:
            if not _GPU_ID.fullmatch(gpu_id):
                raise UserError(f"--gpu: {gpu_id[:60]!r} is neither an index nor a UUID, as nvidia-smi -L shows them")
        # The GPUs on which a server has been seen, and which server. They are kept until the next is seen on a GPU.
        self._known: set[str] = set()
        self._known_for: tuple[int, int] | None = None

    def unmatched(self, devices: list[Device]) -> list[str]:
        return [gpu_id for gpu_id in self.given if not _named(devices, [gpu_id])]

    def choose(
        self, devices: list[Device], server: Server | None, with_vllm: set[str], with_rival: set[str]
    ) -> set[str]:
        """The UUIDs to watch, given those on which vLLM, or another container's vLLM, is now."""
        if self.given:
            return _named(devices, self.given)
        if server and (server.pid, server.start) != self._known_for:
            if with_vllm:
                self._known, self._known_for = set(), (server.pid, server.start)
            elif allowed := _allowed_by_env(devices, server):
                return allowed
        self._known |= with_vllm
        every = {device.uuid for device in devices}
        return (self._known & every) or (every - with_rival) or every


def _allowed_by_env(devices: list[Device], server: Server) -> set[str]:
    """Empty where the server's environment doesn't say for certain."""
    cuda, container = (server.env.get(f"{name}_VISIBLE_DEVICES", "").split(",") for name in ("CUDA", "NVIDIA"))
    # CUDA numbers only the GPUs in its own container, and puts the fastest first.
    by_bus = server.env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({each.name for each in devices}) == 1
    same_numbers = by_bus and _shares_our_devices((server.pid, server.start))
    for ids, numbers_hold in ((cuda, same_numbers), (container, False)):
        if all(_GPU_ID.fullmatch(gpu_id) and (numbers_hold or not gpu_id.isdigit()) for gpu_id in ids):
            return _named(devices, ids)
    return set()


@functools.lru_cache(maxsize=1)
def _shares_our_devices(key: tuple[int, int]) -> bool:
    return procfs.shares_our_mount(key[0], "/dev")


def _named(devices: list[Device], gpu_ids: list[str]) -> set[str]:
    """By index, or by a UUID or its beginning. A GPU's name stands for all its MIG devices."""
    indexes = {int(gpu_id) for gpu_id in gpu_ids if gpu_id.isdigit()}
    prefixes = tuple(gpu_id.lower() for gpu_id in gpu_ids)
    return {
        each.uuid
        for each in devices
        if each.index in indexes
        or each.uuid.lower().startswith(prefixes)
        or each.parent_uuid.lower().startswith(prefixes)
    }
