"""The user's command: as it is shown, as a fix changes it, and as the rehearsal runs it."""

import os
import shlex
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from oomwatch.advice.refusals import check_values
from oomwatch.engine.arguments import read_arguments
from oomwatch.engine.command import parse_command
from oomwatch.engine.corrected_command import corrected_command
from oomwatch.engine.flags import canonical
from oomwatch.engine.invocation import find_invocation
from oomwatch.engine.private_start import obstacles
from oomwatch.engine.processes import is_python, server_arguments
from oomwatch.engine.redaction import memory_env, redact_argv
from oomwatch.engine.shell import is_assignment, join_words
from oomwatch.records.errors import UserError
from oomwatch.records.incident import Change
from oomwatch.records.launch import Launch
from oomwatch.sources.vllm_config import with_config_file

EXAMPLE = "oomwatch rehearse --gpu-memory H100 -- vllm serve MODEL"
# They keep vLLM as their own descendant, with its variables.
_WRAPPERS = {"nice", "nohup", "numactl", "stdbuf", "taskset", "timeout"}
_WRAPPERS |= {"conda", "mamba", "micromamba", "pipenv", "pixi", "poetry", "uv"}
_OUT_OF_REACH = ("docker", "podman", "nerdctl", "kubectl", "srun", "ssh", "su", "sudo", "sh", "bash")


@dataclass(frozen=True, slots=True, repr=False)
class Command:
    """All but `launch` holds the user's secrets."""

    words: list[str]
    # This process's variables, with those that the command begins with.
    environment: dict[str, str]
    wrapper: list[str]
    # `vllm serve`, or a Python and its module.
    program: list[str]
    # Each of the other words, after the canonical name of the flag that it belongs to.
    arguments: list[tuple[str, str]]
    launch: Launch

    @property
    def shown(self) -> str:
        return join_words(self.launch.argv or [])

    def changed(self, changes: list[Change]) -> "Command | None":
        """Return the command with these changes, or None where they can't be typed."""
        text = corrected_command(replace(self.launch, argv=self.words), changes)
        return read_command(shlex.split(text)) if text else None

    def without(self, flags: Collection[str], config_copy: Path) -> list[str]:
        """Return the words to run, without these flags. A YAML file is copied without them, too."""
        kept = [word for flag, word in self.arguments if flag not in (*flags, "--config")]
        if config := self.launch.flags.get("--config"):
            values = yaml.safe_load(Path(config).expanduser().read_bytes())
            values = {key: value for key, value in values.items() if canonical(str(key)) not in flags}
            config_copy.write_text(yaml.safe_dump(values, sort_keys=False))
            kept += ["--config", str(config_copy)]
        return [*self.wrapper, *self.program, *kept]


def read_command(words: list[str]) -> Command:
    """Return the command, or refuse one that doesn't start one vLLM server as a descendant of this process."""
    environment, rest = _take_variables(words)
    begin = next((index for index in range(len(rest)) if server_arguments(rest[index:]) is not None), None)
    found, launch = find_invocation(join_words(rest)), parse_command(redact_argv(words))
    # As in `vllm serve --help`.
    serves_nothing = begin is None and (is_python(rest) or os.path.basename("".join(rest[:1])) == "vllm")
    if found and begin != 0 and not found.bare and not serves_nothing:
        _check_wrapper(rest[:begin])
    if not (found and launch) or begin is None:
        raise UserError(f"found no command that starts a vLLM server. Try: {EXAMPLE}")
    launch = replace(with_config_file(launch), flags_complete=True, env=memory_env(environment) | launch.env)
    if not launch.model:
        raise UserError(f"the command names no model. Try: {EXAMPLE}")
    check_values(launch)
    if obstacle := next(obstacles(launch), None):
        raise UserError(f"this command can't be rehearsed: {obstacle}")
    # A word that belongs to no flag stays where it is, for vLLM to refuse.
    flag_of = {word: argument.flag for argument in read_arguments(found.arguments) for word in argument.words}
    arguments = [(flag_of.get(word, ""), word.text) for word in found.arguments]
    return Command(words, environment, rest[:begin], rest[begin : len(rest) - len(arguments)], arguments, launch)


def _check_wrapper(words: list[str]) -> None:
    first, *others = map(os.path.basename, words)
    strangers = [first] * (first not in _WRAPPERS) + [name for name in others if name in _OUT_OF_REACH]
    if strangers:
        raise UserError(
            f"rehearse must start vLLM itself, not through {strangers[0][:40]!r}. Give the `vllm serve` command,"
            " and run oomwatch where vLLM is installed"
        )


def _take_variables(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """OOMWATCH_* is left out: it describes the user's own daemon, with its webhook and its data folder."""
    environment, rest = dict(os.environ), list(words)
    while rest:
        if is_assignment(rest[0]):
            name, _, environment[name] = rest.pop(0).partition("=")
        elif rest[0] == "-u" and len(rest) > 1:
            environment.pop(rest[1], None)
            del rest[:2]
        elif os.path.basename(rest[0]) == "env":
            del rest[0]
        else:
            break
    return {name: value for name, value in environment.items() if name and not name.startswith("OOMWATCH_")}, rest
