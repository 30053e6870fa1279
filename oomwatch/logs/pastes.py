"""What people paste beside a log: a command or a script, `nvidia-smi`, `kubectl describe pod`, the kernel's lines."""

import copy
import re
from dataclasses import replace

from oomwatch.engine.flags import parse_float
from oomwatch.engine.logs import settings
from oomwatch.engine.logs.errors import Error, status_of_exit_code
from oomwatch.engine.logs.line import Line
from oomwatch.engine.logs.manifest import ManifestReader
from oomwatch.engine.logs.nvidia_smi import SmiReader
from oomwatch.engine.logs.pasted_command import CommandReader
from oomwatch.engine.logs.pod_description import Container, PodReader
from oomwatch.logs.failure_builder import LoggedError, RootCauseRank
from oomwatch.records.failure import Figures
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState, HostState
from oomwatch.records.run import Run
from oomwatch.records.units import KIB

_CGROUP = re.compile(r"\bmemory: usage (\d{1,15})kB, limit (\d{1,15})kB")
_MAX_CALL_CHARACTERS = 3000
_SIGTERM = -15


class Pastes:
    def __init__(self) -> None:
        self._commands, self._smi, self._pod = CommandReader(), SmiReader(), PodReader()
        self._manifest = ManifestReader()
        # The lines so far of a script's `LLM(`.
        self._call = ""
        self._script = Launch()
        self._host: HostState | None = None

    def read(self, line: Line) -> bool:
        """Whether the line is a paste's and nothing else."""
        text = line.text
        if line.level is None and self._commands.continues(text):
            return True
        if line.level is None and self._manifest.read(text):
            return True
        if self._commands.starts(text):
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
        if command and launch.argv is None:
            _complete(launch, command)

    def give_rest(self, runs: list[Run]) -> None:
        container = self._pod.container()
        launches = (container and container.launch(), self._manifest.launch(), self._script)
        for run in runs:
            for pasted in launches:
                if pasted and run.launch.argv is None:
                    _complete(run.launch, pasted)
            self._give_machine(run, container)

    def _give_machine(self, run: Run, container: Container | None) -> None:
        run.gpus = [_as_seen_by(run, gpu) for gpu in self._smi.gpus.values()]
        run.host = copy.copy(self._host)
        if container and container.memory_limit_bytes:
            run.host = replace(run.host or HostState(), cgroup_limit_bytes=container.memory_limit_bytes)
        for failure in run.failures:
            if failure.kind == "host_oom_kill" and run.host and failure.figures.host_limit_bytes is None:
                failure.figures.host_limit_bytes = run.host.cgroup_limit_bytes

    def ending(self) -> LoggedError | None:
        """How Kubernetes says that the container ended, where that is more than an exit."""
        container, probe = self._pod.container(), self._pod.probe_kill
        code = container.exit_code if container else None
        figures = Figures(exit_status=None if code is None else status_of_exit_code(code))
        if container and (line := container.oom_killed):
            return LoggedError(line, line.text, Error("host_oom_kill", figures=figures), RootCauseRank.HOST_KILL)
        if probe:
            return LoggedError(probe, probe.text, Error("probe_kill", figures=figures), RootCauseRank.PROBE)
        if container and (line := container.exited) and figures.exit_status not in (None, _SIGTERM):
            killed = (figures.exit_status or 0) < 0
            error = Error("process_died", figures=figures)
            return LoggedError(line, line.text, error, RootCauseRank.CONSEQUENCE) if killed else None
        return None


def _complete(launch: Launch, pasted: Launch) -> None:
    if launch.flags_complete and _contradicts(pasted, launch):
        return
    launch.argv = pasted.argv
    launch.model, launch.version = launch.model or pasted.model, launch.version or pasted.version
    launch.flags = {**pasted.flags, **launch.flags}
    launch.flags_complete |= pasted.flags_complete
    launch.env = {**launch.env, **pasted.env}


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
