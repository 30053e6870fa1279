"""The OpenAPI document, with each response's shape read from the records, and its page. Imported only on request."""

import dataclasses
import types
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import jinja2
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from oomwatch.records.incident import Incident
from oomwatch.records.snapshot import Snapshot
from oomwatch.records.timeline import Timeline
from oomwatch.server.api import JSON, MEDIA_TYPES

Schema = dict[str, Any]

DESCRIPTION = (
    "Where a vLLM server's memory went, in which phase, and what to change. Sizes are bytes and times are Unix "
    "seconds. What isn't known is null. Later versions may add fields."
)
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_ERRORS = {
    "401": "The token is missing or wrong.",
    "404": "No incident has that id.",
    "422": "A parameter is unusable; `detail` says which and why.",
    "429": "Too many requests are waiting. `Retry-After` says when to come back.",
}


def document(app: FastAPI, secured: bool) -> Schema:
    spec = get_openapi(title=app.title, version=app.version, description=DESCRIPTION, routes=app.routes)
    records: dict[str, Schema] = {"Error": _object({"detail": {"type": "string"}})}
    contents = _contents(records)
    for operation in (path["get"] for path in spec["paths"].values()):
        name = operation["operationId"]
        applies = {
            "401": secured and name != "healthz",
            "404": name.startswith(("incident", "report")),
            "422": "parameters" in operation,
            "429": name != "healthz",
        }
        error = {JSON: {"schema": _reference("Error")}}
        operation["responses"] = {
            "200": {
                "description": "OK",
                "content": {media: {"schema": shape} for media, shape in contents[name].items()},
            },
            **{code: {"description": text, "content": error} for code, text in _ERRORS.items() if applies[code]},
        }
        if applies["401"]:
            operation["security"] = [{"bearer": []}, {"basic": []}]
        for parameter in operation.get("parameters", []):
            # A query parameter can be left out, but never null.
            parameter["schema"] = parameter["schema"].get("anyOf", [parameter["schema"]])[0]
    spec["components"] = {"schemas": records}
    if secured:
        spec["components"]["securitySchemes"] = {name: {"type": "http", "scheme": name} for name in ("bearer", "basic")}
    # Relative to this document, so that it holds behind a path prefix.
    spec["servers"] = [{"url": "."}]
    return spec


def docs_page(spec: Schema) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "docs_page"), autoescape=True)
    return environment.get_template("api.html").render(spec=spec)


def _contents(records: dict[str, Schema]) -> dict[str, dict[str, Schema]]:
    """By operation and media type."""
    text = {"type": "string"}
    incident = _schema(Incident, records)
    timeline = _schema(Timeline | None, records)
    records["PostMortem"] = _object({**records["Incident"]["properties"], "timeline": timeline})
    return {
        "healthz": {JSON: _object({"status": _schema(Literal["ok"], records)})},
        "metrics": {"text/plain": text},
        "status": {JSON: _schema(Snapshot, records)},
        "timeline": {JSON: _schema(Timeline, records)},
        "incidents": {JSON: _object({"incidents": {"type": "array", "items": incident}})},
        "incident": {JSON: incident},
        "report": {**dict.fromkeys(MEDIA_TYPES.values(), text), JSON: _reference("PostMortem")},
    }


def _schema(kind: Any, records: dict[str, Schema]) -> Schema:
    """What `codec.to_json` makes of a type. Records are added to `records` and referred to."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return {"anyOf": [_schema(option, records) for option in arguments]}
    if origin is Literal:
        return {"type": _SCALARS[type(arguments[0])], "enum": list(arguments)}
    if origin is list or (origin is tuple and arguments[-1] is ...):
        return {"type": "array", "items": _schema(arguments[0], records)}
    if origin is tuple:
        return {"type": "array", "prefixItems": [_schema(item, records) for item in arguments]}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema(arguments[1], records)}
    if kind in _SCALARS:
        return {"type": _SCALARS[kind]}
    if kind.__name__ not in records:
        records[kind.__name__] = {}
        hints = get_type_hints(kind)
        members = {field.name.rstrip("_"): _schema(hints[field.name], records) for field in dataclasses.fields(kind)}
        # A record without a docstring has its signature as one.
        described = kind.__doc__ and not kind.__doc__.startswith(f"{kind.__name__}(")
        records[kind.__name__] = _object(members) | ({"description": kind.__doc__} if described else {})
    return _reference(kind.__name__)


def _object(members: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": members, "required": list(members)}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}
