"""What a JSON schema allows at each place in a value, with its references, unions and intersections opened.

The answers may allow more than the schema does, and `Schema.is_loose` then says so.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from workers.messages import Json
from workers.text.dialects import dumps, type_name
from workers.text.patterns import KeyPattern
from workers.text.schema_rewriting import ANNOTATIONS, NAMED_SCHEMAS, as_dict, child, rewritten, standard

TYPES = frozenset({"object", "array", "string", "number", "integer", "boolean", "null"})
# A grammar honours these in part or not at all.
_CHECKED = {"oneOf", "not", "if", "contains", "uniqueItems", "propertyNames", "patternProperties", "minProperties"}
_CHECKED |= {"maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
_CHECKED |= {"unevaluatedItems", "$dynamicRef", "$recursiveRef"}
_INHERITING = {"allOf", "oneOf", "properties", "discriminator"}
_KINDS: dict[str, Any] = dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"), list)
_KINDS |= dict.fromkeys((*NAMED_SCHEMAS, "dependentRequired"), dict)
_KINDS |= dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"), int)
_KINDS |= dict.fromkeys(("$ref", "pattern", "format"), str) | {"type": (str, list)}
_MOST_COMBINATIONS, _DEEPEST = 32, 64
_MOST_COLD_CHARS = 4000
_PATTERN_WORK = 500


class Schema:
    """`most_work` bounds the time for all questions together. Beyond it, every place allows anything."""

    def __init__(self, source: Any, most_work: int = 20_000) -> None:
        self.source, self.is_loose, self._work_left = source, False, most_work
        self._opened: dict[int, tuple[Any, list[Shape]]] = {}  # holds each node, or its id could pass to another
        self._places: dict[frozenset[int], Place] = {}
        self._patterns: dict[str, KeyPattern] = {}
        self._bases: set[int] = set()  # nodes that are being opened, and that their own branches may inherit from

    @property
    def root(self) -> "Place":
        return self.place(self.source)

    def place(self, *nodes: Any) -> "Place":
        """Where all of `nodes` apply."""
        nodes = tuple(node for node in nodes if node is not True and node != {})
        if (key := frozenset(map(id, nodes))) not in self._places:
            shapes = [Shape(self, ())]
            for node in nodes:
                shapes = self._both(shapes, self._open(node, 0))
            self._places[key] = Place(self, shapes)
        return self._places[key]

    def warmed(self) -> "Schema":
        """Answer now what the parser will ask of a large schema, since it asks on the engine's thread."""
        if len(str(self.source)) > _MOST_COLD_CHARS:
            for shape in self.root.shapes:
                for key in shape.keys if self.spend(len(shape.keys)) else ():
                    self.root.inside(key).lists("")
        return self

    def spend(self, work: int) -> bool:
        self._work_left -= work
        self.is_loose |= self._work_left < 0
        return self._work_left >= 0

    def matches(self, pattern: str, key: str) -> bool | None:
        """None if that is not known."""
        if pattern not in self._patterns:
            if self._work_left < 10 * (work := _PATTERN_WORK + len(pattern)):  # the rest of the schema comes first
                return None
            self.spend(work)
            self._patterns[pattern] = KeyPattern(pattern)
        return self._patterns[pattern].matches(key) if self.spend(1 + len(key) // 8) else None

    def target(self, reference: str) -> Any:
        """What a reference within the schema leads to; None if nothing."""
        try:
            base, pointer = urldefrag(urljoin(_id_of(self.source), reference))
        except ValueError:
            return None
        if pointer and not pointer.startswith("/"):
            return self._named.get("#" + pointer)
        node = self.source if reference.startswith("#") else self._named.get(base, self._named.get(reference))
        for step in unquote(pointer).split("/")[1:]:
            node = child(node, step)
        return node

    @cached_property
    def _named(self) -> Json:
        named: Json = {}

        def note(node: Json) -> Json:
            name = _id_of(node) or ("#" + str(node["$anchor"]) if "$anchor" in node else "")
            if name:
                with suppress(ValueError):  # no reference can lead to a malformed address
                    whole = name if name.startswith("#") else urljoin(_id_of(self.source), name).rstrip("#")
                    named.setdefault(whole, node)
            return node if self.spend(1) else {}

        rewritten(self.source, note)
        return named

    def _open(self, node: Any, depth: int) -> list["Shape"]:
        if id(node) in self._opened:
            self.is_loose |= id(node) in self._bases
            return self._opened[id(node)][1]
        self._opened[id(node)] = node, []  # a schema that is only itself allows nothing
        if node is False:
            return []
        shapes = [Shape(self, ())]
        if isinstance(node, dict) and depth < _DEEPEST and self.spend(1 + len(as_dict(node.get("properties"))) // 8):
            given = standard(node)
            part = {key: value for key, value in given.items() if isinstance(value, _KINDS.get(key, object))}
            self.is_loose |= len(part) < len(given) or any(part[key] is not False for key in part.keys() & _CHECKED)
            shapes = self._both(shapes, [Shape(self, (part,))])
            if part.keys() & _INHERITING:  # a branch that leads back here gets the plain keywords
                self._opened[id(node)] = node, shapes
                self._bases.add(id(node))
            for options in self._unions(part):
                shapes = self._both(shapes, [shape for option in options for shape in self._open(option, depth + 1)])
            self._bases.discard(id(node))
        else:
            self.is_loose |= node is not True
        self._opened[id(node)] = node, shapes
        return shapes

    def _unions(self, part: Json) -> Iterator[list[Any]]:
        """Lists of schemas, of each of which a value must match one."""
        if "$ref" in part:
            yield [self.target(part["$ref"])]
        yield from ([inner] for inner in part.get("allOf", ()))
        yield from (part[key] for key in ("anyOf", "oneOf") if key in part)
        if "if" in part:
            yield [
                {"allOf": [part["if"], part.get("then", True)]},
                {"allOf": [_failing(part["if"]), part.get("else", True)]},
            ]
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for key, then in part.get(keyword, {}).items():
                needs = {"required": then} if isinstance(then, list) else then
                yield [{"not": {"required": [key]}}, {"allOf": [{"required": [key]}, needs]}]

    def _both(self, some: list["Shape"], others: list["Shape"]) -> list["Shape"]:
        count = len(some) * len(others)
        if count > max(_MOST_COMBINATIONS, len(some), len(others)):
            self.is_loose = True
            return some
        if not self.spend(count + sum(len(shape.parts) for shape in (*some, *others)) // 8):
            return [Shape(self, ())]
        joined = ({id(part): part for part in one.parts + other.parts} for one in some for other in others)
        return [shape for parts in joined if (shape := Shape(self, tuple(parts.values()))).types]


class Shape:
    """One alternative: the values that meet the plain keywords of all its `parts`."""

    def __init__(self, schema: Schema, parts: tuple[Json, ...]) -> None:
        self.schema, self.parts = schema, parts

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def bounds(self, noun: str) -> tuple[int, int | None]:
        return max([0, *self.all("min" + noun)]), min(self.all("max" + noun), default=None)

    @cached_property
    def types(self) -> frozenset[str]:
        """With "number" comes "integer"."""
        if self.listed is not None:
            return frozenset(map(type_name, self.listed))
        return self._stated_types

    @cached_property
    def listed(self) -> list[Any] | None:
        """Its only values, if it lists them."""
        if not (lists := [*self.all("enum"), *([value] for value in self.all("const"))]):
            return None
        bans = [*self._negated("enum"), *([value] for value in self._negated("const"))]
        bans = [values for values in bans if isinstance(values, list)]
        if not self.schema.spend(sum(map(len, lists + bans)) // 2):
            return None
        types = self._stated_types
        first = lists[0] if "number" in types else map(_whole, lists[0])
        kept = {_identity(value): value for value in first if type_name(value) in types}
        for other in lists[1:]:
            spellings = set(map(_identity, other))
            kept = {text: value for text, value in kept.items() if text in spellings}
        for values in bans:
            for value in values:
                kept.pop(_identity(value), None)
        return list(kept.values())

    @cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys(str(key) for keys in self.all("required") for key in keys))

    @cached_property
    def keys(self) -> list[str]:
        """Those that it names, in their order."""
        named = [key for members in self.all("properties") for key in members]
        return list(dict.fromkeys([*named, *self.required, *(self.key_names or ())]))

    @cached_property
    def key_names(self) -> list[str] | None:
        """The only keys that it allows, if `propertyNames` lists them."""
        lists = [shape.listed for shape in self.schema.place(*self.all("propertyNames")).shapes]
        return None if None in lists else [name for names in lists for name in names or () if isinstance(name, str)]

    @property
    def prefix_length(self) -> int:
        return max(
            (len(items) for items in self.all("prefixItems") + self.all("items") if type(items) is list), default=0
        )

    def member(self, key: str | None) -> "Place":
        """None stands for a key that the schema does not name."""
        if [key] in self._negated("required") or (self.key_names is not None and key not in self.key_names):
            return self.schema.place(False)
        nodes = []
        for part in self.parts:
            patterned = {} if key is None else part.get("patternProperties", {})
            if patterned and not self.schema.spend(len(patterned)):
                continue
            found = {pattern: self.schema.matches(pattern, key or "") for pattern in patterned}
            nodes += [patterned[pattern] for pattern, is_match in found.items() if is_match]
            if key in part.get("properties", ()):
                nodes.append(part["properties"][key])
            elif all(is_match is False for is_match in found.values()):
                nodes.append(part.get("additionalProperties", True))
        if key is None and False in self.all("unevaluatedProperties") and not self.all("additionalProperties"):
            nodes.append(False)
        return self.schema.place(*nodes)

    def item(self, index: int) -> "Place":
        nodes = []
        for part in self.parts:
            first, rest = part.get("prefixItems", ()), part.get("items", True)
            if isinstance(rest, list):
                first, rest = rest, part.get("additionalItems", True)
            nodes.append(first[index] if index < len(first) else rest)
        return self.schema.place(*nodes)

    @cached_property
    def _stated_types(self) -> frozenset[str]:
        types = TYPES
        for stated in self.all("type"):
            names = _type_names(stated)
            self.schema.is_loose |= not names <= TYPES
            types &= names if names <= TYPES else TYPES
        for stated in self._negated("type"):
            types -= _type_names(stated)
        return frozenset() if any(rule is True or rule == {} for rule in self.all("not")) else types

    def _negated(self, keyword: str) -> list[Any]:
        small = (rule for rule in map(as_dict, self.all("not")) if len(rule) <= len(ANNOTATIONS))
        return [rule[keyword] for rule in small if rule.keys() - ANNOTATIONS == {keyword}]


class Place:
    """What may stand at one place in a value: anything that has one of its `shapes`."""

    def __init__(self, schema: Schema, shapes: list[Shape]) -> None:
        self.schema, self.shapes = schema, shapes
        self._inner: dict[str | int, Place] = {}

    @cached_property
    def types(self) -> frozenset[str]:
        """All of them where nothing fits, since a model may write a value even there."""
        return frozenset().union(*(shape.types for shape in self.shapes)) or TYPES

    def lists(self, text: str) -> bool:
        return text in self._words

    def inside(self, step: str | int) -> "Place":
        """The place of an object's key, or of a list's index."""
        step = step if isinstance(step, str) else min(step, _DEEPEST)
        if step not in self._inner:
            shapes: dict[Shape, None] = {}
            for shape in self.shapes:
                if ("object" if isinstance(step, str) else "array") in shape.types and self.schema.spend(1):
                    inner = shape.member(step) if isinstance(step, str) else shape.item(step)
                    shapes |= dict.fromkeys(inner.shapes if self.schema.spend(len(inner.shapes)) else ())
            # A branch that does not mention the key says nothing of what the others mean by it.
            self._inner[step] = Place(self.schema, [shape for shape in shapes if shape.parts])
        return self._inner[step]

    @cached_property
    def _words(self) -> set[str]:
        return {value for shape in self.shapes for value in shape.listed or () if isinstance(value, str)}


def _failing(test: Any) -> Json:
    """A schema that all values meet which fail `test`."""
    members = as_dict(as_dict(test).get("properties"))
    if len(members) == 1 and test.keys() <= {"properties", "required"} and test.get("required", []) in ([], [*members]):
        return {"properties": {key: {"not": rule} for key, rule in members.items()}}
    return {"not": test}


def _whole(value: Any) -> Any:
    """To a schema, 1.0 is the integer 1."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _identity(value: Any) -> str:
    return dumps(_whole(value))


def _type_names(stated: Any) -> set[str]:
    names = set(map(str, stated[:16] if isinstance(stated, list) else [stated]))
    return names | {"integer"} if "number" in names else names


def _id_of(node: Any) -> str:
    name = as_dict(node).get("$id", as_dict(node).get("id"))
    return name if isinstance(name, str) and "[" not in name else ""
