"""What one engine did between two scrapes.

No metric says "prefill". The prompt counter stays flat until a prompt's first token, so a prefill shows as the prefix
cache's queries leading that counter, as a request without its first token, as a step that generates nothing, or as
the pool growing faster than generation explains.
"""

from dataclasses import dataclass
from typing import Literal

from oomwatch.logs.episodes import POOL_CROWDED, POOL_FULL, waits_for_pool
from oomwatch.records.machine import Workload
from oomwatch.records.observation import EngineMetrics

Activity = Literal["prefill", "decode", "idle", "unknown"]
PRECEDENCE: tuple[Activity, ...] = ("prefill", "decode", "unknown", "idle")

# A step that computes a prompt and doesn't finish it adds at least this many tokens.
SMALLEST_CHUNK = 64
# For so many steps a prompt counts as under way although finishing requests hide whether the pool grows.
MOST_HIDDEN_STEPS = 16
# A cached prompt still computes its last block, which is over too soon to be a phase.
CACHED_REMAINDER = 128


@dataclass(frozen=True, slots=True)
class Pool:
    tokens: int | None = None
    block_tokens: int = 16
    max_num_seqs: int | None = None


@dataclass(slots=True)
class Work:
    activity: Activity
    # Whether any step ended. If not, `activity` is carried over.
    moved: bool = False
    pool_bound: bool = False
    # Computed, so without cache hits. Estimated from the pool's growth while a prompt is unfinished.
    prompt_tokens: float = 0
    generated_tokens: float = 0
    new_requests: int = 0
    mean_new_prompt_tokens: float = 0
    running: int = 0
    preemptions: int = 0
    # A prompt is still being computed at the end.
    prompt_unfinished: bool = False
    # Of the requests that got their first token.
    mean_first_token_seconds: float | None = None
    asleep: bool = False
    stalled: bool = False

    @property
    def steps(self) -> float:
        """About how many steps generated tokens."""
        return self.generated_tokens / max(1, self.running)


@dataclass(frozen=True, slots=True)
class Interval:
    start: float
    end: float
    work: Work
    # Whether the prompt, or the batch, is larger than any before in this server's run.
    larger_prompt: bool = False
    larger_batch: bool = False

    @property
    def prefill_share(self) -> float | None:
        tokens = self.work.prompt_tokens + self.work.generated_tokens
        if self.work.prompt_unfinished and not self.work.prompt_tokens:
            return None if tokens else 1.0
        return self.work.prompt_tokens / tokens if tokens else None


def together(works: list[Work]) -> Work:
    if len(works) == 1:
        return works[0]
    return Work(
        min((work.activity for work in works), key=PRECEDENCE.index, default="unknown"),
        moved=any(work.moved for work in works),
        pool_bound=any(work.pool_bound for work in works),
        prompt_tokens=sum(work.prompt_tokens for work in works),
        generated_tokens=sum(work.generated_tokens for work in works),
        new_requests=sum(work.new_requests for work in works),
        mean_new_prompt_tokens=max((work.mean_new_prompt_tokens for work in works), default=0),
        running=sum(work.running for work in works),
        prompt_unfinished=any(work.prompt_unfinished for work in works),
        asleep=any(work.asleep for work in works),
        stalled=any(work.stalled for work in works),
    )


def is_pool_bound(was_bound: bool, now: Workload, generating: bool, max_num_seqs: int | None) -> bool:
    """`now.preemptions` are those since the reading before."""
    if (now.kv_usage or 0) >= POOL_FULL:
        return was_bound or generating
    # A preemption proves that the pool was full at a moment between two readings.
    was_full = was_bound or bool(now.preemptions)
    return was_full and (now.kv_usage or 0) > POOL_CROWDED and waits_for_pool(now, max_num_seqs)


def restarted(before: EngineMetrics, after: EngineMetrics) -> bool:
    return (
        _change(before.prompt_tokens, after.prompt_tokens) < 0
        or _change(before.generation_tokens, after.generation_tokens) < 0
    )


class OpenPrompts:
    """Prompts that were admitted and have no first token yet.

    An aborted one would stay for good, so they are forgotten when steps go by that didn't compute them.
    """

    def __init__(self) -> None:
        # The prefix cache's queries give their tokens. Without that cache, only their number is known.
        self._tokens = self._requests = self._hidden_steps = 0.0

    def __bool__(self) -> bool:
        return self._tokens > 0 or self._requests > 0

    def follow(self, before: EngineMetrics, now: EngineMetrics, work: Work, surplus: float | None) -> None:
        prompted = _change(before.prompt_tokens, now.prompt_tokens)
        least_computed = work.steps * SMALLEST_CHUNK
        self._tokens = max(0.0, self._tokens - least_computed)
        self._hidden_steps = self._hidden_steps + work.steps if surplus is None else 0
        if surplus is not None and surplus < least_computed and not prompted:
            self._tokens = self._requests = 0
        elif self._hidden_steps > MOST_HIDDEN_STEPS:
            self._requests = self._hidden_steps = 0

        if now.prefix_queries:
            # In older releases, a waiting request's queries count again at each refused admission.
            admitted = work.new_requests or prompted or not now.waiting
            queried = _change(before.prefix_queries, now.prefix_queries) if admitted else 0
            self._tokens = max(0.0, self._tokens + queried - prompted)
        elif now.first_tokens is not None:
            started = _change(before.first_tokens, now.first_tokens)
            self._requests = max(0.0, self._requests + work.new_requests - started)
        if not now.running:
            self._tokens = self._requests = 0


class EngineWork:
    """Reads one engine's scrapes in order."""

    def __init__(self, first: EngineMetrics) -> None:
        self.latest, self.workload = first, Workload()
        self._work = Work("unknown" if first.running or first.waiting else "idle")
        self._open_prompts = OpenPrompts()
        # Prompt tokens counted from the pool's growth, which the prompt counter will report again.
        self._counted_early = 0.0

    def advance(self, now: EngineMetrics, pool: Pool) -> Work:
        before, self.latest = self.latest, now
        running = now.running or 0
        prompted = _change(before.prompt_tokens, now.prompt_tokens)
        queried = _change(before.prefix_queries, now.prefix_queries)
        finished = int(_change(before.finished_requests, now.finished_requests))
        usage_change = _change(before.kv_usage, now.kv_usage)
        work = Work(
            "unknown",
            generated_tokens=_change(before.generation_tokens, now.generation_tokens),
            new_requests=max(0, running + finished - (before.running or 0)),
            running=max(running, before.running or 0),
            preemptions=max(0, int(_change(before.preemptions, now.preemptions))),
            asleep=now.asleep or before.asleep,
        )
        work.moved = bool(prompted or queried or work.generated_tokens or usage_change or running != before.running)
        if first_tokens := _change(before.first_tokens, now.first_tokens):
            work.mean_first_token_seconds = _change(before.first_token_seconds, now.first_token_seconds) / first_tokens

        hits = _change(before.prefix_hits, now.prefix_hits)
        admitted = queried - hits if now.prefix_queries else prompted
        work.mean_new_prompt_tokens = admitted / max(1, work.new_requests)
        # What the pool gained beyond the generated tokens. A finished request hides that.
        surplus = usage_change * pool.tokens - work.generated_tokens if pool.tokens and not finished else None
        cached = not self._open_prompts and hits >= 0.9 * prompted > 0 and prompted - hits <= CACHED_REMAINDER
        self._open_prompts.follow(before, now, work, surplus)

        if work.generated_tokens:
            # Each generating request may just have opened a block, and a resumed one refills its own.
            filling = surplus is not None and surplus > work.running * pool.block_tokens and not work.preemptions
        else:
            # Only a step over prompts alone generates nothing. An abort before it may have left the pool emptier.
            filling = usage_change != 0
        work.prompt_unfinished = running > 0 and (bool(self._open_prompts) or (filling and not prompted))
        work.prompt_tokens = self._computed(work, before, now, surplus)
        work.activity = self._activity(work, now, finished_a_prompt=prompted > 0 and not cached)
        generating = work.generated_tokens > 0 or work.activity == "decode"
        self.workload = Workload(now.running, now.waiting, now.kv_usage, work.preemptions)
        work.pool_bound = running > 0 and is_pool_bound(
            self._work.pool_bound, self.workload, generating, pool.max_num_seqs
        )
        self._work = work
        return work

    def _computed(self, work: Work, before: EngineMetrics, now: EngineMetrics, surplus: float | None) -> float:
        if now.computed_prompt_tokens is not None:
            reported = _change(before.computed_prompt_tokens, now.computed_prompt_tokens)
        else:
            reported = _change(before.prompt_tokens, now.prompt_tokens) - _change(before.prefix_hits, now.prefix_hits)
        tokens = max(0.0, reported - self._counted_early)
        self._counted_early = max(0.0, self._counted_early - max(0.0, reported))
        if not work.prompt_unfinished:
            self._counted_early = 0
        elif surplus is not None and surplus > tokens:
            self._counted_early += surplus - tokens
            tokens = surplus
        return tokens

    def _activity(self, work: Work, now: EngineMetrics, finished_a_prompt: bool) -> Activity:
        if work.prompt_unfinished or finished_a_prompt:
            return "prefill"
        if work.generated_tokens:
            return "decode"
        if now.asleep or (now.running == 0 and not now.waiting):
            return "idle"
        if not now.running:
            return "unknown"
        # One step can outlast the interval. It follows on from how the last one ended.
        if self._work.prompt_unfinished or self._work.activity == "idle":
            work.prompt_unfinished = True
            return "prefill"
        return "unknown" if self._work.activity == "unknown" else "decode"


def _change(before: float | None, after: float | None) -> float:
    return 0 if before is None or after is None else after - before
