"""The YAML file that `vllm serve --config` takes."""

import os
from dataclasses import replace
from pathlib import Path

import yaml

from oomwatch.engine.arguments import value_text
from oomwatch.engine.bounded_yaml import load_yaml
from oomwatch.engine.flags import canonical
from oomwatch.engine.redaction import redact_argv
from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch
from oomwatch.sources.model_files import Folder

MAX_BYTES = 2**20


def with_config_file(launch: Launch, text: str | None = None) -> Launch:
    """The launch with its file's flags. The command line wins over the file. `text` stands in for the file."""
    if (name := launch.flags.get("--config")) is None:
        return launch
    given = read_flags(name) if text is None else _parse_flags(name, text)
    flags = {flag: redact_argv([flag, value])[1] for flag, value in given.items()}
    model = flags.pop("--model", None)
    return replace(launch, model=launch.model or model, flags=flags | launch.flags, flags_complete=True)


def read_flags(name: str) -> dict[str, str]:
    """The file's flags, with their secrets."""
    path = Path(os.path.expanduser(name))
    data = Folder(path.parent).read(path.name, 0, MAX_BYTES + 1)
    if data is None:
        raise UserError(f"there is no config file {path}")
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} is larger than 1 MiB, the limit for a vLLM config")
    return _parse_flags(str(path), data)


def _parse_flags(path: str, data: bytes | str) -> dict[str, str]:
    values = load_yaml(path, data, yaml.SafeLoader)
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no `flag: value` lines")
    try:
        return dict(_flag(str(key), value) for key, value in values.items() if value not in (None, []))
    except (ValueError, RecursionError):
        raise UserError(f"{path} is not YAML that vLLM takes: a value refers to itself, or is too long") from None


def _flag(key: str, value: object) -> tuple[str, str]:
    flag = canonical(key)
    if flag.startswith("--no-") and value is True:
        flag, value = f"--{flag[5:]}", False
    return flag, value_text(value)
