"""Write the files of the Kustomize components that come from the sidecar's definition."""

from pathlib import Path

from oomwatch.manifests import sidecar
from oomwatch.manifests.values import Mapping, to_yaml

FOLDER = Path(__file__).resolve().parent / "kubernetes"
HEADER = "# Generated from oomwatch/manifests/sidecar.py by `python deploy/write_components.py`.\n"


def generated_files() -> dict[Path, str]:
    metadata = {"name": sidecar.NAME}
    rule = {"op": "add", "path": "/rules/-", "value": sidecar.events_rule()}
    files = {
        "sidecar/sidecar.yaml": [_sidecar()],
        "sidecar/rbac.yaml": [sidecar.service_account(metadata), *sidecar.role_and_binding(metadata, [sidecar.NAME])],
        "probe/probe.yaml": [_probe()],
        "events/variable.yaml": [_patch({"initContainers": [metadata | {"env": [sidecar.events_variable()]}]})],
        "events/rule.yaml": [[rule]],
    }
    return {FOLDER / name: HEADER + "---\n".join(map(to_yaml, values)) for name, values in files.items()}


def _patch(spec: Mapping, **template: Mapping) -> Mapping:
    pod = {"template": {**template, "spec": spec}}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "any"}, "spec": pod}


def _sidecar() -> Mapping:
    # The kustomization fills the annotation in, and an overlay may patch it.
    watched = sidecar.pod_field("OOMWATCH_KUBERNETES_CONTAINER", "metadata.annotations['oomwatch-container']")
    container = sidecar.container(sidecar.DEFAULT_IMAGE, watched)
    container["envFrom"].insert(0, {"configMapRef": {"name": "oomwatch-defaults"}})
    # `serviceAccount` yields to a `serviceAccountName`, so a pod that has an identity keeps it.
    spec = {"shareProcessNamespace": True, "serviceAccount": sidecar.NAME}
    metadata = {"labels": {sidecar.LABEL: "sidecar"}, "annotations": {"oomwatch-container": "vllm"}}
    return _patch(spec | {"initContainers": [container], "volumes": sidecar.volumes()}, metadata=metadata)


def _probe() -> Mapping:
    vllm = {"name": "first-container", **sidecar.probe_settings(in_vllm=True)}
    # The kustomization checks that the merge has left it without a value.
    vllm["env"].insert(0, {"name": "PYTHONPATH"})
    watcher = {"name": sidecar.NAME, **sidecar.probe_settings(in_vllm=False)}
    added = [sidecar.probe_copier(sidecar.DEFAULT_IMAGE), watcher]
    return _patch({"initContainers": added, "containers": [vllm], "volumes": sidecar.probe_volumes()})


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
