"""The three memories together: the GPUs, the KV pool and the host."""

from dataclasses import replace

from oomwatch.memory.ledger import build_ledger
from oomwatch.records.launch import Launch, StartupMemory
from oomwatch.records.ledger import Ledger
from oomwatch.records.machine import HostState
from oomwatch.records.shape import ModelShape
from oomwatch.records.vocabulary import Phase
from oomwatch.tracking.gpus import TRACE_SECONDS, Gpus
from oomwatch.tracking.levels import HostLevel, PoolLevel
from oomwatch.tracking.server_run import ServerRun
from oomwatch.tracking.state_at_failure import StateAtFailure


class MemoryTrackers:
    def __init__(self) -> None:
        self.gpus, self.pool, self.host = Gpus(), PoolLevel(), HostLevel()
        # From the pod, for when the cgroup can't be read.
        self.host_limit: int | None = None

    def read_host(self, time: float, host: HostState) -> None:
        self.host.add(time, replace(host, cgroup_limit_bytes=host.cgroup_limit_bytes or self.host_limit))

    def host_at(self, now: float) -> HostState:
        return self.host.latest(now) or HostState(cgroup_limit_bytes=self.host_limit)

    def begin_run(self) -> None:
        for gpu in self.gpus.all():
            gpu.begin_run()

    def end_run(self, time: float) -> None:
        self.pool.end_run()
        for gpu in self.gpus.all():
            gpu.keep_trace(since=time - TRACE_SECONDS)

    def at_failure(self, server_run: ServerRun, time: float, phase: Phase) -> StateAtFailure:
        gpus, host = self.gpus.tightest_first(time), self.host.fullest_before(time)
        if host is None and self.host_limit:
            host = HostState(cgroup_limit_bytes=self.host_limit)
        states, peak_used = [state for state, _ in gpus], gpus[0][1] if gpus else None
        workload = None if server_run.serving.is_blind(time) else server_run.serving.workload
        trends = server_run.forecaster.trends(time, states, host or HostState())
        return StateAtFailure(states, self.gpus.machine, host, workload, phase, trends, peak_used)

    def ledger(self, server_run: ServerRun, launch: Launch, now: float, shape: ModelShape | None) -> Ledger:
        tightest, peak_used = next(iter(self.gpus.tightest_first(now, latest=True)), (None, None))
        if not server_run.ending:
            return build_ledger(launch, server_run.memory(), tightest, peak_used, shape=shape)
        # What a dead server printed no longer describes the GPU. Its incident keeps that.
        ledger = build_ledger(Launch(), StartupMemory(), tightest)
        return replace(ledger, unknown=dict.fromkeys(ledger.unknown, "no server is running"))
