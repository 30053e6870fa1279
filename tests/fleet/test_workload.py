import pytest

from oomwatch.fleet.workload import workload_in_name, workload_of

LWS, KSERVE = "leaderworkerset.sigs.k8s.io/name", "serving.kserve.io/inferenceservice"
LLM_SERVICE = {"app.kubernetes.io/part-of": "llminferenceservice", "app.kubernetes.io/name": "chat"}


@pytest.mark.parametrize(
    ("labels", "kind", "owner", "workload"),
    [
        ({"pod-template-hash": "7d9f8b6c5d"}, "ReplicaSet", "chat-7d9f8b6c5d", "chat"),
        ({"pod-template-hash": "5c6b7", "app.kubernetes.io/name": "chart"}, "ReplicaSet", "chat-8x22b-5c6b7", "chat-8x22b"),
        ({"rollouts-pod-template-hash": "6cf78c66c5"}, "ReplicaSet", "chat-6cf78c66c5", "chat"),
        ({}, "ReplicaSet", "made-by-hand", "made-by-hand"),
        ({"controller-revision-hash": "chat-2-5b8d7"}, "StatefulSet", "chat-2", "chat-2"),
        ({}, "DaemonSet", "chat", "chat"),
        ({}, "Job", "eval", "eval"),
        ({}, "Job", "eval-20261229", "eval-20261229"),
        ({}, "Job", "nightly-29975040", "nightly"),
        ({"jobset.sigs.k8s.io/jobset-name": "eval"}, "Job", "eval-workers-0", "eval"),
        ({LWS: "chat"}, "StatefulSet", "chat", "chat"),
        ({LWS: "chat"}, "StatefulSet", "chat-3", "chat"),
        ({KSERVE: "chat", "pod-template-hash": "7d9f8b6c5d"}, "ReplicaSet", "chat-predictor-worker-7d9f8b6c5d", "chat"),
        ({KSERVE: "chat", "serving.knative.dev/service": "chat-predictor"}, "ReplicaSet", "chat-predictor-00007-deployment-7d9", "chat"),
        ({"serving.knative.dev/service": "chat"}, "ReplicaSet", "chat-00007-deployment-7d9f8b6c5d", "chat"),
        ({**LLM_SERVICE, LWS: "chat-kserve-mn"}, "StatefulSet", "chat-kserve-mn-0", "chat"),
        ({}, "RayCluster", "mixtral-8x22b", "mixtral-8x22b"),
        ({}, "RayCluster", "chat-raycluster-x7k2p", "chat"),
        ({"ray.io/serve": "true"}, "RayCluster", "chat-x7k2p", "chat"),
        ({"ray.io/serve": "false"}, "RayCluster", "chat-raycluster-x7k2p", "chat"),
        ({"ray.io/originated-from-cr-name": "eval"}, "RayCluster", "eval-x7k2p", "eval"),
        ({"app": "chat"}, None, None, None),
        ({}, "Node", "gpu-3", None),
    ],
)  # fmt: skip
def test_the_workload_is_the_object_that_the_user_wrote(labels, kind, owner, workload):
    assert workload_of(labels, kind, owner) == workload


@pytest.mark.parametrize(
    ("pod", "workload"),
    [("chat-7b-7d9f8b6c5d-x7k2p", "chat-7b"), ("chat-0", None), ("chat-0-1", None), ("eval-8x22b-x7k2p", None), (None, None)],
)  # fmt: skip
def test_only_a_deployment_is_told_from_the_pods_name(pod, workload):
    assert workload_in_name(pod) == workload
