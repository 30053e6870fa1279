"""Commands that vLLM turns down whatever the memory, and values that make no sense."""

import difflib
import re
from dataclasses import dataclass

from oomwatch.engine.flag_table import ALIASES, LIFETIMES, SWITCHES
from oomwatch.engine.flags import effective_bool, flag_exists, parse_float, parse_int, parse_mapping
from oomwatch.engine.placement import CLUSTER_FLAGS, EXECUTOR, gpu_count, pipeline_parallel
from oomwatch.engine.support import refuses_dtype
from oomwatch.engine.version import NEWEST, format_version
from oomwatch.engine.weights import NEEDS_CHECKPOINT
from oomwatch.memory.setup import Setup
from oomwatch.records.errors import UserError
from oomwatch.records.incident import Change, Fix
from oomwatch.records.launch import UNREADABLE, Launch

# Each count's greatest value that can be meant.
_COUNTS = {
    "--tensor-parallel-size": 2**10,
    "--pipeline-parallel-size": 2**10,
    "--data-parallel-size": 2**12,
    "--max-model-len": 2**30,
    "--max-num-seqs": 2**20,
    "--max-num-batched-tokens": 2**30,
    "--block-size": 2**16,
    "--kv-cache-memory-bytes": 2**44,
    "--num-gpu-blocks-override": 2**32,
    "--max-loras": 2**12,
    "--max-lora-rank": 2**12,
}
_CHOICES = {"--dtype": ("auto", "half", "float16", "bfloat16", "float", "float32")}
_CACHE_DTYPE = re.compile(r"auto|b?float16|fp8(_\w+)?|(nv|mx)fp4\w*|int[48]_\w+|([a-z]+quant|octave)_\w+")
# Widths and nicknames, which are often tried as methods.
_NO_METHOD = re.compile(r"int[48]|[48]-?bits?|nf4|bnb|w[0-9]+a[0-9]+|b?fp?(loat)?16|true", re.IGNORECASE)
_FORMAT = re.compile(r"awq|gptq|compressed-tensors|fp8$")
_MOST_REFUSALS = 8
_MAPPINGS = ("--speculative-config", "--hf-overrides", "--rope-scaling")


@dataclass(frozen=True, slots=True)
class Refusal:
    summary: str
    fix: Fix


def check_values(launch: Launch) -> None:
    """Raises UserError for the first value of a memory flag that can't be read."""
    for flag, text in launch.flags.items():
        wanted = None if text in ("None", UNREADABLE) else _wanted(flag, text)
        if wanted:
            raise UserError(f"{flag} needs {wanted}" + ("" if text == "true" else f", not {text[:40]!r}"))


def _wanted(flag: str, text: str) -> str | None:
    if flag == "--max-model-len" and text.lower() in ("-1", "auto"):
        return None
    if flag in _COUNTS and not 0 < (parse_int(text) or 0) <= _COUNTS[flag]:
        return f"a whole number from 1 to {_COUNTS[flag]:,}"
    if flag == "--gpu-memory-utilization" and not 0 < (parse_float(text) or 0) <= 1:
        return "a share above 0 and at most 1"
    if flag == "--cpu-offload-gb" and ((size := parse_float(text)) is None or size < 0):
        return "a number of GiB"
    if flag in _CHOICES and text.removeprefix("torch.") not in _CHOICES[flag]:
        return f"one of {', '.join(_CHOICES[flag])}"
    if flag == "--kv-cache-dtype" and not _CACHE_DTYPE.fullmatch(text):
        return "a type such as auto, fp8 or fp8_e5m2"
    if flag == "--quantization" and _NO_METHOD.fullmatch(text):
        return "a method such as fp8, awq or gptq"
    if flag in _MAPPINGS and not parse_mapping(text) and text.replace(" ", "") != "{}":
        return "a JSON object"
    return None


def find_refusals(setup: Setup) -> list[Refusal]:
    missing = [flag for flag in setup.launch.flags if _is_missing(setup, flag)]
    found: list[Refusal | None] = [_missing_flag(setup, flag) for flag in missing[:_MOST_REFUSALS]]
    found += [_too_few_gpus(setup) or _uneven_heads(setup), _too_long(setup), _unchunked(setup), _not_quantized(setup)]
    found += [_other_format(setup), _later_alias(setup), _refused_dtype(setup)]
    return [refusal for refusal in found if refusal]


def is_unknown_flag(setup: Setup, flag: str) -> bool:
    """Not where a later release may have added it, or where it may be an abbreviation."""
    return setup.version[:2] <= NEWEST[:2] and not any(known.startswith(flag) for known in LIFETIMES)


def _is_missing(setup: Setup, flag: str) -> bool:
    # A log that shows a flag in effect outranks the table.
    exists = flag in setup.accepted_flags or flag_exists(flag, setup.version)
    return is_unknown_flag(setup, flag) if exists is None else not exists


def _missing_flag(setup: Setup, flag: str) -> Refusal:
    value, name = setup.launch.flags[flag], flag[:80]
    changes, summary = [Change(flag, value, None, "unset")], f"vLLM {format_version(setup.version)} has no flag {name}."
    present = [known for known in LIFETIMES if flag not in LIFETIMES and flag_exists(known, setup.version)]
    for meant in difflib.get_close_matches(name, present, 1, 0.85):
        summary += f" Did you mean {meant}?"
        if not _wanted(meant, value) and (meant in SWITCHES) == (value in ("true", "false")):
            changes.append(Change(meant, None, value, "set"))
    return Refusal(summary, Fix(changes, f"vLLM stops at {name}", ""))


def _later_alias(setup: Setup) -> Refusal | None:
    """A launch holds each flag under its first name, so only the typed words show a second one."""
    typed = {word.partition("=")[0].replace("_", "-") for word in setup.launch.argv or []}
    for alias in sorted(typed & ALIASES.keys() & LIFETIMES.keys()):
        if flag_exists(alias, setup.version) is False:
            summary = f"vLLM {format_version(setup.version)} has no flag {alias}: write {ALIASES[alias]} instead."
            return Refusal(summary, Fix([], "", ""))
    return None


def _refused_dtype(setup: Setup) -> Refusal | None:
    if not refuses_dtype(setup.launch, setup.gpu, setup.shape):
        return None
    dtype = setup.launch.flags["--dtype"]
    fix = Fix([Change("--dtype", dtype, None, "unset")], "vLLM then picks a type that works", "")
    return Refusal(f"vLLM doesn't run this model in {dtype} on this GPU.", fix)


def _too_few_gpus(setup: Setup) -> Refusal | None:
    flags, needed = setup.launch.flags, gpu_count(setup.launch)
    several_machines = any(flag in flags for flag in CLUSTER_FLAGS) or flags.get(EXECUTOR) == "ray"
    if setup.visible_gpus is None or needed <= setup.visible_gpus or several_machines:
        return None
    if setup.unused_nodes:
        summary = f"The command needs {needed} GPUs and sees {setup.visible_gpus}. To use those of its other pods, vLLM"
        ray = [Change(EXECUTOR, flags.get(EXECUTOR), "ray", "set")] * (setup.unused_nodes == "ray")
        how = f"{EXECUTOR} ray" if ray else "--nnodes, --node-rank and --master-addr on each pod"
        return Refusal(f"{summary} needs {how}.", Fix(ray, "vLLM then puts its workers on every node", ""))
    sizes = {flag: parse_int(flags.get(flag)) or 1 for flag in _COUNTS if flag.endswith("-parallel-size")}
    changes = [Change(flag, size, 1, "down") for flag, size in sizes.items() if size > 1]
    remedy = (
        "to keep them all, raise nvidia.com/gpu" if setup.launch.container else "for another machine, give --gpu-memory"
    )
    summary = f"The command needs {needed} GPUs and sees {setup.visible_gpus}; {remedy}."
    return Refusal(summary, Fix(changes, "runs on one GPU", ""))


def _uneven_heads(setup: Setup) -> Refusal | None:
    shape, tensor = setup.shape, setup.tensor
    if setup.heads_divide(tensor):
        return None
    ranks = max(ranks for ranks in range(1, tensor) if tensor % ranks == 0 and setup.heads_divide(ranks))
    stages = pipeline_parallel(setup.launch)
    changes = [
        Change("--tensor-parallel-size", tensor, ranks, "down"),
        Change("--pipeline-parallel-size", stages, stages * tensor // ranks, "up"),
    ]
    summary = f"{shape.attention_heads} attention heads and {shape.kv_heads} KV heads don't divide among {tensor} GPUs."
    return Refusal(
        summary, Fix(changes, "splits by layers instead, over the same GPUs", "a single request is no faster")
    )


def _too_long(setup: Setup) -> Refusal | None:
    limit, length = setup.model_limit, setup.max_model_len
    if not limit or length <= limit or setup.launch.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == "1":
        return None
    if "--max-model-len" in setup.launch.resolved:
        return None
    fix = Fix(
        [Change("--max-model-len", length, limit, "down")], "the model's own limit", "longer requests are refused"
    )
    return Refusal(f"--max-model-len {length:,} exceeds the {limit:,} positions in the model's config.", fix)


def _unchunked(setup: Setup) -> Refusal | None:
    tokens, length = setup.batched_tokens, setup.max_model_len
    if tokens < length and effective_bool(setup.settled, "--enable-chunked-prefill") is False:
        fix = Fix([Change("--enable-chunked-prefill", False, True, "set")], "splits long prompts over steps", "")
        return Refusal(f"Without chunked prefill, a batch of {tokens:,} tokens can't hold a prompt of {length:,}.", fix)
    if tokens < setup.sequences:
        fix = Fix(
            [Change("--max-num-seqs", setup.sequences, tokens, "down")], "a token for each", "fewer requests at once"
        )
        return Refusal(f"A batch of {tokens:,} tokens can't hold {setup.sequences:,} sequences.", fix)
    return None


def _not_quantized(setup: Setup) -> Refusal | None:
    method, shape = setup.launch.flags.get("--quantization", ""), setup.shape
    if not NEEDS_CHECKPOINT.fullmatch(method) or shape.checkpoint is None or shape.checkpoint.layers.packed_bytes:
        return None
    fix = Fix(
        [Change("--quantization", method, None, "unset")], "for 4-bit weights, serve a checkpoint that has them", ""
    )
    return Refusal(f"--quantization {method} only describes a checkpoint, and this one isn't quantized.", fix)


def _other_format(setup: Setup) -> Refusal | None:
    method, stored = setup.launch.flags.get("--quantization", ""), setup.shape.quantization
    asked, found = _FORMAT.match(method), _FORMAT.match(stored.method if stored else "")
    if not asked or not found or asked[0] == found[0]:
        return None
    fix = Fix([Change("--quantization", method, None, "unset")], "vLLM reads the format from the checkpoint", "")
    return Refusal(f"--quantization {method[:40]} contradicts the checkpoint, which is in {found[0]}.", fix)
