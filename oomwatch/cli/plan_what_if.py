"""Gathers what `plan --from` works from: a real start, and the changes to its command."""

from dataclasses import replace
from pathlib import Path

from oomwatch.advice.refusals import check_values
from oomwatch.cli.incident_input import stored_incident
from oomwatch.cli.log_input import read_runs
from oomwatch.cli.plan_input import Inputs, estimated_inputs, read_command, read_draft, with_version
from oomwatch.engine.command import parse_script, with_changes
from oomwatch.engine.corrected_command import corrected_command
from oomwatch.engine.flag_table import LIFETIMES
from oomwatch.engine.weights import weight_bytes
from oomwatch.memory.calibration import model_of
from oomwatch.memory.facts import Facts, likely_setup
from oomwatch.memory.host import Host
from oomwatch.plan.baseline import baseline_of_incident, baseline_of_runs
from oomwatch.records.errors import UserError
from oomwatch.records.incident import Change
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState, HostState
from oomwatch.records.units import format_bytes
from oomwatch.records.vocabulary import Cause
from oomwatch.sources.model_reader import read_model

_NOT_GPU_MEMORY = (
    "not_memory",
    "killed",
    "host_memory",
    "shared_memory",
    "memory_leak",
    "wake_up",
    "undetermined",
    "trainer",
)


def gather_what_if(
    origin: str, data_dir: Path, words: list[str], gpu: GpuState | None, version: str | None, folder: str | None
) -> Inputs:
    baseline, cause, host = _read_baseline(origin, data_dir)
    notes = [] if baseline.launch.flags_complete else ["Flags that the log doesn't show were taken as their defaults."]
    if cause in _NOT_GPU_MEMORY:
        notes.append(f"That server ended for a reason that a plan doesn't judge ({cause}), and may again.")
    old = replace(baseline.launch, flags_complete=True)
    new = _changed_launch(old, words)
    if new.model and old.model != new.model and _is_same_model(baseline, new.model, old):
        old = replace(old, model=new.model)
    elif new.model and old.model != new.model:
        notes = ["Only the GPU's size was taken over: the measured weights are those of another model."]
        size = baseline.gpu.total_bytes
        launch = replace(new, resolved={})
        gpu = gpu or (GpuState(0, total_bytes=size) if size else None)
        return replace(estimated_inputs(launch, gpu, version, notes, True, folder), host=host)
    check_values(old)
    old = with_version(old, old.version or version, notes, remote=True)
    new = replace(new, version=version or old.version, engine=None if version else old.engine)
    facts = _with_model(replace(baseline, launch=old), notes, folder)
    if gpu and not facts.gpu.total_bytes:
        facts = replace(facts, gpu=gpu)
    model = model_of(facts)
    before = model.setup
    if "total" in model.unknown and not before.rules.pinned:
        if not facts.memory.weights_bytes or not (facts.memory.kv_pool_bytes or (facts.shape and facts.pool_tokens)):
            raise UserError("the log doesn't tell the GPU's size: give --gpu-memory")
        guess = format_bytes(before.total_bytes or 0)
        notes.append(f"The log doesn't print the GPU's size; its budget suggests {guess}. Give --gpu-memory if known.")
    overridden = any(old.flags.get(flag) != new.flags.get(flag) for flag in ("--hf-overrides", "--rope-scaling"))
    same_draft = old.flags.get("--speculative-config") == new.flags.get("--speculative-config")
    setup = replace(
        before,
        launch=new,
        gpu=gpu or (None if before.rules.pinned and "total" in model.unknown else before.gpu),
        shape=read_model(folder or new.model, new)[0]
        if overridden and new.model and not before.stand_in
        else before.shape,
        draft=before.draft if same_draft else read_draft(new),
        # A log also lists settings that are no flag of any release.
        accepted_flags=tuple(flag for flag in old.flags if not version or flag not in LIFETIMES),
    )
    if setup.gpu is None and not setup.rules.pinned:
        raise UserError("without a pinned pool the GPU's size is needed: give --gpu-memory")
    return Inputs(model.estimator(setup), notes, host)


def _is_same_model(baseline: Facts, model: str, old: Launch) -> bool:
    """A log often names it by a path in a container. Its size, where one was measured, tells whether this is a copy."""
    measured = baseline.memory.weights_bytes
    if measured is None:
        return True
    return abs(weight_bytes(read_model(model, replace(old, model=model))[0], old) / max(measured, 1) - 1) < 0.03


def _with_model(facts: Facts, notes: list[str], folder: str | None) -> Facts:
    launch = facts.launch
    try:
        if not launch.model:
            raise UserError("the log names no model")
        return replace(facts, shape=read_model(folder or launch.model, launch)[0], draft=read_draft(launch))
    except UserError as error:
        if likely_setup(facts)[1] & {"weights", "tokens"}:
            raise UserError(f"too little was measured to plan without the model's config: {error}") from None
        notes.append(
            f"Without the model's config ({error}), changes are those of a typical dense model, without sliding"
            " windows or MLA, and the model's own limit on the context isn't checked. To name a copy, give"
            " --model-dir."
        )
        return facts


def _changed_launch(old: Launch, words: list[str]) -> Launch:
    """Bare flags are changes to the measured command; a whole command replaces it."""
    if not words:
        return old
    only_flags = words[0].startswith("-")
    given = read_command(["vllm", "serve", *words] if only_flags else words)
    changes = [Change(flag, to=value) for flag, value in given.flags.items() if old.flags.get(flag) != value]
    if not only_flags:
        changes += [Change(flag, direction="unset") for flag in old.flags if flag not in given.flags]
        new = replace(with_changes(old, changes), model=given.model, env=old.env | given.env, embedded=False)
        return replace(new, argv=given.argv, typed=given.typed, container=given.container)
    changes += [Change("--model", to=given.model)] if given.model else []
    command = (parse_script(corrected_command(old, changes) or "") if old.argv else None) or old
    new = with_changes(replace(old, container=None), changes)
    return replace(new, argv=command.argv, typed=command.typed, model=new.flags.pop("--model", old.model))


def _read_baseline(origin: str, data_dir: Path) -> tuple[Facts, Cause | None, Host]:
    if incident := stored_incident(origin, data_dir):
        return *baseline_of_incident(incident), _limits(incident.host)
    runs = read_runs([origin])[0]
    if not runs:
        raise UserError(f"{origin} shows no start of vLLM")
    return *baseline_of_runs(runs), _limits(runs[-1].host)


def _limits(host: HostState | None) -> Host:
    return Host(host.cgroup_limit_bytes or host.total_bytes, host.shm_total_bytes) if host else Host()
