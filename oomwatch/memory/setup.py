"""Everything that a plan is made from, and the values that vLLM would settle on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from oomwatch.engine.budget import CPU_POOL, BudgetRules, budget_rules
from oomwatch.engine.command import with_changes
from oomwatch.engine.flags import (
    LARGE_GPU_BYTES,
    effective,
    effective_bool,
    effective_float,
    effective_int,
    effective_mapping,
    parse_int,
    size_for_defaults,
)
from oomwatch.engine.placement import dtype_bytes, tensor_parallel
from oomwatch.engine.version import NEWEST, Version, engine_of, parse_version
from oomwatch.memory.stand_ins import FOUR_BITS
from oomwatch.records.incident import Change
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.shape import ModelShape
from oomwatch.records.units import GIB

UnusedNodes = Literal["ray", "plain"]
# vLLM's own fallback for a config that names no length.
_UNSTATED_LENGTH = 2048


def is_large(gpu: GpuState | None) -> bool:
    """Return whether it is an H100 or later, which has higher default limits and a larger context."""
    return gpu is not None and (gpu.total_bytes or 0) >= LARGE_GPU_BYTES and "a100" not in (gpu.name or "").lower()


@dataclass(frozen=True)
class Setup:
    # With a version, and with all its flags.
    launch: Launch
    shape: ModelShape
    # The tightest GPU. A pinned pool can be laid out without one.
    gpu: GpuState | None = None
    draft: ModelShape | None = None
    # The shape is made up to match a log, since the model's config wasn't at hand.
    stand_in: bool = False
    # Flags that a real start of this version took.
    accepted_flags: tuple[str, ...] = ()
    # How many GPUs vLLM could use, where that is known.
    visible_gpus: int | None = None
    # There are other nodes, whose GPUs the command doesn't ask for: in a Ray cluster, or only beside this one.
    unused_nodes: UnusedNodes | None = None
    # The other processes on the GPU were stopped.
    gpu_freed: bool = False

    def changed(self, changes: Sequence[Change]) -> "Setup":
        setup, names = (
            replace(self, launch=with_changes(self.launch, list(changes))),
            {change.name for change in changes},
        )
        if "action:free_gpu" in names:
            setup = replace(setup, gpu_freed=True)
        if "action:smaller_weights" in names:
            setup = replace(setup, shape=replace(self.shape, quantization=FOUR_BITS, checkpoint=None))
        return setup if setup.speculation else replace(setup, draft=None)

    def heads_divide(self, ranks: int) -> bool:
        """KV heads may also be fewer than the ranks, which then share them."""
        shape = self.shape
        kv_divides = shape.latent is not None or shape.kv_heads % ranks == 0 or ranks % shape.kv_heads == 0
        return (
            self.stand_in
            or set(shape.layer_kinds) == {"recurrent"}
            or (shape.attention_heads % ranks == 0 and kv_divides)
        )

    @cached_property
    def version(self) -> Version:
        return parse_version(self.launch.version) or NEWEST

    @cached_property
    def is_v0(self) -> bool:
        return engine_of(self.launch) == "V0"

    @cached_property
    def rules(self) -> BudgetRules:
        return budget_rules(self.launch)

    @property
    def total_bytes(self) -> int | None:
        return self.gpu.total_bytes if self.gpu else None

    @cached_property
    def large_gpu(self) -> bool:
        return is_large(self.gpu)

    @cached_property
    def utilization(self) -> float:
        share = effective_float(self.launch, "--gpu-memory-utilization")
        return share if share and 0 < share <= 1 else 0.9

    @cached_property
    def pinned_bytes(self) -> int | None:
        """On the CPU the variable, which is in GiB, wins over the flag."""
        gibibytes = parse_int(self.launch.env.get(CPU_POOL)) if self.launch.platform == "cpu" else None
        return gibibytes * GIB if gibibytes else effective_int(self.launch, "--kv-cache-memory-bytes")

    @cached_property
    def fits_length_itself(self) -> bool:
        return self.launch.flags.get("--max-model-len", "").lower() in ("-1", "auto")

    @cached_property
    def model_limit(self) -> int | None:
        if effective_bool(self.launch, "--disable-sliding-window") and self.shape.window:
            return min(self.shape.window, self.shape.max_positions or self.shape.window)
        return self.shape.max_positions

    @cached_property
    def max_model_len(self) -> int:
        """Before vLLM shortens an `auto` length to what fits."""
        given = None if self.fits_length_itself else effective_int(self.launch, "--max-model-len")
        return max(0, given or 0) or self.shape.default_positions or self.model_limit or _UNSTATED_LENGTH

    @cached_property
    def logged_length(self) -> int:
        """The context that a real start's figures refer to: an `auto` length is logged once it is shortened."""
        return max(0, effective_int(self.launch, "--max-model-len") or 0) or self.max_model_len

    @cached_property
    def settled(self) -> Launch:
        """The launch with the defaults that depend on the model and the GPU filled in."""
        resolved = self.launch.resolved | {"--max-model-len": str(self.max_model_len)}
        launch = replace(self.launch, resolved=resolved)
        size = size_for_defaults(launch, self.gpu.name if self.gpu else None, self.total_bytes) or GIB
        sequences = max(0, effective_int(launch, "--max-num-seqs", size) or 0) or 256
        tokens = max(0, effective_int(launch, "--max-num-batched-tokens", size) or 0) or 2048
        if "--max-num-batched-tokens" not in launch.flags and not self.is_v0:
            tokens = min(tokens, sequences * self.max_model_len)
        limits = {"--max-num-seqs": str(sequences), "--max-num-batched-tokens": str(tokens)}
        return replace(launch, resolved=resolved | limits)

    @cached_property
    def sequences(self) -> int:
        return int(self.settled.resolved["--max-num-seqs"])

    @cached_property
    def batched_tokens(self) -> int:
        return int(self.settled.resolved["--max-num-batched-tokens"])

    @cached_property
    def tensor(self) -> int:
        return tensor_parallel(self.launch)

    @cached_property
    def element_bytes(self) -> int:
        return dtype_bytes(self.launch)

    @cached_property
    def eager(self) -> bool:
        level = effective(self.launch, "--optimization-level")
        return bool(effective_bool(self.launch, "--enforce-eager")) or level == "0"

    @cached_property
    def speculation(self) -> str | None:
        """The method of speculative decoding, if there is one."""
        config = effective_mapping(self.launch, "--speculative-config")
        model = config.get("model") or effective(self.launch, "--speculative-model")
        return str(config.get("method") or model or "").lower() or None

    @property
    def drafts_with_a_head(self) -> bool:
        return any(name in (self.speculation or "") for name in ("mtp", "eagle"))

    @property
    def drafts_without_a_model(self) -> bool:
        return any(name in (self.speculation or "") for name in ("ngram", "suffix"))

    @cached_property
    def samples(self) -> bool:
        """Embedding and scoring models compute no logits."""
        modes = {effective(self.launch, flag) for flag in ("--runner", "--task", "--convert")}
        return not modes & {"pooling", "embed", "embedding", "classify", "score", "reward"}
