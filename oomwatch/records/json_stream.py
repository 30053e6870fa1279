"""Records as JSON, item by item, so that neither a timeline's text nor its dictionaries are ever in memory whole."""

import json
from collections.abc import Iterator
from dataclasses import fields

from oomwatch.records.codec import to_json
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.timeline import Timeline
from oomwatch.records.units import KIB

CHUNK_BYTES = 64 * KIB

_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def dump(value: object) -> bytes:
    # Undecodable bytes of a command line become "?": strict JSON parsers refuse their escapes.
    return _encode(to_json(value)).encode(errors="replace")


def chunks(value: dict[str, object] | Timeline | PostMortem) -> Iterator[bytes]:
    """A member of the dictionary may be an iterator, which becomes an array."""
    chunk = bytearray()
    for piece in _pieces(value):
        chunk += piece
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, PostMortem):
        yield from _pieces({**to_json(value.incident), "timeline": value.timeline})
    elif isinstance(value, Timeline):
        yield from _pieces({field.name: getattr(value, field.name) for field in fields(value)})
    elif isinstance(value, dict):
        yield b"{"
        for index, (name, member) in enumerate(value.items()):
            yield (b"," if index else b"") + dump(name) + b":"
            yield from _pieces(member)
        yield b"}"
    elif isinstance(value, list | Iterator):
        yield b"["
        yield from ((b"," if index else b"") + dump(item) for index, item in enumerate(value))
        yield b"]"
    else:
        yield dump(value)
