"""A model's files on this machine: in a folder, or in the Hugging Face cache."""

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
    """The folder of that name, else the model's snapshot in the cache, if that has a config.json."""
    if os.path.isdir(os.path.expanduser(model)):
        return Folder(Path(os.path.expanduser(model)))
    revision = revision or "main"
    if not HUB_NAME.fullmatch(model) or ".." in revision or revision.startswith("/"):
        return None
    repository = Path(cache or _cache_folder()) / f"models--{model.replace('/', '--')}"
    commit = (Folder(repository / "refs").read(revision, 0, 100) or b"").decode(errors="replace").strip() or revision
    snapshot = repository / "snapshots" / commit
    return Folder(snapshot) if commit.isalnum() and os.path.isfile(snapshot / "config.json") else None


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


def hugging_face_home() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("HF_HOME") or f"{cache}/huggingface"))


def _cache_folder() -> Path:
    chosen = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(os.path.expanduser(chosen)) if chosen else hugging_face_home() / "hub"
