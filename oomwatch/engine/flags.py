"""vLLM's flags: their spellings, their lifetimes, and the value in effect."""

import ast
import functools
import json
import math
import re
from typing import Any

from oomwatch.engine.flag_table import (
    ALIASES,
    INVENTED,
    LIFETIMES,
    OPPOSITES,
    OPPOSITES_SINCE,
    RELEASES,
    SPECULATIVE_KEYS,
)
from oomwatch.engine.version import NEWEST, Version, engine_of, parse_version
from oomwatch.records.launch import Launch
from oomwatch.records.units import GIB

# From this size on, the V1 engine has higher limits by default.
LARGE_GPU_BYTES = 70 * GIB

_STEADY_DEFAULTS = """
--tensor-parallel-size=1 --pipeline-parallel-size=1 --data-parallel-size=1 --dtype=auto --kv-cache-dtype=auto
--enforce-eager=false --cpu-offload-gb=0 --swap-space=4 --max-logprobs=20 --enable-lora=false --max-loras=1
--max-lora-rank=16 --enable-sleep-mode=false --enable-expert-parallel=false --language-model-only=false
--max-seq-len-to-capture=8192
"""
_STEADY = dict(pair.split("=") for pair in _STEADY_DEFAULTS.split())
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?)([kmgtKMGT])")
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def canonical(name: str) -> str:
    """'-tp', 'tensor_parallel_size' and '--tensor_parallel_size' are all '--tensor-parallel-size'."""
    name = name.strip().replace("_", "-")
    if not name.startswith("-"):
        name = f"--{name}"
    return ALIASES.get(name, name)


@functools.lru_cache(maxsize=256)
def flag_exists(flag: str, version: Version | None) -> bool | None:
    """None where that can't be told: a flag of no known release, or one that came or went around this version."""
    # An alias may be younger than its flag.
    flag = flag if flag in LIFETIMES else canonical(flag)
    flag = f"--{flag[5:]}" if flag.startswith("--no-") else flag
    if version and version >= OPPOSITES_SINCE:
        flag = next((switch for switch, opposite in OPPOSITES.items() if opposite == flag), flag)
    if flag not in LIFETIMES:
        return False if flag in INVENTED else None
    first, last = LIFETIMES[flag]
    if version is None:
        return True if (first, last) == (RELEASES[0], RELEASES[-1]) else None
    if version < RELEASES[0]:
        return None if first == RELEASES[0] else False
    before = max(release for release in RELEASES if release <= version)
    after = min((release for release in RELEASES if release >= version), default=before)
    answers = {first <= release <= last for release in (before, after)}
    return answers.pop() if len(answers) == 1 else None


def effective(launch: Launch, flag: str, total_bytes: int | None = None) -> str | None:
    """What vLLM reported, else what the user set, else that version's default on a GPU of `total_bytes`.

    A default holds only where the whole command was seen: in a fragment of a log, an absent flag is unknown.
    """
    flag = canonical(flag)
    given = _given(launch, flag)
    if flag == "--speculative-config" and SPECULATIVE_KEYS.keys() & launch.flags.keys():
        parts = {key: launch.flags[name] for name, key in SPECULATIVE_KEYS.items() if name in launch.flags}
        return json.dumps(parse_mapping(given) | {key: parse_int(text) or text for key, text in parts.items()})
    if given is not None or not launch.flags_complete:
        return given
    return default(launch, flag, total_bytes)


def effective_int(launch: Launch, flag: str, total_bytes: int | None = None) -> int | None:
    return parse_int(effective(launch, flag, total_bytes))


def effective_float(launch: Launch, flag: str) -> float | None:
    return parse_float(effective(launch, flag))


def effective_bool(launch: Launch, flag: str, total_bytes: int | None = None) -> bool | None:
    return _TRUTH.get((effective(launch, flag, total_bytes) or "").lower())


def effective_mapping(launch: Launch, flag: str) -> dict[str, Any]:
    """A flag whose value is JSON, a Python dict in a log, or old releases' `image=2,video=0`. Else it is empty."""
    text = effective(launch, flag) or ""
    if flag == "--limit-mm-per-prompt" and not text.lstrip().startswith("{"):
        return {kind: int(count) for kind, count in re.findall(r"\b([a-z]{1,9})=([0-9]{1,6})\b", text)}
    return parse_mapping(text)


def parse_int(text: str | None) -> int | None:
    """As vLLM reads sizes: '8k' is 8,000 and '8K' is 8,192."""
    text = (text or "").strip()
    if match := _SIZE.fullmatch(text):
        base = 1024 if match[2].isupper() else 1000
        return int(float(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))
    number = parse_float(text)
    return int(number) if number is not None and number.is_integer() else None


def parse_float(text: str | None) -> float | None:
    if text and _SIZE.fullmatch(text.strip()):
        return parse_int(text)
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if math.isfinite(number) and abs(number) < 1e18 else None


def parse_mapping(text: str | None) -> dict[str, Any]:
    if not text or len(text) > 100_000 or not text.lstrip().startswith("{"):
        return {}
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return value if isinstance(value, dict) else {}
    return {}


def default(launch: Launch, flag: str, total_bytes: int | None = None) -> str | None:
    """What `vllm serve` uses where `flag` isn't set. None where it depends on something unknown, or there is none."""
    version, engine = parse_version(launch.version), engine_of(launch)
    if flag_exists(flag, version) is False:
        return None
    if flag == "--gpu-memory-utilization":
        return _default_utilization(launch, version)
    if flag == "--enable-extensible-kv-cache" and version and version >= (0, 34, 0):
        pinned = _given(launch, "--kv-cache-memory-bytes") or _given(launch, "--num-gpu-blocks-override")
        return "false" if pinned or launch.platform == "cpu" else "true"
    if flag == "--enable-prefix-caching" and engine:
        return "true" if engine == "V1" else "false"
    if flag == "--enable-chunked-prefill" and engine:
        return "true" if engine == "V1" else _default_v0_chunking(launch, version)
    if flag in ("--max-num-seqs", "--max-num-batched-tokens") and engine:
        limits = _v1_limits(launch, version, total_bytes) if engine == "V1" else _v0_limits(launch, version)
        limit = limits[flag == "--max-num-batched-tokens"]
        return None if limit is None else str(limit)
    if flag == "--block-size" and launch.platform != "cpu":
        # CacheConfig.DEFAULT_BLOCK_SIZE in vllm/config/cache.py.
        return "64" if version and version >= (0, 34, 0) else "16"
    return _STEADY.get(flag)


def _given(launch: Launch, flag: str) -> str | None:
    off = "false" if launch.flags.get(OPPOSITES.get(flag, "")) == "true" else None
    return next((each[flag] for each in (launch.resolved, launch.flags) if each.get(flag, "None") != "None"), off)


def _default_utilization(launch: Launch, version: Version | None) -> str | None:
    if version is None:
        return "0.9" if launch.engine == "V0" else None
    if version >= (0, 34, 0) and effective_bool(launch, "--enable-extensible-kv-cache") is not False:
        return "1.0"
    return "0.92" if version >= (0, 20, 0) else "0.9"


def _default_v0_chunking(launch: Launch, version: Version | None) -> str | None:
    length = effective_int(launch, "--max-model-len")
    if version is not None and version < (0, 5, 3):
        return "false"
    return None if length is None else "true" if length > 32768 else "false"


def _v0_limits(launch: Launch, version: Version | None) -> tuple[int | None, int | None]:
    if effective_bool(launch, "--enable-chunked-prefill"):
        return 256, None if version is None else 2048 if version >= (0, 6, 5) else 512
    length = effective_int(launch, "--max-model-len")
    return 256, None if length is None else max(length, 2048)


def size_for_defaults(launch: Launch, gpu_name: str | None, total_bytes: int | None) -> int | None:
    """The `total_bytes` to ask for defaults with. An A100 and a GB10 have a small card's, though they are large."""
    version, name = parse_version(launch.version) or NEWEST, (gpu_name or "").lower()
    is_small = ("a100" in name and version >= (0, 9, 0)) or ("gb10" in name and version >= (0, 33, 0))
    return LARGE_GPU_BYTES - 1 if is_small else total_bytes


def _v1_limits(launch: Launch, version: Version | None, total_bytes: int | None) -> tuple[int | None, int | None]:
    """Sequences and batched tokens, from `get_batch_defaults`. The tokens that vLLM chose show the card's class."""
    small_tokens, large_tokens = (8192, 16384) if launch.embedded else (2048, 8192)
    factor = 2 if _given(launch, "--performance-mode") == "throughput" else 1
    reported = (parse_int(launch.resolved.get("--max-num-batched-tokens")) or 0) / factor
    tells = "--max-num-batched-tokens" not in launch.flags and reported in (small_tokens, large_tokens, 16384)
    if launch.platform == "cpu" or (total_bytes is None and not tells):
        return None, None
    large = reported != small_tokens if tells else (total_bytes or 0) >= LARGE_GPU_BYTES
    sequences, tokens = (1024, large_tokens) if large else (256, small_tokens)
    if version is not None and version < (0, 8, 4):
        sequences = 1024
    if version is not None and version >= (0, 28, 0) and (total_bytes or 0) >= 160 * GIB:
        tokens = 16384
    sequences, tokens = factor * sequences, factor * tokens
    if effective_bool(launch, "--enable-chunked-prefill") is False:
        tokens = max(tokens, effective_int(launch, "--max-model-len") or 0)
    return min(sequences, parse_int(_given(launch, "--max-num-batched-tokens")) or tokens), tokens
