"""The three memories together: the GPUs, the KV pool and the host."""

from dataclasses import replace

from oomwatch.memory.ledger import build_ledger
from oomwatch.records.launch import Launch, StartupMemory
from oomwatch.records.ledger import Ledger
from oomwatch.records.machine import HostState
from oomwatch.records.vocabulary import Phase
from oomwatch.tracking.gpus import TRACE_SECONDS, Gpus
from oomwatch.tracking.levels import HostLevel, PoolLevel
from oomwatch.tracking.server_run import Life
from oomwatch.tracking.state_at_failure import Scene


class Memories:
    def __init__(self) -> None:
        self.gpus, self.pool, self.host = Gpus(), PoolLevel(), HostLevel()
        # From the pod, for when the cgroup can't be read.
        self.host_limit: int | None = None

    def read_host(self, time: float, host: HostState) -> None:
        self.host.add(time, replace(host, cgroup_limit_bytes=host.cgroup_limit_bytes or self.host_limit))

    def host_at(self, now: float) -> HostState:
        return self.host.latest(now) or HostState(cgroup_limit_bytes=self.host_limit)

    def begin_life(self) -> None:
        for gpu in self.gpus.all():
            gpu.begin_life()

    def end_life(self, time: float) -> None:
        self.pool.end_life()
        for gpu in self.gpus.all():
            gpu.keep_trace(since=time - TRACE_SECONDS)

    def scene(self, life: Life, time: float, phase: Phase) -> Scene:
        gpus, host = self.gpus.tightest_first(time), self.host.fullest_before(time)
        if host is None and self.host_limit:
            host = HostState(cgroup_limit_bytes=self.host_limit)
        return Scene(
            gpus,
            host,
            workload=None if life.serving.is_blind(time) else life.serving.workload,
            phase=phase,
            trends=life.forecaster.trends(time, [state for state, _ in gpus], host or HostState()),
        )

    def ledger(self, life: Life, launch: Launch, now: float) -> Ledger:
        tightest, peak_used = next(iter(self.gpus.tightest_first(now, latest=True)), (None, None))
        if not life.ending:
            return build_ledger(launch, life.memory(), tightest, peak_used)
        # What a dead server printed no longer describes the GPU. Its incident keeps that.
        ledger = build_ledger(Launch(), StartupMemory(), tightest)
        return replace(ledger, unknown=dict.fromkeys(ledger.unknown, "no server is running"))
