"""Walk a JSON schema, and respell what other dialects of it mean in today's keywords."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

from workers.messages import Json
from workers.text.patterns import portable

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "not")
_TYPING = (*_COMBINING, "type", "enum", "const")  # which `nullable` overrides
NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}
NAMED_SCHEMAS |= {"schemas"}
_INNER_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf", "not"}
_INNER_SCHEMAS |= {"if", "then", "else", "contains", "propertyNames", "unevaluatedProperties", "unevaluatedItems"}
_INNER_SCHEMAS |= {"components"}  # where OpenAPI keeps its "schemas"


def with_inner(schema: Json, change: Callable[[Json], Json]) -> Json:
    """Apply `change` to the schemas directly within `schema`, but not to values such as a const."""

    def changed(inner: Any) -> Any:
        return list(map(changed, inner)) if isinstance(inner, list) else change(inner) if type(inner) is dict else inner

    result = dict(schema)
    for key, value in schema.items():
        if key in NAMED_SCHEMAS and isinstance(value, dict):
            result[key] = {name: changed(inner) for name, inner in value.items()}
        elif key in _INNER_SCHEMAS:
            result[key] = changed(value)
    return result


def rewritten(schema: Json, change: Callable[[Json], Json]) -> Json:
    """Apply `change` to `schema` and then to every schema within it."""
    return with_inner(change(schema), lambda inner: rewritten(inner, change))


def standard(schema: Json) -> Json:
    """Say in today's keywords what OpenAPI, Pydantic and old drafts mean."""
    schema = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(name := schema.get("$id"), str) and "/" in name.partition("#")[2]:  # generators put a pointer there
        del schema["$id"]
    if isinstance(reference := schema.get("$ref"), str):
        schema["$ref"] = quote(reference, safe="#/:%$~@?&=+,;!*'()")
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = portable(pattern)
    if isinstance(patterned := schema.get("patternProperties"), dict):
        schema["patternProperties"] = {portable(pattern): inner for pattern, inner in patterned.items()}
    match schema:
        case {"oneOf": _, "discriminator": {"propertyName": str(tag)}} if "required" not in schema:
            schema["required"] = [tag]  # a tag with a default may be left out, and then the branches overlap
        case {"properties": dict(members)} if "required" not in schema:
            if names := [key for key, value in members.items() if as_dict(value).get("required") is True]:
                schema["required"] = names
        case {"format": str(name)} if re.fullmatch("uuid[1-8]", name):
            schema = {"pattern": f"^.{{14}}{name[-1]}.{{4}}[89ab]"} | schema | {"format": "uuid"}
    typed = [key for key in _TYPING if key in schema]
    if schema.pop("nullable", None) is True and typed:
        schema["anyOf"] = [{key: schema.pop(key) for key in typed}, {"type": "null"}]
    return schema


def all_standard(root: Json) -> Json:
    """`standard` throughout, with each pointer following what that moves."""

    def repointed(schema: Json) -> Json:
        if not isinstance(reference := schema.get("$ref"), str) or not reference.startswith("#/"):
            return schema
        node, steps = root, ["#"]
        for step in unquote(reference).split("/")[1:]:
            steps += ["anyOf", "0"] * (as_dict(node).get("nullable") is True and step in _TYPING)
            steps.append(quote(portable(step) if steps[-1] == "patternProperties" else step, safe="$"))
            node = child(node, step)
        return schema | {"$ref": "/".join(steps)}

    return rewritten(rewritten(root, repointed), standard)


def child(node: Any, step: str) -> Any:
    """Where one step of a JSON pointer leads."""
    if isinstance(node, list):
        return node[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(node) else None
    return as_dict(node).get(step.replace("~1", "/").replace("~0", "~"))


def as_dict(node: Any) -> Json:
    return node if isinstance(node, dict) else {}
