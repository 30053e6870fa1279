import pytest

from oomwatch.engine.frames import FrameHints, frame_hints
from tests.support.made_cases import BUSY_LOOP, MODEL_FORWARD, RUNNER, WORKER, frames

V0_RUNNER = "vllm/worker/model_runner.py"


@pytest.mark.parametrize(
    ("names", "site"),
    [
        ([], FrameHints()),
        (["app/serve.py:load_model", "vllm/entrypoints/llm.py:__init__"], FrameHints(False)),
        (["vllm/executor/executor_base.py:initialize_cache"], FrameHints(False, "kv_alloc")),
        (["vllm/model_executor/layers/linear.py:__init__"], FrameHints(False, "weights")),
        ([f"{V0_RUNNER}:profile_run", f"{V0_RUNNER}:execute_model"], FrameHints(False, "profile", None, "V0")),
        ([f"{V0_RUNNER}:execute_model"], FrameHints(None, None, None, "V0")),
        (["vllm/worker/worker.py:_warm_up_model"], FrameHints(False, "graph_capture", None, "V0")),
        ([f"{RUNNER}:profile_cudagraph_memory", f"{RUNNER}:initialize_kv_cache"], FrameHints(False, "profile", "graphs", "V1")),
        ([f"{WORKER}:compile_or_warm_up_model", f"{RUNNER}:capture_model"], FrameHints(False, "graph_capture", "graphs", "V1")),
        (["vllm/v1/worker/gpu/warmup.py:warmup_kernels", f"{WORKER}:sample_tokens"], FrameHints(False, "warmup", None, "V1")),
        (["vllm/v1/engine/core.py:_initialize_kv_caches"], FrameHints(False, None, None, "V1")),
        ([f"{RUNNER}:_dummy_run"], FrameHints(False, None, None, "V1")),
        ([f"{WORKER}:execute_dummy_batch", f"{RUNNER}:_dummy_run"], FrameHints(True, None, None, "V1")),
        (["vllm/v1/executor/multiproc_executor.py:worker_busy_loop"], FrameHints(None, None, None, "V1")),
        ([BUSY_LOOP, "vllm/compilation/cuda_graph.py:__call__", MODEL_FORWARD], FrameHints(True, None, "forward", "V1")),
        ([BUSY_LOOP, "vllm/lora/models.py:load_lora_model"], FrameHints(True, None, None, "V1")),
        ([BUSY_LOOP, "ops.py:chunked_prefill_paged_decode"], FrameHints(True, None, None, "V1")),
        ([BUSY_LOOP, "vllm/model_executor/models/siglip.py:forward"], FrameHints(True, None, "encoder", "V1")),
    ],
)  # fmt: skip
def test_frames_are_located(names, site):
    assert frame_hints(frames(*names)) == site
