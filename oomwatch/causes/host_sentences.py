"""Sentences on who holds host memory, for verdicts and warnings alike."""

from oomwatch.engine.processes import SERVER_NAME
from oomwatch.memory.failure_context import FailureContext
from oomwatch.records.case import Growth, HostCache, Trend
from oomwatch.records.incident import Gap
from oomwatch.records.machine import HostState
from oomwatch.records.units import format_bytes, format_duration, listing

_NAMED_PROCESSES = 3


def filling_caches(trend: Trend) -> list[HostCache]:
    """The caches that account for the whole trend. Empty if they don't."""
    caches = [part.cache for part in trend.growth if part.cache]
    return list(dict.fromkeys(caches)) if len(caches) == len(trend.growth) else []


def may_leak(trend: Trend) -> bool:
    """Whether vLLM may be leaking: some of the growth is its own and no cache's, or it isn't known whose it is."""
    return not trend.growth or any(part.kind != "outside" and not part.cache for part in trend.growth)


def is_in_files(trend: Trend) -> bool:
    """Whether only /dev/shm grew, and no process's memory with it."""
    return [part.kind for part in trend.growth] == ["shm"]


def growth_text(trend: Trend) -> str | None:
    kinds = dict.fromkeys(part.kind for part in trend.growth if part.kind != trend.what)
    places = [_place([part for part in trend.growth if part.kind == kind]) for kind in kinds]
    if not places:
        return None
    text = f"The growth is in {listing(places)}."
    if caches := filling_caches(trend):
        named = [f"{cache.name}, which fills up to {format_bytes(cache.size_bytes)} ({cache.flag})" for cache in caches]
        text += f" That is probably no leak, but {listing(named)}."
    return text


def growth_before(ctx: FailureContext, what: str) -> str | None:
    trend = next((trend for trend in ctx.case.trends if trend.what == what), None)
    if trend is None:
        return None
    grown, took = format_bytes(trend.bytes_per_second * trend.over_seconds), format_duration(trend.over_seconds)
    rise = f"{'Use of /dev/shm' if what == 'shm' else 'Use'} had risen by {grown} in {took}."
    return f"{rise} {growth_text(trend) or ''}".strip()


def largest_process(host: HostState | None) -> str | None:
    if host is None or not host.processes:
        return None
    largest = host.processes[0]
    sizes = {"anonymous": largest.anonymous_bytes or 0, "shared": largest.shared_bytes or 0}
    held = [f"{format_bytes(size)} of {kind}" for kind, size in sizes.items() if size >= max(sizes.values()) / 10]
    return f"The largest process was {_name(largest.name)}, with {listing(held)} memory."


def stale_text(host: HostState | None) -> str | None:
    if host is None or not host.stale_bytes:
        return None
    return f"An earlier vLLM left {format_bytes(host.stale_bytes)} of files in /dev/shm, which no process uses."


def stale_gap(host: HostState | None, suspected: bool = False) -> Gap | None:
    """`suspected`: this vLLM makes such files, so it matters even where /dev/shm couldn't be seen at all."""
    host = host or HostState()
    seen = host.shm_used_bytes is not None
    doubt = host.unknown.get("stale_bytes") if seen else None
    if not doubt and (seen or not suspected):
        return None
    what = "Whether an earlier vLLM left files in /dev/shm" + f": {doubt}" * bool(doubt)
    return Gap(what, "stop every vLLM that uses this /dev/shm, then look for vllm_* files in it")


def _place(parts: list[Growth]) -> str:
    kind, held = parts[0].kind, format_bytes(parts[0].held_bytes)
    if kind == "shm":
        return f"/dev/shm (about {held})"
    if kind == "outside":
        return f"what the cgroup holds outside the server's process tree (about {held})"
    names = [_name(part.process or "") for part in parts[:_NAMED_PROCESSES]]
    names += [f"{len(parts) - _NAMED_PROCESSES} more"] * (len(parts) > _NAMED_PROCESSES)
    largest = format_bytes(max(part.held_bytes for part in parts))
    return f"the {kind} memory of {listing(names)} (about {largest}{' in the largest' * (len(parts) > 1)})"


def _name(process: str) -> str:
    return "the API server" if process == SERVER_NAME else process
