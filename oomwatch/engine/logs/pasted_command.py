"""A launch command pasted beside a log, or echoed into it by a script."""

import re
from dataclasses import dataclass, field

from oomwatch.engine.command import parse_command
from oomwatch.engine.redaction import memory_env, redact_argv
from oomwatch.engine.shell import is_assignment, split_commands
from oomwatch.records.launch import Launch

_MAX_LINES = 200
_MAX_CHARACTERS = 20_000
_PROGRAM = re.compile(
    r"(?<![^\s`!$#])(?:[\w./~-]{0,200}/)?(?:vllm +serve(?= +(?!with |\[)\S|\s*\\?$)|(?:docker|podman) run "
    r"|python[\d.]* +(?:-\w +)?-m +vllm\.entrypoints)"
)
_WRAPPERS = frozenset(["sudo", "nohup", "exec", "env", "uv", "run"])
_PROMPT_ENDS = tuple("$#%>!+:`;&\u276f") + ("--",)  # noqa: RUF005
_EXPORT = re.compile(r"[$#+>\s]{0,8}(?:export +)?([A-Z]\w{2,80})=['\"]?([^\s'\"]{1,200})['\"]?\s*\\?\s*$")


@dataclass(slots=True)
class CommandReader:
    """`launch` is the command read last, as far as its lines have come."""

    launch: Launch | None = None
    # Set by `export` lines, or listed in the report of vLLM's collect_env.py.
    env: dict[str, str] = field(default_factory=dict)
    _lines: list[str] = field(default_factory=list)

    def continues(self, text: str) -> bool:
        """Whether this line is more of the command before it. If so, it has been read."""
        text = text[:_MAX_CHARACTERS].strip()
        open_ended = bool(self._lines) and self._lines[-1].endswith("\\")
        is_flag = re.match(r"--?[a-z]", text) is not None
        if not self._lines or len(self._lines) >= _MAX_LINES or not (open_ended or is_flag):
            self._lines = []
            return False
        self._lines.append(text)
        self._parse()
        return True

    def starts(self, text: str) -> bool:
        text = text[:_MAX_CHARACTERS].rstrip().removesuffix("`")
        program = _PROGRAM.search(text) if "vllm" in text or " run " in text else None
        if not program:
            return False
        before = text[: program.start()].split()
        leading: list[str] = []
        while before and (before[-1] in _WRAPPERS or is_assignment(before[-1].lstrip("`!"))):
            leading.insert(0, before.pop().lstrip("`!"))
        if before and not before[-1].endswith(_PROMPT_ENDS):
            return False
        self.launch, self._lines = None, [" ".join([*leading, text[program.start() :]])]
        self._parse()
        return True

    def read_variable(self, text: str) -> bool:
        match = _EXPORT.match(text[:400]) if "=" in text else None
        found = memory_env({match[1]: match[2]}) if match else {}
        if len(self.env) < _MAX_LINES:
            self.env.update(found)
        return bool(found)

    def _parse(self) -> None:
        script = " ".join(line.removesuffix("\\") for line in self._lines)[:_MAX_CHARACTERS]
        words = split_commands(script)[:1]
        self.launch = parse_command(redact_argv([word.text for word in words[0]])) if words else None
        if self.launch:
            self.launch.env = {**self.env, **self.launch.env}
            was_cut = self._lines[-1].endswith(("\\", "...")) or script.count("'") % 2 or script.count('"') % 2
            self.launch.flags_complete &= not was_cut
