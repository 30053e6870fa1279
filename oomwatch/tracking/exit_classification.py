"""Whether an ending was a failure, and what the sources other than the log add to it."""

import copy
import signal
from dataclasses import replace

from oomwatch.engine.logs.errors import status_of_exit_code
from oomwatch.records.failure import Evidence, Failure, FailureKind
from oomwatch.records.observation import ProcessExit
from oomwatch.records.probe import ProbeOom
from oomwatch.tracking.probed_failure import failure_of_oom
from oomwatch.tracking.server_run import Ending, ServerRun

ASKED_TO_STOP = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
# A server that has been idle for longer was more likely stopped.
SOON_SECONDS = 60


def failure_of(server_run: ServerRun, ending: Ending) -> Failure | None:
    """None for a clean stop, and for an end that nothing shows to be anything else."""
    logged, kind = server_run.logged_failure, _outside_kind(ending)
    asked = server_run.was_asked_to_stop(by=ending.time) or bool(ending.termination and ending.termination.requested)
    # Processes that are stopped together take each other's exits for failures.
    if asked and logged and logged.kind in ("process_died", "other_error"):
        logged = None
    if logged and _is_not_of_vllm(logged, server_run, ending):
        logged = None
    if (oom := _fatal_oom(server_run, ending)) and (logged is None or logged.kind in ("process_died", "other_error")):
        return _ended_by(oom, logged, server_run, ending)
    if logged is None and kind is None and (asked or not _died_silently(server_run, ending)):
        return None if asked else _vanished(server_run, ending)

    end = _logged_end(server_run, ending)
    evidence = end.evidence if end else _outside_evidence(server_run, ending)
    if logged:
        failure = copy.deepcopy(logged)
        if not server_run.historical and not failure.stamp and not failure.stage:
            # Without the log's clock, its key is the same in every start that fails alike.
            failure.key += _key(server_run, ending)
        # A memory error says more than the kill that followed. Any other error may come of the kill.
        if kind and failure.kind in ("process_died", "other_error"):
            failure.related.append(failure.message)
            failure.kind, failure.message = kind, evidence[0].text
    elif end:
        failure = replace(copy.deepcopy(end), kind=kind or end.kind, evidence=[])
    else:
        failure = Failure(kind or "process_died", evidence[0].text, key=_key(server_run, ending))
        failure.stage = server_run.run.stage if server_run.run else None
    failure.evidence += evidence
    if failure.figures.exit_status is None and failure.kind in ("process_died", "host_oom_kill", "probe_kill"):
        failure.figures.exit_status = _status(ending, ending.exits) or None
    if not server_run.historical:
        failure.time = ending.time
    elif ending.termination:
        failure.time = ending.termination.finished or failure.time
    failure.end = failure.time
    if failure.serving is None and not end:
        failure.serving = _was_serving(server_run)
    if server_run.is_headless and server_run.served_at is not None:
        # Its log may still stand at a stage of the start.
        failure.serving, failure.stage = True, None
    return failure


def job_finished(server_run: ServerRun, ending: Ending) -> bool:
    """Whether a job exited with 0 after an allocation had failed in its own code, not in vLLM's."""
    logged = server_run.logged_failure
    if logged is None or logged.kind != "gpu_allocation" or server_run.is_api_server or server_status(ending) != 0:
        return False
    return bool(logged.frames) and not any(frame.file.startswith("vllm") for frame in logged.frames)


def _vanished(server_run: ServerRun, ending: Ending) -> Failure | None:
    """Without a log or a status, a crash in a request's first step looks just like a stop."""
    # Counters that only reset may be those of another server behind the same address.
    over = ending.server_exited or (ending.gone and server_run.refused_since is not None)
    if server_run.run or server_run.may_have_failed_earlier or not over or server_status(ending) is not None:
        return None
    worked_at = max((each.end for each in server_run.serving.intervals if each.work.moved), default=None)
    if worked_at is None or ending.time - worked_at > SOON_SECONDS:
        return None
    evidence = _outside_evidence(server_run, ending)
    failure = Failure("process_died", evidence[0].text, _key(server_run, ending), time=ending.time, end=ending.time)
    failure.serving, failure.evidence = True, evidence
    failure.figures.seconds_since_work = max(0.0, ending.time - worked_at)
    return failure


def _fatal_oom(server_run: ServerRun, ending: Ending) -> ProbeOom | None:
    """A script that exits with 0 has caught the error. A server exits with 0 when its engine dies."""
    caught = not server_run.is_api_server and server_status(ending) == 0 and not server_run.logged_failure
    return None if caught or server_run.probe.survived else server_run.probe.oom_behind(ending.time)


def _ended_by(oom: ProbeOom, logged: Failure | None, server_run: ServerRun, ending: Ending) -> Failure:
    """`logged` is what the log has of it: only a death or another error that followed."""
    failure = failure_of_oom(oom, fatal=True)
    if logged:
        failure.related, failure.step, failure.stamp = [logged.message], logged.step, logged.stamp
        failure.evidence += logged.evidence
    failure.evidence += _outside_evidence(server_run, ending)
    return failure


def _logged_end(server_run: ServerRun, ending: Ending) -> Failure | None:
    """Return the end as the log shows it, by a paste or the next start, unless another source saw it."""
    run = server_run.run
    if run is None or server_run.scrape or ending.exits or ending.termination is not run.termination:
        return None
    return run.end if ending.gone and (run.termination or not run.fatal_failure) else None


def _is_not_of_vllm(logged: Failure, server_run: ServerRun, ending: Ending) -> bool:
    """An ordinary error of a command in which nothing of vLLM has shown."""
    process_in_view = server_run.pid is not None or bool(ending.exits)
    has_started = server_run.is_api_server or server_run.began_to_load
    in_its_code = any(frame.file.startswith("vllm") for frame in logged.frames)
    return logged.kind == "other_error" and process_in_view and not has_started and not in_its_code


def _was_serving(server_run: ServerRun) -> bool | None:
    if server_run.served_at is not None:
        return True
    # An application that embeds vLLM opens no port, so nothing but its log tells when its load was over.
    if server_run.loading_at is not None and server_run.is_api_server:
        return False
    return server_run.run.serving if server_run.run and not server_run.logged_failure else None


def _outside_kind(ending: Ending) -> FailureKind | None:
    termination = ending.termination
    if any(exit.oom_killed for exit in ending.exits) or (termination and termination.reason == "OOMKilled"):
        return "host_oom_kill"
    if termination and termination.probe_failure and not termination.requested:
        return "probe_kill"
    return None


def server_status(ending: Ending) -> int | None:
    return _status(ending, [exit for exit in ending.exits if exit.member.role == "server"])


def _died_silently(server_run: ServerRun, ending: Ending) -> bool:
    # Only the server's own status counts: in an orderly stop too, it kills its engine and workers.
    status = server_status(ending)
    if server_run.logged_stop or server_run.may_have_failed_earlier or status in ASKED_TO_STOP:
        return False
    if status:
        # Not where a command refused its arguments, an application chose its status, or vLLM never ran.
        signs = (server_run.is_api_server, server_run.began_to_load)
        return bool(ending.termination or server_run.scrape) or (any(signs) if status < 0 else all(signs))
    if _logged_end(server_run, ending):
        return True
    if server_run.historical:
        return False
    if ending.unhealthy:
        return server_run.served_at is not None
    if server_run.scrape is None:
        # An application may drop its engine, and end, without a word. A server says that it stops.
        if server_run.run is None or not ending.server_exited or status is not None:
            return False
        if server_run.is_headless:
            # It says nothing when it is stopped, either.
            return False
        return server_run.is_api_server or (server_run.run.serving is False and server_run.run.stage != "warmup")
    if not (ending.server_exited or ending.gone):
        return False
    # With a log, the lack of shutdown lines is the sign. Without one, only lost requests tell it from a stop.
    return server_run.run is not None or bool(server_run.serving.workload.running or server_run.serving.stall)


def _status(ending: Ending, exits: list[ProcessExit]) -> int | None:
    statuses = [exit.status for exit in exits]
    statuses.append(ending.termination.exit_code if ending.termination else None)
    return next((status_of_exit_code(status) for status in statuses if status), 0 if 0 in statuses else None)


def _key(server_run: ServerRun, ending: Ending) -> str:
    if server_run.historical and ending.termination:
        return ending.termination.key
    return f"ended {server_run.pid} {ending.time:.3f}"


def _outside_evidence(server_run: ServerRun, ending: Ending) -> list[Evidence]:
    evidence = []
    if termination := ending.termination:
        if termination.probe_failure:
            evidence.append(Evidence("kubernetes", None, termination.probe_failure))
        text = f"The container ended with reason {termination.reason}, exit code {termination.exit_code}"
        evidence.append(Evidence("kubernetes", None, text))
    # `run` and the process source may both report one exit.
    exits = sorted(ending.exits, key=lambda exit: (not exit.oom_killed, exit.status is None, exit.time))
    for exit in {exit.member.pid: exit for exit in reversed(exits)}.values():
        evidence.insert(len(evidence) if termination else 0, Evidence("process", None, describe_exit(exit)))
    if ending.unhealthy:
        evidence.append(Evidence("vllm_metrics", None, "The server answers, but /health says that its engine is dead"))
    closed = ending.gone and server_run.scrape
    return evidence[:6] or ([Evidence("vllm_metrics", None, "The server's port is gone")] if closed else [])


def describe_exit(exit: ProcessExit) -> str:
    text = f"{exit.member.name} (pid {exit.member.pid}) "
    if exit.status is None:
        text += "exited"
    elif exit.status < 0:
        text += f"was ended by signal {-exit.status} ({signal.strsignal(-exit.status)})"
    else:
        text += f"exited with status {exit.status}"
    return text + (", and its cgroup counted an OOM kill" if exit.oom_killed else "")
