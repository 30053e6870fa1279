"""A machine with simulated GPUs: the environment that puts a process on it, and what went unsimulated there."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from oomwatch.engine.cards import MULTIPROCESSORS, Card
from oomwatch.gpusim.build import PLUGIN, build, cache_folder
from oomwatch.gpusim.installation import Installation
from oomwatch.records.units import GIB, MIB

# As in gpusim.h.
MAX_GPUS = 16
# The guessed share of the data sheet's speed that kernels reach.
_COMPUTE_SHARE, _BANDWIDTH_SHARE = 0.65, 0.9
_DEFAULTS = {
    # FlashInfer builds its sampler with a full CUDA toolkit. This is the path that vLLM takes without one.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # A simulated server sends no usage reports, and stays on loopback.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True, slots=True)
class Simulation:
    # Processes that start with this environment share the GPUs.
    environment: dict[str, str]

    def faults(self) -> list[str]:
        """Return what the simulation could not do so far. With any fault, the run proves nothing."""
        return list(dict.fromkeys(Path(self.environment["GPUSIM_FAULTS"]).read_text(errors="replace").splitlines()))


@contextlib.contextmanager
def simulate(
    installation: Installation, card: Card, count: int = 1, pid_offset: int = 0, base: Mapping[str, str] = os.environ
) -> Iterator[Simulation]:
    """Yield a machine whose GPUs are empty. NVML adds `pid_offset` to process ids, as if seen from a container."""
    libraries = build(installation)
    with tempfile.TemporaryDirectory(prefix="gpusim-") as name:
        files = {f"GPUSIM_{file.upper()}": Path(name, file) for file in ("faults", "ledger", "nvml_state")}
        files["GPUSIM_FAULTS"].touch()
        files["GPUSIM_NVML_STATE"].write_text(_nvml_state(card, count, pid_offset))
        own = {
            **files,
            **_card_variables(card, count),
            **_cache_variables(cache_folder(installation), card),
            **_search_paths(installation, libraries, base),
        }
        # It names the machine's own GPUs.
        inherited = {variable: value for variable, value in base.items() if variable != "CUDA_VISIBLE_DEVICES"}
        yield Simulation({**_DEFAULTS, **inherited, **{variable: str(value) for variable, value in own.items()}})


def _capacity(card: Card) -> int:
    return int(card.gib * GIB) // MIB * MIB


def _nvml_state(card: Card, count: int, pid_offset: int) -> str:
    reserved, (major, minor) = card.overheads.reserved, card.capability
    gpus = "".join(f"gpu {gpu} {_capacity(card) + reserved} {reserved} {card.product}\n" for gpu in range(count))
    return f"{gpus}capability {major} {minor}\npid_offset {pid_offset}\n"


def _card_variables(card: Card, count: int) -> dict[str, object]:
    threads, shared_kib = MULTIPROCESSORS[card.capability]
    sizes = {
        **asdict(card.overheads),
        "capacity": _capacity(card),
        "shared": shared_kib * 1024,
        "l2": card.l2_mib * MIB,
    }
    figures = {
        **{f"{name}_bytes": size for name, size in sizes.items() if name not in ("guessed", "reserved")},
        "name": card.product,
        "count": count,
        "major": card.capability[0],
        "minor": card.capability[1],
        "multiprocessors": card.multiprocessors,
        "threads": threads,
        "flops": int(card.teraflops * 1e12 * _COMPUTE_SHARE),
        "bandwidth": int(card.gb_per_second * 1e9 * _BANDWIDTH_SHARE),
    }
    # Without this, the plugin's import of FlashInfer would start CUDA, in processes that vLLM keeps free of it.
    flashinfer = {"FLASHINFER_CUDA_ARCH_LIST": "{}.{}a".format(*card.capability)} if card.capability >= (9, 0) else {}
    return {f"GPUSIM_{name.upper()}": value for name, value in figures.items()} | flashinfer


def _cache_variables(cache: Path, card: Card) -> dict[str, Path]:
    """Kernels that were tuned on a simulated GPU must stay out of the user's own caches."""
    own = cache / "kernels" / card.product.replace(" ", "-")
    return {
        "VLLM_CACHE_ROOT": own / "vllm",
        "TRITON_CACHE_DIR": cache / "kernels/triton",
        "TORCHINDUCTOR_CACHE_DIR": own / "inductor",
        "FLASHINFER_WORKSPACE_BASE": own,
        "PYTORCH_KERNEL_CACHE_PATH": cache,
    }


def _search_paths(installation: Installation, libraries: Path, base: Mapping[str, str]) -> dict[str, object]:
    # PyTorch's RPATH beats LD_LIBRARY_PATH, so what its wheels also ship must be preloaded.
    preloaded = ["libgpusim.so", "libloopback.so", *(original.name for original in installation.libraries.values())]
    first = {
        "LD_PRELOAD": [libraries / name for name in preloaded],
        "LD_LIBRARY_PATH": [libraries],
        "PYTHONPATH": [libraries / "python"],
        "PATH": [installation.python.parent],
    }
    paths = {name: os.pathsep.join(filter(None, [*map(str, own), base.get(name)])) for name, own in first.items()}
    # Unset, it allows every plugin.
    plugins = {"VLLM_PLUGINS": f"{base['VLLM_PLUGINS']},{PLUGIN}"} if "VLLM_PLUGINS" in base else {}
    return {**paths, **plugins, "TRITON_LIBCUDA_PATH": libraries}
