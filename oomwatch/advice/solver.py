"""The cheapest changes with which the memory model passes every check, with a margin for its error."""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from oomwatch.advice.levers import (
    CONTEXT,
    FREE_GPU,
    LEVERS,
    PIPELINE,
    TENSOR,
    Lever,
    allowed_values,
    with_companions,
)
from oomwatch.advice.pool_size import Leeway, judged_checks, leeway, pool_change
from oomwatch.advice.wording import make_fix
from oomwatch.memory.model import MemoryModel
from oomwatch.records.incident import Change, Fix
from oomwatch.records.units import MIB

# More would be the ten contradictory tips again.
MOST_FIXES = 4
_POOL_PRICE, _POOL_PRICE_PER_HALVING = 1, 2
# A pool that is raised on a GPU of unknown size may not have the room.
_UNSEEN_ROOM_PRICE = 8
# How much dearer than the best an alternative may be, and the price of each change beyond one.
_ALTERNATIVE_PRICE, _CHANGE_PRICE = 7, 1
# Levers up to this price may complete any fix.
_HELPER_PRICE = 6
# Less than this is an estimate's noise.
_SMALLEST_GAIN_BYTES = 8 * MIB

# For each lever that is pulled, the index of its value.
Pulled = frozenset[tuple[Lever, int]]


@dataclass(frozen=True, slots=True)
class _Solution:
    price: float
    levers: dict[Lever, Change]
    pool: Change | None
    after: MemoryModel


def solve(model: MemoryModel, first: Sequence[Change] = ()) -> list[Fix]:
    """Return the fixes, cheapest first. Each makes the `first` changes too."""
    kept: list[_Solution] = []
    for solution in sorted(_Solver(model.after(first) if first else model).solutions(), key=lambda each: each.price):
        names = {lever.name for lever in solution.levers}
        # One that only adds to an earlier fix is no alternative; nor is a dear one, where a command will do.
        adds = any(each.levers.keys() <= solution.levers.keys() for each in kept if each.levers or not names)
        commands = [each for each in kept if all(lever.name.startswith("--") for lever in each.levers)]
        dear = commands and solution.price > commands[0].price + _ALTERNATIVE_PRICE and FREE_GPU not in names
        kept += [] if adds or dear else [solution]
    return [make_fix(model, each.after, each.levers, each.pool, first) for each in kept]


class _Solver:
    def __init__(self, model: MemoryModel) -> None:
        self._model = model
        self._values = {lever: values for lever in LEVERS if (values := allowed_values(lever, model))}
        self._state = functools.cache(self._evaluate)

    def solutions(self) -> list[_Solution]:
        """The pool alone; then each lever that helps: alone if it can do, else with the cheapest others."""
        nothing: Pulled = frozenset()
        by_pool = self._solution(nothing)
        if by_pool and not by_pool.pool:
            return [by_pool]
        found = [by_pool]
        for lever in self._values:
            pulled = frozenset({(lever, self._limit(lever, cramped=True))})
            if self._strain(pulled) > self._strain(nothing) - _SMALLEST_GAIN_BYTES:
                continue
            if by_pool:
                found.append(self._solution(self._relaxed(pulled, True), True) or self._sparing(lever, by_pool))
                continue
            # Fewer GPUs with other changes may be cheaper than more GPUs alone.
            limits = range(len(self._values[lever])) if lever.name in (TENSOR, PIPELINE) else [None]
            found += [self._mildest(pulled), *(self._mildest(self._completed(lever, limit)) for limit in limits)]
        return [solution for solution in found if solution]

    def _mildest(self, pulled: Pulled) -> _Solution | None:
        return self._solution(self._relaxed(pulled, True), True) or self._solution(self._relaxed(pulled, False))

    def _sparing(self, lever: Lever, by_pool: _Solution) -> _Solution | None:
        """Return the lever's mildest value at which the pool loses half as much as it would alone."""
        size = self._model.tightest.pool.size
        least = (size + by_pool.after.tightest.pool.size) / 2
        if least >= size or not lever.comfortable or lever.name == CONTEXT:
            return None
        tried = (self._solution(frozenset({(lever, index)})) for index in range(self._limit(lever, cramped=False) + 1))
        return next((each for each in tried if each and each.after.tightest.pool.size >= least), None)

    def _evaluate(self, pulled: Pulled) -> tuple[MemoryModel, Leeway]:
        after = self._model.after(self._changes(pulled)) if pulled else self._model
        return after, leeway(after)

    def _levers(self, pulled: Pulled) -> dict[Lever, Change]:
        ordered = sorted(pulled, key=lambda each: LEVERS.index(each[0]))
        return {lever: lever.change(self._model.setup, self._values[lever][index]) for lever, index in ordered}

    def _changes(self, pulled: Pulled) -> list[Change]:
        return with_companions(self._model.setup, list(self._levers(pulled).values()))

    def _taken(self, pulled: Pulled) -> int:
        """Return how much of the levers' saving went to the pool."""
        return self._state(pulled)[0].tightest.pool.size - self._model.tightest.pool.size

    def _strain(self, pulled: Pulled, keep_pool: bool = True) -> float:
        """Return the bytes that are missing at the pool's best size.

        With `keep_pool`, the pool's setting may only be lowered, and only to keep a saving out of the pool.
        """
        room = self._state(pulled)[1]
        if not keep_pool:
            return room.deficit
        return Leeway((*room.needs, min(0, -self._taken(pulled))), min(0, room.most), room.missing).deficit

    def _completed(self, lead: Lever, lead_limit: int | None) -> Pulled:
        """Add levers, cheapest first: up to their comfortable values, and then, if need be, to their limits."""
        pulled: dict[Lever, int] = {}
        # A dear lever gets its own turn as the lead.
        dearest = max(self._first_price(lead), _HELPER_PRICE)
        helpers = [
            lever for lever in sorted(self._values, key=self._first_price) if self._first_price(lever) <= dearest
        ]
        for cramped, lever in itertools.product((False, True), [lead, *helpers]):
            deficit = self._strain(frozenset(pulled.items()), False)
            index = lead_limit if lever is lead and lead_limit is not None else self._limit(lever, cramped)
            trial = frozenset((pulled | {lever: index}).items())
            if deficit > 0 and index >= 0 and self._strain(trial, False) <= max(0, deficit - _SMALLEST_GAIN_BYTES):
                pulled[lever] = index
        return frozenset(pulled.items())

    def _first_price(self, lever: Lever) -> float:
        return lever.price_of(self._model, lever.change(self._model.setup, self._values[lever][0]))

    def _limit(self, lever: Lever, cramped: bool) -> int:
        values = self._values[lever]
        if cramped or not lever.comfortable:
            return len(values) - 1
        return sum(isinstance(value, int) and value >= lever.comfortable for value in values) - 1

    def _relaxed(self, pulled: Pulled, keep_pool: bool) -> Pulled:
        """Let go of the levers that aren't needed, dearest first. Then move each no further than it must."""
        if self._strain(pulled, keep_pool) > 0:
            return pulled
        for each in sorted(pulled, key=lambda each: (-self._first_price(each[0]), each[0].name)):
            if len(pulled) > 1 and self._strain(pulled - {each}, keep_pool) <= 0:
                pulled -= {each}
        for lever, index in sorted(pulled, key=lambda each: (-each[0].price, -each[0].per_halving, each[0].name)):
            others = pulled - {(lever, index)}
            options = [others | {(lever, milder)} for milder in range(index + 1)]
            pulled = options[
                bisect.bisect_left(options, True, hi=index, key=lambda each: self._strain(each, keep_pool) <= 0)
            ]
        return pulled

    def _solution(self, pulled: Pulled, keep_pool: bool = False) -> _Solution | None:
        if self._strain(pulled, keep_pool) > 0:
            return None
        model, (after, room), levers = self._model, self._state(pulled), self._levers(pulled)
        pool = pool_change(after, room, -self._taken(pulled) if keep_pool else -math.inf)
        after = after.after([pool]) if pool else after
        if not all(check.passes for check in judged_checks(after)):
            return None
        price = sum(lever.price_of(model, change) for lever, change in levers.items())
        price += _CHANGE_PRICE * max(0, len(levers) - 1)
        if pool:
            before, size = model.tightest.pool.size, after.tightest.pool.size
            price += _POOL_PRICE + _POOL_PRICE_PER_HALVING * math.log2(max(1, before / max(1, size)))
            unseen = "total" in model.unknown and model.setup.gpu and before > 0
            price += _UNSEEN_ROOM_PRICE if unseen and pool.direction != "down" else 0
        return _Solution(price, levers, pool, after)
