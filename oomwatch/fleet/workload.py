"""The name of what made a pod, as its user wrote it: without the parts that change from one rollout to the next."""

import re
from collections.abc import Mapping

# Kubernetes makes its hashes and random suffixes of these (apimachinery, util/rand).
RANDOM_CHARACTER = "[bcdfghjklmnpqrstvwxz2456789]"
# A controller's label that names its object. KServe makes objects of the kinds after it, so it comes first.
_NAME_LABELS = (
    "serving.kserve.io/inferenceservice",
    "serving.knative.dev/service",
    "leaderworkerset.sigs.k8s.io/name",
    "jobset.sigs.k8s.io/jobset-name",
    "ray.io/originated-from-cr-name",
)
# A CronJob adds the minutes since 1970 to its name. They passed 26 million in 2019, so a date such as 20261229 is none.
_SCHEDULED_MINUTE = r"-(?:2[6-9]|[3-9]\d)\d{6}$"
# A hash is a 32-bit number, with one character for each decimal digit.
_DEPLOYMENT_POD = re.compile(rf"(.+)-{RANDOM_CHARACTER}{{7,10}}-{RANDOM_CHARACTER}{{5}}")


def workload_of(labels: Mapping[str, str], owner_kind: str | None, owner: str | None) -> str | None:
    """Return the workload of a pod with these labels and this controller. A pod that nothing made has none."""
    if labels.get("app.kubernetes.io/part-of") == "llminferenceservice" and "app.kubernetes.io/name" in labels:
        return labels["app.kubernetes.io/name"]
    if named := next(filter(None, map(labels.get, _NAME_LABELS)), None):
        return named
    if not owner or owner_kind == "Node":
        return None
    if owner_kind == "RayCluster":
        # A RayService makes a new cluster at each upgrade. Only its pods have this label.
        suffix = "(?:-raycluster)?" if "ray.io/serve" in labels else "-raycluster"
        return re.sub(rf"{suffix}-{RANDOM_CHARACTER}{{5}}$", "", owner)
    if owner_kind == "ReplicaSet":
        # The second is Argo Rollouts'.
        return owner.removesuffix(f"-{labels.get('pod-template-hash') or labels.get('rollouts-pod-template-hash')}")
    return re.sub(_SCHEDULED_MINUTE, "", owner) if owner_kind == "Job" else owner


def workload_in_name(pod: str | None) -> str | None:
    """Return the Deployment that a pod's name shows. The names of other kinds' pods don't tell where theirs ends."""
    match = _DEPLOYMENT_POD.fullmatch(pod or "")
    return match[1] if match else None
