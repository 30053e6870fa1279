import pytest

from oomwatch.manifests.pods import find_pods
from tests.support.manifests import (
    GPU,
    IMAGE,
    SERVER,
    deployment,
    documents,
    inference_service,
    leader_worker_set,
    llm_service,
    made,
    pod,
    ray_cluster,
    runtime,
)

OWN = "registry.example/llm:1"


def found(*objects):
    return {each.title: [one.name for one in each.containers] for each in find_pods(documents(*objects))}


def shell(script, image=IMAGE, **others):
    return {"name": "c", "image": image, "command": ["/bin/bash", "-c"], "args": [script], **others}


@pytest.mark.parametrize(
    "container",
    [
        {"image": IMAGE},
        {"image": "mirror:5000/lmcache/vllm-openai@sha256:0", "args": ["--model", "m"]},
        {"image": OWN, "command": ["/opt/venv/bin/vllm", "serve", "m"]},
        {"image": OWN, "args": ["vllm", "serve", "m"]},
        {"image": OWN, "command": ["python3"], "args": ["-m", "vllm.entrypoints.openai.api_server"]},
        {"image": OWN, "args": ["--model=m", "--max-model-len=4096"], **GPU},
        {"image": "quay.io/modh/vllm:1", "args": ["--model", "m", "--new-flag"]},
        {"image": "own/vllm-patched:1", **GPU},
        {"image": IMAGE, "command": ["/scripts/start.sh"], **GPU},
        {"image": IMAGE, "command": ["python", "batch.py"], **GPU},
        {"image": IMAGE, "command": ["/app/launch"], "args": ["--model", "m", "--max-num-seqs", "8"], **GPU},
        {"image": OWN, "command": ["vllm", "run-batch", "-i", "in.jsonl"]},
        {"image": "kserve/huggingfaceserver:v0.15", "args": ["--model_id=m"]},
        shell("pip install x && \\\n exec vllm serve $MODEL \\\n --port 1 | tee log", OWN),
        shell('echo starting vllm serve\neval "vllm serve m $EXTRA"', OWN),
        shell('CMD="python3 -m vllm.entrypoints.openai.api_server --model m"\neval $CMD', OWN),
        shell("hf download m; vllm serve m", OWN),
        shell("ray start --address=head:6379 --block", **GPU),
    ],
)
def test_a_container_that_runs_vllm_is_found_in_any_place(container):
    proxy = {"name": "proxy", "image": "envoy"}
    assert found(deployment(proxy, container | {"name": "c"})) == {"Deployment llm": ["c"]}


@pytest.mark.parametrize(
    "container",
    [
        {"image": "lmcache/lmstack-router:1", "args": ["--host", "0.0.0.0", "--port", "8000", "--static-models", "m"]},
        {"image": "vllm/vllm-router:1", "args": ["--model", "m"]},
        {"image": "ghcr.io/vllm-project/semantic-router/extproc:1"},
        {"image": "ghcr.io/llm-d/llm-d-inference-sim:1", "args": ["--model", "m", "--max-num-seqs", "5"]},
        {"image": "lmcache/vllm-openai:1", "command": ["/opt/venv/bin/lmcache_server", "0.0.0.0", "8080"]},
        {"image": IMAGE, "command": ["vllm", "bench", "serve", "--model", "m"], **GPU},
        {"image": IMAGE, "command": ["python3", "benchmarks/benchmark_serving.py", "--backend", "vllm"], **GPU},
        {"image": IMAGE, "command": ["vllm", "bench", "serve"], "args": ["--model", "m"], **GPU},
        {"image": IMAGE, "command": ["python", "-m", "vllm.entrypoints.cli.main", "bench", "serve"], **GPU},
        {"image": "ghcr.io/vllm-project/guidellm:1", "args": ["--model", "m", "--target", "http://llm"]},
        {"image": IMAGE, "command": ["sleep", "infinity"], **GPU},
        {"image": IMAGE, "command": ["python", "evaluate.py"]},
        {"image": IMAGE, "command": ["vllm", "serve", "--help"]},
        {"image": "lmsysorg/sglang", "command": ["python3", "-m", "sglang.launch_server", "--model", "m"], **GPU},
        {"image": "llama.cpp:server-cuda", "args": ["--model", "/m.gguf", "--host", "0.0.0.0", "--port", "80"], **GPU},
        {"image": "text-generation-inference", "args": ["--model-id", "m", "--revision", "main"], **GPU},
        {"image": "kserve/huggingfaceserver:v0.15", "args": ["--backend=huggingface"], **GPU},
        shell("hf download m", "kserve/huggingfaceserver:v0.15"),
        shell("hf download Qwen/Qwen3-8B", **GPU),
        shell("until curl vllm:8000/health; do echo waiting for vllm serve; done", "curl"),
        shell("# vllm serve m\nsleep 1"),
    ],
)
def test_a_container_that_only_looks_like_vllm_is_not(container):
    assert found(deployment(container | {"name": "vllm"})) == {"Deployment llm": []}


def test_a_container_tells_its_command_variables_limits_and_volumes():
    env = [{"name": "A", "value": "1"}, {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}]
    shm = {"name": "shm", "emptyDir": {"medium": "Memory"}}
    server = SERVER | {"env": env, "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]}
    [container] = find_pods(documents(deployment(server, volumes=[shm])))[0].containers
    assert container.argv == ["vllm", "serve", "Qwen/Qwen3-8B"]
    assert (container.env, container.volumes) == ({"A": "1"}, {"/dev/shm": shm})
    assert container.limits == {"memory": "24Gi", "nvidia.com/gpu": "1"}


def test_a_script_is_read_from_its_config_map():
    scripts = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "s"}, "data": {"go": "vllm serve m"}}
    mounts = {"image": OWN, "volumeMounts": [{"name": "s", "mountPath": "/s"}]}
    containers = {"name": "a", "command": ["/s/go"], **mounts}, {"name": "b", "command": ["/s/other"], **mounts}
    own = deployment(*containers, volumes=[{"name": "s", "configMap": {"name": "s"}}])
    assert found(own, scripts) == {"Deployment llm": ["a"]}


def test_an_annotation_names_the_container():
    own = deployment(SERVER, {"name": "own", "image": OWN}, metadata={"annotations": {"oomwatch-container": "own"}})
    assert found(own) == {"Deployment llm": ["own"]}


def test_a_worker_with_its_leaders_image_joins_it():
    leader, worker = shell("./ray.sh leader; vllm serve m", OWN), shell("./ray.sh worker", OWN, **GPU)
    assert list(found(leader_worker_set(leader, worker)).values()) == [["c"], ["c"]]
    assert list(found(leader_worker_set(worker, worker)).values()) == [[], []]


@pytest.mark.parametrize(
    ("kind", "image", "application", "expected"),
    [
        ("RayCluster", IMAGE, {}, ["ray"]),
        ("RayCluster", "rayproject/ray-llm:2", {}, ["ray"]),
        ("RayCluster", "rayproject/ray:2", {}, []),
        ("RayService", "rayproject/ray:2", {"serveConfigV2": "import_path: ray.serve.llm:build_openai_app"}, ["ray"]),
        ("RayService", "rayproject/ray:2", {"serveConfigV2": "import_path: diffusion:app"}, []),
        ("RayJob", "rayproject/ray:2", {"entrypoint": "python a.py", "runtimeEnvYAML": "pip: [vllm]"}, ["ray"]),
    ],
)
def test_ray_runs_vllm_in_the_pods_with_gpus(kind, image, application, expected):
    cluster = ray_cluster({"name": "ray", "image": image}, {"name": "ray", "image": image, **GPU})
    key = {"RayService": "rayClusterConfig", "RayJob": "rayClusterSpec"}.get(kind)
    own = made("ray.io/v1", kind, {key: cluster, **application} if key else cluster)
    assert found(own) == {f"{kind} llm (head)": [], f"{kind} llm (group gpu)": expected}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"modelFormat": {"name": "vLLM"}}, True),
        ({"modelFormat": {"name": "huggingface"}}, True),
        ({"modelFormat": {"name": "huggingface"}, "args": ["--backend", "huggingface"]}, False),
        ({"modelFormat": {"name": "huggingface"}, "runtime": "triton"}, False),
        ({"modelFormat": {"name": "pytorch"}, "runtime": "vllm-cuda"}, True),
        ({"modelFormat": {"name": "sklearn"}}, False),
    ],
)
def test_without_its_runtime_a_predictor_is_judged_by_names(model, expected):
    pods = found(inference_service(model=model, workerSpec={}))
    assert list(pods.values()) == ([["kserve-container"], ["worker-container"]] if expected else [[], []])


def test_a_predictor_is_laid_over_its_runtime():
    model = {"modelFormat": {"name": "any"}, "runtime": "own", "args": ["--max-model-len=8"]}
    service = inference_service(model=model | {"resources": {"limits": {"memory": "8Gi"}}})
    [container] = find_pods(documents(service, runtime(SERVER)))[0].containers
    assert container.argv == ["vllm", "serve", "Qwen/Qwen3-8B", "--max-model-len=8"]
    assert container.limits == {"memory": "8Gi", "nvidia.com/gpu": "1"}
    assert found(service, runtime({"image": "triton"}))["InferenceService llm"] == []


def test_an_llm_service_runs_vllm_in_each_of_its_pods():
    own = llm_service(worker={"containers": [{"name": "main"}]}, prefill={})
    assert found(own) == {f"LLMInferenceService llm{role}": ["main"] for role in ("", " (worker)", " (prefill)")}


def test_the_pods_of_an_unknown_kind_are_found_too():
    assert found(made("example.com/v1", "Fleet", {"roles": [{"template": pod()}]})) == {"Fleet llm": ["server"]}
