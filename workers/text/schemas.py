"""Questions about a JSON schema that the parser and the grammars ask, and the rewrites that let one compile."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

from workers.messages import Json

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_ANNOTATIONS |= {"$schema", "$id", "$defs", "definitions", "discriminator"}
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_BRANCHES = 256  # also ends a cycle of references
_TEXT_KEYWORDS = {"type", "enum", "const", "pattern", "minLength", "maxLength"}

_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_INNER_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_STRUCTURE = _NAMED_SCHEMAS - {"patternProperties"} | _INNER_SCHEMAS | {"type", "required", "enum", "const", "$ref"}
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_ANY_TEXT_FORMATS = ("binary", "password", "path")
_ZOD_EMAIL_DOTS = r"^(?!\.)(?!.*\.\.)"  # the email format rules out the same dots


def keywords(schema: Json) -> set[str]:
    """The keywords that constrain a value."""
    return {key for key in schema if key not in _ANNOTATIONS and not key.startswith("x-")}


def lookup(root: Any, reference: str) -> Any:
    """Follow a local JSON pointer; None if it leads nowhere."""
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list):
            root = dict(zip(map(str, range(len(root))), root, strict=True))
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root if reference.startswith("#") else None


def child(reference: str, *steps: object) -> str:
    return "/".join([reference, *(quote(str(step).replace("~", "~0").replace("/", "~1")) for step in steps)])


def branches(root: Json, schema: Any) -> list[Json]:
    """The alternatives that `schema` allows, with references and unions opened."""
    found: list[Json] = []
    pending = [schema]
    for _ in range(_MOST_BRANCHES):
        if not pending:
            return found
        node = pending.pop()
        node = node if isinstance(node, dict) else {}
        only = next(iter(keywords(node))) if len(keywords(node)) == 1 else None
        if only == "$ref":
            pending.append(lookup(root, str(node[only])))
        elif only in ("anyOf", "oneOf") and isinstance(node[only], list):
            pending += reversed(node[only])
        else:
            found.append(node)
    return [{}]


def properties(root: Json) -> Json:
    """The arguments that a tool declares."""
    declared = (branch.get("properties") for branch in branches(root, root))
    return {key: value for members in declared if isinstance(members, dict) for key, value in members.items()}


def listed_values(schema: Json) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types(root: Json, schema: Any) -> set[str]:
    """The JSON types that `schema` allows; empty if it does not say."""
    names: set[str] = set()
    for branch in branches(root, schema):
        if declared := branch.get("type"):
            names |= set(map(str, declared)) if isinstance(declared, list) else {str(declared)}
        elif values := listed_values(branch):
            names |= {_TYPE_NAMES.get(type(value), "null") for value in values}
        else:
            return set()
    return names


def bare_strings(root: Json, schema: Any) -> list[Json]:
    """The branches of `schema`, if a grammar can enforce them all on unquoted text.

    Where it cannot, the value is written as JSON, quotes included, and the parser must know that.
    """

    def is_bare(branch: Json) -> bool:
        words = listed_values(branch)
        if words is not None:
            return keywords(branch) <= {"type", "enum", "const"} and all(isinstance(w, str | None) for w in words)
        pattern = str(branch.get("pattern", "^$"))
        return keywords(branch) <= _TEXT_KEYWORDS and pattern.startswith("^") and pattern.endswith("$")

    found = branches(root, schema)
    return found if types(root, schema) - {"null"} == {"string"} and all(map(is_bare, found)) else []


def rewritten(schema: Any, change: Callable[[Json], Json]) -> Any:
    """Apply `change` to `schema` and every schema within it, but not to values such as a const."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(change(schema))
    for key, value in result.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            result[key] = {name: rewritten(inner, change) for name, inner in value.items()}
        elif key in _INNER_SCHEMAS:
            result[key] = rewritten(value, change)
    return result


def respelt(schema: Json) -> Json:
    """Say what Pydantic and Zod mean in keywords that llguidance knows. What fits the result fits `schema`."""
    schema = dict(schema)
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if isinstance(schema.get("anyOf"), list):
        schema["anyOf"] = [branch for branch in schema["anyOf"] if branch != {"not": {}}]
    match schema:
        case {"oneOf": _, "discriminator": {"propertyName": str(tag)}} if "required" not in schema:
            schema["required"] = [tag]  # a tag with a default may be left out, and then the branches overlap
        case {"propertyNames": {"enum": list(names)} as rule} if keywords(rule) <= {"type", "enum"} and not (
            schema.keys() & {"properties", "patternProperties"}
        ):
            values = dict.fromkeys(map(str, names), schema.get("additionalProperties", True))
            schema |= {"properties": values, "additionalProperties": False}
            del schema["propertyNames"]
        case {"propertyNames": rule} if rule == {"type": "string"}:
            del schema["propertyNames"]
        case {"format": "email", "pattern": str(pattern)} if pattern.startswith(_ZOD_EMAIL_DOTS):
            schema["pattern"] = "^" + pattern.removeprefix(_ZOD_EMAIL_DOTS)
        case {"format": name} if name in _ANY_TEXT_FORMATS or ("pattern" in schema and name not in _FORMATS):
            del schema["format"]
        case {"format": str(name)} if re.fullmatch("uuid[1-8]", name):
            schema |= {"format": "uuid", "pattern": f"^.{{14}}{name[-1]}.{{4}}[89ab]"}
    return schema


def loosened(schema: Json) -> Json:
    """Keep the shape, the types and the listed values, and drop the finer keywords."""
    dropped = {"additionalProperties"} if "patternProperties" in schema else set()
    return {"anyOf" if key == "oneOf" else key: value for key, value in schema.items() if key in _STRUCTURE - dropped}


def outline(schema: Json) -> Json:
    """Only the names and types of a tool's arguments."""

    def typed(value: Any) -> Json:
        names = types(schema, value) & {*_TYPE_NAMES.values(), "null"}
        return {"type": sorted(names)} if names else {}

    declared = {key: typed(value) for key, value in properties(schema).items()}
    required = schema.get("required")
    names = [key for key in declared if isinstance(required, list) and key in required]
    return {"type": "object", "properties": declared, "required": names} if declared else {"type": "object"}
