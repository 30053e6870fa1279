"""A simulated snapshot with every figure known, and its saved /metrics.

After a change to the exporter: python -m tests.support.saved_metrics --write
"""

import sys
from pathlib import Path

from oomwatch import __version__
from oomwatch.records.incident import Forecast
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import LEDGER_PARTS, Ledger
from oomwatch.records.machine import GpuProcess, GpuState, HostProcess, HostState, Workload
from oomwatch.records.observation import SourceState
from oomwatch.records.origin import Origin, Replica
from oomwatch.records.snapshot import GpuStatus, IncidentCount, ProbeStatus, Snapshot, StorageState
from oomwatch.records.timeline import IncidentMark
from oomwatch.server.exporter import render_metrics

SAVED = Path(__file__).parents[1] / "server/metrics.txt"


def full_snapshot():
    """Each figure is small and different, so that a swap of two shows in the saved copy."""
    parts = dict(zip(LEDGER_PARTS, (1400, 500, 60, 40, 20, 130, 100, 10, 140), strict=True))
    basis = dict.fromkeys(parts, "measured") | {"context_bytes": "estimated"}
    gpu = GpuState(
        3, "GPU-example", "Example GPU", 2400, 2200, 2090, 100, 10, processes=[GpuProcess(7, "leftover", None, 70)]
    )
    return Snapshot(
        time=2000.0,
        phase="prefill",
        prefill_share=0.75,
        launch=Launch(version="0.32.0", model="example/model"),
        ledger=Ledger(gpu=3, total_bytes=2400, kv_tokens=32000, basis=basis, **parts),
        gpus=[
            GpuStatus(
                gpu,
                2250,
                140,
                {"load": 2000, "prefill": 160},
                1,
                {"prefill": 120, "decode": 45},
                1950,
                budget_bytes=2160,
            )
        ],
        workload=Workload(running=4, waiting=2, kv_usage=0.5, preemptions=7),
        kv_peak_usage=0.875,
        host=HostState(
            300,
            350,
            800,
            5,
            6400,
            3200,
            11,
            64,
            processes=[HostProcess(8, "VLLM::EngineCore", 210, 55, 8)],
            shared_bytes=9,
            cgroup_unreclaimable_bytes=310,
            stale_bytes=3,
        ),
        host_peak_bytes=360,
        restarts=6,
        warnings=[Forecast("host_creep", "", "", seconds_to_limit=900.0), Forecast("low_headroom", "", "")],
        sources=[
            SourceState("nvml", "up", age_seconds=0.25, read_seconds=0.001),
            SourceState("vllm_metrics", "down", age_seconds=30.0, read_seconds=2.0),
            SourceState("log", "off"),
            SourceState("process", "waiting"),
            SourceState("probe", "up"),
        ],
        storage=StorageState(size_bytes=4096),
        incident_counts=[IncidentCount("logprobs", True, 2), IncidentCount("kv_exhaustion", False, 3)],
        last_incident=IncidentMark(
            "a1b2c3", 1900.5, 1900.5, "logprobs", "prefill", True, "", "example/earlier", "0.31.0"
        ),
        public_url="http://localhost:9877",
        provenance="simulated",
        probe=ProbeStatus(5000, 9, 42.5, 57.5),
        origin=Origin("a-host", "a-namespace", "a-pod", "a-node", "a-workload"),
        replica=Replica("a-replica", 0, 2),
    )


def current_text():
    return render_metrics(full_snapshot()).decode().replace(f',version="{__version__}"', ',version="VERSION"')


if __name__ == "__main__":
    SAVED.write_text(current_text()) if sys.argv[1:] == ["--write"] else sys.exit(__doc__)
