"""The probe's reports as they come in, handed to the server run and the GPU that they belong to."""

from oomwatch.records.batch import REVISION_SECONDS
from oomwatch.records.probe import ProbeOom, ProbeSteps, Worker
from oomwatch.records.snapshot import GpuStatus, ProbeStatus
from oomwatch.records.step import Step, StepReading, largest_of_each_phase
from oomwatch.records.vocabulary import Phase
from oomwatch.tracking.gpus import Gpu, Gpus
from oomwatch.tracking.lifecycle import Lifecycle
from oomwatch.tracking.probed_run import WorkerRun
from oomwatch.tracking.probed_seconds import ProbedWork


class ProbeFeed:
    def __init__(self, lifecycle: Lifecycle, gpus: Gpus) -> None:
        self._lifecycle, self._gpus = lifecycle, gpus
        # By second and phase: the working memory of the largest step, and the steps that are still to be sent.
        self._sizes: dict[tuple[int, Phase], int] = {}
        self._new: dict[tuple[int, Phase], Step] = {}

    def read(self, report: ProbeSteps | ProbeOom) -> None:
        """Take a report of the present run."""
        readings = report.largest if isinstance(report, ProbeSteps) else [report.step]
        gpu = self._gpu_of(report.worker)
        gpu.steps.add(readings)
        if isinstance(report, ProbeSteps):
            gpu.reusable_bytes = self._lifecycle.server_run.probe.of(report.worker).reusable_bytes
        for reading in readings:
            key = (int(reading.time), reading.phase)
            if reading.working_bytes > self._sizes.get(key, -1):
                self._sizes[key], self._new[key] = reading.working_bytes, self._step(reading, report.worker)

    def collect_steps(self) -> list[Step]:
        """Return each second's largest step of each phase, where it is new."""
        if self._new:
            # Counted from the steps, not the clock: a long step is reported long after it began.
            since = max(second for second, _ in self._new) - REVISION_SECONDS
            self._sizes = {key: size for key, size in self._sizes.items() if key[0] >= since}
        new, self._new = self._new, {}
        return list(new.values())

    def work_in(self, second: int, now: float) -> ProbedWork | None:
        server_run = self._lifecycle.server_run
        return None if server_run.ended_before(second) else server_run.probe.work_in(second, now)

    def workers(self, now: float) -> dict[Gpu, WorkerRun]:
        """Those whose probe is on."""
        server_run = self._lifecycle.server_run
        workers = server_run.probe.workers() if server_run.probe.is_on(now) and not server_run.ending else []
        return {self._gpu_of(run.worker): run for run in workers}

    def gpu_statuses(self, now: float) -> list[GpuStatus]:
        latest = {gpu: run.latest for gpu, run in self.workers(now).items() if run.latest}
        statuses = {gpu: gpu.status(now) for gpu in self._gpus.all()}
        for gpu, report in latest.items():
            statuses[gpu].resident_bytes, statuses[gpu].reserved_bytes = report.resident_bytes, report.reserved_bytes
        return list(statuses.values())

    def status(self) -> ProbeStatus | None:
        probe = self._lifecycle.server_run.probe
        steps = [self._step(reading, run.worker) for run in probe.workers() for reading in run.largest.values()]
        return probe.status(largest_of_each_phase(steps))

    def _gpu_of(self, worker: Worker) -> Gpu:
        return self._gpus.of_worker(worker, alone=len(self._lifecycle.server_run.probe.workers()) == 1)

    def _step(self, reading: StepReading, worker: Worker) -> Step:
        gpu = self._gpu_of(worker).state
        return Step(
            reading.time,
            gpu.gpu,
            reading.phase,
            reading.prefill_tokens,
            reading.decode_tokens,
            reading.working_bytes,
            reading.requests,
            uuid=gpu.uuid,
            rank=worker.rank,
            seconds=reading.seconds,
            work=reading.work,
        )
