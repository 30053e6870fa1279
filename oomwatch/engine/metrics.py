"""vLLM's Prometheus exposition, old and new, as a Scrape.

A scrape has some 600 lines and 20 are wanted. They are picked by name, because a full parse takes about 15 ms.
"""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from oomwatch.engine import api
from oomwatch.records.observation import ApiCalls, EngineMetrics, Scrape

# By metric name, the field of EngineMetrics that it gives. Where both names of one figure are exported, they agree.
_FIGURES = {
    b"num_requests_running": "running",
    b"num_requests_waiting": "waiting",
    b"num_requests_waiting_by_reason": "deferred",
    b"kv_cache_usage_perc": "kv_usage",
    b"gpu_cache_usage_perc": "kv_usage",
    b"prompt_tokens_total": "prompt_tokens",
    b"prompt_tokens_by_source_total": "computed_prompt_tokens",
    b"generation_tokens_total": "generation_tokens",
    b"prefix_cache_queries_total": "prefix_queries",
    b"gpu_prefix_cache_queries_total": "prefix_queries",
    b"prefix_cache_hits_total": "prefix_hits",
    b"gpu_prefix_cache_hits_total": "prefix_hits",
    b"mm_cache_queries_total": "media_cache_queries",
    b"num_preemptions_total": "preemptions",
    b"request_success_total": "finished_requests",
    b"time_to_first_token_seconds_count": "first_tokens",
    b"time_to_first_token_seconds_sum": "first_token_seconds",
    b"engine_sleep_state": "awake",
    b"cache_config_info": "cache_config",
}
# Metrics of which one series is wanted, and its label.
_ONLY_SERIES = {
    "computed_prompt_tokens": ("source", "local_compute"),
    "awake": ("sleep_state", "awake"),
    "deferred": ("reason", "deferred"),
}
# Labels of `cache_config_info` that hold a flag's value in effect.
_CACHE_FLAGS = {
    "block_size": "--block-size",
    "cache_dtype": "--kv-cache-dtype",
    "enable_prefix_caching": "--enable-prefix-caching",
    "gpu_memory_utilization": "--gpu-memory-utilization",
    "kv_cache_memory_bytes": "--kv-cache-memory-bytes",
}
_CACHE_LABELS = {*_CACHE_FLAGS, "kv_cache_size_tokens", "num_gpu_blocks"}
_SAMPLE = re.compile(rb"\nvllm[:_](%b)(\{.{0,8000}\}|)[ \t]+(\S{1,64})(?!\S)" % b"|".join(_FIGURES))
_STARTED = re.compile(rb"\nprocess_start_time_seconds[ \t]+(\S{1,64})")
_POSTED = rb'\{handler="([^"]{1,64})",method="POST"'
_CALLS = re.compile(rb'\nhttp_requests_total%b,status="2xx"\}[ \t]+(\S{1,64})' % _POSTED)
_CALL_SECONDS = re.compile(rb"\nhttp_request_duration_seconds_sum%b\}[ \t]+(\S{1,64})" % _POSTED)
# Before 0.9 the prefix cache counted blocks, under the same names. The help text says which.
_COUNTS_BLOCKS = b"number of queried blocks"
DEFAULT_BLOCK_SIZE = 16
# Enough for about 200 engines.
MAX_PICKED_BYTES = 512 * 1024
MAX_VALUE = 1e18


@dataclass(frozen=True, slots=True)
class Reading:
    # None where the text has no usable figure of vLLM's.
    scrape: Scrape | None
    # The first thing in it that can't be true.
    flaw: str | None = None


@dataclass(slots=True)
class _Samples:
    # By model and engine label.
    engines: dict[tuple[str, str], dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    cache_config: dict[str, str] = field(default_factory=dict)
    is_v1: bool = False
    old_prefix_names: bool = False
    flaw: str | None = None


def parse_metrics(text: bytes | str, time: float) -> Reading:
    """Never raises. A figure that is absent or impossible is None."""
    data = b"\n" + (text.encode(errors="replace") if isinstance(text, str) else text)
    samples = _pick(data)
    if not samples.engines:
        return Reading(None, samples.flaw)
    tokens_per_count = 1.0
    if samples.old_prefix_names and _COUNTS_BLOCKS in data:
        tokens_per_count = _number(samples.cache_config.get("block_size", "")) or DEFAULT_BLOCK_SIZE
    models = list(dict.fromkeys(model for model, _ in samples.engines))
    engines = [
        _engine(f"{label} of {model!r}" if len(models) > 1 else label, figures, tokens_per_count)
        for (model, label), figures in samples.engines.items()
    ]
    started = _STARTED.search(data)
    scrape = Scrape(
        time,
        engines,
        model=models[0] or None,
        generation="V1" if samples.is_v1 else "V0",
        cache_config=samples.cache_config,
        started=_number(started[1]) if started else None,
        calls=_calls(data),
    )
    return Reading(scrape, samples.flaw)


def flags_in_effect(scrape: Scrape) -> dict[str, str]:
    return {_CACHE_FLAGS[label]: text.lower() for label, text in scrape.cache_config.items() if label in _CACHE_FLAGS}


def pinned_pool_bytes(scrape: Scrape) -> int | None:
    return _cache_figure(scrape, "kv_cache_memory_bytes")


def pool_tokens(scrape: Scrape | None, logged_tokens: int | None) -> tuple[int | None, int]:
    """Return the tokens of the pool, and of one block."""
    block_tokens = _cache_figure(scrape, "block_size") or DEFAULT_BLOCK_SIZE
    in_blocks = (_cache_figure(scrape, "num_gpu_blocks") or 0) * block_tokens
    return _cache_figure(scrape, "kv_cache_size_tokens") or logged_tokens or in_blocks or None, block_tokens


def _cache_figure(scrape: Scrape | None, label: str) -> int | None:
    text = scrape.cache_config.get(label, "") if scrape else ""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None


def _calls(data: bytes) -> ApiCalls:
    def total(figures: list[tuple[bytes, bytes]], *routes: str) -> float:
        return sum(_number(value) or 0 for route, value in figures if route.decode(errors="replace") in routes)

    counts, seconds = _CALLS.findall(data), _CALL_SECONDS.findall(data)
    inference = (api.COMPLETIONS, api.CHAT, *api.OTHER_GENERATING, *api.POOLING)
    return ApiCalls(
        total(counts, *inference), total(counts, api.PAUSE), total(counts, api.RESUME), total(seconds, *inference)
    )


def _pick(data: bytes) -> _Samples:
    samples, picked_bytes = _Samples(), 0
    for match in _SAMPLE.finditer(data):
        picked_bytes += match.end() - match.start()
        if picked_bytes > MAX_PICKED_BYTES:
            return _Samples(flaw="more series than any server has")
        name, label_text, value_text = match.groups()
        figure, labels, value = _FIGURES[name], _labels(label_text), _number(value_text)
        if labels is None:
            samples.flaw = samples.flaw or f"unreadable labels on vllm:{name.decode()}"
            continue
        if figure == "cache_config":
            kept = {key: text for key, text in labels.items() if key in _CACHE_LABELS and text != "None"}
            samples.cache_config = samples.cache_config or kept
            continue
        if value is None or (figure == "kv_usage" and value > 1.001):
            samples.flaw = samples.flaw or f"an impossible value, vllm:{name.decode()} {ascii(value_text)[2:-1]}"
            continue
        if figure in _ONLY_SERIES and labels.get(_ONLY_SERIES[figure][0]) != _ONLY_SERIES[figure][1]:
            continue
        figures = samples.engines[labels.get("model_name", ""), labels.get("engine") or "0"]
        # V1 has labelled its engines since 0.8.5, and counted prefix cache queries from the start. V0 does neither.
        samples.is_v1 |= "engine" in labels or figure == "prefix_queries"
        if figure == "finished_requests":
            value += figures.get(figure, 0.0)
        figures[figure] = min(value, 1.0) if figure == "kv_usage" else value
        samples.old_prefix_names |= name == b"gpu_prefix_cache_queries_total"
    return samples


@functools.lru_cache(maxsize=256)
def _labels(text: bytes) -> dict[str, str] | None:
    """Labels are the slow part of a line, and the same in every scrape."""
    # `explain` imports this module too, and starts sooner without the library.
    from prometheus_client.parser import text_string_to_metric_families

    try:
        (family,) = text_string_to_metric_families(f"series{text.decode(errors='replace')} 0")
    except (ValueError, IndexError, OverflowError):
        return None
    return family.samples[0].labels


def _number(text: bytes | str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if 0 <= value <= MAX_VALUE else None


def _engine(name: str, figures: dict[str, float], tokens_per_count: float) -> EngineMetrics:
    fields: dict[str, Any] = {**figures}
    fields["asleep"] = fields.pop("awake", None) == 0
    for figure in figures.keys() & {"running", "waiting", "deferred"}:
        fields[figure] = int(figures[figure])
    for figure in figures.keys() & {"prefix_queries", "prefix_hits"}:
        fields[figure] *= tokens_per_count
    return EngineMetrics(name, **fields)
