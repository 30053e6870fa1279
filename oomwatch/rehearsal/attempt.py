"""One command's rehearsal: its first start and, where that could go differently, its restart."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from oomwatch.engine.flags import effective_bool
from oomwatch.engine.private_start import DUMMY_WEIGHTS, FRONT_DOOR, REAL_HARDWARE, compile_cache_variables
from oomwatch.logs.parser import LogParser
from oomwatch.memory.calibration import model_of
from oomwatch.memory.model import MemoryModel
from oomwatch.plan.baseline import baseline_of_runs
from oomwatch.records.errors import UserError
from oomwatch.records.run import Run
from oomwatch.records.units import MIB, shortened
from oomwatch.rehearsal.command import Command
from oomwatch.rehearsal.machine import machine_for
from oomwatch.rehearsal.margins import known_error, restart_may_fail, tightest_load
from oomwatch.rehearsal.server import LOG_NAME
from oomwatch.rehearsal.start import Say, Stage, Start, run_start
from oomwatch.rehearsal.verdict import Verdict, judge

_LONGEST_ERROR = 300
_RESTART_NOTE = (
    "The first start survived. These figures are a restart's: it finds its kernels compiled, and takes a larger pool."
)


@dataclass(frozen=True, slots=True)
class Tried:
    command: Command
    start: Start
    verdict: Verdict
    version: str | None


def try_command(command: Command, stage: Stage, folder: Path, say: Say) -> Tried:
    """Rehearse the command, with its records in `folder`. A UserError says why there is no verdict."""
    say("preparing the simulated GPU" if stage.simulated else "looking at the GPU")
    with machine_for(command, stage.simulated, stage.share_gpu) as machine, tempfile.TemporaryDirectory() as scratch:
        left_out = FRONT_DOOR | REAL_HARDWARE if stage.simulated else FRONT_DOOR
        argv = [*command.without(left_out, Path(scratch, "config.yaml")), *(DUMMY_WEIGHTS if stage.simulated else ())]
        if not effective_bool(command.launch, "--enforce-eager"):
            # Empty, as in a new container. The result must not depend on what ran here before.
            machine = replace(machine, environment=machine.environment | compile_cache_variables(scratch))

        def once(place: Path, say: Say) -> tuple[Tried, MemoryModel]:
            try:
                start = run_start(argv, command.launch, machine, stage, place, say)
                runs = _runs(start.log)
                _refuse_early_error(start, runs)
                model = _model(start, runs, command)
                return Tried(command, start, judge(start, model, command.launch), model.setup.launch.version), model
            except UserError as error:
                raise UserError(f"{str(error).rstrip('.')}. vLLM's output is in {place / LOG_NAME}") from None

        tried, model = once(folder, say)
        error = known_error(model, machine.card).headroom if machine.card else 0
        if tried.verdict.survived and restart_may_fail(model, tried.start.loads, error):
            tried, _ = once(folder.with_name(f"{folder.name}-restart"), lambda text: say(f"restart, {text}"))
            tried.verdict.notes.insert(0, _RESTART_NOTE)
            if tried.verdict.survived is False:
                tried.verdict.summary = f"{tried.verdict.summary.removesuffix('.')}, after a restart."
        return tried


def _runs(path: Path) -> list[Run]:
    parser = LogParser(offline=True)
    with open(path, "rb") as log:
        while chunk := log.read(MIB):
            parser.feed(chunk)
    parser.finish()
    return [*parser.take_finished(), parser.run]


def _refuse_early_error(start: Start, runs: list[Run]) -> None:
    """The daemon has no incident for an error before vLLM's first line, such as that of a misspelt flag."""
    messages = [failure.message for run in runs for failure in run.failures]
    if messages and not (start.limits or start.failure):
        raise UserError(f"no verdict, because vLLM didn't start: {shortened(messages[-1], _LONGEST_ERROR)}")


def _model(start: Start, runs: list[Run], command: Command) -> MemoryModel:
    """Return the memory model of this start, from its log."""
    facts, _ = baseline_of_runs(runs)
    launch = replace(facts.launch, flags=command.launch.flags, env=command.launch.env, flags_complete=True)
    gpu, tightest = replace(start.machine.gpu, used_bytes=0), tightest_load(start.loads)
    facts = replace(facts, launch=launch, shape=start.shape, gpu=gpu)
    return model_of(replace(facts, headroom_bytes=tightest.headroom_bytes if tightest and start.survived else None))
