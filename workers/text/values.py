"""Write the rules for values that match a schema, as JSON or as a family spells a call's arguments."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from workers.text.dialects import Calls, dumps, type_name
from workers.text.exponents import with_exponent
from workers.text.lark import ANY_TEXT, MOST_IN_ANY_ORDER, Rules, Unenforceable, literal, one_of
from workers.text.patterns import any_match, whole_match, without_assertions
from workers.text.schemas import Place, Schema, Shape

JSON = Calls("", "")
Member = Callable[[str, str | None, Place], str | None]  # a key's rule, the key if it is known, and its value's place

_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
}
_KEYWORDS["integer"] = _KEYWORDS["number"]
_DATE, _TIME = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])", r"\d\d:[0-5]\d:[0-6]\d(\.\d+)?([Zz]|[+-]\d\d:\d\d)"
# llguidance knows these formats in JSON. Between other quotes, or none, their outlines stand in for them.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": r"P[\dYMWDTHS]+",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
    "email": r"[^\s@]+@[\w.-]+",
    "hostname": r"[a-zA-Z\d.-]+",
    "ipv4": r"\d{1,3}(\.\d{1,3}){3}",
    "ipv6": r"[\da-fA-F:.]+",
    "uri": r"[a-zA-Z][a-zA-Z\d+.-]*:\S*",
}
_PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}
_EXACT_FORMATS = ("uuid", "ipv4")  # the others let through such things as 29 February of any year
# A surrogate comes only in a pair.
_CODE = r"u([0-9a-cA-Ce-fE-F]H{3}|[dD][0-7]HH|[dD][89abAB]HH\\u[dD][c-fC-F]HH)".replace("H", "[0-9a-fA-F]")
_CHARACTER = rf'([^"\\\x00-\x1F\x7F]|\\(["\\\/bfnrt]|{_CODE}))'
# Only what an encoder would escape, since each further spelling of the named keys must be kept from the others.
_QUOTED_KEY = rf"/{_CHARACTER}*/ & /([^\\]|\\[^u]|\\u([^0]|0[^0]|00[^2-7]|00(2[67]|3[ceCE]|7[fF])))*/"
_PLAIN_KEY = re.compile(r"[ !#-%(-.0-;=?-\[\]-~]*")
_BARE_KEY = r"""[^\s/:"',{}\[\]<>]([^\n:"',{}\[\]<>]{0,126}[^\s:"',{}\[\]<>])?"""
# The parser looks for a schema's own keys by name, so these may hold more.
_NAMED_BARE_KEY = r"""(?!\s)[^\n"'{},<>]{1,128}(?<!\s)"""
_TAGGED_KEY, _PYTHON_KEY = r'(?!\s)[^<>"\n]{1,256}(?<!\s)', _NAMED_BARE_KEY
_MOST_KEYS = 1000


class Values:
    """One schema's rules. Each method returns None where no value can match."""

    def __init__(self, rules: Rules, schema: Schema, form: Calls, deepest: int | None, keeps_order: bool) -> None:
        """Below `deepest` levels, anything goes. `keeps_order` is for objects that have no optional keys to skip."""
        self._rules, self._schema, self._form = rules, schema, form
        self._levels_left, self._keeps_order = deepest, keeps_order
        self._names: dict[object, str | None] = {}
        # With fixed separators most of a record is forced, and no reply can spend its budget on whitespace.
        separator = ", " if form.member else form.separator or ", "
        self._indent = r"/[ \n]{1,40}/?" if "\n" in separator else ""
        self._comma = f'"," {self._indent}' if self._indent else literal(separator)
        self._colon = literal(":" if separator == "," else ": ")
        self._has_bare_keys = form.quote != '"'

    def arguments(self) -> str | None:
        shapes = [shape for shape in self._schema.root.shapes if "object" in shape.types]
        self._schema.is_loose |= any(shape.listed is not None for shape in shapes)
        if not self._form.member:
            return one_of(self._object(shape, is_call=True) for shape in shapes)
        member = self._tagged_member if self._form.is_tagged else self._python_member
        separator = self._rules.markup(self._form.separator)
        return one_of(self._members(shape, member, separator, is_call=True) for shape in shapes)

    def value(self, place: Place) -> str | None:
        return self._named(place, "value", lambda place: one_of(self._options(place, skipped=())))

    def _named(self, place: Place, kind: str, write: Callable[[Place], str | None]) -> str | None:
        """Name the rule before it is written, so that it can hold itself."""
        levels, anything = self._levels_left, self._schema.place()
        if levels == 0 and place.shapes and place is not anything:
            place, self._schema.is_loose = anything, True
        if (key := (place, kind, place is anything or levels)) not in self._names:
            name = self._names[key] = self._rules.new_name()
            self._levels_left = levels and levels - 1
            body = write(place)
            self._levels_left = levels
            self._rules.lines.append(f"{name}: {body or literal('null')}")
            self._names[key] = body and name
        return self._names[key]

    def _options(self, place: Place, skipped: tuple[str, ...]) -> Iterator[str | None]:
        for shape in place.shapes:
            types = shape.types - {*skipped} - ({"integer"} if "number" in shape.types else set())
            if shape.listed is not None:
                yield self._listed([value for value in self._values_of(shape) if type_name(value) not in skipped])
                continue
            for kind in sorted(types):
                if kind in ("boolean", "null"):
                    yield self._listed([None] if kind == "null" else [True, False])
                elif kind == "object":
                    yield self._object(shape)
                elif kind == "array":
                    items = self._items(shape, self.value, self._comma)
                    yield items and f'"[" {self._indent} {items} {self._indent} "]"'
                else:
                    yield self._string(shape) if kind == "string" else self._scalar(shape, kind)

    def _values_of(self, shape: Shape) -> list[Any]:
        if shape.listed and any(shape.all(key) for kind in shape.types for key in _KEYWORDS.get(kind, ())):
            self._schema.is_loose = True
        return shape.listed or []

    def _listed(self, values: list[Any]) -> str | None:
        rules, form = self._rules, self._form
        options = [self._json({"const": value}) for value in values if isinstance(value, dict | list)]
        words = [value for value in values if isinstance(value, str)]
        spellings = [dumps(value) for value in values if not isinstance(value, dict | list)]
        if form.is_python or form.is_tagged or self._has_bare_keys:
            spellings += [_PYTHON_WORDS[word] for word in spellings if word in _PYTHON_WORDS]
        spellings += map(repr, words * form.is_python)
        options += [rules.terminal(" | ".join(map(literal, spellings)))] if spellings else []
        if words and self._has_bare_keys:
            options.append(f"{rules.markup(form.quote)} {rules.text_through(form.quote, list(map(literal, words)))}")
        return one_of(options)

    def _string(self, shape: Shape) -> str | None:
        rules, form, as_json = self._rules, self._form, self._scalar(shape, "string")
        if as_json and self._has_bare_keys:
            return f"{rules.markup(form.quote)} {rules.text_through(form.quote, [self._text(shape)])}"
        if not as_json or not form.is_python:
            return as_json
        if (text := self._text(shape)) == ANY_TEXT:
            return one_of(rf"""/{mark}([^{mark}\\]|\\(["'\\\/bfnrt]|{_CODE}))*{mark}/""" for mark in "\"'")
        return one_of([as_json, rules.terminal(rf""" "'" ({text} & /[^'\\]*/) "'" """)])

    def _scalar(self, shape: Shape, kind: str) -> str | None:
        """As JSON, with as many of its keywords as llguidance can compile together."""
        kept: list[Any] = []
        for keyword, given in [(name, value) for name in _KEYWORDS[kind] for value in shape.all(name)]:
            attempts = [given, without_assertions(given)] if keyword == "pattern" else [given]
            for attempt in attempts:
                fault = self._rules.fault_of(_json_rule({"type": kind, "allOf": [*kept, {keyword: attempt}]}))
                if "Unsatisfiable" in fault:
                    return None
                if not fault:
                    kept.append({keyword: attempt})
                    break
                self._schema.is_loose = True
        self._schema.is_loose |= any(name not in _EXACT_FORMATS for name in shape.all("format") if kind == "string")
        keywords = {keyword for rule in kept for keyword in rule}
        if kind == "string" and keywords <= {"minLength", "maxLength"}:  # llguidance's own strings lack some escapes
            least, most = shape.bounds("Length")
            string = f'/"{_CHARACTER}{{{least},{"" if most is None else most}}}"/'
            if not self._rules.fault_of(string):
                return self._rules.terminal(string)
        plain = self._json({"type": kind} | ({"allOf": kept} if kept else {}))
        if kind == "number" and kept and "multipleOf" not in keywords and (scientific := with_exponent(kept)):
            return one_of([plain, self._rules.terminal(scientific)])
        return plain

    def _text(self, shape: Shape) -> str:
        """A terminal for a string that has no escapes."""
        least, most = shape.bounds("Length")
        wanted = [f"/(?s:.{{{least},{'' if most is None else most}}})/"] * ((least, most) != (0, None))
        patterns = list(map(without_assertions, shape.all("pattern")))
        wanted += map(any_match, patterns + [f"^{_FORMATS[name]}$" for name in shape.all("format") if name in _FORMATS])
        kept = [rule for rule in wanted if not self._rules.fault_of(rule)]
        self._schema.is_loose |= kept != wanted or patterns != shape.all("pattern") or bool(shape.all("format"))
        return f"({' & '.join(kept)})" if kept else ANY_TEXT

    def _json(self, schema: Any) -> str:
        return self._rules.rule(_json_rule(schema))

    def _items(self, shape: Shape, write: Callable[[Place], str | None], separator: str) -> str | None:
        first: list[str] = []
        while (item := write(place := shape.item(len(first)))) and len(first) < shape.prefix_length:
            first.append(item)
        least, most = shape.bounds("Items")
        lists = [each.listed for each in place.shapes]
        if True in shape.all("uniqueItems") and not first and None not in lists and most != 0:
            values = {dumps(value): value for listed in lists for value in listed or ()}.values()
            if least <= len(values) and 0 < len(values) <= MOST_IN_ANY_ORDER:
                places = (self._schema.place({"const": value}) for value in values)
                return self._rules.any_order([], list(filter(None, map(write, places))), separator, None, (least, most))
        return self._rules.series(first, item, separator, least, most)

    def _object(self, shape: Shape, is_call: bool = False) -> str | None:
        may_escape = not self._keeps_order or len(shape.keys) > len(shape.required)  # a forced key needs one spelling

        def member(key_rule: str, key: str | None, place: Place) -> str | None:
            if key is not None and not (self._has_bare_keys and re.fullmatch(_NAMED_BARE_KEY, key)):
                spellings = [dumps(key), *[repr(key)] * self._form.is_python]
                escaped = [f'/"/ {_any_spelling(key)} /"/'] if may_escape and not _PLAIN_KEY.fullmatch(key) else []
                key_rule = self._rules.terminal(" | ".join([*map(literal, spellings), *escaped]))
            elif not self._has_bare_keys:
                marks = ["'"] * self._form.is_python + ['"']
                quoted = (rf"{literal(mark)} ({key_rule} & /([^{mark}\\]|\\.)*/) {literal(mark)}" for mark in marks)
                key_rule = self._rules.terminal(" | ".join(quoted))
            value = self.value(place)
            return value and f"{key_rule} {self._colon} {value}"

        members = self._members(shape, member, self._comma, is_call, _QUOTED_KEY * (not self._has_bare_keys))
        return members and f'"{{" {self._indent} {members} {self._indent} "}}"'

    def _members(self, shape: Shape, member: Member, separator: str, is_call: bool, any_key: str = "") -> str | None:
        rules = self._rules
        if len(shape.keys) > _MOST_KEYS:
            shape, self._schema.is_loose = self._schema.place().shapes[0], True
        written = {key: member(literal(key), key, shape.member(key)) for key in shape.keys}
        named = {key: rules.rule(body) for key, body in written.items() if body}
        if not named.keys() >= set(shape.required):
            return None
        is_stated = shape.all("additionalProperties") or shape.all("patternProperties") or not shape.all("properties")
        # A tool has no use for arguments that it did not declare.
        other = self._others(shape, member, any_key) if is_stated or not is_call else None
        other = other and rules.rule(other)
        required = [rule for key, rule in named.items() if key in shape.required]
        optional = [rule for key, rule in named.items() if key not in shape.required]
        if not named:
            return rules.series([], other, separator, *shape.bounds("Properties"))
        is_invited = bool(other and is_stated)
        is_fixed = not optional and not is_invited and (self._keeps_order or len(required) == 1)
        if is_fixed or len(required) > MOST_IN_ANY_ORDER:
            rest = one_of([*optional, other])
            return f" {separator} ".join(required) + (f" ({separator} {rest})*" if rest else "")
        return rules.any_order(required, optional, separator, other, shape.bounds("Properties"), is_invited)

    def _others(self, shape: Shape, member: Member, any_key: str) -> str | None:
        """A member whose key the schema does not name."""
        rules, names = self._rules, self._schema.place(*shape.all("propertyNames")).shapes
        is_python = self._form.member and not self._form.is_tagged
        limits = [any_key or ("/[A-Za-z_][A-Za-z0-9_]{0,63}/" if is_python else whole_match(_BARE_KEY))]
        taken = [_any_spelling(key) if any_key else literal(dumps(key)[1:-1]) for key in shape.keys]
        limits += [f"~({' | '.join(taken)})"] if taken else []
        limits += [self._text(names[0])] if len(names) == 1 and names[0].parts else []
        patterned = [pair for members in shape.all("patternProperties") for pair in members.items()]
        matches = [any_match(without_assertions(pattern)) for pattern, _ in patterned]
        if any(map(rules.fault_of, matches)):
            return member(rules.terminal(" & ".join(limits)), None, self._schema.place())
        kinds = [([match], self._schema.place(node)) for match, (_, node) in zip(matches, patterned, strict=True)]
        kinds.append(([f"~{match}" for match in matches], shape.member(None)))
        return one_of(
            member(rules.terminal(" & ".join(limits + more)), None, place) for more, place in kinds if place.shapes
        )

    def _python_member(self, key_rule: str, key: str | None, place: Place) -> str | None:
        _require_readable(key, _PYTHON_KEY)
        value = self.value(place)
        return value and f'{key_rule} "=" {value}'

    def _tagged_member(self, key_rule: str, key: str | None, place: Place) -> str | None:
        """A member between tags, where a string is bare and any other value is JSON or more members."""
        _require_readable(key, _TAGGED_KEY)
        rules = self._rules
        before, _, after = self._form.member.partition("VALUE")
        lead, closer, trail = after.partition(after.strip().partition("KEY")[0])
        says_kind = "IS_STRING" in before or "TYPE" in before

        def spelt(form: str, is_string: bool) -> str:
            kinds = '"string"' if is_string else "/number|integer|boolean|null|array|object/"
            holes = {"KEY": key_rule, "TYPE": kinds}
            parts = re.split("(KEY|TYPE)", form.replace("IS_STRING", dumps(is_string)))
            return " ".join(holes.get(part) or rules.markup(part) for part in parts)

        def text(place: Place) -> str | None:
            shapes = [shape for shape in place.shapes if "string" in shape.types]
            options = [literal(word) for shape in shapes for word in self._values_of(shape) if isinstance(word, str)]
            options += (free := [self._text(shape) for shape in shapes if shape.listed is None])
            if free and not says_kind and place.types - {"string", "null"}:
                # The lexer cannot hold free text and JSON open at once, so the parser goes by the value's looks.
                options, self._schema.is_loose = [ANY_TEXT], self._schema.is_loose or bool(shapes[0].parts)
            elif free and not says_kind and "null" in place.types:
                options += ['"null"', '"None"']
            if self._form.has_cdata and ANY_TEXT not in options:
                options += [f'"<![CDATA[" {option} "]]>"' for option in free]
            return rules.text_through(closer, options, lead) if options else None

        def other(place: Place) -> str | None:
            if (
                not says_kind
                and not self._form.item
                and any(s.listed is None and "string" in s.types for s in place.shapes)
            ):
                return None
            nests = ("object", "array") * bool(self._form.item)
            options = list(self._options(place, skipped=("string", *nests)))
            for shape in place.shapes * bool(nests):
                self._schema.is_loose |= shape.listed is not None and bool(shape.types & set(nests))
                options += [self._members(shape, self._tagged_member, "", False)] if "object" in shape.types else []
                options += [self._items(shape, self._tagged_item, "")] if "array" in shape.types else []
            body = one_of(options)
            return body and f"{body} {rules.markup(lead + closer)}"

        bodies = {True: self._named(place, "text", text), False: self._named(place, "other", other)}
        return one_of(f"{spelt(before, kind)} {body} {spelt(trail, kind)}" for kind, body in bodies.items() if body)

    def _tagged_item(self, place: Place) -> str | None:
        return self._tagged_member(literal(self._form.item), self._form.item, place)


def _any_spelling(key: str) -> str:
    """A terminal for `key` between JSON's quotes, whichever of its characters are escaped."""

    def spellings(character: str) -> str:
        code = character.encode("utf-16-be", "surrogatepass").hex(" ", 2)
        escape = "".join(rf"\\u(?i:{unit})" for unit in code.split())
        plain = "".join(rf"\x{{{ord(each):x}}}" for each in dumps(character)[1:-1])
        return "(" + r"\\?" * (character == "/") + f"{plain}|{escape})"

    return literal(key) if _PLAIN_KEY.fullmatch(key) else f"/{''.join(map(spellings, key))}/"


def _json_rule(schema: Any) -> str:
    style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return f"%json {json.dumps(schema | {'x-guidance': style})}"


def _require_readable(key: str | None, form: str) -> None:
    if key is not None and not re.fullmatch(form, key):
        raise Unenforceable(f"this model's tool calls cannot spell the key {key!r} in properties")
