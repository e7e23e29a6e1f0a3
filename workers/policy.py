"""Every reason for a reply to end, and the reasoning budgets. Tokens go in; safe text and a verdict come out.

The policy does no I/O, reads no clock, and does not know whether the reply is streamed.
"""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from workers.messages import Cause, Ending, Kind, Limits, Part
from workers.text.parser import Parser, Phase
from workers.text.stops import StopMatcher

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_CUT_SHORT = (Cause.MAX_TOKENS, Cause.CONTEXT_WINDOW, Cause.DEADLINE)


class Grammar(Protocol):
    @property
    def finished(self) -> bool: ...

    @property
    def is_loose(self) -> bool: ...

    def consume(self, token: int) -> None: ...

    def try_text(self, text: str) -> bool: ...

    def forced_tokens(self) -> list[int]: ...


@dataclass(frozen=True)
class Lexicon:
    """What the policy needs to know of a model's tokens."""

    pieces: Sequence[bytes]  # the text of each token; empty for control tokens that are never shown
    end_tokens: frozenset[int]
    close_reasoning: tuple[int, ...] = ()
    reopen_reasoning: tuple[int, ...] = ()  # where a header could start a second block
    open_call: tuple[int, ...] = ()
    close_ends_answers: bool = False  # so that it can never be banned


class Policy:
    """Judges one choice. `room` is how many tokens the context window has left after the prompt."""

    def __init__(
        self, limits: Limits, room: int, lexicon: Lexicon, parser: Parser, grammar: Grammar | None = None
    ) -> None:
        self.budget = room if limits.max_tokens is None else min(limits.max_tokens, room)
        self.tokens = 0
        self.reasoning_tokens = 0
        self.ending: Ending | None = None
        self.forced: list[int] = []  # what must come next, whatever the model prefers
        self.banned: tuple[int, ...] = ()
        self._limits, self._lexicon, self._parser, self._grammar = limits, lexicon, parser, grammar
        self._out_of_budget = Cause.MAX_TOKENS if self.budget == limits.max_tokens else Cause.CONTEXT_WINDOW
        self._terminators = lexicon.end_tokens | set(limits.stop_token_ids)
        self._decoder = _Utf8Decoder(errors="replace")
        self._stops = StopMatcher(limits.stop) if limits.stop else None
        self._has_text_rules = bool(limits.stop or grammar)
        self._unread = bytearray()
        self._shown: list[Part] = []
        self._opening_tokens = 0  # these count as reasoning if they turn out to open it
        self._thinking_tokens = 0  # inside the block, so without its opening marker
        self._was_closed = False
        if self.budget == 0:
            self._end(self._out_of_budget)
        else:
            self._steer()

    @property
    def grammar_applies(self) -> bool:
        return self._grammar is not None and self._parser.phase is not Phase.REASONING

    def accept(self, token: int) -> None:
        """Count one generated token. Sets `ending` if it was the last."""
        parser = self._parser
        self.tokens += 1
        # Text that can neither end nor steer the reply is read later, many tokens at a time.
        text_matters = self._has_text_rules or not parser.is_plain
        if text_matters and parser.phase is Phase.REASONING and not parser.in_call:
            self.reasoning_tokens += 1
            self._thinking_tokens += 1
        if token in self._terminators:
            if token in self._lexicon.end_tokens:
                self._end(Cause.END_OF_TURN)
            else:
                self._end(Cause.STOP_TOKEN, token)
            return
        self._unread += self._lexicon.pieces[token]
        must_steer = text_matters and self._follow(token)
        if self.ending:
            return
        if self.tokens == self.budget:
            self._end(self._out_of_budget)
        elif must_steer or self.tokens == self._limits.min_tokens:
            self._steer()

    def take_parts(self) -> list[Part]:
        """What may now be shown, and has not been taken before."""
        self._read()
        parts, self._shown = self._shown, []
        return parts

    def expire(self) -> None:
        """The job's time is up."""
        if self.ending:  # the budget was 0, and the prompt was still being read
            self.ending = Ending(Cause.DEADLINE, "length")
        else:
            self._end(Cause.DEADLINE)

    def _follow(self, token: int) -> bool:
        """Read `token` at once. Returns whether it may have changed what must or must not come next."""
        phase = self._parser.phase
        if self.forced:
            del self.forced[0]
        self._read()
        if phase is not Phase.ANSWER:
            self._note_phase(phase)
        if self._grammar and phase is not Phase.REASONING:
            self._grammar.consume(token)
        if self._grammar and self._grammar.finished and not self.ending:
            self._end(Cause.END_OF_TURN)
        return phase is not Phase.ANSWER or self._grammar is not None

    def _read(self) -> None:
        if not self._unread:
            return
        parser, phase, text = self._parser, self._parser.phase, self._decoder.decode(self._unread)
        self._unread.clear()
        if self._grammar and phase is Phase.REASONING:
            # Text that shares a token with the closing marker has not been through the grammar, which may refuse it.
            while text and parser.phase is phase:
                self._screen(parser.feed(text[0]))
                text = text[1:]
            if text and self._grammar.try_text(text):
                self._screen(parser.feed(text))
        else:
            self._screen(parser.feed(text))

    def _note_phase(self, before: Phase) -> None:
        after = self._parser.phase
        if before is Phase.OPENING:
            self._opening_tokens += 1
            if after is Phase.REASONING:
                self.reasoning_tokens += self._opening_tokens
                self._opening_tokens = 0
        if after is not before and Phase.REASONING in (before, after):
            self.forced = []  # they were meant for the side that the reply has just left

    def _screen(self, parts: list[Part]) -> None:
        """Show `parts`, up to a stop string or the end of the only call allowed."""
        for part in parts:
            if part.kind is Kind.TEXT and self._stops:
                text, stop = self._stops.feed(part.text, armed=self.tokens > self._limits.min_tokens)
                self._show_text(text)
                if stop:
                    self.ending = Ending(Cause.STOP_STRING, "stop", stop)
                    break
                continue
            self._release_stops()
            self._show(part)
            if part.kind is Kind.CALL_END and not self._limits.parallel_tool_calls:
                self.ending = self.ending or self._finished(Cause.TOOL_CALL, "tool_calls")
                break

    def _show(self, part: Part) -> None:
        shown = self._shown
        if shown and shown[-1].kind is part.kind and part.kind is not Kind.CALL:
            shown[-1] = Part(part.kind, shown[-1].text + part.text)
        else:
            shown.append(part)

    def _show_text(self, text: str) -> None:
        if text:
            self._show(Part(Kind.TEXT, text))

    def _release_stops(self) -> None:
        if self._stops:
            self._show_text(self._stops.release())

    def _end(self, cause: Cause, stop_token: int | None = None) -> None:
        parser = self._parser
        self._read()
        released = parser.finish(by_model=cause is Cause.END_OF_TURN)
        if cause in _CUT_SHORT:
            self.ending = Ending(cause, "length")
        elif cause is Cause.END_OF_TURN and parser.calls_complete == parser.calls_begun > 0:
            self.ending = self._finished(cause, "tool_calls")
        elif cause is Cause.END_OF_TURN:
            self.ending = self._finished(cause, "stop")
        else:
            self.ending = Ending(cause, "stop", stop_token)
        self._screen(released)  # text that the parser held may itself hold a stop, which then is the reason
        self._release_stops()

    def _finished(self, cause: Cause, reason: Literal["stop", "tool_calls"]) -> Ending:
        """The ending of a reply that is whole, and so must match its schemas."""
        is_unproven = self._grammar is not None and (self._grammar.is_loose or self._parser.has_untagged_calls)
        return Ending(cause, reason, check_after=self._parser.prefill if is_unproven else None)

    def _steer(self) -> None:
        """Decide what the next token must be, and what it must not be."""
        limits, lexicon, parser = self._limits, self._lexicon, self._parser
        reasoning = parser.phase is Phase.REASONING
        if not self.forced:
            if reasoning and not parser.in_call and not parser.calls_begun and self._reasoning_is_spent():
                self.forced = list(lexicon.close_reasoning)
                self._was_closed = True
                # There may be no single token to ban. Under a grammar, text that spells the marker is the answer's.
                parser.hides_close_marker = len(lexicon.close_reasoning) > 1 and not self._grammar
            elif self._grammar and not reasoning:
                self.forced = self._grammar.forced_tokens()

        banned: list[int] = []
        if self.tokens < limits.min_tokens:
            banned += self._terminators
        elif limits.ignore_eos:
            banned += lexicon.end_tokens
        if self._grammar and reasoning:  # the promised answer is still to come, and no call may bypass its grammar
            banned += [*lexicon.end_tokens, *lexicon.open_call]
        if self._was_closed and lexicon.reopen_reasoning:
            banned += lexicon.reopen_reasoning if parser.phase is Phase.OPENING else ()
        elif self._was_closed and len(lexicon.close_reasoning) == 1 and not lexicon.close_ends_answers:
            banned += lexicon.close_reasoning
        self.banned = tuple(banned)

    def _reasoning_is_spent(self) -> bool:
        budget, reserve = self._limits.thinking_budget_tokens, self._limits.answer_reserve_tokens
        left_after_closing = self.budget - self.tokens - len(self._lexicon.close_reasoning)
        return (budget is not None and self._thinking_tokens >= budget) or bool(
            reserve and left_after_closing <= reserve
        )
