"""The figures in a failed allocation's message, in each of PyTorch's wordings and those of its neighbours."""

from oomwatch.engine.logs.phrases import count, find_count, find_size, phrase, size_bytes
from oomwatch.records.failure import Allocation

_REQUESTED = phrase(
    """(?:tried|trying|unable|failed) to (?:cuda [cm]alloc (?:async)?|allocate|mmap) {size} | requested: {size}
    | memory allocation of {size} | cannot (?:map|populate) {size} | host pool needs ~? {size}"""
)
_GPU = phrase(r"gpu (\d{1,3}) (?:has|;) | device (?:cuda:)? (\d{1,3}) (?!\d)")
_TOTAL = phrase("total capaci?ty of {size} | {size} total capacity | device limit: {size}")
_FREE = phrase(r"of which {size} is free | ; {size} free | free \(according to cuda\): {size} | only {size} of ram")
_PROCESS = phrase("this process has {size}")
_LISTED = phrase("process {count} has {size}")
_ALLOCATED = phrase("allocated memory {size} | {size} already allocated | currently allocated: {size}")
_UNALLOCATED = phrase("{size} is reserved by")
_RESERVED = phrase("{size} reserved in total")
_PRIVATE_POOLS = phrase("{size} allocated in private")
_ALLOWED = phrase("{size} allowed;")
_RAW_BYTES = phrase(r"\(free: {count}, total: {count}\)")
_FREE_CHECK = phrase(r"(?:device|node) (?:[a-z]+:)? (\d{0,3}) \( {number} / {number} gib \)")


def read_allocation(squeezed: str) -> Allocation | None:
    """None where the message has no figure."""
    first = squeezed.find("triedtoallocate")
    second = squeezed.find("triedtoallocate", first + 1)
    text = squeezed if second < 0 else squeezed[:second]
    allocation = Allocation(
        gpu=find_count(_GPU, text),
        requested_bytes=find_size(_REQUESTED, text),
        total_bytes=find_size(_TOTAL, text),
        free_bytes=find_size(_FREE, text),
        process_bytes=find_size(_PROCESS, text),
        listed_processes=[(count(pid), size_bytes(size)) for pid, size in _LISTED.findall(text)[:64]],
        torch_allocated_bytes=find_size(_ALLOCATED, text),
        torch_unallocated_bytes=find_size(_UNALLOCATED, text),
        private_pool_bytes=find_size(_PRIVATE_POOLS, text),
        allowed_bytes=find_size(_ALLOWED, text),
    )
    reserved = find_size(_RESERVED, text)
    if reserved is not None and allocation.torch_allocated_bytes is not None:
        allocation.torch_unallocated_bytes = max(0, reserved - allocation.torch_allocated_bytes)
    if raw := _RAW_BYTES.search(text):
        allocation.free_bytes, allocation.total_bytes = count(raw[1]), count(raw[2])
    return None if allocation == Allocation() else allocation


def read_free_check(squeezed: str) -> Allocation | None:
    """The free and total memory in vLLM's start-up check."""
    match = _FREE_CHECK.search(squeezed)
    if not match:
        return None
    gpu = int(match[1]) if match[1] else None
    return Allocation(gpu=gpu, free_bytes=size_bytes(match[2]), total_bytes=size_bytes(match[3]))
