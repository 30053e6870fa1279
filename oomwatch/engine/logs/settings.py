"""The lines in which vLLM prints its arguments and its configuration, as Python reprs."""

import ast
import json
import re
import warnings
from collections.abc import Iterator

from oomwatch.engine.flag_table import LISTS
from oomwatch.engine.flags import canonical, effective
from oomwatch.engine.redaction import is_secret_name, redact_secrets
from oomwatch.engine.releases import Span
from oomwatch.engine.version import NEWEST, parse_version
from oomwatch.records.launch import REDACTED, UNREADABLE, Launch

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
_DRAFT = re.compile(r"speculative_config=SpeculativeConfig\(")
_ENUM = re.compile(r"<\w+\.\w+: (.*)>")
_ADAPTER = re.compile(r"(?:LoRAModule|PromptAdapter)Path\(name='([^' ]+)', (?:local_)?path='([^' ]+)'[^()]*\)")
_NOT_FLAGS = ("model_tag", "model", "subparser", "dispatch_function")
_JSON_LISTS = ("allowed_origins", "allowed_methods", "allowed_headers")
# Releases up to 0.8.5 print every argument. These are their parsers' defaults, besides None, False, 'auto' and empty.
_DEFAULTS = """
allowed_headers=["*"] allowed_methods=["*"] allowed_origins=["*"] cpu_offload_gb=0 data_parallel_size=1
gpu_memory_utilization=0.9 long_prefill_token_threshold=0 lora_extra_vocab_size=256 max_logprobs=20
max_long_partial_prefills=1 max_num_partial_prefills=1 max_prompt_adapter_token=0 max_prompt_adapters=1
max_seq_len_to_capture=8192 num_lookahead_slots=0 num_scheduler_steps=1 pipeline_parallel_size=1 port=8000
prefix_caching_hash_algo=builtin response_role=assistant scheduler_cls=vllm.core.scheduler.Scheduler
scheduler_cls=vllm.v1.core.sched.scheduler.Scheduler scheduler_delay_factor=0.0 scheduling_policy=fcfs
spec_decoding_acceptance_method=rejection_sampler ssl_cert_reqs=0 swap_space=4 tensor_parallel_size=1
tokenizer_pool_size=0 tokenizer_pool_type=ray use_tqdm_on_load=true uvicorn_log_level=info
"""
# Values that are the default only in these releases, and the user's choice in the others.
_DEFAULT_IN = {
    "block_size=16": Span(before=(0, 6, 5)),
    "max_num_seqs=256": Span(before=(0, 6, 5)),
    "seed=0": Span(before=(0, 8, 0)),
    "generation_config=auto": Span((0, 8, 0)),
    "guided_decoding_backend=outlines": Span(before=(0, 6, 5)),
    "guided_decoding_backend=xgrammar": Span((0, 6, 5), (0, 8, 4)),
    "guided_decoding_backend=auto": Span((0, 8, 4)),
    "use_v2_block_manager=true": Span((0, 6, 3)),
    "multi_step_stream_outputs=true": Span((0, 6, 3)),
    "multi_step_stream_outputs=false": Span(before=(0, 6, 3)),
    "enable_prefix_caching=false": Span(before=(0, 6, 5)),
}
# Switches for which False is the user's choice.
_OPTIONAL_SWITCHES = ("enable_chunked_prefill", "use_tqdm_on_load")
_CONFIG_NAMES = """
max_seq_len chunked_prefill_enabled dtype tensor_parallel_size pipeline_parallel_size data_parallel_size quantization
enforce_eager kv_cache_dtype enable_prefix_caching enable_chunked_prefill decode_context_parallel_size
"""
_RENAMED = {"max_seq_len": "max_model_len", "chunked_prefill_enabled": "enable_chunked_prefill"}
_RENAMED |= {"draft_model": "model", "num_spec_tokens": "num_speculative_tokens"}


def read_arguments(text: str, launch: Launch) -> bool:
    """`non-default args: {...}`, or the `Namespace(...)` of every argument that older releases print."""
    match = _ARGUMENTS.search(text, 0, 400)
    if not match:
        return False
    values, whole = _values(text[match.end() :])
    if "Namespace" in match[0]:
        if not {"gpu_memory_utilization", "tensor_parallel_size", "model_tag"} & values.keys():
            return False
        launch.resolved |= {canonical(k): values[k] for k in ("gpu_memory_utilization", "max_num_seqs") if k in values}
        values = _without_defaults(values, launch)
    else:
        # `LLM()` turns the stats off, and its model is added last (`log_non_default_args`).
        like_a_call = "disable_log_stats" in values or list(values)[1:][-1:] == ["model"]
        launch.embedded = like_a_call and not {"model_tag", "host", "port"} & values.keys()
    launch.model = values.get("model_tag") or values.get("model") or launch.model
    _set_flags(launch, values)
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
    for name in _CONFIG_NAMES.split():
        if values.get(name, UNREADABLE) != UNREADABLE:
            launch.resolved[canonical(_RENAMED.get(name, name))] = values[name].removeprefix("torch.")
    if (draft := _DRAFT.search(text, 0, _MAX_CHARACTERS)) and not effective(launch, "--speculative-config"):
        # A model that drafts with its own layers names itself here.
        own = {_RENAMED.get(k, k): v for k, v in _values(text[draft.end() :])[0].items() if v != launch.model}
        launch.resolved["--speculative-config"] = json.dumps(
            {k: int(v) if v.isdecimal() else v for k, v in own.items()}
        )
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
    launch.embedded |= bool(match and match[0] == "LLM(")
    _set_flags(launch, {name: value for name, value in values.items() if canonical(name) not in launch.flags})
    return bool(values)


def _without_defaults(values: dict[str, str], launch: Launch) -> dict[str, str]:
    defaults, version = _DEFAULTS.split(), parse_version(launch.version) or NEWEST
    # With LoRA on, these two size its slots, so they are shown even at their defaults.
    if values.get("enable_lora") != "true":
        defaults += ["max_loras=1", "max_lora_rank=16"]

    def is_default(name: str, value: str) -> bool:
        if span := _DEFAULT_IN.get(f"{name}={value}"):
            return version in span
        return f"{name}={value}" in defaults or (value in ("false", "auto", "{}") and name not in _OPTIONAL_SWITCHES)

    return {name: value for name, value in values.items() if not is_default(name, value)}


def _set_flags(launch: Launch, values: dict[str, str]) -> None:
    for name, value in values.items():
        if name not in _NOT_FLAGS and len(launch.flags) < _MAX_FLAGS:
            launch.flags[canonical(name)] = value


def _values(text: str, literals_only: bool = False) -> tuple[dict[str, str], bool]:
    """Each value as it would be typed, and whether the closing bracket was reached."""
    values, whole = {}, False
    for item, whole in _items(text[:_MAX_CHARACTERS]):  # noqa: B007
        pair = _PAIR.match(item)
        value = pair and _as_typed(pair[1], pair[2].strip(), literals_only)
        if pair and value and not (literals_only and value == UNREADABLE):
            is_secret = is_secret_name(pair[1]) and value not in ("true", "false", "0")
            values[pair[1]] = REDACTED if is_secret else redact_secrets(value)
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


def _as_typed(name: str, text: str, literals_only: bool) -> str:
    """The value as it would be typed; empty for None."""
    text = _ADAPTER.sub(r"'\1=\2'", enum[1] if (enum := _ENUM.fullmatch(text)) else text)
    if len(text) > _MAX_VALUE_CHARACTERS:
        return UNREADABLE
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            value = _connector(text) if text.startswith("KVTransferConfig(") else ast.literal_eval(text)
        if isinstance(value, list) and name not in _JSON_LISTS and all(isinstance(item, str | int) for item in value):
            joined = " ".join(map(str, value))
            splits_again = len(joined.split()) == len(value) if canonical(name) in LISTS else len(value) < 2
            return joined if splits_again else UNREADABLE
        if isinstance(value, str):
            return value.encode("utf-8", "replace").decode()
        return "" if value is None else json.dumps(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text if not literals_only and _WORD.fullmatch(text) else UNREADABLE


def _connector(text: str) -> dict[str | None, object]:
    """Return the JSON that gives this `KVTransferConfig(...)`. vLLM makes up the engine's id anew at each start."""
    call = ast.parse(re.sub(r"engine_id='[0-9a-f-]{36}', ", "", text), mode="eval").body
    values = {each.arg: ast.literal_eval(each.value) for each in getattr(call, "keywords", [])}
    return {key: value for key, value in values.items() if value is not None}
