"""The GPUs that a rehearsal runs on: simulated ones, or this machine's own."""

import contextlib
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from oomwatch.engine.cards import CARDS, Card
from oomwatch.engine.placement import gpu_count
from oomwatch.engine.private_start import unsimulated
from oomwatch.engine.processes import is_python
from oomwatch.gpusim.installation import find_installation
from oomwatch.gpusim.simulation import MAX_GPUS, Simulation, simulate
from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.units import GIB, MIB, counted, format_bytes
from oomwatch.rehearsal.command import Command
from oomwatch.rehearsal.model import model_config
from oomwatch.sources.nvml.once import read_gpus
from oomwatch.tracking.visible_gpus import visible_gpus

# Half of the smallest CUDA context. A container doesn't see the processes of others, only their memory.
_IN_USE_BYTES = 128 * MIB
# Older cards lack bfloat16, so they can't stand for just any card of their size.
_AMPERE = (8, 0)


@dataclass(frozen=True, slots=True)
class Machine:
    # Processes that start with this environment get the GPUs.
    environment: dict[str, str]
    gpu: GpuState
    # None where the GPUs are real.
    card: Card | None

    def faults(self) -> list[str]:
        """Return what the simulation could not do so far."""
        recorded = os.path.isfile(self.environment.get("GPUSIM_FAULTS", ""))
        return Simulation(self.environment).faults() if recorded else []


@contextlib.contextmanager
def machine_for(command: Command, simulated: GpuState | None, share: bool) -> Iterator[Machine]:
    """Yield the simulated GPUs that were asked for, or else the machine's own. A UserError says why not."""
    program = _find_program(command)
    if simulated:
        _refuse_unsimulated(command.launch)
        card, installation = card_for(simulated), find_installation(_python_of(program))
        with simulate(installation, card, gpu_count(command.launch), base=command.environment) as simulation:
            yield Machine(simulation.environment, replace(simulated, name=card.product), card)
    else:
        gpu = _own_gpu(command.launch, share)
        # `python -m oomwatch.gpusim` around the rehearsal sets this.
        yield Machine(command.environment, gpu, card_for(gpu) if "GPUSIM_LEDGER" in os.environ else None)


def card_for(gpu: GpuState) -> Card:
    """Return the named card, or else the one nearest in size, at the GPU's own size."""
    gib, name = (gpu.total_bytes or 0) / GIB, (gpu.name or "").removesuffix("-ECC").removesuffix("-no")
    if named := [card for key, card in CARDS.items() if name in (key, card.product)]:
        return replace(named[0], gib=gib)

    def distance(card: Card) -> tuple[float, bool, float]:
        return min(abs(card.gib - gib), abs(card.sold_as_gib - gib)), card.overheads.guessed, abs(card.gib - gib)

    card = min((card for card in CARDS.values() if card.capability >= _AMPERE), key=distance)
    return replace(card, gib=gib, overheads=replace(card.overheads, guessed=True))


def _find_program(command: Command) -> str:
    name, first = command.program[0], [*command.wrapper, *command.program][0]
    found = shutil.which(first, path=command.environment.get("PATH"))
    if found and command.wrapper:
        # A wrapper such as `uv run` has a PATH of its own.
        asking = [*command.wrapper, "sh", "-c", 'command -v "$0"', name]
        answer = subprocess.run(asking, env=command.environment, stdin=subprocess.DEVNULL, capture_output=True)
        found, first = os.fsdecode(answer.stdout).strip().rpartition("\n")[2], name
    if not found:
        raise UserError(f"cannot find {first[:200]!r}: activate vLLM's environment, or give the program's whole path")
    return found


def _python_of(program: str) -> str:
    """pip names a script's interpreter in its first line. Where the path is too long for that, it lies beside it."""
    if is_python([program]):
        return program
    with open(program, "rb") as script:
        named = os.fsdecode(script.readline(4096)).removeprefix("#!").split()
    return named[0] if is_python(named) else shutil.which("python3", path=Path(program).resolve().parent) or "python3"


def _refuse_unsimulated(launch: Launch) -> None:
    if platform.machine() != "x86_64":
        raise UserError(f"the simulated GPU needs an x86-64 machine, and this one is {platform.machine()}")
    if (count := gpu_count(launch)) > MAX_GPUS:
        raise UserError(f"the command needs {count} GPUs, and at most {MAX_GPUS} can be simulated")
    if feature := next(unsimulated(launch, model_config(launch)), None):
        raise UserError(f"{feature} can't be simulated. Rehearse on a real GPU, without --gpu-memory")


def _own_gpu(launch: Launch, share: bool) -> GpuState:
    """Return the first of the GPUs that vLLM would take, once all of them prove free."""
    instead = "To simulate a GPU, give --gpu-memory, such as H100 or 24GiB"
    try:
        machine = read_gpus()
    except UserError as error:
        raise UserError(f"no GPU to rehearse on ({error}). {instead}") from None
    visible = [] if launch.env.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else visible_gpus(launch, machine)
    gpus, needed = [gpu for gpu in visible if gpu], gpu_count(launch)
    if len(gpus) < needed:
        raise UserError(f"the command needs {counted(needed, 'GPU')}, and can see {len(gpus)}. {instead}")
    for gpu in gpus[:needed] if _knows_which(launch, machine) else machine:
        if not share and (gpu.used_bytes is None or gpu.used_bytes >= _IN_USE_BYTES or gpu.processes):
            raise UserError(
                f"GPU {gpu.gpu} {_use_of(gpu)}, and a rehearsal takes nearly all of its memory."
                " Choose another by its UUID in CUDA_VISIBLE_DEVICES, or give --share-gpu to go on anyway"
            )
    return gpus[0]


def _knows_which(launch: Launch, machine: list[GpuState]) -> bool:
    """Return whether it is sure which GPUs vLLM will take."""
    ids = launch.env.get("CUDA_VISIBLE_DEVICES", "0").split(",")
    # CUDA puts the fastest card first, and NVML doesn't.
    in_order = len({gpu.name for gpu in machine}) == 1 or launch.env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    named = all(each.startswith(("GPU-", "MIG-")) or (in_order and each.strip().isdecimal()) for each in ids)
    return named and "--device-ids" not in launch.flags


def _use_of(gpu: GpuState) -> str:
    if gpu.used_bytes is None:
        return f"may be in use ({gpu.note})"
    names = ", ".join(f"{process.name or 'PID'} {process.pid}" for process in gpu.processes[:3])
    return f"is in use ({format_bytes(gpu.used_bytes)}{names and f', by {names}'})"
