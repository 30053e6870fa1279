"""The arithmetic of the step that decides, in a few sentences."""

from oomwatch.advice.goals import SERVING_ROOM_BYTES
from oomwatch.memory.activations import first_start_bytes
from oomwatch.memory.checks import Check
from oomwatch.memory.model import MemoryModel
from oomwatch.records.units import format_bytes

_AFTER_THE_POOL = {
    "allocation": "The KV pool needs",
    "graphs": "Capturing CUDA graphs needs",
    "sampler": "Warming up the sampler needs",
}


def summarize(model: MemoryModel, check: Check) -> str:
    sentences = [_arithmetic(model, check)]
    headroom = model.tightest.ledger.headroom_bytes
    if check.passes and headroom is None:
        sentences.append("Whether the rest fits depends on the GPU: give --gpu-memory.")
    elif check.passes and headroom is not None and headroom < SERVING_ROOM_BYTES:
        seen = model.tightest.parts.serving_bytes
        load = "the load that ended the measured server" if seen else "a full batch"
        sentences.append(f"But there is no room to spare for {load}: expect it to run out of memory while serving.")
    elif check.passes:
        sentences = [_capacity(model), f"Start-up's tightest step: {sentences[0][0].lower()}{sentences[0][1:]}"]
    elif check.passes is None and check.margin_bytes < 0 and check.step in ("budget", "context"):
        sentences += _second_start(model, check)
    if check.step == "context" and not check.passes and model.setup.stand_in:
        sentences.append("A model with sliding windows needs less for a long context; only its config would tell.")
    return " ".join(sentences)


def _capacity(model: MemoryModel) -> str:
    rank, length = model.tightest, model.max_model_len
    requests = rank.layout.concurrency(rank.pool.size, length)
    return f"The KV pool gets {format_bytes(rank.pool.size)}, enough for {requests:,.1f} requests of {length:,} tokens."


def _second_start(model: MemoryModel, check: Check) -> list[str]:
    gain = min(check.slack_bytes, first_start_bytes(model.setup, check.rank.layers))
    return ["The first start may fail and a second, with its kernels compiled, succeed."] * (gain > -check.margin_bytes)


def _arithmetic(model: MemoryModel, check: Check) -> str:
    setup, parts = model.setup, check.rank.parts
    needed, available = format_bytes(check.needed_bytes), format_bytes(max(0, check.available_bytes))
    others = parts.other_processes.size
    beside = f" beside the {format_bytes(others)} that other processes hold" if others else ""
    if check.step == "free_check":
        return f"Utilization {setup.utilization:g} asks for {needed}; {available} is free at start-up{beside}."
    if check.step == "weights":
        return f"The weights take {needed} on each GPU, which has {available} free{beside}."
    if check.step == "profile":
        left = available if check.available_bytes > 0 else "nothing"
        return f"The memory profile's dummy batch needs {needed}; the weights leave {left}{beside}."
    if check.step == "budget":
        spent = f"{format_bytes(parts.weights.size)} of weights and a peak of {format_bytes(parts.activation.size)}"
        left = f"{format_bytes(-check.available_bytes)} less than nothing" if check.available_bytes < 0 else available
        return f"At utilization {setup.utilization:g}, {spent} leave {left} for the KV pool."
    if check.step == "context":
        own = "" if "--max-model-len" in setup.launch.flags else ", the model's own limit,"
        request = "One token" if setup.fits_length_itself else f"One request of {setup.max_model_len:,} tokens{own}"
        return f"{request} needs {needed} of KV cache; the pool has {available}."
    if check.step == "state":
        return f"The states of {setup.sequences:,} sequences need {needed}; the pool has {available}."
    taken = (
        ""
        if check.step == "allocation"
        else f" once the KV pool has taken {format_bytes(max(0, check.rank.pool.size))}"
    )
    return f"{_AFTER_THE_POOL[check.step]} {needed}; {available} is left{taken}{beside}."
