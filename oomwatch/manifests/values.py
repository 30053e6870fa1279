"""A manifest's values: dicts, lists, None and strings.

PyYAML and Kubernetes read `on`, `0755`, `1e3` or a date differently. So no scalar is converted: each stays the text
that was written, and is written back with or without its quotes.
"""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

import yaml

from oomwatch.records.errors import UserError

Mapping = dict[str, Any]
T = TypeVar("T")

_TRUE = ("true", "yes", "y", "on")
_KEYWORDS = (*_TRUE, "false", "no", "n", "off", "null")


class Scalar(str):
    # YAML's mark for it: nothing, a quote, `|` or `>`.
    style: str = ""
    tag: str | None = None


def at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text_at(value: Any, *path: str) -> str:
    found = at(value, *path)
    return found if isinstance(found, str) else ""


def mapping_at(value: Any, *path: str) -> Mapping:
    found = at(value, *path)
    return found if isinstance(found, dict) else {}


def mappings_at(value: Any, *path: str) -> list[Mapping]:
    found = at(value, *path)
    return [item for item in found if isinstance(item, dict)] if isinstance(found, list) else []


def words_at(value: Any, *path: str) -> list[str]:
    found = at(value, *path)
    return [str(item) for item in found if isinstance(item, str)] if isinstance(found, list) else []


def editable(value: Mapping, key: str, kind: type[T]) -> T:
    """Return the mapping or list at the key, which is made if it is missing or null."""
    if value.get(key) is None:
        value[key] = kind()
    if not isinstance(found := value[key], kind):
        raise UserError(f"`{key}` must be a {'list' if kind is list else 'mapping'}")
    return found


def is_true(value: Any) -> bool:
    return str(value).lower() in _TRUE


def to_yaml(value: Any) -> str:
    document = [yaml.DocumentStartEvent(), *_events(value), yaml.DocumentEndEvent()]
    text: str = yaml.emit([yaml.StreamStartEvent(), *document, yaml.StreamEndEvent()], width=2**30, allow_unicode=True)
    # PyYAML marks the end after some scalars. The next `---` does that as well.
    return text[:-4] if text.endswith("\n...\n") else text


def _events(value: Any) -> Iterator[yaml.Event]:
    if isinstance(value, dict):
        yield yaml.MappingStartEvent(None, None, True)
        for pair in value.items():
            for part in pair:
                yield from _events(part)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list):
        yield yaml.SequenceStartEvent(None, None, True)
        for item in value:
            yield from _events(item)
        yield yaml.SequenceEndEvent()
    elif isinstance(value, str):
        tag = value.tag if isinstance(value, Scalar) else None
        yield yaml.ScalarEvent(None, tag, (not tag, not tag), str(value), style=_style(value))
    else:
        yield yaml.ScalarEvent(None, None, (True, True), "null" if value is None else str(value).lower())


def _style(text: str) -> str:
    # YAML 1.1 takes these for line breaks, so only an escape keeps them.
    if re.search("[\x85\u2028\u2029]", text):
        return '"'
    if isinstance(text, Scalar):
        return text.style.replace(">", "|")
    if re.fullmatch(r"[A-Za-z/][\w./:@-]*", text) and text.lower() not in _KEYWORDS:
        return ""
    return "|" if "\n" in text else '"'
