"""What is known of one real start, and the setup that it suggests."""

from dataclasses import dataclass, field, replace

from oomwatch.engine import releases, signs
from oomwatch.engine.budget import inside_bytes
from oomwatch.engine.flags import effective_int, effective_mapping
from oomwatch.engine.version import Version, format_version, parse_version
from oomwatch.engine.weights import weight_bytes
from oomwatch.memory import stand_ins
from oomwatch.memory.model import Unknown, estimate_model
from oomwatch.memory.setup import Setup
from oomwatch.memory.shortage import Shortage
from oomwatch.records.failure import Allocation, Failure
from oomwatch.records.launch import Launch, StartupMemory
from oomwatch.records.ledger import Ledger
from oomwatch.records.machine import GpuState
from oomwatch.records.probe import ProbeFindings
from oomwatch.records.shape import ModelShape, Recurrence
from oomwatch.records.units import GIB

# Logs round to 0.01 GiB.
ROUNDING_BYTES = GIB // 200 + 1
# Where nothing tells them: the card of most reports, and the share of a budget that weights usually take.
_USUAL_TOTAL_BYTES = 24 * GIB
_USUAL_WEIGHTS_SHARE = 0.6
# Weights that didn't fit, and whose size nothing tells, are taken as this many times what had loaded.
_UNLOADED_FACTOR = 1.5
# Names are rounded. Where more than this had loaded, the name says nothing of the size.
_NAME_UNDERSTATES_BY = 1.15
# Public draft models and heads have from 3% to 15% of their model's weights.
_DRAFT_SHARE = 0.08
_USUAL_CONTEXT = 32768
_USUAL_LORA = {"--enable-lora": "true", "--max-loras": "16", "--max-lora-rank": "64"}


@dataclass(frozen=True, slots=True)
class Facts:
    launch: Launch
    memory: StartupMemory
    served: bool
    shape: ModelShape | None = None
    draft: ModelShape | None = None
    # With the GPU's size, and what other processes held, where they are known.
    gpu: GpuState = field(default_factory=lambda: GpuState(0))
    usable_gpus: int | None = None
    # What was left at the worst peak, where the GPU was watched.
    headroom_bytes: int | None = None
    host_room_bytes: int | None = None
    failure: Failure = field(default_factory=lambda: Failure("other_error", ""))
    shortage: Shortage | None = None
    probe: ProbeFindings | None = None

    @property
    def allocation(self) -> Allocation:
        return self.failure.allocation or Allocation()

    @property
    def step(self) -> str | None:
        return self.shortage.step if self.shortage else None

    @property
    def request_bytes(self) -> int | None:
        """The KV cache of one request of `--max-model-len`, where the log tells it."""
        memory = self.memory
        by_concurrency = (
            memory.kv_pool_bytes and memory.max_concurrency and memory.kv_pool_bytes / memory.max_concurrency
        )
        return self.failure.figures.kv_needed_bytes or max(0, int(by_concurrency or 0)) or None

    @property
    def pool_tokens(self) -> int | None:
        blocks = (self.memory.kv_blocks or 0) * (effective_int(self.launch, "--block-size") or 16)
        return self.memory.kv_tokens or blocks or self.failure.figures.fitting_tokens or None


def facts_of_ledger(launch: Launch, ledger: Ledger, served: bool) -> Facts:
    """A ledger doesn't keep by how much a budget was overdrawn, so an empty pool counts as unknown."""
    names = ("weights_bytes", "kv_pool_bytes", "activation_bytes", "non_torch_bytes", "cuda_graph_bytes", "kv_tokens")
    sizes = {name: getattr(ledger, name) or None for name in names if ledger.basis.get(name) == "measured"}
    if ledger.activation_phase:
        sizes["activation_bytes"] = ledger.profiled_bytes if ledger.basis.get("profiled_bytes") == "measured" else None
    gpu = GpuState(
        ledger.gpu or 0, total_bytes=ledger.total_bytes, used_bytes=0, other_bytes=ledger.other_processes_bytes
    )
    return Facts(launch, replace(StartupMemory(pool_committed=served), **sizes), served, gpu=gpu)  # type: ignore[arg-type]


def likely_weights(facts: Facts) -> int | None:
    """Return each GPU's weights: as logged, else by the model's config, else by its name."""
    if facts.memory.weights_bytes:
        return facts.memory.weights_bytes
    if facts.shape:
        return weight_bytes(facts.shape, facts.launch) if facts.launch.flags_complete else None
    by_name = stand_ins.weights_by_name(facts.launch)
    loaded = facts.allocation.torch_allocated_bytes or 0 if facts.step == "weights" else 0
    return by_name if by_name and loaded <= _NAME_UNDERSTATES_BY * by_name else None


def likely_setup(facts: Facts) -> tuple[Setup, frozenset[Unknown]]:
    """Return the start's setup, and the figures in it for which a typical value stands in."""
    launch, memory, weights = _whole_launch(facts), facts.memory, likely_weights(facts)
    shape = facts.shape or _stand_in_shape(facts, launch, weights)
    draft = facts.draft or _stand_in_draft(facts, launch, shape)
    setup = Setup(launch, shape, facts.gpu, draft, facts.shape is None, tuple(launch.flags), facts.usable_gpus)
    if launch.platform == "cpu":
        setup = replace(setup, gpu=None)
    elif not facts.gpu.total_bytes:
        setup = replace(setup, gpu=replace(facts.gpu, total_bytes=_inferred_total(facts, setup), used_bytes=None))
    known: dict[Unknown, object] = {
        "flags": facts.launch.flags_complete,
        "version": parse_version(facts.launch.version) and not releases.newer_than_known(facts.launch.version),
        "total": facts.gpu.total_bytes,
        "weights": memory.weights_bytes or facts.shape,
        "tokens": (facts.shape or facts.request_bytes or facts.pool_tokens)
        and (facts.shape or effective_int(facts.launch, "--max-model-len")),
    }
    return setup, frozenset(name for name, value in known.items() if not value)


def _whole_launch(facts: Facts) -> Launch:
    """Defaults stand in for unseen flags, unless the failure shows a larger value."""
    launch, step, flags = facts.launch, facts.failure.step, dict(facts.launch.flags)
    if requests := facts.failure.figures.warmup_requests:
        flags.setdefault("--max-num-seqs", str(requests))
    if step and not effective_int(launch, "--max-num-batched-tokens", facts.gpu.total_bytes):
        flags["--max-num-batched-tokens"] = str(max(2048, step.prefill_tokens + step.decode_tokens))
    if not launch.flags_complete and signs.passes_through(facts.failure, signs.LORA_SLOTS):
        flags = _USUAL_LORA | flags
    return replace(
        launch,
        version=launch.version if parse_version(launch.version) else format_version(_likely_version(facts)),
        flags_complete=True,
        flags=flags,
    )


def _likely_version(facts: Facts) -> Version:
    """Without the version's line, the failure may show a feature of later releases."""
    if facts.failure.kind == "state_cache" or facts.memory.cuda_graph_estimate_bytes:
        return releases.CHECKS_STATE_BLOCKS.since
    # A prompt that wasn't split into chunks is the commonest way to fail in the profile.
    unchunked = facts.launch.engine is None and facts.step == "profile"
    return releases.LAST_V0 if unchunked else releases.likely_version(facts.launch)


def _stand_in_shape(facts: Facts, launch: Launch, weights: int | None) -> ModelShape:
    """It has only to tell how each part moves with a flag."""
    total, figures = facts.gpu.total_bytes, facts.failure.figures
    parameters = stand_ins.named_parameters(launch.model) if weights else None
    if weights is None and total:
        loaded = facts.allocation.torch_allocated_bytes or total
        usual = _USUAL_WEIGHTS_SHARE * total * Setup(launch, stand_ins.dense_shape(launch)).utilization
        weights = int(_UNLOADED_FACTOR * loaded if facts.step == "weights" else usual)
    # Of weights with LoRA slots, only the name tells the model's own share.
    by_name = parameters and (not facts.memory.weights_bytes or "--enable-lora" in launch.flags)
    shape = stand_ins.dense_shape(launch, parameters, None if by_name else weights)
    in_encoder = facts.shortage and facts.shortage.work == "encoder"
    if in_encoder or figures.multimodal_tokens or stand_ins.names_pictures(launch):
        shape = replace(shape, encoder=stand_ins.USUAL_ENCODER)
    if facts.failure.kind == "state_cache":
        shape = replace(shape, recurrence=Recurrence(0, 0, 0))
    length = max(0, effective_int(launch, "--max-model-len") or 0) or None
    given = (effective_int(replace(launch, resolved={}), "--max-model-len") or 0) > 0
    return replace(shape, max_positions=None if given else length, default_positions=length or _USUAL_CONTEXT)


def _stand_in_draft(facts: Facts, launch: Launch, shape: ModelShape) -> ModelShape | None:
    """A draft model's weights are what the log counts beyond the model's own."""
    setup, config = Setup(launch, shape), effective_mapping(launch, "--speculative-config")
    if not setup.speculation or setup.drafts_without_a_model or (facts.shape and setup.drafts_with_a_head):
        return None
    own = weight_bytes(shape, launch)
    beyond = (facts.memory.weights_bytes or 0) - own if facts.shape else 0
    parameters = stand_ins.named_parameters(str(config.get("model")).rpartition("/")[2]) or 0
    by_name = 2 * parameters / setup.tensor if 2 * parameters < own / 2 else 0
    size = beyond if beyond > 0 else by_name or _DRAFT_SHARE * own
    return stand_ins.dense_shape(Launch(), size * setup.tensor / 2)


def _inferred_total(facts: Facts, setup: Setup) -> int:
    """Most versions log the GPU's size only at DEBUG level, but the budget's parts add up to a share of it."""
    memory, pool = facts.memory, facts.memory.provisional_pool_bytes or facts.memory.kv_pool_bytes
    if memory.requested_bytes:
        return int(memory.requested_bytes / setup.utilization)
    total = _USUAL_TOTAL_BYTES
    # The default limits, and so the peak, depend on the size.
    for _ in range(2):
        rank = estimate_model(replace(setup, gpu=GpuState(0, total_bytes=total))).tightest
        ledger = rank.ledger
        ledger.weights_bytes = memory.weights_bytes or ledger.weights_bytes
        ledger.activation_bytes = memory.activation_bytes or rank.parts.activation.size
        ledger.non_torch_bytes = memory.non_torch_bytes or ledger.non_torch_bytes
        ledger.cuda_graph_bytes = 0 if setup.rules.extensible else memory.cuda_graph_estimate_bytes
        inside = inside_bytes(setup.rules, ledger)
        by_tokens = rank.layout.needed_bytes(facts.pool_tokens) if facts.pool_tokens else None
        usual = 0 if facts.failure.kind == "no_kv_blocks" else inside * (1 / _USUAL_WEIGHTS_SHARE - 1)
        total = max(GIB, int((inside + (pool or by_tokens or usual)) / setup.utilization))
    return total
