"""A vLLM command line: reading one, and the launch that it becomes with changes."""

import re
from dataclasses import replace

from oomwatch.engine.arguments import flag_values, read_arguments, value_text
from oomwatch.engine.flag_table import OPPOSITES
from oomwatch.engine.flags import canonical
from oomwatch.engine.invocation import Invocation, find_invocation
from oomwatch.engine.redaction import memory_env, redact_argv, redact_secrets
from oomwatch.engine.shell import WORD, expansions, join_words, quote, split_commands
from oomwatch.engine.version import engine_of
from oomwatch.records.incident import Change
from oomwatch.records.launch import ContainerCommand, Launch

MAX_COMMAND_CHARACTERS = 200_000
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
# Where a command's output goes: redirections, `| tee FILE` and `&`.
_OUTPUT = re.compile(rf"\A(?: *(?:[0-9&]?(?:>>?|<)&? *|\|&? *tee +(?:-a +)?){WORD})*(?: *&(?![&>]))?")
# As Kubernetes writes a variable.
_POD_VARIABLE = re.compile(r"\$\(([A-Z_][A-Z0-9_]*)\)")


def parse_command(argv: list[str]) -> Launch | None:
    """None if it is no vLLM command. `argv` is kept as it is, so redact it first."""
    found = find_invocation(join_words(argv)) if sum(map(len, argv)) <= MAX_COMMAND_CHARACTERS else None
    if found is None:
        return None
    launch = Launch(argv=list(argv))
    env: dict[str, str] = {}
    for level in found.levels():
        env.update(word.text.partition("=")[::2] for word in level.assignments)
        launch.version = launch.version or (version_of_image(level.image.text) if level.image else None)
    found = found.levels()[-1]
    launch.flags = flag_values(read_arguments(found.arguments))
    launch.model = launch.flags.pop("--model", None)
    # A YAML file or a shell variable may hold any other flag.
    launch.flags_complete = "--config" not in launch.flags and not _has_loose_variable(found)
    launch.env = memory_env(env)
    return launch


def parse_script(script: str) -> Launch | None:
    """Return the launch that a script's first command is, as typed for a shell but without its secrets."""
    words = next(iter(split_commands(script)), [])
    safe, raw = redact_argv([word.text for word in words]), [script[word.start : word.end] for word in words]
    if launch := parse_command(safe):
        typed = [
            text if cleaned == word.text else quote(cleaned, expansions(text))
            for word, cleaned, text in zip(words, safe, raw, strict=True)
        ]
        launch.typed = " ".join(typed) + redact_secrets("".join(_OUTPUT.findall(script[words[-1].end :])))
    return launch


def parse_container(words: list[str]) -> Launch | None:
    """Return the launch of a container's command and arguments. Its variables become the shell's."""
    typed = []
    for word in words:
        text, live = _POD_VARIABLE.sub(r"${\1}", word), {f"${{{name}}}" for name in _POD_VARIABLE.findall(word)}
        # In a script, the container's own shell expands the others.
        typed.append(quote(text, live | expansions(text) if re.fullmatch(r"[^\s`(]*", text) else live))
    return parse_script(" ".join(typed))


def version_of_image(image: str) -> str | None:
    """Return vLLM's version. LMCache's image has the same name, and LMCache's version as its tag."""
    tag = re.search(r"(?<!lmcache/)vllm-openai:v([0-9][\w.]{0,40})", image)
    return tag[1] if tag else None


def container_command(command: list[str], args: list[str]) -> ContainerCommand:
    """Return a Kubernetes container's words without their secrets."""
    words = redact_argv([*command, *args])
    return ContainerCommand(words[: len(command)], words[len(command) :])


def with_changes(launch: Launch, changes: list[Change]) -> Launch:
    """The launch as it would be after these changes."""
    flags, resolved, env = dict(launch.flags), dict(launch.resolved), dict(launch.env)
    for change in (change for change in changes if not change.name.startswith("action:")):
        values, name = (env, change.name[4:]) if change.name.startswith("env:") else (flags, canonical(change.name))
        for replaced in [each for each in values if replaces(change, each)]:
            del values[replaced]
        if change.to is not None:
            values[name] = value_text(change.to)
        resolved = {flag: value for flag, value in resolved.items() if not _outdates(launch, name, flag)}
    return replace(launch, flags=flags, resolved=resolved, env=env)


def replaces(change: Change, name: str) -> bool:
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


def _has_loose_variable(found: Invocation) -> bool:
    read = {word for argument in read_arguments(found.arguments) for word in argument.words}
    return any(
        word.text.startswith(("$@", "$*", "${@")) or (word.text.startswith("$") and word not in read)
        for word in found.arguments
    )
