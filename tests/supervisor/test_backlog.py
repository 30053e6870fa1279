import pytest

from oomwatch.records.units import MIB
from oomwatch.supervisor.backlog import Backlog
from oomwatch.supervisor.channel import Kind
from tests.support import vllm_log

START = (vllm_log.start_up() + vllm_log.ready()).encode()
FRAMES = b'  File "/app/vllm/model_executor/models/llama.py", line 1, in forward\n' * 200
FLOODS = {
    "requests": b'INFO: 127.0.0.1:4000 - "POST /v1/completions HTTP/1.1" 200 OK\n',
    "errors": b"ERROR Traceback (most recent call last): EngineDeadError\n",
    "figures": b"DEBUG free memory: 3 GiB\n",
}


@pytest.mark.parametrize("before", FLOODS)
@pytest.mark.parametrize("after", FLOODS)
def test_a_flood_keeps_the_start_the_whole_error_the_stop_request_and_the_end(before, after):
    error = FRAMES + vllm_log.prefill_oom().encode() + FRAMES
    backlog = Backlog(MIB)
    backlog.add(Kind.OUTPUT, START)
    for _ in range(200):
        backlog.add(Kind.OUTPUT, FLOODS[before] * 500)
    for line in error.splitlines(keepends=True):
        backlog.add(Kind.OUTPUT, line)
    for number in range(200):
        backlog.add(Kind.STOP_REQUESTED if number == 50 else Kind.OUTPUT, FLOODS[after] * 500 * (number != 50))
    backlog.add(Kind.OUTPUT, b"the end\n")
    kept, kinds = b"".join(each.body for each in backlog.messages), [each.kind for each in backlog.messages]
    assert kept.startswith(START) and error in kept and kept.endswith(b"the end\n")
    assert len(kept) <= MIB and Kind.DROPPED in kinds and Kind.STOP_REQUESTED in kinds
