"""What `oomwatch inject` prints, given to a real API server, and under real Helm."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.custom_resources import definitions
from tests.support.deploy_tools import ROOT, TOOLS, tool_env
from tests.support.manifests import EVERY_KIND, IMAGE, SERVER, deployment, injected, made, pod_specs, runtime

pytestmark = pytest.mark.deploy

CHART = Path(__file__).with_name("stack")
STRICTLY = ("--validate=strict", "--warnings-as-errors")
# As docs/kubernetes.md gives them.
POST_RENDERER = {3: ["oomwatch", "--post-renderer-args", "inject"], 4: ["oomwatch"]}


def namespace(api_server, name, level="baseline"):
    """With the account that a controller would make."""
    labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
    objects = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}},
    ]
    api_server.kubectl("create", objects=objects)
    return ("--namespace", name)


def pod_of(spec, name):
    """KServe lays its objects over a runtime or a preset, which supplies the container."""
    spec = {key: value for key, value in spec.items() if key not in ("model", "labels", "workerSpec")}
    model = {"name": "kserve-container"}
    spec["containers"] = [{"image": IMAGE} | each for each in spec.get("containers", [model])]
    return made("v1", "Pod", spec, name=name)


def may(api_server, where, account, *request):
    user = f"system:serviceaccount:{where[1]}:{account}"
    return api_server.attempt("auth", "can-i", *request, *where, "--as", user).stdout.strip() == "yes"


@pytest.fixture(scope="module")
def custom_resources(api_server):
    objects = definitions(api_server)
    api_server.kubectl("create", objects=objects)
    api_server.kubectl("wait", "--for=condition=Established", "crd", "--all")


def test_each_kind_and_its_pods_are_admitted_under_the_baseline_level(api_server, custom_resources):
    where = namespace(api_server, "every-kind")
    own = [
        each | {"metadata": each["metadata"] | {"name": f"llm-{n}"}} for n, (each, _) in enumerate(EVERY_KIND.values())
    ]
    objects, _ = injected(*own, probe=True, events=True)
    api_server.kubectl("create", *where, *STRICTLY, objects=objects)
    pods = [pod_of(spec, f"pod-{n}") for n, spec in enumerate(pod_specs(objects))]
    assert len(pods) == sum(count for _, count in EVERY_KIND.values())
    api_server.kubectl("create", *where, *STRICTLY, "--dry-run=server", objects=pods)
    assert may(api_server, where, "oomwatch-deployment-llm-1", "create", "events")


def test_a_runtime_really_cant_hold_the_sidecar(api_server, custom_resources):
    [spec] = pod_specs(injected(deployment())[0])
    own = runtime(
        SERVER, **{key: spec[key] for key in ("initContainers", "shareProcessNamespace", "serviceAccountName")}
    )
    refusal = api_server.attempt("create", *STRICTLY, "--dry-run=server", objects=[own]).stderr
    assert refusal.count("unknown field") == 3


def test_values_mean_to_kubernetes_what_they_meant(api_server):
    where = namespace(api_server, "values")
    text = """
    apiVersion: v1
    kind: Pod
    metadata: {name: llm, annotations: {a: 2024-01-01, b: =, c: "1e3", d: 1:30, e: 'y', f: "0o7"}}
    spec:
      enableServiceLinks: off
      terminationGracePeriodSeconds: 1e2
      containers: [{name: "n", image: vllm/vllm-openai, stdin: y}]
      volumes: [{name: a, configMap: {name: a, defaultMode: 0755}}, {name: b, configMap: {name: a, defaultMode: 0o644}}]
    """
    command = [sys.executable, "-m", "oomwatch", "inject", "--keep-account"]
    changed = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    before, after = (
        json.loads(api_server.kubectl("create", *where, "--dry-run=server", "--output=json", objects=each))
        for each in (text, changed.rpartition("---")[2])
    )
    assert after["metadata"]["annotations"] == before["metadata"]["annotations"]
    for key in ("enableServiceLinks", "terminationGracePeriodSeconds"):
        assert after["spec"][key] == before["spec"][key]
    assert after["spec"]["containers"][0]["stdin"] is True
    assert [each["configMap"]["defaultMode"] for each in after["spec"]["volumes"][:2]] == [0o755, 0o644]


def test_applying_the_original_again_removes_the_sidecar_and_its_account(api_server):
    where = namespace(api_server, "undone")
    api_server.kubectl("apply", *where, objects=injected(deployment())[0])
    api_server.kubectl("apply", *where, objects=[deployment()])
    spec = api_server.get("deployment", "llm", *where)["spec"]["template"]["spec"]
    assert not {"initContainers", "shareProcessNamespace", "serviceAccountName", "volumes"} & spec.keys()


@pytest.fixture(params=POST_RENDERER)
def helm(request, tmp_path):
    env = tool_env() | {"HOME": str(tmp_path), "OOMWATCH_IMAGE": "registry/oomwatch:1"}
    env |= {f"HELM_{name}_HOME": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"

    def run(*arguments, injecting=True):
        renderer = ["--post-renderer", *POST_RENDERER[request.param]] if injecting else []
        command = [TOOLS / f"conda-helm{request.param}/bin/helm", *arguments, *renderer]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout

    if request.param == 4:
        run("plugin", "install", ROOT / "deploy/kubernetes/helm", injecting=False)
    run.version = request.param
    return run


def test_helm_renders_the_stack_with_sidecars_on_its_engines_only(helm):
    def deployments(text):
        return {each["metadata"]["name"]: each for each in yaml.safe_load_all(text) if each["kind"] == "Deployment"}

    before = deployments(helm("template", "a", CHART, injecting=False))
    after = deployments(helm("template", "a", CHART))
    changed = {name for name in after if after[name] != before[name]}
    assert changed == {f"a-{model}-deployment-vllm" for model in ("chat", "private", "prefill")}
    assert [spec["initContainers"][0]["image"] for spec in pod_specs(after)] == ["registry/oomwatch:1"] * 3


def test_two_releases_share_a_namespace_and_one_outlives_the_other(api_server, helm):
    """The chart's own hostPID is beyond the baseline level."""
    where = namespace(api_server, f"helm-{helm.version}", "privileged")
    cluster = [
        *where,
        "--kube-apiserver",
        f"https://127.0.0.1:{api_server.port}",
        "--kube-token",
        api_server.admin_token,
    ]
    cluster += ["--kube-ca-file", api_server.folder / "ca.crt", "--kubeconfig", api_server.folder / "kubeconfig"]
    for release in "ab":
        helm("install", release, CHART, *cluster)
    helm("uninstall", "a", *cluster, injecting=False)
    specs = pod_specs(api_server.get("deployments", *where))
    assert len(specs) == 3
    api_server.kubectl(
        "create", *where, "--dry-run=server", objects=[pod_of(each, f"p{n}") for n, each in enumerate(specs)]
    )
    assert all(may(api_server, where, each["serviceAccountName"], "get", "pods", "--subresource=log") for each in specs)
    assert not may(api_server, where, "default", "get", "pods")
