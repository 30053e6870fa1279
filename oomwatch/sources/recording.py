"""A recorded server as the live sources would have observed it.

A recording has one JSON object a line: `t` in seconds, with the server's `pid`, a `log` line, a `metrics` scrape, an
`exit` status, or one of the OBSERVED records. A record's own times count from `t`, and only the probe's have any.
Other keys are not observations.
"""

import json
from collections.abc import Iterable
from typing import Any

from oomwatch.engine.metrics import parse_metrics
from oomwatch.records.codec import from_json, to_json
from oomwatch.records.observation import (
    GpuSurvey,
    GpuUse,
    LogChunk,
    Member,
    Observation,
    ProcessExit,
    ProcessSurvey,
    ScrapeFailed,
    StopRequest,
    shifted,
)
from oomwatch.records.probe import ProbeOom, ProbeStart, ProbeSteps

OBSERVED: dict[str, Any] = {
    "gpu_use": GpuUse,
    "gpus": GpuSurvey,
    "processes": ProcessSurvey,
    "process_exit": ProcessExit,
    "stop": StopRequest,
    "probe_start": ProbeStart,
    "probe_steps": ProbeSteps,
    "probe_oom": ProbeOom,
}
# The server of a recording that has no processes.
SERVER = Member(1, "vllm", "server")


def event_of(observation: Observation, now: float) -> dict[str, Any]:
    """Return what a recording keeps of it in a line whose `t` is `now`. That is nothing if it is not OBSERVED."""
    kind = next((kind for kind, record in OBSERVED.items() if isinstance(observation, record)), None)
    if kind is None:
        return {}
    fields = to_json(shifted(observation, -now))
    if not isinstance(observation, ProbeStart | ProbeSteps | ProbeOom):
        del fields["time"]
    return {kind: fields}


def read_recording(lines: Iterable[str], first_poll: float = 0) -> list[Observation]:
    """Return the observations, with times from the server's start. Polls come once a second, from `first_poll`."""
    observations: list[Observation] = []
    poll, metrics, server = first_poll, None, SERVER
    for event in map(json.loads, lines):
        while poll < event["t"]:
            scrape = parse_metrics(metrics, poll).scrape if metrics else None
            if server is SERVER:
                observations.append(ProcessSurvey(poll, SERVER.pid, poll, members=[SERVER]))
            observations.append(scrape or ScrapeFailed(poll, True))
            poll += 1
        for kind in OBSERVED.keys() & event.keys():
            observations.append(shifted(from_json(OBSERVED[kind], {"time": 0, **event[kind]}), event["t"]))
        if "pid" in event:
            server = Member(event["pid"], SERVER.name, SERVER.role)
        elif "log" in event:
            observations.append(LogChunk(event["t"], event["log"].encode() + b"\n"))
        elif "metrics" in event:
            metrics = event["metrics"]
        elif "exit" in event:
            metrics = None
            observations += [ProcessExit(event["t"], server, event["exit"]), ScrapeFailed(poll, True)]
    return observations
