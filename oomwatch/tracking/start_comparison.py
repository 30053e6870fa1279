"""Setting a start against the last comparable one: what has shrunk, which part grew, and what was changed."""

from collections.abc import Sequence

from oomwatch.engine.accounting import COMPILING_BYTES, POOL_SETTINGS, UTILIZATION, compiling_costs_pool
from oomwatch.engine.budget import budget_rules, extensible_margin
from oomwatch.engine.flags import effective, effective_float
from oomwatch.records.incident import Change, Comparison, Forecast
from oomwatch.records.launch import Launch
from oomwatch.records.start import Start
from oomwatch.records.units import MIB, format_bytes, listing, shortened
from oomwatch.tracking import start_figures as figures
from oomwatch.tracking.changes import changed_flags
from oomwatch.tracking.start_figures import Pair, pair

# Logs round each figure to 10 MiB, and a few of them make up a pool. A loss counts from this size, and from this
# share of the pool or of the headroom.
_LEAST_LOSS_BYTES, _LEAST_POOL_SHARE, _LEAST_HEADROOM_SHARE = 128 * MIB, 0.005, 0.05
_LEAST_GROWTH_BYTES = 64 * MIB
# What a change of the utilization costs is known only this well, where the GPU's size isn't.
_UTILIZATION_DOUBT = 0.25
_SHOWN_CHANGES, _SHOWN_CHARACTERS = 6, 60
_PART_NAMES = {
    "weights_bytes": "the weights",
    "activation_bytes": "the activations",
    "cuda_graph_bytes": "the memory for CUDA graphs",
    "non_torch_bytes": "the memory outside PyTorch",
    "context_bytes": "the CUDA context",
    "other_processes_bytes": "the memory of other processes",
    "kv_pool_bytes": "the KV pool",
    figures.OVERHEAD: "the activations together with the memory outside PyTorch",
    figures.HELD_BEFORE: "the CUDA context together with other processes",
}


def compare(start: Start, earlier: Sequence[Start]) -> Comparison | None:
    """Return None where none of the `earlier` starts, which are oldest first, is comparable."""
    before = _baseline(start, earlier)
    if before is None:
        return None
    comparer = _Comparer(before, start)
    if start.served or start.outcome == "failed":
        comparer.judge_pool()
    if start.served:
        comparer.judge_headroom()
    return comparer.finish()


def shrinking_warnings(start: Start) -> list[Forecast]:
    """Return a warning, unless nothing has shrunk or only what was to be expected."""
    comparison = start.comparison
    if not (comparison and comparison.summary and comparison.advice and start.served):
        return []
    changes = [_change_text(change) for change in comparison.changes]
    if len(changes) > _SHOWN_CHANGES:
        changes[_SHOWN_CHANGES - 1 :] = [f"{len(changes) - _SHOWN_CHANGES + 1} more"]
    changed = f"Changed between the two: {listing(changes)}." if changes else "No change of version or flags was seen."
    return [Forecast("shrunk", comparison.summary, f"{changed} {comparison.advice}", start.ledger.gpu)]


def _baseline(start: Start, earlier: Sequence[Start]) -> Start | None:
    """One that compiled had a smaller pool than it could have had, which would hide a loss. So it comes second."""
    compiled = None
    for before in reversed(earlier):
        if not (before.served and _has_figures(before) and figures.same_model_and_card(before, start)):
            continue
        if not (before.compiled and start.compiled is False and compiling_costs_pool(before.launch)):
            return before
        compiled = compiled or before
    return compiled


def _has_figures(start: Start) -> bool:
    return bool(figures.pool_bytes(start) or start.ledger.kv_tokens or start.worst_peak)


def _changes(before: Launch, after: Launch) -> list[Change]:
    """Where a command wasn't seen, the metrics still give the settings that size the pool."""
    changes = changed_flags(before, after)
    if before.flags_complete and after.flags_complete:
        return changes
    for flag in (UTILIZATION, *POOL_SETTINGS):
        old, new = effective_float(before, flag), effective_float(after, flag)
        # A pool's size is unset by default, but a utilization that isn't given is unknown.
        is_known = new is not None and (old is not None or flag != UTILIZATION)
        if is_known and old != new and all(change.name != flag for change in changes):
            changes.append(Change(flag, effective(before, flag), effective(after, flag), "set"))
    return changes


class _Comparer:
    def __init__(self, before: Start, after: Start) -> None:
        self._before, self._after = before, after
        self._result = Comparison(before.id, _changes(before.launch, after.launch))
        self._sentences: list[str] = []
        self._advice: list[str] = []
        self._pools = figures.pools(before, after)
        self._shares = figures.utilization(before), figures.utilization(after)
        self._rules = budget_rules(before.launch), budget_rules(after.launch)
        self._sizes_known = bool(figures.known_total(before) and figures.known_total(after))
        upgraded = before.version and before.version != after.version
        self._last = "the last comparable start" + (f" (vLLM {before.version})" if upgraded else "")

    def finish(self) -> Comparison:
        before, after = self._before, self._after
        if self._advice and not self._sizes_known:
            self._sentences.append("The GPU's size wasn't seen for both starts, so this assumes the same GPU.")
        if self._advice and not (before.launch.flags_complete and after.launch.flags_complete):
            self._sentences.append("The whole command wasn't seen for both starts, so it may have changed too.")
        self._result.summary = " ".join(dict.fromkeys(self._sentences)) or None
        self._result.advice = " ".join(dict.fromkeys(self._advice)) or None
        return self._result

    def judge_pool(self) -> None:
        pools, tokens = self._pools, figures.tokens(self._before, self._after)
        if pools and pools.loss >= max(_LEAST_LOSS_BYTES, pools.before * _LEAST_POOL_SHARE):
            self._result.pool_loss_bytes = pools.loss
            self._sentences.append(self._pool_sentence(pools, tokens))
        elif not pools and tokens and tokens.loss > tokens.before * 2 * _LEAST_POOL_SHARE:
            share = f"{tokens.loss / tokens.before:.0%}"
            counts = f"{tokens.after:,}, down from {tokens.before:,}"
            self._sentences.append(f"The KV pool holds {share} fewer tokens than at {self._last}: {counts}.")
        else:
            return
        if setting := self._changed(*POOL_SETTINGS):
            removed = f"The earlier size was set by {_name(setting)}, which was removed."
            self._sentences.append(removed if setting.direction == "unset" else f"{_name(setting)} asks for this size.")
        elif self._explain_pool():
            self._advice.append("Fewer tokens fit at once, so watch for requests that wait.")

    def judge_headroom(self) -> None:
        found = self._headroom_loss()
        if found is None:
            return
        loss, before_bytes, sentence = found
        if loss < max(_LEAST_LOSS_BYTES, before_bytes * _LEAST_HEADROOM_SHARE):
            return
        self._result.headroom_loss_bytes = loss
        self._sentences.append(sentence)
        gain = -self._pools.loss if self._pools else None
        changes = figures.part_changes(self._before, self._after, for_pool=False) | {"kv_pool_bytes": gain or 0}
        self._tell_growth({part: size for part, size in changes.items() if part not in self._result.grown_bytes})
        if loss - self._given_to_pool(loss, gain) >= _LEAST_LOSS_BYTES:
            self._advice.append("Run `oomwatch rehearse` with this command to see if the largest steps still fit.")

    def _given_to_pool(self, loss: int, gain: int | None) -> int:
        """Return how much of the headroom's loss the pool took as it was meant to, and name the setting behind that."""
        old, new = self._shares
        if setting := self._changed(*POOL_SETTINGS):
            if gain is None or gain > 0:
                self._sentences.append(f"The pool's size was changed with {_name(setting)}.")
            return 0 if setting.direction == "unset" else loss if gain is None else gain
        if old and new and new > old and not self._rules[1].pinned:
            asked = self._tell_utilization(old, new)
            return -(figures.utilization_loss(self._before, self._after) or 0) if asked else 0
        # With the same budget, the pool has only taken what the profile no longer asked for.
        return (gain or 0) if old == new and self._rules[0] == self._rules[1] else 0

    def _tell_utilization(self, old: float, new: float) -> bool:
        """Return whether the user changed it."""
        asked, size = self._changed(UTILIZATION) is not None, figures.utilization_loss(self._before, self._after)
        amount = f"about {format_bytes(abs(size))}" if size else "memory"
        effect = f"takes {amount} from" if new < old else f"gives {amount} to"
        subject = UTILIZATION if asked else f"The default of {UTILIZATION}"
        self._sentences.append(f"{subject} went from {old:g} to {new:g}, which {effect} the pool.")
        return asked

    def _pool_sentence(self, pools: Pair, tokens: Pair | None) -> str:
        loss, old, new = format_bytes(pools.loss), format_bytes(pools.before), format_bytes(pools.after)
        if not self._after.served:
            left = f"{new}, down from {old}" if pools.after > 0 else f"nothing, down from {old}"
            return f"vLLM had {loss} less for the KV pool than at {self._last}: {left}."
        counts = f" ({tokens.after:,} tokens, down from {tokens.before:,})" if tokens and tokens.loss > 0 else ""
        return f"The KV pool is {loss} smaller than at {self._last}: {new}, down from {old}{counts}."

    def _explain_pool(self) -> bool:
        """Say where the pool's loss went. Return whether some of it is neither asked for nor passing."""
        before, after, (old, new) = self._before, self._after, self._shares
        if self._rules[1].pinned:
            return True
        asked = bool(old and new and new < old and self._tell_utilization(old, new))
        by_share = figures.utilization_loss(before, after)
        rest = None if self._pools is None or by_share is None else self._pools.loss - by_share
        exact = figures.known_total(before) or figures.known_total(after)
        noise = _LEAST_LOSS_BYTES + (0 if exact else abs(by_share or 0) * _UTILIZATION_DOUBT)
        if asked and (rest is None or rest < noise):
            return False
        changes = figures.part_changes(before, after, for_pool=True)
        self._tell_pool_growth(changes)
        if self._pools and rest and (unexplained := min(rest - sum(changes.values()), self._pools.loss)) >= noise:
            self._sentences.append(self._unexplained_sentence(format_bytes(unexplained), changes))
        return not self._is_only_compiling(rest, changes)

    def _unexplained_sentence(self, size: str, changes: dict[str, int]) -> str:
        if {"activation_bytes", figures.OVERHEAD} & changes.keys():
            return f"No part that vLLM measures explains {size} of the loss."
        # A plain budget pays for nothing but the weights, the graphs, the pool and those two.
        is_plain = not any(rules.extensible or rules.other_processes_inside for rules in self._rules)
        if is_plain and {"weights_bytes", "cuda_graph_bytes"} <= changes.keys():
            if self._sizes_known:
                return f"By elimination, about {size} went to the activations or to memory outside PyTorch."
            return f"About {size} may have gone to the activations or to memory outside PyTorch, or the GPU is smaller."
        return f"Where {size} of it went isn't known, because not every part was logged for both starts."

    def _tell_pool_growth(self, changes: dict[str, int]) -> None:
        old, new = self._rules
        graphs = changes.get("cuda_graph_bytes", 0)
        if new.graphs_inside and not old.graphs_inside and graphs >= _LEAST_GROWTH_BYTES:
            self._sentences.append(f"The pool now pays for the CUDA graphs ({format_bytes(graphs)}); it didn't before.")
            changes = changes | {"cuda_graph_bytes": 0}
        self._tell_growth(changes)
        if self._after.memory.pool_committed and new.extensible and not old.extensible:
            margin = format_bytes(extensible_margin(self._after.memory.activation_bytes or 0))
            self._sentences.append(f"vLLM now sizes the pool after the warm-up, and keeps at least {margin} free.")

    def _is_only_compiling(self, rest: int | None, changes: dict[str, int]) -> bool:
        """Say so where a missing compile cache may be the reason, and return whether nothing else can be."""
        before, after = self._before, self._after
        # What compiling takes shows as activations.
        peak = changes.get("activation_bytes", changes.get(figures.OVERHEAD, rest))
        if after.compiled is False or before.compiled or not compiling_costs_pool(after.launch):
            return False
        if peak is not None and peak < _LEAST_GROWTH_BYTES:
            return False
        subject = "This start compiled the model, which" if after.compiled else "A start that compiles the model"
        self._sentences.append(f"{subject} can cost about 1 GiB of pool until the next restart.")
        other_growth = self._result.grown_bytes.keys() - {"activation_bytes", figures.OVERHEAD}
        changed = [change for change in self._result.changes if change.name != UTILIZATION]
        return bool(after.compiled and rest and rest <= COMPILING_BYTES and not changed and not other_growth)

    def _headroom_loss(self) -> tuple[int, int, str] | None:
        """Return the loss, the earlier headroom and a sentence, from the best figures that both starts have."""
        before, after, peak = self._before, self._after, self._before.worst_peak
        left_at_peak = before.ledger.total_bytes - peak.used_bytes if peak and before.ledger.total_bytes else None
        profiled = pair(figures.logged_headroom(before), figures.logged_headroom(after))
        for sizes, text in (
            (profiled, "{} at the profiled peak, down from {}"),
            (pair(before.ready_free_bytes, after.ready_free_bytes), "{} before the first request, down from {}"),
            (pair(left_at_peak, after.ready_free_bytes), "{} before the first request, against {} at that one's worst"),
        ):
            if sizes:
                text = text.format(format_bytes(sizes.after), format_bytes(sizes.before))
                sentence = f"The headroom is {format_bytes(sizes.loss)} smaller than at {self._last}: {text}."
                return sizes.loss, sizes.before, sentence
        # What lies outside an unchanged budget comes out of the headroom.
        old, new = self._rules
        if old != new or new.graphs_inside or new.pinned or len({*self._shares}) > 1 or None in self._shares:
            return None
        loss = figures.part_changes(before, after, for_pool=False).get("cuda_graph_bytes", 0)
        return loss, 0, f"The headroom is about {format_bytes(loss)} smaller than at {self._last}."

    def _tell_growth(self, changes: dict[str, int]) -> None:
        grown = sorted((part for part in changes if changes[part] >= _LEAST_GROWTH_BYTES), key=lambda p: -changes[p])
        self._result.grown_bytes |= {part: changes[part] for part in grown}
        if grown:
            parts = [f"{_PART_NAMES[part]} by {format_bytes(changes[part])}" for part in grown]
            self._sentences.append(f"What grew: {listing(parts)}.")

    def _changed(self, *names: str) -> Change | None:
        """Return the change of one of these settings. One that is now in force comes first."""
        changes = [change for change in self._result.changes if change.name in names]
        return min(changes, key=lambda change: change.direction == "unset", default=None)


def _name(change: Change) -> str:
    return "vLLM" if change.name == "version" else change.name.removeprefix("env:")


def _change_text(change: Change) -> str:
    name = _name(change)
    old, new = (shortened(str(value), _SHOWN_CHARACTERS) for value in (change.from_, change.to))
    if change.direction == "unset" or change.to == "true":
        return f"{name} {'added' if change.direction == 'set' else 'removed'}"
    return f"{name} set to {new}" if change.from_ is None else f"{name} from {old} to {new}"
