"""Patterns that ignore case and spacing, so that a message reads the same however a paste wrapped it."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from oomwatch.records.units import GIB, KIB, MIB

NUMBER = r"-?\d{1,15}(?:\.\d{1,20})?"
_PARTS = {
    "{size}": rf"(?<!\d)({NUMBER}(?:[kmgt]i?b|bytes|b))",
    "{number}": rf"(?<!\d)({NUMBER})",
    "{count}": r"(?<!\d)(\d{1,15}(?:,\d{3}){0,4})(?!\d)",
}
# vLLM, PyTorch, Ray and the kernel all mean powers of two, also where they print "GB" or "kB".
_UNITS = {"b": 1, "k": KIB, "m": MIB, "g": GIB, "t": 1024 * GIB}
# One element of a pattern, and what repeats it.
_ELEMENT = re.compile(r"(\\.|\[(?:\\.|[^]])*]|\((?:\?(?::|<?[=!]|P<\w+>))?|.)([?*+]|\{[\d,]*})?\??")
_SIZE = re.compile(rf"({NUMBER})([kmgtb])")


def squeeze(text: str) -> str:
    """The form of a text that phrases match."""
    return "".join(text.lower().replace("\u2019", "'").split())


def phrase(pattern: str) -> re.Pattern[str]:
    """A lower-case regex whose spaces mean nothing. `{size}`, `{number}` and `{count}` are groups."""
    for name, part in _PARTS.items():
        pattern = pattern.replace(name, part)
    return re.compile("".join(pattern.split()), re.ASCII)


def finder(pattern: str, flags: int = 0, within: int = 2000) -> Callable[[str], bool]:
    """A test for a plain regex in the first characters of a text as it was printed."""
    search = re.compile(pattern, flags).search
    return lambda text: search(text, 0, within) is not None


def required_words(patterns: Iterable[re.Pattern[str]]) -> set[str]:
    """Texts of which each match of these patterns holds one. They are much quicker to look for."""
    return {word for each in patterns for word in _group_words(iter(_ELEMENT.findall(f"{each.pattern})")))[0]}


def _group_words(elements: Iterator[tuple[str, str]]) -> tuple[set[str], str]:
    """The longest words that each branch needs, up to the group's closing bracket, and what repeats the group."""
    words, choices, run = set[str](), list[set[str]](), ""
    while True:
        element, repeat = next(elements)
        if not repeat and re.fullmatch(r"[^.^$|()]|\\\W", element):
            run += element[-1]
            continue
        choices, run = [*choices, {run}], ""
        if element[0] == "(":
            inner, repeat = _group_words(elements)
            choices += [] if repeat or element[-1] in "=!" else [inner]
        elif element in "|)":
            words, choices = words | max(choices, key=lambda choice: min(map(len, choice))), []
            if element == ")":
                return words, repeat


def size_bytes(text: str) -> int:
    """Of what `{size}` matched; a bare `{number}` is GiB."""
    match = _SIZE.match(text)
    return round(float(match[1]) * _UNITS[match[2]] if match else float(text) * GIB)


def count(text: str) -> int:
    return int(text.replace(",", ""))


def find_sizes(patterns: dict[str, re.Pattern[str]], squeezed: str) -> dict[str, Any]:
    """Return the bytes that each pattern finds, under that pattern's name."""
    matches = {name: pattern.search(squeezed) for name, pattern in patterns.items()}
    return {name: size_bytes(match[match.lastindex or 0]) for name, match in matches.items() if match}


def find_count(pattern: re.Pattern[str], squeezed: str) -> int | None:
    match = pattern.search(squeezed)
    return count(match[match.lastindex or 0]) if match else None
