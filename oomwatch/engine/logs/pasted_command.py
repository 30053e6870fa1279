"""A launch command pasted beside a log, or echoed into it by a script."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from oomwatch.engine.command import parse_script
from oomwatch.engine.redaction import memory_env
from oomwatch.engine.shell import SUBSTITUTION, has_open_quote, is_assignment
from oomwatch.records.launch import Launch

_MAX_LINES, _MAX_QUOTED_LINES = 200, 40
_MAX_CHARACTERS = 20_000
_PROGRAM = re.compile(
    r"(?<![^\s`!$#])(?:[\w./~${}-]{0,200}/)?(?:vllm +serve(?= +(?!with |\[)\S|\s*\\?$)"
    r"|(?:docker|podman) (?:container )?run |python[\d.]* +(?:-\w +)?-m +vllm\.entrypoints)"
)
_WRAPPERS = re.compile("sudo|nohup|setsid|exec|env|time|nice|run")
# These are no English words, so any words of their own may follow.
_LAUNCHERS = re.compile(
    "numactl|taskset|timeout|srun|uvx?|poetry|conda|pixi|oomwatch|apptainer|singularity|docker|podman"
)
# A `>` at the start of a line was taken for the mark of a quotation.
_LOST_REDIRECTION = re.compile(r"[^\s>|-]\S*(?:\.log|\.out|/null|(?= +2>))\"?(?: +2>\S+)?(?: *&)?")
_QUOTE_ENDS = re.compile(r"""['"](?:$| +(?:\\$|--?[a-z]))""")
_PROMPT_ENDS = tuple("$#%>!+:`;&\u276f")
_WORD = re.compile(rf"""(?:(?<==)(?:{SUBSTITUTION}|"[^"]*"|'[^']*')|\S)+""")
_EXPORT = re.compile(r"[$#+>\s]{0,8}(?:export +)?([A-Z]\w{2,80})=['\"]?([^\s'\"]{1,200})['\"]?\s*\\?\s*$")


@dataclass(slots=True)
class CommandReader:
    """`launch` is the command read last, as far as its lines have come."""

    launch: Launch | None = None
    # Set by `export` lines, or listed in the report of vLLM's collect_env.py.
    env: dict[str, str] = field(default_factory=dict)
    _lines: list[str] = field(default_factory=list)
    # Lines of variables that end in a backslash, before the program's line.
    _leading: list[str] = field(default_factory=list)
    # A logger prints a command's words, which no shell is to expand.
    _logged: bool = False

    def continues(self, text: str) -> bool:
        """Whether this line is more of the command before it. If so, it has been read."""
        text = text[:_MAX_CHARACTERS].strip()
        open_ended = bool(self._lines) and self._lines[-1].endswith("\\")
        if self._lines and not open_ended and has_open_quote(self._script):
            return self._continues_quote(text)
        is_flag = re.match(r"--?[a-z]", text) is not None
        if not self._lines or len(self._lines) >= _MAX_LINES or not (open_ended or is_flag):
            self._lines = []
            return False
        self._lines.append(f"> {text}" if _LOST_REDIRECTION.fullmatch(text) else text)
        self._parse()
        return True

    def _continues_quote(self, text: str) -> bool:
        """The paste may have been cut instead, so a line that could be the log's is left to the log too."""
        self._lines[-1] += f"\n{text}"
        is_closed = not has_open_quote(self._script)
        too_long = self._lines[-1].count("\n") > _MAX_QUOTED_LINES
        if too_long or re.search("Traceback|Error", text) or (is_closed and not _QUOTE_ENDS.search(text)):
            self._lines = []
            return False
        self._parse()
        return is_closed or _PROGRAM.search(text) is not None

    @property
    def _script(self) -> str:
        return " ".join(line.removesuffix("\\").rstrip(" ") for line in self._lines)[:_MAX_CHARACTERS]

    def starts(self, text: str, logged: bool = False) -> bool:
        text = text[:_MAX_CHARACTERS].rstrip()
        text = text.removesuffix("`") if text.count("`") % 2 or text.lstrip().startswith("`") else text
        program = _PROGRAM.search(text) if "vllm" in text or " run " in text else None
        earlier, self._leading = self._leading, []
        if not program:
            if text.endswith("\\") and (leading := _leading_words(text[:-1])):
                self._leading = [*earlier, *leading][-_MAX_LINES:]
            return False
        if (leading := _leading_words(text[: program.start()])) is None:
            return False
        self.launch, self._lines, self._logged = None, [" ".join([*earlier, *leading, text[program.start() :]])], logged
        self._parse()
        return True

    def read_variable(self, text: str) -> bool:
        match = _EXPORT.match(text[:400]) if "=" in text else None
        found = memory_env({match[1]: match[2]}) if match else {}
        if len(self.env) < _MAX_LINES:
            self.env.update(found)
        return bool(found)

    def _parse(self) -> None:
        self.launch = launch = parse_script(self._script)
        if launch:
            launch.env = {**self.env, **launch.env}
            if self._lines[-1].endswith("...") or has_open_quote(self._script):
                # Its flags are hints, but it is no command to hand back.
                launch.argv = None
            launch.typed = launch.typed if launch.argv and not self._logged else None
            launch.flags_complete &= launch.argv is not None and not self._lines[-1].endswith("\\")


def is_in_typed_order(lines: bytes) -> bool:
    """Return whether these lines are a command with its flags below its program, as they were typed."""
    text = lines[:_MAX_CHARACTERS].decode("utf-8", "replace")
    program = _PROGRAM.search(re.sub(r"[\\\s]", " ", text))
    return program is not None and re.search(r"\n\s*--?[a-z]", text[program.start() :]) is not None


def _leading_words(text: str) -> list[str] | None:
    """Return the variables and wrappers after a prompt. None if the text is anything else, such as a sentence."""
    words: list[str] = []
    for word in reversed(_WORD.findall(text[-2000:])):
        if word.endswith(_PROMPT_ENDS) and not is_assignment(word):
            break
        words.insert(0, word.lstrip("`!"))
    for before, word in pairwise(["", *words]):
        if _LAUNCHERS.fullmatch(word.rpartition("/")[2]):
            break
        is_option = before and (word.startswith("-") or before.startswith("-"))
        if not (is_option or is_assignment(word) or _WRAPPERS.fullmatch(word.rpartition("/")[2])):
            return [] if words[-1] == "--" else None
    return words
