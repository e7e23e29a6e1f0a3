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


class Reader:
    def __init__(self) -> None:
        self.text = ""  # arrived, and not yet consumed
        self.ended = False
        self.consumed: list[str] | None = None  # set to a list to keep what is consumed from then on

    def take(self, expected: Pattern) -> Waits[Match | None]:
        """Consume `expected` if it comes next, waiting for as long as that is in doubt."""
        while (match := expected.match(self.text, partial=True)) and match.partial:
            yield from self._wait()
        if match:
            self._consume(match.end())
        return match

    def until(self, wanted: Pattern, sink: Sink) -> Waits[Match]:
        """Pass text to `sink` up to `wanted`, and consume that. Only what might begin it is held back."""
        while True:
            match = wanted.search(self.text, partial=True)
            start = match.start() if match else len(self.text)
            if start:
                sink(self.text[:start].removesuffix(END))
            if match and not match.partial:
                self._consume(match.end())
                return match
            self._consume(start)
            yield from self._wait()

    def rest(self, sink: Sink) -> Waits[None]:
        while not self.ended:
            sink(self.text)
            self.text = ""
            yield
        raise Ended

    def _consume(self, length: int) -> None:
        if self.consumed is not None:
            self.consumed.append(self.text[:length])
        self.text = self.text[length:]

    def _wait(self) -> Waits[None]:
        if self.ended:
            raise Ended
        yield
