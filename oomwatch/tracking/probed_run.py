"""What the probe has told of one start, worker by worker."""

import math
from dataclasses import dataclass, field, fields, replace

from oomwatch.records.launch import StartupMemory
from oomwatch.records.probe import ProbeFindings, ProbeOom, ProbeStart, ProbeSteps, Worker
from oomwatch.records.snapshot import ProbeStatus
from oomwatch.records.step import Step, StepReading, StepWork
from oomwatch.records.units import GIB
from oomwatch.tracking.probed_seconds import ProbedSeconds, ProbedWork, mean_of_engines

# A worker repeats its start every few seconds. One that is silent for this long has ended, or its probe is off.
SILENT_SECONDS = 10
MOST_WORKERS = 64
# A worker may still take the steps that were queued behind the one that failed.
QUEUED_SECONDS = 2
# The log's error and the probe's OOM are of one failure if they are this close.
SAME_FAILURE_SECONDS = 10
# After one rank's OOM the others wait for it, until NCCL's time-out ends them.
LONGEST_HANG_SECONDS = 600
# The encoder cache holds a batch's tokens: 32,768 of them, each with 16,384 two-byte values in the widest models.
LARGEST_ENCODER_CACHE_BYTES = GIB


@dataclass(slots=True)
class WorkerRun:
    worker: Worker
    heard_at: float = -math.inf
    memory: StartupMemory = field(default_factory=StartupMemory)
    steps: int = 0
    work: ProbedWork = field(default_factory=ProbedWork)
    largest: dict[StepWork, StepReading] = field(default_factory=dict)
    latest: ProbeSteps | None = None
    first_resident_bytes: int = 0
    most_reserved_bytes: int = 0
    has_encoded: bool = False

    def add(self, report: ProbeSteps) -> None:
        if self.latest is None:
            self.first_resident_bytes = report.resident_bytes
        self.latest = report
        self.most_reserved_bytes = max(self.most_reserved_bytes, report.reserved_bytes)
        self.steps += report.count
        self.work.add(report)
        for step in report.largest:
            self.has_encoded |= step.work == "encoder" or any(request.media_items for request in step.requests)
            if step.work not in self.largest or step.working_bytes > self.largest[step.work].working_bytes:
                self.largest[step.work] = step

    @property
    def growth_bytes(self) -> int:
        return max(0, self.latest.resident_bytes - self.first_resident_bytes) if self.latest else 0

    @property
    def cache_bytes(self) -> int:
        return max(0, self.most_reserved_bytes - self.latest.resident_bytes) if self.latest else 0

    @property
    def encoder_cache_bytes(self) -> int:
        """The part of the growth that may be the encoder cache, which fills slowly. The profiled peak includes it."""
        most = min(self.memory.activation_bytes or LARGEST_ENCODER_CACHE_BYTES, LARGEST_ENCODER_CACHE_BYTES)
        return min(self.growth_bytes, most) if self.has_encoded else 0

    @property
    def working_bytes(self) -> int:
        return max((step.working_bytes for step in self.largest.values()), default=0)

    @property
    def reusable_bytes(self) -> int:
        """The cache beyond the worst step or the profiled peak. It is negative until PyTorch has cached that much."""
        return self.cache_bytes - max(self.working_bytes, self.memory.activation_bytes or 0)

    @property
    def room_bytes(self) -> int:
        """What is left at its worst step. It is good only for comparing workers."""
        memory = self.memory
        held = (memory.weights_bytes, memory.kv_pool_bytes, memory.non_torch_bytes, memory.cuda_graph_bytes)
        peak = self.growth_bytes + (self.working_bytes or memory.activation_bytes or 0)
        return (memory.free_at_start_bytes or memory.total_bytes or 0) - sum(filter(None, held)) - peak


class ProbedRun:
    def __init__(self) -> None:
        self.seconds = ProbedSeconds()
        # The first rank's OOM in the latest failure, and whether that worker has worked since.
        self.oom: ProbeOom | None = None
        self.survived = False
        self._workers: dict[Worker, WorkerRun] = {}
        self._began, self._heard_at = math.inf, -math.inf

    def add(self, observation: ProbeStart | ProbeSteps | ProbeOom) -> None:
        time, worker = observation.time, observation.worker
        if worker not in self._workers and len(self._workers) == MOST_WORKERS:
            del self._workers[min(self._workers.values(), key=lambda run: run.heard_at).worker]
        run = self._workers.get(worker) or self._workers.setdefault(worker, WorkerRun(worker))
        run.heard_at, self._heard_at = max(run.heard_at, time), max(self._heard_at, time)
        self._began = min(self._began, observation.start if isinstance(observation, ProbeSteps) else time)
        oom = self.oom
        if isinstance(observation, ProbeStart):
            run.memory = observation.memory
        elif isinstance(observation, ProbeSteps):
            self.seconds.add(observation)
            if oom and oom.worker == worker and observation.start >= oom.time:
                if time <= oom.time + QUEUED_SECONDS:
                    # The error still holds the failed step's tensors, so these steps' sizes would mislead.
                    return
                self.survived = True
            run.add(observation)
        elif oom is None or time < oom.time or self.survived or time > oom.time + LONGEST_HANG_SECONDS:
            self.oom, self.survived = observation, False

    def died_of_oom(self, now: float) -> bool:
        """Whether an OOM was the last that its workers did before they fell silent."""
        return not self.is_on(now) and not self.survived and self.oom_behind(self._heard_at) is not None

    def of(self, worker: Worker) -> WorkerRun:
        return self._workers[worker]

    def is_on(self, now: float) -> bool:
        return now - self._heard_at < SILENT_SECONDS

    def workers(self) -> list[WorkerRun]:
        """Without those that fell silent while others went on."""
        return [run for run in self._workers.values() if self._heard_at - run.heard_at < SILENT_SECONDS]

    def work_in(self, second: int, now: float) -> ProbedWork | None:
        """None where the probe wasn't on."""
        if second + 1 <= self._began or (second >= self._heard_at and not self.is_on(now)):
            return None
        return self.seconds.at(second, self._engines())

    def complete(self, memory: StartupMemory, uuid: str | None) -> StartupMemory:
        """Return the log's figures, with the worker's where the log has none."""
        if (run := self._worker_on(uuid)) is None:
            return memory
        missing = [part.name for part in fields(memory) if getattr(memory, part.name) is None]
        missing += ["pool_committed"] if "kv_pool_bytes" in missing else []
        return replace(memory, **{name: getattr(run.memory, name) for name in missing})

    def oom_behind(self, time: float) -> ProbeOom | None:
        """The OOM that explains a failure at `time`."""
        if self.oom is None:
            return None
        longest = SAME_FAILURE_SECONDS if self.survived else LONGEST_HANG_SECONDS
        return self.oom if -SAME_FAILURE_SECONDS <= time - self.oom.time <= longest else None

    def findings(self, uuid: str | None, now: float, oom: ProbeOom | None = None) -> ProbeFindings | None:
        """Those of the worker that had `oom`, or else of the one on that GPU. None where the probe is off."""
        if oom is None and not self.is_on(now):
            return None
        run = (self._workers.get(oom.worker) if oom else None) or self._worker_on(uuid)
        return ProbeFindings(dict(run.largest), oom, run.cache_bytes) if run else None

    def status(self, largest_steps: list[Step]) -> ProbeStatus | None:
        if not self._workers:
            return None
        runs = sorted(self._workers.values(), key=lambda run: run.steps)
        steps = {run.worker.engine: run.steps for run in runs}
        dropped = dict(sorted((run.worker.engine, run.latest.dropped) for run in runs if run.latest))
        work = mean_of_engines({run.worker: run.work for run in runs}, len(steps))
        return ProbeStatus(
            sum(steps.values()), sum(dropped.values()), work.prefill_seconds, work.decode_seconds, largest_steps
        )

    def _engines(self) -> int:
        return len({worker.engine for worker in self._workers})

    def _worker_on(self, uuid: str | None) -> WorkerRun | None:
        """The tightest worker, where none is known to be on that GPU."""
        runs = [run for run in self.workers() if uuid and run.worker.uuid == uuid] or self.workers()
        # A worker whose start hasn't come in yet has no figures to compare.
        return min(runs, key=lambda run: (run.memory == StartupMemory(), run.room_bytes), default=None)
