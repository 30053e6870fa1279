"""A model's files on this machine: in a folder, or in the cache of Hugging Face or ModelScope."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from oomwatch.engine.model_config import read_shape
from oomwatch.records.errors import UserError
from oomwatch.records.shape import ModelShape

MAX_CONFIG_BYTES = 16 * 2**20
HUB_NAME = re.compile(r"(?!.*(\.\.|--))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


class ModelFiles(Protocol):
    def read(self, name: str, start: int, length: int) -> bytes | None:
        """Up to `length` bytes of a file, or None if there is no such file. Raises UserError."""

    def describe(self, name: str) -> str: ...


@dataclass(frozen=True, slots=True)
class Folder:
    path: Path

    def read(self, name: str, start: int, length: int) -> bytes | None:
        try:
            # Opening a pipe would wait for ever.
            if not (self.path / name).is_file():
                return None
            with open(self.path / name, "rb") as file:
                file.seek(start)
                return file.read(length)
        except OSError as error:
            raise UserError(f"can't read {self.describe(name)}: {error.strerror}") from None

    def describe(self, name: str) -> str:
        return str(self.path / name)


def local_shape(model: str | None) -> ModelShape | None:
    """None where the model's config.json isn't at hand. Never uses the network, and never raises."""
    try:
        folder = local_folder(model) if model else None
        config = read_json(folder, "config.json") if folder else None
        return read_shape(config) if config else None
    except (UserError, OSError, ValueError, ArithmeticError, RecursionError):
        return None


def local_folder(model: str, revision: str | None = None, cache: str | None = None) -> Folder | None:
    """The folder of that name, else the model's copy in a cache, if that has a config.json."""
    if os.path.isdir(os.path.expanduser(model)):
        return Folder(Path(os.path.expanduser(model)))
    if not HUB_NAME.fullmatch(model) or (revision and (".." in revision or revision.startswith("/"))):
        return None
    usual, other = _hugging_face_copies(model, revision or "main", cache), _modelscope_copies(model, revision, cache)
    copies = other + usual if os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true") else usual + other
    return next((Folder(copy) for copy in copies if os.path.isfile(copy / "config.json")), None)


def read_json(files: ModelFiles, name: str, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any] | None:
    data = files.read(name, 0, limit + 1)
    if data is None:
        return None
    if len(data) > limit:
        raise UserError(f"{files.describe(name)} is larger than {limit // 2**20} MiB")
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{files.describe(name)} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"{files.describe(name)} holds no JSON object")
    return value


def _hugging_face_copies(model: str, revision: str, cache: str | None) -> list[Path]:
    """huggingface_hub has this look-up too, but importing it would cost the daemon 5 MiB."""
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    root = cache or os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    repository = Path(os.path.expanduser(root), f"models--{model.replace('/', '--')}")
    commit = (Folder(repository / "refs").read(revision, 0, 100) or b"").decode(errors="replace").strip() or revision
    return [repository / "snapshots" / commit] if commit.isalnum() else []


def _modelscope_copies(model: str, revision: str | None, cache: str | None) -> list[Path]:
    """The layouts that modelscope 1.40 knows. The older ones hold a single revision, and may spell a dot as ___."""
    root = Path(os.path.expanduser(cache or os.environ.get("MODELSCOPE_CACHE") or "~/.cache/modelscope"))
    names = (model.replace(".", "___"), model) if revision in (None, "master") else ()
    older = [root / folder / name for folder in ("hub/models", "models", "hub", "") for name in names]
    return [root / "models" / model.replace("/", "--") / "snapshots" / (revision or "master"), *older]
