"""Split a reply into reasoning, answer text and tool calls while it arrives.

The parser is append-only: text in doubt is held back, and nothing that it has given out is ever revised.
It is written as one coroutine, so its place in the code is its state.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

import regex

from workers.messages import Json, Kind, Part
from workers.text.arguments import read_arguments, read_json_arguments
from workers.text.dialects import CHANNEL_REASONING, TOOL_NAME, Dialect
from workers.text.loose_json import read_value
from workers.text.reader import END, SPACE, Ended, Match, Reader, Waits, pattern
from workers.text.syntax import (
    ARGUMENT_KEYS,
    ARGUMENTS_FIRST,
    ENVELOPE_END,
    ENVELOPE_KEY,
    NAME_LAST,
    Syntax,
    in_turn,
    syntax_of,
)

_BLANK_LINE = pattern(r"[ \t\r]{0,32}\n")
_SPACE_BEFORE_TEXT = pattern(rf"{SPACE}(?=\S)")
_NEWLINES = r"[\r\n]{0,32}"
_MOST_REREAD = 1024  # longer text that proves not to be a call is passed on unread, to keep time linear

_HEADER_START = pattern(rf"{SPACE}(?=<\|(?:start|channel|message)\|>|(?:assistant)? ?to=functions|assistant<\|)")
_HEADER_MARKER = r"<\|(?:start|channel|constrain)\|>"
_HEADER_WORDS = r"[\w\s.:=/?-]{0,192}"
_HEADER = pattern(
    rf"{_HEADER_WORDS}(?:{_HEADER_MARKER}{_HEADER_WORDS}){{0,5}}<\|message\|>"
    # Without its closing marker, a header goes as far as the words that headers are made of.
    rf"|(?: ?(?:{_HEADER_MARKER}|to={TOOL_NAME}|assistant|analysis|commentary|final|json)){{1,12}}"
)
_MESSAGE_END = pattern(r"<\|end\|>|(?=<\|(?:start|channel)\|>)")
_RECIPIENT = pattern(rf"to=(?:functions\.)?({TOOL_NAME})")


class Phase(Enum):
    OPENING = auto()  # nothing shown yet, and reasoning may still begin
    REASONING = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class Expectation:
    """What the prompt and the request say about the reply to come."""

    dialect: Dialect | None = None  # None: everything is answer text
    phase: Phase = Phase.ANSWER
    after_marker: bool = False  # the prompt ends in a marker, so blank lines that follow are its framing
    tools: Mapping[str, Json] = field(default_factory=dict)  # the schema of each tool that may be called
    enforced: bool = False  # a grammar shapes the answer
    call_required: bool = False
    calls_after_text: bool = True
    skips_space: bool = False  # a first space is SentencePiece's sign for the start of a text


class Parser:
    def __init__(self, expectation: Expectation) -> None:
        self.phase = expectation.phase
        self.in_call = False  # from an opener, proven or not, to the end of its calls
        self.calls_begun = 0
        self.calls_complete = 0  # counts a call once its arguments are whole
        self.hides_close_marker = False
        self.is_plain = False  # all that is still to come is answer text
        self._expected = expectation
        self._in_markup = expectation.call_required  # what is held now is markup, should the reply end
        self._shown: set[Kind] = set()
        self._reader = Reader()
        self._parts: list[Part] = []
        self._coroutine = self._reply()
        next(self._coroutine)

    def feed(self, text: str) -> list[Part]:
        self._reader.text += text
        next(self._coroutine)
        parts, self._parts = self._parts, []
        return parts

    def finish(self, by_model: bool) -> list[Part]:
        """Release what is held. Only a turn that the model ended can complete a call that lacks its tags."""
        self._reader.end(by_model)
        with suppress(Ended):
            next(self._coroutine)
        held, expected = self._reader.text.removesuffix(END), self._expected
        telltale = expected.dialect.calls.telltale if expected.dialect and expected.tools and not by_model else ""
        is_markup = (self._in_markup and self.phase is not Phase.REASONING) or (telltale and telltale in held)
        if not (self.in_call or is_markup):
            self._show(held)
        return self._parts

    def _reply(self) -> Waits[None]:
        dialect = self._expected.dialect
        if dialect is None:
            yield from self._plain_text()
        elif dialect.has_channels:
            yield from self._messages(dialect)
        else:
            if self._expected.skips_space:
                yield from self._reader.take(pattern(" "))
            if self._expected.after_marker:
                yield from self._skip_blank_lines()
            if dialect.reasoning and self.phase is Phase.OPENING:
                yield from self._opening(dialect.reasoning.open, dialect.reasoning.close)
            if dialect.reasoning and self.phase is Phase.REASONING:
                yield from self._section(dialect, _NEWLINES + regex.escape(dialect.reasoning.close))
                self.phase = Phase.ANSWER
                yield from self._skip_blank_lines()
            self.phase = Phase.ANSWER
            while True:
                hidden = dialect.reasoning if self.hides_close_marker else None
                yield from self._section(dialect, regex.escape(hidden.close) if hidden else "")

    def _plain_text(self) -> Waits[None]:
        self.is_plain = True
        yield from self._reader.rest(self._show)

    def _opening(self, open_marker: str, close_marker: str) -> Waits[None]:
        first, *others = in_turn(open_marker)
        if (yield from self._reader.take(first)):
            self._in_markup = True
            for piece in others:
                yield from self._reader.take(piece)
            self._in_markup = self._expected.call_required
            self.phase = Phase.REASONING
        elif (yield from self._reader.take(pattern(SPACE + regex.escape(close_marker)))):
            self.phase = Phase.ANSWER
        else:
            return
        yield from self._skip_blank_lines()

    def _skip_blank_lines(self) -> Waits[None]:
        while (yield from self._reader.take(_BLANK_LINE)):
            pass

    def _section(self, dialect: Dialect, end: str) -> Waits[None]:
        """Read reasoning or answer text, and any calls within it, up to the pattern `end`."""
        reader = self._reader
        first, later = self._call_starts(dialect)
        wanted = "|".join(option for option in (end and f"(?P<end>{end})", later) if option)
        while True:
            start = (yield from reader.take(pattern(first))) if first else None
            if start and (yield from self._calls(dialect, start)):
                continue
            if not wanted:
                yield from self._plain_text()
            while not (start := (yield from reader.until(pattern(wanted), self._show))).groupdict().get("end"):
                if (yield from self._calls(dialect, start)):
                    break
            else:
                return

    def _call_starts(self, dialect: Dialect) -> tuple[str, str]:
        """Patterns for what begins a call here: at the section's start, and after text."""
        expected, syntax = self._expected, syntax_of(dialect.calls)
        reasoning = self.phase is Phase.REASONING
        if not expected.tools or (reasoning and expected.enforced):
            return "", ""
        opener = f"(?P<opener>{syntax.opener})"
        bare = dialect.calls.opener_optional and not reasoning
        if bare and not (expected.enforced and dialect.calls.opener_written):
            first = f"{SPACE}(?:{opener}|{syntax.bare_head})"
        else:
            first = SPACE + opener
        if reasoning:
            return first, rf"{SPACE}\n{opener}"
        later = SPACE + opener + (rf"|{SPACE}\n{syntax.bare_head}" if bare and not expected.enforced else "")
        return first, later if expected.calls_after_text else ""

    def _calls(self, dialect: Dialect, start: Match) -> Waits[bool]:
        """Read the calls that `start` begins, or show it as text and return False if it begins none."""
        reader, syntax = self._reader, syntax_of(dialect.calls)
        self.in_call = True
        opened = bool(start["opener"])
        reader.consumed = consumed = list[str]()
        head, early_arguments = (yield from self._head(syntax)) if opened else (start, "")
        reader.consumed = None
        if not head or not (head["name"] in self._expected.tools or (opened and self._is_misnamed_call(head))):
            self.in_call = False
            self._show(start[0])
            if len(text := "".join(consumed)) > _MOST_REREAD:
                self._show(text)
            else:
                reader.text = text + reader.text
            return False
        while head:
            yield from self._call(syntax, head, early_arguments)
            head, early_arguments = (yield from reader.take(syntax.next_head)), ""
        for piece in syntax.closer:
            yield from reader.take(piece)
        space = yield from reader.take(_SPACE_BEFORE_TEXT)
        if space and self._text_kind in self._shown and reader.text != END:
            reader.text = space[0] + reader.text
        if dialect.reasoning and self.phase is Phase.ANSWER:
            yield from reader.take(pattern(SPACE + regex.escape(dialect.reasoning.close)))
        # Stay in the call until what follows is clear, so that half an opener is dropped if the reply ends there.
        yield from reader.take(pattern(f"(?={SPACE}{syntax.opener})"))
        self.in_call = False
        return True

    def _head(self, syntax: Syntax) -> Waits[tuple[Match | None, str]]:
        """Read up to the name, and return with it any arguments that came first."""
        reader, arguments = self._reader, list[str]()
        head = yield from reader.take(syntax.head)
        if not head and self.phase is Phase.ANSWER and (yield from reader.take(ARGUMENTS_FIRST)):
            try:
                yield from read_json_arguments(reader, arguments.append, syntax)
            except Ended:
                if not reader.whole:
                    raise
                return None, ""
            head = yield from reader.take(NAME_LAST)
        return head, "".join(arguments)

    def _is_misnamed_call(self, head: Match) -> bool:
        """An unknown name after an opener is still a call, which lets the client tell the model of its mistake."""
        return self.phase is Phase.ANSWER and head["name"][0].isalpha() and not head.groupdict().get("unsure")

    def _call(self, syntax: Syntax, head: Match, early_arguments: str) -> Waits[None]:
        reader = self._reader
        self._begin_call(head["name"])
        if early_arguments or head.groupdict().get("envelope"):
            yield from self._envelope(syntax, early_arguments)
        else:
            schema = self._expected.tools.get(head["name"], {})
            yield from read_arguments(reader, self._add_arguments, syntax, schema, self._expected.enforced)
            self.calls_complete = self.calls_begun
        for piece in syntax.tail:
            yield from reader.take(piece)
        self._add(Kind.CALL_END, "")

    def _envelope(self, syntax: Syntax, early_arguments: str) -> Waits[None]:
        """Read the rest of {"name": ..., "arguments": ...}. Without that key, the other members are the arguments."""
        reader, others = self._reader, list[str]()
        if early_arguments:
            self._add_arguments(early_arguments)
            self.calls_complete = self.calls_begun
        while member := (yield from reader.take(ENVELOPE_KEY)):
            if member["key"] in ARGUMENT_KEYS and self.calls_complete < self.calls_begun:
                yield from read_json_arguments(reader, self._add_arguments, syntax)
                self.calls_complete = self.calls_begun
            else:
                value: list[str] = []
                yield from read_value(reader, value.append, syntax.boundary)
                others += [] if member["key"] in ("id", "type") else [f'"{member["key"]}": {"".join(value)}']
        yield from reader.take(ENVELOPE_END)
        if self.calls_complete < self.calls_begun:
            self._add_arguments("{" + ", ".join(others) + "}")
            self.calls_complete = self.calls_begun

    def _messages(self, dialect: Dialect) -> Waits[None]:
        """Read gpt-oss's messages, each with a header that says whether it is reasoning, answer or call."""
        reader = self._reader
        while True:
            header = ""
            if self.phase is Phase.OPENING:
                self._in_markup = True
                if (yield from reader.take(_HEADER_START)) and (match := (yield from reader.take(_HEADER))):
                    header = match[0]
                self._in_markup = False
                thinks = CHANNEL_REASONING in _RECIPIENT.sub("", header) and Kind.TEXT not in self._shown
                self.phase = Phase.REASONING if thinks else Phase.ANSWER
            if self._expected.tools and (recipient := _RECIPIENT.search(header)):
                self.phase, self.in_call = Phase.ANSWER, True
                self._begin_call(recipient[1])
                yield from read_json_arguments(reader, self._add_arguments, syntax_of(dialect.calls))
                self.calls_complete = self.calls_begun
                self._add(Kind.CALL_END, "")
                yield from reader.take(syntax_of(dialect.calls).litter)
                yield from reader.take(_SPACE_BEFORE_TEXT)
                self.in_call = False
            yield from reader.until(_MESSAGE_END, self._show)
            self.phase = Phase.OPENING

    def _begin_call(self, name: str) -> None:
        self.calls_begun += 1
        self._add(Kind.CALL, name)

    def _add_arguments(self, text: str) -> None:
        if text:
            self._add(Kind.ARGUMENTS, text)

    @property
    def _text_kind(self) -> Kind:
        return Kind.REASONING if self.phase is Phase.REASONING else Kind.TEXT

    def _show(self, text: str) -> None:
        if text:
            self._shown.add(kind := self._text_kind)
            self._add(kind, text)

    def _add(self, kind: Kind, text: str) -> None:
        self._parts.append(Part(kind, text))
