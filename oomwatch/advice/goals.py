"""The smallest changes with which so many requests of so many tokens fit at once."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from oomwatch.advice.refusals import find_refusals
from oomwatch.engine.budget import utilization_for_pool
from oomwatch.engine.flags import effective_int
from oomwatch.engine.kv_cache import kv_element_bytes
from oomwatch.engine.placement import gpu_count
from oomwatch.engine.weights import quantization_of
from oomwatch.memory.checks import starts
from oomwatch.memory.model import Estimator, MemoryModel
from oomwatch.memory.setup import Setup
from oomwatch.records.incident import Change, Fix
from oomwatch.records.plan import Goal
from oomwatch.records.units import GIB, MIB, format_bytes

# For what the profile skips: attention's buffers and the allocator's waste.
SERVING_ROOM_BYTES = 256 * MIB
_MOST_OPTIONS = 3
_WORTH_FREEING_BYTES = 2 * GIB
_FEW_SEQUENCES, _SMALL_BATCH = 32, 2048
_MOST_GPUS = 8
_WITHOUT_FP8 = re.compile(r"\b(T4|V100|P100|RTX 20[0-9]0)\b")


@dataclass(frozen=True, slots=True)
class Lever:
    # Levers are pulled in the order of their summed prices.
    price: int
    changes: list[Change]
    cost: str


def judge_goal(model: MemoryModel, context: int, concurrency: int) -> Goal:
    rank = model.tightest
    needed = rank.layout.needed_bytes(context, concurrency)
    spare = rank.pool.size - needed
    allowed = context <= model.max_model_len and concurrency <= model.setup.sequences
    error = rank.pool.error + (needed // 4 if model.setup.shape.cache_doubts else 0)
    answers = {allowed, starts(model), None if -error - rank.pool.slack <= spare < error else spare >= 0}
    return Goal(context, concurrency, False if False in answers else None if None in answers else True, needed)


def reaching_fixes(goal: Goal, model: MemoryModel, estimator: Estimator) -> list[Fix]:
    """Cheapest first. None of them pulls all the levers of an earlier one."""
    limits = _limits(goal, model.setup)
    fixes: list[Fix] = []
    found: list[set[str]] = []
    for levers in _combinations(goal, model.setup.changed(limits)):
        changes = limits + [change for lever in levers for change in lever.changes]
        names = {change.name for lever in levers for change in lever.changes}
        if any(earlier <= names for earlier in found):
            continue
        before = estimator(model.setup.changed(changes))
        if _is_hopeless(goal, before):
            continue
        for sizing in ([], _pool_for(goal, before)):
            after = estimator(before.setup.changed(sizing)) if sizing else before
            if _serves(goal, after):
                costs = [*(lever.cost for lever in levers), *(_headroom_cost(after) for _ in sizing)]
                fixes.append(Fix(changes + sizing, _what_it_holds(goal, after), "; ".join(costs)))
                found.append(names)
                break
        if len(fixes) == _MOST_OPTIONS:
            break
    return fixes


def shortening_fixes(model: MemoryModel, estimator: Estimator) -> list[Fix]:
    """The longest round context that starts, if one does. Without chunked prefill it shrinks the peak as well."""
    length = model.max_model_len
    for context in (2**power for power in range((length - 1).bit_length() - 1, 10, -1)):
        goal, changes = Goal(context, 1, None, 0), [_moved("--max-model-len", length, context)]
        after = estimator(model.setup.changed(changes))
        if _serves(goal, after):
            return [Fix(changes, _what_it_holds(goal, after), "longer requests are refused")]
    return []


def thrifty_fix(goal: Goal, model: MemoryModel, estimator: Estimator) -> Fix | None:
    """For a goal that is reached: the least memory that reaches it."""
    length = model.max_model_len
    changes = [Change("--max-model-len", length, goal.context, "down")] if goal.context < length else []
    changes += _pool_for(goal, estimator(model.setup.changed(changes)))
    after = estimator(model.setup.changed(changes))
    freed = model.tightest.pool.size - after.tightest.pool.size
    if freed < _WORTH_FREEING_BYTES or not _serves(goal, after):
        return None
    why = f"leaves {format_bytes(freed)} more for other work; {_what_it_holds(goal, after)}"
    return Fix(changes, why, "further requests wait, and less is kept for prefix caching")


def _is_hopeless(goal: Goal, model: MemoryModel) -> bool:
    """Even with all the headroom in the pool."""
    rank = model.tightest
    needed = rank.layout.needed_bytes(goal.context, goal.concurrency)
    return rank.ledger.headroom_bytes is not None and max(0, rank.pool.size) + rank.ledger.headroom_bytes < needed


def _serves(goal: Goal, model: MemoryModel) -> bool:
    headroom = model.tightest.ledger.headroom_bytes
    reached = judge_goal(model, goal.context, goal.concurrency).reached
    return bool(reached) and (headroom is None or headroom >= SERVING_ROOM_BYTES) and not find_refusals(model.setup)


def _limits(goal: Goal, setup: Setup) -> list[Change]:
    """The flags that would turn such requests away, or promise more than the pool may hold."""
    changes = []
    if goal.context != setup.max_model_len:
        changes.append(_moved("--max-model-len", setup.max_model_len, goal.context))
    if goal.concurrency > setup.sequences:
        changes.append(Change("--max-num-seqs", setup.sequences, goal.concurrency, "up"))
    if goal.concurrency > setup.batched_tokens:
        changes.append(Change("--max-num-batched-tokens", setup.batched_tokens, goal.concurrency, "up"))
    return changes


def _pool_for(goal: Goal, model: MemoryModel) -> list[Change]:
    """The flag that sizes the pool, at the least value that surely holds the goal."""
    setup, rank = model.setup, model.tightest
    wanted = rank.layout.needed_bytes(goal.context, goal.concurrency)
    if setup.shape.cache_doubts:
        wanted += wanted // 4
    present: float
    if blocks := effective_int(setup.launch, "--num-gpu-blocks-override"):
        flag, present, least = "--num-gpu-blocks-override", blocks, float(math.ceil(wanted / rank.layout.block_bytes))
    elif setup.rules.pinned:
        flag, present, least = "--kv-cache-memory-bytes", rank.pool.size, wanted
    else:
        wanted += rank.pool.error - rank.parts.pool_offset_bytes
        share = utilization_for_pool(setup.rules, rank.ledger, wanted) or 1
        flag, present, least = "--gpu-memory-utilization", setup.utilization, min(1, math.ceil(100 * share) / 100)
    value = int(least) if setup.rules.pinned else least
    return [] if value == present else [_moved(flag, present, value)]


def _moved(flag: str, present: float, value: float) -> Change:
    return Change(flag, present, value, "up" if value > present else "down")


def _combinations(goal: Goal, setup: Setup) -> list[list[Lever]]:
    choices: list[list[Lever | None]] = [[None, lever] for lever in _levers(goal, setup)]
    choices.append([None, *_more_gpus(setup)])
    combinations = [[lever for lever in chosen if lever] for chosen in product(*choices)]
    return sorted(combinations, key=lambda levers: sum(lever.price for lever in levers))


def _levers(goal: Goal, setup: Setup) -> Iterator[Lever]:
    sequences = max(goal.concurrency, _FEW_SEQUENCES)
    if sequences < setup.sequences:
        change = Change("--max-num-seqs", setup.sequences, sequences, "down")
        yield Lever(1, [change], f"at most {sequences:,} requests at a time")
    tokens = max(_SMALL_BATCH, goal.concurrency)
    if tokens < setup.batched_tokens:
        changes = [Change("--max-num-batched-tokens", setup.batched_tokens, tokens, "down")]
        changes += [Change("--enable-chunked-prefill", False, True, "set")] if setup.is_v0 else []
        yield Lever(2, changes, "long prompts take more steps")
    has_fp8 = not _WITHOUT_FP8.search((setup.gpu.name or "") if setup.gpu else "")
    if has_fp8 and kv_element_bytes(setup.shape, setup.launch) > 1:
        yield Lever(4, [Change("--kv-cache-dtype", "auto", "fp8", "set")], "an 8-bit cache, a little less exact")
    if not setup.eager:
        yield Lever(6, [Change("--enforce-eager", False, True, "set")], "slower decoding")
    if has_fp8 and quantization_of(setup.shape, setup.launch) is None and not setup.stand_in:
        yield Lever(9, [Change("--quantization", None, "fp8", "set")], "8-bit weights, a little less exact")


def _more_gpus(setup: Setup) -> Iterator[Lever]:
    for factor in (2, 4, 8):
        if setup.tensor * factor <= _MOST_GPUS:
            change = Change("--tensor-parallel-size", setup.tensor, setup.tensor * factor, "up")
            yield Lever(12 * factor, [change], f"needs {gpu_count(setup.launch) * factor} GPUs")


def _what_it_holds(goal: Goal, model: MemoryModel) -> str:
    rank = model.tightest
    requests = rank.layout.concurrency(rank.pool.size, goal.context)
    return f"a pool of {format_bytes(rank.pool.size)} holds {requests:,.1f} requests of {goal.context:,} tokens"


def _headroom_cost(model: MemoryModel) -> str:
    headroom = model.tightest.ledger.headroom_bytes
    return "another pool size" if headroom is None else f"{format_bytes(headroom)} of headroom"
