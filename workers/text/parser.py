"""Split a reply into reasoning, answer text and tool calls while it arrives.

The parser is append-only: text in doubt is held back, and nothing that it has given out is ever revised.
It is written as one coroutine, so its place in the code is its state.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

import regex

from workers.messages import Kind, Part
from workers.text.arguments import read_arguments, read_json_arguments, read_untagged_calls
from workers.text.dialects import CHANNEL_REASONING, PIECE, TAG, TELLTALE, TOOL_NAME, Dialect, Reasoning
from workers.text.loose_json import read_value
from workers.text.prose import Prose
from workers.text.reader import END, SPACE, Ended, Match, Reader, Waits, pattern
from workers.text.schemas import Schema
from workers.text.syntax import (
    ARGUMENT_KEYS,
    ARGUMENTS_FIRST,
    BOOKKEEPING_KEYS,
    ENVELOPE_END,
    ENVELOPE_KEY,
    FENCE,
    NAME_LAST,
    Syntax,
    either,
    frames_of,
    loosely,
    pieces,
    syntax_of,
)

_NO_SCHEMA = Schema({})
_ENDING = pattern(f"{SPACE}(?={END})")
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
    tools: Mapping[str, Schema] = field(default_factory=dict)  # the schema of each tool that may be called
    enforced: bool = False  # a grammar shapes the answer
    call_required: bool = False
    has_format: bool = False  # so all of the answer's text is the format's
    prefill: str = ""  # the answer's start, which the caller wrote
    skips_space: bool = False  # a first space is SentencePiece's sign for the start of a text


class Parser:
    def __init__(self, expectation: Expectation) -> None:
        self.phase, self.prefill = expectation.phase, expectation.prefill
        self.in_call = False  # from an opener, proven or not, to the end of its calls
        self.calls_begun = 0
        self.calls_complete = 0  # counts a call once its arguments are whole
        self.has_untagged_calls = False  # which were free text to any grammar
        self.hides_close_marker = False
        self.is_plain = False  # all that is still to come is answer text
        self._expected = expectation
        self._in_markup = expectation.call_required  # what is held now is markup, should the reply end
        self._shown: set[Kind] = set()
        dialect = expectation.dialect
        self._prose = Prose(syntax_of(dialect.calls).quoted_openers if dialect and expectation.tools else ())
        self._prose.add(expectation.prefill)
        self._follows_call = False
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
        held = self._reader.text.removesuffix(END)
        is_markup = (self._in_markup and self.phase is not Phase.REASONING) or (not by_model and TELLTALE.search(held))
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
                yield from self._opening(dialect, dialect.reasoning)
            if dialect.reasoning and self.phase is Phase.REASONING:
                yield from self._section(dialect, _NEWLINES + regex.escape(dialect.reasoning.close))
                self.phase = Phase.ANSWER
                yield from self._skip_blank_lines()
            self.phase = Phase.ANSWER
            yield from self._answer(dialect)

    def _answer(self, dialect: Dialect) -> Waits[None]:
        before, within = frames_of(dialect.framing, dialect.calls.opener if self._expected.tools else "")
        before = within * (not self._expected.has_format) if self.prefill else before
        while True:
            while before and (yield from self._reader.take(pattern(before))):
                pass
            ends = [within * (not self._expected.has_format)]
            ends += [regex.escape(dialect.reasoning.close)] if dialect.reasoning and self.hides_close_marker else []
            yield from self._section(dialect, "|".join(filter(None, ends)))
            before = within

    def _plain_text(self) -> Waits[None]:
        self.is_plain = True
        yield from self._reader.rest(self._show)

    def _opening(self, dialect: Dialect, markers: Reasoning) -> Waits[None]:
        # A first tag that means nothing else is enough, whatever is missing after it.
        tag = PIECE.findall(markers.open)[0]
        is_enough = TAG.match(tag) and tag not in " ".join([dialect.calls.markup, *dialect.framing.marks])
        first, *others = pieces(markers.open) if is_enough else [loosely(markers.open)]
        if (yield from self._reader.take(pattern(SPACE + first))):
            self._in_markup = True
            for piece in others:
                yield from self._reader.take(pattern(SPACE + piece))
            self._in_markup = self._expected.call_required
            self.phase = Phase.REASONING
        elif (yield from self._reader.take(pattern(SPACE + regex.escape(markers.close)))):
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
            if not start and self.phase is Phase.ANSWER and (yield from self._untagged_calls(dialect)):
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
        if reasoning:
            return SPACE + opener, rf"{SPACE}\n{opener}"
        has_bare_heads = not (expected.enforced and dialect.calls.opener_written)
        first = either(opener, *syntax.first_heads * has_bare_heads)
        if expected.has_format:
            return SPACE + first, ""
        later = [SPACE + opener, syntax.stray_closers and f"(?P<stray>{syntax.stray_closers})"]
        if syntax.line_heads and not expected.enforced:
            later.append(rf"{SPACE}\n{either(*syntax.line_heads)}")
        fence = f"{FENCE}?" * (not self._shown - {Kind.REASONING} and dialect.calls.opener_written)
        return SPACE + fence + first, "|".join(filter(None, later))

    def _untagged_calls(self, dialect: Dialect) -> Waits[bool]:
        expected = self._expected
        has_begun = self.prefill or self.calls_begun or Kind.TEXT in self._shown
        if not expected.tools or expected.has_format or has_begun:
            return False
        calls = yield from read_untagged_calls(self._reader, syntax_of(dialect.calls), expected.tools)
        for name, arguments in calls:
            self._begin_call(name)
            self._add_arguments(arguments)
            self._add(Kind.CALL_END, "")
        self.calls_complete, self.has_untagged_calls = self.calls_begun, bool(calls)
        return bool(calls)

    def _skip_empty_markup(self, syntax: Syntax, start: Match) -> Waits[bool]:
        """Drop closing tags that close nothing, or a block that holds no call, but never from a sentence or code."""
        prose = self._prose
        if prose.quotes_markup or prose.is_in_fence or "```" in start[0] or self.phase is not Phase.ANSWER:
            return False
        is_first, begins_line = Kind.TEXT not in self._shown, prose.begins_line(start[0])
        if start.groupdict().get("stray"):
            is_alone = begins_line and start["ends_line"] is not None
            is_empty = is_alone or self._follows_call or start["ends_reply"] is not None
        else:
            is_markup = begins_line or self._follows_call or TELLTALE.search(start[0])
            block = syntax.empty_block if is_markup else syntax.empty_block_at_line_end
            is_empty = bool(start["opener"] and (yield from self._reader.take(block)))
        if is_empty:
            yield from self._skip_blank_lines() if is_first else ()
            return True
        return bool(start["opener"] and begins_line and (yield from self._reader.take(_ENDING)))

    def _calls(self, dialect: Dialect, start: Match) -> Waits[bool]:
        """Read the calls that `start` begins, or show it as text and return False if it begins none."""
        reader, syntax = self._reader, syntax_of(dialect.calls)
        opened = bool(start["opener"])
        self.in_call = not start.groupdict().get("stray")
        if (yield from self._skip_empty_markup(syntax, start)):
            self.in_call = False
            return True
        reader.consumed = consumed = list[str]()
        head, early_arguments = (yield from self._head(syntax)) if opened else (start if self.in_call else None, "")
        reader.consumed = None
        if not head or not (head["name"] in self._expected.tools or self._is_misnamed_call(start, head)):
            self.in_call = False
            self._show(start[0])
            if len(text := "".join(consumed)) > _MOST_REREAD:
                self._show(text)
            else:
                reader.text = text + reader.text
            return False
        # Where a grammar wants an opener before each call, a head without one is free text, which it did not check.
        form = dialect.calls
        heads_follow = not self._expected.enforced or (form.between is not None and form.opener not in form.between)
        while head:
            yield from self._call(syntax, head, early_arguments)
            head, early_arguments = (yield from reader.take(syntax.next_head)) if heads_follow else None, ""
        for piece in syntax.closer:
            yield from reader.take(piece)
        space = yield from reader.take(_SPACE_BEFORE_TEXT)
        if space and self._text_kind in self._shown and reader.text != END:
            reader.text = space[0] + reader.text
        if dialect.reasoning and self.phase is Phase.ANSWER:
            yield from reader.take(pattern(SPACE + regex.escape(dialect.reasoning.close)))
        # Stay in the call until what follows is clear, so that half an opener is dropped if the reply ends there.
        yield from reader.take(pattern(f"(?={SPACE}{syntax.opener})"))
        self.in_call, self._follows_call = False, True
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

    def _is_misnamed_call(self, start: Match, head: Match) -> bool:
        """An unknown name after sure markup is still a call, which lets the client tell the model of its mistake."""
        is_sure = TELLTALE.search(head[0]) or (start["opener"] or "").startswith(("<", "[", "]"))
        is_name = head["name"][0].isalpha() and not head.groupdict().get("unsure")
        return self.phase is Phase.ANSWER and bool(is_sure) and is_name

    def _call(self, syntax: Syntax, head: Match, early_arguments: str) -> Waits[None]:
        reader = self._reader
        self._begin_call(head["name"])
        if early_arguments or head.groupdict().get("envelope"):
            yield from self._envelope(syntax, early_arguments)
        else:
            schema = self._expected.tools.get(head["name"], _NO_SCHEMA)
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
                yield from read_value(reader, value.append, syntax.notation)
                others += [] if member["key"] in BOOKKEEPING_KEYS else [f'"{member["key"]}": {"".join(value)}']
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
            elif self.phase is Phase.ANSWER:
                yield from self._untagged_calls(dialect)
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
            self._follows_call = False
            if kind is Kind.TEXT:
                self._prose.add(text)

    def _add(self, kind: Kind, text: str) -> None:
        self._parts.append(Part(kind, text))
