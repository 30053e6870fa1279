"""What vLLM fills bit by bit in host memory while it serves, up to a size that a flag sets."""

from oomwatch.engine.flags import effective, effective_bool, effective_float
from oomwatch.engine.host_buffers import host_buffers
from oomwatch.records.case import HostCache
from oomwatch.records.launch import Launch
from oomwatch.records.observation import Scrape
from oomwatch.records.shape import ModelShape
from oomwatch.records.units import GIB

MEDIA_CACHE, _MEDIA_CACHE_NAME = "--mm-processor-cache-gb", "the multimodal processor cache"
# From `MultiModalConfig`.
_DEFAULT_MEDIA_CACHE_GIB = 4


def host_caches(launch: Launch, scrape: Scrape | None, shape: ModelShape | None) -> list[HostCache]:
    # A buffer outside /dev/shm is filled with zeros at the start, so it never grows.
    buffers = [each for each in host_buffers(launch) if each.in_shm]
    caches = [HostCache("the KV offload buffer", each.flag, each.size_bytes, "shared") for each in buffers]
    given = effective_float(launch, MEDIA_CACHE)
    size = int((_DEFAULT_MEDIA_CACHE_GIB if given is None else given) * GIB)
    if size > 0 and _has_had_media(launch, scrape, shape):
        in_shm = effective(launch, "--mm-processor-cache-type") == "shm"
        caches.append(HostCache(_MEDIA_CACHE_NAME, MEDIA_CACHE, size, "shared" if in_shm else "anonymous"))
    return caches


def _has_had_media(launch: Launch, scrape: Scrape | None, shape: ModelShape | None) -> bool:
    """Many multimodal models get only text, so the count decides where there is one."""
    counts = [each.media_cache_queries for each in scrape.engines] if scrape else []
    if any(count is not None for count in counts):
        return any(counts)
    multimodal = bool(shape and shape.encoder) or MEDIA_CACHE in launch.flags
    return multimodal and not effective_bool(launch, "--language-model-only")
