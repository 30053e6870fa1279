"""Warnings about host memory and /dev/shm."""

from oomwatch.causes.host_sentences import filling_caches, growth_text, is_in_files, may_leak, stale_text
from oomwatch.engine.host_files import removal_text
from oomwatch.records.case import Trend
from oomwatch.records.incident import Forecast
from oomwatch.records.machine import HostState
from oomwatch.records.units import format_bytes, format_duration, listing

LEAK_ADVICE = "Plan a restart before memory runs out. If use grows again under the same work, try a newer vLLM."
_OUTSIDE_ADVICE = "It may be Ray's workers, another program or the kernel. Run `ps aux --sort -rss` in the container."


def pace_text(trend: Trend, with_limit: bool = True) -> str:
    pace = f"{format_bytes(trend.bytes_per_second * 60)} a minute for {format_duration(trend.over_seconds)}"
    if with_limit and trend.seconds_to_limit is not None:
        pace += f"; at this rate {'it is full' if trend.what == 'shm' else 'memory runs out'}"
        pace += f" in {format_duration(trend.seconds_to_limit)}"
    return pace


def creep_warnings(trends: list[Trend]) -> list[Forecast]:
    """The most pressing one, if there is any."""
    warnings = map(_creep_warning, trends)
    return sorted(warnings, key=lambda each: (each.kind == "cache_filling", each.seconds_to_limit or 0))[:1]


def _creep_warning(trend: Trend) -> Forecast:
    caches = filling_caches(trend)
    # Every process that maps a shared cache shows the same one.
    unfilled = {part.process if part.kind == "anonymous" else None: part.unfilled_bytes for part in trend.growth}
    fits = bool(caches) and sum(unfilled.values()) <= (trend.seconds_to_limit or 0) * trend.bytes_per_second
    what = "Use of /dev/shm" if trend.what == "shm" else "vLLM's host memory"
    summary = f"{what} has grown by {pace_text(trend, not fits)}. {growth_text(trend) or ''}".strip()
    if fits:
        return Forecast("cache_filling", summary, "There is room for the rest. Nothing needs to be done.")
    if caches:
        advice = f"The rest may not fit. Lower {listing([cache.flag for cache in caches])}, or raise the limit."
    elif is_in_files(trend):
        advice = "Find the files with `ls -lsS /dev/shm`. A restart of vLLM may not remove them."
    else:
        advice = LEAK_ADVICE if may_leak(trend) else _OUTSIDE_ADVICE
    return Forecast("host_creep", summary, advice, None, trend.seconds_to_limit)


def stale_warnings(host: HostState) -> list[Forecast]:
    if not (summary := stale_text(host)):
        return []
    advice = "They hold RAM, and the next start may not fit beside them. Remove them where vLLM runs:"
    return [Forecast("stale_files", summary, f"{advice} {removal_text(host.stale_files)}.")]
