"""The sidecar, the probe and their permissions. `inject` and the Kustomize components are both made from these."""

from oomwatch.manifests.values import Mapping

NAME, PORT, DEFAULT_IMAGE = "oomwatch", 9877, "oomwatch:local"
# The PodMonitor selects pods by it. With the value `skip`, the user keeps the sidecar out.
LABEL = "oomwatch"
PROBE_NAME, PROBE_FOLDER, PROBE_PLUGIN = "oomwatch-probe", "/opt/oomwatch-probe", "oomwatch_probe"
# Kubernetes fills in the value from `envFrom`. Without one the text stays, and Python skips it.
INHERITED_PYTHONPATH = "$(PYTHONPATH)"

_USER = 65532
_SOCKET_FOLDER = "/run/oomwatch"
# A pod is unready while any container is down or fails a probe. So there is no probe, and the shell stays.
# One stream, so that no summary lands between the pieces of a long incident line.
_SCRIPT = """\
trap 'kill $! 2>/dev/null; wait; exit 0' TERM
while true; do
  oomwatch watch 2>&1 & wait $!
  sleep 5 & wait $!
done
"""


def variable(name: str, value: str) -> Mapping:
    return {"name": name, "value": value}


def pod_field(name: str, path: str) -> Mapping:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def container(image: str, watched: Mapping, port: int = PORT) -> Mapping:
    """Return the sidecar. `watched` is the variable that names vLLM's container."""
    return {
        "name": NAME,
        "image": image,
        # A native sidecar: it starts before vLLM, stops after it, and lets a Job complete.
        "restartPolicy": "Always",
        "command": ["sh", "-c", _SCRIPT],
        # The user's settings.
        "envFrom": [{source: {"name": NAME, "optional": True}} for source in ("configMapRef", "secretRef")],
        "env": [
            pod_field("OOMWATCH_POD", "metadata.name"),
            watched,
            # NVML without claiming a GPU.
            variable("NVIDIA_VISIBLE_DEVICES", "all"),
            variable("NVIDIA_DRIVER_CAPABILITIES", "utility"),
            pod_field("OOMWATCH_NODE", "spec.nodeName"),
            pod_field("OOMWATCH_POD_IP", "status.podIP"),
            *([] if port == PORT else [variable("OOMWATCH_LISTEN", f"0.0.0.0:{port}")]),
        ],
        "ports": [{"name": NAME, "containerPort": port}],
        **_confinement(),
        "volumeMounts": [
            _mount("oomwatch-data", "/var/lib/oomwatch"),
            _mount("oomwatch-account", "/var/run/secrets/kubernetes.io/serviceaccount", read_only=True),
        ],
    }


def volumes() -> list[Mapping]:
    # The token is a volume of the sidecar's own, so the pod needn't mount one in every container.
    account = [
        {"serviceAccountToken": {"path": "token", "expirationSeconds": 3600}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
    ]
    # No sizeLimit: passing one evicts the whole pod. oomwatch's retention bounds the size.
    return [{"name": "oomwatch-data", "emptyDir": {}}, {"name": "oomwatch-account", "projected": {"sources": account}}]


def probe_copier(image: str) -> Mapping:
    return {
        "name": PROBE_NAME,
        "image": image,
        # A failed init container would keep vLLM from starting.
        "command": ["sh", "-c", f"oomwatch install-probe {PROBE_FOLDER} || true"],
        **_confinement(),
        "volumeMounts": [_mount(PROBE_NAME, PROBE_FOLDER)],
    }


def probe_volumes() -> list[Mapping]:
    """Two, so that the sidecar can't write where vLLM imports from."""
    return [{"name": name, "emptyDir": {}} for name in (PROBE_NAME, "oomwatch-socket")]


def probe_settings(in_vllm: bool) -> dict[str, list[Mapping]]:
    """Return what the probe adds to vLLM's container or to the sidecar, but for PYTHONPATH."""
    plugin = [_mount(PROBE_NAME, PROBE_FOLDER, read_only=True)] if in_vllm else []
    return {
        "env": [variable("OOMWATCH_PROBE_SOCKET", f"{_SOCKET_FOLDER}/probe.sock")],
        "volumeMounts": [*plugin, _mount("oomwatch-socket", _SOCKET_FOLDER, read_only=in_vllm)],
    }


def events_variable() -> Mapping:
    return variable("OOMWATCH_KUBERNETES_EVENTS", "true")


def events_rule() -> Mapping:
    return _rule(["events"], "create")


def service_account(metadata: Mapping) -> Mapping:
    return {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata, "automountServiceAccountToken": False}


def role_and_binding(metadata: Mapping, accounts: list[str], events: bool = False) -> list[Mapping]:
    """Most pods have no fixed name, so the Role covers all of the namespace."""
    group = "rbac.authorization.k8s.io"
    # vLLM's arguments, limit, last termination and log. The events tell a probe's kill from any other.
    rules = [_rule(["pods", "pods/log"], "get"), _rule(["events"], "list"), *([events_rule()] if events else [])]
    # A subject without a namespace is in the binding's, wherever that is applied.
    namespace = {"namespace": metadata["namespace"]} if "namespace" in metadata else {}
    return [
        {"apiVersion": f"{group}/v1", "kind": "Role", "metadata": metadata, "rules": rules},
        {
            "apiVersion": f"{group}/v1",
            "kind": "RoleBinding",
            "metadata": metadata,
            "roleRef": {"apiGroup": group, "kind": "Role", "name": metadata["name"]},
            "subjects": [{"kind": "ServiceAccount", "name": name, **namespace} for name in accounts],
        },
    ]


def _rule(resources: list[str], verb: str) -> Mapping:
    return {"apiGroups": [""], "resources": resources, "verbs": [verb]}


def _mount(name: str, path: str, read_only: bool = False) -> Mapping:
    return {"name": name, "mountPath": path, **({"readOnly": True} if read_only else {})}


def _confinement() -> Mapping:
    return {
        # Equal, so that a Guaranteed pod stays Guaranteed.
        "resources": {key: {"cpu": "250m", "memory": "256Mi"} for key in ("requests", "limits")},
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "readOnlyRootFilesystem": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
