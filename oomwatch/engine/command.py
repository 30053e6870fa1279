"""A vLLM command line: reading one, and writing it again with changes."""

import re
import shlex
from dataclasses import replace

from oomwatch.engine.arguments import Argument, flag_values, is_switch, read_arguments, value_text
from oomwatch.engine.flag_table import LISTS
from oomwatch.engine.flags import canonical, default
from oomwatch.engine.invocation import Invocation, find_invocation
from oomwatch.engine.redaction import memory_env
from oomwatch.engine.shell import Edit, Word, apply_edits, is_assignment, join_words, quote_assignment
from oomwatch.engine.version import engine_of, parse_version
from oomwatch.records.incident import Change
from oomwatch.records.launch import Launch

MAX_COMMAND_CHARACTERS = 200_000
_ON_BY_DEFAULT = ("--enable-chunked-prefill", "--enable-prefix-caching", "--async-scheduling")
# Defaults that follow another flag.
_FOLLOWERS: dict[str, tuple[str, ...]] = {"--max-num-seqs": ("--max-cudagraph-capture-size",)}
_V0_FOLLOWERS: dict[str, tuple[str, ...]] = {
    "--max-model-len": ("--max-num-batched-tokens", "--enable-chunked-prefill"),
    "--enable-chunked-prefill": ("--max-num-batched-tokens",),
}
_FLAG_NAME = re.compile(r"--[a-z0-9][a-z0-9.-]*")


def parse_command(argv: list[str]) -> Launch | None:
    """None if it is no vLLM command. `argv` is kept as it is, so redact it first."""
    found = find_invocation(join_words(argv)) if sum(map(len, argv)) <= MAX_COMMAND_CHARACTERS else None
    if found is None:
        return None
    launch = Launch(argv=list(argv))
    env: dict[str, str] = {}
    while True:
        env.update(word.text.partition("=")[::2] for word in found.assignments)
        if found.image and (tag := re.search(r"vllm-openai:v([0-9][\w.]*)", found.image.text)):
            launch.version = tag[1]
        if found.inner is None:
            break
        found = found.inner[1]
    launch.flags = flag_values(read_arguments(found.arguments))
    launch.model = launch.flags.pop("--model", None)
    # A YAML file or a shell variable may hold any other flag.
    launch.flags_complete = "--config" not in launch.flags and not _has_loose_variable(found)
    launch.env = memory_env(env)
    return launch


def corrected_command(launch: Launch, changes: list[Change]) -> str | None:
    """The command with these changes and nothing else touched, for a POSIX shell.

    None where the command isn't known, where no change is one to a command, or where one lacks its value.
    """
    changes = [change for change in changes if not change.name.startswith("action:")]
    if not changes or any(change.to is None and change.direction != "unset" for change in changes):
        return None
    for script in (join_words(launch.argv or []), _rebuilt(launch)):
        found = find_invocation(script) if len(script) <= MAX_COMMAND_CHARACTERS else None
        if found is not None and found.bare:
            script = _with_program(script, found)
            found = find_invocation(script)
        if found is not None:
            return _edit(script, found, launch, list({change.name: change for change in changes}.values()))
    return None


def with_changes(launch: Launch, changes: list[Change]) -> Launch:
    """The launch as it would be after these changes."""
    flags, resolved, env = dict(launch.flags), dict(launch.resolved), dict(launch.env)
    for change in changes:
        if change.name.startswith("action:"):
            continue
        values, name = (env, change.name[4:]) if change.name.startswith("env:") else (flags, canonical(change.name))
        if change.to is not None:
            values[name] = value_text(change.to)
        elif change.direction == "unset":
            values.pop(name, None)
        for outdated in (name, *(_V0_FOLLOWERS if engine_of(launch) == "V0" else _FOLLOWERS).get(name, ())):
            resolved.pop(outdated, None)
    return replace(launch, flags=flags, resolved=resolved, env=env)


def _has_loose_variable(found: Invocation) -> bool:
    read = {word for argument in read_arguments(found.arguments) for word in argument.words}
    return any(
        word.text.startswith(("$@", "$*", "${@")) or (word.text.startswith("$") and word not in read)
        for word in found.arguments
    )


def _rebuilt(launch: Launch) -> str:
    model = launch.model or launch.flags.get("--model")
    if not model or model.startswith("-"):
        return ""
    flags = [
        _spell(flag, value, launch)
        for flag, value in launch.flags.items()
        if _FLAG_NAME.fullmatch(flag) and flag not in ("--model", "--model-tag") and value != "None"
    ]
    return " ".join(filter(None, ["vllm serve", shlex.quote(model), *flags]))


def _with_program(script: str, found: Invocation) -> str:
    """A container's bare arguments as a whole command. Not every release of `vllm serve` takes `--model`."""
    models = [argument for argument in read_arguments(found.arguments) if argument.flag == "--model"]
    edits = [Edit(0, 0, "vllm serve" + "".join(f" {shlex.quote(model.value)}" for model in models[-1:]) + " ")]
    edits += [Edit(model.words[0].start, model.words[-1].end + 1, "") for model in models]
    if found.command[0].text == "serve":
        edits.append(Edit(0, found.command[0].end + 1, ""))
    return apply_edits(script, edits).rstrip()


def _edit(script: str, found: Invocation, launch: Launch, changes: list[Change]) -> str:
    edits: list[Edit] = []
    inner_changes = []
    for change in changes:
        if not change.name.startswith("env:"):
            if found.inner:
                inner_changes.append(change)
            else:
                edits += _flag_edits(script, found, launch, change)
        elif found.inner and _assigns(found.inner[1], change.name[4:]):
            inner_changes.append(change)
        elif is_assignment(f"{change.name[4:]}="):
            edits += _env_edits(script, found, change)
    if found.inner and inner_changes:
        word, inner = found.inner
        edits.append(Edit(word.start, word.end, shlex.quote(_edit(word.text, inner, launch, inner_changes))))
    return apply_edits(script, edits)


def _assigns(found: Invocation, name: str) -> bool:
    here = any(word.text.startswith(f"{name}=") for word in found.assignments)
    return here or (found.inner is not None and _assigns(found.inner[1], name))


def _flag_edits(script: str, found: Invocation, launch: Launch, change: Change) -> list[Edit]:
    flag = canonical(change.name)
    present = [argument for argument in read_arguments(found.arguments) if argument.flag == flag]
    value = None if change.to is None else value_text(change.to)
    if value is None and is_switch(flag) and (default(launch, flag) == "true" or _from_file(launch, flag, present)):
        value = "false"
    text = "" if value is None else _spell(flag, value, launch, _from_file(launch, flag, present))
    if value is not None and text and present and not present[-1].key:
        kept = present.pop()
        return [*(_removal(script, argument.words) for argument in present), _new_value(kept, value, text)]
    end = found.command[-1].end
    return [*(_removal(script, argument.words) for argument in present), Edit(end, end, f" {text}" if text else "")]


def _from_file(launch: Launch, flag: str, present: list[Argument]) -> bool:
    """Whether only a YAML file can have set it. The command line wins over the file, but can't take a key out."""
    return "--config" in launch.flags and not present


def _new_value(argument: Argument, value: str, whole: str) -> Edit:
    first, last = argument.words[0], argument.words[-1]
    if argument.positional:
        return Edit(first.start, first.end, shlex.quote(value))
    if is_switch(argument.flag) or argument.flag in LISTS or (len(argument.words) == 1 and "=" not in first.text):
        return Edit(first.start, last.end, whole)
    if len(argument.words) == 1:
        return Edit(first.start, last.end, f"{shlex.quote(first.text.partition('=')[0])}={shlex.quote(value)}")
    return Edit(last.start, last.end, shlex.quote(value))


def _spell(flag: str, value: str, launch: Launch, overriding: bool = False) -> str:
    """A flag and its value as typed. Empty for a switch that is off anyway."""
    name = shlex.quote(flag)
    if value == "true":
        return name
    if value != "false":
        return " ".join([name, *map(shlex.quote, value.split() if flag in LISTS else [value])])
    if not overriding and default(launch, flag) != "true" and flag not in _ON_BY_DEFAULT:
        return ""
    version = parse_version(launch.version)
    if flag == "--enable-chunked-prefill" and version is not None and version < (0, 8, 5):
        return f"{name}=False"
    return shlex.quote(f"--no-{flag[2:]}")


def _env_edits(script: str, found: Invocation, change: Change) -> list[Edit]:
    name = change.name[4:]
    present = [word for word in found.assignments if word.text.startswith(f"{name}=")]
    if change.to is None:
        if present and all(word in found.command for word in present):
            return [_removal(script, _with_env_option(found, word)) for word in present]
        text, option = f"env -u {name} ", ""
        if found.container_verb:
            return [_removal(script, _with_env_option(found, word)) for word in present]
    else:
        value = str(int(change.to)) if isinstance(change.to, bool) else str(change.to)
        text = quote_assignment(name, value)
        if present:
            option = "--env=" if script[present[-1].start :].lstrip("'\"").startswith("--env=") else ""
            return [Edit(present[-1].start, present[-1].end, option + text)]
        text, option = f"{text} ", f" -e {text}"
    if found.container_verb:
        return [Edit(found.container_verb.end, found.container_verb.end, option)]
    first = found.command[0]
    # sudo drops the variables that are set before it.
    if first.text == "sudo" and len(found.command) > 1 and not found.command[1].text.startswith("-"):
        first = found.command[1]
    return [Edit(first.start, first.start, text)]


def _with_env_option(found: Invocation, word: Word) -> list[Word]:
    before = [each for each in found.command if each.end < word.start][-1:]
    return [*before, word] if before and before[0].text in ("-e", "--env") else [word]


def _removal(script: str, words: list[Word]) -> Edit:
    start, end = words[0].start, words[-1].end
    before = re.search(r"(?:[ \t]|\\\n)+\Z", script[max(0, start - 200) : start])
    return Edit(start - len(before[0]), end, "") if before else Edit(start, end + 1, "")
