"""What `kubectl describe pod` says of vLLM's container: its command, its memory limit and how it last ended."""

import re
from dataclasses import dataclass, field
from decimal import Decimal

from oomwatch.engine.command import container_command, parse_container, version_of_image
from oomwatch.engine.logs.line import Line
from oomwatch.engine.redaction import memory_env
from oomwatch.records.launch import Launch

_MAX_CONTAINERS, _MAX_WORDS = 32, 400
_FIELD = re.compile(r"( {0,40})([A-Za-z][\w ./-]{0,80}):(?: +(.*))?$")
_QUANTITY = re.compile(r"\+?(\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:[eE]([+-]?\d\d?)|(?!mi)([mkKMGTPE])(i?))?", re.ASCII)
_PROBE_KILL = re.compile(r"failed (?:liveness|startup) probe, will be restarted")
_SECTIONS = ("Command", "Args", "Limits", "Requests", "Environment", "State", "Last State")


@dataclass(slots=True)
class Container:
    image: str = ""
    words: list[str] = field(default_factory=list)
    # How many of them are its `command`. The others are its `args`.
    command_words: int = 0
    env: dict[str, str] = field(default_factory=dict)
    memory_limit_bytes: int | None = None
    exit_code: int | None = None
    # The lines that say how it ended.
    oom_killed: Line | None = None
    exited: Line | None = None

    def launch(self) -> Launch | None:
        words = self.words
        if len(words) > 3 and words[1] in ("-c", "-lc"):
            words = [*words[:2], "\n".join(words[2:])]
        launch = parse_container(words)
        if launch:
            launch.env.update(self.env)
            launch.version = version_of_image(self.image) or launch.version
            if words is self.words:
                # A script's lines are printed without their indentation, so it couldn't be pasted back.
                launch.container = container_command(words[: self.command_words], words[self.command_words :])
        return launch


class PodReader:
    def __init__(self) -> None:
        self.probe_kill: Line | None = None
        self._containers: list[Container] = []
        self._section, self._section_indent = "", 0

    def container(self) -> Container | None:
        """vLLM's. Where none looks like it, the first that ended badly."""
        ranked = [container for container in self._containers if "oomwatch" not in container.image]
        return max(
            ranked,
            key=lambda each: ("vllm" in each.image + " ".join(each.words), bool(each.oom_killed or each.exit_code)),
            default=None,
        )

    def read(self, line: Line) -> bool:
        text = line.text[:4000].rstrip()
        if "probe" in text and _PROBE_KILL.search(text):
            self.probe_kill = line
            return True
        match = _FIELD.match(text)
        name, value = (match[2], match[3] or "") if match else ("", "")
        indent = len(text) - len(text.lstrip())
        if self._section in ("Command", "Args") and indent > self._section_indent:
            self._containers[-1].words += [text.strip()][: _MAX_WORDS - len(self._containers[-1].words)]
            self._containers[-1].command_words += self._section == "Command"
        elif name == "Container ID":
            self._open()
        elif name == "Image" and indent:
            container = self._containers[-1] if self._containers and not self._containers[-1].image else self._open()
            container.image = value
        elif name in _SECTIONS and (not value or "State" in name):
            self._section, self._section_indent = name, indent
            self._containers = self._containers or [Container()]
        elif self._section and match and (indent > self._section_indent or "State" in self._section):
            return self._read_field(self._containers[-1], name, value, line)
        else:
            self._section = ""
            return bool(match and indent and self._containers)
        return True

    def _open(self) -> Container:
        self._section = ""
        self._containers = [*self._containers[-_MAX_CONTAINERS:], Container()]
        return self._containers[-1]

    def _read_field(self, container: Container, name: str, value: str, line: Line) -> bool:
        if self._section == "Limits" and name == "memory":
            container.memory_limit_bytes = parse_quantity(value)
        elif self._section == "Environment":
            container.env.update(memory_env({name: value}) if len(container.env) < _MAX_WORDS else {})
        elif "State" in self._section and name == "Reason" and value == "OOMKilled":
            container.oom_killed = line
        elif "State" in self._section and name == "Exit Code" and re.fullmatch(r"[0-9]{1,3}", value):
            container.exit_code, container.exited = int(value), line
        return not name.endswith("Error")


def parse_quantity(text: object) -> int | None:
    """The bytes in a quantity of Kubernetes, such as '16Gi', '500M' or '12e9'."""
    match = _QUANTITY.fullmatch(str(text))
    if not match:
        return None
    number, exponent, prefix, binary = match.groups()
    power = -1 if prefix == "m" else "KMGTPE".index(prefix.upper()) + 1 if prefix else 0
    return int(Decimal(number).scaleb(int(exponent or 0)) * Decimal(1024 if binary else 1000) ** power)
