"""The parser's patterns, derived from a dialect's forms. Whitespace between a form's pieces is free."""

from collections.abc import Iterable
from functools import cache, lru_cache

import regex

from workers.text.dialects import PIECE, TAG, TOOL_NAME, Calls, Framing
from workers.text.loose_json import Notation
from workers.text.reader import END, SPACE, Pattern, pattern

_QUOTE = "[\"']"
_ANY_KEY = r'(?!(?<=<)/)[^<>"\n]{1,256}?'
_SLASHED_KEY = r'/(?!/)[^<>"\n]{0,255}?'
_PYTHON_KEY = rf"""[^\s=,()'"<>\[\]{{}}{END}][^\n=,()'"<>{END}]{{0,127}}"""
_PLAIN_KEY = pattern(r"[$@]?[\w.-]{1,128}")
_MOST_ODD_KEYS = 64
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
_LINE_END = rf"(?=[ \t\r]{{0,32}}[\n{END}])"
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
        ending = [piece for piece in PIECE.findall(f"{tail} {calls.closer}") if len(piece) > 2]
        self._markers = markers = list(map(_nearly, ending))
        self._compile_heads(calls, markers)
        if calls.is_tagged:
            self._compile_members(calls, markers, either(*map(loosely, ending[-1:])))

        # Spare brackets, separators and fences between the arguments and the markup that follows them.
        self.litter = pattern(rf"(?:{SPACE}(?:[]}},;]|```)){{1,4}}?(?={SPACE}{either(self.opener, *markers, END)})")
        self.notation = Notation(f"(?={either(self.opener, *markers)})", calls.quote)
        # Without a tail, a call ends with its arguments, and must not wait for the next token to say so.
        self.tail = [pattern(rf"{SPACE},(?={SPACE}\))"), self.litter, *_in_turn(tail)] if tail else []
        spare = pattern(SPACE + either(*markers, "</function>"))
        self.closer = [self.litter, *_in_turn(calls.closer), spare, self.litter]

        tags = TAG.findall(f"{calls.member.partition('VALUE')[2]} {tail} {calls.closer}")
        closers = f"(?:{SPACE}{either(*map(_nearly, tags))}){{1,6}}+"
        place = f"(?:(?P<ends_reply>(?={SPACE}{END}))|(?P<ends_line>{_LINE_END})|{_NOT_QUOTED})"
        self.stray_closers = closers + place if tags else ""
        nothing = rf"{SPACE}(?:\[{SPACE}\]|\{{{SPACE}\}})"
        empty = f"(?:(?:{nothing})?{closers}|{nothing})"
        self.empty_block, self.empty_block_at_line_end = pattern(empty + _NOT_QUOTED), pattern(empty + _LINE_END)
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

    def _compile_members(self, calls: Calls, markers: list[str], last_marker: str) -> None:
        before, _, after = calls.member.partition("VALUE")
        member, marker, closer = loosely(before), either(*markers), after.strip()
        self.member = pattern(SPACE + member)
        # Where a key is its own tag, one that begins with a slash opens with what looks like a closing tag.
        slashed = member.replace(_ANY_KEY, _SLASHED_KEY) * bool(calls.item)
        self.slashed_member = pattern(f"(?=(?P<tag>{SPACE}(?!{marker}){either(slashed)}))")
        self.framed = before.endswith("\n")
        exact = regex.escape(closer).replace("KEY", _ANY_KEY)
        newline, value_end = r"\n?" * self.framed, either(exact, *_closing(after)[:1] * bool(TAG.match(closer)))
        self.value_end = pattern(SPACE + value_end)
        self.value_notation = Notation(f"(?={either(value_end, marker)})")

        # A closing tag counts only where markup follows it, so that a value can quote one.
        follows = f"(?={SPACE}{either(member, marker, END, exact * bool(calls.item), slashed)})"
        ends = [newline + exact + follows]
        self.enforced_text_end = pattern(ends[0])
        # One that is shortened, or that the value itself opened, counts only where the call truly goes on or ends.
        call_end = f"{marker}(?:{SPACE}{marker}){{0,2}}{SPACE}{either(self.opener, END)}"
        next_call = f"{marker}{SPACE}{either(*self.line_heads)}"
        surely = either(member, END, f"(?:{marker}{SPACE}){{0,2}}{last_marker}", call_end, next_call)
        sure_ends = [f"{newline}{value_end}(?={SPACE}{surely})", rf"\n(?={member})|\n?(?={call_end}|{next_call})"]
        if _CLOSING_TAG.fullmatch(closer) and not calls.item:
            doubled = "\n" * self.framed + f"{exact}(?:{SPACE}{value_end}){{1,3}}{follows}"
            ends += [doubled, f"(?P<opens>{regex.escape(closer.replace('</', '<').removesuffix('>'))})"]
        self.text_end, self.quoting_text_end = pattern(either(*ends, *sure_ends)), pattern(either(*sure_ends))

    def python_members(self, declared: Iterable[str]) -> tuple[Pattern, Notation]:
        """What begins an argument of a Python call, and how its value is written, given the tool's own keys."""
        odd = sorted({key for key in declared if 0 < len(key) <= 128 and not _PLAIN_KEY.fullmatch(key)})
        return _python_members(either(*self._markers), *odd[:_MOST_ODD_KEYS])


@lru_cache(maxsize=64)
def _python_members(marker: str, *odd_keys: str) -> tuple[Pattern, Notation]:
    key = either(*map(regex.escape, odd_keys), _PLAIN_KEY.pattern)
    # These templates escape nothing, so a quote ends a string only before the call's next part.
    follows = rf"{SPACE}(?:,{SPACE}{key}{SPACE}=|,?{SPACE}\){SPACE}(?:[]<{END}]|,{SPACE}{TOOL_NAME}\())"
    member = pattern(f"{SPACE}(?:,{SPACE})?(?P<key>{key}|{_PYTHON_KEY}){SPACE}=")
    return member, Notation(f"(?={marker})", after_string=follows)


syntax_of = cache(Syntax)


@cache
def frames_of(framing: Framing, opener: str) -> tuple[str, str]:
    """Patterns for the framing that can stand before an answer's text, and for that which can stand within it."""

    def spelt(form: str) -> str:
        is_shorter = opener.startswith(form) and opener != form
        return SPACE + f"(?!{regex.escape(opener)})" * is_shorter + regex.escape(form.lstrip())

    marks = list(map(spelt, framing.marks))
    return "|".join([*marks, *map(spelt, framing.opens)]), "|".join(marks)
