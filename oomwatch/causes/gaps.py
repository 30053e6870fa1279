"""What wasn't observed and would have made the verdict or its numbers firmer."""

from oomwatch.engine import releases
from oomwatch.engine.version import parse_version
from oomwatch.memory.failure_context import FailureContext
from oomwatch.records.incident import Fix, Gap

_ABOUT_THE_GPU = ("gpu_allocation", "no_kv_blocks", "context_too_long", "state_cache", "kv_pressure")


def common_gaps(ctx: FailureContext, fixes: list[Fix]) -> list[Gap]:
    case, kind = ctx.case, ctx.failure.kind
    gaps = []
    if case.live and not case.log_followed:
        gaps.append(Gap("vLLM's log", "pass --log FILE, or start the server with `oomwatch run`"))
    if not ctx.launch.flags_complete and any(change.name[0] == "-" for fix in fixes for change in fix.changes):
        what = "The rest of the server's flags" if ctx.launch.flags else "The server's flags"
        gaps.append(Gap(what, "add the launch command, or the log's 'non-default args' line"))
    if kind not in _ABOUT_THE_GPU:
        return gaps
    if ctx.launch.version is None:
        gaps.append(Gap("vLLM's version, which decides defaults and flags", "add the log's first lines"))
    if ctx.ledger.weights_bytes is None and ctx.point.stage not in ("init", "weights") and case.log_followed:
        what = "The size of the weights" + " and of the KV pool" * (ctx.ledger.kv_pool_bytes is None)
        gaps.append(Gap(what, "add the log's start-up lines"))
    if ctx.case.shape is None and any(fix.command and not fix.checked for fix in fixes):
        gaps.append(Gap("The model's config.json", "run oomwatch where the model's folder or cache can be read"))
    if ctx.total is None and not ctx.on_cpu:
        remedy = "see the nvml source in `oomwatch status`" if case.live else "add the output of nvidia-smi to the log"
        gaps.append(Gap("The GPU's size and its other processes", remedy))
    if kind == "gpu_allocation" and ctx.point.serving and ctx.failure.step is None and not case.live:
        gaps.append(Gap("The failed step's batch", "add the 'Dumping scheduler output' line (vLLM 0.9 and later)"))
    if kind == "gpu_allocation" and ctx.point.serving and case.probe is None and _can_be_probed(ctx):
        what = "Each step's own peak, the options of all its requests, and PyTorch's free blocks"
        if ctx.failure.step and ctx.switch("--async-scheduling") is not False:
            what += ". With async scheduling, the step that vLLM printed may be the one after the first that failed"
        gaps.append(Gap(what, "start the server with `oomwatch run --probe`, and see that its source stays up"))
    return gaps


def _can_be_probed(ctx: FailureContext) -> bool:
    version = parse_version(ctx.launch.version)
    return not ctx.on_v0 and ctx.launch.platform != "rocm" and (version is None or version in releases.PROBED)
