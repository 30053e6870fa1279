import pytest

from oomwatch.memory.calibration import model_of
from oomwatch.memory.facts import Facts
from oomwatch.records.incident import Change
from oomwatch.records.launch import StartupMemory
from tests.support.made_cases import SHAPE_7B, gib, launch


@pytest.mark.parametrize("shape", [SHAPE_7B, None])
def test_the_logged_concurrency_is_of_the_length_that_auto_was_cut_to(shape):
    """The figures are those of vLLM 0.35 on the simulated GPU, which accepted 17,344 tokens."""
    started = launch("--max-model-len auto --kv-cache-memory-bytes 1000000000", "0.35.0")
    started.resolved["--max-model-len"] = "17344"
    logged = StartupMemory(weights_bytes=gib(14.28), kv_pool_bytes=gib(0.93), kv_tokens=17408, max_concurrency=1.0)
    after = model_of(Facts(started, logged, True, shape)).after([Change("--max-model-len", to=32768)])
    assert after.tightest.layout.longest_context(after.tightest.pool.size) == pytest.approx(17344, rel=0.01)
