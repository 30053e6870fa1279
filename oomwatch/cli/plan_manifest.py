"""Gathers what `plan` works from in a Kubernetes manifest."""

import os
from contextlib import suppress
from dataclasses import replace

import click

from oomwatch.cli.plan_input import Inputs, checked, estimated_inputs
from oomwatch.engine.cards import gpu_from_text
from oomwatch.engine.command import container_command, parse_command, version_of_image
from oomwatch.engine.containers import expand_variables, is_kserve_server
from oomwatch.engine.docker_limits import DEFAULT_SHM_BYTES
from oomwatch.engine.flags import parse_int
from oomwatch.engine.logs.pod_description import parse_quantity
from oomwatch.engine.redaction import memory_env, redact_argv
from oomwatch.engine.shell import expand_known
from oomwatch.manifests.documents import MAX_BYTES, Document, read_documents
from oomwatch.manifests.pods import Container, Pod, find_pods
from oomwatch.manifests.values import at, is_true, mapping_at, text_at
from oomwatch.memory.host import Host
from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.units import listing
from oomwatch.sources.vllm_config import with_config_file

# The labels by which NVIDIA's feature discovery, and GKE, name a node's card.
_CARD_LABELS = ("nvidia.com/gpu.product", "cloud.google.com/gke-accelerator")


def read_manifest(words: list[str]) -> list[Document] | None:
    """Return None where the words are a command, a model's folder or vLLM's own config."""
    name = words[0] if len(words) == 1 else ""
    if name != "-" and (not os.path.exists(name) or os.path.isdir(name)):
        return None
    try:
        with click.open_file(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}") from None
    is_config = os.path.isfile(name) and b"kind" not in data.replace(b"\0", b"")
    return None if is_config else read_documents("standard input" if name == "-" else name, data)


def gather_manifest(
    documents: list[Document], workload: str | None, gpu: GpuState | None, version: str | None, folder: str | None
) -> Inputs:
    pod, container = _choose(find_pods(documents), workload)
    launch, notes = _launch(pod, container, documents)
    visible = parse_int(container.limits.get("nvidia.com/gpu"))
    inputs = estimated_inputs(launch, gpu or _card(pod), version, notes, True, folder, visible)
    return replace(inputs, host=_host(pod, container))


def _choose(pods: list[Pod], workload: str | None) -> tuple[Pod, Container]:
    """The pods of a replica have the same plan, so the first stands for those of its object."""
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


def _launch(pod: Pod, container: Container, documents: list[Document]) -> tuple[Launch, list[str]]:
    size = text_at(pod.owner, "spec", "leaderWorkerTemplate", "size") or "1"
    env = {"LWS_GROUP_SIZE": size, "LWS_WORKER_INDEX": "0"} if pod.kind == "LeaderWorkerSet" else {}
    for name, value in container.env.items():
        env[name] = expand_variables(value, env)
    words = [expand_known(expand_variables(word, env), env) for word in container.argv]
    is_kserve = is_kserve_server(container.image, container.command, container.args)
    launch = None if is_kserve else parse_command(redact_argv(words))
    if launch is None or not (launch.model or launch.flags):
        raise UserError(f"{pod.title} doesn't hold vLLM's command line. Give the command itself, after --")
    notes = [f"Planned for {pod.title}."]
    if not launch.flags_complete and "--config" not in launch.flags:
        notes.append("The command takes flags from a variable that the manifest doesn't set. They were left out.")
    launch.env, launch.version = memory_env(env) | launch.env, version_of_image(container.image)
    launch.container = container_command(container.command, container.args)
    if path := launch.flags.get("--config"):
        launch = with_config_file(launch, _mounted_text(path, container, documents))
    return checked(launch), notes


def _mounted_text(path: str, container: Container, documents: list[Document]) -> str:
    mounts = [volume for place, volume in container.volumes.items() if f"{path}/".startswith(f"{place.rstrip('/')}/")]
    names = {text_at(volume, "configMap", "name") for volume in mounts}
    for each in (each for document in documents for each in document.objects):
        text = text_at(each, "data", os.path.basename(path))
        if text and each["kind"] == "ConfigMap" and text_at(each, "metadata", "name") in names:
            return text
    raise UserError(f"vLLM reads its flags from {path[:200]}, and no ConfigMap in the manifest holds that file")


def _card(pod: Pod) -> GpuState:
    for label in _CARD_LABELS:
        with suppress(UserError):
            return gpu_from_text(text_at(pod.template.spec, "nodeSelector", label))
    raise UserError(f"the nodeSelector of {pod.title} names no known card; give --gpu-memory, such as 24GiB or A10")


def _host(pod: Pod, container: Container) -> Host:
    template = pod.template
    ram = parse_quantity(container.limits.get("memory") or at(template.spec, "resources", "limits", "memory")) or None
    if volume := next((each for place, each in container.volumes.items() if place.rstrip("/") == "/dev/shm"), None):
        return Host(ram, parse_quantity(mapping_at(volume, "emptyDir").get("sizeLimit")) or None)
    # KubeRay and KServe mount a /dev/shm of their own.
    unknown = template.is_ray_node or template.merged is not None or is_true(template.spec.get("hostIPC"))
    return Host(ram, None if unknown else DEFAULT_SHM_BYTES)
