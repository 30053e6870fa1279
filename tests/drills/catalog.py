"""The drills: failures that a real vLLM can be brought to, each with the verdict that it must get."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from oomwatch.engine.cards import CARDS, Card
from tests.drills import loads
from tests.support import real_vllm
from tests.support.install_vllm import NEWEST

MIDDLE, OLD = "0.19.0", "0.6.3.post1"
SEVEN_B, SEVEN_B_4_BIT = "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-7B-Instruct-AWQ"
THIRTY_TWO_B_4_BIT = "Qwen/Qwen2.5-32B-Instruct-AWQ"
VISION, LLAMA = "Qwen/Qwen2-VL-7B-Instruct", "meta-llama/Llama-3.1-8B-Instruct"
CARD_24, CARD_40, CARD_80 = CARDS["RTX-4090"], CARDS["A100-40GB"], CARDS["H100"]
EAGER = "--enforce-eager"
SHORT = f"{EAGER} --max-model-len 8192"


@dataclass(frozen=True)
class Drill:
    name: str
    version: str
    # The cause and phase of each incident, oldest first.
    verdicts: list
    flags: str
    load: Callable = loads.light
    model: str = SEVEN_B
    card: Card = CARD_24
    count: int = 1
    before: Callable = loads.nothing
    variables: dict = field(default_factory=dict)
    pid_offset: int = 0
    # False where no flag can help, so that only the verdict is checked.
    curable: bool = True

    @property
    def id(self):
        return f"{self.name}-{self.version}"

    def command(self, port, with_steps=False):
        if self.version == OLD:
            # Its default backend needs a package that is gone.
            own = ["--guided-decoding-backend", "lm-format-enforcer"]
        else:
            own = ["--enable-logging-iteration-details"] if with_steps and self.verdicts[-1][1] != "load" else []
        return real_vllm.command(port, self.model, *shlex.split(self.flags), *own)


def drills(name, *verdicts, flags, **options):
    """`flags` holds each version's flags. A verdict is a cause and a phase, with a space between them."""
    pairs = [tuple(verdict.split()) for verdict in verdicts]
    return [Drill(name, version, pairs, own, **options) for version, own in flags.items()]


def pool(gib):
    return f"--kv-cache-memory-bytes {round(gib * 2**30)}"


def everywhere(flags, versions=(NEWEST, MIDDLE, OLD)):
    return dict.fromkeys(versions, flags)


def since_v1(flags):
    return everywhere(flags, (NEWEST, MIDDLE))


DRAFT = """--speculative-config '{"method": "draft_model", "model": "Qwen/Qwen2.5-0.5B-Instruct", "num_speculative_tokens": 3}'"""

# From 0.34 vLLM measures its peak and keeps a margin, so most failures while serving need a pinned pool there.
_ALL = [
    *drills(
        "every-phase", "kv_exhaustion kv_growth", "logprobs prefill", load=loads.every_phase_then_logprobs,
        flags={NEWEST: f"{EAGER} {pool(8)}", MIDDLE: f"{EAGER} --gpu-memory-utilization 0.95"},
    ),
    *drills(
        "long-prompts", "prefill_activations prefill", load=loads.long_prompts(4, 8000),
        flags={
            NEWEST: f"{EAGER} --max-num-batched-tokens 16384 {pool(7.4)}",
            MIDDLE: f"{EAGER} --max-num-batched-tokens 16384 {pool(7.2)}",
            OLD: f"{EAGER} --num-gpu-blocks-override 8400",
        },
    ),
    *drills(
        "4-bit-logprobs", "logprobs prefill", model=SEVEN_B_4_BIT, load=loads.long_prompts(4, 7000, prompt_logprobs=1),
        pid_offset=3_000_000,
        flags={NEWEST: f"{SHORT} --max-num-seqs 16 {pool(17.15)}", MIDDLE: f"{SHORT} --gpu-memory-utilization 0.95", OLD: SHORT},
    ),
    *drills(
        "full-pool", "kv_exhaustion kv_growth", card=CARD_40, load=loads.long_prompts(8, 6800, 300),
        flags={NEWEST: f"{SHORT} --gpu-memory-utilization 0.46", MIDDLE: f"{SHORT} {pool(2.97)}", OLD: f"{SHORT} --num-gpu-blocks-override 3480"},
    ),
    *drills(
        "4-bit-neighbour", "other_process prefill", model=SEVEN_B_4_BIT, card=CARD_40,
        load=loads.long_prompts_beside_a_growing_neighbour,
        flags={NEWEST: f"{SHORT} --max-num-batched-tokens 16384 --kv-cache-memory-bytes 30000000000", MIDDLE: f"{SHORT} --max-num-batched-tokens 16384"},
    ),
    *drills(
        "penalties", "decode_batch decode", load=loads.many_penalties,
        flags={MIDDLE: f"{SHORT} --max-num-batched-tokens 256 --gpu-memory-utilization 0.975"},
    ),
    *drills(
        "32b-long-prompts", "logprobs prefill", model=THIRTY_TWO_B_4_BIT, card=CARD_80,
        load=loads.long_prompts(4, 9000, prompt_logprobs=1),
        flags={MIDDLE: f"{EAGER} --gpu-memory-utilization 0.95"},
    ),
    *drills(
        "32b-long-context", "context_exceeds_kv load", model=THIRTY_TWO_B_4_BIT, card=CARD_80, load=loads.long_prompts(4, 9000),
        variables={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}, flags={NEWEST: f"{EAGER} --max-model-len 262144"},
    ),
    *drills("context", "context_exceeds_kv load", model=THIRTY_TWO_B_4_BIT, flags={**since_v1(EAGER), OLD: f"{EAGER} --max-model-len 12000 --gpu-memory-utilization 0.95"}),
    *drills("leftover", "other_process load", count=2, before=loads.leave_a_worker, flags=since_v1(f"{SHORT} --tensor-parallel-size 2")),
    # Not on 0.6.3: told to use more GPUs than there are, it starts a Ray cluster and waits.
    *drills("weights", "weights_too_large load", model="Qwen/Qwen2.5-14B-Instruct", flags=since_v1(SHORT)),
    *drills("lora", "weights_too_large load", flags={NEWEST: f"{SHORT} --enable-lora --max-loras 16 --max-lora-rank 256"}),
    *drills(
        "utilization", "utilization_too_high load",
        flags={NEWEST: f"{SHORT} --no-enable-extensible-kv-cache --gpu-memory-utilization 0.99", MIDDLE: f"{SHORT} --gpu-memory-utilization 0.99"},
    ),
    *drills("no-pool", "no_kv_budget load", flags=everywhere(f"{SHORT} --gpu-memory-utilization 0.6")),
    *drills("draft", "no_kv_budget load", flags={MIDDLE: f"{SHORT} {DRAFT} --gpu-memory-utilization 0.65"}),
    *drills(
        "profile", "profile_activations load", model=LLAMA,
        flags={**since_v1(f"{EAGER} --max-model-len 8192 --max-num-batched-tokens 131072"), OLD: f"{EAGER} --enable-chunked-prefill=False"},
    ),
    *drills(
        "graphs", "cuda_graphs load",
        flags={MIDDLE: "--max-model-len 8192 --max-num-seqs 32 --max-cudagraph-capture-size 2048 --gpu-memory-utilization 0.975", OLD: "--max-model-len 2048 --num-gpu-blocks-override 10000"},
    ),
    *drills(
        "graphs", "cuda_graphs load", card=replace(CARD_24, gib=17.2),
        flags={NEWEST: "--max-model-len 2048 --max-num-batched-tokens 4096 --max-cudagraph-capture-size 4096"},
    ),
    *drills(
        "sampler", "sampler_warmup load", load=loads.many_penalties,
        flags={NEWEST: f"{SHORT} {pool(8.3)}", MIDDLE: "--max-model-len 8192 --gpu-memory-utilization 0.96 --max-num-seqs 512"},
    ),
    *drills("state-cache", "state_cache_too_small load", model="made-up/hybrid", flags={NEWEST: "--max-model-len 8192 --gpu-memory-utilization 0.3 --max-num-seqs 1024"}),
    *drills(
        "image", "multimodal_encoder prefill", model=VISION, load=loads.large_image,
        flags={NEWEST: f"{EAGER} --skip-mm-profiling", MIDDLE: f"{EAGER} --skip-mm-profiling --gpu-memory-utilization 0.96"},
    ),
    *drills(
        "wake-up", "wake_up idle", load=loads.sleep_while_a_neighbour_comes, variables={"VLLM_SERVER_DEV_MODE": "1"},
        flags=since_v1(f"{SHORT} --enable-sleep-mode --gpu-memory-utilization 0.95"),
    ),
    *drills(
        "leak", "memory_leak prefill", load=loads.steady_work_that_leaks, curable=False,
        variables={"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(Path(__file__).with_name("plugins"))},
        flags=since_v1(f"{SHORT} {pool(6.4)} --worker-extension-cls leaky.Extension"),
    ),
]  # fmt: skip

DRILLS = {drill.id: drill for drill in _ALL}
