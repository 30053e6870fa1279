"""The timeline's steps: each second's largest of each phase, over all GPUs."""

from oomwatch.records.batch import REVISION_SECONDS
from oomwatch.records.machine import GpuState
from oomwatch.records.probe import Worker
from oomwatch.records.step import Step, StepReading
from oomwatch.records.vocabulary import Phase


def step_of(reading: StepReading, worker: Worker, gpu: GpuState) -> Step:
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


class TimelineSteps:
    def __init__(self) -> None:
        # By second and phase: the working memory of the largest step, and the steps that are still to be sent.
        self._sizes: dict[tuple[int, Phase], int] = {}
        self._new: dict[tuple[int, Phase], Step] = {}

    def add(self, step: Step) -> None:
        key = (int(step.time), step.phase)
        if step.working_bytes > self._sizes.get(key, -1):
            self._sizes[key], self._new[key] = step.working_bytes, step

    def collect(self) -> list[Step]:
        if self._new:
            # Counted from the steps, not the clock: a long step is reported long after it began.
            since = max(second for second, _ in self._new) - REVISION_SECONDS
            self._sizes = {key: size for key, size in self._sizes.items() if key[0] >= since}
        new, self._new = self._new, {}
        return list(new.values())
