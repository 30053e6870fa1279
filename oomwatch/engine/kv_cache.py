"""The KV pool as vLLM lays it out: blocks, and how many a request needs.

Layers of one kind form groups of equal size. A block belongs to one group at a time and holds a run of tokens for
each of its layers, so a request needs blocks from every group.
"""

import bisect
import math
import re
from dataclasses import dataclass

from oomwatch.engine.flags import effective, effective_bool, effective_int, effective_mapping, parse_int
from oomwatch.engine.placement import dtype_bytes, pipeline_parallel, pipeline_stages, tensor_parallel
from oomwatch.engine.version import NEWEST, Version, engine_of, parse_version
from oomwatch.records.launch import Launch
from oomwatch.records.shape import LayerKind, ModelShape

_LONGEST_SEARCHED = 2**31


@dataclass(frozen=True, slots=True)
class Group:
    kind: LayerKind
    block_tokens: int


@dataclass(frozen=True, slots=True)
class KvLayout:
    """For one GPU."""

    groups: tuple[Group, ...]
    block_bytes: int
    version: Version
    window: int = 0
    # Tokens of steps under way, which a window can't drop yet.
    in_flight_tokens: int = 0
    state_blocks: int = 1

    @property
    def reserved_blocks(self) -> int:
        """Newer versions leave the null block out when they check that a request fits."""
        return 1 if self.version >= (0, 29, 0) else 0

    def blocks(self, pool_bytes: int) -> int:
        return max(0, pool_bytes) // self.block_bytes

    def request_blocks(self, tokens: int) -> int:
        return sum(self._group_blocks(group, tokens) for group in self.groups)

    def needed_bytes(self, tokens: int, requests: int = 1) -> int:
        """The smallest pool that holds these requests at once."""
        return (requests * self.request_blocks(tokens) + self.reserved_blocks) * self.block_bytes

    def longest_context(self, pool_bytes: int) -> int:
        """The greatest `--max-model-len` that vLLM accepts with this pool, the model's own limit aside."""
        return bisect.bisect_right(range(1, _LONGEST_SEARCHED + 1), pool_bytes, key=self.needed_bytes)

    def concurrency(self, pool_bytes: int, tokens: int) -> float:
        return self.blocks(pool_bytes) / self.request_blocks(max(1, tokens))

    def logged_tokens(self, pool_bytes: int, max_model_len: int) -> int:
        """The figure in the log's "GPU KV cache size"."""
        if self.version >= (0, 20, 2):
            return int(self.concurrency(pool_bytes, max_model_len) * max_model_len)
        sizes = [group.block_tokens for group in self.groups if group.kind != "recurrent"]
        return self.blocks(pool_bytes) // len(self.groups) * min(sizes, default=max_model_len)

    def _group_blocks(self, group: Group, tokens: int) -> int:
        if group.kind == "recurrent":
            return self.state_blocks
        if group.kind == "sliding":
            return math.ceil(min(self.window - 1 + self.in_flight_tokens, tokens) / group.block_tokens) + 1
        if group.kind == "chunked":
            return math.ceil(min(self.window + self.in_flight_tokens, tokens) / group.block_tokens)
        return math.ceil(tokens / group.block_tokens)


def kv_bytes_per_token(shape: ModelShape, launch: Launch) -> int:
    """Over all layers of the fullest GPU. Less is needed past a sliding window: see `KvLayout.needed_bytes`."""
    layers = _cached_layers(shape, launch, NEWEST)
    return max(
        sum(_token_bytes(shape, launch, kind) for index, kind in layers if index in stage)
        for stage in pipeline_stages(shape, launch)
    )


def kv_layout(
    shape: ModelShape, launch: Launch, total_bytes: int | None = None, stage: range | None = None
) -> KvLayout:
    """For the pipeline stage with these layers; by default, the one with the largest blocks."""
    # Where the version is unknown, the newest rules ask for the most.
    version = parse_version(launch.version) or NEWEST
    layers = _cached_layers(shape, launch, version)
    token_bytes = {kind: _token_bytes(shape, launch, kind) for kind in {kind for _, kind in layers}}
    widest = max(token_bytes.values())
    page = _page_bytes(shape, launch, version, widest)
    members = _grouped(layers, version)
    stages = [stage] if stage is not None else pipeline_stages(shape, launch)
    depth = max(sum(index in each for index in indices) for _, indices in members for each in stages)
    spread = max(1, effective_int(launch, "--decode-context-parallel-size") or 1)
    return KvLayout(
        groups=tuple(Group(kind, spread * (page // (token_bytes[kind] or widest or page))) for kind, _ in members),
        block_bytes=max(1, depth) * page,
        version=version,
        window=shape.window or 0,
        in_flight_tokens=_in_flight_tokens(launch, version, total_bytes),
        state_blocks=1 + _cached_states(launch, version) + _draft_tokens(launch),
    )


def _draft_tokens(launch: Launch) -> int:
    """Each has a recurrent state of its own."""
    return max(0, parse_int(str(effective_mapping(launch, "--speculative-config").get("num_speculative_tokens"))) or 0)


def _cached_states(launch: Launch, version: Version) -> int:
    """Prefix caching keeps the state before the present one, and later a checkpoint. It is the default from 0.26."""
    asked = "--enable-prefix-caching" in launch.flags | launch.resolved
    caches = (asked or version >= (0, 26, 0)) and effective_bool(launch, "--enable-prefix-caching") is not False
    return caches * (2 if version >= (0, 34, 0) else 1)


def kv_element_bytes(shape: ModelShape, launch: Launch) -> float:
    name = effective(launch, "--kv-cache-dtype") or "auto"
    if "fp8" in name or "int8" in name or (name == "auto" and shape.quantization and shape.quantization.fp8_kv):
        return 1
    if "fp4" in name or "int4" in name:
        return 9 / 16
    if widths := re.search(r"_k([0-9])v([0-9])|_([0-9])bit", name):
        bits = [int(width) for width in widths.groups() if width]
        # With about a quarter of a bit for the scales.
        return (sum(bits) / len(bits) + 0.25) / 8
    return 2 if name.endswith("16") else dtype_bytes(launch)


def _token_bytes(shape: ModelShape, launch: Launch, kind: LayerKind) -> int:
    """For one layer."""
    if kind == "recurrent":
        return 0
    element = kv_element_bytes(shape, launch)
    if latent := shape.latent:
        # The indexer keeps 8-bit keys with a 4-byte scale; beside it, an 8-bit cache keeps the rope part in 16 bits.
        if latent.index_size and element == 1:
            return latent.kv_rank + 16 + 2 * latent.rope_size + latent.index_size + 4
        index = latent.index_size + 4 if latent.index_size else 0
        return math.ceil((latent.kv_rank + latent.rope_size) * element) + index
    heads, size = (kind == "full" and shape.full_layer_heads) or (shape.kv_heads, shape.head_size)
    return math.ceil(2 * max(1, heads // tensor_parallel(launch)) * size * element)


def _page_bytes(shape: ModelShape, launch: Launch, version: Version, token_bytes: int) -> int:
    """One layer's share of a block. It grows until a recurrent layer's whole state fits in."""
    usual = 128 if launch.platform == "cpu" else 64 if version >= (0, 34, 0) else 16
    block_tokens = max(1, effective_int(launch, "--block-size") or usual)
    state = shape.recurrence
    if state is None:
        return block_tokens * token_bytes
    element = dtype_bytes(launch)
    widths = {"float32": 4, "float16": 2, "bfloat16": 2}
    width = widths.get(effective(launch, "--mamba-ssm-cache-dtype") or "", 4 if state.state_in_float32 else element)
    convolution = (state.convolution_elements + state.channels * _draft_tokens(launch)) * element
    state_bytes = max(1, (convolution + state.state_elements * width) // tensor_parallel(launch))
    if not token_bytes:
        return state_bytes
    step = max(64 if shape.latent else 16, block_tokens if version >= (0, 20, 0) else 0)
    return max(block_tokens, step * math.ceil(state_bytes / (step * token_bytes))) * token_bytes


def _cached_layers(shape: ModelShape, launch: Launch, version: Version) -> list[tuple[int, LayerKind]]:
    layers: list[tuple[int, LayerKind]] = []
    for index in range(shape.layers):
        kind = shape.kind_of(index)
        if kind == "parallel":
            layers += [(index, "full"), (index, "recurrent")]
        elif kind not in ("borrowed", "none"):
            layers.append((index, kind))
    kinds = {kind for _, kind in layers}
    mixing_is_off = (
        version < ((0, 14, 0) if "chunked" in kinds else (0, 9, 1))
        or effective_bool(launch, "--disable-hybrid-kv-cache-manager")
    ) and len(kinds) > 1
    if engine_of(launch) == "V0" or mixing_is_off or effective_bool(launch, "--disable-sliding-window"):
        layers = [(index, "recurrent" if kind == "recurrent" else "full") for index, kind in layers]
    return layers or [(0, "full")]


def _grouped(layers: list[tuple[int, LayerKind]], version: Version) -> list[tuple[LayerKind, list[int]]]:
    by_kind: dict[LayerKind, list[int]] = {}
    for index, kind in layers:
        by_kind.setdefault(kind, []).append(index)
    fewest, most = min(map(len, by_kind.values())), max(map(len, by_kind.values()))
    padding_limit = 1.5 if version >= (0, 18, 0) else 1.25 if version >= (0, 12, 0) else 1
    size = most if most < fewest * padding_limit else fewest
    return [
        (kind, indices[first :: math.ceil(len(indices) / size)])
        for kind, indices in by_kind.items()
        for first in range(math.ceil(len(indices) / size))
    ]


def _in_flight_tokens(launch: Launch, version: Version, total_bytes: int | None) -> int:
    # Where the limit is unknown, the larger default asks for more.
    batch = effective_int(launch, "--max-num-batched-tokens", total_bytes) or 8192
    if version < (0, 26, 0):
        return batch
    overlapped = launch.platform != "cpu" and effective_bool(launch, "--async-scheduling") is not False
    return batch * (pipeline_parallel(launch) + overlapped)
