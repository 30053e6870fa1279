"""Where each kind of object keeps its pods."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from oomwatch.engine.containers import is_ray_application
from oomwatch.manifests.values import Mapping, at, is_true, mapping_at, mappings_at, text_at


@dataclass(slots=True)
class Template:
    """One pod, as an object describes it."""

    # Which of the object's pods it is, such as "leader". Empty if there is only one.
    role: str
    # The part of the object that has the pod's spec, and its labels and annotations, at these paths.
    holder: Mapping
    spec_path: tuple[str, ...] = ("spec",)
    metadata_path: tuple[str, ...] | None = ("metadata",)
    # Where a controller lays the object over a runtime: the containers that result, and the runtime's volumes.
    merged: list[Mapping] | None = None
    merged_volumes: list[Mapping] = field(default_factory=list)
    # The part of the object that becomes the first of those containers.
    overlay: Mapping | None = None
    # The container in which the object says that vLLM runs, whatever its command.
    vllm_container: str | None = None
    # The first container is a node of a Ray cluster.
    is_ray_node: bool = False
    # It runs vLLM if the object's first pod does.
    follows_leader: bool = False
    # The variables that a controller sets in its containers.
    variables: dict[str, str] = field(default_factory=dict)
    # The account that a controller gives the pod. It must stay.
    account: str | None = None
    # The pod's own containers call the Kubernetes API.
    uses_token: bool = False
    # Why no sidecar can go here, and what the user must know if one does.
    obstacle: str | None = None
    cautions: list[str] = field(default_factory=list)

    @property
    def spec(self) -> Mapping:
        return mapping_at(self.holder, *self.spec_path)

    @property
    def metadata(self) -> Mapping:
        return {} if self.metadata_path is None else mapping_at(self.holder, *self.metadata_path)

    @property
    def containers(self) -> list[Mapping]:
        return mappings_at(self.spec, "containers") if self.merged is None else self.merged


_TEMPLATE = {"": "spec.template"}
# By API group and kind: each pod's role, and the path of its template.
_TEMPLATES = {
    ("", "Pod"): {"": ""},
    ("", "ReplicationController"): _TEMPLATE,
    ("apps", "Deployment"): _TEMPLATE,
    ("apps", "StatefulSet"): _TEMPLATE,
    ("apps", "DaemonSet"): _TEMPLATE,
    ("apps", "ReplicaSet"): _TEMPLATE,
    ("batch", "Job"): _TEMPLATE,
    ("batch", "CronJob"): {"": "spec.jobTemplate.spec.template"},
    ("argoproj.io", "Rollout"): _TEMPLATE,
    ("apps.openshift.io", "DeploymentConfig"): _TEMPLATE,
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): {
        "leader": "spec.leaderWorkerTemplate.leaderTemplate",
        "worker": "spec.leaderWorkerTemplate.workerTemplate",
    },
}
_RAY_CLUSTERS = {"RayCluster": "spec", "RayService": "spec.rayClusterConfig", "RayJob": "spec.rayClusterSpec"}
_VISIBLE = "NVIDIA_VISIBLE_DEVICES"


def group_of(owner: Mapping) -> str:
    return text_at(owner, "apiVersion").rpartition("/")[0]


def own_account(spec: Mapping) -> str:
    """Return the account that a pod names, or nothing. `serviceAccount` is the older spelling."""
    return text_at(spec, "serviceAccountName") or text_at(spec, "serviceAccount")


def has_gpu(container: Mapping) -> bool:
    """Whether it claims an accelerator: as a vendor's resource, through a claim, or from NVIDIA's runtime."""
    resources = mapping_at(container, "resources")
    amounts = mapping_at(resources, "requests") | mapping_at(resources, "limits")
    devices = ("gpu", "mig-", "tpu", "gaudi", "neuron")
    visible = [each.get("value") for each in mappings_at(container, "env") if each.get("name") == _VISIBLE]
    return (
        any(amount != "0" and any(device in name for device in devices) for name, amount in amounts.items())
        or bool(resources.get("claims"))
        or any(value not in ("", "none", "void") for value in visible)
    )


def templates_of(owner: Mapping) -> list[Template]:
    """Return the pods of an object that isn't KServe's."""
    group, kind = group_of(owner), text_at(owner, "kind")
    if paths := _TEMPLATES.get((group, kind)):
        templates = [each for role, path in paths.items() for each in _template(role, _follow(owner, path))]
        if kind == "LeaderWorkerSet":
            for template in templates:
                template.variables["LWS_GROUP_SIZE"] = text_at(owner, "spec", "leaderWorkerTemplate", "size") or "1"
        return templates
    if group == "ray.io" and kind in _RAY_CLUSTERS:
        return list(_ray_templates(owner, _follow(owner, _RAY_CLUSTERS[kind])))
    obstacle = f"inject doesn't know the kind {kind} of {text_at(owner, 'apiVersion') or 'no apiVersion'}"
    return [Template("", spec, (), None, obstacle=obstacle) for spec in _pod_specs(owner.get("spec"))]


def _follow(owner: Mapping, path: str) -> Mapping:
    return mapping_at(owner, *filter(None, path.split(".")))


def _template(role: str, holder: Mapping) -> Iterator[Template]:
    if mapping_at(holder, "spec"):
        yield Template(role, holder)


def _ray_templates(owner: Mapping, cluster: Mapping) -> Iterator[Template]:
    """Ray starts vLLM's workers itself, in the first container of any pod that has a GPU."""
    application = " ".join(text_at(owner, "spec", key) for key in ("serveConfigV2", "entrypoint", "runtimeEnvYAML"))
    groups = [("head", mapping_at(cluster, "headGroupSpec"))]
    groups += [(f"group {text_at(each, 'groupName')}", each) for each in mappings_at(cluster, "workerGroupSpecs")]
    for role, group in groups:
        for template in _template(role, mapping_at(group, "template")):
            # The autoscaler runs in the head's pod. KubeRay gives its rights to whichever account that names.
            template.uses_token = role == "head" and is_true(at(cluster, "enableInTreeAutoscaling"))
            template.is_ray_node = True
            for first in template.containers[:1]:
                if has_gpu(first) and is_ray_application(application):
                    template.vllm_container = text_at(first, "name")
            yield template


def _pod_specs(value: Any) -> Iterator[Mapping]:
    if mappings_at(value, "containers"):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _pod_specs(each)
