"""Adds the sidecar and the probe to one pod."""

import functools

from oomwatch.engine.containers import is_kserve_server, local_port
from oomwatch.engine.processes import DEFAULT_PORT
from oomwatch.manifests import sidecar
from oomwatch.manifests.pods import Pod
from oomwatch.manifests.sidecar import variable
from oomwatch.manifests.values import Mapping, editable, is_true, mappings_at, text_at

# The names of these objects' pods don't tell which object made them.
_NAMELESS_OWNERS = ("RayJob", "RayService")
_PORT_RANGE = 10_000


def own_container(pod: Pod, name: str) -> Mapping | None:
    """Return one of oomwatch's containers, if the pod has it."""
    spec = pod.template.spec
    containers = mappings_at(spec, "initContainers") + mappings_at(spec, "containers")
    return next((each for each in containers if each.get("name") == name), None)


def add_sidecar(pod: Pod, image: str, events: bool) -> list[str]:
    """Change the pod, and return what the user must know."""
    vllm, spec, cautions = pod.containers[0], _editable_spec(pod), list(pod.template.cautions)
    on_host, program = is_true(spec.get("hostNetwork")), (vllm.image, vllm.command, vllm.args)
    vllm_port = None if pod.template.follows_leader else local_port(*program, vllm.variables)
    port = _free_port(pod, vllm_port if on_host else None)
    added = sidecar.container(image, variable("OOMWATCH_KUBERNETES_CONTAINER", vllm.name), port)
    # The daemon finds the server among the processes, unless there are several or it has another name.
    if vllm_port and (on_host or len(pod.containers) > 1 or is_kserve_server(*program)):
        added["env"].append(variable("OOMWATCH_VLLM_URL", f"http://127.0.0.1:{vllm_port}"))
    if pod.kind in _NAMELESS_OWNERS:
        added["env"].append(variable("OOMWATCH_WORKLOAD", pod.name))
    if events:
        added["env"].append(sidecar.events_variable())
    added["volumeMounts"] += _shared_memory(pod)
    # Last, so that it reserves nothing while other init containers download a model.
    editable(spec, "initContainers", list).append(added)
    editable(spec, "volumes", list).extend(sidecar.volumes())
    # With hostPID the sidecar already sees vLLM, and Kubernetes refuses the two together.
    if not is_true(spec.get("hostPID")):
        spec["shareProcessNamespace"] = True
    if len(pod.containers) > 1:
        cautions.append(f"a pod has one sidecar, so {', '.join(each.name for each in pod.containers[1:])} is unwatched")
    if on_host:
        cautions.append(f"with hostNetwork, the sidecar takes the node's port {port}, so no other pod can have it")
    if not _add_label(pod):
        cautions.append("the PodMonitor won't find this pod, which can't take the label oomwatch=sidecar")
    return cautions


def add_probe(pod: Pod, watcher: Mapping) -> None:
    """`watcher` is the pod's sidecar."""
    spec, vllm, known = _editable_spec(pod), _editable_vllm(pod), pod.containers[0].env
    editable(spec, "initContainers", list).append(sidecar.probe_copier(text_at(watcher, "image")))
    editable(spec, "volumes", list).extend(sidecar.probe_volumes())
    for container in (watcher, vllm):
        for key, items in sidecar.probe_settings(in_vllm=container is vllm).items():
            editable(container, key, list).extend(items)
    path = _take_variable(vllm, "PYTHONPATH", known)
    # An empty entry would put the working folder on the path.
    path = sidecar.INHERITED_PYTHONPATH if path is None else path
    _set_variable(vllm, "PYTHONPATH", ":".join(filter(None, [sidecar.PROBE_FOLDER, path])))
    # vLLM loads every plugin, unless this names some.
    if (plugins := _take_variable(vllm, "VLLM_PLUGINS", known)) is not None:
        _set_variable(vllm, "VLLM_PLUGINS", ",".join(filter(None, [plugins, sidecar.PROBE_PLUGIN])))


def _take_variable(container: Mapping, name: str, known: dict[str, str]) -> str | None:
    """Return a text that has the variable's value. One from elsewhere gets a new name, for the text to refer to."""
    for entry in reversed(mappings_at(container, "env")):
        if entry.get("name") == name and entry.get("valueFrom"):
            entry["name"] = f"OWN_{name}"
            container["env"].insert(container["env"].index(entry) + 1, variable(name, ""))
            return f"$(OWN_{name})"
    return known.get(name)


def _set_variable(container: Mapping, name: str, value: str) -> None:
    """The variable keeps its place, because later ones may refer to it."""
    for entry in reversed(mappings_at(container, "env")):
        if entry.get("name") == name:
            entry["value"] = value
            return
    container["env"].append(variable(name, value))


def _editable_at(holder: Mapping, path: tuple[str, ...]) -> Mapping:
    return functools.reduce(lambda value, key: editable(value, key, dict), path, holder)


def _editable_spec(pod: Pod) -> Mapping:
    template = pod.template
    spec = _editable_at(template.holder, template.spec_path)
    # A preset's container may be left out of the object, but a schema wants one in every pod's spec.
    if template.merged and template.overlay is None:
        template.overlay = {"name": template.merged[0]["name"]}
        editable(spec, "containers", list).insert(0, template.overlay)
    return spec


def _editable_vllm(pod: Pod) -> Mapping:
    template = pod.template
    found = next(each for each in template.containers if text_at(each, "name") == pod.containers[0].name)
    return template.overlay if template.overlay and found is template.containers[0] else found


def _add_label(pod: Pod) -> bool:
    """A value that is already there stays: a selector may hold it, and a selector can't change."""
    if (path := pod.template.metadata_path) is None:
        return False
    return bool(_editable_at(pod.template.holder, (*path, "labels")).setdefault(sidecar.LABEL, "sidecar") == "sidecar")


def _free_port(pod: Pod, vllm_port: int | None) -> int:
    """Servers on one node's network already differ in their ports, so their sidecars differ by as much."""
    containers = pod.template.containers + mappings_at(pod.template.spec, "initContainers")
    taken = {text_at(each, "containerPort") for container in containers for each in mappings_at(container, "ports")}
    port = sidecar.PORT + ((vllm_port or DEFAULT_PORT) - DEFAULT_PORT) % _PORT_RANGE
    while str(port) in taken:
        port += 1
    return port


def _shared_memory(pod: Pod) -> list[Mapping]:
    """A read-only mount of vLLM's /dev/shm, where that is a volume of the pod's own. It shows how full that is."""
    own = [text_at(each, "name") for each in mappings_at(pod.template.spec, "volumes") if "emptyDir" in each]
    volume = text_at(pod.containers[0].volumes.get("/dev/shm"), "name")
    return [{"name": volume, "mountPath": "/dev/shm", "readOnly": True}] if volume and volume in own else []
