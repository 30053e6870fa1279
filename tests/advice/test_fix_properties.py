"""No fix trades one failure for another.

`Server` simulates vLLM's start-up. It is written from vLLM's formulas, apart from the code under test.
"""

import collections
import dataclasses
import functools
import math
import random
import shlex

import pytest

from oomwatch.advice.pool import IF_REFUSED
from oomwatch.causes.diagnosis import diagnose_or_raise
from oomwatch.engine.command import parse_command
from oomwatch.engine.flags import flag_exists
from oomwatch.engine.version import parse_version
from oomwatch.records.case import Case
from oomwatch.records.failure import Allocation, FailedStep, Failure, Figures
from oomwatch.records.launch import StartupMemory
from oomwatch.records.machine import Workload
from oomwatch.records.shape import ModelShape
from oomwatch.records.units import GIB, MIB
from tests.support.made_cases import BUSY_LOOP, RUNNER, WORKER, frames, launch

VERSIONS = ("0.6.3", "0.7.3", "0.8.5", "0.10.2", "0.13.0", "0.19.0", "0.24.0", "0.33.0", "0.35.0")


@dataclasses.dataclass
class Server:
    version: str
    total: int
    weights: int
    full_peak: int
    non_torch: int
    context: int
    full_graphs: int
    token_bytes: int
    first_flags: dict

    def start(self, flags):
        """The first check that fails, or None, and the figures that were logged on the way."""
        version = parse_version(self.version)
        v0, pinned = version < (0, 8, 0), flags.get("--kv-cache-memory-bytes")
        extensible = version >= (0, 34, 0) and not pinned
        share, length = float(flags["--gpu-memory-utilization"]), int(flags["--max-model-len"])
        sequences = int(flags["--max-num-seqs"])
        chunked = not v0 or flags.get("--enable-chunked-prefill") == "true" or length > 32768
        batch = int(flags.get("--max-num-batched-tokens", 2048 if chunked else max(length, 2048)))
        ranks = int(flags.get("--tensor-parallel-size", 1)) * int(flags.get("--pipeline-parallel-size", 1))
        smaller = sequences <= int(self.first_flags["--max-num-seqs"]) / 4
        peak = self.full_peak // 2 if smaller else self.full_peak
        graphs = 0 if flags.get("--enforce-eager") == "true" else self.full_graphs
        weights = max(0, self.weights // ranks - int(flags.get("--cpu-offload-gb", 0)) * GIB)
        token_bytes = self.token_bytes // ranks // (2 if flags.get("--kv-cache-dtype") == "fp8" else 1)

        logged = StartupMemory(total_bytes=self.total, free_at_start_bytes=self.total - self.context)
        if batch < sequences or (not chunked and batch < length):
            return "bad_flags", logged
        if version >= (0, 9, 1) and not extensible and share * self.total > self.total - self.context:
            return "free_memory_check", logged
        budget = share * self.total - (self.context if (0, 8, 0) <= version < (0, 9, 1) else 0)
        if extensible:
            budget = min(budget, self.total - self.context - max(GIB, 0.75 * peak))
        pool = int(pinned or budget - weights - peak - self.non_torch - (graphs if version >= (0, 20, 0) else 0))
        logged.weights_bytes, logged.kv_pool_bytes = weights, pool
        logged.activation_bytes, logged.non_torch_bytes = peak, self.non_torch
        logged.cuda_graph_estimate_bytes = graphs if version >= (0, 20, 0) else None
        if pool <= 0:
            return "no_kv_blocks", logged
        self.needed, self.fitting = math.ceil(length / 16) * 16 * token_bytes, pool // token_bytes // 16 * 16
        if self.needed > pool:
            return "context_too_long", logged
        logged.kv_tokens = self.fitting
        self.free = self.total - self.context - weights - self.non_torch - pool - graphs - peak
        if self.free < 0:
            return "graph_capture" if graphs else "warmup", logged
        logged.cuda_graph_bytes = graphs
        return None, logged


def random_server(rng):
    total = rng.choice((8, 16, 22, 24, 40, 80, 140)) * GIB
    version = rng.choice(VERSIONS)
    flags = {
        "--gpu-memory-utilization": rng.choice(("0.5", "0.7", "0.85", "0.9", "0.9", "0.95", "0.98", "0.99")),
        "--max-model-len": str(rng.choice((2048, 4096, 8192, 32768, 131072))),
        "--max-num-seqs": str(rng.choice((4, 64, 256, 1024))),
    }
    if parse_version(version) >= (0, 8, 0):
        flags["--max-num-batched-tokens"] = str(rng.choice((1024, 2048, 8192)))
    if parse_version(version) >= (0, 10, 2) and rng.random() < 0.2:
        flags["--kv-cache-memory-bytes"] = str(int(total * rng.uniform(0.02, 0.3)))
    sizes = [int(total * rng.uniform(*limits)) for limits in ((0.1, 0.85), (0.02, 0.08), (0, 0.02))]
    context, graphs = int(rng.uniform(0.3, 1.5) * GIB), int(total * rng.uniform(0.005, 0.025))
    return Server(version, total, *sizes, context, graphs, rng.choice((32, 56, 128, 320)) * 1024, flags)


def failure_of(server, outcome, logged, rng):
    def allocation(requested):
        free = rng.randrange(requested)
        return Allocation(0, requested, server.total, free, server.total - free)

    if outcome == "no_kv_blocks":
        return Failure(outcome, "")
    if outcome == "context_too_long":
        return Failure(outcome, "", figures=Figures(server.needed, logged.kv_pool_bytes, server.fitting))
    if outcome == "graph_capture":
        return Failure("gpu_allocation", "", allocation=allocation(2 * MIB), frames=frames(f"{RUNNER}:capture_model"))
    if outcome == "warmup":
        where = frames(f"{WORKER}:compile_or_warm_up_model", f"{RUNNER}:_dummy_sampler_run")
        return Failure("gpu_allocation", "", allocation=allocation(300 * MIB), frames=where)
    if rng.random() < 0.3:
        return Failure("kv_pressure", "", fatal=False, workload=Workload(rng.randint(1, 4), rng.randint(0, 50), 0.99))
    work = rng.choice(("_get_prompt_logprobs_dict", "_execute_mm_encoder", "execute_model", "wake_up"))
    return Failure(
        "gpu_allocation",
        "",
        allocation=allocation(rng.choice((50, 500, 3000)) * MIB),
        frames=frames(BUSY_LOOP, f"{RUNNER}:{work}"),
        step=rng.choice((None, FailedStep(1, 1024), FailedStep(0, 0, 4, 4))),
    )


@functools.cache
def trials(seed):
    return list(diagnosed_servers(seed))


def diagnosed_servers(seed, count=400):
    rng = random.Random(seed)
    for _ in range(count):
        server = random_server(rng)
        outcome, logged = server.start(server.first_flags)
        if outcome in ("bad_flags", "free_memory_check"):  # no ledger yet
            continue
        if outcome in ("no_kv_blocks", "context_too_long") and not has_room_outside_the_budget(server):
            continue
        arguments = " ".join(f"{flag} {value}" for flag, value in server.first_flags.items())
        case = Case(failure_of(server, outcome, logged, rng), launch(arguments, server.version), logged)
        case.launch.engine = "V0" if parse_version(server.version) < (0, 8, 0) else "V1"
        if rng.random() < 0.5:
            # The shape gives the size of a token. With the flags incomplete, nothing else is taken from it.
            case.shape = ModelShape(server.token_bytes // 4096, 4096, 14336, 32, 8, 128, 128256)
            case.launch.flags_complete = False
        yield server, outcome, diagnose_or_raise(case)


def restart(server, fix):
    """Without the size of a token, a fix says what to do if the context is refused. Do that."""
    flags = parse_command(shlex.split(fix.command)).flags
    outcome, _ = server.start(flags)
    if outcome == "context_too_long" and IF_REFUSED in fix.cost:
        outcome, _ = server.start(flags | {"--max-model-len": server.fitting})
    return outcome


def has_room_outside_the_budget(server):
    """If not, the flags held a second failure before any fix touched them."""
    pinned = server.first_flags.get("--kv-cache-memory-bytes")
    inside = server.weights + server.full_peak + server.non_torch
    budget = inside + int(pinned) if pinned else float(server.first_flags["--gpu-memory-utilization"]) * server.total
    return budget + server.context + server.full_graphs <= server.total


@pytest.mark.parametrize("seed", range(4))
def test_no_corrected_command_fails_another_check(seed):
    tried = collections.Counter()
    for server, outcome, incident in trials(seed):
        for fix in incident.fixes:
            names = {change.name for change in fix.changes}
            assert all(flag_exists(name, parse_version(server.version)) for name in names if name.startswith("--"))
            if fix.command is None:
                continue
            assert restart(server, fix) in (None, outcome), (server, outcome, fix)
            tried[incident.cause] += 1
    causes = {"no_kv_budget", "context_exceeds_kv", "cuda_graphs", "kv_exhaustion", "logprobs", "prefill_activations"}
    assert all(tried[cause] >= 5 for cause in causes), tried


@pytest.mark.parametrize("seed", range(4))
def test_the_first_fix_of_a_refusal_or_a_failed_capture_starts(seed):
    started = 0
    for server, outcome, incident in trials(seed):
        command = incident.fixes[0].command
        if outcome and command:
            assert restart(server, incident.fixes[0]) is None, (server, outcome, incident.fixes[0])
            started += 1
    assert started > 50
