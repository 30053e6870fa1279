"""What vLLM's processes, its GPUs and the probe have shown lately, as evidence of a stall."""

from collections import deque

from oomwatch.engine.steps import COMPILERS
from oomwatch.records.machine import GpuState
from oomwatch.records.observation import Member, Observation, ProcessSurvey, Xid
from oomwatch.records.probe import ProbeStart, ProbeSteps, Worker
from oomwatch.records.stall import StallSigns
from oomwatch.tracking.probed_run import MOST_WORKERS, SILENT_SECONDS

# A process is judged on this many surveys, which come about once a second.
SURVEYS = 10
# Of one core. A process that waits takes a few percent, and one that shares its core with others less than all of it.
BUSY_SHARE = 0.2
# The error that hangs an engine comes at about the time of its last step.
XID_LEAD_SECONDS = 10


class RecentSigns:
    """Times are those of the caller's clock."""

    def __init__(self) -> None:
        self.stopped_since: dict[Member, float] = {}
        self._surveys: deque[ProcessSurvey] = deque(maxlen=SURVEYS)
        self._xids: deque[tuple[float, int]] = deque(maxlen=8)
        self._heard_at: dict[Worker, float] = {}
        self._probed_prefill: bool | None = None

    def observe(self, observation: Observation, time: float) -> None:
        match observation:
            case ProcessSurvey(members=members, states=states):
                self._surveys.append(ProcessSurvey(observation.time, observation.pid, members=members, states=states))
                pids = {state.pid for state in states if state.blocked == "stopped"}
                stopped = [member for member in members if member.pid in pids and member.role != "helper"]
                self.stopped_since = {member: self.stopped_since.get(member, time) for member in stopped}
            case Xid():
                self._xids.append((time, observation.code))
            case ProbeStart() if observation.worker in self._heard_at or len(self._heard_at) < MOST_WORKERS:
                self._heard_at[observation.worker] = time
            case ProbeSteps():
                self._probed_prefill = observation.prefill_seconds > 0

    def since(self, began: float, now: float, gpus: list[GpuState]) -> StallSigns:
        """Return the signs of a stall that `began` then."""
        members = [each for each in self._surveys[-1].members if each.role != "helper"] if self._surveys else []
        shares = self._cpu_shares()
        busy = [member for member in members if shares.get(member.pid, 0) >= BUSY_SHARE]
        # An engine that waits for its workers spins, so only the innermost processes tell.
        role = next((role for role in ("worker", "engine") if any(each.role == role for each in members)), "server")
        helpers = (member for survey in reversed(self._surveys) for member in survey.members)
        heard_at = max(self._heard_at.values(), default=0)
        silent = {worker.rank for worker, at in self._heard_at.items() if heard_at - at >= SILENT_SECONDS}
        return StallSigns(
            stopped=list(self.stopped_since),
            uninterruptible=[member for member in members if self._stays_uninterruptible(member)],
            busy=busy,
            compiler=next((member for member in helpers if member.name in COMPILERS), None),
            computing=any(member.role == role for member in busy) if shares else None,
            utilization={gpu.gpu: gpu.utilization for gpu in gpus if gpu.utilization is not None},
            xids=sorted({code for time, code in self._xids if time >= began - XID_LEAD_SECONDS}),
            silent_ranks=sorted(silent) if now - heard_at < SILENT_SECONDS else [],
            probed_prefill=self._probed_prefill,
        )

    def _cpu_shares(self) -> dict[int, float]:
        if not self._surveys or (seconds := self._surveys[-1].time - self._surveys[0].time) <= 0:
            return {}
        before = {state.pid: state.cpu_seconds for state in self._surveys[0].states}
        states = (state for state in self._surveys[-1].states if state.pid in before)
        return {state.pid: (state.cpu_seconds - before[state.pid]) / seconds for state in states}

    def _stays_uninterruptible(self, member: Member) -> bool:
        wanted = (member.pid, "uninterruptible")
        return all(any((each.pid, each.blocked) == wanted for each in survey.states) for survey in self._surveys)
