"""A container's `command:` and `args:` in a pasted Kubernetes manifest or Compose file."""

import functools
import re
import textwrap

import yaml

from oomwatch.engine.bounded_yaml import load_yaml
from oomwatch.engine.command import parse_container
from oomwatch.engine.shell import split_commands
from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch

_KEY = re.compile(r"( {0,40}(?:- )?)(command|entrypoint|args):(?: |$)")
_MAX_LINES, _MAX_BLOCKS, _MAX_LINE_CHARACTERS = 200, 8, 2000


class ManifestReader:
    def __init__(self) -> None:
        # Each key's name and lines.
        self._blocks: list[tuple[str, list[str]]] = []
        self._indent: int | None = None

    def read(self, text: str) -> bool:
        text = text[:_MAX_LINE_CHARACTERS]
        body = text.lstrip(" ")
        indent = len(text) - len(body)
        if self._indent is not None and (indent > self._indent or (indent == self._indent and body[:2] in ("- ", "]"))):
            lines = self._blocks[-1][1]
            lines += [text][: _MAX_LINES - len(lines)]
            return len(lines) < _MAX_LINES
        key = _KEY.match(text)
        self._indent = len(key[1]) if key else None
        if key:
            self._blocks = [*self._blocks[-_MAX_BLOCKS:], (key[2], [" " * len(key[1]) + text[len(key[1]) :]])]
        return key is not None

    def launch(self) -> Launch | None:
        """Of the first container that runs vLLM. Its arguments may follow its command."""
        words = [_words(name, "\n".join(lines)) for name, lines in self._blocks]
        for index, (name, _) in enumerate(self._blocks):
            has_more = name != "args" and self._blocks[index + 1 :] and self._blocks[index + 1][0] != name
            argv = words[index] + (words[index + 1] if has_more else [])
            if argv and (launch := parse_container(argv)):
                return launch
        return None


@functools.lru_cache(maxsize=2 * _MAX_BLOCKS)
def _words(name: str, block: str) -> list[str]:
    try:
        value = load_yaml(name, textwrap.dedent(block), yaml.BaseLoader)[name]
    except (UserError, TypeError, KeyError):
        return []
    if isinstance(value, str):
        value = [
            word.text for words in split_commands(value.replace("\\\n", " ").replace("\n", " "))[:1] for word in words
        ]
    words = value if isinstance(value, list) else []
    return [word.encode("utf-8", "replace").decode() for word in words if isinstance(word, str)]
