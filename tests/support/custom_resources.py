"""Definitions of custom resources for the real API server, whose strict validation then refuses any unknown field.

No registry has the projects' own files. KServe's types are read from its SDK. The others are ours: they have the
fields on the way to a pod, and there the API server's own schema of a pod, from which the projects generate theirs.
"""

import ast
import json
import re

from tests.support.deploy_tools import TOOLS

ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
_SIMPLE = {"str": {"type": "string"}, "int": {"type": "integer"}, "bool": {"type": "boolean"}}
_TEXTS = "dict(str, str)"
_RAY_GROUP = {"rayStartParams": _TEXTS, "template": "Template"}
_RAY = {"headGroupSpec": _RAY_GROUP, "workerGroupSpecs": [_RAY_GROUP | {"groupName": "str"}]}
_LLM = {"template": "V1PodSpec", "worker": "V1PodSpec"}
_LEADER_AND_WORKER = {"size": "int", "leaderTemplate": "Template", "workerTemplate": "Template"}
_SPECS = {
    "leaderworkerset.x-k8s.io/v1": {"LeaderWorkerSet": {"leaderWorkerTemplate": _LEADER_AND_WORKER}},
    "ray.io/v1": {
        "RayCluster": _RAY,
        "RayService": {"rayClusterConfig": _RAY},
        "RayJob": {"entrypoint": "str", "rayClusterSpec": _RAY},
    },
    "serving.kserve.io/v1beta1": {"InferenceService": {"predictor": "V1beta1PredictorSpec"}},
    "serving.kserve.io/v1alpha1": {
        "ServingRuntime": "V1alpha1ServingRuntimeSpec",
        "LLMInferenceService": {"model": {"uri": "str"}, **_LLM, "prefill": _LLM},
    },
}


def definitions(api_server):
    core = json.loads(api_server.kubectl("get", "--raw", "/openapi/v3/api/v1"))["components"]["schemas"]
    types = {"Template": {"metadata": {"labels": _TEXTS, "annotations": _TEXTS}, "spec": "V1PodSpec"}} | _kserve_types()

    def schema(type_):
        if isinstance(type_, dict):
            return {"type": "object", "properties": {name: schema(each) for name, each in type_.items()}}
        if isinstance(type_, list):
            return {"type": "array", "items": schema(type_[0])}
        if inner := re.fullmatch(r"list\[(.*)\]|dict\(str, (.*)\)", type_):
            return schema([inner[1]]) if inner[1] else {"type": "object", "additionalProperties": schema(inner[2])}
        if type_ in types:
            return schema(types[type_])
        own = core.get(f"io.k8s.api.core.v1.{type_.removeprefix('V1')}")
        return _structural(own, core) if own else _SIMPLE.get(type_, ANYTHING)

    return [
        _definition(api_version, kind, schema({"spec": spec}))
        for api_version, kinds in _SPECS.items()
        for kind, spec in kinds.items()
    ]


def _kserve_types():
    """Each class's fields, by their names in JSON. Importing the SDK would need all that it depends on."""
    types = {}
    for path in (TOOLS / "python/kserve/models").glob("v1*.py"):
        text = path.read_text()
        fields, names = (
            ast.literal_eval(each) for each in re.findall(r"(?s)(?:openapi_types|attribute_map) = (\{.*?\})", text)
        )
        types[re.search(r"(?m)^class (\w+)", text)[1]] = {names[name]: type_ for name, type_ in fields.items()}
    assert types, "KServe's SDK is missing: run .ci/install-deploy-tools"
    return types


def _structural(schema, core):
    """A definition can't refer to another schema, nor give a choice of types."""
    if reference := schema.get("allOf", [schema])[0].get("$ref"):
        return _structural(core[reference.rpartition("/")[2]], core)
    if "type" not in schema:
        return ANYTHING
    kept = {key: schema[key] for key in ("type", "required") if key in schema}
    kept |= {key: _structural(schema[key], core) for key in ("items", "additionalProperties") if key in schema}
    if "properties" in schema:
        kept["properties"] = {name: _structural(each, core) for name, each in schema["properties"].items()}
    return kept


def _definition(api_version, kind, schema):
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": "Namespaced",
            "versions": [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
        },
    }
