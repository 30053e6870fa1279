"""Sizes, durations and lists as people read them."""

KIB, MIB, GIB = 2**10, 2**20, 2**30


def format_bytes(size: float) -> str:
    """'63.3 GiB', '1.71 GiB', '786 MiB'."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        value = size / unit
        if abs(value) >= 1:
            digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
            text = f"{value:.{digits}f}"
            return f"{text.rstrip('0').rstrip('.') if digits else text} {name}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    """'40 s', '12 min', '3.5 h', '2.0 days'."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    if seconds < 48 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.1f} days"


def share_of(part: int, whole: int) -> str:
    """'63.3 of 79.2 GiB'."""
    return f"{format_bytes(part).removesuffix(format_bytes(whole)[-4:])} of {format_bytes(whole)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def shortened(text: str, limit: int) -> str:
    """Return the text, or its start and " ...". A number is never cut, since it would read as another."""
    return text if len(text) <= limit else f"{text[:limit].rstrip('0123456789., ')} ..."
