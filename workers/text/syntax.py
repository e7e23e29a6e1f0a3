"""The parser's patterns, derived from a dialect's forms. Whitespace between a form's pieces is free."""

from functools import cache

import regex

from workers.text.dialects import TOOL_NAME, Calls
from workers.text.reader import END, SPACE, Pattern, pattern

_PIECE = regex.compile(r"NAME|ID|KEY|IS_STRING|<[^<>\s=]+>|\[/?[A-Z_]+\]|```|\w+|\S")
_QUOTE = "[\"']"
_HOLES = {
    "NAME": f"(?P<name>{TOOL_NAME})",
    "ID": r"\w{1,64}",
    "KEY": r'(?P<key>[^<>"\n]{1,256}?)',
    "IS_STRING": "(?P<is_string>true|false)",
    '"': _QUOTE,
}
ARGUMENT_KEYS = ("arguments", "parameters", "args")
_ARGUMENTS_KEY = f"{_QUOTE}(?:{'|'.join(ARGUMENT_KEYS)}){_QUOTE}"


def pieces(form: str) -> list[str]:
    return [_HOLES.get(piece) or regex.escape(piece) for piece in _PIECE.findall(form)]


def loosely(form: str) -> str:
    return SPACE.join(pieces(form))


def in_turn(form: str) -> list[Pattern]:
    """One pattern for each piece, so that any of them may be missing."""
    return [pattern(SPACE + piece) for piece in pieces(form)]


def _either(*options: str) -> str:
    return "(?:" + "|".join(option for option in options if option) + ")"


# {"name": ..., "arguments": ...} is read after any family's opener, because models fall back on it.
_ENVELOPE = rf"\{{{SPACE}(?:{_QUOTE}(?:type|id){_QUOTE}:{SPACE}{_QUOTE}[\w-]{{1,64}}{_QUOTE},{SPACE}){{0,2}}"
_NAMED = loosely('"name": "NAME"')
_NAME_FIRST = f"(?P<envelope>{_ENVELOPE}){_NAMED}"
_WRAPPING = rf"{SPACE}(?:```(?:json)?{SPACE})?(?:\[{SPACE})?"
ARGUMENTS_FIRST = pattern(f"{_WRAPPING}{_ENVELOPE}{_ARGUMENTS_KEY}{SPACE}:")
NAME_LAST = pattern(f"{SPACE},{SPACE}{_NAMED}")
ENVELOPE_KEY = pattern(rf"{SPACE}(?:,{SPACE})?{_QUOTE}(?P<key>\w{{1,64}}){_QUOTE}{SPACE}:")
ENVELOPE_END = pattern(rf"{SPACE}(?:,{SPACE})?\}}")


class Syntax:
    """Compiled patterns for one family's calls."""

    def __init__(self, calls: Calls) -> None:
        own_envelope = '"name"' in calls.head
        tail = calls.tail.removeprefix("}") if own_envelope else calls.tail
        before, _, after = calls.member.partition("VALUE")
        markers = [piece for piece in pieces(f"{tail} {calls.closer}") if len(piece) > 2]
        # Where no markup ends the name, what follows it must show that this is not prose about a marker.
        after_name = "(?=" + SPACE + _either(r"\{", *pieces(before)[:1], *markers, f"(?P<unsure>{END})") + ")"
        forms = [form for form in (calls.head, *calls.stray_heads) if '"name"' not in form]
        heads = [loosely(form) + after_name * form.rstrip().endswith("NAME") for form in forms]
        self.opener = regex.escape(calls.opener)
        self.head = pattern(_WRAPPING + _either(_NAME_FIRST, *heads))

        # Without an opener, only markup that prose would not hold can begin a call.
        surely_envelope = rf"{_NAME_FIRST}(?={SPACE}(?:\}}|,{SPACE}{_ARGUMENTS_KEY}))" if own_envelope else ""
        marked_heads = [head for head in heads if not head.startswith(_HOLES["NAME"])]
        self.bare_head = _either(surely_envelope, *marked_heads)
        self.next_head = pattern(
            f"{SPACE}(?:[,;]{SPACE})?{self.bare_head if surely_envelope or marked_heads else '(?!)'}"
        )

        # Spare brackets, separators and fences between the arguments and the markup that follows them.
        self.litter = pattern(rf"(?:{SPACE}(?:[]}},;]|```)){{1,4}}?(?={SPACE}{_either(self.opener, *markers, END)})")
        self.boundary = pattern(f"(?={_either(self.opener, *markers)})")
        # Without a tail, a call ends with its arguments, and must not wait for the next token to say so.
        self.tail = [self.litter, *in_turn(tail)] if tail else []
        self.closer = [self.litter, *in_turn(calls.closer), pattern(SPACE + _either(*markers, "</function>"))]

        self.member = pattern(SPACE + loosely(before)) if calls.member else None
        self.framed = before.endswith("\n")
        newline, value_end = r"\n?" * self.framed, regex.escape(after.strip())
        self.value_end = pattern(SPACE + value_end)
        self.value_boundary = pattern(f"(?={_either(value_end, *markers)})")
        # A closing tag counts only where markup follows it, so that a value can quote one.
        follows = _either(loosely(before), *markers, END)
        closed = f"{newline}{value_end}(?={SPACE}{follows})"
        call_end = f"{_either(*markers)}(?:{SPACE}{_either(*markers)}){{0,2}}{SPACE}{_either(self.opener, END)}"
        unclosed = rf"\n(?={loosely(before)})|\n?(?={call_end})"
        self.enforced_text_end = pattern(closed)
        self.text_end = pattern(f"{closed}|{unclosed}")


syntax_of = cache(Syntax)
