"""GET /openapi.json, made from the routes and the schemas that check their bodies"""

import re
from functools import cache
from importlib.metadata import version
from typing import Any

from apispec import APISpec
from apispec.ext.marshmallow import MarshmallowPlugin
from flask import Blueprint, Flask, Response, current_app
from marshmallow import fields

from app.apis.fields import Either, Inputs, Tagged, TokenIds
from app.context import current_context
from app.json_output import json_response
from workers.messages import Json

routes = Blueprint("openapi", __name__)
_PLACEHOLDER = re.compile(r"<(?:\w+:)?(\w+)>")
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["type", "message"],
            "properties": {name: {"type": ["string", "null"]} for name in ("type", "message", "param", "code")},
        }
    },
}


@routes.get("/openapi.json")
def openapi() -> Response:
    """This document."""
    return json_response(_document(current_app._get_current_object()))  # type: ignore[attr-defined]


@cache
def _document(app: Flask) -> Json:
    plugin = MarshmallowPlugin()
    spec = APISpec("lastword", version("lastword"), "3.1.0", [plugin], security=[{"bearer": []}, {"key": []}, {}])
    assert plugin.converter
    plugin.converter.add_attribute_function(_describe_unions)  # type: ignore[no-untyped-call]
    spec.components.security_scheme("bearer", {"type": "http", "scheme": "bearer"})
    spec.components.security_scheme("key", {"type": "apiKey", "in": "header", "name": "x-api-key"})
    spec.components.response("Error", {"description": "A refusal or a failure.", "content": _json(_ERROR)})
    for rule in app.url_map.iter_rules():
        if rule.endpoint == "static":
            continue
        view = app.view_functions[rule.endpoint]
        success: Json = {"description": "Success."}
        operation: Json = {"summary": view.__doc__, "responses": {"200": success, "default": "Error"}}
        if schema := getattr(view, "schema", None):
            operation["requestBody"] = {"required": True, "content": _json(schema)}
            success["content"] = _json({"type": "object"}) | (
                {"text/event-stream": {}} if "stream" in schema.fields else {}
            )
        spec.path(
            _PLACEHOLDER.sub(r"{\1}", rule.rule),
            operations={"post" if schema else "get": operation},
            parameters=[{"name": name, "in": "path", "schema": {"type": "string"}} for name in rule.arguments],
        )
    for body in spec.components.schemas.values():
        if "model" in body["properties"]:
            body["properties"]["model"]["enum"] = list(current_context().service.models)
    return spec.to_dict()


def _json(schema: object) -> Json:
    return {"application/json": {"schema": schema}}


def _describe_unions(converter: Any, field: fields.Field[Any], **_: Any) -> Json:
    if isinstance(field, Either):
        members = [*field.by_type.values(), *([TokenIds()] if isinstance(field, Inputs) else [])]
        return {"anyOf": list(map(converter.field2property, members))}
    if not isinstance(field, Tagged):
        return {}
    options = [
        {"allOf": [converter.field2property(member), _with_type({"const": tag}, tag != field.untagged)]}
        for tag, member in field.by_tag.items()
    ]
    skipped = {"type": "string", "not": {"enum": ["", *field.by_tag]}, "description": "Skipped."}
    return {"anyOf": options if field.refusal else [*options, _with_type(skipped, True)]}


def _with_type(tag: Json, is_required: bool) -> Json:
    return {"type": "object", "properties": {"type": tag}, "required": ["type"] * is_required}
