"""What can be changed besides the pool's size. The model tells what each lever moves."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from oomwatch.engine import releases, support
from oomwatch.engine.flags import (
    effective,
    effective_bool,
    effective_float,
    effective_int,
    effective_mapping,
    flag_exists,
)
from oomwatch.engine.kv_cache import kv_element_bytes
from oomwatch.engine.placement import gpu_count, pipeline_parallel
from oomwatch.engine.weights import quantization_of, takes_media, weight_bytes
from oomwatch.memory.activations import PIXELS_IN_A_TOKEN
from oomwatch.memory.model import MemoryModel
from oomwatch.memory.overheads import largest_capture
from oomwatch.memory.setup import Setup
from oomwatch.records.incident import Change, Value
from oomwatch.records.units import GIB

UTILIZATION = "--gpu-memory-utilization"
CONTEXT = "--max-model-len"
SEQUENCES = "--max-num-seqs"
BATCH = "--max-num-batched-tokens"
CHUNKING = "--enable-chunked-prefill"
OFFLOAD = "--cpu-offload-gb"
FREE_GPU = "action:free_gpu"
SMALLER_WEIGHTS = "action:smaller_weights"
PROCESSOR = "--mm-processor-kwargs"
TENSOR, PIPELINE = "--tensor-parallel-size", "--pipeline-parallel-size"
_SHORTEST_CONTEXT, _SMALLEST_BATCH = 512, 128
_GPUS_IN_A_NODE = 8
_USUAL_LOGPROBS = 20
_NEIGHBOUR_WORTH_STOPPING_BYTES = GIB // 2
# Each halving below a lever's `comfortable` value costs this much more.
_CRAMPED_PRICE = 3
# Added to the price of more GPUs where it isn't known that they are there, and where they aren't.
_UNSEEN_GPUS_PRICE, _MISSING_GPUS_PRICE = 5, 50
_IDLE_GPUS_PRICE = 8


@dataclass(frozen=True, slots=True, eq=False)
class Lever:
    """Prices only rank fixes: 1 is a pool of another size, and 10 is another checkpoint."""

    name: str
    price: float
    # The new values, mildest first. There are none where the lever isn't allowed.
    values: Callable[[MemoryModel], Sequence[Value]]
    # These may hold the new value, as {:,}.
    why: str
    cost: str
    # For a number: the price of each halving or doubling, and the least value that few users would notice.
    per_halving: float = 0
    comfortable: int = 0
    # Why it is no help on its own, where people often try it.
    tempting: str | None = None

    def present(self, setup: Setup) -> Value:
        if self.name == "--max-cudagraph-capture-size":
            return largest_capture(setup)
        text = effective(setup.settled, self.name) if self.name.startswith("--") else None
        number = effective_float(setup.settled, self.name) if text else None
        return text if number is None else int(number) if number == int(number) else number

    def change(self, setup: Setup, value: Value) -> Change:
        present = self.present(setup)
        if self.name.startswith("action:"):
            return Change(self.name)
        if isinstance(value, bool):
            return Change(self.name, not value, value, "set")
        if isinstance(value, int | float) and isinstance(present, int | float):
            return Change(self.name, present, value, "up" if value > present else "down")
        return Change(self.name, present, value, "unset" if value is None else "set")

    def price_of(self, model: MemoryModel, change: Change) -> float:
        setup, price = model.setup, self.price
        if self.name == SEQUENCES and "demand" in model.precedents:
            # About as few were running anyway.
            return price + self.per_halving
        if self.per_halving and isinstance(change.to, int) and isinstance(change.from_, int) and change.from_ > 0:
            price += self.per_halving * abs(math.log2(change.to / change.from_))
            price += _CRAMPED_PRICE * math.log2(max(1, min(self.comfortable, change.from_) / change.to))
        if self.name in (TENSOR, PIPELINE):
            enough = setup.visible_gpus and gpu_count(setup.changed([change]).launch) <= setup.visible_gpus
            # GPUs that stand idle come before any loss of accuracy.
            price = min(price, _IDLE_GPUS_PRICE + price / 100) if enough else price
            price += 0 if enough else _MISSING_GPUS_PRICE if setup.visible_gpus else _UNSEEN_GPUS_PRICE
        return price


def allowed_values(lever: Lever, model: MemoryModel) -> Sequence[Value]:
    """Return no values where this vLLM may lack the flag, or where it is about a GPU and there is none."""
    setup, versions = model.setup, [model.setup.version, *[releases.OLDEST_IN_USE] * ("version" in model.unknown)]
    exists = lever.name in setup.launch.flags or all(flag_exists(lever.name, version) for version in versions)
    on_cpu = setup.launch.platform == "cpu" and lever.name not in (CONTEXT, SEQUENCES, BATCH)
    return lever.values(model) if (exists or lever.name.startswith("action:")) and not on_cpu else []


def with_companions(setup: Setup, changes: list[Change]) -> list[Change]:
    """Return the changes with those that vLLM needs beside them."""
    by_name, chunked = {change.name: change for change in changes}, effective_bool(setup.settled, CHUNKING)
    # V0 turns chunked prefill on by itself only for a long context.
    by_default = setup.is_v0 and chunked and CHUNKING not in setup.launch.flags
    if (BATCH in by_name and not chunked) or (by_default and by_name.keys() & {CONTEXT, BATCH}):
        by_name[CHUNKING] = Change(CHUNKING, None if chunked else False, True, "set")
    # A step needs a token for each sequence.
    tokens, sequences = (by_name[flag].to if flag in by_name else None for flag in (BATCH, SEQUENCES))
    if isinstance(tokens, int) and tokens < (sequences if isinstance(sequences, int) else setup.sequences):
        by_name[SEQUENCES] = Change(SEQUENCES, setup.sequences, tokens, "down")
    return list(by_name.values())


def _below(present: int | None, least: int = 1, steps: Sequence[float] = (1,)) -> list[int]:
    """Return round numbers from just under `present` down to `least`."""
    values = {int(step * 2**power) for power in range(32) for step in steps}
    return sorted((value for value in values if least <= value < (present or 0)), reverse=True)


def _number(model: MemoryModel, flag: str) -> int:
    return max(0, effective_int(model.setup.launch, flag) or 0)


def _contexts(model: MemoryModel) -> list[int]:
    least = max(_SHORTEST_CONTEXT, model.load.least_context, _number(model, "--long-prefill-token-threshold"))
    sixteenths = [1 + step / 16 for step in range(16)]
    return [] if model.setup.fits_length_itself else _below(model.setup.max_model_len, least, sixteenths)


def _fewest_sequences(model: MemoryModel) -> int:
    return max(1, model.load.least_sequences, _number(model, "--max-num-active-seqs"))


def _sequences(model: MemoryModel) -> list[int]:
    return _below(model.setup.sequences, _fewest_sequences(model), (1, 1.25, 1.5, 1.75))


def _batches(model: MemoryModel) -> list[int]:
    """vLLM refuses a batch below a hybrid model's block, or below some models' largest picture."""
    setup, launch, shape = model.setup, model.setup.launch, model.setup.shape
    media = shape.encoder if takes_media(shape, launch) else None
    unfit = media or shape.window or setup.speculation or effective_bool(launch, "--enable-lora")
    if not effective_bool(setup.settled, CHUNKING) and (not setup.samples or (setup.is_v0 and unfit)):
        return []
    picture = media.max_tokens if media else 0
    block = max(group.block_tokens for group in model.tightest.layout.groups)
    return _below(setup.batched_tokens, max(_SMALLEST_BATCH, _fewest_sequences(model), block, picture))


def _graph_sizes(model: MemoryModel) -> list[int]:
    setup, flags = model.setup, model.setup.launch.flags
    listed = "--cudagraph-capture-sizes" in flags or "capture_size" in flags.get("--compilation-config", "")
    return [] if setup.eager or listed else _below(min(largest_capture(setup), setup.batched_tokens), 16)


def _lora_sizes(flag: str, least: int) -> Callable[[MemoryModel], list[int]]:
    def values(model: MemoryModel) -> list[int]:
        setup = model.setup
        plain = setup.changed([Change("--enable-lora", direction="unset")]).launch
        worth_it = weight_bytes(setup.shape, setup.launch) > 1.02 * weight_bytes(setup.shape, plain)
        return _below(_number(model, flag), least) if worth_it else []

    return values


def _pixels(model: MemoryModel) -> list[str]:
    """Only encoders that take any resolution have this option."""
    setup = model.setup
    options, encoder = effective_mapping(setup.launch, PROCESSOR), setup.shape.encoder
    named = "qwen" in f"{setup.launch.model} {setup.launch.architecture} {setup.shape.model_type}".lower()
    if not encoder or not takes_media(setup.shape, setup.launch) or not (named or "max_pixels" in options):
        return []
    given = options.get("max_pixels")
    most = min(encoder.max_tokens, given // PIXELS_IN_A_TOKEN if isinstance(given, int) else encoder.max_tokens)
    sizes = [PIXELS_IN_A_TOKEN * tokens for tokens in _below(most, 1024)]
    return [json.dumps(options | {"max_pixels": size}, default=str) for size in sizes]


def _fp8_cache(model: MemoryModel) -> list[str]:
    launch, gpu, shape = model.setup.launch, model.setup.gpu, model.setup.shape
    wide = kv_element_bytes(shape, launch) > 1 and not _number(model, "--num-gpu-blocks-override")
    return ["fp8"] if wide and shape.latent is None and support.runs_fp8_cache(launch, gpu, shape) else []


def _fp8_weights(model: MemoryModel) -> list[str]:
    """vLLM refuses it for a checkpoint in another format, so that must be ruled out."""
    setup, launch = model.setup, model.setup.launch
    unsure = setup.shape.unknown_quantization or (setup.stand_in and "flags" in model.unknown)
    plain = not (unsure or quantization_of(setup.shape, launch) or effective(launch, "--quantization"))
    return ["fp8"] if plain and support.runs_fp8_weights(launch, setup.gpu) else []


def _half_precision(model: MemoryModel) -> list[str]:
    setup = model.setup
    dtype = support.half_precision_dtype(setup.launch, setup.gpu, setup.shape)
    return [dtype] if dtype and setup.element_bytes == 4 else []


def _four_bits(model: MemoryModel) -> list[bool]:
    quantization = quantization_of(model.setup.shape, model.setup.launch)
    return [True] * (quantization is None or quantization.bits > 6)


def _tensor_sizes(model: MemoryModel) -> list[int]:
    setup = model.setup
    sizes = [setup.tensor * factor for factor in (2, 4, 8) if setup.tensor * factor <= _GPUS_IN_A_NODE]
    return [size for size in sizes if setup.heads_divide(size) and support.groups_divide(setup.shape, size)]


def _pipeline_sizes(model: MemoryModel) -> list[int]:
    """Only where tensor parallelism can't go further."""
    stages = pipeline_parallel(model.setup.launch)
    sizes = [stages * factor for factor in (2, 4, 8) if stages * factor <= model.setup.shape.layers]
    return [] if _tensor_sizes(model) else sizes


def _offloads(model: MemoryModel) -> range:
    if len(model.tightest.layout.groups) > 1 and model.setup.version not in releases.EXTENSIBLE_POOL:
        return range(0)  # the first model runner refuses it with several kinds of cache
    present = math.ceil(effective_float(model.setup.launch, OFFLOAD) or 0)
    return range(max(0, present) + 1, present + min(2**10, model.tightest.parts.weights.size // GIB))


def _neighbours(model: MemoryModel) -> list[bool]:
    return [True] * (model.tightest.parts.other_processes.size >= _NEIGHBOUR_WORTH_STOPPING_BYTES)


def _fewer_logprobs(model: MemoryModel) -> list[int]:
    present = effective_int(model.setup.launch, "--max-logprobs") or 0
    return [] if 0 <= present <= _USUAL_LOGPROBS else [_USUAL_LOGPROBS]


def _shares(model: MemoryModel) -> list[float]:
    checked = model.setup.rules.pinned and model.setup.rules.free_check
    return [share / 100 for share in range(math.ceil(100 * model.setup.utilization) - 1, 4, -1)] if checked else []


def _switch(allowed: Callable[[Setup], object], value: Value = True) -> Callable[[MemoryModel], list[Value]]:
    return lambda model: [value] * bool(allowed(model.setup))


LEVERS = (
    Lever(UTILIZATION, 0.5, _shares, "vLLM then asks for no more than is free", "none"),
    Lever(
        "--max-loras", 1.5, _lora_sizes("--max-loras", 1),
        "each LoRA slot takes its memory, used or not", "requests for more than {:,} adapters at once wait", 0.3,
    ),
    Lever(
        "--max-cudagraph-capture-size", 1.5, _graph_sizes,
        "captures fewer and smaller CUDA graphs", "steps of more than {:,} tokens are a little slower", 0.4, 64,
    ),
    Lever(
        SEQUENCES, 2, _sequences, "fewer requests at a time need less memory",
        "at most {:,} requests at a time", 0.5, 16, "it frees nothing in this step, or the saving goes to the KV pool",
    ),
    Lever(
        BATCH, 2, _batches, "a step computes fewer tokens, so its peak is lower",
        "long prompts take more steps", 0.4, 1024,
    ),
    Lever(
        CONTEXT, 2, _contexts, "one request then needs less memory", "prompt and answer are limited to {:,} tokens",
        1.2, 4096, "blocks are handed out as needed, so it frees nothing",
    ),
    Lever(
        "--dtype", 2, _half_precision, "halves the weights and each KV token",
        "16-bit precision, which models are normally served in",
    ),
    Lever(PROCESSOR, 5, _pixels, "the encoder's peak follows a picture's pixels", "large pictures are scaled down"),
    Lever(
        "--speculative-config", 4, _switch(lambda setup: effective(setup.launch, "--speculative-config"), None),
        "frees the draft model's weights and cache", "no speculative decoding, so slower answers",
    ),
    Lever("--enforce-eager", 5, _switch(lambda setup: not setup.eager), "captures no CUDA graphs", "slower decoding"),
    Lever(
        FREE_GPU, 5, _neighbours,
        "stopping the other processes, or moving vLLM to another GPU, frees their memory", "none to vLLM",
    ),
    Lever(
        "--max-logprobs", 8, _fewer_logprobs,
        "fewer logprobs are kept for each token", "requests for more than {:,} logprobs are refused",
    ),
    Lever(
        "--kv-cache-dtype", 6, _fp8_cache, "the same pool holds about twice the tokens",
        "an 8-bit cache, a little less exact", tempting="same pool size, so it frees nothing",
    ),
    Lever(
        "--max-lora-rank", 6, _lora_sizes("--max-lora-rank", 8),
        "each LoRA slot is sized for this rank", "adapters above rank {:,} are refused", 1,
    ),
    Lever(
        TENSOR, 1, _tensor_sizes, "each GPU holds a smaller share of the weights and of each KV token",
        "{:,} GPUs for each pipeline stage", 6,
    ),
    Lever(PIPELINE, 2, _pipeline_sizes, "each GPU holds fewer layers", "more GPUs, for {:,} pipeline stages", 6),
    Lever(
        "--language-model-only", 8, _switch(lambda setup: takes_media(setup.shape, setup.launch)),
        "neither loads nor profiles the encoder", "text prompts only",
    ),
    Lever(
        "--quantization", 9, _fp8_weights, "stores the weights in 8 bits", "a little accuracy",
        tempting="the saving goes to the KV pool, not to headroom",
    ),
    Lever(SMALLER_WEIGHTS, 10, _four_bits, "a 4-bit checkpoint (AWQ, GPTQ) has much smaller weights", "some accuracy"),
    Lever(
        OFFLOAD, 25, _offloads, "keeps {:,} GiB of each GPU's weights in host RAM",
        "many times slower: they cross the PCIe bus at every step",
    ),
)  # fmt: skip
