"""The pods that KServe's controller makes of its objects."""

import hashlib
from collections.abc import Iterator

from oomwatch.manifests.kinds import Template, own_account
from oomwatch.manifests.values import Mapping, at, is_true, mapping_at, mappings_at, text_at, words_at

GROUP = "serving.kserve.io"
RUNTIMES = ("ServingRuntime", "ClusterServingRuntime")
# Where KServe puts the model that an object names.
MODEL_FOLDER = "/mnt/models"

_MODEL_CONTAINER, _WORKER_CONTAINER, _LLM_CONTAINER = "kserve-container", "worker-container", "main"
_MODE = "serving.kserve.io/deploymentMode"
_KNATIVE = f"Knative refuses a native sidecar. If it is your KServe's default, add the annotation {_MODE}: Standard"
_IN_RUNTIME = "a runtime can't hold a sidecar or name an account. Inject the InferenceServices that use it"
_IN_CONFIG = "a config is merged into other objects. Inject the LLMInferenceServices that use it"


def templates_of(owner: Mapping, runtimes: list[Mapping]) -> list[Template]:
    """`runtimes` are those of the same input."""
    kind, spec = owner["kind"], mapping_at(owner, "spec")
    if kind == "InferenceService":
        return list(_predictor(owner, runtimes))
    if kind == "LLMInferenceService":
        return list(_llm_workloads(owner))
    parts = {"": spec, "worker": mapping_at(spec, "workerSpec")}
    if kind == "LLMInferenceServiceConfig":
        parts = {key: mapping_at(spec, key) for key in ("template", "worker")}
    obstacle = _IN_RUNTIME if kind in RUNTIMES else _IN_CONFIG
    return [Template(role, part, (), (), obstacle=obstacle) for role, part in parts.items() if at(part, "containers")]


def hub_model(owner: Mapping) -> str | None:
    """Return the name of the object's model, if that comes from Hugging Face and no revision is named."""
    uri = text_at(owner, "spec", "predictor", "model", "storageUri") or text_at(owner, "spec", "model", "uri")
    return uri.removeprefix("hf://") if uri.startswith("hf://") and ":" not in uri[5:] else None


def _predictor(owner: Mapping, runtimes: list[Mapping]) -> Iterator[Template]:
    """A predictor is a pod's spec. Its `model` is laid over a runtime's container, and so is its worker."""
    predictor = mapping_at(owner, "spec", "predictor")
    model = mapping_at(predictor, "model") or mapping_at(predictor, "huggingface")
    runtime = _runtime_of(owner, model, runtimes)
    head = Template("", predictor, (), ())
    if model:
        _merge(head, _MODEL_CONTAINER, model, runtime)
        if not runtime:
            _assume_runtime(head, model, is_huggingface="huggingface" in predictor)
    elif len(head.containers) == 1 and not text_at(head.containers[0], "name"):
        _merge(head, _MODEL_CONTAINER, head.containers[0], {})
    templates = [head]
    if _has(predictor, "workerSpec"):
        # The controller gives a worker the predictor's labels and annotations.
        worker = Template("worker", predictor, ("workerSpec",), (), follows_leader=True)
        _merge(worker, _WORKER_CONTAINER, next(iter(worker.containers), {}), mapping_at(runtime, "workerSpec"))
        templates.append(worker)
    mode = text_at(owner, "metadata", "annotations", _MODE)
    for template in templates:
        # KServe takes the credentials of the model's storage from this account.
        template.account = own_account(template.spec) or "default"
        if mode not in ("", "Standard", "RawDeployment"):
            template.obstacle = f"the mode {mode} allows no native sidecar. Use KServe's Standard mode"
        elif not mode and len(templates) == 1:
            template.cautions.append(_KNATIVE)
        yield template


def _runtime_of(owner: Mapping, model: Mapping, runtimes: list[Mapping]) -> Mapping:
    """The spec of the runtime that the model names, or that selects its format. Empty if the input has none."""
    name, format_ = text_at(model, "runtime"), text_at(model, "modelFormat", "name")
    for runtime in sorted(runtimes, key=lambda each: RUNTIMES.index(each["kind"])):
        namespaces = {text_at(each, "metadata", "namespace") for each in (runtime, owner)} - {""}
        formats = mappings_at(runtime, "spec", "supportedModelFormats")
        selects = any(each.get("name") == format_ and is_true(each.get("autoSelect")) for each in formats)
        selects &= _has(runtime.get("spec"), "workerSpec") == _has(at(owner, "spec", "predictor"), "workerSpec")
        if len(namespaces) < 2 and (text_at(runtime, "metadata", "name") == name if name else selects):
            return mapping_at(runtime, "spec")
    return {}


def _merge(template: Template, name: str, own: Mapping, runtime: Mapping) -> None:
    base = next((each for each in mappings_at(runtime, "containers") if each.get("name") == name), {})
    merged = base | own | {"name": name, "args": words_at(base, "args") + words_at(own, "args")}
    merged |= {key: mappings_at(base, key) + mappings_at(own, key) for key in ("env", "volumeMounts")}
    merged["resources"] = {
        key: mapping_at(base, "resources", key) | mapping_at(own, "resources", key) for key in ("limits", "requests")
    }
    template.merged = [merged, *(each for each in template.containers if each is not own)]
    template.merged_volumes, template.overlay = mappings_at(runtime, "volumes"), own or None


def _assume_runtime(template: Template, model: Mapping, is_huggingface: bool) -> None:
    """Without the runtime, its name or the model's format must tell."""
    name = (text_at(model, "runtime") or text_at(model, "modelFormat", "name")).lower()
    container = template.containers[0]
    if is_huggingface or "huggingface" in name:
        container.setdefault("image", "kserve/huggingfaceserver")
    elif "vllm" in name or text_at(model, "modelFormat", "name").lower() == "vllm":
        template.vllm_container = _MODEL_CONTAINER


def _llm_workloads(owner: Mapping) -> Iterator[Template]:
    """Each pod is laid over a preset that runs vLLM in the container `main`, so the object may leave it out."""
    spec = mapping_at(owner, "spec")
    for part, workload in (("", spec), ("prefill", spec.get("prefill"))):
        if not isinstance(workload, dict):
            continue
        # The first schema had no `labels`.
        has_labels = "labels" in workload or not text_at(owner, "apiVersion").endswith("/v1alpha1")
        pods = {"template": part} | ({"worker": f"{part} worker".strip()} if _has(workload, "worker") else {})
        for key, role in pods.items():
            template = Template(role, workload, (key,), () if has_labels else None)
            own = next((each for each in template.containers if each.get("name") == _LLM_CONTAINER), {})
            _merge(template, _LLM_CONTAINER, own, {})
            if "sglang" not in f"{own.get('image')} {own.get('command')} {spec.get('runtime')} {spec.get('baseRefs')}":
                template.vllm_container = _LLM_CONTAINER
            named = own_account(mapping_at(workload, "template"))
            template.account = named or _llm_account(owner, part, workload)
            if not named and spec.get("baseRefs"):
                template.cautions.append("if a config in baseRefs names an account, name it here too")
            yield template


def _has(value: object, key: str) -> bool:
    return isinstance(at(value, key), dict)


def _llm_account(owner: Mapping, part: str, workload: Mapping) -> str:
    """KServe makes one for a workload on several nodes, and for one that a prefill workload feeds."""
    if _has(workload, "worker"):
        suffix = f"-kserve-mn-{part}".rstrip("-")
    elif _has(workload, "prefill"):
        suffix = "-kserve"
    else:
        return "default"
    name = text_at(owner, "metadata", "name")
    # As Knative's `kmeta.ChildName` keeps a name within 63 characters.
    if len(name + suffix) > 63:
        name = name[: 31 - len(suffix)] + hashlib.md5(name.encode(errors="replace"), usedforsecurity=False).hexdigest()
    return name + suffix
