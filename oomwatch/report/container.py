"""A fix as the lines to paste into a Kubernetes manifest."""

import json

from oomwatch.records.launch import REDACTED, ContainerCommand


def container_yaml(container: ContainerCommand) -> list[str]:
    """Return lines of printable YAML. Every value is quoted, because Kubernetes refuses a number among the args."""
    lines = ["# On Kubernetes, in vLLM's container:"]
    for key, words in (("command", container.command), ("args", container.args)):
        if any(map(_is_script, words or [])):
            lines += [f"{key}:", *(line for word in words or [] for line in _item(word))]
        elif words is not None:
            lines.append(f"{key}: {json.dumps(words)}")
    if added := {name: value for name, value in container.env.items() if value is not None}:
        lines.append("env:  # beside the variables that it has")
        lines += [f"  - {{name: {json.dumps(name)}, value: {json.dumps(value)}}}" for name, value in added.items()]
    lines += [f"# Remove {json.dumps(name)} from env." for name, value in container.env.items() if value is None]
    if container.gpus:
        lines.append(f"# Raise nvidia.com/gpu under resources to {container.gpus}.")
    if any(REDACTED in line for line in lines):
        lines.append(f"# Put your own secret back in place of {REDACTED}.")
    return lines


def _is_script(word: str) -> bool:
    """Return whether it has several lines, which a block of YAML can hold as they are."""
    plain = word.replace("\n", "").isprintable() and not word[:1].isspace()
    return plain and "\n" in word.rstrip("\n") and not word.endswith("\n\n")


def _item(word: str) -> list[str]:
    if not _is_script(word):
        return [f"  - {json.dumps(word)}"]
    return ["  - |" if word.endswith("\n") else "  - |-", *(f"    {line}" for line in word.splitlines())]
