"""Write the Lark grammar, in llguidance's variety, for a reply that must match a format or make valid calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from workers.messages import Format, Json, Tool
from workers.text import schemas
from workers.text.dialects import CHANNEL_ANSWER, CHANNEL_TURN, GEMMA_QUOTE, Dialect
from workers.text.parser import Phase
from workers.text.vocabulary import Vocabulary

# With fixed separators most of a record is forced, and no reply can spend its budget on whitespace.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.*)/"
_NOTHING = '""'
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_MOST_SCHEMA_COPIES_BYTES = 8 << 20


class Unenforceable(Exception):
    pass


@dataclass(frozen=True)
class Demand:
    """What a request asks of the answer."""

    phase: Phase = Phase.ANSWER
    format: Format | None = None
    tools: tuple[Tool, ...] = ()
    call_required: bool = False
    several_calls: bool = False


def write_grammar(demand: Demand, dialect: Dialect | None, vocabulary: Vocabulary) -> str:
    """Return it in the JSON form that LLMatcher takes. Reasoning is left out: the matcher rests during it."""
    writer = _Writer(vocabulary)
    start = writer.reply(demand, dialect) if dialect else writer.format(demand.format)
    main = "\n".join(["%llguidance {}", f"start: {start}", *writer.rules])
    return json.dumps({"grammars": [{"lark_grammar": main}, *writer.subgrammars]})


class _Writer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.rules: list[str] = []
        self.subgrammars: list[Json] = []
        self._vocabulary = vocabulary
        self._named: dict[object, str] = {}
        self._copied_bytes = 0

    def reply(self, demand: Demand, dialect: Dialect) -> str:
        gap = self._markup(CHANNEL_TURN) if dialect.has_channels else '("\\n" | "\\n\\n")?'
        options = [self._calls(demand, dialect)] if demand.tools else []
        header = self._markup(CHANNEL_ANSWER) if dialect.has_channels and demand.phase is not Phase.ANSWER else ""
        if demand.format and not demand.call_required:
            options.append(f"{header} {self.format(demand.format)}")
        elif not demand.call_required and dialect.has_channels:
            options.append(f"{header} {_ANY_TEXT}")
        elif not demand.call_required:
            options.append(_ANY_TEXT if dialect.calls.opener_written else r"/(?s:\s*[^\s{].*)/")
            gap = gap if not dialect.calls.opener_written else ""  # the text takes the blank lines in
        answer = f"({' | '.join(options)})"
        if demand.phase is Phase.OPENING and dialect.reasoning:
            return f"({self._markup(dialect.reasoning.open)} {gap})? {answer}"
        return f"{gap} {answer}" if demand.phase is Phase.REASONING else answer

    def format(self, wanted: Format | None) -> str:
        assert wanted
        if wanted.kind == "json":
            return self._json(wanted.value)
        if wanted.kind == "choice":
            return self._rule(" | ".join(map(_literal, wanted.value)))
        if wanted.kind == "regex":
            return self._rule(f"/{regex_to_lark(wanted.value)}/")
        try:
            self.subgrammars.append({"name": "asked", "lark_grammar": any_to_lark(wanted.value)})
        except Exception as error:  # the converter has no exception of its own
            raise Unenforceable(str(error)) from None
        return "@asked"

    def _calls(self, demand: Demand, dialect: Dialect) -> str:
        form = dialect.calls
        options = [
            f"{self._head(form.head, tool.name)} {self._arguments(tool.parameters, dialect)}" for tool in demand.tools
        ]
        call = self._rule(f"({' | '.join(options)}) {self._markup(form.tail)}")
        more = f"({self._markup(form.between)} {call})*" if demand.several_calls and form.between is not None else ""
        if not form.opener_written:
            opener = ""
        elif demand.call_required or demand.format or dialect.has_channels:
            opener = self._markup(form.opener)
        else:
            opener = self._text_through(form.opener)
        return f"{opener} {self._markup(form.lead)} {call} {more} {self._markup(form.closer)}"

    def _head(self, form: str, name: str) -> str:
        if form.startswith("{"):  # cut as llguidance cuts JSON, or its lexer could not tell a call from a JSON answer
            key = form.split(", ")[1].removesuffix(": ")
            return " ".join(map(_literal, ["{", '"name"', ": ", json.dumps(name), ", ", key, ": "]))
        return " /[0-9A-Za-z]{1,9}/ ".join(self._markup(part.replace("NAME", name)) for part in form.split("ID"))

    def _arguments(self, root: Json, dialect: Dialect) -> str:
        root = {"type": "object"} | root
        if dialect.calls.quote == GEMMA_QUOTE:
            return self._gemma_value(root, "#")
        form = dialect.calls.member
        if not form:
            return self._json(root)
        (schema, *others), pointer = schemas.branches(root, root), "#"
        if "$ref" in root:  # as Pydantic writes a recursive model
            schema, pointer = schemas.lookup(root, str(root["$ref"])) or {}, root["$ref"]
        if unsupported := sorted(schemas.keywords(schema) - _PLAIN_OBJECT) or ["anyOf"] * bool(others):
            raise Unenforceable(f"{unsupported[0]} cannot be enforced at the top level of this model's tool calls")
        before, _, after = form.partition("VALUE")
        closer = after.strip()
        lead, _, trail = after.partition(closer)

        def member(key: str, words: list[str] | bool, value: str) -> str:
            head = self._markup(before.replace("IS_STRING", "true" if words else "false").replace("KEY", key))
            body = self._text_through(closer) if words is True else f"{value} {self._markup(lead + closer)}"
            return f"{head} {body} {self._markup(trail)}"

        members = {}
        for key, value in _declared(schema).items():
            words = schemas.bare_strings(root, value)
            if isinstance(words, list):
                members[key] = member(key, words, f"({' | '.join(map(_literal, words))})")
            else:
                reference = schemas.child(pointer, "properties", key) if key in schema.get("properties", ()) else None
                members[key] = member(key, words, "" if words else self._json(root, reference, value))
        if "properties" not in schema and schema.get("additionalProperties") is not False:
            opening, _, closing = before.replace("IS_STRING", "true").partition("KEY")
            any_key = f"{self._markup(opening)} /[\\w.-]{{1,64}}/ {self._markup(closing)}"
            extra = f"({any_key} {self._text_through(closer)} {self._markup(trail)})*"
        else:
            extra = ""
        return f"{self._members(members, schema.get('required', ()), '')} {extra}"

    def _gemma_value(self, root: Json, pointer: str) -> str:
        """Gemma's own syntax as far as the schema is plain, and JSON, which the parser also reads, below that."""
        if (identity := (id(root), pointer)) in self._named:
            return self._named[identity]
        name = self._named[identity] = f"value{len(self._named)}"
        schema = schemas.lookup(root, pointer)
        used = schemas.keywords(schema) if isinstance(schema, dict) else set()
        kind = schema.get("type") if used else None
        quote = self._markup(GEMMA_QUOTE)

        def inner(*steps: object) -> str:
            return self._gemma_value(root, schemas.child(pointer, *steps))

        if "$ref" in used and used <= {"$ref", "type"} and schemas.lookup(root, str(schema["$ref"])) is not None:
            body = self._gemma_value(root, schema["$ref"])
        elif used == {"anyOf"} and isinstance(schema["anyOf"], list) and schema["anyOf"]:
            body = " | ".join(inner("anyOf", index) for index in range(len(schema["anyOf"])))
        elif schemas.types(root, schema) == {"string"} and (words := schemas.bare_strings(root, schema)):
            listed = f"({' | '.join(map(_literal, words))}) {quote}" if isinstance(words, list) else ""
            body = f"{quote} {listed or self._text_through(GEMMA_QUOTE)}"
        elif kind == "array" and used == {"type", "items"}:
            body = f'"[" ({inner("items")} ("," {inner("items")})*)? "]"'
        elif kind == "object" and used <= _PLAIN_OBJECT and _has_plain_keys(schema):
            members = {key: f"{_literal(key + ':')} {inner('properties', key)}" for key in sorted(schema["properties"])}
            body = '"{" ' + self._members(members, schema.get("required", ()), '","') + ' "}"'
        else:
            body = self._json(root, pointer)
        self.rules.append(f"{name}: {body}")
        return name

    def _members(self, members: dict[str, str], required: Sequence[str], separator: str) -> str:
        """Members in order, each optional unless required, with `separator` only between them."""
        first = later = _NOTHING
        for key, member in reversed(members.items()):
            rule = self._rule(member)
            first = self._rule(f"{rule} {later}" + ("" if key in required else f" | {first}"))
            later = self._rule(f"({separator} {rule}){'' if key in required else '?'} {later}")
        return first

    def _json(self, root: Any, pointer: str | None = "#", part: Any = None) -> str:
        """JSON that matches the part of `root` at `pointer`."""
        if pointer != "#":
            part = schemas.lookup(root, pointer) if pointer else part
            if '"$ref"' in json.dumps(part):  # its references need the rest of the schema
                part = {"$ref": f"#/$defs/all{str(pointer)[1:]}", "$defs": {"all": _moved(root, "#/$defs/all")}}
            root = part
        if root is False:
            raise Unenforceable("the schema false allows nothing")
        text = json.dumps((root if isinstance(root, dict) else {}) | {"x-guidance": _JSON_STYLE})
        self._copied_bytes += len(text)
        if self._copied_bytes > _MOST_SCHEMA_COPIES_BYTES:
            raise Unenforceable("too many properties use $ref")
        return self._rule(f"%json {text}")

    def _markup(self, text: str) -> str:
        """Our own markup, in which each marker must be named by its id."""
        ids, parts = self._vocabulary.markers, self._vocabulary.split_markers(text)
        return " ".join(f"<[{ids[part]}]>" if i % 2 else _literal(part) for i, part in enumerate(parts) if part)

    def _text_through(self, marker: str) -> str:
        """Any text, up to and with `marker`, whether the model writes that as a token or spells it out."""
        spelt = self._rule(f"{_ANY_TEXT} {_literal(marker)}", "[lazy]")
        lead, *rest = self._vocabulary.split_markers(marker)
        if not rest:
            return spelt
        text = f"/(?s:.*){regex_to_lark(lead)}/"
        return f"({spelt} | {text} {self._markup(''.join(rest))})"

    def _rule(self, body: str, attribute: str = "") -> str:
        if (body, attribute) not in self._named:
            name = self._named[body, attribute] = f"rule{len(self._named)}"
            self.rules.append(f"{name}{attribute}: {body}")
        return self._named[body, attribute]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _declared(schema: Json) -> Json:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise Unenforceable("properties must be an object, and required a list")
    extra = schema.get("additionalProperties", True)
    return properties | {str(key): extra for key in required if str(key) not in properties}


def _has_plain_keys(schema: Json) -> bool:
    keys = _declared(schema).keys()
    return "properties" in schema and keys == schema["properties"].keys() and all(map(str.isidentifier, keys))


def _moved(schema: Any, base: str) -> Any:
    """A copy of `schema` whose local references still hold once it stands at `base`."""
    if isinstance(schema, list):
        return [_moved(item, base) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: base + value[1:] if key == "$ref" and str(value).startswith("#") else _moved(value, base)
        for key, value in schema.items()
        if not (key in ("$id", "$schema") and isinstance(value, str))
    }
