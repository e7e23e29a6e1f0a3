"""Questions about a tool's JSON schema that both the parser and the grammars ask."""

from typing import Any
from urllib.parse import quote, unquote

from workers.messages import Json

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_ANNOTATIONS |= {"$schema", "$id", "$defs", "definitions", "discriminator"}
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_BRANCHES = 256  # also ends a cycle of references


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


def bare_strings(root: Json, schema: Any) -> list[str] | bool:
    """Whether a grammar can enforce `schema` on unquoted text: True for any text, or the allowed words.

    Where it cannot, the value is written as JSON, quotes included, and the parser must know that.
    """
    if types(root, schema) - {"null"} != {"string"}:
        return False
    words: list[str] = []
    for branch in branches(root, schema):
        if keywords(branch) - {"type", "enum", "const"}:
            return False
        values = [None] if branch.get("type") == "null" else listed_values(branch)
        if values is None:
            return True
        words += [value if isinstance(value, str) else "null" for value in values]
    return words
