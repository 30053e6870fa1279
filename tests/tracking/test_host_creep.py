"""Host memory that grows in a simulated server: who is named, and what is no leak."""

from dataclasses import replace

import pytest

from oomwatch.engine.command import parse_command
from oomwatch.engine.host_caches import host_caches
from oomwatch.records.machine import HostProcess, HostState, StaleFile
from oomwatch.records.observation import EngineMetrics, ProcessExit, Scrape
from oomwatch.records.units import GIB, MIB
from oomwatch.tracking.host_creep import HostCreep
from oomwatch.tracking.host_warnings import creep_warnings
from tests.support.analysis import ENGINE, Scripted

OFFLOAD = ("--kv-offloading-size", "2")


def state(api=0, engine=0, workers=0, pinned=0, mapped=0, files=0, outside=0, cache=0, limit=16, shm=64):
    """Sizes are in MiB, beside 1 GiB in each process. Both workers map `mapped`; `files` in /dev/shm have no user."""
    processes = [
        HostProcess(1, "vllm serve", GIB + api * MIB, cache * MIB, 0),
        HostProcess(2, "VLLM::EngineCore", GIB + engine * MIB, 0, 0),
        HostProcess(3, "VLLM::Worker_TP0", GIB + workers * MIB, 0, mapped * MIB),
        HostProcess(4, "VLLM::Worker_TP1", GIB + workers * MIB, 0, (mapped + pinned) * MIB),
    ]
    tree = sum(each.anonymous_bytes for each in processes) + (mapped + pinned) * MIB
    held = tree + (files + outside) * MIB
    return HostState(
        tree,
        held + cache * MIB,
        limit * GIB,
        shm_used_bytes=(mapped + files) * MIB,
        shm_total_bytes=shm * GIB,
        processes=sorted(processes, key=lambda each: -each.anonymous_bytes - each.shared_bytes),
        shared_bytes=(mapped + pinned) * MIB,
        cgroup_unreclaimable_bytes=held,
    )


def grown(host, media=None):
    server = Scripted()
    server.host = host(0)
    server.serve(media_cache_queries=media)
    for second in range(460):
        server.host = host(second)
        server.second(running=8, generation_tokens=200)
    return server


def warning_of(server):
    found = [each for each in server.snapshot().warnings if each.kind in ("host_creep", "cache_filling")]
    assert len(found) <= 1
    return found[0] if found else None


def warning_at_once(host, *flags, media=0):
    """The same as `warning_of(grown(...))`, without the rest of the analysis."""
    creep, scrape = HostCreep(), Scrape(0, [EngineMetrics(media_cache_queries=media)])
    creep.caches = host_caches(parse_command(["vllm", "serve", "example/model", *flags]), scrape, None)
    creep.warm_up(host(0))
    for second in range(120, 460, 2):
        creep.add(second, host(second), 8)
    (warning,) = creep_warnings(creep.present)
    return warning


def killed(server):
    """The victim frees its memory for some seconds before its exit shows."""
    server.host = state()
    server.second(8).observe(ProcessExit(server.time, ENGINE, -9, oom_killed=True))
    (incident,) = server.exit(status=1).second(15).incidents
    return incident


@pytest.mark.parametrize(
    ("part", "named", "advice"),
    [
        ("api", "in the anonymous memory of the API server (about 1.", "restart"),
        ("workers", "in the anonymous memory of VLLM::Worker_TP0 and VLLM::Worker_TP1 (about 1.", "restart"),
        ("pinned", "in the shared memory of VLLM::Worker_TP1 (about", "restart"),
        ("files", "in /dev/shm (about", "ls -lsS /dev/shm"),
        ("outside", "outside the server's process tree", "ps aux"),
    ],
)
def test_the_warning_and_the_report_name_what_grew(part, named, advice):
    # The engine's spikes are larger than the creep.
    server = grown(lambda t: state(**{part: 2 * t}, engine=(t % 50 < 5) * 4 * t))
    warning, incident = warning_of(server), killed(server)
    assert warning.kind == "host_creep" and named in warning.summary and advice in warning.advice
    assert incident.cause == ("host_memory" if part == "outside" else "memory_leak") and named in incident.summary
    assert "EngineCore" not in warning.summary + incident.summary
    assert incident.host.tree_bytes > 4.5 * GIB or part in ("files", "outside")


def test_page_cache_is_no_creep_and_no_peak():
    server = grown(lambda t: state(cache=2 * t + (t > 200) * 4096))
    assert warning_of(server) is None and server.peaks("host") == []
    assert server.snapshot().host_peak_bytes == 4 * GIB


def test_a_small_shm_runs_out_before_the_host():
    warning = warning_at_once(lambda t: state(files=t, shm=1))
    assert warning.summary.startswith("Use of /dev/shm") and warning.seconds_to_limit == pytest.approx(570, abs=25)


@pytest.mark.parametrize(
    ("host", "flags", "media", "cache"),
    [
        pytest.param(lambda t: state(engine=2 * t), (), 5, "up to 4 GiB", id="images"),
        pytest.param(lambda t: state(api=2 * t, engine=2 * t), (), 5, "up to 4 GiB", id="a copy in each process"),
        pytest.param(lambda t: state(mapped=2 * t), ("--mm-processor-cache-type", "shm"), 5, "multimodal", id="in shm"),
        pytest.param(lambda t: state(mapped=2 * t), OFFLOAD, 0, "KV offload buffer", id="offloading"),
        pytest.param(lambda t: state(engine=2 * t), ("--mm-processor-cache-gb", "4"), 0, None, id="only text"),
        pytest.param(lambda t: state(engine=2 * t), ("--mm-processor-cache-gb", "0.5"), 5, None, id="past its size"),
        pytest.param(lambda t: state(engine=10240 + 2 * t, limit=32), (), 5, None, id="past it before we came"),
        pytest.param(lambda t: state(engine=2 * t, workers=t), (), 5, None, id="workers have no such cache"),
        pytest.param(lambda t: state(mapped=2040 + t), OFFLOAD, 0, None, id="a buffer that was full"),
        pytest.param(lambda t: state(api=2 * t), OFFLOAD, 0, None, id="beside a buffer"),
    ],
)
def test_a_cache_that_fills_is_told_as_that(host, flags, media, cache):
    warning = warning_at_once(host, *flags, media=media)
    assert warning.kind == ("cache_filling" if cache else "host_creep")
    assert cache in warning.summary and warning.seconds_to_limit is None if cache else "no leak" not in warning.summary


def test_a_cache_that_is_larger_than_the_room_is_no_leak_either():
    server = grown(lambda t: state(engine=2 * t, limit=5), media=5)
    warning, incident = warning_of(server), killed(server)
    assert warning.kind == "host_creep" and "Lower --mm-processor-cache-gb" in warning.advice
    assert incident.cause == "host_memory" and "multimodal processor cache" in incident.summary
    assert incident.fixes[0].command.endswith("--mm-processor-cache-gb 0.25")


def test_a_buffer_that_fills_hides_no_leak():
    assert warning_at_once(lambda t: state(mapped=t, api=2 * t, shm=4), *OFFLOAD).kind == "host_creep"


def test_a_quick_second_failure_does_not_get_the_first_servers_memory():
    server = Scripted().serve()
    server.host = state(api=9000)
    server.second().exit(status=-9).restart()
    server.host = state()
    incidents = server.second(8).exit(status=-9).second(15).incidents
    assert [each.host.tree_bytes > 5 * GIB for each in incidents] == [True, False]


def test_a_failure_gets_all_of_a_long_creep_and_none_of_an_old_one():
    creep, end = HostCreep(), 4 * 3600
    for second in range(0, end + 3600, 10):
        creep.add(second, state(api=min(second, end) * 2 // 3, limit=14), 8)
        if second == end:
            seen = creep.present + creep.before(end)
    assert [trend.over_seconds for trend in seen] == [300, 3 * 3600]
    assert creep.present == [] and creep.before(end + 3600) == []


def test_stale_files_warn_with_the_command_that_removes_them():
    names = ["vllm_offload_a.mmap", "vllm_offload_a.mmap.1", "vllm_mm_b"]
    server = Scripted()
    server.host = replace(
        server.host, stale_files=[StaleFile(f"/dev/shm/{n}", GIB) for n in names], stale_bytes=3 * GIB
    )
    (warning,) = server.second(2).snapshot().warnings
    assert warning.kind == "stale_files" and "3 GiB" in warning.summary
    assert "rm /dev/shm/vllm_offload_a.mmap* /dev/shm/vllm_mm_b" in warning.advice
