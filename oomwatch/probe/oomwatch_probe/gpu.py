"""All that the probe asks of PyTorch. No call waits for the GPU, or allocates on it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .link import Message


class Gpu:
    """It is made after the worker has started CUDA. Only the thread that runs the steps calls it."""

    def __init__(self, index: int) -> None:
        import torch

        self.index, self._cuda, self._core = index, torch.cuda, torch._C
        properties = torch.cuda.get_device_properties(index)
        self.uuid = f"{'MIG' if ' MIG ' in properties.name else 'GPU'}-{properties.uuid}"
        self.total_bytes: int = properties.total_memory
        # The cudaMallocAsync backend counts its bytes, but has no blocks to show and takes no observer.
        self._native_allocator = torch.cuda.get_allocator_backend() == "native"
        self.reset_peaks = functools.partial(self._core._cuda_resetPeakMemoryStats, index)
        self._stream: Any = None
        self.spare_events: list[Any] = []

    def take_reading(self) -> tuple[int, int, int]:
        """Return the bytes allocated now, and the most allocated and reserved since the last reading."""
        # PyTorch's public functions call this one. They take longer, and most of them sort all the figures.
        stats = self._core._cuda_memoryStats(self.index)
        self.reset_peaks()
        allocated = stats["allocated_bytes"]["all"]
        return allocated["current"], allocated["peak"], stats["reserved_bytes"]["all"]["peak"]

    def record_event(self) -> Any:
        """Return an event that the GPU stamps with the time when it has done all the work that it has now."""
        if self._stream is None:
            self._stream = self._cuda.current_stream(self.index)
        event = self.spare_events.pop() if self.spare_events else self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def on_failed_allocation(self, observer: Callable[[int, int, int, int], None]) -> None:
        """PyTorch calls `observer(device, requested, allowed, free)` before it raises, so the step's tensors live."""
        if self._native_allocator:
            self._core._cuda_attach_out_of_memory_observer(observer)

    def allocator_state(self) -> Message | None:
        """This walks every block. The three sums add up to what PyTorch has reserved."""
        if not self._native_allocator:
            return None
        live, pooled, free = 0, 0, []
        for segment in self._cuda.memory_snapshot():
            if segment["device"] != self.index:
                continue
            for block in segment["blocks"]:
                if block["state"] != "inactive":
                    live += block["size"]
                elif any(segment["segment_pool_id"]):
                    pooled += block["size"]
                else:
                    free.append(block["size"])
        return {
            "live_bytes": live,
            "cached_bytes": sum(free),
            "largest_free_block_bytes": max(free, default=0),
            "graph_pool_bytes": pooled,
        }
