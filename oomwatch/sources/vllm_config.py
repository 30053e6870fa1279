"""The YAML file that `vllm serve --config` takes."""

from dataclasses import replace
from pathlib import Path

import yaml

from oomwatch.engine.arguments import value_text
from oomwatch.engine.flags import canonical
from oomwatch.engine.redaction import redact_argv
from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch
from oomwatch.sources.model_files import Folder

MAX_BYTES = 2**20
# A few dozen nested aliases expand to gigabytes.
MAX_ALIASES = 8


def with_config_file(launch: Launch) -> Launch:
    """The launch with its file's flags. The command line wins over the file."""
    path = launch.flags.get("--config")
    if path is None:
        return launch
    flags = _read_flags(Path(path).expanduser())
    model = flags.pop("--model", None)
    return replace(launch, model=launch.model or model, flags=flags | launch.flags, flags_complete=True)


def _read_flags(path: Path) -> dict[str, str]:
    data = Folder(path.parent).read(path.name, 0, MAX_BYTES + 1)
    if data is None:
        raise UserError(f"there is no config file {path}")
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} is larger than 1 MiB, so it is no vLLM config")
    try:
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(data, yaml.SafeLoader)) > MAX_ALIASES:
            raise UserError(f"{path} has more than {MAX_ALIASES} aliases")
        values = yaml.safe_load(data)
        if not isinstance(values, dict):
            raise UserError(f"{path} holds no `flag: value` lines")
        return dict(_flag(str(key), value) for key, value in values.items() if value not in (None, []))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
        raise UserError(f"{path}{f', line {mark.line + 1},' if mark else ''} is not YAML: {problem[:120]}") from None


def _flag(key: str, value: object) -> tuple[str, str]:
    flag = canonical(key)
    if flag.startswith("--no-") and value is True:
        flag, value = f"--{flag[5:]}", False
    return flag, redact_argv([flag, value_text(value)])[1]
