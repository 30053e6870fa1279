import contextlib
import copy
import json

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from oomwatch.manifests import sidecar
from oomwatch.manifests.documents import read_documents
from oomwatch.manifests.injection import Options, inject
from oomwatch.probe import oomwatch_probe
from oomwatch.records.errors import UserError
from tests.support.manifests import (
    EVERY_KIND,
    GPU,
    SERVER,
    deployment,
    inference_service,
    injected,
    llm_service,
    made,
    pod_specs,
    ray_cluster,
    runtime,
)

ROUTER = deployment({"name": "router", "image": "lmcache/lmstack-router"}, metadata={"name": "router"})
VLLM_FORMAT = {"modelFormat": {"name": "vLLM"}}


def run(text, **options):
    return inject("in.yaml", read_documents("in.yaml", text.encode()), Options(**options))


def named(items, name):
    [found] = [each for each in items if each["name"] == name]
    return found


def variables(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def watcher(spec):
    return named(spec["initContainers"], "oomwatch")


def only_spec(*objects, **options):
    [spec] = pod_specs(injected(*objects, **options)[0])
    return spec


def accounts(objects):
    return [one["name"] for each in objects if each["kind"] == "RoleBinding" for one in each["subjects"]]


@pytest.mark.parametrize("probe", [False, True])
@pytest.mark.parametrize("name", EVERY_KIND)
def test_each_kind_gets_its_sidecars_once(name, probe):
    own, count = EVERY_KIND[name]
    text, notes = run(yaml.safe_dump(own), probe=probe, events=True)
    specs = pod_specs(yaml.safe_load_all(text))
    assert len(specs) == count == sum(note.startswith("added") for note in notes)
    for spec in specs:
        assert [each["name"] for each in spec["initContainers"]] == ["oomwatch", "oomwatch-probe"][: 1 + probe]
        assert spec["shareProcessNamespace"] is True
    again, notes = run(text, probe=probe, events=True)
    assert again == text
    assert sum(note.endswith("it already has the sidecar") for note in notes) == count


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_other_documents_and_a_changed_ones_heading_stay_as_they_were(end):
    before = "---\n# Source: a.yaml\nkind:   ConfigMap  # odd\ndata: {a: 'on', b: 0755}\n---\n\n".replace("\n", end)
    own = f"--- # note\n# Source: b.yaml\n{yaml.safe_dump(deployment())}".replace("\n", end)
    after = f"---\n{yaml.safe_dump(ROUTER, default_flow_style=True)}# the end".replace("\n", end)
    text, notes = run(before + own + after, image="a/b:1")
    assert text.startswith(before) and text.endswith(after)
    assert f"---{end}# note{end}# Source: b.yaml{end}apiVersion" in text
    assert text.count("\n") == text.count(end)
    assert notes[:2] == [
        "added the sidecar to Deployment llm: container server, new account oomwatch-deployment-llm",
        "skipped Deployment router: no container runs vLLM",
    ]


def test_the_pod_only_gains():
    own = deployment({"name": "proxy", "image": "envoy"}, SERVER, initContainers=[{"name": "fetch", "image": "a"}])
    changed = injected(own)[0][-1]
    template = changed["spec"]["template"]
    assert variables(template["spec"]["initContainers"].pop())["OOMWATCH_KUBERNETES_CONTAINER"] == "server"
    assert template["metadata"]["labels"].pop("oomwatch") == "sidecar"
    for key in ("volumes", "shareProcessNamespace", "serviceAccountName", "serviceAccount"):
        del template["spec"][key]
    assert changed == own


def test_an_anchor_that_a_selector_and_two_pods_share_changes_only_in_vllms_pod():
    text = """
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    metadata: {name: llm, labels: &labels {app: llm}}
    spec:
      leaderWorkerTemplate:
        leaderTemplate: {metadata: {labels: *labels}, spec: &spec {volumes: [], containers: [{name: a, image: a}]}}
        workerTemplate:
          metadata: {labels: *labels}
          spec: {<<: *spec, containers: [{name: "on", image: vllm/vllm-openai}]}
    """
    own = list(yaml.safe_load_all(run(text)[0]))[-1]
    leader, worker = own["spec"]["leaderWorkerTemplate"].values()
    assert own["metadata"]["labels"] == leader["metadata"]["labels"] == {"app": "llm"}
    assert (len(leader["spec"]["volumes"]), len(worker["spec"]["volumes"])) == (0, 2)
    assert variables(watcher(worker["spec"]))["OOMWATCH_KUBERNETES_CONTAINER"] == "on"


def test_json_becomes_yaml_only_if_it_changes():
    assert run(json.dumps(ROUTER))[0] == json.dumps(ROUTER)
    objects = list(yaml.safe_load_all(run(json.dumps(ROUTER) + json.dumps(deployment()))[0]))
    assert objects == injected(ROUTER, deployment())[0]


def test_in_a_list_the_account_comes_between_the_namespace_and_the_pod():
    items = [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "a"}}, EVERY_KIND["Pod"][0]]
    [changed], _ = injected({"apiVersion": "v1", "kind": "List", "items": items})
    assert [each["kind"] for each in changed["items"]] == ["Namespace", "ServiceAccount", "Role", "RoleBinding", "Pod"]


def skipping_pod():
    own = deployment()
    own["spec"]["template"]["metadata"]["labels"]["oomwatch"] = "skip"
    return own


@pytest.mark.parametrize(
    ("own", "options", "reason"),
    [
        (deployment(metadata={"labels": {"oomwatch": "skip"}}), {}, "labelled oomwatch=skip"),
        (skipping_pod(), {}, "labelled oomwatch=skip"),
        (deployment(), {"skipped": ["llm"]}, "--skip names it"),
        (deployment(SERVER | {"command": ["oomwatch", "run", "--", "vllm", "serve"]}), {}, "`oomwatch run` already"),
        (ROUTER | {"metadata": {"annotations": {"oomwatch-container": "x"}}}, {}, "names x, but there is no such"),
        (deployment() | {"apiVersion": "serving.knative.dev/v1", "kind": "Service"}, {}, "doesn't know the kind"),
        (runtime(SERVER, "ClusterServingRuntime"), {}, "Inject the InferenceServices"),
        (
            inference_service({"annotations": {"serving.kserve.io/deploymentMode": "Knative"}}, model=VLLM_FORMAT),
            {},
            "the mode Knative",
        ),
        ({"kind": "A", "spec": {"containers": [SERVER]}}, {}, "of no apiVersion"),
    ],
)
def test_a_skipped_pod_is_unchanged_and_the_reason_is_given(own, options, reason):
    text, notes = run(yaml.safe_dump(own), **options)
    assert text == yaml.safe_dump(own)
    assert notes[0].startswith("skipped") and reason in notes[0]


def test_a_container_can_be_named_and_a_name_that_matches_nothing_is_reported():
    own = deployment({"name": "app", "image": "own"})
    assert (
        injected(own)[1][-1] == "warning: found no pod that runs vLLM. If one does, name its container with --container"
    )
    objects, notes = injected(own, containers=["app", "ap"], skipped=["lm"])
    assert len(pod_specs(objects)) == 1
    assert notes[1:3] == [
        "warning: --container ap matches no container",
        "warning: --skip lm matches no object with a pod",
    ]


@pytest.mark.parametrize(("host_pid", "shares"), [(True, None), (False, True)])
def test_processes_are_shared_unless_the_pod_has_the_hosts(host_pid, shares):
    assert only_spec(deployment(hostPID=host_pid)).get("shareProcessNamespace") is shares


@pytest.mark.parametrize(
    ("container", "spec", "port", "vllm_port"),
    [
        ({}, {}, 9877, None),
        ({"ports": [{"containerPort": 9877}]}, {}, 9878, None),
        ({}, {"hostNetwork": True}, 9877, 8000),
        ({"args": ["m", "--port=8010"]}, {"hostNetwork": True}, 9887, 8010),
        ({"args": ["m", "--port=$(PORT)"]}, {"hostNetwork": True}, 9877, None),
        ({"args": ["m", "--port=$(P)"], "env": [{"name": "P", "value": "8001"}]}, {"hostNetwork": True}, 9878, 8001),
        ({"args": ["m", "--headless"]}, {"hostNetwork": True}, 9877, None),
        ({"command": ["sh", "-c", "ray start --block"], "args": []}, {"hostNetwork": True}, 9877, None),
        (
            {"command": ["sh", "-c"], "args": ["vllm serve m || vllm serve --headless"]},
            {"hostNetwork": True},
            9877,
            None,
        ),
        ({"image": "kserve/huggingfaceserver", "args": []}, {}, 9877, 8080),
    ],
)
def test_the_sidecars_port_is_free_and_vllms_is_given_only_where_it_is_needed(container, spec, port, vllm_port):
    added = watcher(only_spec(deployment(SERVER | container, **spec)))
    assert added["ports"] == [{"name": "oomwatch", "containerPort": port}]
    assert variables(added).get("OOMWATCH_LISTEN", "0.0.0.0:9877") == f"0.0.0.0:{port}"
    assert variables(added).get("OOMWATCH_VLLM_URL") == (vllm_port and f"http://127.0.0.1:{vllm_port}")


def test_of_two_servers_the_first_is_watched():
    objects, notes = injected(deployment(SERVER | {"args": ["m", "--port", "81"]}, SERVER | {"name": "second"}))
    assert variables(watcher(pod_specs(objects)[0]))["OOMWATCH_VLLM_URL"] == "http://127.0.0.1:81"
    assert "second is unwatched" in notes[1]


@pytest.mark.parametrize(("source", "mounted"), [({"emptyDir": {}}, True), ({"hostPath": {"path": "/dev/shm"}}, False)])
def test_only_the_pods_own_shared_memory_is_mounted(source, mounted):
    mount = {"name": "shm", "mountPath": "/dev/shm"}
    spec = only_spec(deployment(SERVER | {"volumeMounts": [mount]}, volumes=[{"name": "shm", **source}]))
    assert (mount | {"readOnly": True} in watcher(spec)["volumeMounts"]) == mounted


def test_a_label_that_the_selector_holds_stays():
    own = deployment()
    own["spec"]["selector"]["matchLabels"] = own["spec"]["template"]["metadata"]["labels"] = {"oomwatch": "yes"}
    objects, notes = injected(own)
    assert objects[-1]["spec"]["template"]["metadata"]["labels"] == {"oomwatch": "yes"}
    assert "the PodMonitor won't find this pod" in notes[1]


DEFAULT_ACCOUNT = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
LONG = "a" * 60


@pytest.mark.parametrize(
    ("objects", "options", "expected"),
    [
        ([deployment(serviceAccountName="own")], {}, ["own"]),
        ([deployment(serviceAccount="own")], {}, ["own"]),
        ([deployment()], {"keep_account": True}, ["default"]),
        ([deployment(automountServiceAccountToken=True)], {}, ["default"]),
        ([deployment(metadata={"annotations": {"helm.sh/hook": "pre-install"}})], {}, ["default"]),
        ([deployment(), DEFAULT_ACCOUNT], {}, ["default"]),
        ([inference_service(model=VLLM_FORMAT, serviceAccountName="s3", workerSpec={})], {}, ["s3", "default"]),
        ([llm_service()], {}, ["default"]),
        ([llm_service(prefill={})], {}, ["llm-kserve", "default"]),
        ([llm_service(worker={}, prefill={"worker": {}})], {}, ["llm-kserve-mn", "llm-kserve-mn-prefill"]),
        ([llm_service(worker={}, template={"serviceAccountName": "own"})], {}, ["own"]),
    ],
)
def test_the_account_that_the_pod_keeps_is_bound(objects, options, expected):
    changed, notes = injected(*objects, **options)
    assert accounts(changed) == expected
    assert len(changed) == len(objects) + 2
    assert not any(spec.get("serviceAccountName", "").startswith("oomwatch") for spec in pod_specs(changed))
    assert any("every pod with the account `default`" in note for note in notes) == ("default" in expected)


def test_no_two_workloads_share_an_rbac_object_and_each_is_in_its_workloads_namespace():
    names = [("Deployment", LONG + "1", "a"), ("Deployment", LONG + "2", "a"), ("StatefulSet", LONG + "1", "a")]
    names += [("Deployment", LONG + "1", "b")]
    own = [deployment(kind=kind, metadata={"name": name, "namespace": space}) for kind, name, space in names]
    objects, _ = injected(*own)
    assert len({(each["kind"], each["metadata"]["name"], each["metadata"]["namespace"]) for each in objects}) == 16
    account, _, binding, workload = objects[-4:]
    name = workload["spec"]["template"]["spec"]["serviceAccountName"]
    assert binding["subjects"] == [{"kind": "ServiceAccount", "name": name, "namespace": "b"}]
    assert (account["metadata"]["name"], account["automountServiceAccountToken"]) == (name, False)
    assert len(name) == 50


@pytest.mark.parametrize("keep", [False, True])
def test_only_the_pod_of_rays_autoscaler_mounts_its_token(keep):
    cluster = ray_cluster(SERVER, SERVER) | {"enableInTreeAutoscaling": True}
    objects, _ = injected(made("ray.io/v1", "RayCluster", cluster), keep_account=keep)
    assert accounts(objects) == ["oomwatch-raycluster-llm", "default"][: 1 + keep]
    assert [spec.get("automountServiceAccountToken") for spec in pod_specs(objects)] == [True, None]


def test_events_need_their_option():
    for events in (False, True):
        objects, _ = injected(deployment(), events=events)
        assert any("create" in rule["verbs"] for rule in objects[1]["rules"]) == events
        assert ("OOMWATCH_KUBERNETES_EVENTS" in variables(watcher(pod_specs(objects)[0]))) == events


FROM_MAP = {"valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ([], [("PYTHONPATH", "/opt/oomwatch-probe:$(PYTHONPATH)")]),
        ([{"name": "PYTHONPATH"}], [("PYTHONPATH", "/opt/oomwatch-probe")]),
        (
            [{"name": "PYTHONPATH", "value": "/app"}, {"name": "VLLM_PLUGINS", "value": "a"}],
            [("PYTHONPATH", "/opt/oomwatch-probe:/app"), ("VLLM_PLUGINS", f"a,{oomwatch_probe.NAME}")],
        ),
        (
            [{"name": "PYTHONPATH", **FROM_MAP}],
            [("OWN_PYTHONPATH", None), ("PYTHONPATH", "/opt/oomwatch-probe:$(OWN_PYTHONPATH)")],
        ),
    ],
)
def test_the_probe_adds_to_vllms_own_variables(own, expected):
    spec = only_spec(deployment({"name": "proxy", "image": "envoy"}, SERVER | {"env": own}), probe=True)
    proxy, vllm = spec["containers"]
    found = variables(vllm)
    assert found.pop(oomwatch_probe.SOCKET_VARIABLE) == variables(watcher(spec))[oomwatch_probe.SOCKET_VARIABLE]
    assert (list(found.items()), proxy) == (expected, {"name": "proxy", "image": "envoy"})


def test_the_probe_can_be_added_later():
    once, _ = injected(deployment(), image="own:1")
    assert injected(*once, probe=True)[0] == injected(deployment(), image="own:1", probe=True)[0]


def test_a_predictors_probe_goes_into_its_model_and_keeps_the_runtimes_path():
    base = runtime(SERVER | {"env": [{"name": "PYTHONPATH", "value": "/app"}]})
    objects, _ = injected(base, inference_service(model={"modelFormat": {"name": "a"}, "runtime": "own"}), probe=True)
    predictor = objects[-1]["spec"]["predictor"]
    assert variables(predictor["model"])["PYTHONPATH"] == f"{sidecar.PROBE_FOLDER}:/app"
    assert (objects[0], predictor["labels"]) == (base, {"oomwatch": "sidecar"})
    assert "containers" not in predictor


def test_a_ray_job_names_its_workload():
    own = made("ray.io/v1", "RayJob", {"rayClusterSpec": ray_cluster({"name": "a", "image": "ray"}, SERVER | GPU)})
    assert variables(watcher(only_spec(own)))["OOMWATCH_WORKLOAD"] == "llm"


def test_null_lists_are_filled_and_other_shapes_are_refused():
    assert len(only_spec(deployment(volumes=None, initContainers=None))["volumes"]) == 2
    with pytest.raises(UserError, match=r"^in.yaml, line 1, Deployment llm: `volumes` must be a list$"):
        injected(deployment(volumes={"name": "a"}))


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_an_object_of_any_shape_is_refused_or_done_in_one_pass(data):
    own = copy.deepcopy(data.draw(st.sampled_from([each for each, _ in EVERY_KIND.values()])))
    holder, key = data.draw(st.sampled_from(list(places(own))))
    holder[key] = data.draw(st.sampled_from([None, "", 1, [], {}, [None], [{}], {"name": []}]))
    with contextlib.suppress(UserError):
        text, _ = run(json.dumps(own), probe=True)
        assert run(text, probe=True)[0] == text
