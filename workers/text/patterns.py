"""Put a caller's regular expressions in the terms of llguidance, whose work on them is bounded."""

import re
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

_REGEX_PIECE = re.compile(r"(?s)\\.|\[\^?(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.")
_CLASS_PIECE, _SETS = re.compile(r"(?s)\\?."), {rf"\{letter}" for letter in "dDsSwW"}
_LIMITS = LLParserLimits(initial_lexer_fuel=50_000, step_lexer_fuel=20_000, max_lexer_states=2000)


class KeyPattern:
    """One of `patternProperties`."""

    def __init__(self, pattern: str) -> None:
        grammar = f'start: "=" TEXT\nTEXT: {any_match(pattern)}'
        self._start = LLMatcher(_bytes_as_tokens(), grammar, log_level=0, limits=_LIMITS)

    def matches(self, key: str) -> bool | None:
        """None if llguidance cannot tell."""
        matcher, tokens = self._start.deep_copy(), list(f"={key}".encode(errors="replace"))
        is_match = matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
        return None if matcher.is_error() else is_match


@cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")


def portable(pattern: str) -> str:
    """Respell what Python or a browser would read, and the validator would not."""

    def respelt(piece: str) -> str:
        if not piece.startswith("["):
            return {r"\A": "^", r"\Z": "$"}.get(piece, piece)
        parts = _CLASS_PIECE.findall(piece)
        beside = {at + step for at, part in enumerate(parts) if part in _SETS for step in (-1, 1)}
        return "".join(r"\-" if part == "-" and at in beside else part for at, part in enumerate(parts))

    return "".join(map(respelt, _REGEX_PIECE.findall(pattern))) if "\\" in pattern else pattern


def whole_match(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"  # digits and word characters are ASCII, as in a JSON schema


def any_match(pattern: str) -> str:
    """Text in which `pattern` finds a match, as a schema means it."""
    branches, depth = [list[str]()], 0
    for piece in _REGEX_PIECE.findall(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)

    def padded(pieces: list[str]) -> str:
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        return "(?s:.*)" * (not starts) + "".join(pieces[starts : len(pieces) - ends]) + "(?s:.*)" * (not ends)

    return whole_match("|".join(map(padded, branches)))


def without_assertions(pattern: str) -> str:
    """Leave out look-around and word boundaries, which no grammar has. The result matches all that `pattern` does."""
    kept, depth = [], 0
    for piece in _REGEX_PIECE.findall(pattern):
        if depth or piece.startswith("(?"):
            depth += piece.startswith("(") - (piece == ")")
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)
