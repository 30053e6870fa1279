import codecs
import json
from pathlib import Path

import pytest
import yaml

from oomwatch.records.units import GIB, MIB
from tests.cli import test_plan
from tests.support import model_configs as models
from tests.support.manifests import SERVER, deployment, inference_service, leader_worker_set, made, runtime

run, plan = test_plan.run, test_plan.plan
ON_A10 = ("--gpu-memory", "A10")
NEWEST = "vllm/vllm-openai:v0.35.0"
SHM = {"volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]}


def server(*args, gpus=1, memory="64Gi", **more):
    return SERVER | {"args": list(args), "resources": {"limits": {"nvidia.com/gpu": gpus, "memory": memory}}} | more


def saved(*objects):
    Path("app.yaml").write_text(yaml.safe_dump_all(objects))
    return "app.yaml"


@pytest.mark.parametrize(
    "container",
    [
        server("--model", "llama", "--max-model-len", "$(LENGTH)"),
        server("llama", "--max-model-len=$(LENGTH)", command=["vllm", "serve"]),
        server("set -e\nexec vllm serve llama \\\n  --max-model-len ${LENGTH:-99}\n", command=["sh", "-c"]),
    ],
)
def test_a_manifest_gives_the_plan_of_its_command(plan, container):
    container |= {"env": [{"name": "LENGTH", "value": "4096"}]}
    router = deployment({"name": "router", "image": "lmcache/lmstack-router"}, metadata={"name": "router"})
    answer = plan(*ON_A10, saved(router, deployment(container)))
    typed = plan(*ON_A10, "--vllm-version", "0.19.0", "--", "vllm", "serve", "llama", "--max-model-len", "4096")
    assert (answer["fits"], answer["max_model_len"], answer["ledger"]) == (True, 4096, typed["ledger"])


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(yaml.safe_load(text)).encode(),
    ],
)
def test_a_manifest_as_people_save_it(plan, encode):
    clean = plan(*ON_A10, saved(deployment(server("qwen"))))
    Path("other").write_bytes(encode(Path("app.yaml").read_text()))
    assert plan(*ON_A10, "other") == clean


def test_the_printed_args_start(run, plan):
    container = server("--model", "llama", "--port", "$(PORT)")
    result = run(*ON_A10, saved(deployment(container)))
    (line,) = [line for line in result.out.splitlines() if line.lstrip().startswith("args:")]
    pasted = yaml.safe_load(line)
    assert result.status == 1 and pasted["args"][:4] == container["args"]
    assert plan(*ON_A10, saved(deployment(container | pasted)))["fits"]


def test_the_card_comes_from_the_node_selector_and_never_from_this_machine(run, plan):
    chosen = deployment(server("qwen"), nodeSelector={"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"})
    assert "H100" in plan(saved(chosen))["gpu_name"]
    assert "give --gpu-memory" in run(saved(deployment(server("qwen")))).refusal()


def test_several_servers_need_a_choice(run, plan):
    name = saved(
        *(deployment(server(model), metadata={"name": model, "namespace": "a"}) for model in ("qwen", "llama"))
    )
    assert "'a/qwen' and 'a/llama'" in run(*ON_A10, name).refusal()
    assert plan(*ON_A10, "--workload", "llama", name)["launch"]["model"] == "llama"


def test_a_replica_is_one_server_and_each_node_holds_its_share(plan):
    flags = ["qwen", "-pp", "$(LWS_GROUP_SIZE)", "--nnodes", "$(LWS_GROUP_SIZE)", "--kv-offloading-size", "20"]
    replica = leader_worker_set(server(*flags, image=NEWEST), server(*flags, "--headless", image=NEWEST))
    assert plan(*ON_A10, saved(replica))["host"]["least_shm_bytes"] == 10 * GIB


def test_flags_in_a_config_map_are_read(run, plan):
    container = server("--config", "/etc/vllm/a.yaml", volumeMounts=[{"name": "flags", "mountPath": "/etc/vllm"}])
    app = deployment(container, volumes=[{"name": "flags", "configMap": {"name": "llm"}}])
    flags = made("v1", "ConfigMap", None) | {"data": {"a.yaml": "model: qwen\nmax-model-len: 2048\n"}}
    assert plan(*ON_A10, saved(app, flags))["max_model_len"] == 2048
    assert "no ConfigMap" in run(*ON_A10, saved(app)).refusal()


def test_a_model_on_a_volume_needs_a_copy(run, plan):
    name = saved(deployment(server("/mnt/not-here/qwen")))
    assert "--model-dir" in run(*ON_A10, name).refusal()
    assert plan(*ON_A10, "--model-dir", "qwen", name)["fits"]


def test_lmcaches_tag_is_no_version_of_vllm(plan):
    answer = plan(*ON_A10, saved(deployment(server("qwen", image="lmcache/vllm-openai:v0.3.9"))))
    assert answer["launch"]["version"] != "0.3.9"


def test_more_ranks_than_gpus_is_refused(plan):
    answer = plan(*ON_A10, saved(deployment(server("qwen", "-tp", "2"), hostIPC=True)))
    assert answer["fits"] is False and "nvidia.com/gpu" in answer["summary"]


@pytest.mark.parametrize(
    ("spec", "shm"),
    [
        ({}, 64 * MIB),
        ({"hostIPC": True}, None),
        ({"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}]}, None),
        ({"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}]}, 2 * GIB),
    ],
)
def test_the_pods_limits_count(plan, spec, shm):
    container = server("qwen", "--kv-offloading-size", "8", image=NEWEST, **SHM if "volumes" in spec else {})
    answer = plan(*ON_A10, saved(deployment(container, **spec)))
    assert (answer["host"]["ram_limit_bytes"], answer["host"]["shm_limit_bytes"]) == (64 * GIB, shm)
    assert answer["cause"] == ("shared_memory" if shm else None)


def test_what_holds_no_command_is_refused(run):
    assert "no pod in the manifest runs vLLM" in run(*ON_A10, saved(made("v1", "Service", {}))).refusal()
    assert "doesn't hold vLLM's command line" in run(*ON_A10, saved(deployment(server(command=["/go.sh"])))).refusal()
    Path("app.yaml").write_text("kind: Deployment\nspec:\n\ttemplate: {}\n")
    assert "app.yaml, line 3" in run(*ON_A10, "app.yaml").refusal()


def script(text, **more):
    return server(text, command=["sh", "-c"], **more)


def config_map(namespace="", **data):
    return made("v1", "ConfigMap", None, namespace=namespace) | {"data": data}


FROM_MAP = {"envFrom": [{"configMapRef": {"name": "llm"}}]}
FROM_KEY = {"env": [{"name": "N", "valueFrom": {"configMapKeyRef": {"name": "llm", "key": "N"}}}]}


@pytest.mark.parametrize(
    "container",
    [
        server("qwen", "--max-model-len", "$(N)", **FROM_MAP),
        server("qwen", "--max-model-len", "$(N)", **FROM_KEY),
        server(
            "--max-model-len=2048",
            command=["/s/go"],
            volumeMounts=[{"name": "s", "mountPath": "/s/go", "subPath": "go"}],
        ),
    ],
)
def test_values_come_from_the_config_map_of_the_pods_namespace(plan, container):
    app = deployment(container, metadata={"namespace": "a"}, volumes=[{"name": "s", "configMap": {"name": "llm"}}])
    maps = config_map("a", N="2048", go='vllm serve qwen "$@"'), config_map("b", N="99", go="")
    assert plan(*ON_A10, saved(app, *maps))["max_model_len"] == 2048


@pytest.mark.parametrize(
    ("container", "words"),
    [
        (server("qwen", "--quantization", "$(N)", **FROM_KEY), "can't tell the value of ${N}"),
        (script("vllm serve qwen $MORE", **FROM_MAP), "can't tell the value of $MORE"),
        (script('MORE=(--max-model-len 9)\nvllm serve qwen "${MORE[@]}"'), "can't tell the value of ${MORE[@]}"),
        (server("qwen", "--max-model-len", "$N", env=[{"name": "N", "value": "9"}]), "Write it as $(N)"),
        (server("--model", "$(MODEL)"), "which model ${MODEL} is"),
    ],
)
def test_an_unknown_value_gives_no_plan(run, container, words):
    assert words in run(*ON_A10, saved(deployment(container))).refusal()


def test_what_changes_no_plan_may_be_unknown(plan):
    answer = plan(*ON_A10, saved(deployment(script("vllm serve qwen $NEVER_SET --port $PORT --api-key $KEY"))))
    assert answer["fits"] and any("left out" in note for note in answer["notes"])


@pytest.mark.parametrize(
    ("container", "is_lost"),
    [
        (script("vllm serve qwen\n  --max-model-len 9"), True),
        (server("vllm serve qwen", "--max-model-len", "9", command=["sh", "-c"]), True),
        (script("hf download qwen \\\n  --revision main\nvllm serve qwen"), False),
    ],
)
def test_a_flag_that_the_shell_drops_is_named(plan, container, is_lost):
    assert any("doesn't get" in note for note in plan(*ON_A10, saved(deployment(container)))["notes"]) == is_lost


@pytest.mark.parametrize("format", ["text", "json"])
def test_a_variables_secret_is_not_printed(run, format):
    container = script("wget http://store/$PASS/a; vllm serve llama", env=[{"name": "PASS", "value": "hunter2"}])
    result = run(*ON_A10, "--format", format, saved(deployment(container)))
    assert "$PASS" in result.out and "hunter2" not in result.out


def test_an_old_release_spreads_over_a_replica_with_ray_unasked(plan):
    def answer(version):
        node = script("./ray.sh; vllm serve qwen -pp 2", image=f"vllm/vllm-openai:v{version}")
        return plan(*ON_A10, saved(leader_worker_set(node, node)))

    assert answer("0.10.2")["fits"] is not False
    new = answer("0.19.0")
    changes = {change["name"]: change["to"] for change in new["fixes"][0]["changes"]}
    assert new["fits"] is False and changes == {"--distributed-executor-backend": "ray", "action:raise_shm": "2GiB"}


def test_a_replica_without_ray_is_not_told_to_shrink(plan):
    node = server("qwen", "-pp", "2")
    answer = plan(*ON_A10, "--shm-size", "8g", saved(leader_worker_set(node, node)))
    assert (answer["fits"], answer["fixes"]) == (False, []) and "--nnodes" in answer["summary"]


def test_a_pod_may_ask_for_more_gpus(plan):
    models.write_model(Path("big"), models.QWEN25_32B)
    fixes = plan(*ON_A10, saved(deployment(server("big"))))["fixes"]
    assert any(fix["container"] and fix["container"]["gpus"] for fix in fixes)


def test_a_part_of_a_card_is_not_planned_as_the_card(run):
    container = server("qwen", resources={"limits": {"nvidia.com/mig-1g.10gb": 1}})
    app = deployment(container, nodeSelector={"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"})
    assert "a part of a card" in run(saved(app)).refusal()


def test_an_inference_service_is_planned_with_its_runtime_and_its_stored_model(run, plan):
    service = inference_service(model={"runtime": "own", "storageUri": "hf://llama", "args": ["--port=80"]})
    answer = plan(*ON_A10, saved(runtime(server("--model=/mnt/models", command=["vllm", "serve"])), service))
    assert answer["fixes"][0]["container"]["args"][:2] == ["--port=80", "--max-model-len"]
    service["spec"]["predictor"]["model"]["runtime"] = "vllm"
    assert "Add its runtime" in run(*ON_A10, saved(service)).refusal()


def test_a_config_of_vllm_may_have_the_word_kind(plan):
    Path("config.yaml").write_text("# the small kind\nmodel: qwen\n")
    assert plan(*ON_A10, "config.yaml")["fits"]


def test_options_after_the_file_are_pointed_out(run):
    assert "options before it" in run(saved(deployment(server("qwen"))), *ON_A10).refusal()
