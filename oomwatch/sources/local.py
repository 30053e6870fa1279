"""The sources that read this machine, wired to each other."""

from collections.abc import Sequence

from oomwatch.sources.address import parse_url
from oomwatch.sources.metrics.source import MetricsSource
from oomwatch.sources.nvml.source import NvmlSource
from oomwatch.sources.probe.source import ProbeSource
from oomwatch.sources.process.source import ProcessSource
from oomwatch.sources.runner import SourceRunner
from oomwatch.sources.source import Clock, Emit
from oomwatch.sources.target import Target


def local_runners(
    *,
    vllm_url: str | None,
    pid: int | None,
    gpus: Sequence[str],
    clock: Clock,
    emit: Emit,
    command: Sequence[str] = (),
    probe_socket: str | None = None,
    unit: str | None = None,
) -> list[SourceRunner]:
    """NVML, vLLM's metrics, its processes and the probe, not yet started. UserError for a bad URL or GPU."""
    address = parse_url(vllm_url) if vllm_url else None
    target = Target(command, unit)
    metrics = MetricsSource(address, target, clock)
    metrics_runner = SourceRunner(metrics, emit, clock)

    def scrape_soon() -> None:
        if metrics.ask_for_extra():
            metrics_runner.wake()

    nvml = NvmlSource(gpus, target, clock, on_rise=scrape_soon)
    process = ProcessSource(pid, address, target, clock)
    runners = [SourceRunner(nvml, emit, clock), metrics_runner, SourceRunner(process, emit, clock, process.wait)]
    if probe_socket:
        probe = ProbeSource(probe_socket, target, clock)
        runners.append(SourceRunner(probe, emit, clock, probe.wait))
    return runners
