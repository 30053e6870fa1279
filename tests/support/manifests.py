"""Made-up manifests in the shapes that vLLM's users write."""

import copy
from collections.abc import Iterable

import yaml

from oomwatch.manifests.documents import read_documents
from oomwatch.manifests.injection import Options, inject

IMAGE = "vllm/vllm-openai:v0.19.0"
GPU = {"resources": {"limits": {"nvidia.com/gpu": 1, "memory": "24Gi"}}}
SERVER = {"name": "server", "image": IMAGE, "args": ["Qwen/Qwen3-8B"], **GPU}
STANDARD = {"annotations": {"serving.kserve.io/deploymentMode": "Standard"}}


def pod(*containers, **spec):
    return {"metadata": {"labels": {"app": "llm"}}, "spec": {"containers": list(containers or [SERVER]), **spec}}


def made(api_version, kind, spec, name="llm", **metadata):
    return copy.deepcopy(
        {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}
    )


def deployment(*containers, kind="Deployment", metadata=None, **spec):
    own = {"selector": {"matchLabels": {"app": "llm"}}, "template": pod(*containers, **spec)}
    return made("apps/v1", kind, own, **metadata or {})


def leader_worker_set(leader, worker):
    templates = {"size": 2, "leaderTemplate": pod(leader), "workerTemplate": pod(worker)}
    return made("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", {"leaderWorkerTemplate": templates})


def ray_cluster(head, worker):
    return {
        "headGroupSpec": {"rayStartParams": {}, "template": pod(head)},
        "workerGroupSpecs": [{"groupName": "gpu", "rayStartParams": {}, "template": pod(worker)}],
    }


def inference_service(metadata=STANDARD, **predictor):
    return made("serving.kserve.io/v1beta1", "InferenceService", {"predictor": predictor}, **metadata)


def runtime(container, kind="ServingRuntime", **spec):
    spec = {"containers": [{**container, "name": "kserve-container"}], **spec}
    return made("serving.kserve.io/v1alpha1", kind, spec, name="own")


def llm_service(**spec):
    return made("serving.kserve.io/v1alpha1", "LLMInferenceService", {"model": {"uri": "hf://Qwen/Qwen3-8B"}, **spec})


def documents(*objects):
    return read_documents("in.yaml", yaml.safe_dump_all(objects).encode())


def injected(*objects, **options):
    """The objects that come out, and the notes."""
    text, notes = inject("in.yaml", documents(*objects), Options(**options))
    return list(yaml.safe_load_all(text)), notes


def pod_specs(value):
    """Those with a sidecar, wherever they are."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return []
    is_mapping = isinstance(value, dict)
    own = (
        [value] if is_mapping and any(each["name"] == "oomwatch" for each in value.get("initContainers") or []) else []
    )
    return own + [spec for each in (value.values() if is_mapping else value) for spec in pod_specs(each)]


_JOB = {"template": pod(SERVER | {"command": ["vllm", "run-batch"]}, restartPolicy="Never")}
_RAY = ray_cluster({"name": "head", "image": IMAGE}, {"name": "worker", "image": IMAGE, **GPU})
_MAIN = {"containers": [{"name": "main", **GPU}]}
# Each object, and how many of its pods run vLLM.
EVERY_KIND = {
    "Pod": (made("v1", "Pod", pod()["spec"]), 1),
    **{kind: (deployment(kind=kind), 1) for kind in ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet")},
    "Job": (made("batch/v1", "Job", _JOB), 1),
    "CronJob": (made("batch/v1", "CronJob", {"schedule": "0 * * * *", "jobTemplate": {"spec": _JOB}}), 1),
    "LeaderWorkerSet": (leader_worker_set(SERVER, SERVER | {"args": ["Qwen/Qwen3-8B", "--headless"]}), 2),
    "RayCluster": (made("ray.io/v1", "RayCluster", _RAY), 1),
    "RayService": (made("ray.io/v1", "RayService", {"rayClusterConfig": _RAY}), 1),
    "RayJob": (made("ray.io/v1", "RayJob", {"entrypoint": "python batch.py", "rayClusterSpec": _RAY}), 1),
    "InferenceService with a model": (
        inference_service(model={"modelFormat": {"name": "huggingface"}, "storageUri": "pvc://a"}, workerSpec={}),
        2,
    ),
    "InferenceService with a container": (inference_service(containers=[SERVER | {"name": "kserve-container"}]), 1),
    "LLMInferenceService": (llm_service(worker=_MAIN, prefill={"template": _MAIN}), 3),
}
