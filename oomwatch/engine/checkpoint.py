"""Sums up the tensors that safetensors headers list."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from oomwatch.records.errors import UserError
from oomwatch.records.shape import Checkpoint, Stored

_FLOATS = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
# Next-token heads, tables that vLLM computes itself, and GPT-2's stored masks.
_SKIPPED = re.compile(r"(^|\.)(mtp|talker|token2wav|code2wav)[._]|inv_freq|\.attn\.(masked_)?bias$")
_ENCODER = re.compile(r"vision|visual|audio|projector|(^|\.)(mlp1|vpm|apm|resampler)\.")
# These are counted from the shape, which knows whether they are tied.
_EMBEDDING = re.compile(
    r"embed_(tokens|in|out|positions)|embeddings?\.|lm_head|(^|\.)(wte|wpe|output_layer)\.|^output\."
)
_LAYER = re.compile(r"(?:^|\.)layers\.([0-9]{1,6})\.")


def summarize(headers: Iterable[dict[str, Any]], layers: int) -> Checkpoint:
    floats: Counter[str] = Counter()
    packed: Counter[str] = Counter()
    for header in headers:
        for name, tensor in header.items():
            part = _part(name, layers)
            if part is None:
                continue
            dtype, size = _measure(name, tensor)
            if dtype in _FLOATS:
                floats[part] += size // _FLOATS[dtype]
            else:
                packed[part] += size
    return Checkpoint(
        encoder=Stored(floats["encoder"], packed["encoder"]), layers=Stored(floats["layers"], packed["layers"])
    )


def _part(name: str, layers: int) -> str | None:
    if name == "__metadata__" or _SKIPPED.search(name):
        return None
    if _ENCODER.search(name):
        return "encoder"
    layer = _LAYER.search(name)
    # A layer past the last is a next-token head.
    return None if _EMBEDDING.search(name) or (layer and int(layer[1]) >= layers) else "layers"


def _measure(name: str, tensor: Any) -> tuple[str, int]:
    with contextlib.suppress(TypeError, KeyError, ValueError, OverflowError):
        start, end = tensor["data_offsets"]
        if 0 <= end - start < 2**50:
            return str(tensor["dtype"]), int(end - start)
    raise UserError(f"the header's entry {name[:60]!r} is no tensor")
