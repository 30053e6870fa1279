"""The figures of two starts that can be set against each other. None of them is an estimate of oomwatch's."""

from dataclasses import dataclass, replace

from oomwatch.engine import accounting
from oomwatch.engine.accounting import UTILIZATION
from oomwatch.engine.budget import budget_rules, pool_for_utilization
from oomwatch.engine.flags import effective_float, parse_float
from oomwatch.engine.placement import pipeline_parallel, tensor_parallel
from oomwatch.engine.replica import replica_of
from oomwatch.records.launch import Launch
from oomwatch.records.start import Start

# Drivers reserve up to about 1% more or less of one card. The nearest cards of other sizes are 6% apart.
_SAME_CARD = 0.02
# Where a log lacks the card's size, its budget suggests one, which falls short by the parts that weren't logged.
_MAYBE_SAME_CARD = 0.2
# Other kernels pad or repack the same weights by a few percent. Only these flags change them by more.
_SAME_WEIGHTS = 0.1
_WEIGHT_FLAGS = (
    "--dtype",
    "--quantization",
    "--cpu-offload-gb",
    "--speculative-config",
    "--enable-lora",
    "--max-loras",
)
OVERHEAD = "activation_and_non_torch_bytes"
HELD_BEFORE = "context_and_other_processes_bytes"


@dataclass(frozen=True, slots=True)
class Pair:
    before: int
    after: int

    @property
    def loss(self) -> int:
        return self.before - self.after


def pair(before: int | None, after: int | None) -> Pair | None:
    return None if before is None or after is None else Pair(before, after)


def same_model_and_card(before: Start, after: Start) -> bool:
    one, other = before.launch, after.launch
    if not _same_model(before, after) or _share_of_model(one) != _share_of_model(other):
        return False
    if len({one.platform, other.platform} - {None}) > 1 or len({before.gpu_name, after.gpu_name} - {None}) > 1:
        return False
    sizes = sorted((size, known_total(start) is not None) for start in (before, after) if (size := card_bytes(start)))
    if len(sizes) < 2:
        return True
    (smaller, is_exact), (larger, _) = sizes
    return larger - smaller <= larger * (_SAME_CARD if is_exact else _MAYBE_SAME_CARD)


def _share_of_model(launch: Launch) -> tuple[int, int, int]:
    """A GPU's figures depend on how the model is split, and on which node's part it holds."""
    replica = replica_of(launch)
    return tensor_parallel(launch), pipeline_parallel(launch), (replica.node_rank or 0) if replica else 0


def _same_model(before: Start, after: Start) -> bool:
    one, other = before.launch, after.launch
    if one.model is None or one.model.rstrip("/") != (other.model or "").rstrip("/"):
        return False
    if len({one.architecture, other.architecture} - {None}) > 1:
        return False
    if not one.model.startswith(("/", ".")):
        return True
    # A folder such as KServe's /mnt/models holds whichever model is deployed.
    weights = pair(before.memory.weights_bytes, after.memory.weights_bytes)
    resized = weights is not None and abs(weights.loss) > weights.before * _SAME_WEIGHTS
    renamed = before.flags.get("--served-model-name") != after.flags.get("--served-model-name")
    return not renamed and not (resized and all(before.flags.get(f) == after.flags.get(f) for f in _WEIGHT_FLAGS))


def known_total(start: Start) -> int | None:
    return start.ledger.total_bytes or start.memory.total_bytes


def card_bytes(start: Start) -> int | None:
    """Return the GPU's size, or else the least that it can be."""
    if total := known_total(start):
        return total
    memory, share = start.memory, utilization(start)
    if budget_rules(start.launch).pinned or not share or memory.weights_bytes is None or memory.kv_pool_bytes is None:
        return None
    return round((memory.weights_bytes + max(0, memory.kv_pool_bytes)) / min(share, 1))


def utilization(start: Start) -> float | None:
    # Some logs round the value in effect to two digits.
    share = parse_float(start.flags.get(UTILIZATION)) or effective_float(start.launch, UTILIZATION)
    return share if share and share > 0 else None


def pool_bytes(start: Start) -> int | None:
    """Return the pool's size. Of a start that failed, it is what vLLM had left for one."""
    memory = start.memory
    # With some KV connectors, vLLM silently keeps the pool at its first size.
    if budget_rules(start.launch).extensible and not (memory.pool_committed or start.served):
        return None
    return start.ledger.kv_pool_bytes if memory.kv_pool_bytes is None else memory.kv_pool_bytes


def pools(before: Start, after: Start) -> Pair | None:
    if not after.served and not after.memory.pool_committed and before.memory.provisional_pool_bytes:
        # An extensible pool's first figure leaves out what the warm-up takes.
        both_provisional = budget_rules(after.launch).extensible
        return pair(before.memory.provisional_pool_bytes, after.memory.kv_pool_bytes) if both_provisional else None
    return pair(pool_bytes(before), pool_bytes(after))


def tokens(before: Start, after: Start) -> Pair | None:
    alike = after.served and accounting.counts_tokens_alike(before.launch, after.launch)
    return pair(before.ledger.kv_tokens, after.ledger.kv_tokens) if alike else None


def utilization_loss(before: Start, after: Start) -> int | None:
    """Return what the pool would have lost to the new utilization alone."""
    old, new, total = utilization(before), utilization(after), known_total(after) or card_bytes(before)
    if old == new:
        return 0
    if not (old and new and total):
        return None
    rules, ledger = budget_rules(before.launch), replace(before.ledger, total_bytes=total)
    return (pool_for_utilization(rules, ledger, old) or 0) - (pool_for_utilization(rules, ledger, new) or 0)


def logged_headroom(start: Start) -> int | None:
    """Return what is left at the profiled peak, where vLLM logged every part."""
    memory = start.memory
    held = [memory.weights_bytes, memory.non_torch_bytes, memory.activation_bytes, pool_bytes(start)]
    held.append(accounting.graph_bytes(start.launch, memory))
    if memory.free_at_start_bytes is None or None in held:
        return None
    return max(0, memory.free_at_start_bytes - sum(filter(None, held)))


def part_changes(before: Start, after: Start, for_pool: bool) -> dict[str, int]:
    """Return what each part that both starts measured has gained. `for_pool`: only the parts that the pool pays for."""
    old, new, rules = before.memory, after.memory, budget_rules(after.launch)
    graphs = accounting.charged_graph_bytes if for_pool else accounting.graph_bytes
    parts = {
        "weights_bytes": pair(old.weights_bytes, new.weights_bytes),
        "cuda_graph_bytes": pair(graphs(before.launch, old), graphs(after.launch, new)),
    }
    activations, non_torch = pair(old.activation_bytes, new.activation_bytes), None
    if context_alike := accounting.counts_context_alike(before.launch, after.launch):
        non_torch = pair(old.non_torch_bytes, new.non_torch_bytes)
    if accounting.splits_overhead_alike(before.launch, after.launch):
        parts |= {"activation_bytes": activations, "non_torch_bytes": non_torch}
    elif activations and non_torch:
        parts[OVERHEAD] = Pair(activations.before + non_torch.before, activations.after + non_torch.after)
    # An extensible pool gives way to them only where free memory, and not the utilization, is its limit.
    if not for_pool or rules.other_processes_inside or (rules.extensible and utilization(after) == 1):
        others = parts["other_processes_bytes"] = pair(before.ready_other_bytes, after.ready_other_bytes)
        if context_alike and (held := pair(_held_at_start(before), _held_at_start(after))):
            # A neighbour that came after vLLM's first look is not in that figure.
            apart = others and others.before < held.before and others.after < held.after
            if others and apart:
                parts["context_bytes"] = Pair(held.before - others.before, held.after - others.after)
            elif not others:
                parts[HELD_BEFORE] = held
    return {part: -sizes.loss for part, sizes in parts.items() if sizes}


def _held_at_start(start: Start) -> int | None:
    total, free = start.memory.total_bytes or known_total(start), start.memory.free_at_start_bytes
    return None if total is None or free is None else total - free
