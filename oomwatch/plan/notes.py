"""What the plan assumed or couldn't model, and flags that don't do for memory what they are said to."""

from oomwatch.advice.refusals import is_unknown_flag
from oomwatch.engine.flag_table import INVENTED, LIFETIMES
from oomwatch.engine.placement import pipeline_parallel
from oomwatch.engine.releases import MEASURED
from oomwatch.engine.version import NEWEST, format_version
from oomwatch.engine.weights import NEEDS_CHECKPOINT, takes_media
from oomwatch.memory.activations import first_start_bytes
from oomwatch.memory.model import MemoryModel
from oomwatch.memory.parts import has_unknown_method
from oomwatch.memory.setup import Setup
from oomwatch.records.units import GIB, MIB, format_bytes

_WORTH_A_NOTE_BYTES = 128 * MIB
_NO_GPU_MEMORY = {
    "--swap-space": "is host RAM; it frees no GPU memory",
    "--kv-offloading-size": "is host RAM; it frees no GPU memory, and no longer request fits",
    "--disable-log-requests": "does nothing for GPU memory",
    "--disable-log-stats": "does nothing for GPU memory, and removes the metrics that show KV pressure",
    "--enable-prefix-caching": "leaves the pool's size as it is, on or off",
    "--block-size": "leaves the pool's size as it is; it only trims each request's last block",
}
_NOT_MODELLED = ("--kv-transfer-config", "--offload-group-size", "--prefill-context-parallel-size", "--enable-eplb")


def flag_notes(setup: Setup) -> list[str]:
    flags = setup.launch.flags
    notes = [f"{flag} {text}." for flag, text in _NO_GPU_MEMORY.items() if flag in flags]
    strange = [flag for flag in flags if flag not in LIFETIMES and flag not in (*INVENTED, *setup.accepted_flags)]
    if unread := [flag[:80] for flag in strange if not is_unknown_flag(setup, flag)][:10]:
        notes.append(
            f"Left out of the plan, as no full flag of vLLM up to {format_version(NEWEST)}: {', '.join(unread)}."
        )
    if any("VLLM_USE_CPU_OFFLOAD=" in word for word in setup.launch.argv or []):
        notes.append("VLLM_USE_CPU_OFFLOAD exists in no release; the flag is --cpu-offload-gb.")
    if any(word.startswith("--config=") for word in setup.launch.argv or []):
        notes.append("vLLM ignores --config=FILE. This plan holds only if you write --config FILE.")
    if setup.rules.pinned and "--gpu-memory-utilization" in flags:
        still = ", but that share must still be free at start-up" if setup.rules.free_check else ""
        notes.append(f"With a pinned pool, --gpu-memory-utilization sizes nothing{still}.")
    if flags.get("--kv-cache-dtype", "").startswith("fp8") and not setup.rules.pinned:
        notes.append("--kv-cache-dtype fp8 frees no memory: the pool keeps its size and holds twice the tokens.")
    if flags.get("--enable-chunked-prefill") == "true" and not setup.is_v0:
        notes.append("--enable-chunked-prefill is already the default.")
    return notes + [f"The memory that {flag} takes or frees isn't modelled." for flag in _NOT_MODELLED if flag in flags]


def model_notes(model: MemoryModel) -> list[str]:
    setup, parts = model.setup, model.tightest.parts
    shape, method = setup.shape, setup.launch.flags.get("--quantization", "")
    notes = [*(() if shape.checkpoint or parts.weights.measured else shape.weight_doubts), *shape.cache_doubts]
    if NEEDS_CHECKPOINT.fullmatch(method) and shape.quantization is None and shape.checkpoint is None:
        notes.append(f"--quantization {method} needs a checkpoint in that format; it was counted as one, with 4 bits.")
    if has_unknown_method(setup):
        notes.append(f"--quantization {method[:40]} isn't modelled; the weights were counted as unquantized.")
    notes += _compilation_notes(model)
    if setup.fits_length_itself:
        notes.append(f"vLLM will settle on a --max-model-len of about {model.max_model_len:,}.")
    if pipeline_parallel(setup.launch) > 1:
        notes.append("The ledger is that of the pipeline stage with the fewest KV blocks; vLLM logs the first stage's.")
    if parts.activation.measured or model.tightest.pool.measured or setup.total_bytes is None:
        return notes
    if takes_media(shape, setup.launch):
        notes.append(
            "The encoder's peak depends on the largest picture or video allowed, which config.json doesn't say."
        )
    if setup.speculation and "ngram" not in setup.speculation:
        notes.append("The draft's weights and cache are counted from its shape, and were never compared with a server.")
    if parts.unattributed.size and not model.precedents:
        notes.append("Unattributed: gaps in PyTorch's allocator, as gpt-oss-20b had on H100s.")
    if not parts.weights.measured and (setup.version[:2] != MEASURED[:2] or not _like_an_h100(setup)):
        notes.append(
            f"The estimates were checked against vLLM {format_version(MEASURED)} on H100s. Here they follow vLLM's"
            " source, so the range is wider; `plan --from LOG` starts from a real start's figures instead."
        )
    return notes


def _compilation_notes(model: MemoryModel) -> list[str]:
    setup, rank = model.setup, model.tightest
    size = first_start_bytes(setup, rank.layers)
    if size < _WORTH_A_NOTE_BYTES or setup.rules.pinned:
        return []
    cost = f"about {format_bytes(size)}"
    if model.precedents or rank.parts.weights.measured:
        return [f"A start that compiles, as the first with new flags may, has {cost} less pool than one that doesn't."]
    return [f"A first start, which compiles, gets {cost} less pool than this. The verdict allows for that."]


def _like_an_h100(setup: Setup) -> bool:
    return setup.large_gpu and (setup.total_bytes or 0) < 160 * GIB
