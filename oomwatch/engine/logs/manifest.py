"""A container's `command:` and `args:` in a pasted Kubernetes manifest or Compose file."""

import functools
import re
import textwrap
from collections import deque

import yaml

from oomwatch.engine.bounded_yaml import load_yaml
from oomwatch.engine.command import container_command, parse_container
from oomwatch.engine.shell import split_commands
from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch

_MAX_LINES, _MAX_CONTAINERS, _MAX_LINE_CHARACTERS = 200, 8, 2000
# In the order in which they are joined. kubectl prints them in another.
_KEYS = ("entrypoint", "command", "args")
_KEY = re.compile(rf"( {{0,40}}(?:- )?)({'|'.join(_KEYS)}):(?: |$)")


class ManifestReader:
    def __init__(self) -> None:
        # Each container's keys, with their lines.
        self._containers: deque[dict[str, list[str]]] = deque(maxlen=_MAX_CONTAINERS)
        self._indent: int | None = None
        self._lines: list[str] = []

    def read(self, text: str) -> bool:
        text = text[:_MAX_LINE_CHARACTERS]
        body = text.lstrip(" ")
        indent = len(text) - len(body)
        if self._lines and (indent > (self._indent or 0) or (indent == self._indent and body[:2] in ("- ", "]"))):
            self._lines += [text][: _MAX_LINES - len(self._lines)]
            return len(self._lines) < _MAX_LINES
        if body.startswith("#"):
            return False
        if indent < (self._indent or 0):
            self._indent = None
        key, self._lines = _KEY.match(text), []
        if key:
            if len(key[1]) != self._indent or key[2] in self._containers[-1]:
                self._containers.append({})
            self._indent = len(key[1])
            self._lines = self._containers[-1][key[2]] = [" " * self._indent + text[self._indent :]]
        return key is not None

    def launch(self) -> Launch | None:
        """Of the first container that runs vLLM."""
        for keys in self._containers:
            words = {name: _words(name, "\n".join(keys[name])) for name in _KEYS if name in keys}
            argv = [word for each in words.values() for word in each]
            if argv and (launch := parse_container(argv)):
                # Compose has a `command` too, but no `args`.
                if "args" in words:
                    launch.container = container_command(words.get("command", []), words["args"])
                return launch
        return None


@functools.lru_cache(maxsize=len(_KEYS) * _MAX_CONTAINERS)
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
