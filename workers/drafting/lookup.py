"""Guess the next tokens from text seen before, and learn how often such guesses hold.

A guess is only ever compared with the token that was sampled anyway, so it cannot change the distribution.
Token lists are kept as strings, one character a token, because `str.rfind` is the fastest search there is.
"""

from collections.abc import Hashable, Sequence

_SEARCHED_LENGTHS = (2, 3, 5, 8)
_LONGEST_TRACKED = 16
_LONGEST_REST = 16
_REMEMBERED_TOKENS = 32_768
_REMEMBERED_SCOPES = 64


class HitRate:
    """The chance that the next guess holds, by how many tokens have matched so far."""

    def __init__(self, greedy: bool) -> None:
        doubt = 1.5 if greedy else 4  # only a starting point
        self.chances = [matched / (matched + doubt) for matched in range(_LONGEST_TRACKED + 1)]
        self._samples = [4] * len(self.chances)

    def record(self, matched: int, hit: bool) -> None:
        self._samples[matched] = min(self._samples[matched] + 1, 64)
        self.chances[matched] += (hit - self.chances[matched]) / self._samples[matched]


class DraftLibrary:
    """Earlier output of each cache scope, and the hit rates that all drafters share."""

    def __init__(self) -> None:
        self._outputs: dict[Hashable, str] = {}
        self._rates = {(greedy, own): HitRate(greedy) for greedy in (False, True) for own in (False, True)}

    def drafter(self, scope: Hashable, tokens: Sequence[int], greedy: bool) -> "Drafter":
        return Drafter(tokens, self._outputs.get(scope, ""), self._rates[greedy, True], self._rates[greedy, False])

    def remember(self, scope: Hashable, tokens: Sequence[int]) -> None:
        self._outputs[scope] = (self._outputs.pop(scope, "") + _as_text(tokens))[-_REMEMBERED_TOKENS:]
        if len(self._outputs) > _REMEMBERED_SCOPES:
            del self._outputs[next(iter(self._outputs))]


class Drafter:
    """Follows one sequence through the place that its latest tokens match."""

    def __init__(self, tokens: Sequence[int], earlier_output: str, own_rate: HitRate, earlier_rate: HitRate) -> None:
        """`tokens` is the sequence's own list, which grows."""
        self.resting_until = 0  # a length of the sequence; text that keeps missing is searched less often
        self._tokens = tokens
        self._text, self._earlier = _as_text(tokens), earlier_output
        self._own_rate = self._rate = own_rate
        self._earlier_rate = earlier_rate
        self._source, self._place, self._matched = "", 0, 0
        self._misses = 0

    def propose(self, most: int, least_chance: float) -> list[tuple[float, int]]:
        """Tokens, each with the chance that it and all before it hold."""
        self._follow()
        if self._place >= len(self._source) and not self._search():
            return []
        chances, chance = self._rate.chances, 1.0
        proposal = []
        for offset in range(min(most, len(self._source) - self._place)):
            chance *= chances[min(self._matched + offset, _LONGEST_TRACKED)]
            if chance < least_chance:
                break
            proposal.append((chance, ord(self._source[self._place + offset])))
        return proposal

    def _follow(self) -> None:
        self._text += (news := _as_text(self._tokens[len(self._text) :]))
        for character, guess in zip(news, self._source[self._place : self._place + len(news)], strict=False):
            self._rate.record(self._matched, character == guess)
            if character != guess:
                self._source = ""
                self._misses += 1
                self._rest()
                return
            self._place, self._matched = self._place + 1, min(self._matched + 1, _LONGEST_TRACKED)
            self._misses //= 2

    def _search(self) -> bool:
        if len(self._text) < self.resting_until:
            return False
        self._source, self._matched = "", 0
        for source, rate in ((self._text, self._own_rate), (self._earlier, self._earlier_rate)):
            for length in _SEARCHED_LENGTHS:
                if length > self._matched:
                    start = source.rfind(self._text[-length:], 0, len(source) - 1)
                    if start < 0:
                        break
                    self._source, self._place, self._matched, self._rate = source, start + length, length, rate
        if not self._source:
            self._rest()
        return bool(self._source)

    def _rest(self) -> None:
        self.resting_until = len(self._text) + min(self._misses // 2, _LONGEST_REST)


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
