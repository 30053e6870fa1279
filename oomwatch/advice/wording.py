"""A set of changes as a Fix: why it helps, what it costs, and whether it was checked."""

from collections.abc import Mapping, Sequence

from oomwatch.advice.levers import CONTEXT, FREE_GPU, TENSOR, Lever, with_companions
from oomwatch.engine import releases
from oomwatch.memory.model import MemoryModel, Precedent
from oomwatch.memory.parts import Parts
from oomwatch.records.incident import Change, Fix
from oomwatch.records.units import format_bytes, share_of

IF_REFUSED = f"if vLLM then refuses the context length, lower {CONTEXT} to the figure that it prints"


def make_fix(
    before: MemoryModel,
    after: MemoryModel,
    levers: Mapping[Lever, Change],
    pool: Change | None,
    first: Sequence[Change] = (),
) -> Fix:
    why = [lever.why.format(change.to) for lever, change in levers.items()]
    cost = [cost_of(lever, change, before) for lever, change in levers.items()]
    old, new = (model.tightest for model in (before, after))
    if new.parts.weights.size < 0.95 * old.parts.weights.size and "weights" not in before.unknown:
        sizes = [format_bytes(rank.parts.weights.size) for rank in (new, old)]
        why.append("each GPU then holds about {} of weights instead of {}".format(*sizes))
    if pool:
        reason, price = _pool_words(before, after, pool, bool(levers or first))
        why, cost = [*why, reason], [*cost, price]
    own = with_companions(before.setup, [*levers.values(), *filter(None, [pool])])
    changes = merged([*first, *own])
    fitted = before.precedents.get("context")
    renewed = new.pool.size < old.pool.size or not (fitted and fitted.passed)
    if "tokens" in before.unknown and renewed and not any(change.name in (CONTEXT, FREE_GPU) for change in changes):
        able = before.setup.version in releases.FITS_CONTEXT_ITSELF and not before.unknown & {"version", "flags"}
        # With a limit that the user set, `auto` might raise it.
        automatic = able and CONTEXT not in before.setup.launch.flags
        changes += [Change(CONTEXT, None, "auto", "down")] if automatic else []
        cost.append("the context is cut to what the pool holds, if need be" if automatic else IF_REFUSED)
    # Without the model's config, only the pool and what it holds are known to move as the model says.
    guessed = before.unknown or (before.setup.stand_in and _sizes(old.parts) != _sizes(new.parts))
    return Fix(changes, clauses(*why), clauses(*cost), checked=None if guessed else "model")


def cost_of(lever: Lever, change: Change, model: MemoryModel) -> str:
    cost = lever.cost.format(change.to) if change.to is not None else lever.cost.replace("{:,}", "that many")
    unsure = model.setup.stand_in and lever.name == TENSOR
    return f"{cost}, and the model's attention heads must divide among them" if unsure else cost


def clauses(*texts: str) -> str:
    return "; ".join(filter(None, texts))


def _sizes(parts: Parts) -> list[int]:
    return [part.size for part in (parts.weights, parts.activation, parts.warm_up, parts.cuda_graph)]


def _pool_words(before: MemoryModel, after: MemoryModel, change: Change, with_levers: bool) -> tuple[str, str]:
    old, new = max(0, before.tightest.pool.size), after.tightest.pool.size
    memory = "host RAM" if before.setup.launch.platform == "cpu" else "GPU memory"
    sized = not before.unknown & {"tokens"} and old > 0
    if change.direction == "unset":
        return f"vLLM then gives the KV pool all that is free, about {format_bytes(new)}", "no room for other processes"
    if change.direction == "up":
        grows = f", or {after.kv_tokens:,} tokens" if "tokens" not in before.unknown else ""
        return f"the KV pool grows to about {format_bytes(new)}{grows}", f"less free {memory}"
    if before.precedents.get("free_check", Precedent(True, 0)).passed is False:
        return "vLLM then asks for no more than is free", f"a KV pool of about {format_bytes(new)}"
    if with_levers and new > 0.97 * old:
        return f"without a lower {change.name}, the KV pool would take what is saved", ""
    kept = _tokens_of(after.kv_tokens, before.kv_tokens) if sized else f"about {share_of(new, max(old, new))}"
    known = "weights" not in before.unknown or sized
    return f"frees {format_bytes(old - new)}", f"the pool keeps {kept}" if known else "a smaller KV pool"


def _tokens_of(part: int, whole: int) -> str:
    """'2.6M of 2.8M tokens'."""
    if min(part, whole) >= 1_000_000 and abs(part - whole) > 100_000:
        return f"{part / 1e6:.1f}M of {whole / 1e6:.1f}M tokens"
    return f"{part:,} of {whole:,} tokens"


def merged(changes: list[Change]) -> list[Change]:
    """A flag that is changed twice goes from its first value to its last."""
    joined: dict[str, Change] = {}
    for change in changes:
        start = joined.get(change.name, change).from_
        joined[change.name] = Change(change.name, start, change.to, change.direction)
        if isinstance(start, int | float) and isinstance(change.to, int | float) and change.direction in ("up", "down"):
            joined[change.name] = Change(change.name, start, change.to, "up" if change.to > start else "down")
    return [change for change in joined.values() if change.to != change.from_ or change.to is None]
