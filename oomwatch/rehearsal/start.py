"""One start of the server: wait until it serves, send the loads, and read what its daemon recorded."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from oomwatch.records.errors import UserError
from oomwatch.records.incident import Incident
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.rehearsal import LoadResult
from oomwatch.records.shape import ModelShape
from oomwatch.records.snapshot import Snapshot
from oomwatch.records.timeline import Timeline
from oomwatch.records.units import format_duration
from oomwatch.rehearsal.figures import decode_note, with_figures
from oomwatch.rehearsal.limits import Limits
from oomwatch.rehearsal.loads import Load
from oomwatch.rehearsal.machine import Machine
from oomwatch.rehearsal.model import model_shape
from oomwatch.rehearsal.sender import Sender
from oomwatch.rehearsal.server import LOG_NAME, Server, started
from oomwatch.store.store import Store

_POLL_SECONDS = 0.5
# The probe reports within a second, and the timeline has one step of each phase a second. This keeps loads apart.
_GAP_SECONDS = 2.0
# vLLM's watchdog ends the server 5 s after its engine. An incident's evidence comes in that time.
_DYING_SECONDS = 30
# For the daemon to see a server that serves. On a busy machine it can be behind.
_DAEMON_SECONDS = 60

LoadsFor = Callable[[Limits], list[Load]]
Say = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Stage:
    """What all starts of a rehearsal share."""

    loads_for: LoadsFor
    # The card to simulate. None means this machine's own GPUs.
    simulated: GpuState | None
    share_gpu: bool
    start_seconds: float


@dataclass(slots=True)
class Start:
    machine: Machine
    log: Path
    # It served, and carried every load that it admitted.
    survived: bool = False
    loads: list[LoadResult] = field(default_factory=list)
    # Oldest first.
    reports: list[PostMortem] = field(default_factory=list)
    # The daemon's last state while the server was healthy, and what the server admitted.
    snapshot: Snapshot | None = None
    limits: Limits | None = None
    shape: ModelShape | None = None

    @property
    def failure(self) -> Incident | None:
        """The incident that ended it."""
        incidents = [] if self.survived else [report.incident for report in self.reports]
        return next((each for each in incidents if each.fatal), incidents[-1] if incidents else None)

    @property
    def failed_load(self) -> LoadResult | None:
        return next((load for load in self.loads if load.survived is False), None)


@dataclass(slots=True)
class _Sent:
    load: Load
    result: LoadResult
    began: float
    ended: float
    # The daemon's state before the first load, and after this one.
    idle: Snapshot
    after: Snapshot | None = None


def run_start(argv: list[str], launch: Launch, machine: Machine, stage: Stage, folder: Path, say: Say) -> Start:
    """Return how it went. A failure of the rehearsal or of the simulation is a UserError."""
    folder.mkdir()
    start, sent = Start(machine, folder / LOG_NAME), []
    try:
        with started(argv, machine.environment, folder) as server:
            ready = _await_serving(server, machine, stage.start_seconds, say)
            # vLLM has fetched the config by now.
            start.shape = model_shape(launch)
            sent = _send_all(start, server, ready, stage.loads_for, say) if ready else []
            say("stopping vLLM")
    finally:
        # Whatever else went wrong may have followed from this.
        _refuse_faults(machine)
    with Store.open_read_only(folder) as store:
        incidents = [each for each in store.each_incident() if _matters(each, start, sent)]
        start.reports = [store.report(each.id) or PostMortem(each) for each in reversed(incidents)]
        for index, each in enumerate(sent):
            if each.load.bursts:
                start.loads[index] = _measured(each, store.timeline(each.began, each.ended))
    if (failed := start.failed_load) and (failure := start.failure) and failure.fatal:
        # The fatal step is not among those that were measured.
        failed.phase, failed.working_bytes, failed.headroom_bytes, failed.note = failure.phase, None, None, None
    return start


def _await_serving(server: Server, machine: Machine, seconds: float, say: Say) -> Snapshot | None:
    """Return the daemon's state once the server is ready, or None if it failed."""
    deadline = time.monotonic() + seconds
    while not server.is_healthy():
        snapshot = server.snapshot()
        _refuse_faults(machine)
        if server.has_ended() or _is_fatal(snapshot):
            _await_end(server)
            return None
        step = snapshot.stage if snapshot else None
        if time.monotonic() > deadline:
            raise UserError(f"vLLM didn't serve within {format_duration(seconds)}; --timeout gives it longer")
        say(f"starting vLLM ({step.replace('_', ' ')})" if step else "starting vLLM")
        time.sleep(_POLL_SECONDS)
    deadline = time.monotonic() + _DAEMON_SECONDS
    while not ((snapshot := server.snapshot()) and snapshot.phase not in ("load", "down")):
        if server.has_ended() or time.monotonic() > deadline:
            break
        time.sleep(_POLL_SECONDS)
    if snapshot is None and not server.has_ended():
        raise UserError("the rehearsal's own daemon doesn't answer")
    return snapshot


def _send_all(start: Start, server: Server, ready: Snapshot, loads_for: LoadsFor, say: Say) -> list[_Sent]:
    sender, sent = Sender(server.url, server.key), []
    start.limits = sender.limits(ready.launch, ready.ledger.kv_tokens, start.shape, start.machine.gpu)
    # What the start left in the timeline must not pass for the first load's.
    time.sleep(_GAP_SECONDS)
    start.snapshot = idle = server.snapshot() or ready
    loads = loads_for(start.limits)
    for number, load in enumerate(loads, 1):
        if start.failed_load:
            start.loads.append(LoadResult(load.name, load.description, None, note="Not sent, after the failure."))
            continue
        say(f"load {number} of {len(loads)}, {load.description}")
        sent.append(_send(server, sender, load, idle))
        start.loads.append(sent[-1].result)
        start.snapshot = sent[-1].after or start.snapshot
    start.survived = start.failed_load is None and server.is_healthy()
    return sent


def _send(server: Server, sender: Sender, load: Load, idle: Snapshot) -> _Sent:
    began, result = time.time(), LoadResult(load.name, load.description, None, note=load.note)
    if not load.bursts:
        return _Sent(load, result, began, began, idle)
    # This also makes sure that the port is still the server's.
    outcome = sender.send(load) if server.is_healthy() else None
    ended = time.time() + _GAP_SECONDS / 2
    time.sleep(_GAP_SECONDS)
    after = server.snapshot()
    if outcome is None or not server.is_healthy() or _is_fatal(after):
        _await_end(server)
        result = replace(result, survived=False, seconds=outcome.seconds if outcome else 0)
        return _Sent(load, result, began, ended, idle)
    if outcome.end == "timeout":
        raise UserError(f"no verdict: under the load {load.name}, {outcome.note} --skip leaves a load out")
    result = replace(result, seconds=outcome.seconds, note=outcome.note)
    if load.pool_must_hold and outcome.pool_ran_out:
        result.survived, result.phase = False, "kv_growth"
    elif outcome.end != "refused":
        result.survived = outcome.end == "answered"
    return _Sent(load, result, began, ended, idle, after)


def _measured(sent: _Sent, timeline: Timeline) -> LoadResult:
    result = with_figures(sent.result, timeline, sent.after, sent.idle)
    result.phase = sent.result.phase or result.phase
    samples = any(burst.held_steps and burst.options for burst in sent.load.bursts)
    return replace(result, note=decode_note(timeline, result)) if samples else result


def _is_fatal(snapshot: Snapshot | None) -> bool:
    return bool(snapshot and snapshot.last_incident and snapshot.last_incident.fatal)


def _await_end(server: Server) -> None:
    deadline = time.monotonic() + _DYING_SECONDS
    while not server.has_ended() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _matters(incident: Incident, start: Start, sent: list[_Sent]) -> bool:
    """A load may fill the pool on purpose, and the rehearsal itself ends a server that survived."""
    if incident.fatal:
        return not start.survived
    return incident.cause != "kv_exhaustion" or any(each.load.pool_must_hold for each in sent)


def _refuse_faults(machine: Machine) -> None:
    if faults := machine.faults():
        raise UserError(f"no verdict, because the simulation failed: {'; '.join(faults[:3])}. Rehearse on a real GPU")
