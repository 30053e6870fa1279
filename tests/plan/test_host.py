import json
import shlex

import pytest

from oomwatch.engine.command import parse_script, with_changes
from oomwatch.engine.corrected_command import corrected_command
from oomwatch.engine.docker_limits import MORE_RAM, MORE_SHM, docker_limits
from oomwatch.engine.host_buffers import host_buffers
from oomwatch.engine.redaction import memory_env
from oomwatch.memory.host import Host, host_needs
from oomwatch.memory.model import estimate_model
from oomwatch.plan.planner import is_too_close, make_plan
from oomwatch.records.failure import Failure
from oomwatch.records.incident import Change
from oomwatch.records.machine import HostState, StaleFile
from oomwatch.records.units import GIB, MIB
from tests.support import model_configs as models
from tests.support.made_cases import diagnosed, launch, new_values
from tests.support.plans import setup_of

OFFLOAD = "--kv-offloading-size"


def connector(size, **extra):
    config = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": {"cpu_bytes_to_use": size, **extra}}
    return f"--kv-transfer-config '{json.dumps(config)}'"


def planned(flags, version="0.35.0", ram=None, shm=None, model=models.QWEN25_7B):
    host = Host(ram and int(ram * GIB), shm and int(shm * GIB))
    return make_plan(estimate_model(setup_of(model, "A10", flags, version)), host=host)


@pytest.mark.parametrize(
    ("flags", "version", "size", "most", "in_shm"),
    [
        (f"{OFFLOAD} 10", "0.26.0", 10, 20, False),
        (f"{OFFLOAD} 10", "0.27.0", 10, 10, True),
        (f"{OFFLOAD} 10 -tp 4", "0.35.0", 10, 10, True),
        (f"{OFFLOAD} 10 -dp 4", "0.35.0", 40, 40, True),
        (f"{OFFLOAD} 10 -dp 4 -dpl 2", "0.35.0", 20, 20, True),
        (f"{OFFLOAD} 10 -tp 4 --nnodes 2", "0.35.0", 5, 5, True),
        (f"{OFFLOAD} 10 --kv-offloading-backend lmcache", "0.22.0", 10, 10, False),
        (connector(str(4 * GIB)), "0.19.0", 4, 8, False),
        (connector(4 * GIB, spec_name="TieringOffloadingSpec"), "0.22.0", 4, 4, True),
        ("--cpu-offload-gb 3 -tp 2", "0.19.0", 6, 12, False),
        ("-tp 2", "0.6.3", 8, 16, False),
    ],
)
def test_where_a_buffer_lives_and_what_it_takes(flags, version, size, most, in_shm):
    (buffer,) = host_buffers(launch(flags, version))
    assert (buffer.size_bytes, buffer.most_bytes, buffer.in_shm) == (size * GIB, most * GIB, in_shm)


@pytest.mark.parametrize(
    "flags", ["--swap-space 8", f"{OFFLOAD} 9 --kv-offloading-backend lmcache", f"{OFFLOAD} nan", connector([1])]
)
def test_what_sets_nothing_aside(flags):
    assert host_buffers(launch(flags, "0.23.0")) == []


@pytest.mark.parametrize(
    ("options", "ram", "shm"),
    [
        ("", None, 64 * MIB),
        ("--rm -m 32g --shm-size=1.5G", 32 * GIB, 1536 * MIB),
        ("--ipc host --memory=512m", 512 * MIB, None),
        ("-v /dev/shm:/dev/shm", None, None),
        ("--shm-size $SIZE", None, None),
        ("-m16g --tmpfs /dev/shm:rw,size=1g", 16 * GIB, GIB),
    ],
)
def test_dockers_limits(options, ram, shm):
    assert docker_limits(shlex.split(f"docker run {options} vllm/vllm-openai org/model -tp 2")) == (ram, shm)
    assert docker_limits(shlex.split("docker exec box vllm serve org/model")) == (None, None)


@pytest.mark.parametrize(
    ("flags", "version", "ram", "shm", "fits", "cause"),
    [
        (f"{OFFLOAD} 20", "0.35.0", 32, 21, True, None),
        (f"{OFFLOAD} 20", "0.35.0", 32, 8, False, "shared_memory"),
        (f"{OFFLOAD} 20", "0.35.0", 16, None, False, "host_memory"),
        (f"{OFFLOAD} 20", "0.19.0", 32, 1 / 16, None, "host_memory"),
        (connector(20 * GIB), "0.35.0", 16, 8, False, "shared_memory"),
        ("-tp 2", "0.27.0", None, 1 / 16, False, "shared_memory"),
        ("-tp 2", "0.26.0", None, 1 / 16, None, "shared_memory"),
        ("", "0.35.0", 4, 1 / 16, True, None),
    ],
)
def test_the_host_decides_too_and_a_fix_of_flags_fits_it(flags, version, ram, shm, fits, cause):
    plan = planned(flags, version, ram, shm)
    assert (plan.fits, plan.cause, is_too_close(plan), bool(plan.fixes)) == (fits, cause, False, not fits)
    assert fits is not False or plan.margin_bytes < 0
    for fix in plan.fixes[1:]:
        assert planned(fix.command.removeprefix("vllm serve MODEL"), version, ram, shm).fits


def test_a_larger_dev_shm_comes_with_the_ram_to_hold_it():
    first = planned(f"{OFFLOAD} 20", ram=16, shm=8).fixes[0]
    assert list(new_values(first)) == ["action:raise_shm", "action:raise_host_memory"]
    assert list(new_values(first).values()) == ["21GiB", "26GiB"] and planned(f"{OFFLOAD} 20", ram=26, shm=21).fits


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "--shm-size=21g "),
        ("-m 8g --shm-size=1g --rm ", "--memory=26g --shm-size=21g --rm "),
        ("--ipc=host ", None),
        ("-m8g --memory-swap 10g --ipc=host ", "--memory=26g --memory-swap=28g --ipc=host "),
        ("-m=8g --memory-swap -1 --ipc=host ", "--memory=26g --memory-swap -1 --ipc=host "),
        ("--tmpfs /dev/shm:size=1g,rw ", "--tmpfs=/dev/shm:size=21g,rw "),
    ],
)
def test_a_docker_command_gets_the_larger_limits(before, after):
    command = "docker run {}vllm/vllm-openai org/model".format
    changes = [Change(MORE_SHM, to="21GiB"), Change(MORE_RAM, to="26GiB")]
    assert corrected_command(parse_script(command(before)), changes) == (after and command(after))


@pytest.mark.parametrize(
    ("before", "after"), [(" 1", "=2"), (" device=0", "=2"), (" all", " all"), (""" '"device=2,3"'""",) * 2]
)
def test_a_docker_command_gets_the_gpus_that_a_fix_needs(before, after):
    command = "docker run --gpus{} vllm/vllm-openai org/model -tp {}".format
    changes = [Change("--tensor-parallel-size", 1, 2, "up")]
    assert corrected_command(parse_script(command(before, 1)), changes) == command(after, 2)


def test_a_fix_for_the_gpu_names_what_it_needs_of_the_host():
    plan = planned("--max-model-len 4096", ram=8, shm=1 / 16, model=models.QWEN25_32B)
    needing = [fix for fix in plan.fixes if "--tensor-parallel-size" in new_values(fix)]
    assert plan.cause == "weights_too_large" and needing
    assert all("action:raise_shm" in new_values(fix) for fix in needing)


def test_lmcaches_buffer_is_each_workers():
    flags = """-tp 2 --kv-transfer-config '{"kv_connector": "LMCacheConnectorV1"}'"""
    setup = setup_of(models.QWEN25_7B, "A10", flags)
    setup.launch.env = memory_env({"LMCACHE_MAX_LOCAL_CPU_SIZE": "30.0"})
    plan = make_plan(estimate_model(setup), host=Host(50 * GIB))
    assert (plan.fits, plan.cause) == (False, "host_memory")
    assert new_values(plan.fixes[1]) == {"env:LMCACHE_MAX_LOCAL_CPU_SIZE": 20}


def test_a_buffer_on_an_unknown_host_is_named_beside_the_verdict():
    assert "906 GiB of host RAM and a /dev/shm of 900 GiB, which wasn't checked" in planned(f"{OFFLOAD} 900").summary
    assert "host RAM" not in planned("").summary


def shm_failure(**host):
    failure = Failure("shared_memory", "Insufficient space in /dev/shm")
    return diagnosed(failure, launch(f"{OFFLOAD} 16", "0.35.0"), host=HostState(**host))


def test_a_full_dev_shm_gets_a_buffer_that_fits_it():
    incident = shm_failure(shm_total_bytes=10 * GIB, cgroup_limit_bytes=16 * GIB)
    larger, smaller = incident.fixes
    assert list(new_values(larger)) == ["action:raise_shm", "action:raise_host_memory"]
    needs = host_needs(with_changes(incident.launch, smaller.changes), Host(16 * GIB, 10 * GIB))
    assert new_values(smaller) == {OFFLOAD: 10} and not needs.shm_short_bytes and not needs.ram_short_bytes


@pytest.mark.parametrize(("size", "first"), [(24, "action:remove_stale_files"), (12, "action:raise_shm")])
def test_stale_files_are_the_fix_where_the_buffer_fits_without_them(size, first):
    stale = [StaleFile("/dev/shm/vllm_offload_1.mmap", 11 * GIB)]
    incident = shm_failure(shm_total_bytes=size * GIB, stale_files=stale, stale_bytes=11 * GIB)
    assert incident.fixes[0].changes[0].name == first
