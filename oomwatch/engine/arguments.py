"""Reads the arguments of `vllm serve` as vLLM's own parser does."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from oomwatch.engine.flag_table import LIFETIMES, LISTS, SWITCHES
from oomwatch.engine.flags import canonical, parse_mapping
from oomwatch.engine.shell import Word

_FLAG = re.compile(r"--?[A-Za-z]")
_LEVEL = re.compile(r"-O=?([0-9])")


@dataclass(frozen=True, slots=True)
class Argument:
    # Canonical, without `no-`. The positional model's is "--model".
    flag: str
    value: str
    words: list[Word]
    # The "a.b" of `--compilation-config.a.b=1`.
    key: str = ""
    positional: bool = False


def is_switch(flag: str) -> bool:
    return flag in SWITCHES or (flag not in LIFETIMES and flag.startswith(("--enable-", "--disable-")))


def read_arguments(words: list[Word]) -> list[Argument]:
    arguments: list[Argument] = []
    index, has_model = 0, False
    while index < len(words):
        word = words[index]
        if _FLAG.match(word.text):
            arguments.append(_read_flag(words, index))
            has_model = has_model or arguments[-1].flag == "--model"
            index += len(arguments[-1].words)
            continue
        if not has_model and word.text != "--":
            arguments.append(Argument("--model", word.text, [word], positional=True))
            has_model = True
        index += 1
    return arguments


def flag_values(arguments: list[Argument]) -> dict[str, str]:
    """The last of a repeated flag wins. Dotted keys are gathered into their flag's JSON."""
    values: dict[str, str] = {}
    for argument in arguments:
        if argument.key:
            mapping = parse_mapping(values.get(argument.flag))
            _put(mapping, argument.key.split(".")[:8], argument.value)
            values[argument.flag] = json.dumps(mapping, default=str, skipkeys=True)
        else:
            values[argument.flag] = argument.value
    return values


def value_text(value: object) -> str:
    """A value as it would be typed."""
    if isinstance(value, bool | dict):
        return json.dumps(value, default=str, skipkeys=True)
    if isinstance(value, list):
        return " ".join(map(value_text, value))
    return str(value)


def _read_flag(words: list[Word], index: int) -> Argument:
    word = words[index]
    if level := _LEVEL.fullmatch(word.text):
        return Argument("--optimization-level", level[1], [word])
    name, equals, value = word.text.partition("=")
    name, _, key = name.partition(".")
    flag = "--compilation-config" if name == "-O" else _completed(canonical(name))
    if equals:
        return Argument(flag, value, [word], key)
    if flag.startswith("--no-"):
        return Argument(f"--{flag[5:]}", "false", [word])
    end = index + 1
    while end < len(words) and not _FLAG.match(words[end].text) and (end == index + 1 or flag in LISTS):
        end += 1
    value = " ".join(each.text for each in words[index + 1 : end])
    if is_switch(flag) and not key:
        # Old releases take `--enable-chunked-prefill False`.
        has_value = value.lower() in ("true", "false")
        return Argument(flag, value.lower(), words[index:end]) if has_value else Argument(flag, "true", [word])
    return Argument(flag, value if end > index + 1 else "true", words[index:end], key)


def _completed(flag: str) -> str:
    """vLLM's parser takes any unambiguous beginning of a flag."""
    longer = [] if flag in LIFETIMES else [known for known in LIFETIMES if known.startswith(flag)]
    return canonical(longer[0]) if len(longer) == 1 else flag


def _put(mapping: dict[str, Any], path: list[str], text: str) -> None:
    for key in path[:-1]:
        if not isinstance(mapping.get(key), dict):
            mapping[key] = {}
        mapping = mapping[key]
    mapping[path[-1]] = text
    with contextlib.suppress(ValueError, RecursionError):
        mapping[path[-1]] = json.loads(text)
