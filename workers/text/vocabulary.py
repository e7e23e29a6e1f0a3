"""Text to tokens, such that only a template can make a marker and no text can crash the tokenizer."""

import re
import secrets
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from workers.errors import RequestError

# Put inside any marker that a user spells, and cut out again after the template has run.
# Digits survive every filter that templates apply, such as tojson, string and upper.
GUARD = str(10**23 + secrets.randbelow(10**23))

# llama.cpp's pre-tokenizers recurse once for each character of a word, so it gets text in bounded
# stretches, on threads whose stack is large enough for the longest.
_STRETCH_CHARS = 32_768
STACK_BYTES = 4096 * _STRETCH_CHARS
_LAST_WORD_GAP = re.compile(r"(?s).*\S(?= \w)")


@dataclass(frozen=True)
class TokenTable:
    pieces: list[bytes]
    control: frozenset[int]
    user_defined: frozenset[int]
    end: frozenset[int]
    suppressed: tuple[int, ...]
    bos: int
    eos: int
    prefix: tuple[int, ...]  # what the model expects around any input
    suffix: tuple[int, ...]
    separator: tuple[int, ...]  # between a first input's suffix and a second input

    def text(self, token: int) -> str:
        return self.pieces[token].decode(errors="replace") if token >= 0 else ""

    @property
    def special(self) -> dict[str, int]:
        return {self.text(token): token for token in self.control | self.user_defined if self.pieces[token]}


class TooLong(Exception):
    """Tokenizing stopped early. `args[0]` is how many tokens there were by then."""


class Vocabulary:
    def __init__(self, table: TokenTable, tokenize: Callable[[str], list[int]], markup: str = "") -> None:
        """`markup` is the template and the dialect's forms: a user-defined token is a marker if they use it."""
        self.table, self._tokenize = table, tokenize
        self.markers = {
            text: token
            for text, token in table.special.items()
            if len(text.strip()) > 1 and (token in table.control or text in markup or text.startswith("<|"))
        }
        self._marker = re.compile(_longest_of(sorted(self.markers)) if self.markers else "(?!)")
        self._marker_starts = {marker[:end] for marker in self.markers for end in range(1, len(marker))}
        self._longest_marker = max(map(len, self.markers), default=0)
        # SentencePiece puts a space before any text. Text that goes on from other text must not get one.
        self.adds_space = b"".join(table.pieces[token] for token in tokenize("a")) == b" a"
        self._decoy = tokenize("\x01") if self.adds_space else []

    def guard(self, value: Any) -> Any:
        """Mark all strings in `value` as a user's own, so that `encode` makes no marker of them."""
        if isinstance(value, dict):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item) for item in value]
        if not isinstance(value, str):
            return value
        text = self._marker.sub(lambda match: match[0][0] + GUARD + match[0][1:], value)
        body = text.rstrip()
        tail = body[-self._longest_marker :]
        # The first test is only a quick way to pass most text.
        if not self._marker_starts.isdisjoint(tail) and any(tail[i:] in self._marker_starts for i in range(len(tail))):
            return body + GUARD + text[len(body) :]  # the next message might spell the rest
        return text

    def encode(self, guarded: str, most_tokens: int | None = None, continues: bool = False) -> list[int]:
        """`continues` says that the text goes on from earlier text. Raises TooLong once past `most_tokens`."""
        tokens: list[int] = []
        for segment in self._segments(guarded):
            for stretch in self._stretches(segment):
                if most_tokens is not None and len(tokens) > most_tokens:
                    raise TooLong(len(tokens))
                tokens += self._continue(stretch) if continues else self._tokenize(stretch)
                continues = True
        return tokens

    def split_markers(self, text: str) -> list[str]:
        """Plain text and markers by turns, beginning with plain text, which may be empty."""
        return re.split(f"({self._marker.pattern})", text)

    def check(self, tokens: Any, param: str) -> None:
        size = len(self.table.pieces)
        if (bad := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise RequestError(f"{param}: token id {bad} is outside this model's {size} tokens.", param)

    def _segments(self, guarded: str) -> Iterator[str]:
        """Cut at each guard that lies inside a marker, and drop the others."""
        *before, last = guarded.split(GUARD)
        text, start = "".join([*before, last]), 0
        guards = list(accumulate(map(len, before)))
        search_from = 0
        while guards and (match := self._marker.search(text, search_from)):
            index = bisect_right(guards, match.start())
            search_from = match.end()
            if index < len(guards) and guards[index] < match.end():
                yield text[start : guards[index]]
                start = search_from = guards[index]
        yield text[start:]

    def _stretches(self, text: str) -> Iterator[str]:
        """Cut long text before a marker or between words, where no tokenizer merges, if there is such a place."""
        start = 0
        while len(text) - start > _STRETCH_CHARS:
            low, high = start + _STRETCH_CHARS // 2, start + _STRETCH_CHARS
            if gap := _LAST_WORD_GAP.match(text, low, high):
                cut = gap.end()
            else:
                marker = self._marker.search(text, low, high + self._longest_marker)
                cut = marker.start() if marker else high
            yield text[start:cut]
            start = cut
        yield text[start:]

    def _continue(self, text: str) -> list[int]:
        if self._decoy:
            tokens = self._tokenize("\x01" + text)
            if tokens[: len(self._decoy)] == self._decoy:
                return tokens[len(self._decoy) :]
        return self._tokenize(text)


def _longest_of(words: list[str]) -> str:
    """A pattern shaped as a trie, so that thousands of markers cost no more to search for than a few."""
    if len(words) == 1:
        return re.escape(words[0])
    rests: dict[str, list[str]] = {}
    for word in filter(None, words):
        rests.setdefault(word[0], []).append(word[1:])
    return f"(?:{'|'.join(re.escape(first) + _longest_of(rest) for first, rest in rests.items())}){'?' * ('' in words)}"
