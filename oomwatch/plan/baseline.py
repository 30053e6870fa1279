"""A real start, from its log or its incident, for a what-if to begin from."""

from dataclasses import replace

from oomwatch.causes.rules import judge
from oomwatch.memory.facts import Facts, facts_of_ledger
from oomwatch.memory.failure_context import failure_context
from oomwatch.memory.shortage import STEPS, Shortage
from oomwatch.records.case import Case
from oomwatch.records.incident import Incident
from oomwatch.records.machine import GpuState
from oomwatch.records.run import Run
from oomwatch.records.vocabulary import Cause

# A stored incident keeps its cause, and not its error's figures.
_SHORTAGES: dict[Cause, Shortage] = {
    "weights_too_large": Shortage("weights"),
    "profile_activations": Shortage("profile"),
    "no_kv_budget": Shortage("budget"),
    "context_exceeds_kv": Shortage("context"),
    "state_cache_too_small": Shortage("state"),
    "cuda_graphs": Shortage("graphs"),
    "sampler_warmup": Shortage("sampler"),
    "prefill_activations": Shortage("serving", "prefill"),
    "decode_batch": Shortage("serving", "decode"),
    "logprobs": Shortage("serving", "logprobs"),
    "multimodal_encoder": Shortage("serving", "encoder"),
    "fragmentation": Shortage("serving"),
}


def baseline_of_incident(incident: Incident) -> tuple[Facts, Cause | None]:
    """Return the start's facts, and what ended it."""
    facts = facts_of_ledger(incident.launch, incident.ledger, incident.phase not in ("load", "unknown"))
    if not incident.fatal:
        return facts, None
    return replace(facts, shortage=_SHORTAGES.get(incident.cause)), incident.cause


def baseline_of_runs(runs: list[Run]) -> tuple[Facts, Cause | None]:
    """Return the facts of the last start that measured anything, and what ended it."""
    measured = [run for run in runs if run.memory.weights_bytes or run.memory.kv_pool_bytes or run.memory.kv_tokens]
    run = (measured or runs)[-1]
    failure = run.fatal_failure or (None if run.stopping else run.end)
    if failure is None:
        gpu = GpuState(0, total_bytes=run.memory.total_bytes, used_bytes=0)
        return Facts(run.launch, run.memory, bool(run.serving), gpu=gpu), None
    ctx = failure_context(Case(failure, run.launch, run.memory, gpus=run.gpus))
    verdict = judge(ctx)
    steps = (each for each in verdict.shortages if each and each.step in STEPS and not each.condition)
    facts = ctx.facts(next(steps, None))
    return replace(facts, served=facts.served or bool(run.serving)), verdict.cause
