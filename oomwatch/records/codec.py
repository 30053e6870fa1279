"""Records to and from JSON values.

Reading ignores unknown keys and lets missing ones take their default, so a record may gain a field with a default
and old data still opens. A trailing underscore in a field name (`from_`) is dropped in JSON.
"""

import dataclasses
import functools
import math
import types
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")


def to_json(value: object) -> Any:
    """Turn records, lists and dicts into what `json.dumps` takes. NaN and infinity become None."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    return {key: to_json(getattr(value, name)) for name, key, _ in _fields(cast(Any, type(value)))}


def from_json(kind: type[T], value: object) -> T:
    """Build a record of `kind`. Raises ValueError, naming the field, where `value` has another shape."""
    return cast(T, _read(kind, value, kind.__name__))


@functools.cache
def _fields(kind: Any) -> list[tuple[str, str, Any]]:
    hints = get_type_hints(kind)
    return [(field.name, field.name.rstrip("_"), hints[field.name]) for field in dataclasses.fields(kind)]


def _read(kind: Any, value: object, path: str) -> object:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return _read_union(arguments, value, path)
    if origin is Literal and value in arguments:
        return value
    if origin is list and isinstance(value, list):
        return [_read(arguments[0], item, path) for item in value]
    if origin is tuple and isinstance(value, list | tuple):
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(kinds) == len(value):
            return tuple(_read(item_kind, item, path) for item_kind, item in zip(kinds, value, strict=True))
    if origin is dict and isinstance(value, dict):
        return {_read(arguments[0], key, path): _read(arguments[1], item, path) for key, item in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _read_record(kind, value, path)
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    if kind is int and type(value) is float and math.isfinite(value):
        return round(value)
    raise ValueError(f"{path} cannot be {str(value)[:40]!r}")


def _read_union(options: tuple[Any, ...], value: object, path: str) -> object:
    if type(value) in options:
        return value
    errors = []
    for option in options:
        try:
            return _read(option, value, path)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _read_record(kind: Any, value: dict[str, object], path: str) -> object:
    given = {name: _read(hint, value[key], f"{path}.{key}") for name, key, hint in _fields(kind) if key in value}
    try:
        return kind(**given)
    except TypeError:
        missing = ", ".join(key for name, key, _ in _fields(kind) if name not in given)
        raise ValueError(f"{path} lacks fields among: {missing[:200]}") from None
