"""Gathers what `plan` works from in a Kubernetes manifest."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from oomwatch.cli.manifest_input import read_manifest_file
from oomwatch.cli.plan_input import Inputs, checked, estimated_inputs
from oomwatch.engine import releases
from oomwatch.engine.cards import gpu_from_text
from oomwatch.engine.command import container_command, parse_container, version_of_image
from oomwatch.engine.container_variables import server_words
from oomwatch.engine.containers import is_kserve_server
from oomwatch.engine.docker_limits import DEFAULT_SHM_BYTES
from oomwatch.engine.flag_table import LIFETIMES
from oomwatch.engine.flags import canonical, parse_int
from oomwatch.engine.logs.pod_description import parse_quantity
from oomwatch.engine.placement import CLUSTER_FLAGS, EXECUTOR, gpu_count
from oomwatch.engine.redaction import memory_env
from oomwatch.engine.version import NEWEST, parse_version
from oomwatch.manifests import kserve
from oomwatch.manifests.documents import Document, read_documents
from oomwatch.manifests.pods import Container, Pod, find_pods
from oomwatch.manifests.values import at, is_true, mapping_at, text_at, words_at
from oomwatch.memory.host import Host
from oomwatch.memory.setup import UnusedNodes
from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.units import listing
from oomwatch.sources.vllm_config import with_config_file

# The labels by which NVIDIA's feature discovery, and GKE, name a node's card.
_CARD_LABELS = ("nvidia.com/gpu.product", "cloud.google.com/gke-accelerator")
# GKE's names that don't tell the card as NVIDIA's do. From its list of GPU types.
_GKE_CARDS = {"nvidia-tesla-a100": "A100-40GB", "nvidia-tesla-v100": "V100-16GB", "nvidia-h100-mega-80gb": "H100"}
# A config of vLLM may have the word `kind` too, but not as one of its keys.
_MANIFEST = re.compile(rb"""^["']?kind["']?\s*:|\bapiVersion["']?\s*:""", re.MULTILINE)
# These flags don't change a plan, whatever their value.
_NO_MEMORY = re.compile(r".*-(keys?|token|addr|address|host|port|rank|name)(?<!lora-rank)")


def read_manifest(words: list[str]) -> list[Document] | None:
    """Return None where the words are a command, a model's folder or vLLM's own config."""
    if len(words) > 1 and (words[0] == "-" or words[0].endswith((".yaml", ".yml", ".json"))):
        raise UserError(
            f"give one file, and put the options before it, as in: oomwatch plan [OPTIONS] {words[0][:200]}"
        )
    name = words[0] if len(words) == 1 else ""
    if name != "-" and (not os.path.exists(name) or os.path.isdir(name)):
        return None
    shown, data = read_manifest_file(name)
    is_config = os.path.isfile(name) and not _MANIFEST.search(data.replace(b"\0", b""))
    return None if is_config else read_documents(shown, data)


def gather_manifest(
    documents: list[Document], workload: str | None, gpu: GpuState | None, version: str | None, folder: str | None
) -> Inputs:
    pods = find_pods(documents)
    pod, container = _choose(pods, workload)
    launch, notes = _launch(pod, container)
    if launch.model == kserve.MODEL_FOLDER:
        folder = folder or kserve.hub_model(pod.owner)
    if "$" in (launch.model or "") and not folder:
        raise UserError(f"the manifest doesn't tell which model {launch.model!s:.80} is. Give --model-dir")
    visible = parse_int(container.limits.get("nvidia.com/gpu"))
    unused_nodes = _unused_nodes(pod, container, launch) if gpu_count(launch) > (visible or math.inf) else None
    if unused_nodes and (parse_version(version or launch.version) or NEWEST) in releases.FALLS_BACK_TO_RAY:
        launch.resolved[EXECUTOR], visible = "ray", None
    elif gpu_count(launch) == visible:
        # A fix may ask for more GPUs than the pod has now.
        visible = None
    if any(each.owner is pod.owner and each is not pod and each.containers for each in pods):
        notes.append("If its other pods have the same flags, make a fix's change there too.")
    inputs = estimated_inputs(launch, gpu or _card(pod, container), version, notes, True, folder, visible, unused_nodes)
    return replace(inputs, host=_host(pod, container))


def _choose(pods: list[Pod], workload: str | None) -> tuple[Pod, Container]:
    """The pods of a replica have the same plan, so the first stands for those of its object."""
    # A runtime is only a part of the services that use it.
    pods = [pod for pod in pods if pod.containers and pod.kind not in kserve.RUNTIMES] or pods
    servers: dict[str, tuple[Pod, Container]] = {}
    for pod in pods:
        prefill = ["prefill"] * pod.template.role.startswith("prefill")
        for container in pod.containers:
            parts = [pod.namespace, pod.name, *prefill, *[container.name] * (len(pod.containers) > 1)]
            servers.setdefault("/".join(filter(None, parts)), (pod, container))
    if not servers:
        raise UserError("no pod in the manifest runs vLLM")
    names = [name for name in servers if workload is None or f"/{name}".endswith(f"/{workload}")]
    if len(names) != 1 and workload not in servers:
        choices = listing([repr(name[:130]) for name in list(servers)[:20]])
        raise UserError(f"say with --workload which server to plan. The manifest has {choices}")
    return servers[workload if workload in servers else names[0]]


def _launch(pod: Pod, container: Container) -> tuple[Launch, list[str]]:
    words = next(filter(None, (server_words(each, container.variables) for each in _commands(container))), [])
    launch = None if is_kserve_server(container.image, container.command, container.args) else parse_container(words)
    if launch and (path := launch.flags.get("--config")):
        if path not in container.files:
            raise UserError(f"vLLM reads its flags from {path[:200]}, and no ConfigMap in the manifest holds that file")
        launch = with_config_file(launch, container.files[path])
    if launch is None or not launch.model:
        runtime = "Add its runtime to the input, or give" if pod.kind == "InferenceService" else "Give"
        raise UserError(
            f"{pod.title} doesn't hold vLLM's command line with a model. {runtime} the command itself, after --"
        )
    _refuse_unknown_values(pod, container, launch)
    notes = [f"Planned for {pod.title}."]
    if not launch.flags_complete:
        notes.append("The command takes flags from a variable that the manifest doesn't set. They were left out.")
    elif lost := _lost_flags(container, launch):
        notes.append(f"vLLM doesn't get {listing(lost)}: a shell passes on only what is in the command's own line.")
    known = {name: value for name, value in container.variables.values.items() if value is not None}
    launch.env, launch.version = memory_env(known) | launch.env, version_of_image(container.image)
    # KServe puts a service's args after those of its runtime.
    own = pod.template.overlay if words_at(pod.template.overlay, "args") else None
    command, args = (words_at(own, "command"), words_at(own, "args")) if own else (container.command, container.args)
    launch.container = container_command(command, args)
    return checked(launch), notes


def _commands(container: Container) -> Iterator[list[str]]:
    """Yield its own command, then each script file that is one of its words, with the words after that."""
    yield (argv := container.argv)
    for index, word in enumerate(argv):
        if " " not in word and (script := container.scripts.get(os.path.basename(word))):
            yield ["sh", "-c", script, *argv[index:]]


def _refuse_unknown_values(pod: Pod, container: Container, launch: Launch) -> None:
    """A plan without them would be that of another command. A variable that nothing sets is most likely empty."""
    variables, text = container.variables, "\n".join([*container.argv, *container.scripts.values()])
    taken = {launch.model, *launch.flags.values()}
    loose = [word for word in launch.argv or [] if word.startswith("$") and word not in taken]
    values = [value for flag, value in launch.flags.items() if flag in LIFETIMES and not _NO_MEMORY.fullmatch(flag)]
    for word in [*(value for value in values if value.startswith("$") and "/" not in value), *loose]:
        name = "".join(re.findall(r"\w+", word)[:1])
        is_set = name in variables.values or not variables.complete or re.search(rf"\b{name}\+?=", text)
        if variables.values.get(name) is not None and "-c" not in container.argv and not container.scripts:
            raise UserError(f"no shell replaces {word[:80]} in {pod.title}. Write it as $({name[:80]})")
        if is_set or word not in loose:
            raise UserError(
                f"plan can't tell the value of {word[:80]} in {pod.title}. Add the ConfigMap that sets it to the"
                " input, or write the value in"
            )


def _lost_flags(container: Container, launch: Launch) -> list[str]:
    """Return the flags that stand after a script, or on a line of their own without a backslash before it."""
    written = re.findall(r"(?<!\\)\n[ \t]*(--[\w-]+)", "\n".join(container.argv))
    return sorted({canonical(flag) for flag in written} & LIFETIMES.keys() - {"--model", *launch.flags})


def _unused_nodes(pod: Pod, container: Container, launch: Launch) -> UnusedNodes | None:
    """Return what joins a replica's pods, where it has several and no flag spreads the ranks over them."""
    template = pod.template
    has_others = template.is_ray_node or template.variables.get("LWS_GROUP_SIZE", "1") != "1"
    if not has_others or {EXECUTOR, *CLUSTER_FLAGS} & launch.flags.keys():
        return None
    # vLLM's own multi-node-serving.sh takes --ray_cluster_size.
    return "ray" if template.is_ray_node or re.search(r"\bray(\b|_)", " ".join(container.argv)) else "plain"


def _card(pod: Pod, container: Container) -> GpuState:
    selector = mapping_at(pod.template.spec, "nodeSelector")
    if any(re.search("/mig-|gpu-partition-size|gpumem", name) for name in [*container.limits, *selector]):
        raise UserError(f"{pod.title} gets only a part of a card; give that part's size as --gpu-memory")
    for label in _CARD_LABELS:
        with suppress(UserError):
            return gpu_from_text(_GKE_CARDS.get(name := text_at(selector, label), name))
    raise UserError(f"the nodeSelector of {pod.title} names no known card; give --gpu-memory, such as 24GiB or A10")


def _host(pod: Pod, container: Container) -> Host:
    template = pod.template
    ram = parse_quantity(container.limits.get("memory") or at(template.spec, "resources", "limits", "memory")) or None
    if volume := container.volumes.get("/dev/shm"):
        return Host(ram, parse_quantity(mapping_at(volume, "emptyDir").get("sizeLimit")) or None)
    # KubeRay and KServe mount a /dev/shm of their own.
    unknown = template.is_ray_node or template.merged is not None or is_true(template.spec.get("hostIPC"))
    return Host(ram, None if unknown else DEFAULT_SHM_BYTES)
