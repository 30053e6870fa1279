"""No fix trades one failure for another.

`Server` simulates a start of vLLM. It is written from vLLM's formulas, apart from the code under test, and each of its
parts is off from the usual size by a factor of its own.
"""

import collections
import dataclasses
import functools
import math
import random
import shlex

import pytest

from oomwatch.advice.wording import IF_REFUSED
from oomwatch.causes.diagnosis import diagnose_or_raise
from oomwatch.engine.command import parse_command
from oomwatch.engine.flags import flag_exists
from oomwatch.engine.version import parse_version
from oomwatch.records.case import Case
from oomwatch.records.failure import Allocation, FailedStep, Failure, Figures
from oomwatch.records.launch import StartupMemory
from oomwatch.records.machine import GpuState, Workload
from oomwatch.records.shape import ModelShape
from oomwatch.records.units import GIB, MIB
from tests.support.made_cases import BUSY_LOOP, RUNNER, WORKER, frames, launch

VERSIONS = ("0.6.3", "0.7.3", "0.8.5", "0.10.2", "0.13.0", "0.19.0", "0.21.0", "0.24.0", "0.35.0")
SHAPES = (
    ModelShape(16, 2048, 8192, 32, 8, 64, 128256),
    ModelShape(28, 3584, 18944, 28, 4, 128, 152064),
    ModelShape(32, 4096, 11008, 32, 32, 128, 32000),
    ModelShape(64, 5120, 27648, 40, 8, 128, 152064),
)


@dataclasses.dataclass
class Server:
    version: str
    total: int
    shape: ModelShape
    first_flags: dict
    peak_factor: float
    graph_factor: float
    non_torch: int
    context: int

    def start(self, flags):
        """The first check that fails, or None, and the figures that were logged on the way."""
        version, shape = parse_version(self.version), self.shape
        v0, pinned = version < (0, 8, 0), flags.get("--kv-cache-memory-bytes")
        extensible = version >= (0, 34, 0) and not pinned
        share = float(flags.get("--gpu-memory-utilization", 1 if extensible else 0.9))
        length, sequences = int(flags["--max-model-len"]), int(flags["--max-num-seqs"])
        chunked = not v0 or flags.get("--enable-chunked-prefill") == "true" or length > 32768
        batch = int(
            flags.get(
                "--max-num-batched-tokens", (512 if version < (0, 6, 5) else 2048) if chunked else max(length, 2048)
            )
        )
        tensor, stages = (int(flags.get(f"--{kind}-parallel-size", 1)) for kind in ("tensor", "pipeline"))

        attention = 2 * shape.head_size * (shape.attention_heads + shape.kv_heads)
        layers = shape.layers * shape.hidden_size * (attention + 3 * shape.intermediate_size) / tensor / stages
        layers = max(0, layers * (1 if "--quantization" in flags else 2) - int(flags.get("--cpu-offload-gb", 0)) * GIB)
        weights = int(layers + 4 * shape.vocab_size * shape.hidden_size / tensor / min(2, stages))
        forward = 2 * batch * (3 * shape.intermediate_size / tensor + 4 * shape.hidden_size)
        sampler = sequences * shape.vocab_size * (38 if version < (0, 17, 0) else 16)
        peak = int(self.peak_factor * max(forward, sampler)) + 32 * MIB
        captured = int(
            flags.get("--max-cudagraph-capture-size", min(512, 2 * sequences) if version >= (0, 10, 0) else 512)
        )
        graphs = (
            0 if "--enforce-eager" in flags else int(self.graph_factor * (150 * MIB + captured * shape.layers * 2**15))
        )
        element = 1 if "--kv-cache-dtype" in flags else 2
        token_bytes = 2 * shape.layers // stages * max(1, shape.kv_heads // tensor) * shape.head_size * element

        logged = StartupMemory()
        if batch < sequences or (not chunked and batch < length) or shape.attention_heads % tensor:
            return "bad_flags", logged
        if version >= (0, 9, 1) and not extensible and share * self.total > self.total - self.context:
            return "free_memory_check", logged
        if weights + self.non_torch + peak > self.total - self.context:
            return "too_large", logged
        budget = share * self.total - (self.context if (0, 8, 0) <= version < (0, 9, 1) else 0)
        pools = [
            int(pinned or budget - weights - peak - self.non_torch - graphs * ((0, 20, 0) <= version < (0, 34, 0)))
        ]
        if extensible:
            kept = max(peak, 4096 * shape.vocab_size)
            budget = min(budget, self.total - self.context - max(GIB, 0.75 * kept))
            pools.append(int(budget - weights - kept - self.non_torch - graphs))
        logged.weights_bytes = weights
        logged.cuda_graph_estimate_bytes = graphs if (0, 20, 0) <= version < (0, 34, 0) else None
        for number, pool in enumerate(pools):
            logged.kv_pool_bytes, logged.pool_committed = pool, number > 0
            logged.transient_bytes = logged.activation_bytes = kept if number else None
            self.needed, self.fitting = math.ceil(length / 16) * 16 * token_bytes, pool // token_bytes // 16 * 16
            if pool <= 0 or self.needed > pool:
                return "no_kv_blocks" if pool <= 0 else "context_too_long", logged
        logged.kv_tokens = self.fitting
        free = self.total - self.context - weights - self.non_torch - pool - graphs
        if free < (0 if v0 else min(peak, sampler)):
            return "graph_capture" if free < 0 and graphs else "warmup", logged
        logged.cuda_graph_bytes = graphs
        return None, logged


def random_server(rng):
    total, version = rng.choice((8, 16, 22, 24, 40, 80, 140)) * GIB, rng.choice(VERSIONS)
    flags = {
        "--gpu-memory-utilization": rng.choice(("0.5", "0.7", "0.85", "0.9", "0.9", "0.95", "0.97", "0.98")),
        "--max-model-len": str(rng.choice((2048, 4096, 8192, 32768, 131072))),
        "--max-num-seqs": str(rng.choice((4, 64, 256, 1024))),
    }
    if parse_version(version) >= (0, 8, 0):
        flags["--max-num-batched-tokens"] = str(rng.choice((1024, 2048, 8192)))
    if parse_version(version) >= (0, 10, 2) and rng.random() < 0.2:
        flags["--kv-cache-memory-bytes"] = str(int(total * rng.uniform(0.02, 0.3)))
    sizes = (int(rng.uniform(*limits) * GIB) for limits in ((0.02, 0.15), (0.3, 0.5)))
    return Server(version, total, rng.choice(SHAPES), flags, rng.uniform(0.9, 1.1), rng.uniform(0.7, 1.2), *sizes)


def failure_of(server, outcome, logged, rng):
    def allocation(requested):
        free = rng.randrange(requested)
        return Allocation(0, requested, server.total, free, server.total - free)

    if outcome == "free_memory_check":
        return Failure(
            outcome, "", allocation=Allocation(total_bytes=server.total, free_bytes=server.total - server.context)
        )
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
def trials(seed, count=250):
    rng, found = random.Random(seed), []
    for _ in range(count):
        server = random_server(rng)
        outcome, logged = server.start(server.first_flags)
        # Servers that start are the most, and the slowest to solve.
        if outcome in ("bad_flags", "too_large") or (outcome is None and rng.random() < 0.6):
            continue
        arguments = " ".join(f"{flag} {value}" for flag, value in server.first_flags.items())
        case = Case(failure_of(server, outcome, logged, rng), launch(arguments, server.version), logged, usable_gpus=1)
        case.launch.engine = "V0" if parse_version(server.version) < (0, 8, 0) else "V1"
        case.shape, case.gpus = rng.choice((server.shape, server.shape, None)), [GpuState(0, total_bytes=server.total)]
        found.append((server, outcome, diagnose_or_raise(case)))
    return found


def restart(server, fix):
    """Without the size of a token, a fix says what to do if the context is refused. Do that."""
    flags = parse_command(shlex.split(fix.command)).flags
    outcome, _ = server.start(flags)
    while outcome == "context_too_long" and IF_REFUSED in fix.cost:
        outcome, _ = server.start(flags | {"--max-model-len": server.fitting})
    return outcome


@pytest.mark.parametrize("seed", range(2))
def test_every_checked_command_starts(seed):
    tried = collections.Counter()
    for server, outcome, incident in trials(seed):
        for fix in (fix for fix in incident.fixes if fix.command and fix.checked):
            assert restart(server, fix) is None, (server, outcome, fix)
            tried[incident.cause] += 1
    causes = {"no_kv_budget", "context_exceeds_kv", "utilization_too_high", "kv_exhaustion", "logprobs"}
    assert all(tried[cause] >= 2 for cause in causes), tried


def test_nine_in_ten_unchecked_first_commands_start():
    both = [*trials(0), *trials(1)]
    firsts = [(server, incident.fixes[0]) for server, _, incident in both if incident.fixes[0].command]
    # A start that is refused before the weights says nothing of them.
    outcomes = [restart(server, fix) for server, fix in firsts if not fix.checked]
    outcomes = [outcome for outcome in outcomes if outcome != "too_large"]
    assert len(outcomes) >= 10 and outcomes.count(None) >= 0.9 * len(outcomes), outcomes


@pytest.mark.parametrize("seed", range(2))
def test_every_change_is_allowed_and_changes_something(seed):
    for server, _, incident in trials(seed):
        assert not any("parallel" in change.name for change in incident.fixes[0].changes if incident.fixes[0].checked)
        for change in (change for fix in incident.fixes for change in fix.changes if change.name.startswith("--")):
            assert flag_exists(change.name, parse_version(server.version))
            assert str(change.to) != server.first_flags.get(change.name)


@pytest.mark.parametrize("seed", range(2))
def test_no_offered_change_is_to_be_avoided(seed):
    avoided = [(incident, avoid) for _, _, incident in trials(seed) for avoid in incident.avoid]
    assert len(avoided) > 50
    for incident, avoid in avoided:
        assert not any(is_warned_against(change, avoid) for fix in incident.fixes for change in fix.changes), avoid


def is_warned_against(change, avoid):
    verb, *words = avoid.change.split()
    against = {"raising": ("up", "unset"), "lowering": ("down",)}.get(verb, (change.direction,))
    return change.name in (verb, *words) and change.direction in against
