import pytest

from oomwatch.records.failure import FailedStep
from oomwatch.records.step import Request
from tests.support.made_cases import diagnosed, oom

LONG = Request("long", 1500, 1500, True)
CONTINUED = Request("continued", None, 500, True)
PENALISED = Request("penalised", 40, 40, True, frequency_penalty=0.5)
RUNNING = Request("running", None, 1, False)


@pytest.mark.parametrize(
    ("frame", "requests", "first"),
    [
        ("worker/gpu_model_runner.py:_get_prompt_logprobs_dict", [LONG, CONTINUED, RUNNING], CONTINUED),
        ("sample/sampler.py:forward", [LONG, PENALISED, RUNNING], PENALISED),
        ("sample/sampler.py:forward", [LONG, RUNNING], RUNNING),
        ("worker/gpu_model_runner.py:execute_model", [LONG, CONTINUED, PENALISED], LONG),
    ],
)
def test_the_longest_prompt_is_not_blamed_for_work_that_it_did_not_ask_for(frame, requests, first):
    step = FailedStep(2, 2000, 300, 300, requests=requests)
    assert diagnosed(oom(f"vllm/v1/{frame}", serving=True, step=step)).requests[0] == first
