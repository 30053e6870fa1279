"""Made-up manifests in the shapes that vLLM's users write."""

import copy

import yaml

from oomwatch.manifests.documents import read_documents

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
