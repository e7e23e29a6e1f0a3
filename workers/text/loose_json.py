"""Turn JSON as models write it into valid JSON, while it arrives.

It reads Python literals, bare keys and words, a family's quote token, raw newlines in strings, and missing or
extra commas. Separators are written anew from each item's place, so whatever finishes is valid.
"""

from collections.abc import Container
from dataclasses import dataclass

import regex

from workers.text.dialects import dumps
from workers.text.reader import END, SPACE, Pattern, Reader, Sink, Waits, discard, pattern

_ITEM = pattern(r"(?=[^\s,:])")
_CLOSERS = {"{": "}", "[": "]", "(": "]"}
_ESCAPE = pattern(r"""u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[1-9a-fA-F]|10)[0-9a-fA-F]{4}|["'\\/bfnrt]""")
_NEXT_KEY = pattern(rf"""(?={SPACE}(?:["'}}]|[\w-]{{1,128}}:))""")
_NUMBER = pattern(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}


class Notation:
    """`boundary` looks ahead for markup that, outside a string, closes all that is open.

    `after_string` is given for the arguments of a Python call, and is what must follow one that is a string.
    """

    def __init__(self, boundary: str, quote: str = '"', after_string: str = "") -> None:
        token = "(?!)" if quote == '"' else regex.escape(quote)
        opening, closing = ("(", ")") if after_string else ("", "")
        self.boundary = pattern(boundary)
        self.bracket = pattern(f"[][{{}}{opening}{closing}]")
        self.quote = pattern(f"""["']|{token}""")
        self.key_stop = pattern(rf"""[:"']|{token}|(?=[]}},])""")
        # A family with a quote token writes every key bare, so only the value after it shows where one ends.
        value = rf"{token}|[{{\[]|(?:{'|'.join(_WORDS)}|-?[0-9][0-9.eE+-]{{0,63}}){SPACE}[,}}]"
        key = rf"""(?=(?P<key>[^\n"'{{}},<>{END}]{{1,128}}?):{SPACE}(?:{value}))"""
        self.whole_key = None if quote == '"' else pattern(key)
        self.word_stop = pattern(rf"(?P<quote>{token})|(?P<comma>,)|(?=[]}}\n<{closing}])")
        self.inner_stops = {quote: pattern(token)} | {mark: pattern(rf"[{mark}\\]") for mark in "\"'"}
        self.outer_stops = self.inner_stops | {mark: pattern(rf"\\|{mark}(?={after_string})") for mark in "\"'"}


def escaped(text: str) -> str:
    return dumps(text)[1:-1]


def literal(word: str) -> str | None:
    """The JSON for a number, a truth value or null; None for any other word."""
    return _WORDS.get(word) or (word if _NUMBER.fullmatch(word) else None)


@dataclass
class _Container:
    closer: str
    items: int = 0  # an object's keys and values count alike

    @property
    def wants_key(self) -> bool:
        return self.closer == "}" and self.items % 2 == 0

    def separator(self) -> str:
        before = ": " if self.closer == "}" and not self.wants_key else ", " if self.items else ""
        self.items += 1
        return before

    def close(self) -> str:
        return ": null}" if self.closer == "}" and not self.wants_key else self.closer


def read_value(reader: Reader, write: Sink, notation: Notation, declared: Container[str] = ()) -> Waits[None]:
    """`declared` holds the keys that the value's schema names."""
    stack: list[_Container] = []
    while True:
        yield from reader.until(_ITEM, discard)
        if (yield from reader.take(notation.boundary)):
            write("".join(container.close() for container in reversed(stack)) or "null")
            return
        bracket = yield from reader.take(notation.bracket)
        if bracket and bracket[0] in "]})":
            write(stack.pop().close() if stack else "null")
        else:
            parent = stack[-1] if stack else _Container("")
            is_key = parent.wants_key
            if bracket:
                write(parent.separator() + ('""' + parent.separator() if is_key else "") + bracket[0].replace("(", "["))
                stack.append(_Container(_CLOSERS[bracket[0]]))
            elif quote := (yield from reader.take(notation.quote)):
                write(parent.separator() + '"')
                yield from _string(reader, write, (notation.inner_stops if stack else notation.outer_stops)[quote[0]])
            elif is_key:
                key = yield from _key(reader, notation, declared if len(stack) == 1 else ())
                write(parent.separator() + key)
            else:
                word = yield from _word(reader, notation, parent.closer == "}")
                write(parent.separator() + word)
        if not stack:
            return


def _string(reader: Reader, write: Sink, stop: Pattern) -> Waits[None]:
    while (yield from reader.until(stop, lambda text: write(escaped(text))))[0] == "\\":
        escape = yield from reader.take(_ESCAPE)
        code = escape[0] if escape else "\\"  # as in "\d": the backslash itself was meant
        write("'" if code == "'" else escaped(chr(int(code[1:], 16))) if code[0] in "xU" else "\\" + code)
    write('"')


def _key(reader: Reader, notation: Notation, declared: Container[str]) -> Waits[str]:
    if notation.whole_key and (ahead := (yield from reader.take(notation.whole_key))):
        key = ahead["key"]
        if key in declared or key.partition(":")[0] not in declared:  # `time:12:30` may only lack its quotes
            reader.skip(len(key))
            return dumps(key.strip())
    pieces: list[str] = []
    yield from reader.until(notation.key_stop, pieces.append)
    return dumps("".join(pieces).strip())


def _word(reader: Reader, notation: Notation, in_object: bool) -> Waits[str]:
    """A literal, or a string that lacks one quote or both."""
    first = yield from reader.take(pattern(f"[^{END}]"))
    pieces = [first[0] if first else ""]
    is_prose = False
    while True:
        stop = yield from reader.until(notation.word_stop, pieces.append)
        if stop["quote"]:
            return dumps("".join(pieces))
        if not is_prose and (value := literal("".join(pieces).strip())):
            return value
        is_prose = True
        if not (stop["comma"] and in_object) or (yield from reader.take(_NEXT_KEY)):
            return dumps("".join(pieces).strip())
        pieces.append(",")
