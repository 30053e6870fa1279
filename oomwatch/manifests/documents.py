"""A file of manifests as its documents, each with the text that it was written as."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import yaml

from oomwatch.manifests.values import Mapping, Scalar, mappings_at, text_at
from oomwatch.records.errors import UserError
from oomwatch.records.units import MIB

MAX_BYTES = 32 * MIB
# The schemas in custom resource definitions are about 40 levels deep.
MAX_DEPTH = 100
# A few dozen nested aliases expand to gigabytes.
MAX_ALIASED_CHARACTERS = 4 * MIB

_START = re.compile(r"^(?:%.*\n){0,4}---(?=\s|\Z)", re.MULTILINE)
_NULLS = ("", "~", "null", "Null", "NULL")
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True, slots=True)
class Document:
    # As it was written, from its `---` on.
    text: str
    line: int
    # None if it is empty. An alias is a copy, so a change to one pod reaches no other.
    value: Any
    is_json: bool = False

    @property
    def objects(self) -> list[Mapping]:
        """The Kubernetes object that it is, or those of a List."""
        return list(_objects(self.value))


class _Refused(Exception):
    def __init__(self, line: int, problem: str) -> None:
        # From 0, within the document.
        self.line, self.problem = line, problem


def read_documents(name: str, data: bytes) -> list[Document]:
    """Return the documents of YAML or JSON. Raises UserError, also if there is content but no Kubernetes object."""
    if len(data) > MAX_BYTES:
        raise UserError(f"{name} is larger than {MAX_BYTES // MIB} MiB, the limit for manifests")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line}, is not {error.encoding.upper()} text") from None
    documents = _json_documents(text) or list(_yaml_documents(name, text))
    filled = [document for document in documents if document.value is not None]
    if filled and not any(text_at(document.value, "kind") for document in filled):
        raise UserError(f"{name}, line {filled[0].line}, is not a Kubernetes object: it has no `kind`")
    return documents


def _objects(value: Any) -> Iterator[Mapping]:
    kind = text_at(value, "kind")
    if kind.endswith("List") and "items" in value:
        for item in mappings_at(value, "items"):
            yield from _objects(item)
    elif kind:
        yield value


def _json_documents(text: str) -> list[Document]:
    """Objects one after another, as `jq` prints them. For any other text there are none, and YAML names the fault."""
    decoder = json.JSONDecoder(parse_int=Scalar, parse_float=Scalar)
    documents, start, line = [], 0, 1
    while start < len(text):
        try:
            value, end = decoder.raw_decode(text, _skip_space(text, start))
        except (ValueError, RecursionError):
            return []
        if not isinstance(value, dict) or _is_too_deep(value):
            return []
        end = _skip_space(text, end)
        documents.append(Document(text[start:end], line, value, is_json=True))
        start, line = end, line + text.count("\n", start, end)
    return documents


def _skip_space(text: str, position: int) -> int:
    return next(_SPACE.finditer(text, position)).end()


def _is_too_deep(value: Any, depth: int = 0) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > MAX_DEPTH or any(_is_too_deep(each, depth + 1) for each in inner)


def _yaml_documents(name: str, text: str) -> Iterator[Document]:
    reader, line = _Reader(), 1
    for start, end in pairwise(sorted({0, *(match.start() for match in _START.finditer(text)), len(text)})):
        part = text[start:end]
        try:
            value = reader.read(part)
        except _Refused as refusal:
            raise UserError(f"{name}, line {line + refusal.line}, {refusal.problem}{_advice(part, refusal)}") from None
        yield Document(part, line, value)
        line += part.count("\n")


def _advice(text: str, refusal: _Refused) -> str:
    lines = text.split("\n")
    if "{{" in "".join(lines[max(refusal.line - 1, 0) : refusal.line + 1]):
        return ". If it is a Helm template, render it first with `helm template`"
    if any(line.startswith("NOTES:") for line in lines[: refusal.line + 1]):
        return ". Helm's NOTES are no manifest: use `helm template`, which leaves them out"
    return ""


class _Reader:
    def __init__(self) -> None:
        self._events: Iterator[Any] = iter(())
        self._anchors: Mapping = {}
        self._aliased = 0

    def read(self, text: str) -> Any:
        self._events, self._anchors = yaml.parse(text, yaml.CBaseLoader), {}
        try:
            nodes = (event for event in self._events if isinstance(event, yaml.NodeEvent))
            values = [self._value(event, 0) for event in nodes]
        except yaml.MarkedYAMLError as error:
            raise _refusal(error, text) from None
        except yaml.reader.ReaderError as error:
            line = text.encode().count(b"\n", 0, error.position)
            raise _Refused(line, f"is not YAML: {error.reason}") from None
        if len(values) > 1:
            raise _Refused(0, "has line ends that Kubernetes doesn't read: save it with LF or CRLF")
        return values[0] if values else None

    def _value(self, event: Any, depth: int) -> Any:
        line = event.start_mark.line
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _Refused(line, f"is not YAML: *{event.anchor!s:.40} names no anchor before it in its document")
            return self._copy(self._anchors[event.anchor], depth, line)
        _check_depth(depth, line)
        value: Any
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(depth + 1)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._children()]
        else:
            value = _scalar(event)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> Mapping:
        """Of two equal keys the later wins, as in Kubernetes. Charts often repeat a label."""
        mapping: Mapping = {}
        for event in self._children():
            key, value = self._value(event, depth), self._value(next(self._events), depth)
            if not isinstance(key, Scalar):
                raise _Refused(event.start_mark.line, "is not a manifest: a key must be a name")
            if key != "<<" or key.style:
                mapping[key] = value
                continue
            for merged in value if isinstance(value, list) else [value]:
                if not isinstance(merged, dict):
                    raise _Refused(event.start_mark.line, "is not YAML: `<<` takes only mappings")
                mapping |= {name: each for name, each in merged.items() if name not in mapping}
        return mapping

    def _copy(self, value: Any, depth: int, line: int) -> Any:
        _check_depth(depth, line)
        # Written out, each value also takes its indentation and a line end.
        self._aliased += 2 * depth + 1 + (len(value) if isinstance(value, str) else 0)
        if self._aliased > MAX_ALIASED_CHARACTERS:
            raise _Refused(line, f"has aliases that expand to more than {MAX_ALIASED_CHARACTERS // MIB} MiB")
        if isinstance(value, dict):
            return {self._copy(key, 0, line): self._copy(each, depth + 1, line) for key, each in value.items()}
        return [self._copy(each, depth + 1, line) for each in value] if isinstance(value, list) else value


def _scalar(event: Any) -> Scalar | None:
    if event.value in _NULLS and not event.style and not event.tag:
        return None
    scalar = Scalar(event.value)
    if event.style or event.tag:
        scalar.style, scalar.tag = event.style or "", event.tag
    return scalar


def _check_depth(depth: int, line: int) -> None:
    if depth > MAX_DEPTH:
        raise _Refused(line, f"is nested more than {MAX_DEPTH} levels deep")


def _refusal(error: yaml.MarkedYAMLError, text: str) -> _Refused:
    """An open quote or bracket, or a key without its colon, is noticed later than it was written."""
    found = error.problem_mark.line if error.problem_mark else 0
    if error.context_mark and re.search("quoted|simple key", error.context or ""):
        found = error.context_mark.line
    elif error.context_mark and "flow" in (error.context or ""):
        found = min(found, error.context_mark.line) if text.lstrip()[:1] != "{" else found
    problem = error.problem or ""
    if "cannot start any token" in problem and error.problem_mark:
        character = "".join(text.splitlines()[found : found + 1])[error.problem_mark.column :][:1]
        problem = "it is indented with a tab" if character == "\t" else f"nothing can start with {character!r}"
    return _Refused(min(found, text.rstrip().count("\n")), f"is not YAML: {problem}")
