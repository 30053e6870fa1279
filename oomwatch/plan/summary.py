"""The arithmetic of the step that decides, in a few sentences."""

from oomwatch.memory.activations import first_start_bytes
from oomwatch.memory.checks import Check, check_of
from oomwatch.memory.model import MemoryModel, later_start
from oomwatch.records.units import format_bytes

_AFTER_THE_POOL = {
    "allocation": "The KV pool needs",
    "graph_estimate": "Measuring the CUDA graphs needs",
    "graphs": "Capturing CUDA graphs needs",
    "sampler": "Warming up the sampler needs",
}


def summarize(model: MemoryModel, check: Check) -> str:
    text = _arithmetic(model, check)
    if not check.passes:
        if _second_start_may_pass(model, check):
            text += " The first start may fail and a second, with its kernels compiled, succeed."
        if check.cause == "context_exceeds_kv" and model.setup.stand_in:
            text += " A model with sliding windows needs less for a long context; only its config would tell."
        return text
    if model.setup.total_bytes is None:
        return f"{text} Whether the rest fits depends on the GPU: give --gpu-memory."
    if (peak := check_of(model, "serving")) and peak.margin_bytes < 0:
        load = "the load that ended the measured server" if "serving" in model.precedents else "a full batch"
        short = format_bytes(-peak.margin_bytes)
        return f"{_capacity(model)} That leaves {short} too little for {load}: expect it to run out while serving."
    return f"{_capacity(model)} Start-up's tightest step: {text[0].lower()}{text[1:]}"


def _capacity(model: MemoryModel) -> str:
    rank, length = later_start(model).tightest, model.max_model_len
    requests = rank.layout.concurrency(rank.pool.size, length)
    return f"The KV pool gets {format_bytes(rank.pool.size)}, enough for {requests:,.1f} requests of {length:,} tokens."


def _second_start_may_pass(model: MemoryModel, check: Check) -> bool:
    gain = min(check.slack_bytes, first_start_bytes(model.setup, check.rank.layers))
    pool_in_doubt = check.passes is None and check.cause in ("no_kv_budget", "context_exceeds_kv")
    return pool_in_doubt and 0 < -check.margin_bytes < gain


def _arithmetic(model: MemoryModel, check: Check) -> str:
    setup, parts = model.setup, check.rank.parts
    needed, available = format_bytes(check.needed_bytes), format_bytes(max(0, check.available_bytes))
    pool = "the pool's first size, before the warm-up, is" if check.step == "provisional" else "the pool has"
    others = parts.other_processes.size
    beside = f" beside the {format_bytes(others)} that other processes hold" if others else ""
    if check.step == "free_check":
        return f"Utilization {setup.utilization:g} asks for {needed}; {available} is free at start-up{beside}."
    if check.step == "weights":
        return f"Loading the weights takes {needed} on each GPU, which has {available} free{beside}."
    if check.step == "profile":
        left = available if check.available_bytes > 0 else "nothing"
        return f"The memory profile's dummy batch needs {needed}; the weights leave {left}{beside}."
    if check.cause == "no_kv_budget":
        spent = f"{format_bytes(parts.weights.size)} of weights and a peak of {format_bytes(parts.activation.size)}"
        left = (
            f"exceed the budget by {format_bytes(-check.available_bytes)}"
            if check.available_bytes < 0
            else f"leave {available} for the KV pool"
        )
        margin = ", with vLLM's margin," if setup.rules.extensible and check.step == "budget" else ""
        return f"At utilization {setup.utilization:g}, {spent}{margin} {left}."
    if check.cause == "context_exceeds_kv":
        own = "" if "--max-model-len" in setup.launch.flags else ", the model's own limit,"
        request = "One token" if setup.fits_length_itself else f"One request of {setup.max_model_len:,} tokens{own}"
        return f"{request} needs {needed} of KV cache; {pool} {available}."
    if check.cause == "state_cache_too_small":
        return f"The states of {setup.sequences:,} sequences need {needed}; {pool} {available}."
    taken = (
        ""
        if check.step in ("allocation", "graph_estimate") or setup.rules.extensible
        else f" once the KV pool has taken {format_bytes(max(0, check.rank.pool.size))}"
    )
    return f"{_AFTER_THE_POOL[check.step]} {needed}; {available} is left{taken}{beside}."
