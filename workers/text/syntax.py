"""The parser's patterns, derived from a dialect's forms. Whitespace between a form's pieces is free."""

from functools import cache

import regex

from workers.text.dialects import PIECE, TAG, TOOL_NAME, Calls, Framing
from workers.text.loose_json import Notation
from workers.text.reader import END, SPACE, Pattern, pattern

_QUOTE = "[\"']"
_ANY_KEY = r'(?!/)[^<>"\n]{1,256}?'
_HOLES = {
    "NAME": f"(?P<name>{TOOL_NAME})",
    "ID": r"[\w-]{1,64}",
    "KEY": f"(?P<key>{_ANY_KEY})",
    "IS_STRING": "(?P<kind>true|false)",
    "TYPE": "(?P<kind>[a-z]{1,16})",
    '"': _QUOTE,
}
_CLOSING_TAG = regex.compile(r"(?P<prefix>.*)</(?P<namespace>.*[:|｜] ?)?(?P<word>[a-z_]{3,})>")
_NOT_QUOTED = "(?![`'\".,;:)])"  # prose that speaks of a tag goes on in one of these ways
ARGUMENT_KEYS = ("arguments", "parameters", "args")
BOOKKEEPING_KEYS = ("type", "id", "tool_call_id")
FENCE = rf"(?:```[a-z_]{{0,16}}{SPACE})"


def pieces(form: str) -> list[str]:
    return [_HOLES.get(piece) or regex.escape(piece) for piece in PIECE.findall(form) if not piece.isspace()]


def loosely(form: str) -> str:
    return SPACE.join(pieces(form))


def either(*options: str) -> str:
    return "(?:" + ("|".join(filter(None, options)) or "(?!)") + ")"


def _nearly(piece: str) -> str:
    """A closing tag as a quantized model may write it: shortened, in the plural, or without namespace or bracket."""
    if not (tag := _CLOSING_TAG.fullmatch(piece)):
        return loosely(piece)
    word = tag["word"]
    prefix, namespace = (f"(?:{regex.escape(tag[part].strip())} ?)?" if tag[part] else "" for part in (1, 2))
    return f"{prefix}</{namespace}{either(*(word[:end] for end in range(len(word), 2, -1)))}s?(?:>|(?=[\n{END}]))"


def _closing(form: str) -> list[str]:
    return [_nearly(piece) for piece in PIECE.findall(form) if not piece.isspace()]


def _in_turn(form: str) -> list[Pattern]:
    """One pattern for each piece, so that any of them may be missing."""
    return [pattern(SPACE + piece) for piece in _closing(form)]


def _key(*names: str) -> str:
    return f"{_QUOTE}{either(*names)}{_QUOTE}{SPACE}:{SPACE}"


# {"name": ..., "arguments": ...} is read after any family's opener, because models fall back on it.
_ENVELOPE = rf"\{{{SPACE}(?:{_key(*BOOKKEEPING_KEYS)}{_QUOTE}[\w-]{{1,64}}{_QUOTE},{SPACE}){{0,2}}"
_NAMED = _key("name", "tool_name") + loosely('"NAME"')
_NAME_FIRST = f"(?P<envelope>{_ENVELOPE}){_NAMED}"
_WRAPPING = rf"{SPACE}{FENCE}?(?:\[{SPACE})?"
ARGUMENTS_FIRST = pattern(f"{_WRAPPING}{_ENVELOPE}{_key(*ARGUMENT_KEYS)}")
NAME_LAST = pattern(f"{SPACE},{SPACE}{_NAMED}")
ENVELOPE_KEY = pattern(rf"{SPACE}(?:,{SPACE})?{_QUOTE}(?P<key>\w{{1,64}}){_QUOTE}{SPACE}:")
ENVELOPE_END = pattern(rf"{SPACE}(?:,{SPACE})?\}}")
UNTAGGED_CALL = pattern(
    f"(?={_WRAPPING}{_ENVELOPE}(?:{_key('function')}{_ENVELOPE})?{either(_NAMED, _key(*ARGUMENT_KEYS))})"
)


def _is_envelope(head: str) -> bool:
    return head.lstrip().startswith("{") and 'name"' in head


class Syntax:
    """Compiled patterns for one family's calls."""

    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self.opener = regex.escape(calls.opener) or "(?!)"
        tail = calls.tail.lstrip().removeprefix("}") if _is_envelope(calls.head) else calls.tail
        markers = [_nearly(piece) for piece in PIECE.findall(f"{tail} {calls.closer}") if len(piece) > 2]
        self._compile_heads(calls, markers)
        self._compile_members(calls, markers)

        # Spare brackets, separators and fences between the arguments and the markup that follows them.
        self.litter = pattern(rf"(?:{SPACE}(?:[]}},;]|```)){{1,4}}?(?={SPACE}{either(self.opener, *markers, END)})")
        self.notation = Notation(f"(?={either(self.opener, *markers)})", calls.quote)
        # Without a tail, a call ends with its arguments, and must not wait for the next token to say so.
        self.tail = [pattern(rf"{SPACE},(?={SPACE}\))"), self.litter, *_in_turn(tail)] if tail else []
        spare = pattern(SPACE + either(*markers, "</function>"))
        self.closer = [self.litter, *_in_turn(calls.closer), spare, self.litter]

        tags = TAG.findall(f"{calls.member.partition('VALUE')[2]} {tail} {calls.closer}")
        closers = f"(?:{SPACE}{either(*map(_nearly, tags))}){{1,6}}+"
        self.stray_closers = closers + _NOT_QUOTED if tags else ""
        nothing = rf"{SPACE}(?:\[{SPACE}\]|\{{{SPACE}\}})"
        self.empty_block = pattern(f"(?:(?:{nothing})?{closers}|{nothing}){_NOT_QUOTED}")
        # Once an answer has shown one of these, the closing tags that follow belong to its text.
        words = [tag["word"] for tag in map(_CLOSING_TAG.fullmatch, tags) if tag]
        self.quoted_openers = {calls.opener, *(f"<{word[:3]}" for word in words)} - {""}

    def _compile_heads(self, calls: Calls, markers: list[str]) -> None:
        # Where no markup ends the name, what follows it must show that this is not prose about a marker.
        follows = either(r"\{", *pieces(calls.member)[:1], *markers, f"(?P<unsure>{END})")
        heads = {
            form: loosely(form) + f"(?={SPACE}{follows})" * form.rstrip().endswith("NAME")
            for form in (calls.head, *calls.stray_heads)
            if not _is_envelope(form)
        }
        self.head = pattern(f"{SPACE}{either(*heads.values())}|{_WRAPPING}{either(_NAME_FIRST, *heads.values())}")

        # Without an opener, only markup that prose would not hold can begin a call.
        marked = [head for form, head in heads.items() if form.lstrip().startswith(("<", "]"))]
        envelope = rf"{_NAME_FIRST}(?={SPACE}(?:\}}|,{SPACE}{_key(*ARGUMENT_KEYS)}))"
        own = heads.get(calls.head, envelope)
        is_bare = not calls.opener_written
        self.line_heads = [*marked, *[own] * (is_bare and own == envelope)]
        self.first_heads = [*marked, *[own] * is_bare, *[rf"\[{own}"] * (bool(calls.member) and not calls.is_tagged)]
        repeats = own == envelope or "," in (calls.between or "")
        self.next_head = pattern(f"{SPACE}(?:[,;]{SPACE})?{either(*marked, *[own] * repeats)}")

    def _compile_members(self, calls: Calls, markers: list[str]) -> None:
        before, _, after = calls.member.partition("VALUE")
        if not calls.is_tagged:
            key = r"[\w.-]{1,128}"
            self.member = pattern(f"{SPACE}(?:,{SPACE})?(?P<key>{key}){SPACE}=")
            # These templates escape nothing, so a quote ends a string only before the call's next part.
            follows = rf"{SPACE}(?:,{SPACE}{key}{SPACE}=|,?{SPACE}\){SPACE}(?:[]<{END}]|,{SPACE}{TOOL_NAME}\())"
            self.value_notation = Notation(f"(?={either(*markers)})", after_string=follows)
            return
        self.member = pattern(SPACE + loosely(before))
        self.framed = before.endswith("\n")
        exact = regex.escape(after.strip()).replace("KEY", _ANY_KEY)
        newline, value_end = r"\n?" * self.framed, either(exact, *_closing(after)[:1] * bool(TAG.match(after.strip())))
        self.value_end = pattern(SPACE + value_end)
        self.value_notation = Notation(f"(?={either(value_end, *markers)})")
        # A closing tag counts only where markup follows it, so that a value can quote one.
        follows = f"(?={SPACE}{either(loosely(before), *markers, END, exact * bool(calls.item))})"
        call_end = f"{either(*markers)}(?:{SPACE}{either(*markers)}){{0,2}}{SPACE}{either(self.opener, END)}"
        next_call = f"{either(*markers)}{SPACE}{either(*self.line_heads)}"
        unclosed = rf"\n(?={loosely(before)})|\n?(?={call_end}|{next_call})"
        self.enforced_text_end = pattern(newline + exact + follows)
        self.text_end = pattern(f"{newline}{value_end}{follows}|{unclosed}")


syntax_of = cache(Syntax)


@cache
def frames_of(framing: Framing, opener: str) -> tuple[str, str]:
    """Patterns for the framing that can stand before an answer's text, and for that which can stand within it."""

    def spelt(form: str) -> str:
        is_shorter = opener.startswith(form) and opener != form
        return SPACE + f"(?!{regex.escape(opener)})" * is_shorter + regex.escape(form.lstrip())

    marks = list(map(spelt, framing.marks))
    return "|".join([*marks, *map(spelt, framing.opens)]), "|".join(marks)
