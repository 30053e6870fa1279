"""Samples the memory of vLLM's GPUs 50 times a second, and surveys all GPUs and their processes once a second."""

import math
from collections.abc import Callable, Sequence
from time import monotonic

from pynvml import NVML_ERROR_GPU_IS_LOST, NVMLError

from oomwatch.records.machine import GpuState
from oomwatch.records.observation import GpuSurvey, GpuUse, Xid
from oomwatch.records.units import MIB
from oomwatch.records.vocabulary import SourceName
from oomwatch.sources.nvml.driver import RETRY_SECONDS, explain, explain_refusal
from oomwatch.sources.nvml.inventory import Gpu, Inventory
from oomwatch.sources.nvml.owners import Owners
from oomwatch.sources.nvml.pace import Pace
from oomwatch.sources.nvml.selection import Selection
from oomwatch.sources.source import Clock, Emit, Unavailable
from oomwatch.sources.target import Target

SAMPLE_SECONDS, SURVEY_SECONDS = 0.02, 1.0
SLOWEST_SAMPLE_SECONDS, SLOWEST_LISTING_SECONDS = 1.0, 30.0
ENUMERATE_SECONDS = 60.0
# After a rise of RISE_BYTES the processes are listed at once, to tell whose it was. PROMPT_SECONDS is the least gap.
RISE_BYTES, PROMPT_SECONDS = 64 * MIB, 0.25


class NvmlSource:
    name: SourceName = "nvml"
    deadline_seconds = 3.0

    def __init__(
        self, gpu_ids: Sequence[str], target: Target, clock: Clock, on_rise: Callable[[], None] = lambda: None
    ) -> None:
        self._target, self._clock, self._on_rise = target, clock, on_rise
        self._selection, self._owners = Selection(gpu_ids), Owners(target)
        self._sampling = Pace(SAMPLE_SECONDS, SLOWEST_SAMPLE_SECONDS)
        self._listing = Pace(SURVEY_SECONDS, SLOWEST_LISTING_SECONDS)
        self._prompting = Pace(PROMPT_SECONDS, SLOWEST_LISTING_SECONDS)
        self._inventory: Inventory | None = None
        self._sampled: list[Gpu] = []
        self._trouble: Unavailable | None = None
        self._sampled_at = self._enumerated_at = self._listed_at = self._prompted_at = -math.inf
        # When the next regular survey is due, and the next survey at all: a rise can bring that forward.
        self._regular_at = self._survey_at = -math.inf

    def poll(self, emit: Emit) -> float:
        began, pace = monotonic(), self._sampling
        if pace.suspicious:
            pace.begin()
        self._sample(emit, began)
        now = monotonic()
        if pace.suspicious or now - began > pace.quick_seconds:
            pace.end(now - began)
        if now >= self._survey_at:
            self._survey(emit, now)
            now = monotonic()
        delay = self._sampled_at + pace.interval - now
        if self._trouble:
            raise Unavailable(self._trouble.reason, self._trouble.remedy, retry_seconds=delay)
        return delay

    def _sample(self, emit: Emit, now: float) -> None:
        """The hot loop: while nothing changes, one call into the driver for each GPU and nothing else."""
        self._sampled_at = now
        for gpu in self._sampled:
            if gpu.device.sample():
                self._read(gpu, emit)
            elif (used := gpu.device.sampled.value) != gpu.used:
                self._note_use(gpu, used, emit)

    def _read(self, gpu: Gpu, emit: Emit) -> None:
        try:
            if gpu.device.has_memory:
                self._note_use(gpu, gpu.device.used_bytes(), emit)
            gpu.error = None
        except NVMLError as error:
            gpu.error, gpu.used = error.with_traceback(None), None
            self._sampled = [each for each in self._sampled if each is not gpu]

    def _note_use(self, gpu: Gpu, used: int, emit: Emit) -> None:
        before, gpu.used = gpu.used, used
        if used == before or not gpu.watched:
            return
        emit(GpuUse(self._clock(), gpu.device.uuid, used))
        gpu.floor = used if before is None else min(gpu.floor, used)
        if used - gpu.floor >= RISE_BYTES:
            gpu.floor = used
            self._survey_at = min(self._survey_at, self._prompted_at + self._prompting.interval)
            self._on_rise()

    def _survey(self, emit: Emit, now: float) -> None:
        regular = now >= self._regular_at
        if regular:
            self._regular_at = now + SURVEY_SECONDS
        self._survey_at = self._regular_at
        inventory = self._open(now)
        if not regular:
            self._prompted_at = now
            self._list([gpu for gpu in inventory.gpus if gpu.used != gpu.used_when_listed], self._prompting, emit)
        elif now >= self._listed_at + self._listing.interval - SAMPLE_SECONDS:
            self._listed_at = now
            self._list(inventory.gpus, self._listing, emit)
            for gpu in inventory.gpus:
                gpu.utilization = None if gpu.error else gpu.device.utilization()
        else:
            for gpu in inventory.gpus:
                self._read(gpu, emit)
        self._report(inventory, emit)
        if regular:
            for uuid, code in inventory.driver.xids():
                for gpu in inventory.gpus:
                    if gpu.device.parent_uuid == uuid:
                        emit(Xid(self._clock(), gpu.device.uuid, code))
        self._trouble = self._find_trouble(inventory)

    def _open(self, now: float) -> Inventory:
        try:
            inventory = self._inventory = self._inventory or Inventory()
            failing = self._trouble or any(gpu.error for gpu in inventory.gpus)
            if now - self._enumerated_at >= (RETRY_SECONDS if failing else ENUMERATE_SECONDS):
                self._enumerated_at = now
                inventory.enumerate()
        except NVMLError as error:
            raise self._close(explain(error)) from None
        if not inventory.gpus and not inventory.unopened:
            remedy = "Give oomwatch's container the GPUs: NVIDIA_VISIBLE_DEVICES=all."
            raise self._close(Unavailable("NVML shows no GPU", remedy, "off", RETRY_SECONDS))
        return inventory

    def _close(self, trouble: Unavailable) -> Unavailable:
        """The next poll starts NVML afresh, which is what a reloaded driver needs."""
        if self._inventory:
            self._inventory.driver.close()
        self._inventory, self._sampled, self._trouble = None, [], None
        self._enumerated_at = self._listed_at = self._regular_at = self._survey_at = -math.inf
        return trouble

    def _list(self, gpus: list[Gpu], pace: Pace, emit: Emit) -> None:
        began = monotonic()
        pace.begin()
        for gpu in gpus:
            self._read(gpu, emit)
            # A list explains the use only if that was the same before and after it.
            for _ in range(0 if gpu.error else 2):
                gpu.list_processes()
                self._read(gpu, emit)
                if gpu.used == gpu.used_when_listed:
                    break
            # A real driver takes milliseconds for each list, and a spike mustn't slip through meanwhile.
            if (now := monotonic()) >= self._sampled_at + self._sampling.interval:
                self._sample(emit, now)
        pace.end(monotonic() - began)

    def _report(self, inventory: Inventory, emit: Emit) -> None:
        server, owners = self._target.server, self._owners
        listed = {gpu.device: [] if gpu.error else owners.processes(gpu.holders) for gpu in inventory.gpus}
        with_vllm = {device.uuid for device in listed if any(each.owner == "vllm" for each in listed[device])}
        with_rival = {device.uuid for device in listed if owners.has_rival(listed[device])}
        watched = self._selection.choose(list(listed), server, with_vllm, with_rival)
        for gpu in inventory.gpus:
            if not gpu.watched:
                gpu.floor = gpu.used or 0
            gpu.watched = gpu.device.uuid in watched
        self._sampled = [gpu for gpu in inventory.gpus if gpu.watched and gpu.device.has_memory and not gpu.error]
        visible = owners.pids_are_ours and (server is not None or not self._target.answering)
        states = [gpu.state(listed[gpu.device], vllm_is_visible=visible) for gpu in inventory.gpus]
        for index, error in inventory.unopened.items():
            states.append(GpuState(index, watched=False, note=explain(error).reason))
        emit(GpuSurvey(self._clock(), states, inventory.driver.version))

    def _find_trouble(self, inventory: Inventory) -> Unavailable | None:
        errors = {gpu.device.index: gpu.error for gpu in inventory.gpus if gpu.error} | inventory.unopened
        if all(gpu.error for gpu in inventory.gpus):
            raise self._close(explain(next(iter(errors.values()))))
        if unmatched := self._selection.unmatched([gpu.device for gpu in inventory.gpus]):
            remedy = "Give --gpu an index or UUID from nvidia-smi -L."
            return Unavailable(f"NVML shows no readable GPU {unmatched[0]}", remedy)
        watched = {gpu.device.index for gpu in inventory.gpus if gpu.watched}
        for index, error in errors.items():
            if index in watched or (error.value == NVML_ERROR_GPU_IS_LOST and not self._selection.given):
                return explain(error, f"GPU {index}")
        devices = [gpu.device for gpu in inventory.gpus if gpu.watched]
        refused = [device for device in devices if device.refused]
        # Until vLLM serves, it may still appear on a GPU that can be read.
        if refused and (refused == devices or self._selection.given or self._target.answering):
            return explain_refusal(refused[0])
        return None
