"""The model of a real start: its measured figures, each moved by as much as its estimate moves with a flag."""

import bisect
from dataclasses import replace

from oomwatch.engine.flags import effective_bool
from oomwatch.engine.frames import Work
from oomwatch.engine.model_config.families import UNUSUAL_CACHE_NAME
from oomwatch.engine.weights import weight_bytes
from oomwatch.memory.activations import first_start_bytes, workspace_bytes
from oomwatch.memory.cache_scale import cache_scale
from oomwatch.memory.checks import WHILE_SERVING, check_of, run_checks
from oomwatch.memory.demand import seen_load
from oomwatch.memory.facts import ROUNDING_BYTES, Facts, likely_setup
from oomwatch.memory.figure import Figure, estimate
from oomwatch.memory.holders import CONTEXT_OR_DESKTOP_BYTES
from oomwatch.memory.model import MemoryModel, Precedent, Rank, estimate_model, make_rank, provisional_pool
from oomwatch.memory.parts import Parts
from oomwatch.memory.probed import estimate_of, held_bytes
from oomwatch.memory.serving import step_bytes
from oomwatch.memory.setup import Setup
from oomwatch.records.incident import Change
from oomwatch.records.units import GIB, MIB

_PARTS = ("weights", "activation", "warm_up", "non_torch", "context", "cuda_graph")
# The part that a step which failed beyond its estimate is charged to.
_OWN_PART = {
    "weights": "weights",
    "profile": "activation",
    "graph_estimate": "cuda_graph",
    "graphs": "cuda_graph",
    "sampler": "warm_up",
}
# The H100 starts of one command differ by up to this much in their pool.
_START_TO_START_BYTES = 64 * MIB
# The share of a change that is in doubt: with the model's config, and without it.
_DOUBT, _STAND_IN_DOUBT = 0.1, 0.4
# A stand-in's vocabulary and widths can hide a second peak of this many times its first.
_HIDDEN_PEAK = 4
# Weights divide and shrink by simple arithmetic, so they are this much surer.
_SURER_WEIGHTS = 4
# vLLM's own estimate of the graphs is within this share of what they took, in the H100 starts.
_GRAPH_ESTIMATE_DOUBT = 0.45
# The share of the GPU that is taken as missing where an error has no sizes.
_USUAL_SHORTFALL = 0.02


def model_of(facts: Facts) -> MemoryModel:
    """Return the model of this start. Its `after` gives that of a changed command."""
    calibration = _Calibration(facts)
    return calibration(calibration.before)


class _Calibration:
    """An estimator. Its parts are fitted to the logged figures, then to the pool, then to what ran short."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.before, self._unknown = likely_setup(facts)
        self._estimated = estimate_model(self.before).tightest
        parts, logged = self._measured_parts(), max(0, facts.memory.kv_pool_bytes or 0)
        layout = self._estimated.layout
        estimated = make_rank(self.before, self._estimated.layers, parts, layout).pool.size
        self._scale = cache_scale(facts, self.before, layout, logged or max(GIB // 8, estimated))
        self._pool = self._seen_pool(parts)
        parts = self._with_pool(parts)
        self.load = seen_load(facts, self.before, self._real_rank(parts))
        self._real = self._real_rank(self._with_offset(self._with_shortage(self._with_headroom(parts))))
        self._precedents = self._read_precedents()

    def __call__(self, setup: Setup) -> MemoryModel:
        estimated, real = estimate_model(setup).tightest, self._real
        parts = real.parts
        if setup.gpu_freed:
            parts = replace(parts, other_processes=Figure(0), late_bytes=0)
        moved = {
            name: self._moved(name, *(getattr(rank.parts, name) for rank in (real, self._estimated, estimated)))
            for name in _PARTS
        }
        if work := self._profiled_work():
            sizes = (Figure(step_bytes(each, work, each.batched_tokens)) for each in (self.before, setup))
            peaks = self._moved("activation", parts.activation, *sizes), estimated.parts.activation
            moved["activation"] = max(peaks, key=lambda peak: peak.size)
        rank = self._rank(setup, estimated, replace(parts, **moved))  # type: ignore[arg-type]
        same_pool = rank.pool.size == real.pool.size
        if same_pool and self._has_final_pool():
            rank.ledger.basis["kv_pool_bytes"] = "measured"
        same = same_pool and rank.layout == real.layout and setup.max_model_len == self.before.max_model_len
        tokens = self._facts.memory.kv_tokens if same else None
        error = self._request_error(setup, rank) + ROUNDING_BYTES * bool(self._facts.failure.figures.kv_needed_bytes)
        room = self._facts.host_room_bytes
        return MemoryModel(setup, [rank], self, self.load, self._precedents, self._unknown, tokens, error, room)

    def _rank(self, setup: Setup, estimated: Rank, parts: Parts) -> Rank:
        return make_rank(setup, estimated.layers, parts, self._scale.applied_to(estimated.layout))

    def _real_rank(self, parts: Parts) -> Rank:
        return self._rank(self.before, self._estimated, parts)

    def _real_model(self, parts: Parts) -> MemoryModel:
        return MemoryModel(self.before, [self._real_rank(parts)], self, self.load)

    def _moved(self, name: str, real: Figure, before: Figure, after: Figure) -> Figure:
        """The further an estimate was off, the less it says of a change."""
        if after.size == before.size:
            return real
        ratio = after.size / before.size if before.size else 1
        size = real.size * ratio if before.size else real.size + after.size
        mismatch = abs(real.size - before.size) / max(real.size, before.size, 1)
        doubt = max(_STAND_IN_DOUBT if self.before.stand_in else _DOUBT, min(mismatch, _STAND_IN_DOUBT))
        doubt /= _SURER_WEIGHTS if name == "weights" else 1
        # What is nearly gone can't be far off, unless another peak takes its place.
        hidden = _HIDDEN_PEAK if name == "activation" and self.before.stand_in else 1
        reach = min(abs(size - real.size), size * hidden)
        return estimate(size, real.error * ratio + doubt * reach, after.slack and real.slack)

    def _request_error(self, setup: Setup, rank: Rank) -> int:
        """A window or a state needn't follow the context, nor MLA the number of GPUs: the cache may stay as it was."""
        if not setup.stand_in or self._scale.fixed_bytes or not UNUSUAL_CACHE_NAME.search(setup.launch.model or ""):
            return 0
        if self._facts.failure.figures.fitting_tokens and setup.tensor == self.before.tensor:
            return 0
        needed = rank.layout.needed_bytes(setup.max_model_len)
        return min(needed, abs(needed - self._real.layout.needed_bytes(self.before.max_model_len)))

    def _has_final_pool(self) -> bool:
        memory = self._facts.memory
        return memory.kv_pool_bytes is not None and (memory.pool_committed or not self.before.rules.extensible)

    def _measured_parts(self) -> Parts:
        memory, parts, setup = self._facts.memory, self._estimated.parts, self.before
        weights = memory.weights_bytes
        if weights and setup.is_v0 and effective_bool(setup.launch, "--enable-lora"):
            # V0 logs the weights before it adds the LoRA slots.
            plain = setup.changed([Change("--enable-lora", direction="unset")]).launch
            weights += weight_bytes(setup.shape, setup.launch) - weight_bytes(setup.shape, plain)
        sizes = {
            "weights": weights or None,
            "non_torch": memory.non_torch_bytes,
            "activation": memory.activation_bytes,
            # Without a pool, the warm-up skips its largest steps.
            "warm_up": memory.transient_bytes if memory.kv_pool_bytes else None,
            "cuda_graph": memory.cuda_graph_bytes,
        }
        figures = {name: Figure(max(0, size), measured=True) for name, size in sizes.items() if size is not None}
        if "cuda_graph" not in figures and (graphs := memory.cuda_graph_estimate_bytes):
            figures["cuda_graph"] = estimate(graphs, _GRAPH_ESTIMATE_DOUBT * graphs)
        if "weights" not in figures and setup.stand_in and not self._facts.failure.figures.state_blocks:
            figures["weights"] = estimate(parts.weights.size, _DOUBT * parts.weights.size)
        if "activation" in figures and "warm_up" not in figures and not setup.rules.extensible:
            figures["warm_up"] = replace(parts.warm_up, size=min(parts.warm_up.size, figures["activation"].size))
        parts = replace(parts, **figures)  # type: ignore[arg-type]
        return self._with_neighbours(parts)

    def _with_neighbours(self, parts: Parts) -> Parts:
        """What held the GPU at vLLM's first look was its own context and the neighbours. The others came later."""
        facts, others = self._facts, parts.other_processes.size
        if facts.memory.free_at_start_bytes is None or not facts.gpu.total_bytes:
            return replace(parts, late_bytes=others if facts.served else 0)
        held = max(0, facts.gpu.total_bytes - facts.memory.free_at_start_bytes)
        early = min(others, max(0, held - parts.context.size))
        early = early if held - early <= CONTEXT_OR_DESKTOP_BYTES else held - parts.context.size
        neighbours = replace(parts.other_processes, size=max(others, early))
        context = Figure(held - early, measured=True)
        return replace(parts, context=context, other_processes=neighbours, late_bytes=neighbours.size - early)

    def _seen_pool(self, parts: Parts) -> int | None:
        """The count of tokens is exact where the size in GiB is rounded, or was never printed."""
        pool, tokens = self._facts.memory.kv_pool_bytes, self._facts.pool_tokens
        if not tokens or self._facts.failure.figures.kv_needed_bytes:
            # vLLM prints some overdrawn pools as empty.
            return pool or None
        layout, length = self._real_rank(parts).layout, self.before.logged_length
        sizes = range(0, 2**41, layout.block_bytes)
        exact = sizes.step * bisect.bisect_left(sizes, tokens, key=lambda size: layout.logged_tokens(size, length))
        return exact if pool is None or abs(exact - pool) <= ROUNDING_BYTES + layout.block_bytes else pool

    def _with_pool(self, parts: Parts) -> Parts:
        """The profiled peak is what the budget gave to nothing else."""
        estimated, rules = self._estimated.parts.activation, self.before.rules
        if self._pool is None or rules.pinned or self.before.gpu is None:
            return parts
        provisional = rules.extensible and not self._has_final_pool()
        pool = provisional_pool(self.before, parts) if provisional else self._real_rank(parts).pool
        size = parts.activation.size
        if not parts.activation.measured:
            size = max(size + pool.size - self._pool, workspace_bytes(self.before))
        # A restart may compile where this start didn't, or the other way round.
        compiling = first_start_bytes(self.before, self._estimated.layers)
        compiled = min(compiling, max(0, size - estimated.size + compiling))
        error = _START_TO_START_BYTES + compiling - compiled
        parts = replace(parts, activation=Figure(size, error, parts.activation.measured, compiled))
        if not parts.warm_up.measured and not rules.extensible:
            # The sampler's warm-up is part of the profile too, so a stand-in's vocabulary gives way.
            most = size if self.before.stand_in else max(size, estimated.size - estimated.slack)
            parts = replace(parts, warm_up=replace(parts.warm_up, size=min(parts.warm_up.size, most)))
        # With the pool known, errors within the budget no longer matter, unless the warm-up is still to be measured.
        parts = replace(parts, weights=replace(parts.weights, error=0, slack=0))
        if not provisional:
            return self._with_offset(replace(parts, non_torch=replace(parts.non_torch, error=0, slack=0)))
        beyond = max(0, provisional_pool(self.before, parts).size - self._pool)
        return replace(parts, non_torch=replace(parts.non_torch, size=parts.non_torch.size + beyond))

    def _with_offset(self, parts: Parts) -> Parts:
        if self._pool is None or (self.before.rules.extensible and not self._has_final_pool()):
            return parts
        offset = parts.pool_offset_bytes + self._pool - self._real_rank(parts).pool.size
        return replace(parts, pool_offset_bytes=offset)

    def _with_headroom(self, parts: Parts) -> Parts:
        """A watched server's worst peak shows what the parts leave out."""
        seen, estimated = self._facts.headroom_bytes, self._real_rank(parts).ledger.headroom_bytes
        if seen is None or estimated is None:
            return parts
        unattributed = Figure(max(0, parts.unattributed.size + estimated - seen))
        return self._with_offset(replace(parts, unattributed=unattributed))

    def _with_shortage(self, parts: Parts) -> Parts:
        """Where a step failed although the estimate leaves room, something that no figure shows took that room."""
        facts, step = self._facts, self._facts.step
        if facts.shortage is None or step not in (*_OWN_PART, "allocation", "serving"):
            return parts
        requested, free = facts.allocation.requested_bytes or 0, facts.allocation.free_bytes or 0
        usual = facts.shortage.missing_bytes or int(_USUAL_SHORTFALL * (self.before.total_bytes or 0))
        # The failed tensor is seldom its step's last. With more free than it needed, PyTorch's cap refused it.
        missing = 2 * requested - (free if free < requested else 0) if requested else usual
        check = check_of(self._real_model(parts), step or "")
        if check is None:
            return parts
        overlooked = check.margin_bytes + missing
        doubt = max(requested, _USUAL_SHORTFALL * (self.before.total_bytes or 0))
        if step == "serving" and self.load.work and facts.probe and (oom := facts.probe.oom) and requested:
            # The probe saw how far the step got, so the room that it had is no guess.
            room = held_bytes(oom) + (free if free < requested else 0)
            estimated = max(MIB, self.load.measured * estimate_of(self.before, oom.step, self.load.work))
            if held_bytes(oom) + requested > estimated:
                self.load = replace(self.load, scale=(room + missing) / estimated)
            overlooked, doubt = check.available_bytes - room, _START_TO_START_BYTES
        elif step == "serving" and self.load.work:
            # That step may have been smaller than the flags allow.
            failed = int(self.load.measured * self._failed_step_bytes())
            overlooked = check.available_bytes - failed + missing
            own = min(max(0, overlooked), 2 * requested)
            self.load, overlooked = replace(self.load, scale=1 + own / max(failed, MIB)), overlooked - own
        elif name := _OWN_PART.get(step or ""):
            part = getattr(parts, name)
            own = max(0, min(overlooked, 2 * requested) if step == "sampler" else overlooked)
            # Loading and capturing go on in small pieces, so as much again may have been still to come.
            error = max(part.error, own if name in ("weights", "cuda_graph") else 0)
            parts = replace(parts, **{name: Figure(part.size + own, error, slack=part.slack) if own else part})  # type: ignore[arg-type]
            overlooked -= own
        if overlooked <= 0:
            return parts
        hidden = parts.unattributed.size + overlooked
        if self.before.rules.extensible and step == "serving":
            parts = replace(parts, pool_offset_bytes=parts.pool_offset_bytes + overlooked)
        return replace(parts, unattributed=estimate(hidden, min(hidden, doubt)))

    def _profiled_work(self) -> Work | None:
        """Return the work that failed in the profile, where it took more than the whole profile's estimate."""
        shortage, real, estimated = self._facts.shortage, self._real.parts, self._estimated.parts
        beyond = real.activation.size > estimated.activation.size
        return shortage.work if shortage and shortage.step == "profile" and beyond else None

    def _failed_step_bytes(self) -> int:
        step = self._facts.failure.step
        if step is None:
            return step_bytes(self.before, self.load.work)
        tokens, sequences = step.prefill_tokens + step.decode_tokens, step.prefill_requests + step.decode_requests
        return step_bytes(self.before, self.load.work, tokens, sequences)

    def _read_precedents(self) -> dict[str, Precedent]:
        """The steps before the failed one passed, and did so without the neighbours that came later."""
        parts, failed = self._real.parts, self._facts.step
        early = replace(parts.other_processes, size=parts.other_processes.size - parts.late_bytes)
        checks = run_checks(self._real_model(replace(parts, other_processes=early, late_bytes=0)))
        steps = [check.step for check in checks]
        reached = len(steps) if self._facts.served else steps.index(failed) if failed in steps else 0
        # A server with a full pool has survived its largest steps.
        passed = [check for check in checks[:reached] if check.step not in WHILE_SERVING or failed == "demand"]
        precedents = {str(check.step): Precedent(True, check.margin_bytes) for check in passed}
        if check := check_of(self._real_model(parts), failed or ""):
            precedents[check.step] = Precedent(False, check.margin_bytes)
        return precedents
