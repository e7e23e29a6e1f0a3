"""Pick a token from a row of logits. Every path filters before it sorts, to stay cheap on large vocabularies."""

import math
import random
from collections.abc import Sequence

import numpy as np

from workers.errors import interrupted
from workers.messages import Logprob, Sampling
from workers.sampling.adjustments import Bias, Floats, Ids, Penalties

_BLOCK = 256
_FOLDS = 32
_SMALL = 2048  # below this, a pass over everything costs less than the calls that would avoid it
_GREEDY_BELOW = 1e-4


def _contenders(scores: Floats, count: int) -> tuple[Floats, Ids | None]:
    """For each row, a few scores among which are its `count` largest, and their places if any were left out."""
    rows, length = scores.shape
    if length <= max(_SMALL, 2 * count):
        return scores, None
    if length > 4 * _FOLDS * count:
        # Fold each row. Its largest scores all lie in the columns with the largest maxima, or in the remainder.
        width = length // _FOLDS
        maxima = scores[:, : width * _FOLDS].reshape(rows, _FOLDS, width).max(axis=1)
        columns = maxima.argpartition(-count)[:, -count:, None]
        places = np.empty((rows, count * _FOLDS + length % _FOLDS), np.intp)
        places[:, : count * _FOLDS] = (columns + np.arange(0, width * _FOLDS, width)).reshape(rows, -1)
        places[:, count * _FOLDS :] = np.arange(width * _FOLDS, length)
    else:
        places = scores.argpartition(-count)[:, -count:]
    return scores[np.arange(rows)[:, None], places], places


def largest(scores: Floats, count: int) -> Ids:
    """The places of one row's `count` largest scores, the largest first."""
    near, places = _contenders(scores[None], count)
    order: Ids = near[0].argsort()[: -count - 1 : -1]
    return order if places is None else places[0, order]


def logprob(logits: Floats, token: int, alternatives: int, pieces: Sequence[bytes]) -> Logprob:
    """From the raw logits, whatever the sampling settings."""
    peak = float(logits.max())
    normaliser = peak + math.log(np.exp(logits - peak).sum())

    def value(of: int) -> float:
        return max(-9999.0, float(logits[of]) - normaliser)  # OpenAI's stand-in for minus infinity

    top = largest(logits, alternatives).tolist() if alternatives else []
    return Logprob(pieces[token], value(token), tuple((pieces[other], value(other)) for other in top))


class Sampler:
    """One choice's settings and random draws. The order is bias, penalties, temperature, top_k, top_p, min_p."""

    def __init__(self, sampling: Sampling, choice: int, bias: Bias, prompt_ids: Ids) -> None:
        self.settings = sampling
        self.is_greedy = sampling.temperature < _GREEDY_BELOW or sampling.top_k == 1 or sampling.top_p == 0
        # Samplers of one group can pick together.
        filters = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        self.group = filters if sampling.top_k and not self.is_greedy else None
        self._random = random.Random(None if sampling.seed is None else f"{sampling.seed} {choice}").random
        self.draw = self._random()
        self._bias = bias
        self._penalties = Penalties(sampling, prompt_ids) if Penalties.are_set(sampling) else None

    def record(self, token: int) -> None:
        """Call for every token, forced ones too, so that each place in a reply has its own draw."""
        self.draw = self._random()
        if self._penalties:
            self._penalties.record(token)

    def pick(self, logits: Floats, banned: Sequence[int] = (), allowed: Ids | None = None) -> int:
        """Overwrites `logits`. What a grammar allows outranks any ban."""
        self.adjust(logits, banned)
        scores = logits if allowed is None else logits[allowed]
        best = int(scores.argmax())
        peak = float(scores[best])
        if math.isnan(peak) or peak == math.inf:
            raise interrupted("The model produced logits that are not numbers.", "bad_logits")
        if not self.is_greedy and peak > -math.inf:
            best = pick_together([self], scores[None])[0] if self.settings.top_k else self._sample_all(scores, peak)
        return best if allowed is None else int(allowed[best])

    def adjust(self, logits: Floats, banned: Sequence[int]) -> None:
        self._bias.apply(logits)
        if self._penalties:
            self._penalties.apply(logits)
        for token in banned:
            logits[token] = -math.inf

    def _sample_all(self, scores: Floats, peak: float) -> int:
        """Without top_k, how many tokens are in play differs from row to row."""
        settings = self.settings
        if settings.min_p and settings.top_p == 1:
            near = (scores >= peak + settings.temperature * math.log(settings.min_p)).nonzero()[0]
            return int(near[_draw_from(_weights(scores[near], peak, settings), self.draw)])
        weights = _weights(scores, peak, settings)
        if settings.top_p == 1:
            return _draw_from(weights, self.draw)
        total = float(weights.sum())
        for floor in (1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 0):
            near = (weights >= max(floor, settings.min_p)).nonzero()[0]
            if floor <= settings.min_p or weights[near].sum() >= settings.top_p * total:
                break
        order = near[weights[near].argsort()[::-1]]
        return int(order[_draw_from_nucleus([self], weights[order][None], total)[0]])


def pick_together(samplers: Sequence[Sampler], scores: Floats) -> list[int]:
    """For adjusted rows of one `group`. NumPy's cost is mostly by the call, so many rows cost little more than one.

    A row whose best score is not finite gets -1.
    """
    settings, each = samplers[0].settings, np.arange(len(scores))
    near, ids = _contenders(scores, settings.top_k)
    # Scores sort several times faster without their places, so only the place of the one drawn is looked for.
    top = np.sort(near)[:, : -settings.top_k - 1 : -1].copy()
    if not math.isfinite(sum(top[:, 0].tolist())):
        is_sound = np.isfinite(top[:, 0])
        picked = pick_together(samplers, np.where(is_sound[:, None], scores, 0))
        return [token if sound else -1 for token, sound in zip(picked, is_sound, strict=True)]
    ranks = _draw_from_nucleus(samplers, _weights(top, top[:, :1], settings))
    drawn = top[each, ranks][:, None]
    equals, starts = (near == drawn).ravel().nonzero()[0], each * near.shape[1]
    if len(equals) > len(each):
        equals = equals[equals.searchsorted(starts) + ranks - (top == drawn).argmax(axis=1)]
    tokens: list[int] = (equals - starts if ids is None else ids.ravel()[equals]).tolist()
    return tokens


def _weights(scores: Floats, peak: Floats | float, settings: Sampling) -> Floats:
    """In proportion to the probabilities, with 1 for the best."""
    weights = scores - peak
    if settings.temperature != 1:
        weights *= 1 / settings.temperature
    np.exp(weights, out=weights)
    return weights


def _draw_from_nucleus(samplers: Sequence[Sampler], weights: Floats, total: float | None = None) -> Ids:
    """Each row of `weights` falls from 1. `total` is the sum of all weights, if these are only the largest."""
    settings = samplers[0].settings
    totals = weights.astype(np.float64).cumsum(axis=1)
    is_cut = weights < settings.min_p
    is_cut[:, 1:] |= totals[:, :-1] >= settings.top_p * (total or totals[:, -1:])
    targets = np.where(is_cut, 0, totals).max(axis=1) * [sampler.draw for sampler in samplers]
    places: Ids = (totals > targets[:, None]).argmax(axis=1)
    return places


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
