import shlex
import sys

import pytest

from oomwatch.engine.cards import gpu_from_text
from oomwatch.records.errors import UserError
from oomwatch.rehearsal.command import read_command
from oomwatch.rehearsal.machine import card_for, machine_for
from tests.support import model_configs


@pytest.mark.parametrize(
    ("text", "product", "gib", "guessed"),
    [
        ("h100", "NVIDIA H100 80GB HBM3", 79.19, False),
        ("80GiB", "NVIDIA H100 80GB HBM3", 80, True),
        ("16GB", "NVIDIA GeForce RTX 4080", 16, True),
        ("23028MiB", "NVIDIA A10", 22.49, True),
        ("A10-no-ECC", "NVIDIA A10", 23.56, True),
        ("T4", "Tesla T4", 14.56, True),
    ],
)
def test_a_name_or_a_size_gives_a_card(text, product, gib, guessed):
    card = card_for(gpu_from_text(text))
    assert (card.product, round(card.gib, 2), card.overheads.guessed) == (product, gib, guessed)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("vllm serve packed", "bitsandbytes weights can't be simulated"),
        ("vllm serve example/model -q bitsandbytes", "bitsandbytes weights"),
        ("vllm serve example/model-GGUF:Q4_K_M", "gguf weights"),
        ("vllm serve example/model --kv-transfer-config {}", "--kv-transfer-config can't"),
        (
            "PYTORCH_ALLOC_CONF=backend:cudaMallocAsync vllm serve example/model",
            "cudaMallocAsync in PYTORCH_ALLOC_CONF",
        ),
        ("vllm serve example/model -tp 8 -pp 4", "needs 32 GPUs"),
        ("elsewhere/vllm serve example/model", "cannot find 'elsewhere/vllm'"),
        ("nice elsewhere/vllm serve example/model", "cannot find 'elsewhere/vllm'"),
        ("nice vllm serve example/model", f"{sys.executable} has no vLLM"),
    ],
)
def test_what_cannot_be_simulated_is_refused_by_name(bench, monkeypatch, typed, words):
    model_configs.write_model(bench.folder / "packed", {"quantization_config": {"quant_method": "bitsandbytes"}})
    monkeypatch.chdir(bench.folder)
    for name in ("PATH", "HF_HUB_OFFLINE"):
        monkeypatch.setenv(name, bench.environment[name])
    with (
        pytest.raises(UserError, match=words),
        machine_for(read_command(shlex.split(typed)), gpu_from_text("A10"), False),
    ):
        pass


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("vllm serve example/model -tp 4", "needs 4 GPUs, and can see 2"),
        ("CUDA_VISIBLE_DEVICES= vllm serve example/model", "can see 0"),
    ],
)
def test_too_few_real_gpus_are_refused(bench, command, words):
    status, _, err = bench.run(command)
    assert status == 2 and words in err and "--gpu-memory" in err
