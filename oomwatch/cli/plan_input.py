"""Gathers what `plan` works from: the command, the version, the model and the GPU."""

import contextlib
import importlib.metadata
import os
import re
import shutil
from dataclasses import dataclass, field, replace
from itertools import pairwise

import psutil

from oomwatch.advice.refusals import check_values
from oomwatch.engine import releases
from oomwatch.engine.command import parse_command, parse_script
from oomwatch.engine.docker_limits import docker_limits, docker_options
from oomwatch.engine.flag_table import SWITCHES, TAKE_FALSE
from oomwatch.engine.flags import canonical, effective, effective_mapping, parse_float
from oomwatch.engine.placement import gpu_count
from oomwatch.engine.redaction import memory_env, redact_argv
from oomwatch.engine.shell import split_commands
from oomwatch.engine.version import NEWEST, format_version, parse_version
from oomwatch.memory.host import Host
from oomwatch.memory.model import MemoryModel, estimate_model
from oomwatch.memory.setup import Setup, UnusedNodes
from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.shape import ModelShape
from oomwatch.sources.model_reader import read_model
from oomwatch.sources.vllm_config import read_flags, with_config_file

_EXAMPLE = "oomwatch plan --gpu-memory 24GiB -- vllm serve MODEL --max-model-len 8192"
_OWN_OPTIONS = {"--vllm-version", "--from", "--context", "--concurrency", "--format", "--data-dir"}
_OWN_OPTIONS |= {"--host-memory", "--model-dir", "--workload"}


@dataclass(frozen=True, slots=True)
class Inputs:
    model: MemoryModel
    # On how it was gathered.
    notes: list[str]
    host: Host = field(default_factory=Host)


def gather(words: list[str], gpu: GpuState | None, version: str | None, folder: str | None) -> Inputs:
    if not words:
        raise UserError(f"give the command to plan, as in: {_EXAMPLE}")
    launch = read_command(words)
    # A container doesn't see this shell's variables, nor run this machine's vLLM.
    contained = re.search(r"\b(docker|podman|nerdctl) ", " ".join(words)) is not None
    launch.env = launch.env if contained else memory_env(os.environ) | launch.env
    ram, shm = docker_limits(launch.argv or [])
    if gpu is None:
        ram = ram or psutil.virtual_memory().total
        shm = shm or (shutil.disk_usage("/dev/shm").total if not contained and os.path.isdir("/dev/shm") else None)
    return replace(estimated_inputs(launch, gpu, version, [], contained, folder), host=Host(ram, shm))


def estimated_inputs(
    launch: Launch,
    gpu: GpuState | None,
    version: str | None,
    notes: list[str],
    remote: bool,
    folder: str | None,
    visible: int | None = None,
    unused_nodes: UnusedNodes | None = None,
) -> Inputs:
    """`folder` holds a copy of the model, and `visible` is how many GPUs vLLM gets."""
    launch = with_version(launch, version, notes, remote)
    if not launch.model:
        raise UserError(f"the command names no model. Try: {_EXAMPLE}")
    gpu, visible = (gpu, visible) if gpu else _own_gpu(launch)
    model = folder or _mounted_from(launch.model, launch.argv or [])
    if remote and model.startswith("/") and not os.path.exists(model):
        raise UserError(
            f"there is no model folder {model[:200]} here. Give --model-dir, with a copy of its config.json"
        )
    shape, model_notes = read_model(model, launch)
    setup = Setup(launch, shape, gpu, read_draft(launch), visible_gpus=visible, unused_nodes=unused_nodes)
    return Inputs(estimate_model(setup), notes + model_notes)


def _mounted_from(model: str, words: list[str]) -> str:
    """This machine's folder, for a path in a container."""
    for name, value in docker_options(words):
        source, _, rest = value.partition(":")
        target = rest.partition(":")[0].rstrip("/")
        if name in ("-v", "--volume") and target and f"{model}/".startswith(f"{target}/"):
            folder = os.path.expandvars(source) + model[len(target) :]
            if os.path.isdir(os.path.expanduser(folder)):
                return folder
    return model


def read_command(words: list[str]) -> Launch:
    script = None
    if len(words) == 1 and words[0].endswith((".yaml", ".yml")) and not words[0].startswith("vllm "):
        words = ["vllm", "serve", "--config", words[0]]
    elif len(words) == 1 and " " in words[0] and not os.path.isdir(words[0]):
        script, words = words[0], [word.text for command in split_commands(words[0])[:1] for word in command]
    elif words[0] != "vllm" and os.path.isdir(words[0]):
        words = ["vllm", "serve", *words]
    launch = parse_script(script) if script else parse_command(redact_argv(words))
    if launch is None:
        raise UserError(f"found no command that starts a vLLM server. Try: {_EXAMPLE}")
    launch = checked(with_config_file(launch))
    _export_hub_settings(words)
    return launch


def checked(launch: Launch) -> Launch:
    """Return the launch as a whole command. Raises UserError for a word that vLLM wouldn't take."""
    _refuse_misplaced(launch.argv or [])
    launch = replace(launch, flags_complete=True)
    check_values(launch)
    return launch


def _export_hub_settings(words: list[str]) -> None:
    """Find the model as the command would. The token goes only into this process's variables, never into a record."""
    flags = (parse_command(words) or Launch()).flags
    flags = (read_flags(flags["--config"]) if "--config" in flags else {}) | flags
    settings = dict(re.findall(r"\b(HF_TOKEN|VLLM_USE_MODELSCOPE)=(\S+)", " ".join(words)))
    # Without a value, the flag means the token of `hf auth login`.
    if flags.get("--hf-token", "true").lower() not in ("true", "false"):
        settings["HF_TOKEN"] = flags["--hf-token"]
    for name, value in settings.items():
        if re.fullmatch(r"[\w.~+/=-]+", value := os.path.expandvars(value), re.ASCII):
            os.environ[name] = value


def _refuse_misplaced(words: list[str]) -> None:
    for word, following in pairwise([*words, ""]):
        name, equals, value = word.partition("=")
        value = value if equals else following
        # vLLM takes --gpu-memory as short for --gpu-memory-utilization.
        if name in _OWN_OPTIONS or (name == "--gpu-memory" and not 0 < (parse_float(value) or 0) <= 1):
            raise UserError(f"{name} is an option of oomwatch plan: put it before the --")
        flag = canonical(name) if name.startswith("--") else ""
        if flag in SWITCHES and flag not in TAKE_FALSE and value.lower() in ("true", "false"):
            raise UserError(f"{name} takes no value, so vLLM refuses {value!r}. Give the flag alone, or leave it out")


def with_version(launch: Launch, given: str | None, notes: list[str], remote: bool) -> Launch:
    version = next((text for text in (given, launch.version) if parse_version(text)), None)
    if version is None and not remote:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version("vllm")
    if parse_version(version) is None:
        version = format_version(releases.LAST_V0 if launch.engine == "V0" else NEWEST)
        notes.append(f"Planned for vLLM {version}. The budget's rules differ between versions: give --vllm-version.")
    notes += filter(None, [releases.newer_than_known(version)])
    return replace(launch, version=version)


def read_draft(launch: Launch) -> ModelShape | None:
    model = effective_mapping(launch, "--speculative-config").get("model") or effective(launch, "--speculative-model")
    if not isinstance(model, str) or model.strip("[]") in ("ngram", "suffix", launch.model):
        return None
    return read_model(model, Launch())[0]


def _own_gpu(launch: Launch) -> tuple[GpuState | None, int | None]:
    """The one with the least free memory among those that vLLM would take, and how many it would see."""
    from oomwatch.sources.nvml.once import read_gpus

    try:
        gpus = read_gpus()
    except UserError as error:
        if effective(launch, "--kv-cache-memory-bytes") or effective(launch, "--num-gpu-blocks-override"):
            return None, None
        raise UserError(f"no GPU to plan for ({error}); give --gpu-memory, such as 24GiB or A10") from None
    visible = launch.env.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        gpus = [gpu for name in names for gpu in gpus if name == str(gpu.gpu) or (gpu.uuid or "").startswith(name)]
    readable = [gpu for gpu in gpus[: gpu_count(launch)] if gpu.total_bytes]
    if not readable:
        raise UserError("none of the GPUs that the command would use can be read; give --gpu-memory")
    gpu = min(readable, key=lambda gpu: (gpu.total_bytes or 0) - (gpu.used_bytes or 0))
    # The planned server isn't running yet, so whatever is there is a neighbour.
    return replace(gpu, other_bytes=gpu.used_bytes, vllm_bytes=None, unattributed_bytes=None), len(gpus)
