"""What people paste beside a log: a command or a script, `nvidia-smi`, `kubectl describe pod`, the kernel's lines."""

import copy
import re
from dataclasses import replace

from oomwatch.engine.flags import parse_float
from oomwatch.engine.logs import settings
from oomwatch.engine.logs.errors import status_of_exit_code
from oomwatch.engine.logs.line import Line, quote
from oomwatch.engine.logs.manifest import ManifestReader
from oomwatch.engine.logs.nvidia_smi import SmiReader
from oomwatch.engine.logs.pasted_command import CommandReader
from oomwatch.engine.logs.pod_description import Container, PodReader
from oomwatch.fleet.shown_pods import ShownPods
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState, HostState
from oomwatch.records.observation import Termination
from oomwatch.records.origin import Origin
from oomwatch.records.run import Run
from oomwatch.records.units import KIB

_CGROUP = re.compile(r"\bmemory: usage (\d{1,15})kB, limit (\d{1,15})kB")
_MAX_CALL_CHARACTERS = 3000


class Pastes:
    def __init__(self) -> None:
        self._commands, self._smi, self._pod = CommandReader(), SmiReader(), PodReader()
        self._manifest, self._shown = ManifestReader(), ShownPods()
        # The lines so far of a script's `LLM(`.
        self._call = ""
        self._script = Launch()
        self._host: HostState | None = None

    def read(self, line: Line) -> bool:
        """Whether the line is a paste's and nothing else."""
        text = line.text
        self._shown.read(line)
        if line.level is None and (self._commands.continues(text) or self._manifest.read(text)):
            return True
        if self._commands.starts(text, logged=line.level is not None):
            return True
        if line.stamp:
            return False
        if cgroup := _CGROUP.search(text, 0, 400):
            self._host = HostState(cgroup_used_bytes=int(cgroup[1]) * KIB, cgroup_limit_bytes=int(cgroup[2]) * KIB)
            return True
        if self._call or settings.opens_call(text):
            self._call += text[:_MAX_CALL_CHARACTERS].partition("#")[0]
            settings.read_call(self._call, self._script)
            if self._call.count("(") <= self._call.count(")") or len(self._call) > _MAX_CALL_CHARACTERS:
                self._call = ""
        return line.level is None and (
            self._pod.read(line) or self._smi.read(text) or self._commands.read_variable(text)
        )

    @property
    def has_command(self) -> bool:
        return self._commands.launch is not None

    def give_command(self, launch: Launch) -> None:
        """The command read last is this launch's. What the log itself says wins."""
        command, self._commands = self._commands.launch, CommandReader(env=self._commands.env)
        launch.env = {**self._commands.env, **launch.env}
        _complete(launch, command)

    def give_rest(self, runs: list[Run]) -> None:
        container = self._pod.container() or Container()
        host, limit = self._host, container.memory_limit_bytes
        host = replace(host or HostState(), cgroup_limit_bytes=limit) if limit else host
        # Failures from several files may be those of several pods.
        files = {failure.evidence[0].source for run in runs for failure in run.failures if failure.evidence}
        for run in runs:
            run.origin = self._shown.origin() if len(files) < 2 else Origin()
            for pasted in (container.launch(), self._manifest.launch(), self._script):
                _complete(run.launch, pasted)
            run.launch.embedded |= self._script.embedded and not (run.is_server or run.launch.argv)
            run.gpus, run.host = [_as_seen_by(run, gpu) for gpu in self._smi.gpus.values()], copy.copy(host)
            for failure in filter(None, [*run.failures, run.end]):
                if host and (failure.kind == "host_oom_kill" or container.oom_killed):
                    failure.figures.host_limit_bytes = failure.figures.host_limit_bytes or host.cgroup_limit_bytes

    def termination(self) -> tuple[Termination, Line] | None:
        """Return how Kubernetes says that the container ended, and the line that says it."""
        container, probe = self._pod.container() or Container(), self._pod.probe_kill
        # A status of its own came with an error, which the paste lacks.
        by_signal = status_of_exit_code(container.exit_code or 0) < 0
        line = container.oom_killed or probe or (container.exited if by_signal else None)
        reason = "OOMKilled" if container.oom_killed else None
        termination = Termination("", container.exit_code, reason, probe_failure=quote(probe.text) if probe else None)
        return (termination, line) if line else None


def _complete(launch: Launch, pasted: Launch | None) -> None:
    if pasted and launch.argv is None and not (launch.flags_complete and _contradicts(pasted, launch)):
        add_command(launch, pasted, certain=False)


def add_command(launch: Launch, command: Launch, certain: bool) -> None:
    """Complete a logged launch. The log's flags win over a paste's, but not over those of the process itself."""
    if command.argv:
        launch.argv, launch.typed, launch.container = command.argv, command.typed, command.container
    launch.model, launch.version = launch.model or command.model, launch.version or command.version
    launch.flags = {**launch.flags, **command.flags} if certain else {**command.flags, **launch.flags}
    launch.flags_complete |= command.flags_complete
    launch.env = {**launch.env, **command.env}


def _contradicts(pasted: Launch, logged: Launch) -> bool:
    """People also paste the other commands that they tried."""
    pairs = (
        (parse_float(pasted.flags[flag]), parse_float(logged.flags[flag]))
        for flag in pasted.flags
        if flag in logged.flags
    )
    if any(typed != shown for typed, shown in pairs if typed is not None and shown is not None and typed > 0):
        return True
    names = {
        model.rstrip("/").rpartition("/")[2] for model in (pasted.model, logged.model) if model and "$" not in model
    }
    return len(names) > 1


def _as_seen_by(run: Run, gpu: GpuState) -> GpuState:
    """A server that was refused its memory holds none, so a vLLM process on its GPU is an earlier one."""
    gpu = copy.deepcopy(gpu)
    if any(failure.kind == "free_memory_check" for failure in run.failures):
        gpu.processes = [replace(each, owner="leftover") if each.owner == "vllm" else each for each in gpu.processes]
    return gpu
