"""A start's answer, in one line and its notes, and the fixes that may follow it."""

from dataclasses import dataclass, field, replace

from oomwatch.advice.plans import with_command
from oomwatch.advice.rehearsed import respelled
from oomwatch.advice.replay import add_replays
from oomwatch.engine.releases import newer_than_known
from oomwatch.memory.model import MemoryModel
from oomwatch.records.errors import UserError
from oomwatch.records.incident import Fix, Incident
from oomwatch.records.launch import Launch
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.units import counted, format_bytes, listing
from oomwatch.rehearsal import replay
from oomwatch.rehearsal.margins import close_call, fixes_for_close_call, known_error, tightest_load
from oomwatch.rehearsal.start import Start

NO_SHORTAGE = ("not_memory", "killed")
# The simulation uses the host's memory in its own way, and computes no values.
_PERHAPS_THE_SIMULATIONS = (*NO_SHORTAGE, "host_memory", "shared_memory")


@dataclass(slots=True)
class Verdict:
    # None where it is too close to call.
    survived: bool | None
    summary: str
    # In the user's own spelling.
    reports: list[PostMortem]
    fixes: list[Fix] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def judge(start: Start, model: MemoryModel, typed: Launch) -> Verdict:
    """Return the verdict. A UserError says why the start gives none."""
    _refuse_inconclusive(start)
    card, failure = start.machine.card, start.failure
    reports = [replace(each, incident=_as_typed(each.incident, typed, card is not None)) for each in start.reports]
    fixes = next((report.incident.fixes for report in reports if failure and report.incident.id == failure.id), [])
    add_replays([report.incident for report in reports[-1:]], str(start.log))
    verdict = Verdict(start.survived, _summary(start), reports, fixes, _notes(start, model))
    if card and (call := close_call(model, known_error(model, card, start.survived), start.loads, start.survived)):
        error = format_bytes(call.error_bytes)
        verdict.survived, verdict.summary = None, f"Too close to call: {call.text}. The simulation can be {error} off."
        verdict.fixes = fixes or [with_command(fix, typed) for fix in fixes_for_close_call(model, call)]
    return verdict


def _refuse_inconclusive(start: Start) -> None:
    failure, failed = start.failure, start.failed_load
    if start.survived:
        refused = [load for load in start.loads if load.seconds is not None]
        if start.loads and not any(load.survived for load in start.loads):
            why = (refused or start.loads)[0].note
            raise UserError(f"no verdict, because the server took none of the loads. {why}")
    elif failure is None and not (failed and failed.phase == "kv_growth"):
        what = f"the load {failed.name} failed. {failed.note or ''}" if failed else "vLLM ended before it served."
        raise UserError(f"no verdict: {what.strip()} Nothing shows a lack of memory")
    elif failure and start.machine.card and failure.cause in _PERHAPS_THE_SIMULATIONS:
        raise UserError(f"no verdict: the command, this machine or the simulation is at fault. {failure.summary}")


def _summary(start: Start) -> str:
    failure, failed = start.failure, start.failed_load
    if start.survived:
        return _survival(start)
    at = f", at {failed.description}" if failed else ""
    if failure is None or (failure.cause == "kv_exhaustion" and not failure.fatal):
        return f"Runs out of KV cache{at}."
    stage = f" ({failure.stage.replace('_', ' ')})" if failure.stage else ""
    when = {"load": f" during start-up{stage}", "prefill": " in prefill", "decode": " in decode"}.get(failure.phase, "")
    if failure.cause in NO_SHORTAGE:
        return f"Fails{when}{at}, and nothing shows a lack of memory."
    memory = {"host_memory": "host memory", "shared_memory": "shared memory"}.get(failure.cause, "memory")
    return f"Runs out of {memory}{when}{at}."


def _survival(start: Start) -> str:
    tightest, carried = tightest_load(start.loads), sum(bool(load.survived) for load in start.loads)
    left = f", with at least {format_bytes(tightest.headroom_bytes or 0)} left" if tightest else ""
    refused = [load.name for load in start.loads if load.survived is None and load.seconds is not None]
    also = f"; it refused {listing(refused)}" if refused else ""
    if any(load.name == replay.NAME and load.seconds is None for load in start.loads):
        also += "; the incident's own requests were not sent"
    return f"Survives {counted(carried, 'load')}{left}{also}." if carried else "Starts, but no load was sent."


def _notes(start: Start, model: MemoryModel) -> list[str]:
    notes, card, failure = [newer_than_known(model.setup.launch.version)], start.machine.card, start.failure
    if start.snapshot and not (start.snapshot.probe and start.snapshot.probe.steps) and tightest_load(start.loads):
        notes.append(
            "The probe saw no steps, so the figures are NVML's. NVML counts what PyTorch has cached as used,"
            " so more may be left than it shows."
        )
    if card and card.overheads.guessed:
        notes.append(f"The memory that the driver and its libraries take on the {card.product} is a guess.")
    if failure and failure.cause == "other_process":
        notes.append("Another process held memory on the GPU during the rehearsal.")
    return [note for note in notes if note]


def _as_typed(incident: Incident, typed: Launch, simulated: bool) -> Incident:
    """Return the incident without the flags that the rehearsal added."""
    launch = replace(incident.launch, argv=typed.argv, typed=None, flags=typed.flags, flags_complete=True)
    fixes = [respelled(fix, incident.launch, launch) for fix in incident.fixes]
    provenance = "simulated" if simulated else incident.provenance
    return replace(incident, launch=launch, fixes=fixes, provenance=provenance, replay=None)
