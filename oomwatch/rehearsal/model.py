"""The config of the command's model. Where it can't be read, vLLM will say why."""

import contextlib
from typing import Any

from oomwatch.engine.model_config import read_shape
from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch
from oomwatch.records.shape import ModelShape
from oomwatch.sources.model_files import HUB_NAME, ModelFiles, local_folder, read_json


def model_config(launch: Launch) -> dict[str, Any]:
    # The library reads its variables when it is imported, and the command may set some.
    from oomwatch.sources.hub import HubFiles, is_offline

    model, revision = launch.flags.get("--hf-config-path") or launch.model or "", launch.flags.get("--revision")
    with contextlib.suppress(UserError):
        files: ModelFiles | None = local_folder(model, revision)
        files = files or (HubFiles(model, revision) if HUB_NAME.fullmatch(model) and not is_offline() else None)
        return (files and read_json(files, "config.json")) or {}
    return {}


def model_shape(launch: Launch) -> ModelShape | None:
    with contextlib.suppress(UserError):
        return read_shape(model_config(launch))
    return None
