"""Keeps the figures of docs/sizing.md true."""

from pathlib import Path

import pytest

from oomwatch.engine.cards import CARDS
from oomwatch.records.units import GIB
from tests.support import model_configs as models
from tests.support.plans import flags_of, plan_of

PAGE = (Path(__file__).resolve().parents[2] / "docs/sizing.md").read_text()
SMALL_AWQ, LARGE_AWQ = models.QWEN25_7B | models.AWQ, models.QWEN25_32B | models.AWQ
EXAMPLES = [
    ("0.19, defaults", models.QWEN25_7B, "A10", "", "0.19.0"),
    ("0.35, defaults", models.QWEN25_7B, "A10", "", "0.35.0"),
    ("0.7, defaults", models.QWEN25_7B, "A10", "", "0.7.3"),
    ("0.7, `--max-model-len 8192`", models.QWEN25_7B, "A10", "--max-model-len 8192", "0.7.3"),
    ("One GPU is used", models.QWEN25_7B, "RTX-4090", "", "0.19.0"),
    ("`--tensor-parallel-size 2`", models.QWEN25_7B, "RTX-4090", "-tp 2", "0.19.0"),
    ("Defaults", SMALL_AWQ, "A100-40GB", "", "0.19.0"),
    ("Sized for four", SMALL_AWQ, "A100-40GB", "--max-model-len 8192 --gpu-memory-utilization 0.21", "0.19.0"),
    ("16-bit cache", LARGE_AWQ, "A100-80GB", "", "0.19.0"),
    ("`--kv-cache-dtype fp8`", LARGE_AWQ, "A100-80GB", "--kv-cache-dtype fp8", "0.19.0"),
]


def row(label, *arguments):
    plan = plan_of(*arguments)
    ledger = plan.ledger
    overhead = ledger.context_bytes + ledger.non_torch_bytes + ledger.cuda_graph_bytes
    sizes = (ledger.weights_bytes, ledger.activation_bytes, overhead, ledger.kv_pool_bytes, ledger.headroom_bytes)
    holds = f"{plan.concurrency:.1f} of {plan.max_model_len:,}"
    starts = {True: "yes", False: "no", None: "too close"}[plan.fits]
    return "| " + " | ".join([label, *(f"{size / GIB:.1f}" for size in sizes), holds, starts]) + " |"


@pytest.mark.parametrize("example", EXAMPLES, ids=[example[0] for example in EXAMPLES])
def test_a_worked_example(example):
    assert row(*example) in PAGE


def test_the_goals_and_their_answers():
    four = plan_of(SMALL_AWQ, "A100-40GB", context=8192, concurrency=4)
    assert f"take {four.goal.kv_needed_bytes / GIB:g} GiB" in PAGE and f"`{flags_of(four.fixes[0]).strip()}`" in PAGE
    eight = plan_of(LARGE_AWQ, "A100-80GB", context=32768, concurrency=8)
    assert f"take {eight.goal.kv_needed_bytes / GIB:g} GiB" in PAGE
    assert [flags_of(fix) for fix in eight.fixes] == [" --kv-cache-dtype fp8", " --tensor-parallel-size 2"]


def test_the_cards():
    assert all(f"{name} ({card.gib})" in " ".join(PAGE.split()) for name, card in CARDS.items())
