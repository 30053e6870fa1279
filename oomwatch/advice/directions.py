"""Which way each lever moves a failed step: fixes where too few figures are known, and the changes to avoid."""

import math
from collections.abc import Callable, Sequence

from oomwatch.advice.levers import FREE_GPU, LEVERS, UTILIZATION, Lever, allowed_values, with_companions
from oomwatch.advice.pool_size import HIGHEST_UNSEEN, moved_pool
from oomwatch.advice.wording import IF_REFUSED, cost_of
from oomwatch.memory.checks import FILLING_THE_POOL, Check, check_of, leaves_room
from oomwatch.memory.model import MemoryModel
from oomwatch.records.incident import Avoid, Change, Fix, Value
from oomwatch.records.units import format_bytes

# Without figures, the pool moves by this share of the GPU, or of a pinned pool; other numbers fall to a quarter.
_GPU_SHARE, _PINNED_SHARE = 0.05, 0.2
# A larger cut may leave no pool.
_LARGEST_SHARE = 0.3
# On the levers' scale, the price of taking the whole GPU from the pool.
_PRICE_OF_THE_GPU = 15
# The price of eager mode, the dearest change that keeps the model and the machine.
_CHEAP = 5
# The failed tensor is seldom its step's last: a few more of its size follow.
_TENSORS = 3
# A lever counts as moving a step if it changes the margin by this share of the need.
_SMALLEST_SHARE = 0.02
_BEFORE_THE_POOL = ("weights", "profile", "provisional", "budget")


def direction_fixes(
    model: MemoryModel, check: Check, missing_bytes: int, known: Callable[[Change], Change]
) -> list[Fix]:
    """Return a fix for each lever that helps this step, cheapest first. `known` takes away values that are guesses."""
    setup, total, fixes = model.setup, model.setup.total_bytes or 1, []
    missing = -check.margin_bytes + _GPU_SHARE * total if check.step == "free_check" else _TENSORS * missing_bytes
    share = min(_LARGEST_SHARE, max(_GPU_SHARE, missing / total))
    if (check.step != "free_check" or missing / total <= _LARGEST_SHARE) and (pool := _pool_step(model, check, share)):
        fixes.append((1 + _PRICE_OF_THE_GPU * (share - _GPU_SHARE), _pool_fix(model, pool)))
    for lever in LEVERS:
        values = allowed_values(lever, model)
        if not values or not _gain(model, check, lever.change(setup, values[-1])):
            continue
        change = lever.change(setup, _usual_value(lever, model, values))
        shown = known(change)
        why, cost = lever.why.replace("{:,}", f"{shown.to or 'that many'}"), cost_of(lever, shown, model)
        if leaves_room(setup, check.step) and not setup.rules.pinned and lever.comfortable:
            why += "; also lower the utilization by 0.02, or the saving goes to the KV pool"
        price = lever.price_of(model, change)
        # What holds most of the GPU comes before a few hundredths of utilization.
        if check.step == "budget" and price <= _CHEAP and _gain(model, check, change) > total / 2:
            price = 0
        fixes.append((price, Fix(with_companions(setup, [change]), why, cost)))
    return [fix for _, fix in sorted(fixes, key=lambda each: each[0])]


def changes_to_avoid(model: MemoryModel, step: str, fixes: Sequence[Fix]) -> list[Avoid]:
    """Return the popular changes that do nothing for this step, or harm, and are in none of the fixes."""
    check, setup = check_of(model, step), model.setup
    if check is None or setup.launch.platform == "cpu":
        return []
    offered = {(change.name, change.direction) for fix in fixes for change in fix.changes}
    names, avoid = {name for name, _ in offered}, []
    if leaves_room(setup, check.step) and not setup.rules.pinned:
        why = (
            "it asks for even more than is free"
            if step == "free_check"
            else "enlarges the KV pool and leaves less room"
        )
        avoid += [Avoid(f"raising {UTILIZATION}", why)] * (not offered & {(UTILIZATION, "up"), (UTILIZATION, "unset")})
    elif step in FILLING_THE_POOL and not setup.rules.pinned:
        lowered = (UTILIZATION, "down") in offered
        avoid += [] if lowered else [Avoid(f"lowering {UTILIZATION}", "shrinks the KV pool further")]
    elif UTILIZATION not in names and step != "free_check":
        why = "the pool is pinned" if setup.rules.pinned else "it only sizes the KV pool, which comes after this step"
        avoid.append(Avoid(f"changing {UTILIZATION}", why))
    for lever in LEVERS:
        values = allowed_values(lever, model) if lever.tempting and lever.name not in names else []
        change = lever.change(setup, values[-1]) if values else None
        after = check_of(model.after([change]), step) if change else None
        # With a pinned pool, lighter weights make room for a larger one.
        indirect = setup.rules.pinned and step in FILLING_THE_POOL and lever.name == "--quantization"
        if (
            change
            and after
            and not indirect
            and after.margin_bytes - check.margin_bytes < _SMALLEST_SHARE * check.needed_bytes
        ):
            text = f"lowering {lever.name}" if change.direction == "down" else f"{lever.name} {change.to}"
            early = step in ("free_check", "weights") and lever.name != "--kv-cache-dtype"
            avoid.append(Avoid(text, "this step comes before it takes effect" if early else lever.tempting or ""))
    return avoid


def _pool_fix(model: MemoryModel, change: Change) -> Fix:
    step = abs(change.to - change.from_) if isinstance(change.to, float) and isinstance(change.from_, float) else 0
    total = None if "total" in model.unknown else model.setup.total_bytes
    size = format_bytes(step * total) if total else f"{step:.0%} of the GPU"
    if change.direction == "down":
        why = f"lowering it by {step:.2f} frees {size}" if step else "frees what it takes from the KV pool"
        return Fix([change], why, f"a smaller KV pool, so fewer requests at once; {IF_REFUSED}")
    why = f"raising it by {step:.2f} gives the KV pool {size} more" if step else "enlarges the KV pool"
    return Fix([change], why, f"less free memory; a utilization should stay at or below {HIGHEST_UNSEEN}")


def _pool_step(model: MemoryModel, check: Check, share: float) -> Change | None:
    setup, pool = model.setup, model.tightest.pool.size
    size = _PINNED_SHARE / _GPU_SHARE * share * pool if setup.rules.pinned else share * (setup.total_bytes or 0)
    if leaves_room(setup, check.step):
        return moved_pool(model, -size)
    if check.step not in FILLING_THE_POOL:
        return None
    if setup.rules.pinned:
        return moved_pool(model, pool)
    room = (HIGHEST_UNSEEN - setup.utilization) * (setup.total_bytes or 0)
    return moved_pool(model, min(size, room) - 1) if room > 0 else None


def _gain(model: MemoryModel, check: Check, change: Change) -> int:
    """After the pool is sized, only a lever that lowers the step's own need counts: the pool takes other savings."""
    after = check_of(model.after(with_companions(model.setup, [change])), check.step)
    if after is None or change.name == FREE_GPU:
        return 1
    if check.step in _BEFORE_THE_POOL:
        gain, whole = after.margin_bytes - check.margin_bytes, check.rank.parts.weights.size
    else:
        gain, whole = check.needed_bytes - after.needed_bytes, check.needed_bytes
    return gain if gain > _SMALLEST_SHARE * whole else 0


def _usual_value(lever: Lever, model: MemoryModel, values: Sequence[Value]) -> Value:
    present = lever.present(model.setup)
    numbers = [value for value in values if isinstance(value, int) and not isinstance(value, bool)]
    if lever.name == UTILIZATION:
        checks = ((value, check_of(model.after([Change(UTILIZATION, to=value)]), "free_check")) for value in values)
        return next((value for value, check in checks if check and check.passes), values[-1])
    if not numbers or not isinstance(present, int | float):
        return values[-1]
    if numbers[0] > present:
        return numbers[len(numbers) // 3] if present == 0 else numbers[0]
    return min(numbers, key=lambda value: abs(math.log2(4 * value / present)))
