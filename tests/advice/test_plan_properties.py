"""Every fix of a plan passes the plan, and none stands under Avoid."""

import random

import pytest

from tests.advice.test_fix_properties import is_warned_against
from tests.support import model_configs as models
from tests.support.plans import flags_of, plan_of

CONFIGS = (models.QWEN25_7B, models.QWEN25_32B, models.GPT_OSS_20B, models.GEMMA3_4B, models.QWEN3_NEXT_80B)
CARDS = ("T4", "A10", "RTX-4090", "A100-40GB", "H100")
VERSIONS = ("0.6.3", "0.8.5", "0.11.0", "0.19.0", "0.28.0", "0.35.0")
FLAGS = (
    *("--gpu-memory-utilization 0.99", "--gpu-memory-utilization 0.4", "--max-num-seqs 2048", "--enforce-eager"),
    *("--max-num-batched-tokens 65536", "--enable-lora --max-loras 32 --max-lora-rank 128", "--dtype float32", "-tp 2"),
)


@pytest.mark.parametrize("seed", range(3))
def test_every_fix_passes_every_check_and_is_not_to_be_avoided(seed):
    rng, commands = random.Random(seed), 0
    for _ in range(30):
        config, card, version = rng.choice(CONFIGS), rng.choice(CARDS), rng.choice(VERSIONS)
        plan = plan_of(config, card, " ".join(rng.sample(FLAGS, 2)), version)
        for fix in plan.fixes:
            assert not any(is_warned_against(change, avoid) for change in fix.changes for avoid in plan.avoid)
            if fix.command and fix.checked:
                after = plan_of(config, card, flags_of(fix), version)
                assert (after.fits, after.serves, after.fixes) == (True, True, []), fix.command
                commands += 1
    assert commands >= 15
