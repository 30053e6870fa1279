"""The setting that sizes the KV pool, and the value at which the pool passes every check."""

import math
from dataclasses import dataclass, replace

from oomwatch.advice.levers import UTILIZATION
from oomwatch.engine.budget import CPU_POOL, inside_bytes
from oomwatch.engine.flags import effective_int
from oomwatch.memory.checks import FILLING_THE_POOL, Check, leaves_room, run_checks
from oomwatch.memory.model import MemoryModel
from oomwatch.records.incident import Change
from oomwatch.records.units import GIB, MIB

_BLOCKS, _BYTES = "--num-gpu-blocks-override", "--kv-cache-memory-bytes"
# The highest utilization that is advised: with the GPU's size known, and without it.
_HIGHEST, HIGHEST_UNSEEN = 0.98, 0.95
# A lowered pool leaves this much room beyond the checks' margins, where it can.
_COMFORT_BYTES, _COMFORT_SHARE = 512 * MIB, 0.02
# A pool that is raised for a start holds this many requests of the whole context, where it can.
_REQUESTS = 4
# 8,192 tokens of Llama 3.1 8B.
_MODEST_REQUEST_BYTES = GIB
_REQUEST_STEPS = ("provisional", "context", "state")


@dataclass(frozen=True, slots=True)
class Leeway:
    """How the pool's size may move, in bytes."""

    # The least move for each step that needs a pool.
    needs: tuple[float, ...]
    most: float
    # What is missing in steps that the pool's size doesn't reach.
    missing: int

    @property
    def least(self) -> float:
        return max(self.needs)

    @property
    def deficit(self) -> float:
        """A sum, so that it falls when any of the steps is helped."""
        return self.missing + sum(max(0, need - self.most) for need in self.needs)


def judged_checks(model: MemoryModel) -> list[Check]:
    """Return the checks that a fix must pass. Those that rest on guesses ask for less."""
    failed = [step for step, precedent in model.precedents.items() if not precedent.passed]
    checks = {check.step: check for check in run_checks(model)}
    for step, check in checks.items():
        if "tokens" in model.unknown and step in _REQUEST_STEPS and step not in failed:
            checks[step] = replace(check, needed_bytes=min(check.needed_bytes, _MODEST_REQUEST_BYTES))
        elif (
            model.unknown and leaves_room(model.setup, step) and set(failed) & {"weights", "profile", *FILLING_THE_POOL}
        ):
            # A guess may stop the pool from growing, but is no reason to shrink it.
            checks[step] = replace(check, proven_bytes=0)
    return list(checks.values())


def leeway(model: MemoryModel) -> Leeway:
    setup, rank = model.setup, model.tightest
    needs, most, missing = [1 - rank.pool.size], _most_growth(model), 0
    for check in judged_checks(model):
        # Each pipeline stage has its own pool, and they move alike.
        if check.step in FILLING_THE_POOL:
            needs.append(-check.spare_bytes)
        elif leaves_room(setup, check.step):
            most = min(most, check.spare_bytes)
        else:
            missing += max(0, -check.spare_bytes)
    # The setting moves in steps, so a gap narrower than one may hold no value.
    return Leeway(tuple(needs), most if max(needs) <= 0 <= most else most - _step_bytes(model), missing)


def pool_change(model: MemoryModel, room: Leeway, at_least: float = -math.inf) -> Change | None:
    """Return the change that moves the pool into its leeway, and by `at_least` if it can. None where it is there."""
    if room.least <= 0 <= room.most:
        return None
    spread = (room.most - room.least) / 2
    if room.most < 0:
        comfort = max(_COMFORT_BYTES, _COMFORT_SHARE * (model.setup.total_bytes or 0))
        move = max(room.most - min(comfort, spread), min(at_least, room.most))
    elif "demand" in model.precedents and room.most < math.inf:
        # The requests may not have stopped growing, so the pool takes as much again where it can.
        move = room.least + min(model.tightest.pool.size + room.least, spread)
    elif model.load.requests or spread == math.inf:
        move = room.least
    elif "tokens" in model.unknown:
        move = room.least + spread
    else:
        move = room.least + min((_REQUESTS - 1) * model.tightest.layout.needed_bytes(model.max_model_len), spread)
    return moved_pool(model, move)


def moved_pool(model: MemoryModel, move: float) -> Change | None:
    """Return the change of the setting that sizes the pool, rounded up to its next step."""
    setup, rank = model.setup, model.tightest
    size = rank.pool.size + move
    name, present = _setting(model)
    value: float
    if name == UTILIZATION:
        budget = size - rank.parts.pool_offset_bytes + inside_bytes(setup.rules, rank.ledger)
        budget += rank.parts.unattributed.size if setup.rules.extensible else 0
        value = min(1, math.ceil(100 * budget / (setup.total_bytes or 1) - 1e-6) / 100)
        if setup.rules.extensible and move > 0 and move > _most_growth(model) - 2 * _step_bytes(model):
            # vLLM measures what is free, and keeps its own margin.
            return Change(name, present, None, "unset") if name in setup.launch.flags else None
    else:
        unit = _unit(name, present)
        value = unit * math.ceil((present or 0) * size / max(1, rank.pool.size) / unit - 1e-6)
    return Change(name, present, value, "up" if value > present else "down") if 0 < value != present else None


def _setting(model: MemoryModel) -> tuple[str, float]:
    setup = model.setup
    if blocks := effective_int(setup.launch, _BLOCKS):
        return _BLOCKS, blocks
    if setup.launch.platform == "cpu" and (CPU_POOL in setup.launch.env or not setup.pinned_bytes):
        return f"env:{CPU_POOL}", max(1, round(model.tightest.pool.size / GIB))
    return (_BYTES, setup.pinned_bytes) if setup.pinned_bytes else (UTILIZATION, setup.utilization)


def _unit(name: str, present: float) -> int:
    """A pinned size keeps three significant digits."""
    return 1 if name.startswith("env:") else int(10 ** max(0, len(str(int(present))) - 3))


def _step_bytes(model: MemoryModel) -> float:
    name, present = _setting(model)
    if name == UTILIZATION:
        return (model.setup.total_bytes or 0) / 100
    return abs(model.tightest.pool.size * _unit(name, present) / present)


def _most_growth(model: MemoryModel) -> float:
    setup = model.setup
    if setup.rules.pinned:
        return math.inf if model.host_room_bytes is None else model.host_room_bytes
    if not setup.rules.extensible:
        highest = HIGHEST_UNSEEN if "total" in model.unknown else _HIGHEST
        return max(0, highest - setup.utilization + 0.01) * (setup.total_bytes or 0) * (highest > setup.utilization)
    if setup.utilization == 1:
        return 0
    whole = replace(setup, launch=replace(setup.launch, resolved=setup.launch.resolved | {UTILIZATION: "1"}))
    growth = model.estimator(whole).tightest.pool.size - model.tightest.pool.size
    return growth + _step_bytes(model) if growth > 0 else 0
