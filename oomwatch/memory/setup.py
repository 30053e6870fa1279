"""Everything that a plan is made from, and the values that vLLM would settle on."""

from dataclasses import dataclass, replace
from functools import cached_property

from oomwatch.engine.budget import BudgetRules, budget_rules
from oomwatch.engine.command import with_changes
from oomwatch.engine.flags import (
    LARGE_GPU_BYTES,
    effective,
    effective_bool,
    effective_float,
    effective_int,
    effective_mapping,
)
from oomwatch.engine.placement import dtype_bytes, tensor_parallel
from oomwatch.engine.version import NEWEST, Version, engine_of, parse_version
from oomwatch.records.incident import Change
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.shape import ModelShape

# vLLM's own fallback for a config that names no length.
_UNSTATED_LENGTH = 2048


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
    # Where the plan is for this machine's GPUs.
    visible_gpus: int | None = None

    def changed(self, changes: list[Change]) -> "Setup":
        """A change may call for more GPUs than there are now."""
        return replace(self, launch=with_changes(self.launch, changes), visible_gpus=None)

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
        """An H100 or later, which has higher default limits and a larger context."""
        name = (self.gpu.name or "") if self.gpu else ""
        return (self.total_bytes or 0) >= LARGE_GPU_BYTES and "a100" not in name.lower()

    @cached_property
    def utilization(self) -> float:
        return effective_float(self.launch, "--gpu-memory-utilization") or 0.9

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
        return given or self.shape.default_positions or self.model_limit or _UNSTATED_LENGTH

    @cached_property
    def settled(self) -> Launch:
        """The launch with the defaults that depend on the model and the GPU filled in."""
        resolved = self.launch.resolved | {"--max-model-len": str(self.max_model_len)}
        launch = replace(self.launch, resolved=resolved)
        # For a few releases, an 80 GB A100 had the larger limits too.
        by_size = self.large_gpu or (0, 8, 5) <= self.version < (0, 9, 0)
        size = (self.total_bytes if by_size else None) or LARGE_GPU_BYTES - 1
        sequences = effective_int(launch, "--max-num-seqs", size) or 256
        tokens = effective_int(launch, "--max-num-batched-tokens", size) or 2048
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
        return dtype_bytes(self.shape, self.launch)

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

    @cached_property
    def samples(self) -> bool:
        """Embedding and scoring models compute no logits."""
        modes = {effective(self.launch, flag) for flag in ("--runner", "--task", "--convert")}
        return not modes & {"pooling", "embed", "embedding", "classify", "score", "reward"}
