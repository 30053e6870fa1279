"""`trainer`: the failed allocation was that of a trainer in vLLM's process."""

import re

from oomwatch.causes.sentences import needed_and_free
from oomwatch.causes.verdict import Verdict
from oomwatch.engine import signs
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.shortage import Shortage

# PyTorch's own code for training, and the libraries that shard it. vLLM runs none of these.
_TRAINING = re.compile(r"torch/(autograd/\w+\.py:\w*backward|optim/)|/fsdp/|deepspeed/|megatron/|/trainer\.py:")


def trainer(ctx: FailureContext) -> Verdict | None:
    failure = ctx.failure
    if failure.kind != "gpu_allocation" or signs.passes_through(failure, signs.IN_VLLM):
        return None
    if not signs.passes_through(failure, _TRAINING):
        return None
    summary = [needed_and_free(ctx, "The trainer"), "The traceback is in training code, and has no frame of vLLM."]
    return Verdict("trainer", "medium", summary, [Shortage("trainer")], phase="unknown")
