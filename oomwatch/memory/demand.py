"""The load that a server was seen to carry, which it must carry after a fix too."""

from oomwatch.memory.facts import Facts
from oomwatch.memory.model import Rank
from oomwatch.memory.probed import measured_ratio
from oomwatch.memory.serving import Load
from oomwatch.memory.setup import Setup
from oomwatch.records.machine import Workload

# A pool counts as full from 90%, and requests go on growing after the fullest moment that was seen.
_GROWTH, _GROWTH_UNSEEN = 1.3, 1.5
# For a prompt's answer.
_ANSWER_SHARE = 1.1


def seen_load(facts: Facts, setup: Setup, rank: Rank) -> Load:
    failure, layout, pool = facts.failure, rank.layout, max(0, rank.pool.size)
    workload, step = failure.workload or Workload(), failure.step
    wanting = (workload.running or 0) + (workload.waiting or 0)

    def tokens_in(size: float) -> int:
        return layout.longest_context(int(size) + (layout.reserved_blocks + 1) * layout.block_bytes - 1)

    if facts.step == "demand":
        fewest = failure.figures.fewest_running
        running = min(fewest or workload.running or setup.sequences // 2 or 1, setup.sequences)
        tokens = int(tokens_in(pool / running) * (_GROWTH if fewest else _GROWTH_UNSEEN))
        return Load(requests=wanting or setup.sequences, tokens=tokens, least_context=setup.max_model_len)
    if facts.shortage is None or facts.step != "serving":
        return Load()
    longest = max(step.longest_prompt_tokens or 0, step.longest_context_tokens or 0) if step else 0
    # A fix must not trade the crash for a full pool, nor is it asked for a larger one.
    tokens = int(_ANSWER_SHARE * max(longest, tokens_in((workload.kv_usage or 0) * pool / (workload.running or 1))))
    requests = min(wanting, int(layout.concurrency(pool, tokens) / _ANSWER_SHARE))
    work, least_context = facts.shortage.work, int(_ANSWER_SHARE * longest)
    return Load(work, 1, requests, tokens, least_context, measured=measured_ratio(setup, facts.probe, work) or 1)
