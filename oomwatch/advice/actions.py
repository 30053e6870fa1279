"""Fixes for what the memory model doesn't describe: neighbours, the allocator, the host and the clients."""

import json
import math
from collections.abc import Callable

from oomwatch.advice.host import more_ram, more_shm
from oomwatch.advice.levers import FREE_GPU, PROCESSOR, SEQUENCES, SMALLER_WEIGHTS, UTILIZATION
from oomwatch.advice.pool_size import moved_pool
from oomwatch.engine import releases, signs
from oomwatch.engine.flags import effective_float, effective_mapping
from oomwatch.engine.placement import gpu_count
from oomwatch.memory.calibration import model_of
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.failure_point import has_graphs
from oomwatch.memory.shortage import Unmodelled
from oomwatch.records.incident import Change, Fix
from oomwatch.records.units import GIB, MIB, format_bytes, listing

# PyTorch reads the first name on ROCm too, and still reads it now that the last exists.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
EXPANDABLE = "expandable_segments:True"
_STRANDED_BYTES_WORTH_A_FIX = 256 * MIB
# What vLLM's own examples for Llama 3.2 Vision use.
_MEDIA_SEQUENCES = 16
_SWAP, _MEDIA_LIMIT, _DECODERS = "--swap-space", "--limit-mm-per-prompt", "--mm-ipc-gpu-memory-gb"
# On the CPU, the rest of what is free is for activations and the API server.
_FREE_SHARE_TAKEN = 0.8


def action(name: str, why: str, cost: str) -> Fix:
    return Fix([Change(f"action:{name}")], why, cost)


def smaller_model() -> Fix:
    why = "no change of flags is sure to make room: take a smaller model, or a 4-bit checkpoint (AWQ, GPTQ)"
    return Fix([Change(SMALLER_WEIGHTS)], why, "some accuracy")


def breaks_with_expandable_segments(ctx: FailureContext) -> bool:
    # Sleep mode keeps the weights and the pool in private pools, far larger than any graphs'.
    allocation = ctx.allocation
    sleeps = allocation.private_pool_bytes and allocation.torch_allocated_bytes and not has_graphs(allocation)
    sleeps = sleeps or ctx.point.work == "wake_up" or signs.passes_through(ctx.failure, signs.SLEEP_MODE)
    return bool(sleeps or ctx.switch("--enable-sleep-mode") or ctx.text("--kv-transfer-config"))


def _expandable_segments(ctx: FailureContext) -> list[Fix]:
    stranded, env = ctx.cached_bytes or 0, ctx.launch.env
    name = next((name for name in _ALLOCATOR_VARIABLES if name in env), _ALLOCATOR_VARIABLES[0])
    present = env.get(name)
    useless = stranded < max(ctx.shortfall or 0, _STRANDED_BYTES_WORTH_A_FIX) or breaks_with_expandable_segments(ctx)
    if useless or EXPANDABLE in (present or "") or "cudaMallocAsync" in (present or ""):
        return []
    kept = [option for option in (present or "").split(",") if option and "expandable_segments" not in option]
    change = Change(f"env:{name}", present, ",".join([*kept, EXPANDABLE]), "set")
    why = f"lets PyTorch reuse the {format_bytes(stranded)} that it held in pieces"
    return [Fix([change], why, "none, but vLLM won't start with it beside sleep mode or a KV connector")]


def _free_gpu(ctx: FailureContext) -> list[Fix]:
    """It names the PIDs where up to three processes hold nearly all of the memory."""
    held = ctx.ledger.other_processes_bytes or 0
    named = [process for process in ctx.neighbours[:3] if (process.used_bytes or 0) > held / 20]
    holders = "the other processes"
    if named and sum(process.used_bytes or 0 for process in named) >= 0.9 * held:
        holders = f"PID{'s' * (len(named) > 1)} {listing([str(process.pid) for process in named])}"
    if ctx.point.work == "wake_up":
        why = "free the GPU before waking vLLM: a trainer must offload its state and call torch.cuda.empty_cache()"
    elif ctx.failure.kind == "profiling_disturbed":
        why = "start vLLM once the GPU's other processes have ended or settled; start servers on one GPU one by one"
    elif held >= GIB // 2:
        why = f"stopping {holders}, or moving vLLM to another GPU, frees {format_bytes(held)}"
    else:
        why = "run nvidia-smi on the host, and stop what else holds memory on this GPU or move vLLM to another"
    return [Fix([Change(FREE_GPU)], why, "none to vLLM")]


def _less_media(ctx: FailureContext) -> list[Fix]:
    text, given = ctx.text(_MEDIA_LIMIT), effective_mapping(ctx.launch, _MEDIA_LIMIT)
    counts = {str(kind): limit.get("count") if isinstance(limit, dict) else limit for kind, limit in given.items()}
    limits = {kind: count for kind, count in counts.items() if isinstance(count, int)}
    audio = any("audio" in frame.function for frame in ctx.failure.frames)
    new = {kind: 0 if kind == "video" else min(count, max(1, count // 4)) for kind, count in limits.items()}
    new = new or ({"audio": 1} if audio else {"image": 1, "video": 0})
    pairs = releases.likely_version(ctx.launch) not in releases.MEDIA_LIMITS_AS_JSON or "=" in (text or "")
    value = ",".join(f"{kind}={count}" for kind, count in new.items()) if pairs else json.dumps(new)
    allowed = ", ".join(f"{count} {kind}" if count else f"no {kind}" for kind, count in new.items())
    why = "the encoder's peak grows with the images, audio clips and video frames of a prompt"
    fewer = Fix([Change(_MEDIA_LIMIT, text, value, "down" if limits else "set")], why, f"a prompt may hold {allowed}")
    why = "the encoder's peak grows with an item's pixels; the model's card names the option, such as max_pixels"
    smaller = Fix([Change(PROCESSOR, ctx.text(PROCESSOR), None, "set")], why, "less detail")
    # By default V0 allows one item a prompt, and profiles a prompt for each sequence.
    sequences = ctx.count(SEQUENCES) or 0
    by_sequence = ctx.on_v0 and not (text or ctx.point.serving or ctx.failure.figures.multimodal_tokens)
    change = Change(SEQUENCES, sequences or None, min(sequences // 4, _MEDIA_SEQUENCES) or None, "down")
    first = [Fix([change], "the profile encodes an item for each sequence", "fewer requests at a time")] * by_sequence
    return first + [fewer] * (new != limits and set(new) != {"video"}) + [smaller] * (not audio)


def _limit_requests(ctx: FailureContext) -> list[Fix]:
    if ctx.failure.kind == "kv_pressure":
        why = "send fewer requests at once or lower their max_tokens; or add a replica"
    elif ctx.failure.kind == "gpu_allocation" or ctx.point.work == "logprobs":
        why = "refuse prompt_logprobs and echo in front of vLLM, or give them their own server"
    else:
        why = "queued requests, their images and their logprobs are all held in host RAM"
    return [action("limit_requests", why, "some requests wait in the client, or are refused")]


def _more_host_memory(ctx: FailureContext) -> list[Fix]:
    pool = _smaller_cpu_pool(ctx) if ctx.on_cpu else []
    more = more_ram(ctx)
    return pool + more if ctx.point.serving is False else more + pool


def _smaller_cpu_pool(ctx: FailureContext) -> list[Fix]:
    figures, model = ctx.failure.figures, model_of(ctx.facts())
    free, total = ctx.allocation.free_bytes, ctx.allocation.total_bytes or figures.host_limit_bytes
    if free is None and total and figures.host_used_bytes:
        free = max(0, total - figures.host_used_bytes)
    if free and total and signs.says(ctx.failure, *signs.CPU_SHARE_REFUSED):
        share = math.floor(100 * _FREE_SHARE_TAKEN * free / total) / 100
        why = f"on the CPU backend it is a share of host RAM: this asks for {format_bytes(share * total)}"
        return [Fix([Change(UTILIZATION, ctx.utilization, share, "down")], why, "a smaller KV pool")] * (share > 0)
    pool = model.tightest.pool.size
    change = moved_pool(model, min(pool / 2, _FREE_SHARE_TAKEN * (free or pool)) - pool) if pool >= GIB else None
    return [Fix([change], "on the CPU the KV pool is in host RAM", "a smaller KV pool")] if change else []


def _less_swap(ctx: FailureContext) -> list[Fix]:
    present, refused = effective_float(ctx.launch, _SWAP), ctx.failure.figures.swap_bytes
    present = refused / GIB if present is None and refused and refused <= 4 * GIB else present
    size = f"{format_bytes(present * GIB * gpu_count(ctx.launch))} of" if present else "the"
    cost = "requests with several sequences (n > 1, beam search) fail when preempted on the V0 engine"
    fix = Fix([Change(_SWAP, present, 0, "down")], f"frees {size} host RAM set aside for swapping", cost)
    return [fix] * (present is None or present > 0)


def _more_swap(ctx: FailureContext) -> list[Fix]:
    present = ctx.count(_SWAP)
    change = Change(_SWAP, present, 4 * present if present else None, "up")
    return [Fix([change], "preempted requests with several sequences (n > 1) wait there", "that much host RAM a GPU")]


def _relax_probe(ctx: FailureContext) -> list[Fix]:
    why = "add a startupProbe on /health, and set its failureThreshold x periodSeconds to twice the load time"
    why += "" if ctx.point.serving is False else "; for a busy server, raise the probe's timeoutSeconds"
    return [action("relax_probe", why, "a server that really hangs is restarted later")]


_RESTART = "restart when oomwatch warns that memory is creeping up, and look for a vLLM release without the leak"
_SMALLER_STEP = "lower the batch size in your own code, or offload its optimizer; no flag of vLLM sizes that step"
_LARGER_SHARE = "it must cover the weights and a KV pool; vLLM's error gives the lowest value that can work"
_FOR_THE_POOL = "the KV pool gets what the video decoders don't reserve"
ACTIONS: dict[Unmodelled, Callable[[FailureContext], list[Fix]]] = {
    "neighbour": _free_gpu,
    "fragments": _expandable_segments,
    "leak": lambda ctx: [action("restart_regularly", _RESTART, "a restart's downtime")],
    "media": _less_media,
    "requests": _limit_requests,
    "swap": _more_swap,
    "pinned_swap": _less_swap,
    "host": _more_host_memory,
    "shm": more_shm,
    "probe": _relax_probe,
    "cpu_share": lambda ctx: [Fix([Change(UTILIZATION, ctx.utilization, None, "up")], _LARGER_SHARE, "host RAM")],
    "decoders": lambda ctx: [Fix([Change(_DECODERS, ctx.text(_DECODERS), None, "down")], _FOR_THE_POOL, "less video")],
    "trainer": lambda ctx: [action("smaller_training_step", _SMALLER_STEP, "slower training")],
}
