"""Read a call's arguments, in any family's syntax, and write them as JSON text."""

import json
from contextlib import suppress
from typing import NoReturn

from workers.messages import Json
from workers.text import schemas
from workers.text.dialects import dumps
from workers.text.loose_json import escaped, literal, read_value
from workers.text.reader import SPACE, Reader, Sink, Waits, pattern
from workers.text.syntax import Syntax

_OBJECT = pattern(rf"{SPACE}(?=\{{)")
_CONTAINER = pattern(rf"{SPACE}(?=[{{\[])")
_STRING = pattern(f'{SPACE}(?=")')
_NULL = pattern(f"{SPACE}(?:null|None)")
_NEWLINE = pattern(r"\n")


def read_json_arguments(reader: Reader, write: Sink, syntax: Syntax) -> Waits[None]:
    if (yield from reader.take(_CONTAINER)):
        yield from read_value(reader, write, syntax.boundary)
    elif (yield from reader.take(_STRING)):  # the object, encoded once more, as OpenAI's own replies have it
        pieces: list[str] = []
        yield from read_value(reader, pieces.append, syntax.boundary)
        text = json.loads("".join(pieces)).encode(errors="replace").decode().strip() or "{}"
        write(text if _type_of(text) == "object" else dumps({"arguments": text}))
    else:
        yield from reader.take(_NULL)
        write("{}")


def read_arguments(reader: Reader, write: Sink, syntax: Syntax, schema: Json, enforced: bool) -> Waits[None]:
    """`enforced` says that a grammar shaped the text, so that nothing in it has strayed."""
    if not syntax.member or (yield from reader.take(_OBJECT)):
        yield from read_json_arguments(reader, write, syntax)
        return
    declared = schemas.properties(schema)
    separator = "{"
    while member := (yield from reader.take(syntax.member)):
        key = member["key"].strip()
        write(f"{separator}{dumps(key)}: ")
        separator = ", "
        allowed = schemas.types(schema, declared.get(key))
        says_string = member.groupdict().get("is_string") == "true"
        if says_string and (not allowed or ("string" in allowed and not enforced)):
            allowed = {"string"}
        if syntax.framed:
            yield from reader.take(_NEWLINE)
        if enforced and key in declared:
            is_json = not schemas.bare_strings(schema, declared[key])
        else:
            is_json = bool(allowed and "string" not in allowed and (yield from reader.take(_CONTAINER)))
        if is_json:
            yield from read_value(reader, write, syntax.value_boundary)
        else:
            yield from _read_text(reader, write, syntax, allowed, enforced)
        yield from reader.take(syntax.value_end)
    write("{}" if separator == "{" else "}")


def _read_text(reader: Reader, write: Sink, syntax: Syntax, allowed: set[str], enforced: bool) -> Waits[None]:
    end = syntax.enforced_text_end if enforced else syntax.text_end
    if allowed == {"string"}:
        write('"')
        yield from reader.until(end, lambda text: write(escaped(text)))
        write('"')
    else:
        pieces: list[str] = []
        yield from reader.until(end, pieces.append)
        write(_typed("".join(pieces), allowed))


def _typed(text: str, allowed: set[str]) -> str:
    """Read `text` as a value of an allowed type if it is one, and otherwise as a string."""
    source = literal(text.strip()) or text.strip()
    found = _type_of(source)
    fitting = {found, "number"} if found == "integer" else {found}
    return source if found and ("string" not in allowed or fitting & allowed - {"string"}) else dumps(text)


def _type_of(source: str) -> str | None:
    """None unless `source` is JSON."""
    with suppress(ValueError, RecursionError):
        return schemas.types({}, {"const": json.loads(source, parse_constant=_refuse)}).pop()
    return None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
