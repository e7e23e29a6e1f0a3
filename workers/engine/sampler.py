"""Pick a token from a row of logits. Every path filters before it sorts, to stay cheap on large vocabularies."""

import math
import random
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workers.errors import interrupted
from workers.messages import Logprob, Sampling

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]
_BLOCK = 256
_SMALL = 2048  # below this, a pass over everything costs less than the calls that would avoid it
_GREEDY_BELOW = 1e-4


def largest(scores: Floats, count: int) -> Ids:
    """The places of the `count` largest scores, in no order."""
    if count >= len(scores):
        return np.arange(len(scores))
    width = max(4 * count, 1024)
    if len(scores) < max(_SMALL, 4 * width):
        return scores.argpartition(-count)[-count:]
    # At least `count` scores reach the count-th largest of the column maxima, and few more do.
    maxima = scores[: len(scores) // width * width].reshape(-1, width).max(axis=0)
    maxima.partition(-count)
    near = (scores >= maxima[-count]).nonzero()[0]
    best: Ids = near[scores[near].argpartition(-count)[-count:]]
    return best


def logprob(logits: Floats, token: int, alternatives: int, pieces: Sequence[bytes]) -> Logprob:
    """From the raw logits, whatever the sampling settings."""
    peak = float(logits.max())
    normaliser = peak + math.log(np.exp(logits - peak).sum())

    def value(of: int) -> float:
        return max(-9999.0, float(logits[of]) - normaliser)  # OpenAI's stand-in for minus infinity

    top = sorted(largest(logits, alternatives).tolist(), key=value, reverse=True) if alternatives else []
    return Logprob(pieces[token], value(token), tuple((pieces[other], value(other)) for other in top))


class Sampler:
    """One choice's settings and random draws. The order is bias, penalties, temperature, top_k, top_p, min_p."""

    def __init__(self, sampling: Sampling, choice: int, prompt: Sequence[int], suppressed: Sequence[int] = ()) -> None:
        self._settings = sampling
        self.is_greedy = sampling.temperature < _GREEDY_BELOW or sampling.top_k == 1 or sampling.top_p == 0
        self._random = random.Random(None if sampling.seed is None else f"{sampling.seed} {choice}").random
        self._draw = self._random()
        bias = {**sampling.logit_bias, **dict.fromkeys(suppressed, -math.inf)}
        # OpenAI documents -100 as a ban, which adding it would not ensure.
        values = [-math.inf if value <= -100 else value for value in bias.values()]
        self._bias = (np.array(list(bias)), np.array(values, np.float32)) if bias else None
        self._generated = Counter[int]() if sampling.presence_penalty or sampling.frequency_penalty else None
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else None

    def record(self, token: int) -> None:
        """Call for every token, forced ones too, so that each place in a reply has its own draw."""
        self._draw = self._random()
        if self._generated is not None:
            self._generated[token] += 1
        if self._seen is not None:
            self._seen.add(token)

    def pick(self, logits: Floats, banned: Sequence[int] = (), allowed: Ids | None = None) -> int:
        """Overwrites `logits`. What a grammar allows outranks any ban."""
        self._adjust(logits)
        for token in banned:
            logits[token] = -math.inf
        scores = logits if allowed is None else logits[allowed]
        best = int(scores.argmax())
        peak = float(scores[best])
        if math.isnan(peak) or peak == math.inf:
            raise interrupted("The model produced logits that are not numbers.", "bad_logits")
        if not self.is_greedy and peak > -math.inf:
            best = self._sample(scores, peak)
        return best if allowed is None else int(allowed[best])

    def _adjust(self, logits: Floats) -> None:
        settings = self._settings
        if self._bias:
            logits[self._bias[0]] += self._bias[1]
        if self._seen:
            ids = np.fromiter(self._seen, np.intp, len(self._seen))
            values, penalty = logits[ids], settings.repetition_penalty
            logits[ids] = np.where(values > 0, values / penalty, values * penalty)
        if self._generated:
            counts = np.fromiter(self._generated.values(), np.float32, len(self._generated))
            ids = np.fromiter(self._generated, np.intp, len(self._generated))
            logits[ids] -= counts * settings.frequency_penalty + settings.presence_penalty

    def _sample(self, scores: Floats, peak: float) -> int:
        settings = self._settings
        ids = None
        if settings.top_k:
            ids = largest(scores, settings.top_k)
        elif settings.min_p and settings.top_p == 1:
            ids = (scores >= min(peak, peak + settings.temperature * math.log(settings.min_p))).nonzero()[0]
        weights = (scores if ids is None else scores[ids]) - peak
        if settings.temperature != 1:
            weights *= 1 / settings.temperature
        np.exp(weights, out=weights)
        if settings.top_p == 1 and not (settings.top_k and settings.min_p):
            place = _draw_from(weights, self._draw)
        else:
            place = self._draw_from_nucleus(weights)
        return place if ids is None else int(ids[place])

    def _draw_from_nucleus(self, weights: Floats) -> int:
        """The largest weight is 1."""
        top_p, min_p = self._settings.top_p, self._settings.min_p
        if len(weights) <= _SMALL:
            order = weights.argsort()[::-1]
            totals = weights[order].cumsum()
            wanted = top_p * totals.item(-1)
        else:
            wanted = top_p * float(weights.sum())
            for floor in (1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 0):
                near = (weights >= max(floor, min_p)).nonzero()[0]
                if floor <= min_p or weights[near].sum() >= wanted:
                    break
            order = near[weights[near].argsort()[::-1]]
            totals = weights[order].cumsum()
        kept = min(int(totals.searchsorted(wanted)) + 1, len(totals))
        if min_p:
            kept = min(kept, int(np.count_nonzero(weights >= min_p)))
        return int(order[min(totals.searchsorted(self._draw * totals.item(kept - 1), "right"), kept - 1)])


def _draw_from(weights: Floats, draw: float) -> int:
    """A running sum is slow, so a long row is summed by blocks first."""
    is_long = len(weights) > _SMALL
    sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)) if is_long else weights
    totals = sums.cumsum(dtype=np.float64)
    target = min(draw, 1 - 1e-12) * totals.item(-1)
    place = int(totals.searchsorted(target, "right"))
    if not is_long:
        return place
    below = totals.item(place - 1) if place else 0.0
    start = place * _BLOCK
    return start + _draw_from(weights[start : start + _BLOCK], (target - below) / (totals.item(place) - below))
