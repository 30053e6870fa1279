"""Finds vLLM's own arguments inside whatever starts it: an interpreter, a shell script, a container."""

import re
from dataclasses import dataclass, field, replace
from itertools import pairwise
from posixpath import basename

from oomwatch.engine.flag_table import LIFETIMES
from oomwatch.engine.flags import canonical
from oomwatch.engine.shell import Word, is_assignment, split_commands

_MODULE = re.compile(r"vllm\.entrypoints\.[\w.]+|(?:.*/)?vllm/entrypoints/[\w/]+\.py")
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_CONTAINER_TOOLS = ("docker", "podman", "nerdctl", "container")  # the last as in `docker container run`
_CONTAINER_SWITCHES = re.compile(
    r"-[ditPq]+|-m[0-9].*|--(rm|init|privileged|detach|interactive|tty|read-only|publish-all)|.*=.*"
)
_PROGRAM = re.compile(r".*\.(py|sh)|(.*/)?s?bin/.*")
# Other servers take these too.
COMMON_FLAGS = ("--host", "--port", "--config", "--api-key", "--dtype", "--seed", "--trust-remote-code")


@dataclass(slots=True)
class Invocation:
    """Places are within the one script that the words were split from."""

    command: list[Word]
    arguments: list[Word] = field(default_factory=list)
    # NAME=value words that reach vLLM.
    assignments: list[Word] = field(default_factory=list)
    # The `run` of `docker run`, and the image.
    container_verb: Word | None = None
    image: Word | None = None
    # The command is only a container's arguments: the image supplies the program.
    bare: bool = False
    # Where vLLM is inside `sh -c SCRIPT`: that word, and what was found in it.
    inner: "tuple[Word, Invocation] | None" = None

    def levels(self) -> "list[Invocation]":
        """This one and those inside it. The last has vLLM's arguments."""
        return [self, *self.inner[1].levels()] if self.inner else [self]


def find_invocation(script: str, depth: int = 0) -> Invocation | None:
    exported: list[Word] = []
    for words in split_commands(script):
        found = _find_in_command(words, depth)
        if found is not None:
            if found.container_verb is None:
                found.assignments[:0] = exported
            return found
        if words[0].text == "export":
            exported += [word for word in words if is_assignment(word.text)]
    return None


def _find_in_command(words: list[Word], depth: int) -> Invocation | None:
    found = Invocation(words)
    for index, word in enumerate(words):
        name = basename(word.text)
        following = words[index + 1].text if index + 1 < len(words) else ""
        if is_assignment(word.text):
            found.assignments.append(word)
        elif (name == "vllm" or _MODULE.fullmatch(word.text)) and following == "serve":
            return replace(found, arguments=words[index + 2 :])
        elif _MODULE.fullmatch(word.text) and not word.text.endswith(("cli.main", "cli/main.py")):
            return replace(found, arguments=words[index + 1 :])
        elif name in _CONTAINER_TOOLS and following in ("run", "exec", "create"):
            return _find_in_container(words, index + 1, depth)
        elif name in _SHELLS and (inner := _find_in_shell(words[index + 1 :], depth)):
            return replace(found, inner=inner)
    if depth == 0 and _are_bare_arguments(words):
        return Invocation(words, words[words[0].text == "serve" :], bare=True)
    if depth == 0 and (inner := _find_in_shell(words, depth) if words[0].text == "-c" else None):
        return Invocation(words, inner=inner)
    return None


def _find_in_shell(words: list[Word], depth: int) -> tuple[Word, Invocation] | None:
    for option, script in pairwise(words[:5]):
        if re.fullmatch(r"-[a-z]*c[a-z]*", option.text) and depth < 4:
            found = find_invocation(script.text, depth + 1)
            return (script, found) if found else None
    return None


def _find_in_container(words: list[Word], verb: int, depth: int) -> Invocation | None:
    assignments, index = [], verb + 1
    while index < len(words) and words[index].text.startswith("-"):
        option = words[index]
        index += 1 if _CONTAINER_SWITCHES.fullmatch(option.text) else 2
        if option.text in ("-e", "--env") and index <= len(words) and is_assignment(words[index - 1].text):
            assignments.append(words[index - 1])
        elif option.text.startswith("--env=") and is_assignment(option.text[6:]):
            assignments.append(Word(option.text[6:], option.start, option.end))
    if index >= len(words):
        return None
    image, rest = words[index], words[index + 1 :]
    found = _find_in_command(rest, depth) if rest else None
    if found is None:
        if "vllm" not in image.text or (rest and not _could_be_arguments(rest)):
            return None
        found = Invocation(words, rest)
    found.assignments[:0] = assignments
    return replace(found, command=words, container_verb=words[verb], image=image, bare=False)


def _could_be_arguments(words: list[Word]) -> bool:
    first = words[0].text
    if first.startswith("-"):
        return first.startswith("--")
    program = first in _SHELLS or first.startswith("python") or _PROGRAM.fullmatch(first)
    return not program and (len(words) == 1 or words[1].text.startswith("-"))


def _are_bare_arguments(words: list[Word]) -> bool:
    if words[0].text == "serve":
        return len(words) > 1 and _could_be_arguments(words[1:])
    if not _could_be_arguments(words) or not (words[0].text.startswith("--") or "/" in words[0].text):
        return False
    flags = {canonical(word.text.partition("=")[0]) for word in words if word.text.startswith("-")}
    telling = any(flag in LIFETIMES and flag not in COMMON_FLAGS for flag in flags)
    if words[0].text.startswith("--"):
        return telling
    # The first word could as well be a program that embeds vLLM, and those name their model with a flag.
    hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", words[0].text) and flags <= LIFETIMES.keys()
    return "--model" not in flags and (telling or bool(hub_name))
