"""A server's run as a Start. `explain` and the daemon share it."""

import hashlib
from dataclasses import replace

from oomwatch.records.incident import Comparison, Event, Incident
from oomwatch.records.start import Identity, Outcome, Start, WorstPeak
from oomwatch.tracking.exit_classification import ASKED_TO_STOP, failure_of, job_finished, server_status
from oomwatch.tracking.server_run import Ending, ServerRun


def start_of(server_run: ServerRun, number: int, uuid: str | None = None) -> Start:
    """Return what the run itself tells, which is neither its ledger nor its peak. `uuid` is its tightest GPU's."""
    launch, run, scrape, ending = server_run.launch(), server_run.run, server_run.scrape, server_run.ending
    events = [event for event in (run.started, run.served) if event] if run else []
    stamps = [event.stamp for event in events if event.stamp]
    identity = Identity(server_run.pid, scrape.started if scrape else None, stamps)
    began = run.started if run and run.started else Event("")
    time = server_run.began if server_run.pid else identity.process_start_time or began.time
    served = server_run.served_at is not None or bool(run and run.serving)
    return Start(
        hashlib.sha256(repr((number, time, identity)).encode()).hexdigest()[:12],
        number,
        time,
        began.stamp,
        launch.version,
        launch.flags,
        served,
        _outcome(server_run, ending) if ending else "serving" if served else "loading",
        None if ending is None or server_run.historical else ending.time,
        launch=launch,
        memory=server_run.memory(uuid),
        compiled=run.compiled if run and run.started else None,
        identity=identity,
    )


def ended_by(start: Start, incident: Incident) -> Start:
    """Return the start with the fatal incident, and with its ledger unless an earlier peak was worse."""
    start = replace(start, outcome="failed", incident_id=incident.id, cause=incident.cause)
    start.end, ledger, peak = start.end or incident.time, incident.ledger, start.worst_peak
    used = None
    if ledger.total_bytes and ledger.basis.get("headroom_bytes") == "measured":
        used = ledger.total_bytes - (ledger.headroom_bytes or 0)
    if used and (peak is None or used > peak.used_bytes):
        start.worst_peak, start.ledger = WorstPeak(used, incident.time, incident.phase), ledger
    elif not start.served or start.ledger.total_bytes is None:
        start.ledger = ledger
    return start


def shrinking_before(incident: Incident, start: Start) -> Comparison | None:
    """Return what had shrunk. A loss of memory says nothing of a failure that had another cause."""
    tells = start.comparison and start.comparison.summary and incident.cause not in ("not_memory", "killed")
    return start.comparison if tells else None


def _outcome(server_run: ServerRun, ending: Ending) -> Outcome:
    if failure_of(server_run, ending) and not job_finished(server_run, ending):
        return "failed"
    asked = server_run.was_asked_to_stop(by=ending.time) or bool(ending.termination and ending.termination.requested)
    return "stopped" if asked or server_run.logged_stop or server_status(ending) in (0, *ASKED_TO_STOP) else "unknown"
