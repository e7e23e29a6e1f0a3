"""A prompt as the cache sees it: a run of cells, which need not each be a token or advance the position by one."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

CELL_BYTES = 4


class Span(NamedTuple):
    """A part of a prompt. Two prompts can share as many cells as their keys have in common."""

    key: bytes  # CELL_BYTES for each cell: a token's id, or a part of the hash of what is not text
    positions: int

    @property
    def cells(self) -> int:
        return len(self.key) // CELL_BYTES


def text_span(tokens: Sequence[int]) -> Span:
    return Span(array("i", tokens).tobytes(), len(tokens))


class Spans:
    def __init__(self, spans: Iterable[Span]) -> None:
        self._spans = tuple(spans)
        self.key = b"".join(span.key for span in self._spans)
        self.cells = len(self.key) // CELL_BYTES
        self._shifts: list[tuple[int, int]] = []  # from this cell on, positions lag by so much more
        end = 0
        for span in self._spans:
            end += span.cells
            if span.positions != span.cells:
                self._shifts.append((end, span.cells - span.positions))

    def position(self, cell: int) -> int:
        """Of any cell that is text, or begins a span. Text is taken to follow the last span."""
        return cell - sum(lag for start, lag in self._shifts if start <= cell) if self._shifts else cell

    def followed_by(self, tokens: Sequence[int]) -> "Spans":
        return Spans((*self._spans, text_span(tokens))) if tokens else self
