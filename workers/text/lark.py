"""Collect the rules of a Lark grammar, in llguidance's variety."""

import json
import re
from collections.abc import Callable, Iterable, Sequence

from llguidance import LLMatcher

from workers.text.vocabulary import Vocabulary

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'
MOST_IN_ANY_ORDER = 64  # a rule's parameter has a bit for each
_MOST_RULES = 50_000
_MOST_EARLY_OTHERS = 16  # in a row, lest they put off the required items for ever


class Unenforceable(Exception):
    pass


class TooLarge(Unenforceable):
    """A grammar that follows its schemas less deeply may still do."""


class Rules:
    def __init__(self, vocabulary: Vocabulary, check: Callable[[], None]) -> None:
        """`check` is called often, and raises when the work should stop."""
        self.lines: list[str] = []
        self.vocabulary, self._check = vocabulary, check
        self._named: dict[tuple[str, str, str], str] = {}
        self._faults: dict[str, str] = {}
        self._count = 0

    def new_name(self, kind: str = "rule") -> str:
        self._check()
        self._count += 1
        if self._count > _MOST_RULES:
            raise TooLarge("too big")
        return f"{kind}{self._count}"

    def rule(self, body: str, attribute: str = "", kind: str = "rule") -> str:
        if (key := (body, attribute, kind)) not in self._named:
            name = self._named[key] = self.new_name(kind)
            self.lines.append(f"{name}{attribute}: {body}")
        return self._named[key]

    def forget_from(self, line: int) -> None:
        """Drop rules that were left half written."""
        del self.lines[line:]
        kept = {re.split(r"\W", line, maxsplit=1)[0] for line in self.lines}
        self._named = {key: name for key, name in self._named.items() if name in kept}

    def terminal(self, body: str) -> str:
        """One lexeme, however many alternatives it has, where a rule would give the parser an item for each."""
        return self.rule(body, kind="TEXT")

    def fault_of(self, body: str) -> str:
        """Why `body` does not compile, if it does not."""
        if body not in self._faults:
            self._check()
            self._faults[body] = LLMatcher.validate_grammar(f"start: {body}")
        return self._faults[body]

    def markup(self, text: str) -> str:
        """Our own markup, in which each marker must be named by its id."""
        ids, parts = self.vocabulary.markers, self.vocabulary.split_markers(text)
        return " ".join(f"<[{ids[part]}]>" if i % 2 else literal(part) for i, part in enumerate(parts) if part)

    def text_through(self, marker: str, options: Sequence[str] = (ANY_TEXT,), lead: str = "") -> str:
        """Text that fits one of `options`, then `lead` and `marker`, be that a token or spelt out."""
        if ANY_TEXT in options:
            text, lead = ANY_TEXT, ""
        else:
            escaped = "".join(f"\\x{{{ord(character):x}}}" for character in marker)
            text = self.terminal(f"({' | '.join(options)}) & ~/(?s:.*){escaped}(?s:.*)/")
        spelt = self.rule(f"{text} {literal(lead + marker)}", "[lazy]")
        plain, *rest = self.vocabulary.split_markers(marker)
        if not rest:
            return spelt
        return f"({spelt} | {self.terminal(f'{text} {literal(lead + plain)}')} {self.markup(''.join(rest))})"

    def series(
        self, first: Sequence[str], rest: str | None, separator: str, least: int, most: int | None
    ) -> str | None:
        """From `least` to `most` items: those of `first` in turn, and then `rest` again and again."""
        if rest is None:
            most = len(first) if most is None else min(most, len(first))
        if most is not None and most < least:
            return None
        items = list(first or [rest or ""])[:most]
        counts = f"{max(0, least - len(items))},{'' if most is None else most - len(items)}"
        body = f"({separator} {rest}){{{counts}}}" if most is None or most > len(items) else ""
        for index, item in reversed(list(enumerate(items))):
            body = self.rule(f"({separator if index else ''} {item} {body}){'?' * (index >= least)}")
        return body or NOTHING

    def any_order(
        self,
        required: Sequence[str],
        optional: Sequence[str],
        separator: str,
        other: str | None = None,
        bounds: tuple[int, int | None] = (0, None),
        other_may_lead: bool = False,
    ) -> str:
        """Each item once at most. `other` may repeat, but waits for all that are required unless it may lead."""
        items = [*required, *optional]
        items, beyond = items[:MOST_IN_ANY_ORDER], items[MOST_IN_ANY_ORDER:]
        least, most = (0, None) if other or beyond else bounds
        start, more, after = (self.new_name() for _ in range(3))
        has_required = [f"is_ones([0:{len(required)}])"] * bool(required)
        is_done = _when(*has_required, *[f"bit_count_ge(_, {min(least, len(items))})"] * bool(least))
        room = (
            []
            if other or beyond
            else [f"bit_count_lt(_, {min(len(items), most or 64) if not required else len(items)})"]
        )
        options = [f"{item} {after}::set_bit({bit}) %if bit_clear({bit})" for bit, item in enumerate(items)]
        options += [f"{item} {after}::_" for item in beyond] + [f"{other} {after}::_{_when(*has_required)}"] * bool(
            other
        )
        if other and other_may_lead and required:
            others, named = self.rule(f"({other} {separator}){{1,{_MOST_EARLY_OTHERS}}}"), self.new_name()
            self.lines.append(f"{named}::_ : {' | '.join(options[:-1])}")
            options = [f"{named}::_", f"{others} {named}::_ %if not({has_required[0]})", options[-1]]
        self.lines.append(f"{more}::_ : {' | '.join(options)}")
        self.lines.append(f"{after}::_ : {NOTHING}{is_done} | {separator} {more}::_{_when(*room)}")
        self.lines.append(f"{start}: {more}::0x0" + f" | {NOTHING}" * (not is_done))
        return start


def _when(*conditions: str) -> str:
    both = f"and({', '.join(conditions)})" if len(conditions) > 1 else "".join(conditions)
    return both and f" %if {both}"


def one_of(options: Iterable[str | None]) -> str | None:
    kept = list(dict.fromkeys(option for option in options if option is not None))
    return f"({' | '.join(option.strip() or NOTHING for option in kept)})" if kept else None


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
