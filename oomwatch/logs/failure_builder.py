"""One failure, put together from the many errors that ranks and processes print for it."""

import copy
import dataclasses
from dataclasses import dataclass, field
from enum import IntEnum

from oomwatch.engine.logs.errors import Error
from oomwatch.engine.logs.line import Line, quote
from oomwatch.logs.traces import MAX_FRAMES, Trace
from oomwatch.records.failure import Allocation, Evidence, Failure, Figures, Frame

_MAX_RELATED, _MAX_EVIDENCE, _MAX_GPUS = 8, 12, 64
_FIGURES = [figure.name for figure in dataclasses.fields(Figures)]
_NO_MEMORY_KINDS = ("other_error", "process_died")


class RootCauseRank(IntEnum):
    """How much an error says of the cause. The root error is the first of the highest rank."""

    WRAPPER = 0
    CONSEQUENCE = 1
    OWN = 2
    # No error says so, but the figures or the frames do.
    IMPLIED_MEMORY = 3
    HOST_KILL = 4
    MEMORY = 5


@dataclass(slots=True)
class LoggedError:
    """One error as one process printed it."""

    line: Line
    text: str
    error: Error
    rank: RootCauseRank
    trace: Trace = field(default_factory=Trace)

    @property
    def of_memory(self) -> bool:
        return self.error.kind not in _NO_MEMORY_KINDS


class FailureBuilder:
    def __init__(self, failure: Failure, root: LoggedError) -> None:
        self.failure, self.root = failure, root
        # Of its latest error.
        self.clock = root.line.clock
        self._root_frames: list[Frame] = []
        self._frames: dict[Frame, None] = {}
        self._quoted_gpus: set[int | None] = set()
        self._take_root(root)
        self._take_figures(root)

    def add(self, logged: LoggedError) -> None:
        """The same error may be added again, once more of its text has been read."""
        failure, root = self.failure, self.root
        if logged.line is root.line or _says_more(logged, root):
            if logged.line is not root.line and root.error.kind != logged.error.kind:
                self._relate(root)
            self._take_root(logged)
        elif logged.error.kind == root.error.kind and logged.of_memory and logged.error.allocation:
            self._quote_other_gpu(logged)
        else:
            self._relate(logged)
        if not self._root_frames and logged.rank == self.root.rank and logged.trace.frames:
            self._set_root_frames(logged.trace)
        self.add_frames(logged.trace.frames)
        self._take_figures(logged)
        failure.stamp = failure.stamp or logged.line.any_stamp

    def add_frames(self, frames: list[Frame]) -> None:
        for frame in frames:
            if frame not in self._frames and len(self.failure.frames) < 2 * MAX_FRAMES:
                self._frames[frame] = None
                self.failure.frames.append(frame)

    def quote(self, evidence: Evidence) -> None:
        quoted = self.failure.evidence
        if len(quoted) < _MAX_EVIDENCE and evidence not in quoted:
            quoted.append(evidence)

    def _take_root(self, logged: LoggedError) -> None:
        failure, evidence = self.failure, logged.line.evidence(logged.text)
        same_line = logged.line is self.root.line
        self.root = logged
        failure.kind, failure.message = logged.error.kind, quote(logged.text)
        failure.allocation = copy.deepcopy(logged.error.allocation)
        failure.related = [text for text in failure.related if text != failure.message]
        failure.evidence = [evidence, *failure.evidence[same_line : _MAX_EVIDENCE - 1]]
        self._quoted_gpus.add(failure.allocation.gpu if failure.allocation else None)
        if logged.trace.frames:
            self._set_root_frames(logged.trace)

    def _set_root_frames(self, trace: Trace) -> None:
        self._root_frames = list(trace.frames)
        own = dict.fromkeys(trace.frames)
        self.failure.frames = [*trace.frames, *(frame for frame in self._frames if frame not in own)]
        self._frames.update(own)
        if trace.innermost:
            self.quote(trace.innermost.evidence())

    def _take_figures(self, logged: LoggedError) -> None:
        failure, error = self.failure, logged.error
        for name in _FIGURES:
            if getattr(failure.figures, name) is None:
                setattr(failure.figures, name, getattr(error.figures, name))
        gpu = error.allocation.gpu if error.allocation else None
        if gpu is not None and gpu not in failure.gpus and len(failure.gpus) < _MAX_GPUS:
            failure.gpus = sorted([*failure.gpus, gpu])

    def _quote_other_gpu(self, logged: LoggedError) -> None:
        gpu = logged.error.allocation.gpu if logged.error.allocation else None
        if gpu not in self._quoted_gpus and len(self._quoted_gpus) < 3:
            self._quoted_gpus.add(gpu)
            self.quote(logged.line.evidence(logged.text))
        # "Failed to create weights: CUDA out of memory ..." says where, before it repeats the figures.
        if not logged.text.lstrip().startswith("torch."):
            self._relate(logged, quoted=False)

    def _relate(self, logged: LoggedError, quoted: bool = True) -> None:
        related = self.failure.related
        if len(related) >= _MAX_RELATED + logged.of_memory * _MAX_RELATED or logged.text.strip() in related:
            return
        text = quote(logged.text)
        if any(known.startswith(text) for known in (self.failure.message, *related)):
            return
        self.failure.related = [*(known for known in related if not text.startswith(known)), text]
        if quoted and logged.rank >= RootCauseRank.OWN and len(self.failure.related) > len(related):
            self.quote(logged.line.evidence(logged.text))


def _says_more(logged: LoggedError, root: LoggedError) -> bool:
    if logged.rank != root.rank:
        return logged.rank > root.rank
    new, old = logged.error.allocation, root.error.allocation
    if logged.error.kind != root.error.kind:
        # PyTorch's figures say more than NCCL's or a driver's bare "out of memory".
        return root.error.kind == "host_allocation" and _detail(new) > _detail(old)
    if root.error.kind == "free_memory_check" and new and old:
        return (new.free_bytes or 0) < (old.free_bytes or 0)
    return _detail(new) > _detail(old)


def _detail(allocation: Allocation | None) -> int:
    if allocation is None:
        return 0
    figures = (allocation.requested_bytes, allocation.free_bytes, allocation.torch_unallocated_bytes)
    return 1 + sum(figure is not None for figure in figures)
