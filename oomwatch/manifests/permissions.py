"""The account that an injected pod runs as, and the objects that give it the sidecar's rights."""

import hashlib

from oomwatch.manifests import sidecar
from oomwatch.manifests.kinds import own_account
from oomwatch.manifests.pods import Pod
from oomwatch.manifests.values import Mapping, is_true, mapping_at

# KubeRay cuts a longer name of an account.
_LONGEST_NAME = 50
# Such an object may be applied before the account that is made for it.
_ORDERED = {"helm.sh/hook", "argocd.argoproj.io/hook", "argocd.argoproj.io/sync-wave"}


def name_for(pod: Pod) -> str:
    """Return the name of a workload's RBAC objects. Each has its own, so that Helm releases share none."""
    name = f"oomwatch-{pod.kind.lower()}-{pod.name}".rstrip("-.")
    if len(name) <= _LONGEST_NAME:
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{name[: _LONGEST_NAME - len(digest) - 1].rstrip('-.')}-{digest}"


def settle_account(pod: Pod, keep_default: bool) -> str:
    """Return the pod's account. Where it is safe, a pod without one gets its own, so `default` gains no rights."""
    template, spec = pod.template, pod.template.spec
    if account := template.account or own_account(spec):
        return account
    is_ordered = not _ORDERED.isdisjoint(mapping_at(pod.owner, "metadata", "annotations"))
    if not template.uses_token and (keep_default or is_ordered or is_true(spec.get("automountServiceAccountToken"))):
        return "default"
    if template.uses_token:
        spec.setdefault("automountServiceAccountToken", True)
    # The API server copies one spelling to the other. Only with both does `kubectl apply` remove the account again.
    spec["serviceAccountName"] = spec["serviceAccount"] = name_for(pod)
    return name_for(pod)


def rbac_for(pod: Pod, accounts: list[str], events: bool) -> list[Mapping]:
    """`accounts` are those of all the pods of this pod's object."""
    name = name_for(pod)
    metadata: Mapping = {"name": name, **({"namespace": pod.namespace} if pod.namespace else {})}
    metadata["labels"] = {"app.kubernetes.io/name": sidecar.NAME}
    made = [sidecar.service_account(metadata)] if name in accounts else []
    return made + sidecar.role_and_binding(metadata, list(dict.fromkeys(accounts)), events)
