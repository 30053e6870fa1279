"""Records to and from JSON, through pydantic.

Reading ignores unknown keys and lets missing ones take their default, so a record may gain a field with a default
and old data still opens. pydantic is imported late: a command that prints text starts faster without it.
"""

import functools
import json
from typing import TYPE_CHECKING, Any, TypeVar, cast

from oomwatch.records.postmortem import PostMortem
from oomwatch.records.timeline import Timeline

if TYPE_CHECKING:
    from pydantic import TypeAdapter

T = TypeVar("T")


def to_json(value: object) -> Any:
    """Turn records, lists and dicts into what `json.dumps` takes. NaN and infinity become None."""
    # pydantic's own JSON mode keeps NaN, and turns a whole number of seconds into a float.
    return json.loads(json.dumps(value, default=_members), parse_constant=lambda _: None)


def from_json(kind: type[T], value: object) -> T:
    """Build a record of `kind`. Raises ValueError, naming the field, where `value` has another shape."""
    return cast(T, _adapter(cast(Any, kind)).validate_python(value))


def json_bytes(record: object) -> bytes:
    """Return compact UTF-8. A post-mortem is its incident's fields, with `timeline` beside them."""
    import pydantic_core

    # A timeline has no alias, so it is written directly. As dictionaries it would take megabytes.
    if isinstance(record, PostMortem):
        record = {**_members(record.incident), "timeline": record.timeline}
    elif not isinstance(record, Timeline):
        record = _members(record)
    try:
        return pydantic_core.to_json(record, inf_nan_mode="null")
    except pydantic_core.PydanticSerializationError:
        # Undecodable bytes of a command line become "?": strict JSON parsers refuse their escapes.
        return json.dumps(to_json(record), separators=(",", ":"), ensure_ascii=False).encode(errors="replace")


def _members(record: Any) -> Any:
    return _adapter(record.__class__).dump_python(record, by_alias=True, warnings=False)


@functools.cache
def _adapter(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
