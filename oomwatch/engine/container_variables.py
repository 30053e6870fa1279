"""vLLM's command in a container, with the values that Kubernetes and the container's shell put in."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from oomwatch.engine.arguments import read_arguments
from oomwatch.engine.command import MAX_COMMAND_CHARACTERS
from oomwatch.engine.invocation import find_invocation
from oomwatch.engine.redaction import is_secret_name, memory_env
from oomwatch.engine.shell import SUBSTITUTION, Word, expansions, is_assignment, join_words, split_commands

_NAMED = re.compile(r"\$(\w+)|\$\{(\w+)(?:(:?[-=?])([^{}]*))?\}")
_ARITHMETIC = re.compile(r"\$\(\(([\w\s$*+{}]{1,100})\)\)")
_ALL_ARGUMENTS = ("$@", "${@}", "$*")
# How each word changes the number of open blocks.
_BLOCKS = dict.fromkeys(("if", "case", "for", "while", "until", "{"), 1) | dict.fromkeys(
    ("fi", "esac", "done", "}"), -1
)
# A value that repeats an earlier one can double with each line.
_LONGEST_VALUE, _MOST_VARIABLES = 4000, 2000


@dataclass(frozen=True, slots=True)
class Variables:
    # None where the variable is set, but its value is kept elsewhere.
    values: dict[str, str | None]
    # No other variable is set.
    complete: bool = True


def expand_variables(text: str, env: Mapping[str, str | None]) -> str:
    """As the kubelet does: `$(NAME)` is replaced where NAME is known, and `$$` is a dollar."""

    def value(match: re.Match[str]) -> str:
        known = env.get(match[1]) if match[1] else "$"
        return match[0] if known is None else known

    return re.sub(r"\$\$|\$\(([^)]+)\)", value, text)


def usable(name: str, value: str | None) -> str | None:
    """Return the value, unless it is a secret or too long for a flag."""
    return None if is_secret_name(name) or len(value or "") > _LONGEST_VALUE else value


def server_words(argv: list[str], variables: Variables) -> list[str] | None:
    """Return a plain `vllm serve` command, without the script around it. An unknown variable stays as it is written."""
    if sum(word.count("$") for word in argv) > _MOST_VARIABLES:
        return None
    script = join_words([expand_variables(word, variables.values) for word in argv])
    if len(script) > MAX_COMMAND_CHARACTERS or (found := find_invocation(script)) is None or found.bare:
        return None
    shell = _Shell(replace(variables, values=dict(variables.values)))
    shell.assign(found.assignments)
    assigned = [word.text.partition("=")[0] for level in found.levels() for word in level.assignments]
    while found.inner:
        word, inner = found.inner
        # The word after a script is its name, `$0`.
        arguments = [text for each in found.command if each.start > word.start for text in shell.words(each)]
        shell, found = _Shell(shell.variables, word.text, arguments[1:]), inner
        shell.run_until(found.command[0].start)
    words = [Word(text, 0, 0) for word in found.arguments for text in shell.words(word)]
    shell.assign(word for word in found.assignments if word in found.command)
    known = {name: value for name in assigned if (value := shell.variables.values.get(name)) is not None}
    settings = [f"{name}={value}" for name, value in memory_env(known).items()]
    return [*settings, "vllm", "serve", *_model_first(words)]


def _model_first(words: list[Word]) -> list[str]:
    """Not every release of `vllm serve` takes `--model`."""
    models = [each for each in read_arguments(words) if each.flag == "--model"][-1:]
    taken = {id(word) for each in models for word in each.words}
    return [*(each.value for each in models), *(word.text for word in words if id(word) not in taken)]


class _Shell:
    def __init__(self, variables: Variables, script: str = "", arguments: Iterable[str] = ()) -> None:
        """Without a script, the words are the container's own, which no shell reads."""
        self.variables, self._script, self._arguments = variables, script, list(arguments)

    def run_until(self, end: int) -> None:
        """Set the script's variables. One that is set only under a condition becomes unknown."""
        depth, after_test = 0, False
        for command in split_commands(self._script[:end]):
            words = command[command[0].text in ("then", "else", "do") :] or command
            depth += _BLOCKS.get(words[0].text, 0)
            words = words[words[0].text in ("export", "readonly", "declare", "local", "{") :]
            if all(is_assignment(word.text) for word in words):
                self.assign(words, surely=depth <= 0 and not after_test)
            after_test = command[0].text in ("[", "[[", "test")

    def assign(self, words: Iterable[Word], surely: bool = True) -> None:
        for word in words:
            name, _, value = self._text(word).partition("=")
            is_array = self._script[word.end : word.end + 1] == "("
            known = surely and not is_array and not expansions(value)
            self.variables.values[name] = usable(name, value) if known else None

    def words(self, word: Word) -> list[str]:
        typed, text = self._script[word.start : word.end], self._text(word)
        if typed and typed[0] != "'" and word.text in _ALL_ARGUMENTS:
            return self._arguments
        # The shell splits a value that stands outside quotes.
        return text.split() if text != word.text and typed[0] not in "\"'" and typed[-1] not in "\"'" else [text]

    def _text(self, word: Word) -> str:
        live = expansions(self._script[word.start : word.end])

        def value(match: re.Match[str]) -> str:
            known = self._value(match[0]) if match[0] in live else None
            return match[0] if known is None else known

        return re.sub(rf"{SUBSTITUTION}|\$\w+", value, word.text)

    def _value(self, expansion: str) -> str | None:
        values = self.variables.values
        if formula := _ARITHMETIC.fullmatch(expansion):
            terms = [[name.strip(" ${}") for name in term.split("*")] for term in formula[1].split("+")]
            numbers = [[values.get(name) or name for name in term] for term in terms]
            if all(re.fullmatch("[0-9]{1,15}", each) for term in numbers for each in term):
                return str(sum(math.prod(map(int, term)) for term in numbers))
        if not (named := _NAMED.fullmatch(expansion)):
            return None
        name, operator = named[1] or named[2], named[3] or "?"
        is_unset = self.variables.complete and name not in values and not name.isdigit()
        if operator[-1] != "?" and (is_unset or (operator[0] == ":" and values.get(name) == "")):
            return usable(name, named[4].strip("\"'"))
        return values.get(name)
