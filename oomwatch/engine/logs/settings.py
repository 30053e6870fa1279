"""The lines in which vLLM prints its arguments and its configuration, as Python reprs."""

import ast
import json
import re
import warnings
from collections.abc import Iterator

from oomwatch.engine.flags import canonical
from oomwatch.engine.redaction import REDACTED, is_secret_name, redact
from oomwatch.records.launch import Launch

_MAX_CHARACTERS = 40_000
_MAX_VALUE_CHARACTERS = 1000
_MAX_FLAGS = 200
_TOKEN = re.compile(r"""'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\](){},]""")
_PAIR = re.compile(r"""\s*['"]?([a-z_][a-z0-9_]{0,80})['"]?\s*[:=]\s*(.*)""", re.S)
_WORD = re.compile(r"[\w./+-]+")
_ARGUMENTS = re.compile(r"non-default args: \{|args: Namespace\(")
_CONFIG = re.compile(r"(?:an? |for )(?:(V[01]) )?LLM engine (?:\(v([^()\s]{1,60})\) )?with config: ")
_CALL = re.compile(r"\b(?:LLM|EngineArgs|AsyncEngineArgs)\(")
_CAPTURE_SIZE = re.compile(r"""max_(?:cudagraph_)?capture_size['"]: ?(\d{1,6})\b""")
_NOT_FLAGS = ("model_tag", "model", "subparser", "dispatch_function")
# Of a full list of arguments, those that bear on memory, each with the value that it has when nobody set it.
_UNSET = {
    **dict.fromkeys(
        [
            "max_model_len",
            "max_num_batched_tokens",
            "quantization",
            "num_gpu_blocks_override",
            "enable_chunked_prefill",
            "enable_prefix_caching",
            "limit_mm_per_prompt",
            "mm_processor_kwargs",
            "speculative_model",
            "speculative_config",
            "num_speculative_tokens",
            "distributed_executor_backend",
            "kv_transfer_config",
            "served_model_name",
            "host",
            "api_key",
        ],
        "None",
    ),
    **dict.fromkeys(
        ["tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "num_scheduler_steps"], "1"
    ),
    **dict.fromkeys(["enforce_eager", "enable_lora", "enable_sleep_mode", "trust_remote_code"], "false"),
    "dtype": "auto",
    "kv_cache_dtype": "auto",
    "gpu_memory_utilization": "0.9",
    "max_num_seqs": "256",
    "swap_space": "4",
    "cpu_offload_gb": "0",
    "block_size": "16",
    "max_seq_len_to_capture": "8192",
    "port": "8000",
}
_CONFIG_NAMES = {
    "max_seq_len": "max_model_len",
    "chunked_prefill_enabled": "enable_chunked_prefill",
    **{
        name: name
        for name in [
            "dtype",
            "tensor_parallel_size",
            "pipeline_parallel_size",
            "data_parallel_size",
            "quantization",
            "enforce_eager",
            "kv_cache_dtype",
            "enable_prefix_caching",
            "enable_chunked_prefill",
            "decode_context_parallel_size",
        ]
    },
}


def read_arguments(text: str, launch: Launch) -> bool:
    """`non-default args: {...}`, or the `Namespace(...)` of every argument that older releases print."""
    match = _ARGUMENTS.search(text, 0, 400)
    if not match:
        return False
    values, whole = _values(text[match.end() :])
    if "Namespace" in match[0]:
        if not {"gpu_memory_utilization", "tensor_parallel_size", "model_tag"} & values.keys():
            return False
        known = {name: value for name, value in values.items() if name in _UNSET}
        launch.resolved.update(
            (canonical(name), known[name]) for name in ("gpu_memory_utilization", "max_num_seqs") if name in known
        )
        given = {name: value for name, value in known.items() if value != _UNSET[name]}
    else:
        given = values
    launch.model = values.get("model_tag") or values.get("model") or launch.model
    _set_flags(launch, given)
    launch.flags_complete |= whole
    return True


def read_config(text: str, launch: Launch) -> bool:
    """The engine's configuration, printed at its start and again in a crash dump."""
    match = _CONFIG.search(text, 0, 400)
    if not match:
        return False
    values, _ = _values(text[match.end() :])
    launch.engine = "V1" if match[1] == "V1" else "V0"
    launch.version = match[2] or launch.version
    launch.model = values.get("model") or launch.model
    for name, flag in _CONFIG_NAMES.items():
        if name in values:
            launch.resolved[canonical(flag)] = values[name].removeprefix("torch.")
    if size := _CAPTURE_SIZE.search(text, 0, _MAX_CHARACTERS):
        launch.resolved["--max-cudagraph-capture-size"] = size[1]
    if values.get("device_config") == "cpu":
        launch.platform = "cpu"
    elif values.get("device_config") == "cuda":
        launch.platform = launch.platform or "cuda"
    return True


def opens_call(text: str) -> bool:
    return _CALL.search(text, 0, 400) is not None


def read_call(text: str, launch: Launch) -> bool:
    """A script's `LLM(...)`, pasted or shown in a traceback. Only what it spells out is known."""
    match = _CALL.search(text, 0, 400)
    values = _values(text[match.end() :], literals_only=True)[0] if match else {}
    launch.model = launch.model or values.get("model")
    _set_flags(launch, {name: value for name, value in values.items() if canonical(name) not in launch.flags})
    return bool(values)


def _set_flags(launch: Launch, values: dict[str, str]) -> None:
    for name, value in values.items():
        if name not in _NOT_FLAGS and len(launch.flags) < _MAX_FLAGS:
            launch.flags[canonical(name)] = value


def _values(text: str, literals_only: bool = False) -> tuple[dict[str, str], bool]:
    """Each value as it would be typed, and whether the closing bracket was reached."""
    values, whole = {}, False
    for item, whole in _items(text[:_MAX_CHARACTERS]):  # noqa: B007
        pair = _PAIR.match(item)
        if pair and (value := _as_typed(pair[2].strip(), literals_only)) is not None:
            values[pair[1]] = REDACTED if is_secret_name(pair[1]) and value != "true" else redact(value)
    return values, whole


def _items(text: str) -> Iterator[tuple[str, bool]]:
    """The outermost items, each with whether it closes the list. One that the line's end cuts off is left out."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "[({") - (token[0] in "])}")
        if depth < 0 or (depth == 0 and token[0] == ","):
            yield text[start : token.start()], depth < 0
            start = token.end()
        if depth < 0:
            return


def _as_typed(text: str, literals_only: bool) -> str | None:
    if len(text) > _MAX_VALUE_CHARACTERS:
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            value = ast.literal_eval(text)
        if isinstance(value, list) and all(isinstance(item, str | int) for item in value):
            return " ".join(map(str, value)) or None
        if isinstance(value, str):
            return value.encode("utf-8", "replace").decode() or None
        return None if value is None else json.dumps(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text if not literals_only and _WORD.fullmatch(text) else None
