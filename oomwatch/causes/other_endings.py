"""`killed` and `not_memory`: the server ended, and nothing shows that memory did it."""

import signal

from oomwatch.causes.sentences import quoted
from oomwatch.causes.verdict import Verdict
from oomwatch.engine import signs
from oomwatch.engine.logs.errors import status_of_exit_code
from oomwatch.engine.logs.lifecycle_lines import NO_ERROR_LINE, is_consequence, read_sign
from oomwatch.memory.failure_context import FailureContext
from oomwatch.memory.shortage import Shortage
from oomwatch.records.incident import Gap
from oomwatch.records.units import format_bytes, format_duration


def killed(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "process_died":
        return None
    if (seconds := ctx.failure.figures.seconds_since_work) is not None:
        return _vanished(ctx, seconds)
    status, host = ctx.failure.figures.exit_status, ctx.case.host
    name = _signal_name(status)
    ending = f"was ended by {name}" if name else f"exited with status {status}" if status else "died"
    if name in ("SIGSEGV", "SIGABRT", "SIGILL", "SIGFPE", "SIGBUS"):
        hint = "That is a crash in native code, not a kill for memory."
    elif name and name != "SIGKILL":
        hint = "The kernel's OOM killer sends SIGKILL, so look for a person, a supervisor, or another worker's error."
    elif status and not name:
        hint = "A process that exits by itself normally prints why. The log may lack its standard error."
    elif host and host.cgroup_oom_kills == 0:
        hint = "Its cgroup counted no OOM kill, so look for a person, a supervisor or a probe."
    else:
        hint = "The kernel's OOM killer ends a process that way when host RAM runs out. So can a person or a probe."
    error = "with no error and no orderly shutdown in the log" if ctx.case.log_followed else "and its log wasn't seen"
    return Verdict(
        "killed",
        "medium" if ctx.case.log_followed else "low",
        [f"A vLLM process {ending}, {error}.", hint if ctx.case.log_followed or name else None, _full_gpu(ctx)],
        gaps=[Gap("Who ended it", "look for 'Killed process' in `dmesg -T`, or OOMKilled in `kubectl describe pod`")],
        headline="A vLLM process died",
    )


def probe_kill(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "probe_kill":
        return None
    loading = ctx.point.serving is False or signs.says(ctx.failure, "tartup probe")
    summary = [
        "Kubernetes killed the container after failed probes. That is not a lack of memory, even with exit code 137.",
        "This was a slow start: vLLM answers no probe until it has loaded." if loading else None,
        f"The event: {quoted(ctx.failure.message)}" if ctx.failure.message else None,
    ]
    headline = "Killed by a Kubernetes probe"
    # The probe was right to kill a server that stood still.
    shortage = None if ctx.case.stall else Shortage("probe")
    return Verdict("not_memory", "high", summary, [shortage], [], headline, "load" if loading else None)


def not_memory(ctx: FailureContext) -> Verdict | None:
    if ctx.failure.kind != "other_error":
        return None
    message = quoted(ctx.failure.message)
    if signs.STATES_A_SHORTAGE.search(ctx.failure.message):
        summary = f"Memory was short, but oomwatch has no rule for this error: {message}"
        return Verdict("undetermined", "low", [summary], headline="Out of memory")
    if ctx.case.live and (stall := ctx.case.stall) and is_consequence(message):
        summary = f"Then vLLM gave up, and nothing shows a lack of memory: {message}"
        return Verdict("not_memory", "high" if stall.signs.stopped else "low", [summary], headline="vLLM failed")
    if doubt := _doubt(message):
        summary = f"vLLM failed, and nothing shows a lack of memory. {doubt[0]}"
        return Verdict("not_memory", "low", [summary], gaps=[doubt[1]], headline="vLLM failed")
    summary = f"vLLM failed, but not for lack of memory: {message}"
    return Verdict("not_memory", "high", [summary], headline="A failure unrelated to memory")


def _vanished(ctx: FailureContext, seconds: float) -> Verdict:
    if not ctx.failure.fatal:
        gap = "vLLM's port was gone for a while, perhaps because a proxy or the network failed."
        return Verdict("killed", "low", [gap], [], [], "vLLM was out of reach", "unknown")
    summary = [
        f"vLLM ended {format_duration(seconds)} after its last work, and neither its log nor its exit status was seen.",
        "It may have been stopped on purpose, or have failed in a step that reached no metric.",
        _full_gpu(ctx),
    ]
    where = "read its exit status in `systemctl status`, `docker inspect` or `kubectl describe pod`, and see `dmesg -T`"
    return Verdict("killed", "low", summary, [], [Gap("How it ended", where)], "vLLM vanished", "unknown")


def _doubt(message: str) -> tuple[str, Gap] | None:
    """Why this error doesn't rule memory out, and what would."""
    if message in ("", NO_ERROR_LINE):
        return f"{NO_ERROR_LINE}.", Gap("The error", "give the log through the end of its first traceback")
    wraps = read_sign(message) in ("start_failed", "engine_failed") or any(words in message for words in signs.WRAPPERS)
    if wraps or is_consequence(message):
        gap = Gap("The first error", "give the log from its start, with the output of every worker")
        return f"This error only reports that another process failed or stalled: {message}", gap
    if signs.VAGUE.search(message):
        gap = Gap("Whether an allocation failed", "run nvidia-smi during the failure; for NCCL, set NCCL_DEBUG=WARN")
        return f"This error has many causes, and a full GPU is one of them: {message}", gap
    return None


def _full_gpu(ctx: FailureContext) -> str | None:
    """Without the log, a failed GPU allocation looks just like this."""
    headroom, measured = ctx.ledger.headroom_bytes, ctx.ledger.basis.get("headroom_bytes") == "measured"
    if ctx.case.log_followed or not measured or headroom is None or headroom > (ctx.total or 0) / 50:
        return None
    return f"The GPU had only {format_bytes(headroom)} left at its peak, so an allocation may have failed."


def _signal_name(status: int | None) -> str | None:
    return next((each.name for each in signal.Signals if -each.value == status_of_exit_code(status or 0)), None)
