"""Text in the encodings and line endings that Windows and old tools save, as UTF-8 with newlines."""

import codecs
import json
from collections.abc import Iterable, Iterator


def wide_encoding(head: bytes) -> str | None:
    """None for UTF-8, and for whatever shares ASCII with it."""
    # Without a byte order mark, this guesses from four bytes, and names the order.
    if (marked := json.detect_encoding(head)) in ("utf-16", "utf-32"):
        return marked
    head = head[:2000]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) < len(head) / 4 or min(even, odd) > len(head) / 16 or len(head) < 4:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def to_utf8(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    return (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))


def has_only_returns(head: bytes) -> bool:
    return b"\n" not in head[:-1] and b"\r" in head
