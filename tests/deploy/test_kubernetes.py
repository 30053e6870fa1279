import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.daemon import clean_env, eventually
from tests.support.deploy_tools import ROOT, TOOLS, attempt, kustomize, run, the
from tests.support.deployed_log import LOADING
from tests.support.kubernetes import CONTAINER, NAMESPACE, POD, FakeCluster
from tests.support.manifests import SERVER, deployment, injected, pod_specs
from tests.support.played_probe import STRICT_UMASK, check_probe_connects, shared_folder

pytestmark = pytest.mark.deploy

EXAMPLE = ROOT / "deploy/kubernetes/example"
VARIANTS = {"plain": [], "same-user": ["same-user"], "token": ["monitoring", "token"], "events": ["events"]}
RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"},
    "handler": "nvidia",
}
CHECK_OPERATOR_OBJECTS = """
import * as kinds from "@kubernetes-models/prometheus-operator/monitoring.coreos.com/v1";
import { readFileSync } from "node:fs";
for (const object of JSON.parse(readFileSync(0, "utf8"))) new kinds[object.kind](object).validate();
"""


def original_deployment():
    return the("Deployment", yaml.safe_load_all((EXAMPLE / "vllm.yaml").read_text()))


def overlay(folder, namespace, components=(), deployments=None, **settings):
    """What a user writes: their own manifests, and the components."""
    shutil.copytree(ROOT / "deploy/kubernetes", folder / "oomwatch")
    own = [yaml.safe_load((EXAMPLE / "namespace.yaml").read_text()), *(deployments or [original_deployment()])]
    (folder / "own.yaml").write_text(yaml.safe_dump_all(own))
    paths = [f"oomwatch/{name}" for name in ("sidecar", *components)]
    kustomization = {"namespace": namespace, "resources": ["own.yaml"], "components": paths, **settings}
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    return kustomize(folder)


def pod_spec(objects):
    return the("Deployment", objects)["spec"]["template"]["spec"]


def sidecar_in(spec):
    return next(container for container in spec["initContainers"] if container["name"] == "oomwatch")


def is_operators(one):
    return one["apiVersion"].startswith("monitoring.coreos.com")


def apply(api_server, objects):
    """Apply them, and return the Pod that their Deployment would make."""
    built_in = [one for one in objects if not is_operators(one)]
    api_server.kubectl("apply", "--validate=strict", "--warnings-as-errors", objects=[RUNTIME_CLASS, *built_in])
    metadata = the("Deployment", objects)["metadata"]
    template = api_server.get("deployment", metadata["name"], "-n", metadata["namespace"])["spec"]["template"]
    template["metadata"] |= {"name": POD, "namespace": metadata["namespace"]}
    return {"apiVersion": "v1", "kind": "Pod", **template}


def check_operator_objects(objects):
    given = json.dumps([one for one in objects if is_operators(one)])
    return attempt("node", "--input-type=module", "--eval", CHECK_OPERATOR_OBJECTS, input=given, cwd=TOOLS / "node")


def test_the_example_is_admitted_under_the_baseline_level_which_is_really_enforced(api_server):
    pod = apply(api_server, kustomize(EXAMPLE))
    admitted = json.loads(api_server.kubectl("create", "--dry-run=server", "--output=json", objects=[pod]))
    assert admitted["spec"]["serviceAccountName"] == "oomwatch"
    assert admitted["spec"]["containers"][0]["volumeMounts"] == [{"name": "shm", "mountPath": "/dev/shm"}]
    sidecar_in(pod["spec"])["securityContext"]["capabilities"]["add"] = ["SYS_PTRACE"]
    assert 'violates PodSecurity "baseline' in api_server.attempt("create", "--dry-run=server", objects=[pod]).stderr


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_is_admitted_and_leaves_vllms_container_unchanged(api_server, tmp_path, variant):
    objects = overlay(tmp_path, variant, VARIANTS[variant], namePrefix="team-")
    pod = apply(api_server, objects)
    api_server.kubectl("create", "--dry-run=server", objects=[pod])
    assert pod_spec(objects)["containers"] == pod_spec([original_deployment()])["containers"]
    sidecar = sidecar_in(pod["spec"])
    assert sidecar["restartPolicy"] == "Always"
    assert not [key for key in sidecar if key.endswith("Probe")]
    assert sidecar["resources"]["requests"] == sidecar["resources"]["limits"]
    assert sidecar["resources"]["limits"].keys() == {"cpu", "memory"}
    security = sidecar["securityContext"]
    assert (security["runAsUser"] == 0) == ("capabilities" not in security) == (variant == "same-user")


def test_the_probe_is_admitted_and_only_adds_to_the_first_container(api_server, tmp_path):
    own = original_deployment()
    before = pod_spec([own])
    variables = [{"name": "HOME", "value": "/models"}, {"name": "HF_HOME", "value": "$(HOME)/hub"}]
    before["containers"][0] |= {"name": "server", "env": variables, "envFrom": [{"configMapRef": {"name": "own"}}]}
    before["containers"].append({"name": "proxy", "image": "proxy"})
    before["initContainers"] = [{"name": "download", "image": "download"}]
    images = [{"name": "oomwatch", "newName": "registry/oomwatch", "newTag": "1"}]
    objects = overlay(tmp_path, "probed", ["probe", "token", "same-user"], [own], images=images)
    assert list(yaml.safe_load_all(run("kubectl", "kustomize", tmp_path))) == objects
    pod = apply(api_server, objects)
    api_server.kubectl("create", "--dry-run=server", objects=[pod])
    assert pod["metadata"]["annotations"] == {"oomwatch-container": "server"}

    after = pod_spec(objects)
    vllm = after["containers"][0]
    vllm["env"] = [one for one in vllm["env"] if one["name"] not in ("PYTHONPATH", "OOMWATCH_PROBE_SOCKET")]
    vllm["volumeMounts"] = [mount for mount in vllm["volumeMounts"] if not mount.get("readOnly")]
    assert after["containers"] == before["containers"]
    [copier] = [one for one in after["initContainers"] if one["name"] not in ("oomwatch", "download")]
    assert copier["image"] == sidecar_in(after)["image"] == "registry/oomwatch:1"
    assert copier["resources"]["requests"] == copier["resources"]["limits"]
    assert subprocess.run(copier["command"], executable=shutil.which("sh"), env={"PATH": tmp_path}).returncode == 0


@pytest.mark.parametrize("source", [{"value": "/app"}, {"valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}])
def test_the_probe_stops_the_build_instead_of_replacing_a_pythonpath(tmp_path, source):
    own = original_deployment()
    pod_spec([own])["containers"][0]["env"] = [{"name": "HOME", "value": "/"}, {"name": "PYTHONPATH", **source}]
    with pytest.raises(AssertionError, match="set-your-PYTHONPATH-with-envFrom"):
        overlay(tmp_path, "refused", ["probe"], [own])


@pytest.mark.parametrize("from_config_map", ["/app", None])
def test_the_probe_that_the_init_container_copies_reaches_the_sidecar(tmp_path, rig, from_config_map):
    """The test plays the kubelet: a volume is a folder, and each container's paths are turned into those folders."""
    spec = pod_spec(overlay(tmp_path, "played", ["probe"]))
    [copier] = [one for one in spec["initContainers"] if one["name"] == "oomwatch-probe"]
    with shared_folder() as volumes:

        def on_host(container, text):
            for mount in container["volumeMounts"]:
                (volumes / mount["name"]).mkdir(exist_ok=True)
                (volumes / mount["name"]).chmod(0o777)
                text = text.replace(mount["mountPath"], str(volumes / mount["name"]))
            return text.replace("$(PYTHONPATH)", from_config_map) if from_config_map else text

        def variables(container):
            return {one["name"]: on_host(container, one["value"]) for one in container["env"] if "value" in one}

        command = [on_host(copier, word) for word in copier["command"]]
        env = {"PATH": f"{Path(sys.executable).parent}:/bin"}
        # A pod that starts again on its node finds the first copy.
        for _ in range(2):
            assert not subprocess.run(command, env=env, umask=STRICT_UMASK, capture_output=True).stderr
        path = check_probe_connects(rig, variables(sidecar_in(spec)), variables(spec["containers"][0]))
    assert ("/app" in path) == bool(from_config_map)
    assert "/" not in path, "an empty entry has put the working folder on the path"


def test_a_deployment_keeps_its_identity_and_names_its_own_container(api_server, tmp_path):
    own = original_deployment()
    own["spec"]["template"]["spec"]["serviceAccountName"] = "model-reader"
    own["spec"]["template"]["spec"]["containers"][0]["name"] = "server"
    pod = apply(api_server, overlay(tmp_path, "own-identity", deployments=[own]))
    assert pod["spec"]["serviceAccountName"] == "model-reader"
    assert pod["metadata"]["annotations"]["oomwatch-container"] == "server"


def test_the_manuals_way_out_leaves_the_pod_as_it_was(api_server, tmp_path):
    objects = overlay(tmp_path, "removed")
    apply(api_server, objects)
    plain = original_deployment()
    plain["metadata"]["namespace"] = "removed"
    spec = apply(api_server, [plain])["spec"]
    assert not {"initContainers", "shareProcessNamespace"} & spec.keys()
    assert spec["serviceAccountName"] == "oomwatch"
    api_server.kubectl("set", "serviceaccount", "deployment/vllm", "default", "-n", "removed")
    assert apply(api_server, [plain])["spec"]["serviceAccountName"] == "default"


def test_a_deployment_can_be_skipped(tmp_path):
    own = original_deployment()
    own["metadata"]["labels"] = {"oomwatch": "skip"}
    assert pod_spec(overlay(tmp_path, "skipped", ["probe", "same-user", "token"], [own])) == pod_spec([own])


def test_the_generated_files_are_those_of_the_sidecars_definition():
    for path, text in runpy.run_path(ROOT / "deploy/write_components.py")["generated_files"]().items():
        assert path.read_text() == text, "run python deploy/write_components.py"


def test_the_components_leave_a_router_and_an_injected_pod_alone_and_drop_no_vllm(tmp_path):
    def named(name, *containers, labels=None, **spec):
        return deployment(
            *containers, metadata={"name": name, "namespace": "mixed", "labels": labels or {"a": "b"}}, **spec
        )

    router = {"name": "router-container", "image": "lmcache/lmstack-router"}
    alone = [named("router", router), injected(named("injected"))[0][-1]]
    covered = [
        named("own-image", {"name": "app", "image": "own"}),
        named("behind-a-router", router, SERVER),
        named("misnamed", SERVER | {"name": "router"}, labels={"oomwatch": "sidecar"}),
        named("host-pid", hostPID=True),
    ]
    objects = overlay(tmp_path, "mixed", ["probe", "token", "same-user", "events"], alone + covered)
    assert all(each in objects for each in alone)
    shares = {
        each["metadata"]["name"]: spec.get("shareProcessNamespace") for each in objects for spec in pod_specs(each)
    }
    assert shares == dict.fromkeys(["injected", "own-image", "behind-a-router", "misnamed"], True) | {"host-pid": None}
    assert "oomwatch-first" not in json.dumps(objects)
    assert the("Role", objects)["rules"][-1]["verbs"] == ["create"]
    assert injected(*objects)[0] == objects


def test_the_operators_objects_fit_its_schema_and_find_the_sidecar(tmp_path):
    objects = overlay(tmp_path, "monitored", VARIANTS["token"])
    result = check_operator_objects(objects)
    assert result.returncode == 0, result.stderr
    monitor, template = the("PodMonitor", objects)["spec"], the("Deployment", objects)["spec"]["template"]
    [endpoint] = monitor["podMetricsEndpoints"]
    assert monitor["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    assert endpoint["port"] == sidecar_in(template["spec"])["ports"][0]["name"]
    assert endpoint["authorization"]["credentials"] == {"name": "oomwatch-token", "key": "token"}
    assert the("PrometheusRule", objects)["spec"] == yaml.safe_load(
        (ROOT / "deploy/prometheus/alerts.yaml").read_text()
    )
    endpoint["interval"] = 15
    assert "interval" in check_operator_objects(objects).stderr


def test_the_sidecars_shell_outlives_oomwatch_and_passes_on_a_stop(tmp_path):
    stand_in = tmp_path / "oomwatch"
    stand_in.write_text(
        """#!/bin/sh
        [ -e crashed ] || { touch crashed; exit 1; }
        trap 'sleep 0.2; touch stopped; exit' TERM
        touch restarted
        while true; do sleep 0.1; done
        """
    )
    stand_in.chmod(0o755)
    env = clean_env()
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    command = [word.replace("sleep 5", "sleep 0.1") for word in sidecar_in(pod_spec(kustomize(EXAMPLE)))["command"]]
    with subprocess.Popen(command, cwd=tmp_path, env=env) as shell:
        try:
            eventually((tmp_path / "restarted").exists, "a second start")
        finally:
            shell.terminate()
    assert shell.returncode == 0
    assert (tmp_path / "stopped").exists()


def test_the_shipped_rbac_lets_the_daemon_diagnose_and_no_more(api_server, tmp_path, rig):
    """The API server is real. It fetches the log from a simulated kubelet, and the test writes the pod's status."""
    objects = overlay(tmp_path, NAMESPACE)
    binding = the("RoleBinding", objects)
    pod = apply(api_server, [one for one in objects if one is not binding])
    kubelet = rig.enter_context(FakeCluster(tmp_path))
    node = {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.port}},
    }
    api_server.kubectl(
        "create", objects=[{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}, "status": node}]
    )
    pod["spec"]["nodeName"] = "node"
    uid = json.loads(api_server.kubectl("create", "--output=json", objects=[pod]))["metadata"]["uid"]

    def publish_status():
        patch = {
            "status": {"containerStatuses": [{"image": "vllm", "imageID": "", "ready": False, **kubelet.status()}]}
        }
        api_server.kubectl(
            "patch", "pod", POD, "-n", NAMESPACE, "--subresource=status", "--type=merge", "-p", json.dumps(patch)
        )

    kubelet.start(ago=60)
    kubelet.write(LOADING)
    publish_status()
    token = api_server.kubectl("create", "token", "oomwatch", "-n", NAMESPACE).strip()
    kubelet.rotate_token(token)
    shutil.copy(api_server.folder / "ca.crt", kubelet.account)
    env = {**kubelet.env, "KUBERNETES_SERVICE_PORT": str(api_server.port)}
    daemon = rig.watch("--kubernetes-container", CONTAINER, "--pod", POD, env=env, log=False)
    assert 'cannot get resource "pods"' in daemon.wait_source("kubernetes", "down")["reason"]

    api_server.kubectl("apply", objects=[binding])
    daemon.wait_source("kubernetes", "up")
    eventually(lambda: daemon.status()["ledger"]["weights_bytes"], "the log to be read")
    assert daemon.status()["launch"]["flags"]["--max-model-len"] == "16384"

    kubelet.metadata["uid"] = uid
    kubelet.record_event("Killing", "Container vllm failed startup probe, will be restarted")
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": "kill", "namespace": NAMESPACE}}
    api_server.kubectl("create", objects=[event | kubelet.events[0]])
    kubelet.end(137)
    kubelet.start()
    publish_status()
    [incident] = daemon.wait_incidents()
    assert incident["cause"] == "not_memory"
    assert "failed startup probe" in json.dumps(incident["evidence"])

    rights = api_server.kubectl("auth", "can-i", "--list", "--no-headers", "-n", NAMESPACE, token=token).splitlines()
    granted = {(line.split()[0], line.split()[-1]) for line in rights if not line.startswith((" ", "selfsubject"))}
    assert granted == {("pods", "[get]"), ("pods/log", "[get]"), ("events", "[list]")}


def test_the_manuals_snippets_do_what_it_says(tmp_path):
    snippets = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text())
    shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "oomwatch")
    shutil.copy(EXAMPLE / "vllm.yaml", tmp_path / "your-vllm.yaml")
    (tmp_path / "kustomization.yaml").write_text("".join(snippets))
    objects = kustomize(tmp_path)
    sidecar = sidecar_in(pod_spec(objects))
    assert sidecar["image"].startswith("REGISTRY/oomwatch:")
    maps = {one["metadata"]["name"]: one.get("data", {}) for one in objects if one["kind"] == "ConfigMap"}
    taken = [maps[source["configMapRef"]["name"]] for source in sidecar["envFrom"] if "configMapRef" in source]
    assert [name for settings in taken for name in settings] == ["OOMWATCH_RETENTION_DAYS"]
    assert [subject["name"] for subject in the("RoleBinding", objects)["subjects"]] == ["YOUR-ACCOUNT"]
