"""Make a template show the whole of a tool's schema.

Some templates print a summary of their own. To find what one leaves out, each fact in the schema is replaced by a
word that occurs nowhere else. What is lost is first said more plainly, and then added to the tool's description.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import Any

from workers.messages import Json, Tool
from workers.text.dialects import dumps, type_name
from workers.text.schema_rewriting import rewritten, with_inner
from workers.text.schemas import Schema

_UNIONS, _DEFINITIONS = ("anyOf", "oneOf", "allOf"), ("$defs", "definitions")
_LIMITS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"}
_LIMITS |= {"minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties"}
_FACTS = _LIMITS | {"description", "const", "pattern", "format", "default", "$ref"}
_KEYWORD_NAMES = _FACTS | {"type", "properties", "required", "nullable", "enum", "items", "title"}
_ALTERNATIVES = (*_UNIONS, "prefixItems", "additionalProperties", "propertyNames", "contains", "not", "if")
_MOST_INLINED_CHARS, _MOST_CACHED_CHARS = 200_000, 16_000
_FIRST_MARK = 731_000_000
_SAMPLE = {
    "type": "object",
    "properties": {
        "type": {"type": "integer", "minimum": 1, "default": 2},
        "place": {"$ref": "#/$defs/Place"},
        "unit": {"anyOf": [{"type": "string", "enum": ["m"]}, {"type": "null"}]},
        "rows": {"type": "array", "items": {"type": "object", "properties": {"row": {"pattern": "a"}}}},
    },
    "$defs": {"Place": {"type": "object", "properties": {"town": {"type": "string", "description": "It."}}}},
}


class Listing:
    def __init__(self, render: Callable[[Tool], str]) -> None:
        """`render` gives a prompt that lists one tool, and is empty if the template fails."""
        self._render = render
        self._is_faithful = not self._lost(_SAMPLE)
        self._cached = lru_cache(maxsize=1024)(self._reshaped)

    def shown(self, tool: Tool) -> Tool:
        if self._is_faithful:
            return tool
        source = dumps(tool.parameters)
        parameters, note = (self._cached if len(source) < _MOST_CACHED_CHARS else self._reshaped)(source)
        return replace(tool, parameters=parameters, description=f"{tool.description} {note}".strip())

    def _reshaped(self, source: str) -> tuple[Json, str]:
        if not self._lost(schema := json.loads(source)):
            return schema, ""
        if not (lost := self._lost(schema := _plainer(schema))):
            return schema, ""
        return schema, f"More of its arguments' JSON Schema: {dumps(rewritten(lost, _untitled))}"

    def _lost(self, schema: Json) -> Json:
        """The arguments and top-level keywords of which the template hides something."""
        members = given if isinstance(given := schema.get("properties"), dict) else {}
        parts = [{"properties": {key: value}} for key, value in members.items()]
        parts += [{key: value} for key, value in schema.items() if key not in ("properties", "description")]
        numbers = count(_FIRST_MARK)
        marked = [_marked(part, numbers) for part in parts]
        text = self._render(Tool("tool", "It.", _merged({"properties": {}}, *(part for part, _ in marked))))
        shown = set(map(int, re.findall(r"\d{9}", text)))
        return _merged(*(part for part, (_, marks) in zip(parts, marked, strict=True) if not marks <= shown))


def _marked(schema: Json, numbers: Iterator[int]) -> tuple[Json, set[int]]:
    marks: set[int] = set()

    def mark(value: Any) -> Any:
        marks.add(number := next(numbers))
        return f"q{number}" if isinstance(value, str) else number

    def described(inner: Any) -> Any:
        """For what has no word of its own to replace."""
        if isinstance(inner, list):
            return list(map(described, inner))
        return {"description": ""} | inner if isinstance(inner, dict) and inner else inner

    def change(node: Json) -> Json:
        node = node | {key: mark(node[key]) for key in _FACTS & node.keys() if node[key] is not None}
        node |= {key: described(node[key]) for key in _ALTERNATIVES if key in node}
        if isinstance(node.get("enum"), list):
            node["enum"] = list(map(mark, node["enum"][:3]))
        if isinstance(members := node.get("properties"), dict):
            node["properties"] = dict(
                (key, described(value)) if key in _KEYWORD_NAMES else (mark(key), value)
                for key, value in members.items()
            )
        return node

    return rewritten(schema, change), marks


def _plainer(root: Json) -> Json:
    """The same schema with references inlined and optional values unwrapped, which is what templates can print."""
    targets, room = Schema(root), _MOST_INLINED_CHARS

    def plain(node: Json, within: tuple[str, ...]) -> Json:
        nonlocal room
        node = {key: value for key, value in node.items() if (key, value) != ("default", None)}
        node = with_inner(_without_definitions(node), lambda inner: plain(inner, within))
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if isinstance(node.get("enum"), list) and len(kinds := set(map(type_name, node["enum"]))) == 1:
            node.setdefault("type", kinds.pop())
        for union in _UNIONS:
            branches = given if isinstance(given := node.get(union), list) else []
            if len(others := [b for b in branches if b != {"type": "null"}]) == 1 and isinstance(others[0], dict):
                del node[union]
                node = _merged(others[0], node, {"nullable": True} if len(branches) > 1 else {})
        reference = node.get("$ref")
        is_inlinable = isinstance(reference, str) and reference not in within and len(within) < 8 and room > 0
        if is_inlinable and isinstance(target := targets.target(str(reference)), dict):
            room -= len(dumps(target))
            del node["$ref"]
            node = _merged(plain(target, (*within, str(reference))), node)
        return node

    try:
        result = plain(root, ("#",))
    except RecursionError:
        return root
    return result | {key: root[key] for key in _DEFINITIONS if key in root and '"$ref"' in dumps(result)}


def _merged(*schemas: Json) -> Json:
    """Later keywords win, except that properties and required keys add up."""
    merged = {key: value for schema in schemas for key, value in schema.items()}
    if members := [given for schema in schemas if isinstance(given := schema.get("properties"), dict)]:
        merged["properties"] = {key: value for each in members for key, value in each.items()}
    if lists := [given for schema in schemas if isinstance(given := schema.get("required"), list)]:
        merged["required"] = list(dict.fromkeys(str(key) for keys in lists for key in keys))
    return merged


def _without_definitions(schema: Json) -> Json:
    return {key: value for key, value in schema.items() if key not in _DEFINITIONS}


def _untitled(schema: Json) -> Json:
    return {key: value for key, value in schema.items() if key != "title"}
