"""The user's own command, written again with a fix's changes."""

import re
import shlex
from collections import Counter

from oomwatch.engine import releases
from oomwatch.engine.arguments import Argument, is_switch, read_arguments, value_text
from oomwatch.engine.command import MAX_COMMAND_CHARACTERS, parse_script, replaces, with_changes
from oomwatch.engine.docker_limits import MORE_RAM, MORE_SHM, with_limits
from oomwatch.engine.flag_table import LISTS, TAKE_FALSE
from oomwatch.engine.flags import canonical, default, effective_mapping, parse_mapping
from oomwatch.engine.invocation import Invocation, find_invocation
from oomwatch.engine.placement import node_gpu_count
from oomwatch.engine.shell import Edit, Word, apply_edits, expansions, is_assignment, join_words, quote, split_commands
from oomwatch.engine.version import NEWEST, parse_version
from oomwatch.records.incident import Change
from oomwatch.records.launch import REDACTED, UNREADABLE, ContainerCommand, Launch

_ON_BY_DEFAULT = ("--enable-chunked-prefill", "--enable-prefix-caching", "--async-scheduling")
# The first release in which a switch has a `--no-` form. The others got theirs by 0.9.0.
_NEGATED_SINCE = {"--enable-prefix-caching": (0, 6, 5), "--enable-chunked-prefill": (0, 8, 5)}
_NEGATED_SINCE |= {"--use-tqdm-on-load": (0, 8, 0)}
_MOST_BRANCHES = 8
_FLAG_NAME = re.compile(r"--[a-z0-9][a-z0-9.-]*")
# What stands before a secret: its flag, variable or key, and perhaps earlier values of the same flag.
_SECRET_NAME = re.compile(rf"([A-Za-z][\w-]*)(?:[\s\\'\"=:\[,]|{REDACTED})+$")


def corrected_command(launch: Launch, changes: list[Change]) -> str | None:
    """Return the command with these changes and nothing else touched, for a POSIX shell or, for `LLM(...)`, Python.

    None where the command isn't known in full, where no change is one to a command, or where one can't be typed.
    """
    typable = _typable(changes)
    if not typable and not all(change.name in (MORE_RAM, MORE_SHM) for change in changes):
        return None
    if launch.embedded and not launch.argv:
        return _keyword_arguments(typable) if typable else None
    script = _changed_script(launch, typable)
    raised = script and with_limits(script, changes, _more_gpus(launch, typable))
    return raised if typable or raised != script else None


def corrected_container(launch: Launch, changes: list[Change]) -> ContainerCommand | None:
    """Return what these changes make different in a Kubernetes container. None where it doesn't name vLLM's flags."""
    command, args = (launch.container.command or [], launch.container.args or []) if launch.container else ([], [])
    program = ["vllm", "serve"] if not command and _are_own_arguments(launch, args) else []
    command = command or program
    script, changes = join_words([*command, *args]), _typable(changes)
    found = find_invocation(script) if changes and len(script) <= MAX_COMMAND_CHARACTERS else None
    if found is None or any(_cannot_unset(found.levels()[-1], launch, change) for change in changes):
        return None
    changes = _typable([*_left_out_of_paste(launch), *changes])
    set_in_command = _assigned(found.levels())
    variables = [change for change in changes if change.name.startswith("env:") and change.name not in set_in_command]
    edited = _edit(script, found, launch, [change for change in changes if change not in variables])
    words = [word.text for word in split_commands(edited)[0]]
    split = len(words) - len(args)
    if words[: len(command)] == command:
        new_command, new_args = command, words[len(command) :]
    elif words[split:] == args:
        new_command, new_args = words[:split], args
    else:
        new_command, new_args = words, []
    return ContainerCommand(
        new_command if new_command != command else None,
        new_args if new_args != args else None,
        {change.name[4:]: None if change.to is None else _env_value(change) for change in variables},
        _more_gpus(launch, changes),
    )


def serve_command(launch: Launch) -> tuple[str, str] | None:
    """Return the assignments of the launch's variables, and its flags as a plain `vllm serve` command.

    A container, a shell or a redirection around it is left out, and so is the API key. None where it isn't known.
    """
    script = _changed_script(launch, []) or ""
    if (found := find_invocation(script)) is None:
        return None
    variables = _assignments(script, found)
    while found.inner:
        script, found = found.inner[0].text, found.inner[1]
        variables += _assignments(script, found)
    arguments = read_arguments(found.arguments)
    # Not every release of `vllm serve` takes `--model`.
    models = [each.words[-1] for each in arguments if each.flag == "--model"]
    typed = [script[word.start : word.end].replace("--model=", "", 1) for word in models[-1:]]
    left_out = {word for each in arguments if each.flag in ("--model", "--api-key") for word in each.words}
    typed += [script[word.start : word.end] for word in found.arguments if word not in left_out]
    # The path says in which environment vLLM is. That of a container means nothing outside it.
    paths = [word for word in found.command if word.text.endswith("/bin/vllm") and not found.container_verb]
    program = script[paths[0].start : paths[0].end] if paths else "vllm"
    return " ".join(variables), " ".join([program, "serve", *typed])


def variables_to_set(command: str) -> list[str]:
    """Return the variables without which the shell refuses to run a corrected command."""
    return list(dict.fromkeys(re.findall(r"\$\{(\w+):\?\}", command)))


def _more_gpus(launch: Launch, changes: list[Change]) -> int | None:
    """Return how many GPUs a node needs after the changes, if that is more than before."""
    gpus = node_gpu_count(with_changes(launch, changes))
    return gpus if gpus > node_gpu_count(launch) else None


def _are_own_arguments(launch: Launch, args: list[str]) -> bool:
    """Whether the image hands these words to the server as they are."""
    if not args or not (args[0] == launch.model or args[0].startswith(("--", "$("))):
        return False
    flags = {each.flag for each in read_arguments([Word(word, 0, 0) for word in args])}
    return flags <= {"--model", *launch.flags}


def _typable(changes: list[Change]) -> list[Change]:
    """Return the changes to flags and variables; none, if one of them has no value."""
    changes = list({change.name: change for change in changes if not change.name.startswith("action:")}.values())
    return [] if any(change.to is None and change.direction != "unset" for change in changes) else changes


def _assigned(levels: list[Invocation]) -> set[str]:
    return {f"env:{word.text.partition('=')[0]}" for level in levels for word in level.assignments}


def _env_value(change: Change) -> str:
    return str(int(change.to)) if isinstance(change.to, bool) else str(change.to)


def _assignments(script: str, found: Invocation) -> list[str]:
    return [quote(word.text, expansions(script[word.start : word.end])) for word in found.assignments]


def _changed_script(launch: Launch, changes: list[Change]) -> str | None:
    changes = list({change.name: change for change in [*_left_out_of_paste(launch), *changes]}.values())
    for script in (launch.typed or join_words(launch.argv or []), _rebuilt(launch)):
        found = find_invocation(script) if len(script) <= MAX_COMMAND_CHARACTERS else None
        if found is not None and found.bare:
            script = _with_program(script, found)
            found = find_invocation(script)
        if found is not None:
            stuck = any(_cannot_unset(found.levels()[-1], launch, change) for change in changes)
            return None if stuck else _with_variables(_edit(script, found, launch, changes))
    return None


def _left_out_of_paste(launch: Launch) -> list[Change]:
    """Return the flags that the log shows and a pasted command lacks. People shorten what they paste."""
    pasted = parse_script(launch.typed or "")
    if pasted is None or not pasted.flags_complete:
        return []
    flags = _typable_flags(launch)
    if flags.get("--api-server-count") == "1":
        del flags["--api-server-count"]  # vLLM fills it in before it logs its arguments
    logged = [Change(flag, None, value, "set") for flag, value in flags.items() if value != UNREADABLE]
    return [change for change in logged if not any(replaces(change, flag) for flag in pasted.flags)]


def _typable_flags(launch: Launch) -> dict[str, str]:
    return {
        flag: value
        for flag, value in launch.flags.items()
        if _FLAG_NAME.fullmatch(flag) and flag not in ("--model", "--model-tag") and value != "None"
    }


def _keyword_arguments(changes: list[Change]) -> str:
    """Return the changed arguments of `LLM(...)`. What is no argument goes in a comment."""
    arguments, notes = [], []
    for change in changes:
        is_variable = change.name.startswith("env:")
        name = change.name[4:] if is_variable else canonical(change.name)[2:].replace("-", "_")
        if change.to is None:
            notes.append(f"without {name}")
        elif is_variable:
            notes.append(f"with {name}={change.to} in the environment")
        elif name == "max_model_len" and change.to == "auto":
            arguments.append(f"{name}=-1")  # only the command line's parser takes the word
        else:
            value = effective_mapping(Launch(flags={change.name: str(change.to)}), change.name) or change.to
            arguments.append(f"{name}={[value] if change.name in LISTS else value!r}")
    return "  # ".join(filter(None, [f"LLM({', '.join(['...', *arguments])})", "; ".join(notes)]))


def _with_variables(script: str) -> str:
    """Return the script with a variable in each secret's place. `:?` stops the shell where one isn't set."""
    edits, used = [], Counter[str]()
    for word in (word for words in split_commands(script) for word in words if REDACTED in word.text):
        text, *rests = word.text.split(REDACTED)
        live = expansions(script[word.start : word.end])
        for rest in rests:
            named = _SECRET_NAME.search(f"{script[: word.start]} {text}"[-200:])
            name = named[1].upper().replace("-", "_") if named else "CREDENTIALS"
            used[name] += 1
            name = {"API_KEY": "VLLM_API_KEY"}.get(name, name) + (f"_{used[name]}" if used[name] > 1 else "")
            live.add(f"${{{name}:?}}")
            text += f"${{{name}:?}}{rest}"
        edits.append(Edit(word.start, word.end, quote(text, live)))
    return apply_edits(script, edits)


def _cannot_unset(found: Invocation, launch: Launch, change: Change) -> bool:
    """Whether the value comes from a file or a shell variable, where no edit of the command removes it."""
    typed = any(replaces(change, argument.flag) for argument in read_arguments(found.arguments))
    return change.to is None and not typed and any(replaces(change, f) and not is_switch(f) for f in launch.flags)


def _rebuilt(launch: Launch) -> str:
    """The command that a server's log describes; empty where it would lack a setting."""
    model = launch.model or launch.flags.get("--model")
    lacking = not launch.flags_complete or UNREADABLE in (model, *launch.flags.values())
    if not model or model.startswith("-") or lacking:
        return ""
    has_serve = (parse_version(launch.version) or NEWEST) >= (0, 5, 2)
    program = "vllm serve" if has_serve else "python -m vllm.entrypoints.openai.api_server --model"
    flags = [_spell(flag, value, launch, overriding=True) for flag, value in _typable_flags(launch).items()]
    return " ".join(filter(None, [program, shlex.quote(model), *flags]))


def _with_program(script: str, found: Invocation) -> str:
    """A container's bare arguments as a whole command. Not every release of `vllm serve` takes `--model`."""
    models = [argument for argument in read_arguments(found.arguments) if argument.flag == "--model"]
    typed = [quote(model.value, expansions(script[model.words[0].start : model.words[-1].end])) for model in models]
    edits = [Edit(0, 0, " ".join(["vllm serve", *typed[-1:], ""]))]
    edits += [Edit(model.words[0].start, model.words[-1].end + 1, "") for model in models]
    if found.command[0].text == "serve":
        edits.append(Edit(0, found.command[0].end + 1, ""))
    return apply_edits(script, edits).rstrip()


def _edit(script: str, found: Invocation, launch: Launch, changes: list[Change]) -> str:
    edits: list[Edit] = []
    inner_changes = []
    set_inside = _assigned(found.levels()[1:])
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
        live = expansions(script[word.start : word.end])
        edits.append(Edit(word.start, word.end, quote(_edit_branches(word.text, inner, launch, inner_changes), live)))
    return apply_edits(script, edits)


def _edit_branches(script: str, found: Invocation, launch: Launch, changes: list[Change]) -> str:
    """A script may start the same model in several places, as for a leader and for its workers."""
    done, model = "", _model_of(found)
    for _ in range(_MOST_BRANCHES):
        end = found.command[-1].end
        done += _edit(script[:end], found, launch, changes) if _model_of(found) == model else script[:end]
        script, changes = script[end:], [change for change in changes if not change.name.startswith("env:")]
        if (following := find_invocation(script, depth=1)) is None:
            break
        found = following
    return done + script


def _model_of(found: Invocation) -> list[str]:
    return [each.value for each in read_arguments(found.levels()[-1].arguments) if each.flag == "--model"]


def _flag_edits(script: str, found: Invocation, launch: Launch, change: Change) -> list[Edit]:
    flag = canonical(change.name)
    present = [argument for argument in read_arguments(found.arguments) if replaces(change, argument.flag)]
    value = None if change.to is None else value_text(change.to)
    # The command line wins over a YAML file, but can't take a key out.
    from_file = "--config" in launch.flags and not present
    if value is None and is_switch(flag) and (default(launch, flag) == "true" or from_file):
        value = "false"
    text = "" if value is None else _spell(flag, value, launch, from_file)
    if value is not None and text and present and present[-1].flag == flag and not present[-1].key:
        edit = _new_value(present.pop(), value, text)
    else:
        edit = Edit(found.command[-1].end, found.command[-1].end, f" {text}" if text else "")
    return [*(_removal(script, argument.words) for argument in present), edit]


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
    if flag == "--limit-mm-per-prompt" and version not in releases.MEDIA_LIMITS_AS_JSON:
        value = ",".join(f"{kind}={limit}" for kind, limit in parse_mapping(value).items()) or value
    if value == "true":
        return name
    if value != "false":
        return " ".join([name, *map(shlex.quote, value.split() if flag in LISTS else [value])])
    if not overriding and default(launch, flag) != "true" and flag not in _ON_BY_DEFAULT:
        return ""
    if version >= _NEGATED_SINCE.get(flag, (0, 9, 0)):
        return shlex.quote(f"--no-{flag[2:]}")
    return f"{name}=False" if flag in TAKE_FALSE and version >= (0, 5, 3) else ""


def _env_edits(script: str, found: Invocation, change: Change) -> list[Edit]:
    name = change.name[4:]
    present = [word for word in found.assignments if word.text.startswith(f"{name}=")]
    if change.to is None:
        if found.container_verb or (present and all(word in found.command for word in present)):
            return [_removal(script, _with_env_option(found, word)) for word in present]
        text, option = f"env -u {name} ", ""
    else:
        text = quote(f"{name}={_env_value(change)}")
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
