"""What a simulated server's rises and steps do to its ledger."""

from dataclasses import replace

import pytest

from oomwatch.records.machine import GpuState
from oomwatch.records.observation import GpuSurvey, LogChunk
from oomwatch.records.probe import ProbeStart, Worker
from oomwatch.records.units import GIB, MIB
from tests.support import vllm_log
from tests.support.analysis import Records, Scripted
from tests.support.probed import MEMORY, RESIDENT, WORKER, Probed, oom, reading, steps

# With vllm_log's figures, the ledger's parts explain about all of it.
BASE = 22 * GIB
PROMPT = {"running": 1, "prefix_queries": 900, "prompt_tokens": 900, "generation_tokens": 1}


def serving():
    return Scripted().log(vllm_log.start_up()).second().use(BASE).second().log(vllm_log.ready()).serve(BASE)


@pytest.mark.parametrize("later", [2, 30])
def test_a_rise_that_was_seen_is_charged_to_its_phase_also_at_a_crash(later):
    server = serving()
    before = server.snapshot().ledger
    ledger = server.use(BASE + GIB).second(later, **PROMPT).snapshot().ledger
    assert (ledger.activation_phase, ledger.activation_bytes) == ("prefill", before.activation_bytes + GIB)
    assert ledger.unattributed_bytes == before.unattributed_bytes
    (incident,) = server.log(vllm_log.prefill_oom()).second(2).incidents
    assert incident.ledger.activation_phase == "prefill"


def test_a_neighbours_rise_is_no_steps():
    assert serving().use(other=GIB).second(20, **PROMPT).snapshot().ledger.activation_phase is None


@pytest.mark.parametrize(("mib", "every", "seconds"), [(4, 1, 100), (80, 30, 600)], ids=["slow", "in chunks"])
def test_a_creep_is_no_steps(mib, every, seconds):
    server = serving().second(120, **PROMPT)
    for _ in range(seconds // every):
        server.use(server.vllm_bytes + mib * MIB).second(every, **PROMPT)
    assert server.second(40, **PROMPT).snapshot().ledger.activation_phase is None


def test_with_the_probe_the_cache_is_headroom_in_the_ledger_and_the_status_alike():
    server = Probed().serve(used=23 * GIB).work(3, 2048, reserved_bytes=RESIDENT + 3 * GIB)
    snapshot = server.snapshot()
    assert (snapshot.ledger.activation_bytes, snapshot.ledger.activation_phase) == (2 * GIB, "prefill")
    assert snapshot.gpus[0].headroom_bytes == snapshot.ledger.headroom_bytes == 2 * GIB


def two_ranks():
    """NVML shows GPU 0 as the fuller, but much of its use is cache."""
    second, records = Worker(12, rank=1, device=1, uuid="GPU-1"), Records(100)
    gpus = [GpuState(n, f"GPU-{n}", "A10", 24 * GIB, used * GIB, used * GIB, 0) for n, used in enumerate((23, 22))]
    records.observe(GpuSurvey(100, gpus), ProbeStart(100, WORKER, MEMORY))
    records.observe(ProbeStart(100, second, replace(MEMORY, weights_bytes=7 * GIB)))
    records.observe(steps(101, reading(100.5, 1500), reserved_bytes=RESIDENT + 4 * GIB))
    return records.observe(steps(101, reading(100.5, 2048), worker=second, reserved_bytes=RESIDENT + 2 * GIB))


def test_the_ledger_is_of_one_gpu_and_its_own_worker():
    snapshot = two_ranks().snapshot()
    assert (snapshot.ledger.gpu, snapshot.ledger.weights_bytes, snapshot.ledger.headroom_bytes) == (1, 7 * GIB, 2 * GIB)
    assert snapshot.gpus[0].headroom_bytes == 5 * GIB - 1500 * MIB


def test_a_crashs_ledger_is_of_the_gpu_that_ran_out():
    records = two_ranks().observe(oom(101.5), LogChunk(101.6, vllm_log.prefill_oom().encode())).advance_to(104)
    (incident,) = records.incidents
    assert (incident.ledger.gpu, incident.ledger.weights_bytes) == (0, 8 * GIB)
