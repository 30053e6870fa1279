"""The figures in a failed allocation's message, in each of PyTorch's wordings and those of its neighbours."""

from oomwatch.engine.logs.phrases import count, find_count, find_sizes, phrase, size_bytes
from oomwatch.records.failure import Allocation

_SIZES = {
    "requested_bytes": phrase(
        """(?:tried|trying|unable|failed) to (?:cuda [cm]alloc (?:async)?|allocate|mmap) {size} | requested: {size}
        | memory allocation of {size} | cannot (?:map|populate) {size} | host pool needs ~? {size}"""
    ),
    "total_bytes": phrase("total capaci?ty of {size} | {size} total capacity | device limit: {size}"),
    "free_bytes": phrase(
        r"of which {size} is free | ; {size} free | free \(according to cuda\): {size} | only {size} of ram"
    ),
    "process_bytes": phrase("this process has {size}"),
    "torch_allocated_bytes": phrase("allocated memory {size} | {size} already allocated | currently allocated: {size}"),
    "torch_unallocated_bytes": phrase("{size} is reserved by"),
    "private_pool_bytes": phrase("{size} allocated in private"),
    "allowed_bytes": phrase("{size} allowed;"),
}
_GPU = phrase(r"gpu (\d{1,3}) (?:has|;) | device (?:cuda:)? (\d{1,3}) (?!\d)")
_LISTED = phrase("process {count} has {size}")
_RESERVED = phrase("{size} reserved in total")
_RAW_BYTES = phrase(r"\(free: {count}, total: {count}\)")
_FREE_CHECK = phrase(r"(?:device|node) (?:[a-z]+:)? (\d{0,3}) \( {number} / {number} gib \)")


def read_allocation(squeezed: str) -> Allocation | None:
    """None where the message has no figure."""
    first = squeezed.find("triedtoallocate")
    second = squeezed.find("triedtoallocate", first + 1)
    text = squeezed if second < 0 else squeezed[:second]
    listed = [(count(pid), size_bytes(size)) for pid, size in _LISTED.findall(text)[:64]]
    allocation = Allocation(find_count(_GPU, text), listed_processes=listed, **find_sizes(_SIZES, text))
    if (reserved := _RESERVED.search(text)) and allocation.torch_allocated_bytes is not None:
        allocation.torch_unallocated_bytes = max(0, size_bytes(reserved[1]) - allocation.torch_allocated_bytes)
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
