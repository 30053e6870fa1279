"""One container's part of a Pod object."""

from dataclasses import dataclass
from typing import Any

from oomwatch.engine.command import container_command
from oomwatch.engine.container_variables import expand_variables
from oomwatch.engine.logs.pod_description import parse_quantity
from oomwatch.fleet.workload import workload_of
from oomwatch.records.launch import ContainerCommand
from oomwatch.sources.kubernetes.api import DENIED_RETRY_SECONDS, Json
from oomwatch.sources.kubernetes.formats import parse_time
from oomwatch.sources.source import Unavailable


@dataclass(frozen=True, slots=True)
class ContainerRun:
    """One run of the container."""

    id: str
    started: float | None
    ended: bool = False
    finished: float | None = None
    exit_code: int | None = None
    reason: str | None = None
    # It is the status's `lastState`, whose log is served as `previous`.
    previous: bool = False


@dataclass(frozen=True, slots=True)
class PodView:
    # When the request for it was sent.
    time: float
    uid: str
    argv: list[str] | None
    container: ContainerCommand
    env: dict[str, str]
    memory_limit_bytes: int | None
    restarts: int
    # Oldest first. Kubernetes remembers two at most.
    runs: list[ContainerRun]
    # The start-up probe has yet to succeed.
    starting: bool
    # The earliest that the start-up probe can give up, in seconds from the container's start.
    startup_allowance: float | None
    deletion_requested: float | None
    node: str | None
    workload: str | None
    address: str | None

    @property
    def running(self) -> ContainerRun | None:
        return next((run for run in self.runs if not run.ended), None)

    def run(self, run_id: str) -> ContainerRun | None:
        return next((run for run in self.runs if run.id == run_id), None)


def read_pod(pod: Json, container: str, time: float) -> PodView:
    try:
        return _read_pod(pod, container, time)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Unavailable(
            f"the Kubernetes API's answer is not a pod ({error!r:.100})",
            "Check that KUBERNETES_SERVICE_HOST is the Kubernetes API.",
            retry_seconds=DENIED_RETRY_SECONDS,
        ) from None


def _read_pod(pod: Json, container: str, time: float) -> PodView:
    specs = {spec["name"]: spec for spec in pod["spec"]["containers"]}
    if container not in specs:
        raise Unavailable(
            f"the pod has no container named {container}",
            f"Set --kubernetes-container to one of: {', '.join(specs)}.",
            retry_seconds=DENIED_RETRY_SECONDS,
        )
    spec = specs[container]
    statuses = _field(pod, "status", "containerStatuses") or []
    status: Json = next((status for status in statuses if status["name"] == container), {})
    env = _environment(spec)
    argv = [expand_variables(word, env) for word in (spec.get("command") or []) + (spec.get("args") or [])]
    # The status has the limit in force after a resize; the pod's own limit applies to a container without one.
    limits = (_field(holder, "resources", "limits", "memory") for holder in (status, spec, pod["spec"]))
    uid = str(pod["metadata"]["uid"])
    return PodView(
        time=time,
        uid=uid,
        argv=argv or None,
        container=container_command(spec.get("command") or [], spec.get("args") or []),
        env=env,
        memory_limit_bytes=parse_quantity(next(filter(None, limits), None)) or None,
        restarts=int(status.get("restartCount", 0)),
        runs=_runs(status, uid),
        starting=status.get("started") is False,
        startup_allowance=_startup_allowance(spec.get("startupProbe")),
        deletion_requested=_deletion_requested(pod["metadata"]),
        node=str(pod["spec"].get("nodeName") or "") or None,
        workload=_workload(pod["metadata"]),
        address=str(_field(pod, "status", "podIP") or "") or None,
    )


def _field(value: Any, *path: str) -> Any:
    for key in path:
        value = (value or {}).get(key)
    return value


def _workload(metadata: Json) -> str | None:
    owner: Json = next((each for each in metadata.get("ownerReferences") or [] if each.get("controller")), {})
    return workload_of(metadata.get("labels") or {}, owner.get("kind"), owner.get("name"))


def _environment(spec: Json) -> dict[str, str]:
    """Only values written in the pod: reading Secrets and ConfigMaps would take more rights."""
    env: dict[str, str] = {}
    for variable in spec.get("env") or []:
        if "valueFrom" in variable:
            env.pop(variable["name"], None)
        else:
            env[variable["name"]] = expand_variables(variable.get("value", ""), env)
    return env


def _runs(status: Json, uid: str) -> list[ContainerRun]:
    runs: dict[str, ContainerRun] = {}
    for state in ("lastState", "state"):
        if ending := _field(status, state, "terminated"):
            own_id = ending.get("containerID") or (status.get("containerID") if state == "state" else None)
            run = ContainerRun(
                id=str(own_id or f"{uid}/{ending.get('startedAt')}"),
                started=parse_time(ending.get("startedAt")),
                ended=True,
                finished=parse_time(ending.get("finishedAt")),
                exit_code=int(ending["exitCode"]),
                reason=str(ending["reason"]) if ending.get("reason") else None,
                previous=state == "lastState",
            )
            # For a container that it has lost track of, the kubelet makes up an exit with status 137.
            if run.reason != "ContainerStatusUnknown":
                runs[run.id] = run
    if (running := _field(status, "state", "running")) is not None:
        run_id = str(status.get("containerID") or f"{uid}/{running.get('startedAt')}")
        runs.setdefault(run_id, ContainerRun(run_id, parse_time(running.get("startedAt"))))
    return list(runs.values())


def _startup_allowance(probe: Json | None) -> float | None:
    if not probe:
        return None
    waits = probe.get("failureThreshold", 3) - 1
    return float(probe.get("initialDelaySeconds", 0) + waits * probe.get("periodSeconds", 10))


def _deletion_requested(metadata: Json) -> float | None:
    deadline = parse_time(metadata.get("deletionTimestamp"))
    return None if deadline is None else deadline - int(metadata.get("deletionGracePeriodSeconds") or 0)
