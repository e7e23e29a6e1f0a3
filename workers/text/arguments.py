"""Read a call's arguments, in any family's syntax, and write them as JSON text."""

import ast
import json
from collections.abc import Container
from contextlib import suppress
from typing import NoReturn

from workers.text.dialects import dumps, type_name
from workers.text.loose_json import Notation, escaped, literal, read_value
from workers.text.reader import END, SPACE, Ended, Match, Pattern, Reader, Sink, Waits, pattern
from workers.text.schemas import Place, Schema
from workers.text.syntax import ARGUMENT_KEYS, BOOKKEEPING_KEYS, FENCE, UNTAGGED_CALL, Syntax

_OBJECT = pattern(rf"{SPACE}(?=\{{)")
_CONTAINER = pattern(rf"{SPACE}(?=[{{\[])")
_STRING = pattern(f'{SPACE}(?=")')
_NULL = pattern(f"{SPACE}(?:null|None)")
_NEWLINE = pattern(r"\n")
_CDATA_START, _CDATA_END = pattern(r"<!\[CDATA\["), pattern(r"\]\]>(?=\s{0,32}</)")
_BEFORE_UNTAGGED, _AFTER_UNTAGGED = pattern(f"{SPACE}{FENCE}?"), pattern(rf"{SPACE}(?:[,;]|```)?{SPACE}")
_END = pattern(f"(?={END})")
_DEEPEST, _LONGEST_LITERAL = 64, 20_000


def read_json_arguments(reader: Reader, write: Sink, syntax: Syntax, declared: Container[str] = ()) -> Waits[None]:
    if (yield from reader.take(_CONTAINER)):
        yield from read_value(reader, write, syntax.notation, declared)
    elif (yield from reader.take(_STRING)):  # the object, encoded once more, as OpenAI's own replies have it
        pieces: list[str] = []
        yield from read_value(reader, pieces.append, syntax.notation)
        text = json.loads("".join(pieces)).encode(errors="replace").decode().strip() or "{}"
        write(text if _type_of(text) == "object" else dumps({"arguments": text}))
    else:
        yield from reader.take(_NULL)
        write("{}")


def read_arguments(reader: Reader, write: Sink, syntax: Syntax, schema: Schema, enforced: bool) -> Waits[None]:
    """`enforced` says that a grammar shaped the text, so that nothing in it has strayed."""
    if not syntax.calls.member or (yield from reader.take(_OBJECT)):
        yield from read_json_arguments(reader, write, syntax, _keys(schema.root) if syntax.notation.whole_key else ())
    elif syntax.calls.is_tagged:
        yield from _Members(reader, write, syntax, enforced).read(schema.root)
    else:
        yield from _read_python_arguments(reader, write, *syntax.python_members(_keys(schema.root)))


def _keys(place: Place) -> set[str]:
    return {key for shape in place.shapes for key in shape.keys}


def _read_python_arguments(reader: Reader, write: Sink, start: Pattern, notation: Notation) -> Waits[None]:
    member = yield from reader.take(start)
    write("{")
    while member:
        write(f"{dumps(member['key'].strip())}: ")
        yield from read_value(reader, write, notation)
        member = yield from reader.take(start)
        write(", " * bool(member))
    write("}")


class _Members:
    """Reads arguments that the family writes one by one, between tags."""

    def __init__(self, reader: Reader, write: Sink, syntax: Syntax, enforced: bool) -> None:
        self._reader, self._write, self._syntax, self._enforced = reader, write, syntax, enforced

    def read(self, place: Place) -> Waits[None]:
        yield from self._members((yield from self._next(place, ())), place, (), is_list=False)

    def _members(self, member: Match | None, place: Place, path: tuple[str, ...], is_list: bool) -> Waits[None]:
        self._write("[" if is_list else "{")
        count = 0
        while member:
            key = member["key"].strip()
            self._write(", " * bool(count) + ("" if is_list else f"{dumps(key)}: "))
            yield from self._value(member, place.inside(count if is_list else key), (*path, key))
            member, count = (yield from self._next(place, path, is_list)), count + 1
        self._write("]" if is_list else "}")

    def _next(self, place: Place, path: tuple[str, ...], is_list: bool = False) -> Waits[Match | None]:
        """The tag that opens a member of the value at `place`, within the open tags of `path`."""
        reader, syntax = self._reader, self._syntax
        member = yield from reader.take(syntax.member)
        if member or is_list or not syntax.calls.item or "object" not in place.types:
            return member
        if not (ahead := (yield from reader.take(syntax.slashed_member))) or (name := ahead["key"][1:]) in path:
            return None
        is_closer = not path or self._enforced or (name and any(key.startswith(name) for key in path))
        if is_closer and not any(ahead["key"] in shape.keys for shape in place.shapes):
            return None
        reader.skip(len(ahead["tag"]))
        return ahead

    def _value(self, member: Match, place: Place, path: tuple[str, ...]) -> Waits[None]:
        reader, syntax, allowed = self._reader, self._syntax, place.types
        if kind := member.groupdict().get("kind"):  # the markup says whether it is a string
            allowed = (allowed & {"string"} if kind in ("true", "string") else allowed - {"string"}) or allowed
        if syntax.framed:
            yield from reader.take(_NEWLINE)
        if syntax.calls.item and len(path) <= _DEEPEST and (inner := (yield from self._next(place, path))):
            is_list = inner["key"] == syntax.calls.item and "array" in allowed
            yield from self._members(inner, place, path, is_list)
        elif syntax.calls.has_cdata and "string" in allowed and (yield from reader.take(_CDATA_START)):
            yield from self._string(_CDATA_END)
        elif "string" not in allowed and (yield from reader.take(_CONTAINER)):
            yield from read_value(reader, self._write, syntax.value_notation)
        else:
            yield from self._text(allowed, place)
            return
        yield from reader.take(syntax.value_end)

    def _text(self, allowed: frozenset[str], place: Place) -> Waits[None]:
        end = self._syntax.enforced_text_end if self._enforced else self._syntax.text_end
        if allowed == {"string"}:
            yield from self._string(end)
            return
        pieces: list[str] = []
        yield from self._until(end, pieces.append)
        text = "".join(pieces)
        if self._syntax.calls.item and not text and "string" not in allowed and allowed & {"array", "object"}:
            text = "[]" if "array" in allowed else "{}"
        if self._syntax.calls.is_python and "string" in allowed and allowed & {"array", "object"}:
            text = _from_python(text)
        self._write(dumps(text) if "string" in allowed and place.lists(text) else _typed(text, allowed))

    def _string(self, end: Pattern) -> Waits[None]:
        self._write('"')
        yield from self._until(end, lambda text: self._write(escaped(text)))
        self._write('"')

    def _until(self, end: Pattern, sink: Sink) -> Waits[None]:
        if opened := (yield from self._reader.until(end, sink)).groupdict().get("opens"):
            sink(opened)
            yield from self._reader.until(self._syntax.quoting_text_end, sink)


def read_untagged_calls(reader: Reader, syntax: Syntax, tools: Container[str]) -> Waits[list[tuple[str, str]]]:
    """The calls, if the rest of the reply is nothing but JSON that calls `tools`. Otherwise nothing is consumed."""
    calls: list[tuple[str, str]] = []
    reader.consumed = consumed = list[str]()
    is_whole = False
    try:
        while (start := (yield from reader.take(UNTAGGED_CALL))) and (not start["name"] or start["name"] in tools):
            pieces: list[str] = []
            yield from reader.take(_BEFORE_UNTAGGED)
            yield from read_value(reader, pieces.append, syntax.notation)
            if not (found := _as_calls("".join(pieces), tools)):
                break
            calls += found
            yield from reader.take(_AFTER_UNTAGGED)
            if is_whole := bool((yield from reader.take(_END))):
                break
    except Ended:
        pass
    reader.consumed = None
    if not is_whole:
        reader.text = "".join(consumed) + reader.text
    return calls * is_whole


def _as_calls(source: str, tools: Container[str]) -> list[tuple[str, str]]:
    calls = []
    with suppress(ValueError, RecursionError, LookupError, AttributeError, TypeError):  # JSON of any other shape
        value = json.loads(source)
        for item in value if isinstance(value, list) else [value]:
            call = {key: part for key, part in item.get("function", item).items() if key not in BOOKKEEPING_KEYS}
            name = call.pop("name", None) or call.pop("tool_name")
            ((key, arguments),) = call.items()
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if name not in tools or key not in ARGUMENT_KEYS or not isinstance(arguments, dict):
                return []
            calls.append((name, json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()))
        return calls
    return []


def _from_python(text: str) -> str:
    """A list or a dictionary as Python prints it becomes JSON. Any other text stays as it is."""
    if text.startswith(("[", "{")) and len(text) < _LONGEST_LITERAL and not _type_of(text):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False).encode().decode()
    return text


def _typed(text: str, allowed: frozenset[str]) -> str:
    """Read `text` as a value of an allowed type if it is one, and otherwise as a string."""
    source = literal(text.strip()) or text.strip()
    found = _type_of(source)
    return source if found and ("string" not in allowed or found in allowed - {"string"}) else dumps(text)


def _type_of(source: str) -> str | None:
    """None unless `source` is JSON."""
    with suppress(ValueError, RecursionError):
        return type_name(json.loads(source, parse_constant=_refuse))
    return None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
