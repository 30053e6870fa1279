"""`trainer`: the failed allocation was that of a trainer or an application in vLLM's process."""

import re

from oomwatch.causes.sentences import needed_and_free, pool_share
from oomwatch.causes.verdict import Verdict
from oomwatch.engine import signs
from oomwatch.engine.logs.lifecycle_lines import ends_process
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.shortage import Shortage

# vLLM neither runs these nor is run by them, so its frames after them are of another traceback.
_OPTIMIZING = re.compile(r"torch/(autograd/\w+\.py:\w*backward|optim/)")
# These may also call vLLM.
_TRAINING = re.compile(r"fsdp|deepspeed/|megatron/|trainer\.py:|^(trl|verl|openrlhf|\w*lightning)/|:training_step$")
# vLLM runs these too, so only a traceback that is whole shows that the application did.
_MODELS = re.compile(r"^(\w*transformers|peft|diffusers|accelerate)/")


def trainer(ctx: FailureContext) -> Verdict | None:
    failure = ctx.failure
    names = [f"{frame.file}:{frame.function}" for frame in failure.frames]
    in_vllm = signs.passes_through(failure, signs.IN_VLLM) or any("vllm" in name.partition(":")[2] for name in names)
    first = next((name for name in names if _OPTIMIZING.search(name) or signs.IN_VLLM.search(name)), "")
    trains = _OPTIMIZING.search(first) or (not in_vllm and signs.passes_through(failure, _TRAINING))
    runs_a_model = not in_vllm and ends_process(failure.frames) and signs.passes_through(failure, _MODELS)
    if failure.kind != "gpu_allocation" or not (trains or runs_a_model):
        return None
    summary = [
        needed_and_free(ctx, "The trainer" if trains else "The application's own model"),
        "Its traceback has no frame of vLLM.",
        pool_share(ctx),
    ]
    pool = Shortage("serving", condition="if vLLM keeps its KV pool meanwhile") if ctx.ledger.kv_pool_bytes else None
    return Verdict("trainer", "medium", summary, [Shortage("trainer"), pool], phase="unknown")
