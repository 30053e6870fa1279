"""Splits shell text into commands and words, keeping each word's place so that it can be edited in place."""

import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass

# `$(...)` with one more level of brackets inside, `${...}`, and backticks.
SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*\)|\$\{[^{}]*\}|`[^`]*`"
_QUOTED = rf"""'[^']*'|"(?:{SUBSTITUTION}|\\.|(?!{SUBSTITUTION})[^"\\])*"|\\."""
WORD = rf"""(?:{SUBSTITUTION}|{_QUOTED}|[^\s;&|()<>'"\\])+"""
_TOKEN = re.compile(
    rf"""(?P<space>(?:[^\S\n]|\\\n)+|\#[^\n]*)
    |(?P<redirection>(?:[0-9]|&)?(?:>>|>&|<&|>|<))
    |(?P<separator>[;&|()\n])
    |(?P<word>{WORD})""",
    re.VERBOSE | re.DOTALL,
)
_EXPANSION = rf"{SUBSTITUTION}|\$\w+"
_PIECE = re.compile(rf"({_EXPANSION})|{_QUOTED}", re.DOTALL)
_IN_DOUBLE_QUOTES = re.compile(rf"""({_EXPANSION})|\\(?:\n|([\\"$`]))""")


@dataclass(frozen=True, slots=True)
class Word:
    # Without its quotes. Variables are not expanded.
    text: str
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Edit:
    start: int
    end: int
    text: str


def split_commands(script: str) -> list[list[Word]]:
    """The simple commands of a script, without their redirections. Reading stops at an unclosed quote."""
    commands: list[list[Word]] = [[]]
    position, redirected = 0, False
    while match := _TOKEN.match(script, position):
        position = match.end()
        if match.lastgroup == "separator":
            commands.append([])
        elif match.lastgroup == "word" and not redirected:
            commands[-1].append(Word(_PIECE.sub(_unquoted, match[0]), match.start(), position))
        if match.lastgroup != "space":
            redirected = match.lastgroup == "redirection"
    return [words for words in commands if words]


def has_open_quote(script: str) -> bool:
    return _TOKEN.sub("", script).strip("\\") != ""


def apply_edits(script: str, edits: list[Edit]) -> str:
    """Insertions at one place keep their order."""
    pieces, position = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        pieces += [script[position : edit.start], edit.text]
        position = max(position, edit.end)
    return "".join(pieces) + script[position:]


def join_words(argv: list[str]) -> str:
    """As `shlex.join`, but a leading NAME=value stays an assignment."""
    words, leading = [], True
    for word in argv:
        leading = leading and is_assignment(word)
        words.append(quote(word) if leading else shlex.quote(word))
    return " ".join(words)


def is_assignment(word: str) -> bool:
    return re.match(r"[A-Za-z_][A-Za-z0-9_]*=", word) is not None


def expansions(typed: str) -> set[str]:
    """Return the variables and substitutions that the shell would expand in a word."""
    pieces = list(_PIECE.finditer(typed))
    pieces += [inner for piece in pieces if piece[0][0] == '"' for inner in _IN_DOUBLE_QUOTES.finditer(piece[0])]
    return {piece[1] for piece in pieces if piece[1]}


def quote(text: str, live: Collection[str] = ()) -> str:
    """Return the text as one word, in which only the expansions in `live` still expand. NAME= stays unquoted."""
    name, equals, value = text.partition("=") if is_assignment(text) else ("", "", text)
    if not any(expansion in value for expansion in live):
        return name + equals + shlex.quote(value)

    def escaped(piece: re.Match[str]) -> str:
        return piece[0] if piece[0] in live else re.sub(r"""[\\"$`]""", r"\\\g<0>", piece[0])

    return name + equals + '"' + re.sub(rf"""{_EXPANSION}|[\\"$`]""", escaped, value) + '"'


def _unquoted(piece: re.Match[str]) -> str:
    text = piece[0]
    if text[0] == '"':
        return _IN_DOUBLE_QUOTES.sub(lambda inner: inner[1] or inner[2] or "", text[1:-1])
    return piece[1] or (text[1:-1] if text[0] == "'" else text[1:].strip("\n"))
