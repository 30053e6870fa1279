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
    sold_as_gib: int
    product: str
    capability: tuple[int, int]
    multiprocessors: int
    l2_mib: int
    # Dense, in 16 bits.
    teraflops: int
    gb_per_second: int
    overheads: Overheads
    # Whether ECC is on at that size. None where it takes no memory, as with HBM, or the card has none.
    ecc: bool | None = None


# Fitted to start-up logs of vLLM 0.19.0 on H100s; benchmarks/gpusim_fidelity.py names them.
_H100 = Overheads(False, 470 * MIB, 522 * MIB, 176 * MIB, 70 * MIB, 260 * MIB, 492 * MIB)
_LIKE_H100 = replace(_H100, guessed=True)
_LARGE = Overheads(True, 470 * MIB, 416 * MIB, 80 * MIB, 16 * MIB, 60 * MIB, 200 * MIB)
_SMALL = Overheads(True, 450 * MIB, 256 * MIB, 40 * MIB, 16 * MIB, 60 * MIB, 80 * MIB)
_VOLTA = replace(_SMALL, reserved=230 * MIB)

CARDS = {
    "T4": Card(14.56, 16, "Tesla T4", (7, 5), 40, 4, 65, 320, _SMALL, ecc=True),
    # PyTorch's device properties on Linux: 16,049 MiB. Windows and WSL show 15.99 GiB.
    "RTX-4080": Card(15.67, 16, "NVIDIA GeForce RTX 4080", (8, 9), 76, 64, 97, 717, _SMALL),
    "V100-16GB": Card(15.77, 16, "Tesla V100-SXM2-16GB", (7, 0), 80, 6, 125, 900, _VOLTA),
    "V100-32GB": Card(31.74, 32, "Tesla V100-SXM2-32GB", (7, 0), 80, 6, 125, 900, _VOLTA),
    "L4": Card(22.03, 24, "NVIDIA L4", (8, 9), 58, 48, 121, 300, _SMALL, ecc=True),
    "A10": Card(22.06, 24, "NVIDIA A10", (8, 6), 72, 6, 125, 600, _SMALL, ecc=True),
    "RTX-3090": Card(23.56, 24, "NVIDIA GeForce RTX 3090", (8, 6), 82, 6, 71, 936, _SMALL),
    "RTX-4090": Card(23.53, 24, "NVIDIA GeForce RTX 4090", (8, 9), 128, 72, 165, 1008, _LARGE, ecc=False),
    "RTX-5090": Card(31.34, 32, "NVIDIA GeForce RTX 5090", (12, 0), 170, 96, 209, 1792, _LARGE),
    "A100-40GB": Card(39.49, 40, "NVIDIA A100-SXM4-40GB", (8, 0), 108, 40, 312, 1555, _LARGE),
    # llama.cpp's list of CUDA devices: 45,457 MiB. Unsloth's banner shows 47.50 GiB, which is that without ECC.
    "L20": Card(44.39, 48, "NVIDIA L20", (8, 9), 92, 96, 119, 864, _SMALL, ecc=True),
    "L40S": Card(44.39, 48, "NVIDIA L40S", (8, 9), 142, 96, 362, 864, _LARGE, ecc=True),
    # With ECC, vllm-project/vllm#16141 shows 44.55 GiB.
    "RTX-A6000": Card(47.43, 48, "NVIDIA RTX A6000", (8, 6), 84, 6, 155, 768, _SMALL, ecc=False),
    "A100-80GB": Card(79.15, 80, "NVIDIA A100-SXM4-80GB", (8, 0), 108, 40, 312, 2039, _LARGE),
    # PyTorch's errors in MoonshotAI/Kimi-VL#51 and hahnyuan/PB-LLM#3.
    "A800": Card(79.33, 80, "NVIDIA A800-SXM4-80GB", (8, 0), 108, 40, 312, 2039, _LARGE),
    "H100": Card(79.19, 80, "NVIDIA H100 80GB HBM3", (9, 0), 132, 50, 989, 3350, _H100),
    # PyTorch's device properties in several public reports: 93.02 to 93.10 GiB.
    "H100-NVL": Card(93.09, 94, "NVIDIA H100 NVL", (9, 0), 132, 50, 835, 3900, _LIKE_H100),
    "RTX-PRO-6000": Card(94.97, 96, "NVIDIA RTX PRO 6000 Blackwell", (12, 0), 188, 128, 503, 1792, _LIKE_H100),
    # PyTorch's device properties: 97,285 MiB.
    "H20": Card(95.0, 96, "NVIDIA H20", (9, 0), 78, 60, 148, 4000, _LIKE_H100),
    # The host's RAM, which the GPU shares: NVIDIA-AI-Blueprints/video-search-and-summarization#1743. Some show 119.6.
    "GB10": Card(121.69, 128, "NVIDIA GB10", (12, 1), 48, 24, 125, 273, _SMALL),
    "H200": Card(139.8, 141, "NVIDIA H200", (9, 0), 132, 50, 989, 4800, _LIKE_H100),
    "B200": Card(178.35, 180, "NVIDIA B200", (10, 0), 148, 126, 2250, 8000, _LIKE_H100),
    # vLLM's line on the free memory in public logs, where nvidia-smi shows 275,040 MiB.
    "B300": Card(267.69, 288, "NVIDIA B300 SXM6 AC", (10, 3), 148, 126, 2250, 8000, _LIKE_H100),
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
    (10, 3): (2048, 228),
    (12, 0): (1536, 100),
    (12, 1): (1536, 100),
}
DRIVER_SPREAD_BYTES = 150 * MIB
# On GDDR memory, ECC's check bits take this share: nvidia-smi shows 46,068 of an RTX A6000's 49,140 MiB.
_ECC_SHARE = 1 / 16
_UNITS = {"": GIB, "g": GIB, "gi": GIB, "gib": GIB, "gb": GIB, "m": MIB, "mi": MIB, "mib": MIB, "mb": MIB}
_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,12})?) ?([a-z]*)")
_NOISE = re.compile(r"nvidia|geforce|tesla|rtx|sxm[0-9]?|pcie|hbm[0-9]e?|[\s_-]|(?<=[0-9]g)i?b")


def gpu_from_text(text: str) -> GpuState:
    """'24GiB', '23028MiB' or a card's name. A card's gigabytes are binary, so GB means GiB here."""
    # AWS calls its A10 an A10G.
    wanted = _plain(text).replace("a10g", "a10")
    for name, card in CARDS.items():
        if wanted in (_plain(name), _plain(card.product), _plain(name) + f"{card.sold_as_gib}g"):
            return _card(name)
        if card.ecc is not None and wanted in (_plain(f"{name}-ECC"), _plain(f"{name}-no-ECC")):
            return _card(name, ecc=not wanted.endswith("noecc"))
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
    return [_card(name) for name, card in CARDS.items() if card.sold_as_gib * GIB == gpu.total_bytes]


def _card(name: str, ecc: bool | None = None) -> GpuState:
    card = CARDS[name]
    gib, check_bits_gib = card.gib, card.sold_as_gib * _ECC_SHARE
    if ecc not in (None, card.ecc):
        name, gib = (f"{name}-ECC", gib - check_bits_gib) if ecc else (f"{name}-no-ECC", gib + check_bits_gib)
    return GpuState(0, name=name, total_bytes=int(gib * GIB))


def _plain(name: str) -> str:
    return _NOISE.sub("", name.lower())
