"""The plots that share the chart's time axis. A plot without data is left out."""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from oomwatch.records.timeline import GpuSample, Timeline
from oomwatch.records.units import GIB, MIB
from oomwatch.records.vocabulary import Phase
from oomwatch.report.chart.geometry import (
    Scale,
    Tick,
    Values,
    roomiest_spot,
    round_up,
    round_up_bytes,
    sample_intervals,
    step_path,
    trace_path,
)
from oomwatch.report.chart.owners import LAYERS, Layer, stack, with_ledger_held
from oomwatch.report.chart.peaks import PeakMark, place_peaks, place_steps
from oomwatch.report.thinning import greatest
from oomwatch.report.wording import percent, size, size_of

# The close-up is drawn where a serving GPU's use moves, and only within this top share of it.
_CLOSE_UP_SHARE, _CLOSE_UP_MIN_BYTES = 0.3, 64 * MIB
# Over a longer range, a second is too narrow to show what happened within it.
_TRACED_SECONDS = 900


class Device(NamedTuple):
    """A GPU. The UUID tells MIG devices apart, since they share their parent's number."""

    number: int
    uuid: str


@dataclass(frozen=True, slots=True)
class Series:
    """A row of the hover box."""

    label: str
    unit: Literal["bytes", "share", "count"]
    values: Values
    swatch: str | None = None


@dataclass(frozen=True, slots=True)
class LayerName:
    """A name written into its layer, which then needs neither colour nor legend."""

    style: str
    text: str
    x: float
    y: float


@dataclass(slots=True)
class Panel:
    title: str
    note: str
    height: Literal["tall", "medium", "short", "strip"]
    ticks: list[Tick] = field(default_factory=list)
    # As (style, path), in painting order.
    areas: list[tuple[str, str]] = field(default_factory=list)
    lines: list[tuple[str, str]] = field(default_factory=list)
    # As (style, label).
    legend: list[tuple[str, str]] = field(default_factory=list)
    names: list[LayerName] = field(default_factory=list)
    peaks: list[PeakMark] = field(default_factory=list)
    series: list[Series] = field(default_factory=list)


class Panels:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._samples = timeline, with_ledger_held(timeline.samples)
        self._time = Scale(timeline.start, timeline.end)
        self._columns = [
            (self._time.across(start), self._time.across(end)) for start, end in sample_intervals(timeline)
        ]
        self._gpus: dict[Device, list[GpuSample | None]] = {}
        for position, sample in enumerate(self._samples):
            for use in sample.gpus:
                if (gpu := Device(use.gpu, use.uuid)) not in self._gpus:
                    self._gpus[gpu] = [None] * len(self._samples)
                self._gpus[gpu][position] = use

    def build(self, focus: int | None) -> list[Panel]:
        """GPU `focus`, or else the tightest, is drawn large, and the others as strips."""
        panels: list[Panel | None] = []
        if self._gpus:
            main = min(self._gpus, key=lambda gpu: (gpu.number != focus, self._least_free(gpu)))
            close_up = self._close_up(main)
            stacks = [self._main_gpu(main, label_peaks=close_up is None)]
            stacks += [self._strip(gpu) for gpu in sorted(self._gpus) if gpu != main]
            drawn = {style for panel in stacks for style, _ in panel.areas}
            stacks[0].legend[:0] = [(layer, label) for layer, label in LAYERS.items() if layer in drawn]
            panels += [stacks[0], close_up, *stacks[1:]]
        return [panel for panel in (*panels, self._steps(), self._kv_pool(), self._host(), self._requests()) if panel]

    def _name(self, gpu: Device) -> str:
        shared = sum(other.number == gpu.number for other in self._gpus) > 1
        return gpu.uuid[:8] if shared else f"GPU {gpu.number}"

    def _used(self, gpu: Device) -> list[int | None]:
        return [use.max_bytes if use else None for use in self._gpus[gpu]]

    def _capacity(self, gpu: Device) -> int | None:
        return greatest(use.total_bytes for use in self._gpus[gpu] if use)

    def _least_free(self, gpu: Device) -> int:
        return (self._capacity(gpu) or 0) - (greatest(self._used(gpu)) or 0)

    def _scale(self, gpu: Device) -> Scale:
        most, capacity = greatest(self._used(gpu)) or 0, self._capacity(gpu)
        return Scale(0, max(capacity, most) if capacity else round_up_bytes(most))

    def _stacked(self, gpu: Device, layers: list[Layer]) -> Panel:
        used, capacity, scale = self._used(gpu), self._capacity(gpu), self._scale(gpu)
        panel = Panel(self._name(gpu), f"peak {size_of(greatest(used), capacity)}", "strip")
        # Each layer is filled down to zero, and the lower ones are painted over it.
        self._draw(panel, scale, {layer.style: layer.tops for layer in reversed(layers)}, used, capacity)
        panel.series = [Series(f"{panel.title} in use", "bytes", used)]
        return panel

    def _strip(self, gpu: Device) -> Panel:
        layers = stack(self._samples, self._gpus[gpu])
        panel = self._stacked(gpu, layers)
        panel.series += [_layer_series(layer) for layer in layers if layer.style == "other_processes"]
        return panel

    def _main_gpu(self, gpu: Device, label_peaks: bool) -> Panel:
        layers, scale = stack(self._samples, self._gpus[gpu]), self._scale(gpu)
        panel = self._stacked(gpu, layers)
        panel.title += " memory" if len(self._gpus) == 1 else f" memory, of {len(self._gpus)} GPUs"
        panel.height, panel.ticks = "tall", _size_ticks(scale)
        panel.series += map(_layer_series, reversed(layers))
        for layer in layers:
            if spot := roomiest_spot(self._columns, layer.bottoms, layer.tops, scale):
                panel.names.append(LayerName(layer.style, LAYERS[layer.style], *spot))
        panel.peaks = self._peaks("gpu", scale, gpu, label_peaks)
        panel.legend = [("limit", "Capacity")] if self._capacity(gpu) else []
        panel.legend += [("peak", "Peak")] if panel.peaks else []
        return panel

    def _close_up(self, gpu: Device) -> Panel | None:
        """The top of the GPU, enlarged: on the full scale, the rises that end a server are a pixel high."""
        used, capacity = self._used(gpu), self._capacity(gpu)
        if not capacity:
            return None
        serving = [
            value
            for sample, value in zip(self._samples, used, strict=True)
            if value and value >= capacity * (1 - _CLOSE_UP_SHARE) and sample.phase not in ("load", "down", "unknown")
        ]
        if not serving or max(serving) - min(serving) < _CLOSE_UP_MIN_BYTES:
            return None
        depth = min(round_up_bytes(max(capacity - min(serving), 0) * 1.1), capacity)
        scale = Scale(capacity - depth, capacity)
        shown = [value if value and value >= scale.low else None for value in used]
        least = size(max(self._least_free(gpu), 0))
        panel = Panel(f"Close-up: the top {size(depth)} of {self._name(gpu)}", f"{least} free at the peak", "medium")
        panel.ticks = [Tick(0, "full"), Tick(50, f"-{size(depth / 2)}"), Tick(100, f"-{size(depth)}")]
        self._draw(panel, scale, {"in_use": shown}, shown, capacity)
        if trace := self._trace(gpu, scale):
            panel.lines.append(("trace", trace))
            panel.legend = [("in_use", "Each column's maximum"), ("trace", "Every reading")]
        panel.peaks = self._peaks("gpu", scale, gpu)
        return panel

    def _trace(self, gpu: Device, scale: Scale) -> str:
        """A line through every reading, drawn only where use fell again. The samples already show a rise that stays."""
        if self._time.high - self._time.low > _TRACED_SECONDS:
            return ""
        traces = (trace.points for trace in self._timeline.traces if trace.uuid == gpu.uuid)
        return "".join(
            trace_path(points, self._time, scale)
            for points in traces
            if any(scale.low <= later < earlier for (_, earlier), (_, later) in pairwise(points))
        )

    def _steps(self) -> Panel | None:
        """Each phase's largest step in each sample. NVML misses a step that fits in PyTorch's cache."""
        steps = self._timeline.steps
        if not steps or not self._samples:
            return None
        prefill, decode = self._working("prefill"), self._working("decode")
        most = max(step.working_bytes for step in steps)
        # Room above the largest for its mark.
        scale = Scale(0, round_up_bytes(most * 1.1))
        panel = Panel("Working memory of a step", f"peak {size(most)}", "medium")
        panel.ticks = [Tick(0, size(scale.high)), Tick(50, size(scale.high / 2)), Tick(100, "0")]
        panel.areas = [("prefill", step_path(self._columns, prefill, scale, filled=True))]
        panel.lines = [("decode_line", step_path(self._columns, decode, scale, filled=False))]
        panel.peaks = place_steps(steps, self._time, scale)
        panel.legend = [("prefill", "Prefill"), ("decode_line", "Decode")]
        panel.series = [
            Series("Largest prefill step", "bytes", prefill, "prefill"),
            Series("Largest decode step", "bytes", decode, "decode_line"),
        ]
        return panel

    def _working(self, phase: Phase) -> list[int | None]:
        starts = [sample.time for sample in self._samples]
        sizes: list[int | None] = [None] * len(starts)
        for step in self._timeline.steps:
            if step.phase == phase:
                position = max(bisect_right(starts, step.time) - 1, 0)
                sizes[position] = max(sizes[position] or 0, step.working_bytes)
        return sizes

    def _kv_pool(self) -> Panel | None:
        usage = [sample.kv_usage for sample in self._samples]
        most = greatest(usage)
        if most is None:
            return None
        pool, scale = greatest(sample.kv_pool_bytes for sample in self._samples), Scale(0, 1)
        note = f"peak {percent(most)}" + (f" of {size(pool)}" if pool else "")
        panel = Panel("KV pool in use", note, "short" if self._gpus else "medium", [Tick(0, "100%"), Tick(100, "0")])
        self._draw(panel, scale, {"kv_used": usage}, usage, limit=None)
        panel.peaks, panel.series = self._peaks("kv", scale), [Series("KV pool in use", "share", usage)]
        return panel

    def _host(self) -> Panel | None:
        used = [sample.host_bytes for sample in self._samples]
        most = greatest(used)
        if most is None:
            return None
        limit = greatest(sample.host_limit_bytes for sample in self._samples)
        # A distant limit would flatten the plot. Room is then left above, so that it doesn't look full either.
        near_limit = limit if limit and most > limit / 4 else None
        scale = Scale(0, max(near_limit, most) if near_limit else round_up_bytes(most * 1.5))
        panel = Panel("Host memory", f"peak {size_of(most, limit)}", "short" if self._gpus else "medium")
        panel.ticks = [Tick(0, size(scale.high)), Tick(100, "0")]
        self._draw(panel, scale, {"in_use": used}, used, near_limit)
        panel.peaks, panel.series = self._peaks("host", scale), [Series("Host memory", "bytes", used)]
        return panel

    def _requests(self) -> Panel | None:
        running, waiting = [sample.running for sample in self._samples], [sample.waiting for sample in self._samples]
        both = [
            None if active is None and queued is None else (active or 0) + (queued or 0)
            for active, queued in zip(running, waiting, strict=True)
        ]
        most = greatest(both)
        if most is None:
            return None
        scale = Scale(0, round_up(most))
        peaks = ((greatest(running), "running"), (greatest(waiting), "waiting"))
        note = "peak " + ", ".join(f"{count:,} {what}" for count, what in peaks if count is not None)
        panel = Panel("Requests", note, "short", [Tick(0, f"{scale.high:,}"), Tick(100, "0")])
        self._draw(panel, scale, {"waiting": both, "running": running}, both, limit=None)
        panel.legend = [("running", "Running"), ("waiting", "Waiting")]
        panel.series = [Series("Running", "count", running, "running"), Series("Waiting", "count", waiting, "waiting")]
        return panel

    def _peaks(self, memory: str, scale: Scale, gpu: Device | None = None, labelled: bool = True) -> list[PeakMark]:
        peaks = [peak for peak in self._timeline.peaks if peak.memory == memory]
        if gpu:
            peaks = [peak for peak in peaks if peak.gpu == gpu.number and peak.uuid in (None, gpu.uuid)]
        return place_peaks(peaks, self._time, scale, labelled)

    def _draw(self, panel: Panel, scale: Scale, areas: dict[str, Values], top: Values, limit: int | None) -> None:
        panel.areas = [(style, step_path(self._columns, values, scale, filled=True)) for style, values in areas.items()]
        panel.lines = [("edge", step_path(self._columns, top, scale, filled=False))]
        if limit:
            panel.lines.append(("limit", f"M0 {scale.down(limit):g}H100"))


def _layer_series(layer: Layer) -> Series:
    return Series(LAYERS[layer.style], "bytes", layer.sizes, layer.style)


def _size_ticks(scale: Scale) -> list[Tick]:
    step = round_up(scale.high / 4, GIB if scale.high >= 3 * GIB else MIB)
    below = [value for value in range(step, int(scale.high), step) if value < scale.high * 0.9]
    return [Tick(scale.down(value), size(value) if value else "0") for value in (scale.high, *reversed(below), 0)]
