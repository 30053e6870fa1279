"""One GPU's use in one sample, split by owner."""

from dataclasses import dataclass, replace

from oomwatch.records.timeline import GpuSample, Sample

_RELEASE_SECONDS = 5

# From the bottom of the stack to its top.
LAYERS = {
    "weights": "Weights",
    "kv_used": "KV pool, used",
    "kv_free": "KV pool, free",
    "kv_pool": "KV pool, use unknown",
    "working": "Rest of vLLM",
    "unattributed": "Not attributed",
    "other_processes": "Other processes",
}


@dataclass(frozen=True, slots=True)
class Layer:
    """One owner's part, by sample. A value is None where the GPU wasn't read; a size also where the part is absent."""

    style: str
    sizes: list[int | None]
    bottoms: list[int | None]
    tops: list[int | None]


def stack(samples: list[Sample], uses: list[GpuSample | None]) -> list[Layer]:
    """The layers that occur, from the bottom up."""
    splits = [split_by_owner(sample, use) if use else {} for sample, use in zip(samples, uses, strict=True)]
    layers = []
    bottoms = [0 if use else None for use in uses]
    for style in LAYERS:
        sizes = [split.get(style) for split in splits]
        if any(sizes):
            tops = [None if low is None else low + (size or 0) for low, size in zip(bottoms, sizes, strict=True)]
            layers.append(Layer(style, sizes, bottoms, tops))
            bottoms = tops
    return layers


def with_ledger_held(samples: list[Sample]) -> list[Sample]:
    """A dead server's memory is released some seconds after its ledger ends. Until then the ledger still holds."""
    held, known = [], None
    for sample in samples:
        if sample.weights_bytes is not None:
            known = sample
        elif known and sample.phase != "load" and sample.time - known.time <= _RELEASE_SECONDS:
            sample = replace(sample, weights_bytes=known.weights_bytes, kv_pool_bytes=known.kv_pool_bytes)
        held.append(sample)
    return held


def split_by_owner(sample: Sample, gpu: GpuSample) -> dict[str, int]:
    """The layers present, adding up to the sample's greatest use. What can't be placed is never guessed."""
    other = min(max(gpu.other_bytes or 0, 0), gpu.max_bytes)
    rest = gpu.max_bytes - other
    parts = {"other_processes": other}
    weights, pool = sample.weights_bytes, sample.kv_pool_bytes
    # A sleeping or dying server holds less than its weights, so its ledger no longer describes the GPU.
    if weights is None or not 0 <= weights <= rest:
        parts["unattributed"] = rest
    elif pool is not None and 0 <= pool <= rest - weights:
        parts |= {"weights": weights, "working": rest - weights - pool} | _split_pool(sample, pool)
    else:
        # While loading, the pool doesn't exist yet. Later, the rest would include it.
        parts |= {"weights": weights, "working" if sample.phase == "load" else "unattributed": rest - weights}
    return {layer: size for layer, size in parts.items() if size > 0}


def _split_pool(sample: Sample, pool: int) -> dict[str, int]:
    usage = 0 if sample.kv_usage is None and sample.phase == "load" else sample.kv_usage
    if usage is None:
        return {"kv_pool": pool}
    used = round(pool * min(max(usage, 0), 1))
    return {"kv_used": used, "kv_free": pool - used}
