"""Common GPUs: the one table that `plan` and the simulated GPU use."""

import re
from dataclasses import dataclass, replace

from oomwatch.records.errors import UserError
from oomwatch.records.machine import GpuState
from oomwatch.records.units import GIB, MIB


@dataclass(frozen=True, slots=True)
class Overheads:
    """The GPU memory that the driver and NVIDIA's libraries take, outside PyTorch's allocator."""

    guessed: bool
    # NVML counts this in its total, and CUDA doesn't.
    reserved: int
    # Each process pays these once: for its context, its first kernel, cuBLAS, and NCCL's own code.
    context: int
    first_launch: int
    blas: int
    nccl: int
    # Each NCCL communicator, each CUDA graph and each node of a graph cost these.
    communicator: int
    graph: int = 100 * 1024
    graph_node: int = 14 * 1024


@dataclass(frozen=True, slots=True)
class Card:
    """`gib` is the size that CUDA reports in public logs. The other figures are from NVIDIA's data sheets."""

    gib: float
    product: str
    capability: tuple[int, int]
    multiprocessors: int
    l2_mib: int
    # Dense, in 16 bits.
    teraflops: int
    gb_per_second: int
    overheads: Overheads


# Fitted to start-up logs of vLLM 0.19.0 on H100s; benchmarks/gpusim_fidelity.py names them.
_H100 = Overheads(False, 470 * MIB, 522 * MIB, 176 * MIB, 70 * MIB, 260 * MIB, 492 * MIB)
_LIKE_H100 = replace(_H100, guessed=True)
_LARGE = Overheads(True, 470 * MIB, 416 * MIB, 80 * MIB, 16 * MIB, 60 * MIB, 200 * MIB)
_SMALL = Overheads(True, 450 * MIB, 256 * MIB, 40 * MIB, 16 * MIB, 60 * MIB, 80 * MIB)

CARDS = {
    "T4": Card(14.56, "Tesla T4", (7, 5), 40, 4, 65, 320, _SMALL),
    "V100-16GB": Card(15.77, "Tesla V100-SXM2-16GB", (7, 0), 80, 6, 125, 900, replace(_SMALL, reserved=230 * MIB)),
    "V100-32GB": Card(31.74, "Tesla V100-SXM2-32GB", (7, 0), 80, 6, 125, 900, replace(_SMALL, reserved=230 * MIB)),
    "L4": Card(22.03, "NVIDIA L4", (8, 9), 58, 48, 121, 300, _SMALL),
    "A10": Card(22.06, "NVIDIA A10", (8, 6), 72, 6, 125, 600, _SMALL),
    "RTX-3090": Card(23.56, "NVIDIA GeForce RTX 3090", (8, 6), 82, 6, 71, 936, _SMALL),
    "RTX-4090": Card(23.53, "NVIDIA GeForce RTX 4090", (8, 9), 128, 72, 165, 1008, _LARGE),
    "RTX-5090": Card(31.34, "NVIDIA GeForce RTX 5090", (12, 0), 170, 96, 209, 1792, _LARGE),
    "A100-40GB": Card(39.49, "NVIDIA A100-SXM4-40GB", (8, 0), 108, 40, 312, 1555, _LARGE),
    "L40S": Card(44.39, "NVIDIA L40S", (8, 9), 142, 96, 362, 864, _LARGE),
    "RTX-A6000": Card(47.43, "NVIDIA RTX A6000", (8, 6), 84, 6, 155, 768, _SMALL),
    "A100-80GB": Card(79.15, "NVIDIA A100-SXM4-80GB", (8, 0), 108, 40, 312, 2039, _LARGE),
    "H100": Card(79.19, "NVIDIA H100 80GB HBM3", (9, 0), 132, 50, 989, 3350, _H100),
    "RTX-PRO-6000": Card(94.97, "NVIDIA RTX PRO 6000 Blackwell", (12, 0), 188, 128, 503, 1792, _LIKE_H100),
    "H200": Card(139.8, "NVIDIA H200", (9, 0), 132, 50, 989, 4800, _LIKE_H100),
    "B200": Card(178.35, "NVIDIA B200", (10, 0), 148, 126, 2250, 8000, _LIKE_H100),
}
# By compute capability, a multiprocessor's threads and its KiB of shared memory. From CUDA's programming guide.
MULTIPROCESSORS = {
    (7, 0): (2048, 96),
    (7, 5): (1024, 64),
    (8, 0): (2048, 164),
    (8, 6): (1536, 100),
    (8, 9): (1536, 100),
    (9, 0): (2048, 228),
    (10, 0): (2048, 228),
    (12, 0): (1536, 100),
}
DRIVER_SPREAD_BYTES = 150 * MIB
_UNITS = {"": GIB, "g": GIB, "gi": GIB, "gib": GIB, "gb": GIB, "m": MIB, "mi": MIB, "mib": MIB, "mb": MIB}
_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,12})?) ?([a-z]*)")
_NOISE = re.compile(r"nvidia|geforce|tesla|rtx|sxm[0-9]?|pcie|hbm[0-9]e?|[\s_-]|(?<=[0-9]g)i?b")


def gpu_from_text(text: str) -> GpuState:
    """'24GiB', '23028MiB' or a card's name. A card's gigabytes are binary, so GB means GiB here."""
    # AWS calls its A10 an A10G.
    wanted = _plain(text).replace("a10g", "a10")
    for name, card in CARDS.items():
        if wanted in (_plain(name), _plain(name) + f"{_nominal_gib(card.gib)}g"):
            return _card(name)
    match = _SIZE.fullmatch(text.strip().lower())
    total = int(float(match[1]) * _UNITS[match[2]]) if match and match[2] in _UNITS else 0
    if GIB <= total <= 1024 * GIB:
        return GpuState(0, total_bytes=total)
    alike = [name for name in CARDS if wanted and _plain(name).startswith(wanted)]
    choices = " or ".join(alike) or f"a size from 1GiB to 1024GiB, or one of {', '.join(CARDS)}"
    raise UserError(f"--gpu-memory can't be {text[:40]!r}: give {choices}")


def cards_sold_as(gpu: GpuState) -> list[GpuState]:
    """For a size that was typed as a card's box has it."""
    if gpu.name or gpu.used_bytes is not None:
        return []
    return [_card(name) for name, card in CARDS.items() if _nominal_gib(card.gib) * GIB == gpu.total_bytes]


def _card(name: str) -> GpuState:
    return GpuState(0, name=name, total_bytes=int(CARDS[name].gib * GIB))


def _nominal_gib(size: float) -> int:
    return round(size / 8) * 8


def _plain(name: str) -> str:
    return _NOISE.sub("", name.lower())
