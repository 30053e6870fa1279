"""Constructed cases for the rules. The figures are simulated; sizes are given in GiB."""

import shlex

from oomwatch.causes.diagnosis import diagnose_or_raise
from oomwatch.engine.command import parse_command
from oomwatch.records.case import Case
from oomwatch.records.failure import Allocation, Failure, Frame
from oomwatch.records.launch import Launch, StartupMemory
from oomwatch.records.probe import ProbeFindings, ProbeOom, Worker
from oomwatch.records.shape import ModelShape
from oomwatch.records.step import AllocatorState, Request, StepReading
from oomwatch.records.units import GIB

SHAPE_7B = ModelShape(28, 3584, 18944, 28, 4, 128, 152064)
RUNNER = "vllm/v1/worker/gpu_model_runner.py"
WORKER = "vllm/v1/worker/gpu_worker.py"
BUSY_LOOP = "vllm/v1/engine/core.py:run_busy_loop"
MODEL_FORWARD = "vllm/model_executor/models/llama.py:forward"


def gib(size):
    return None if size is None else round(size * GIB)


def launch(arguments="", version="0.19.0", model="org/model", env=None, **fields) -> Launch:
    made = parse_command(["vllm", "serve", model, *shlex.split(arguments)])
    made.version, made.env = version, env or {}
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def memory(tokens=None, **sizes) -> StartupMemory:
    return StartupMemory(kv_tokens=tokens, **{f"{name}_bytes": gib(size) for name, size in sizes.items()})


def started(**sizes) -> StartupMemory:
    """A 7B model on a 24 GiB card at utilization 0.9."""
    usual = {"total": 24, "free_at_start": 23.5, "weights": 14.2, "activation": 1.3, "non_torch": 0.1, "kv_pool": 6}
    return memory(**{"tokens": 112_336, "cuda_graph": 0.6} | usual | sizes)


def allocation(requested=0.5, free=0.1, total=24, others=0, stranded=0.2, graphs=None) -> Allocation:
    own = total - free - others
    return Allocation(
        gpu=0,
        requested_bytes=gib(requested),
        total_bytes=gib(total),
        free_bytes=gib(free),
        process_bytes=gib(own),
        torch_allocated_bytes=gib(own - stranded - 0.5),
        torch_unallocated_bytes=gib(stranded),
        private_pool_bytes=gib(graphs),
    )


def frames(*names) -> list[Frame]:
    return [Frame(*name.split(":")) for name in names]


def oom(*names, **fields) -> Failure:
    fields = {"message": "CUDA out of memory.", "allocation": allocation()} | fields
    return Failure("gpu_allocation", frames=frames(*names), **fields)


def reading(work, size, tokens=0, sequences=0, resident=21, **options) -> StepReading:
    """A step of one prompt of so many tokens, beside so many sequences that decode."""
    request = Request("cmpl-mine-0", tokens or 10, tokens or 1, bool(tokens), **options)
    peak = {"sampler_bytes" if work in ("logprobs", "decode") else "forward_bytes": gib(size)}
    counts = int(bool(tokens)), tokens, sequences, sequences
    return StepReading(0, 0.1, work, *counts, resident_bytes=gib(resident), requests=[request], **peak)


def findings(*steps, failed=None, requested=0.5, cached=0.05, block=0.02, cache=1.3) -> ProbeFindings:
    failure = None
    if failed:
        allocator = AllocatorState(failed.resident_bytes + failed.working_bytes, gib(cached), gib(block), gib(0.3))
        failure = ProbeOom(0, Worker(7, rank=1), failed, "CUDA out of memory.", gib(requested), gib(0.1), allocator)
    return ProbeFindings({step.work: step for step in steps}, failure, cache_bytes=gib(cache))


def diagnosed(failure, launch=None, memory=None, **fields):
    return diagnose_or_raise(Case(failure, launch or Launch(), memory or StartupMemory(), **fields))


def new_values(fix) -> dict:
    return {change.name: change.to for change in fix.changes}


def advised(incident) -> set[str]:
    return {f"{change.name}:{change.direction}" for fix in incident.fixes for change in fix.changes}
