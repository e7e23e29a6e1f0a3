"""A cursor over text that is still arriving. Its methods are generators that yield to wait for more."""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

import regex

T = TypeVar("T")
Waits = Generator[None, None, T]
Pattern = regex.Pattern[str]
Match = regex.Match[str]
Sink = Callable[[str], object]

# Stands after the last character when the model itself ended the turn. Decoded UTF-8 never holds a surrogate.
END = "\ud800"
# Every pattern is bounded, so that what is held back, and the work for each token, is bounded too.
SPACE = r"\s{0,32}"

pattern: Callable[[str], Pattern] = lru_cache(maxsize=512)(regex.compile)


class Ended(Exception):
    """The reply ended while the reader was waiting."""


def discard(text: str) -> None:
    """The sink for text that means nothing."""


@lru_cache(maxsize=512)
def _doubt(wanted: Pattern) -> Pattern:
    """Matches partly where more text could change what `wanted` matches. By itself `regex` settles for less."""
    return regex.compile(f"(?>{wanted.pattern})(*FAIL)")


class Reader:
    def __init__(self) -> None:
        self.text = ""  # arrived, and not yet consumed
        self.ended = False
        self.whole = False  # the model ended the turn, so nothing is in doubt
        self.consumed: list[str] | None = None  # set to a list to keep what is consumed from then on

    def end(self, by_model: bool) -> None:
        self.text += END * by_model
        self.ended, self.whole = True, by_model

    def take(self, expected: Pattern) -> Waits[Match | None]:
        """Consume `expected` if it comes next, waiting for as long as that is in doubt."""
        while not self.whole and _doubt(expected).match(self.text, partial=True):
            yield from self._wait()
        if match := expected.match(self.text):
            self.skip(match.end())
        return match

    def until(self, wanted: Pattern, sink: Sink) -> Waits[Match]:
        """Pass text to `sink` up to `wanted`, and consume that. Only what might begin it is held back."""
        while True:
            match = wanted.search(self.text, partial=not self.whole)
            if match and not match.partial and not self.whole:
                doubt = _doubt(wanted).search(self.text, partial=True)
                match = doubt if doubt and doubt.start() <= match.start() else match
            start = match.start() if match else len(self.text.removesuffix(END))
            if start:
                sink(self.text[:start])
            if match and not match.partial:
                self.skip(match.end())
                return match
            self.skip(start)
            yield from self._wait()

    def rest(self, sink: Sink) -> Waits[None]:
        while not self.ended:
            sink(self.text)
            self.text = ""
            yield
        raise Ended

    def skip(self, length: int) -> None:
        if self.consumed is not None:
            self.consumed.append(self.text[:length])
        self.text = self.text[length:]

    def _wait(self) -> Waits[None]:
        if self.ended:
            raise Ended
        yield
