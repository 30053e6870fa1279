"""A stall in words: as a warning while it lasts, and in the incident that ends it."""

from dataclasses import replace

from oomwatch.records.incident import Forecast, Gap, Incident
from oomwatch.records.observation import Member
from oomwatch.records.stall import Stall, StallSigns
from oomwatch.records.units import counted, format_duration, listing

_MOST_NAMED = 4
_STOPPER = Gap("What stopped the process", "look for a debugger, a profiler or a script that sends SIGSTOP")
_STACKS = Gap("Where it stood still", "during a stall, run `py-spy dump --native --pid PID` for each vLLM process")


def stall_warning(stall: Stall) -> Forecast:
    what = "hasn't answered" if stall.api_silent else "has made no progress"
    subject = "vLLM's API server" if stall.api_silent else _subject(stall)
    first = f"Stalled: {subject} {what} for {format_duration(stall.seconds)}{_requests(stall)}."
    return Forecast("stalled", " ".join([first, *_signs(stall, "is", "are")]), _next_step(stall))


def after_stall(incident: Incident, stall: Stall) -> Incident:
    what = "vLLM's API server didn't answer" if stall.api_silent else f"{_subject(stall)} made no progress"
    first = f"A stall came first: {what} for {format_duration(stall.seconds)}{_requests(stall)}."
    return replace(
        incident,
        title=f"{incident.title}, after a stall",
        summary=" ".join([first, *_signs(stall, "was", "were"), incident.summary]),
        evidence=([stall.notice.evidence] if stall.notice else []) + incident.evidence,
        not_observed=[_STOPPER if stall.signs.stopped else _STACKS, *incident.not_observed],
    )


def _subject(stall: Stall) -> str:
    numbers = [*map(str, stall.engines)]
    if len(numbers) > 1:
        return f"each of vLLM's engines {listing(numbers)}"
    return f"vLLM's engine {numbers[0]}" if numbers else "vLLM"


def _requests(stall: Stall) -> str:
    if stall.running:
        return f", with {counted(stall.running, 'request')} running and {stall.waiting:,} waiting"
    return f", with {counted(stall.waiting, 'request')} waiting" if stall.waiting else ""


def _signs(stall: Stall, one: str, several: str) -> list[str]:
    """`one` and `several` are the verb "to be" in the report's tense."""
    signs = stall.signs
    states = (
        (signs.stopped, "stopped by a signal or a debugger"),
        (signs.uninterruptible, "in uninterruptible sleep, as in a call to a driver or a disk"),
        ([signs.compiler] if signs.compiler else [], "compiling a kernel"),
        (signs.busy, "busy on the CPU"),
    )
    sentences = [f"{_named(each)} {several if len(each) > 1 else one} {state}." for each, state in states if each]
    if signs.computing is False and not sentences:
        sentences.append(f"None of its processes {one} busy.")
    if signs.xids:
        sentences.append(f"The driver reported Xid {listing([*map(str, signs.xids)])}.")
    if signs.utilization:
        sentences.append(f"GPU utilization {one} {_utilization(signs)}.")
    if stall.abandoned:
        sentences.append(f"{counted(stall.abandoned, 'request')} ended without an answer.")
    if stall.notice:
        sentences.append("vLLM logged that it waited for one of its processes.")
    if ranks := [*map(str, signs.silent_ranks)]:
        sentences.append(f"The probe fell silent on rank{'s' * (len(ranks) > 1)} {listing(ranks)}.")
    if signs.failed_rank is not None:
        sentences.append(f"The probe saw rank {signs.failed_rank} run out of GPU memory.")
    elif signs.probed_prefill is not None:
        sentences.append(f"The probe's last steps {'computed a prompt' if signs.probed_prefill else 'only generated'}.")
    return sentences


def _named(members: list[Member]) -> str:
    names = [f"{member.name} (pid {member.pid})" for member in members[:_MOST_NAMED]]
    return listing(names + [f"{len(members) - _MOST_NAMED} more"] * (len(members) > _MOST_NAMED))


def _utilization(signs: StallSigns) -> str:
    """GPUs with the same figure are named together, so that one that differs stands out."""
    gpus: dict[str, list[str]] = {}
    for gpu, share in signs.utilization.items():
        gpus.setdefault(f"{share:.0%}", []).append(str(gpu))
    if len(gpus) == 1:
        return next(iter(gpus))
    return "; ".join(f"{share} on GPU{'s' * (len(each) > 1)} {listing(each)}" for share, each in gpus.items())


def _next_step(stall: Stall) -> str:
    signs = stall.signs
    if signs.failed_rank is not None:
        return "The other ranks wait for that one. Restart vLLM. The incident then gives the fix."
    if signs.stopped:
        pids = " ".join(str(member.pid) for member in signs.stopped)
        return f"Find out what stopped it. Then continue it with `kill -CONT {pids}`, or restart vLLM."
    if signs.xids or signs.uninterruptible:
        return "Look for driver and disk errors in `dmesg -T`. Then restart vLLM, or move it to another machine."
    if signs.compiler:
        return "Wait for the compiler. Keep the compile caches between starts, so that it runs only once."
    stacks = "Save the stack of each vLLM process with `py-spy dump --native --pid PID`."
    if stall.api_silent:
        return f"Check that its machine is up and can be reached. {stacks} Then restart vLLM."
    if stall.on_several_nodes:
        others = "It may wait for another node of the replica: look at oomwatch or the log on each."
        return f"{others} If none has failed, the network may have. {stacks} Then restart all nodes."
    if signs.computing and signs.utilization and not any(signs.utilization.values()):
        return f"A busy CPU beside an idle GPU may be compiling a kernel. {stacks} If it isn't, restart vLLM."
    return f"{stacks} Then restart vLLM. Its /health doesn't notice a stall, so a liveness probe won't restart it."
