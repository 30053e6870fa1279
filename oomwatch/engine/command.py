"""A vLLM command line: reading one, and writing it again with changes."""

import re
import shlex
from dataclasses import replace

from oomwatch.engine.arguments import Argument, flag_values, is_switch, read_arguments, value_text
from oomwatch.engine.flag_table import LISTS, OPPOSITES
from oomwatch.engine.flags import canonical, default, parse_mapping
from oomwatch.engine.invocation import Invocation, find_invocation
from oomwatch.engine.redaction import memory_env
from oomwatch.engine.shell import Edit, Word, apply_edits, is_assignment, join_words, quote_assignment
from oomwatch.engine.version import NEWEST, engine_of, parse_version
from oomwatch.records.incident import Change
from oomwatch.records.launch import UNREADABLE, Launch

MAX_COMMAND_CHARACTERS = 200_000
_ON_BY_DEFAULT = ("--enable-chunked-prefill", "--enable-prefix-caching", "--async-scheduling")
# The first release in which a switch has a `--no-` form. The others got theirs by 0.9.0.
_NEGATED_SINCE = {"--enable-prefix-caching": (0, 6, 5), "--enable-chunked-prefill": (0, 8, 5)}
_SPECULATIVE = re.compile(r"--(spec|speculative|num-speculative|ngram-prompt-lookup)-.*")
# Values that vLLM derives, unless they are set, and the flags that it derives them from.
_PINNED = "--kv-cache-memory-bytes --num-gpu-blocks-override"
_DERIVED = {
    "--max-cudagraph-capture-size": "--max-num-seqs --max-num-batched-tokens --enforce-eager --speculative-config"
    " --compilation-config --cudagraph-capture-sizes --cuda-graph-sizes",
    "--max-num-batched-tokens": "--enable-chunked-prefill --performance-mode",
    "--enable-extensible-kv-cache": _PINNED,
    "--gpu-memory-utilization": f"--enable-extensible-kv-cache {_PINNED}",
}
_V0_DERIVED = {
    "--max-num-batched-tokens": "--max-model-len --enable-chunked-prefill",
    "--enable-chunked-prefill": "--max-model-len",
}
_FLAG_NAME = re.compile(r"--[a-z0-9][a-z0-9.-]*")


def parse_command(argv: list[str]) -> Launch | None:
    """None if it is no vLLM command. `argv` is kept as it is, so redact it first."""
    found = find_invocation(join_words(argv)) if sum(map(len, argv)) <= MAX_COMMAND_CHARACTERS else None
    if found is None:
        return None
    launch = Launch(argv=list(argv))
    env: dict[str, str] = {}
    for level in found.levels():
        env.update(word.text.partition("=")[::2] for word in level.assignments)
        if level.image and (tag := re.search(r"vllm-openai:v([0-9][\w.]*)", level.image.text)):
            launch.version = tag[1]
    found = found.levels()[-1]
    launch.flags = flag_values(read_arguments(found.arguments))
    launch.model = launch.flags.pop("--model", None)
    # A YAML file or a shell variable may hold any other flag.
    launch.flags_complete = "--config" not in launch.flags and not _has_loose_variable(found)
    launch.env = memory_env(env)
    return launch


def corrected_command(launch: Launch, changes: list[Change]) -> str | None:
    """The command with these changes and nothing else touched, for a POSIX shell.

    None where the command isn't known in full, where no change is one to a command, or where one can't be typed.
    """
    changes = list({change.name: change for change in changes if not change.name.startswith("action:")}.values())
    if not changes or any(change.to is None and change.direction != "unset" for change in changes):
        return None
    for script in (join_words(launch.argv or []), _rebuilt(launch)):
        found = find_invocation(script) if len(script) <= MAX_COMMAND_CHARACTERS else None
        if found is not None and found.bare:
            script = _with_program(script, found)
            found = find_invocation(script)
        if found is not None:
            stuck = any(_cannot_unset(found.levels()[-1], launch, change) for change in changes)
            return None if stuck else _edit(script, found, launch, changes)
    return None


def with_changes(launch: Launch, changes: list[Change]) -> Launch:
    """The launch as it would be after these changes."""
    flags, resolved, env = dict(launch.flags), dict(launch.resolved), dict(launch.env)
    for change in (change for change in changes if not change.name.startswith("action:")):
        values, name = (env, change.name[4:]) if change.name.startswith("env:") else (flags, canonical(change.name))
        for replaced in [each for each in values if _replaces(change, each)]:
            del values[replaced]
        if change.to is not None:
            values[name] = value_text(change.to)
        resolved = {flag: value for flag, value in resolved.items() if not _outdates(launch, name, flag)}
    return replace(launch, flags=flags, resolved=resolved, env=env)


def _replaces(change: Change, name: str) -> bool:
    """Whether the change takes the place of this flag or variable. A draft model's flags go together."""
    changed = change.name[4:] if change.name.startswith("env:") else canonical(change.name)
    whole_draft = changed == "--speculative-config" or (changed == "--speculative-model" and change.to is None)
    is_same = name in (changed, OPPOSITES.get(changed)) or (whole_draft and _SPECULATIVE.fullmatch(name) is not None)
    return is_same and (change.to is not None or change.direction == "unset")


def _outdates(launch: Launch, changed: str, reported: str) -> bool:
    is_same = reported == changed or (reported == "--speculative-config" and bool(_SPECULATIVE.fullmatch(changed)))
    sources = (_V0_DERIVED if engine_of(launch) == "V0" else _DERIVED).get(reported, "").split()
    # A utilization in a fragment of a log is more likely the user's than the default.
    return is_same or (changed in sources and (launch.flags_complete or reported != "--gpu-memory-utilization"))


def _cannot_unset(found: Invocation, launch: Launch, change: Change) -> bool:
    """Whether the value comes from a file or a shell variable, where no edit of the command removes it."""
    typed = any(_replaces(change, argument.flag) for argument in read_arguments(found.arguments))
    return change.to is None and not typed and any(_replaces(change, f) and not is_switch(f) for f in launch.flags)


def _has_loose_variable(found: Invocation) -> bool:
    read = {word for argument in read_arguments(found.arguments) for word in argument.words}
    return any(
        word.text.startswith(("$@", "$*", "${@")) or (word.text.startswith("$") and word not in read)
        for word in found.arguments
    )


def _rebuilt(launch: Launch) -> str:
    """The command that a server's log describes; empty where it would lack a setting, or there was no server."""
    model = launch.model or launch.flags.get("--model")
    lacking = not launch.flags_complete or UNREADABLE in (model, *launch.flags.values())
    if not model or model.startswith("-") or lacking or launch.embedded:
        return ""
    has_serve = (parse_version(launch.version) or NEWEST) >= (0, 5, 2)
    program = "vllm serve" if has_serve else "python -m vllm.entrypoints.openai.api_server --model"
    flags = [
        _spell(flag, value, launch, overriding=True)
        for flag, value in launch.flags.items()
        if _FLAG_NAME.fullmatch(flag) and flag not in ("--model", "--model-tag") and value != "None"
    ]
    return " ".join(filter(None, [program, shlex.quote(model), *flags]))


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
    set_inside = {f"env:{word.text.partition('=')[0]}" for level in found.levels()[1:] for word in level.assignments}
    for change in changes:
        is_flag = not change.name.startswith("env:")
        if found.inner and (is_flag or change.name in set_inside):
            inner_changes.append(change)
        elif is_flag:
            edits += _flag_edits(script, found, launch, change)
        elif is_assignment(f"{change.name[4:]}="):
            edits += _env_edits(script, found, change)
    if found.inner and inner_changes:
        word, inner = found.inner
        edits.append(Edit(word.start, word.end, shlex.quote(_edit(word.text, inner, launch, inner_changes))))
    return apply_edits(script, edits)


def _flag_edits(script: str, found: Invocation, launch: Launch, change: Change) -> list[Edit]:
    flag = canonical(change.name)
    present = [argument for argument in read_arguments(found.arguments) if _replaces(change, argument.flag)]
    value = None if change.to is None else value_text(change.to)
    # The command line wins over a YAML file, but can't take a key out.
    from_file = "--config" in launch.flags and not present
    if value is None and is_switch(flag) and (default(launch, flag) == "true" or from_file):
        value = "false"
    text = "" if value is None else _spell(flag, value, launch, from_file)
    if value is not None and text and present and present[-1].flag == flag and not present[-1].key:
        kept = present.pop()
        return [*(_removal(script, argument.words) for argument in present), _new_value(kept, value, text)]
    end = found.command[-1].end
    return [*(_removal(script, argument.words) for argument in present), Edit(end, end, f" {text}" if text else "")]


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
    # A build without a version number that runs V0 is most likely an old one.
    version = parse_version(launch.version) or ((0, 6, 3) if launch.engine == "V0" else NEWEST)
    if flag == "--limit-mm-per-prompt" and version < (0, 8, 5):
        value = ",".join(f"{kind}={limit}" for kind, limit in parse_mapping(value).items()) or value
    if value == "true":
        return name
    if value != "false":
        return " ".join([name, *map(shlex.quote, value.split() if flag in LISTS else [value])])
    if not overriding and default(launch, flag) != "true" and flag not in _ON_BY_DEFAULT:
        return ""
    if version >= _NEGATED_SINCE.get(flag, (0, 9, 0)):
        return shlex.quote(f"--no-{flag[2:]}")
    return f"{name}=False" if flag == "--enable-chunked-prefill" and version >= (0, 5, 3) else ""


def _env_edits(script: str, found: Invocation, change: Change) -> list[Edit]:
    name = change.name[4:]
    present = [word for word in found.assignments if word.text.startswith(f"{name}=")]
    if change.to is None:
        if found.container_verb or (present and all(word in found.command for word in present)):
            return [_removal(script, _with_env_option(found, word)) for word in present]
        text, option = f"env -u {name} ", ""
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
