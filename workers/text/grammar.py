"""Write the Lark grammar, in llguidance's variety, for a reply that must match a format or make valid calls."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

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
_READABLE_KEY = re.compile(r'(?!\s)[^<>"\n]{1,256}(?<!\s)')  # between tags, where nothing can be escaped
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}  # as templates that print values spell them
_TEMPLATE_CHANNEL_HEAD = " to=functions.NAME<|channel|>commentary json<|message|>"
_MOST_SCHEMA_COPIES_BYTES = 8 << 20
_MOST_GBNF_WORK = 50_000_000  # rules times characters, since the converter may pass over all of it once for each rule
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|.)")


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
        self._roots: list[Json] = []  # rules are named by their identity, which must not pass to another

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
            return self._json(schemas.rewritten(wanted.value, schemas.respelt))
        if wanted.kind == "choice":
            return self._terminal(" | ".join(map(_literal, wanted.value)))
        if wanted.kind == "regex":
            return self._rule(_regex(wanted.value))
        lark = wanted.value if is_lark_syntax(wanted.value) else _from_gbnf(wanted.value)
        self.subgrammars.append({"name": "asked", "lark_grammar": lark})
        return "@asked"

    def _calls(self, demand: Demand, dialect: Dialect) -> str:
        form = dialect.calls
        arguments = {tool.name: self._arguments(tool.parameters, dialect) for tool in demand.tools}

        def any_call(head: str) -> str:
            return f"({' | '.join(f'{self._head(head, name)} {body}' for name, body in arguments.items())})"

        if dialect.has_channels:  # the model names the tool after the channel, and its template before
            return f"{any_call(form.opener + form.head)} | {any_call(_TEMPLATE_CHANNEL_HEAD)}"
        own_id = r'(", \"id\": \"" /[0-9A-Za-z]{9}/ "\"")?' if form.id_form and form.head.startswith("{") else ""
        call = self._rule(f"{any_call(form.head)} {own_id} {self._markup(form.tail)}")
        more = f"({self._markup(form.between)} {call})*" if demand.several_calls and form.between is not None else ""
        if not form.opener_written:
            opener = ""
        elif demand.call_required or demand.format:
            opener = self._markup(form.opener)
        else:
            opener = self._text_through(form.opener)
        return f"{opener} {self._markup(form.lead)} {call} {more} {self._markup(form.closer)}"

    def _head(self, form: str, name: str) -> str:
        if form.startswith("{"):  # cut as llguidance cuts JSON, or its lexer could not tell a call from a JSON answer
            key = form.split(", ")[1].removesuffix(": ")
            return " ".join(map(_literal, ["{", '"name"', ": ", json.dumps(name), ", ", key, ": "]))
        parts = re.split(r"\bID\b", form)
        return " /[0-9A-Za-z]{1,9}/ ".join(self._markup(part.replace("NAME", name)) for part in parts)

    def _arguments(self, root: Json, dialect: Dialect) -> str:
        self._roots.append(root := {"type": "object"} | root)
        if dialect.calls.quote == GEMMA_QUOTE:
            return self._gemma_value(root, "#")
        if dialect.calls.member:
            return self._tagged_arguments(root, dialect.calls.member)
        if schemas.keywords(root) <= _PLAIN_OBJECT and _declared(root) == root.get("properties"):
            root = {"additionalProperties": False} | root  # a tool has no use for arguments that it did not declare
        return self._json(root)

    def _tagged_arguments(self, root: Json, form: str) -> str:
        """Arguments that each stand between tags, strings bare and other values as JSON."""
        pointer = str(root.get("$ref", "#"))  # Pydantic writes a recursive model as a reference
        schema = schemas.lookup(root, pointer)
        if not isinstance(schema, dict):
            raise Unenforceable("$ref leads nowhere")
        if unsupported := sorted((schemas.keywords(schema) | schemas.keywords(root) - {"$ref"}) - _PLAIN_OBJECT):
            raise Unenforceable(f"{unsupported[0]} is not supported at the top level of this model's tool calls")
        before, _, after = form.partition("VALUE")
        closer = after.strip()
        lead, _, trail = after.partition(closer)

        def member(key: str | None, place: str, bare: list[Json]) -> str:
            opening, _, closing = before.replace("IS_STRING", "true" if bare else "false").partition("KEY")
            head = [self._markup(opening), _ANY_KEY if key is None else _literal(key), self._markup(closing)]
            if bare:
                body = self._text_through(closer, bare, lead)
            else:
                plain = [b for b in schemas.branches(root, schemas.lookup(root, place)) if not schemas.listed_values(b)]
                kinds = {kind for branch in plain for kind in schemas.types(root, branch)}
                values = [self._json(root, place), *(words for kind, words in _PYTHON_WORDS.items() if kind in kinds)]
                body = f"({' | '.join(values)}) {self._markup(lead + closer)}"
            return " ".join([*head, body, self._markup(trail)])

        members, others = {}, schemas.child(pointer, "additionalProperties")
        # The parser types an undeclared argument by its looks, so only JSON keeps to a schema there.
        rule = schema.get("additionalProperties", True)
        any_text: list[Json] = [{}] if rule is True or rule == {} else []
        for key, value in _declared(schema).items():
            if not _READABLE_KEY.fullmatch(key):
                raise Unenforceable(f"this model's tool calls cannot spell the key {key!r} in properties")
            if key in schema.get("properties", ()):
                place = schemas.child(pointer, "properties", key)
                members[key] = member(key, place, schemas.bare_strings(root, value))
            else:
                members[key] = member(key, others, any_text)
        if not members and "properties" not in schema and rule is not False:
            as_json = f" | {member(None, others, [])}" if "IS_STRING" in form else ""
            arguments = f"({member(None, others, any_text)}{as_json})*"
        else:
            arguments = self._members(members, schema.get("required", ()), "")
        leaves_blank_line = "IS_STRING" in form and not schema.get("required")  # as DeepSeek writes no arguments
        return f'({arguments} | "\\n")' if leaves_blank_line else arguments

    def _gemma_value(self, root: Json, pointer: str) -> str:
        """Gemma's own syntax as far as the schema is plain, and JSON, which the parser also reads, below that."""
        schema = schemas.lookup(root, pointer)
        used = schemas.keywords(schema) if isinstance(schema, dict) else set()
        is_free = not used and schema is not False
        if (identity := "anything" if is_free else (id(root), pointer)) in self._named:
            return self._named[identity]
        name = self._named[identity] = f"value{len(self._named)}"
        kind = schema.get("type") if used else None
        quote = self._markup(GEMMA_QUOTE)

        def inner(*steps: object) -> str:
            return self._gemma_value(root, schemas.child(pointer, *steps))

        def listing(opener: str, item: str, closer: str) -> str:
            return f'"{opener}" ({item} ("," {item})*)? "{closer}"'

        if is_free:
            scalar, text = self._json({"type": ["number", "boolean", "null"]}), self._text_through(GEMMA_QUOTE)
            entry = f'{_ANY_KEY} ":" {name}'
            body = f"{scalar} | {quote} {text} | {listing('[', name, ']')} | {listing('{', entry, '}')}"
        elif "$ref" in used and used <= {"$ref", "type"} and schemas.lookup(root, str(schema["$ref"])) is not None:
            body = self._gemma_value(root, schema["$ref"])
        elif used == {"anyOf"} and isinstance(schema["anyOf"], list) and schema["anyOf"]:
            body = " | ".join(inner("anyOf", index) for index in range(len(schema["anyOf"])))
        elif bare := schemas.bare_strings(root, schema):
            body = f"{quote} {self._text_through(GEMMA_QUOTE, bare, null=False)}"
            body += ' | "null"' * any(None in _words(branch) for branch in bare)
        elif kind == "array" and used <= {"type", "items"} and not isinstance(schema.get("items"), list):
            body = listing("[", inner("items"), "]")
        elif kind == "object" and used <= {"type", "additionalProperties"} and False not in schema.values():
            body = listing("{", f'{_ANY_KEY} ":" {inner("additionalProperties")}', "}")
        elif kind == "object" and used <= _PLAIN_OBJECT and _has_plain_keys(schema):
            keys = sorted(schema["properties"], key=str.lower)
            members = {key: f"{_literal(key + ':')} {inner('properties', key)}" for key in keys}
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

    def _json(self, root: Any, pointer: str = "#") -> str:
        """JSON that matches the part of `root` at `pointer`."""
        if pointer != "#":
            part = schemas.lookup(root, pointer)
            if '"$ref"' in json.dumps(part):  # its references need the rest of the schema
                part = {"$ref": f"#/$defs/all{pointer[1:]}", "$defs": {"all": schemas.rewritten(root, _moved)}}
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

    def _text_through(self, marker: str, branches: Sequence[Json] = ({},), lead: str = "", null: bool = True) -> str:
        """Text that fits one of `branches`, then `lead` and `marker`, be that a token or spelt out."""
        options = [option for branch in branches for option in _texts(branch, null)]
        if _ANY_TEXT in options:
            text, lead = _ANY_TEXT, ""
        else:
            inner_marker = f"/(?s:.*){_escaped(marker)}(?s:.*)/"
            text = self._terminal(f"({' | '.join(options)}) & ~{inner_marker}")
        spelt = self._rule(f"{text} {_literal(lead + marker)}", "[lazy]")
        plain, *rest = self._vocabulary.split_markers(marker)
        if not rest:
            return spelt
        return f"({spelt} | {self._terminal(f'{text} {_literal(lead + plain)}')} {self._markup(''.join(rest))})"

    def _terminal(self, body: str) -> str:
        """One lexeme, however many alternatives it has, where a rule would give the parser an item for each."""
        return self._rule(body, kind="TEXT")

    def _rule(self, body: str, attribute: str = "", kind: str = "rule") -> str:
        if (key := (body, attribute, kind)) not in self._named:
            name = self._named[key] = f"{kind}{len(self._named)}"
            self.rules.append(f"{name}{attribute}: {body}")
        return self._named[key]


def _from_gbnf(text: str) -> str:
    def spelt_out(escape: re.Match[str]) -> str:
        """The converter drops a code point's leading zeros, and then takes the next characters for its digits."""
        if not (digits := escape[1] or escape[2]):
            return escape[0]
        code = int(digits, 16)
        return f"\\x{code:02x}" if code < 0x80 else chr(code).encode().decode()  # a surrogate raises

    if text.count("::=") * len(text) > _MOST_GBNF_WORK:
        raise Unenforceable("it has too many rules for GBNF; write it in Lark")
    try:
        return gbnf_to_lark(_GBNF_ESCAPE.sub(spelt_out, text))
    except Exception as error:  # the converter has no exception of its own
        raise Unenforceable(str(error)) from None


def _words(branch: Json) -> list[Any]:
    """The values that a branch of bare strings lists, with None for null."""
    kinds = schemas.types({}, branch)
    listed = schemas.listed_values(branch)
    return [word for word in ([None] if listed is None else listed) if ("null" if word is None else "string") in kinds]


def _texts(branch: Json, null: bool) -> list[str]:
    """Terminals for a branch of bare strings."""
    words = [_literal("null" if word is None else word) for word in _words(branch) if null or word is not None]
    if schemas.listed_values(branch) is not None or branch.get("type") == "null":
        return words
    rules = [_regex(branch["pattern"])] if "pattern" in branch else []
    least, most = branch.get("minLength", 0), branch.get("maxLength", "")
    if not f"{least}{most}".isdecimal():
        raise Unenforceable("minLength and maxLength must be whole numbers")
    rules += [f"/(?s:.{{{least},{most}}})/"] if (least, most) != (0, "") else []
    return [*words, " & ".join(rules) or _ANY_TEXT]


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"  # digits and word characters are ASCII, as in a JSON schema


def _escaped(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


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


def _moved(schema: Json) -> Json:
    """Keep a local reference true once its root stands under $defs."""
    moved = {key: value for key, value in schema.items() if key not in ("$id", "$schema")}
    return moved | ({"$ref": "#/$defs/all" + ref[1:]} if (ref := str(schema.get("$ref"))).startswith("#") else {})
