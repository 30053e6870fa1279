"""JSON as it is stored: compact, and compressed where it is large."""

import json
import zlib
from typing import Any

from oomwatch.records.codec import to_json

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Corrupt(Exception):
    """The file holds something other than what was written."""


def dump(value: object) -> str:
    try:
        return _encode(value)
    except ValueError:
        return _encode(to_json(value))  # NaN and infinity become null


def load(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, TypeError) as error:
        raise Corrupt("a record is not JSON") from error


def pack(value: object) -> bytes:
    return zlib.compress(dump(value).encode(), 4)


def unpack(data: bytes) -> Any:
    try:
        return load(zlib.decompress(data))
    except (zlib.error, TypeError) as error:
        raise Corrupt("a record fails its checksum") from error
