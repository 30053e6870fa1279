"""A model's shape from its config.json and safetensors headers, here or on the Hub. Weights are never read."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from oomwatch.engine.checkpoint import summarize
from oomwatch.engine.flags import effective, effective_mapping
from oomwatch.engine.model_config import read_shape
from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch
from oomwatch.records.shape import Checkpoint, ModelShape
from oomwatch.sources.hub import HubFiles, is_offline
from oomwatch.sources.model_files import HUB_NAME, Folder, ModelFiles, local_folder, read_json

MAX_SHARDS = 1024
MAX_HEADER_BYTES = 100 * 2**20
_FIRST_READ_BYTES, _PARALLEL_READS = 2**16, 8
# Older checkpoints keep their quantization beside config.json.
_QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


def read_model(model: str, launch: Launch) -> tuple[ModelShape, list[str]]:
    """The shape, with the launch's overrides of the config, and notes on what couldn't be read."""
    places = _places(model, launch)
    config = read_json(places[0], "config.json")
    if config is None:
        raise UserError(f"there is no {places[0].describe('config.json')}")
    _override(config, effective_mapping(launch, "--hf-overrides"))
    if scaling := effective_mapping(launch, "--rope-scaling"):
        config["rope_scaling"] = scaling
    shape = _shape(config, places[0])
    for files in places:
        try:
            checkpoint = _read_checkpoint(files, shape.layers)
            if checkpoint and checkpoint.layers.packed_bytes and shape.quantization is None:
                shape = _shape(config | _separate_quantization(files), files)
        except UserError as error:
            return shape, [f"The weights were counted from the model's shape: {error}."]
        if checkpoint:
            return replace(shape, checkpoint=checkpoint), []
    return shape, []


def _places(model: str, launch: Launch) -> list[ModelFiles]:
    """A cached model may lack its weights, whose headers the Hub then supplies."""
    if model.lower().endswith(".gguf"):
        raise UserError("GGUF files can't be planned; give a model that has a config.json")
    revision = effective(launch, "--revision") if model == launch.model else None
    folder = local_folder(model, revision, effective(launch, "--download-dir")) or local_folder(model, revision)
    if folder and os.path.isdir(os.path.expanduser(model)):
        return [folder]
    if not HUB_NAME.fullmatch(model):
        raise UserError(f"{model[:200]!r} is neither a folder on this machine nor the name of a Hugging Face model")
    if is_offline() and folder is None:
        raise UserError(f"{model} is neither a folder nor a cached model, and HF_HUB_OFFLINE is set")
    return [*([folder] if folder else []), *([] if is_offline() else [HubFiles(model, revision)])]


def _shape(config: dict[str, Any], files: ModelFiles) -> ModelShape:
    try:
        return read_shape(config)
    except UserError as error:
        raise UserError(f"can't plan from {files.describe('config.json')}: {error}") from None


def _override(config: dict[str, Any], overrides: dict[str, Any]) -> None:
    for key, value in overrides.items():
        if key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict):
            config[key] = config[key] | value
        else:
            config[key] = value
    # The newer name of the same thing.
    if "rope_parameters" in overrides:
        config.pop("rope_scaling", None)


def _separate_quantization(files: ModelFiles) -> dict[str, Any]:
    for name, method in _QUANTIZATION_FILES.items():
        if values := read_json(files, name):
            nested = values.get("quantization")
            return {"quantization_config": {"quant_method": method} | (nested if isinstance(nested, dict) else values)}
    return {}


def _read_checkpoint(files: ModelFiles, layers: int) -> Checkpoint | None:
    """None unless every shard is there."""
    names = _shard_names(files)
    if len(names) > MAX_SHARDS:
        raise UserError(f"it has more than {MAX_SHARDS} shards")
    # A failure makes `map` cancel the reads that haven't begun.
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        headers = list(pool.map(lambda name: _read_header(files, name), names))
    found = [header for header in headers if header is not None]
    return summarize(found, layers) if found and len(found) == len(names) else None


def _shard_names(files: ModelFiles) -> list[str]:
    index = read_json(files, "model.safetensors.index.json", MAX_HEADER_BYTES) or {}
    shards = index.get("weight_map")
    if isinstance(shards, dict):
        names = sorted({str(name) for name in shards.values()})
        if any(name.startswith("/") or ".." in name.split("/") or not name.isprintable() for name in names):
            raise UserError("its index names a file outside the model")
        return names
    present = sorted(path.name for path in files.path.glob("*.safetensors")) if isinstance(files, Folder) else []
    # Without an index, nothing says whether several files are all of the shards.
    is_whole = len(present) == 1 and "-of-" not in present[0] and "adapter" not in present[0]
    return present if is_whole else ["model.safetensors"]


def _read_header(files: ModelFiles, name: str) -> dict[str, Any] | None:
    data = files.read(name, 0, _FIRST_READ_BYTES)
    if data is None:
        return None
    end = 8 + int.from_bytes(data[:8], "little")
    if len(data) < end <= MAX_HEADER_BYTES:
        data += files.read(name, len(data), end - len(data)) or b""
    try:
        header = json.loads(data[8:end]) if end <= len(data) else None
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise UserError(f"{files.describe(name)} has no safetensors header")
    return header
