"""Bias and penalties. What choices share is built once, and a token costs little more in a long reply."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from workers.messages import Sampling

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]
_DENSE_FROM = 16  # with a bias on one token in so many, adding a whole row is quicker than indexing


class Bias:
    def __init__(self, sampling: Sampling, suppressed: Iterable[int] = ()) -> None:
        bias = {**sampling.logit_bias, **dict.fromkeys(suppressed, -math.inf)}
        ids, values = np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)
        values[values <= -100] = -math.inf  # OpenAI documents -100 as a ban, which adding it would not ensure
        self._places: Ids | slice = ids
        self._values = values
        if bias and len(ids) * _DENSE_FROM > (width := ids.max() + 1):
            self._places, self._values = slice(width), np.zeros(width, np.float32)
            self._values[ids] = values

    def apply(self, logits: Floats) -> None:
        if len(self._values):
            logits[self._places] += self._values


class Penalties:
    """The repetition penalty falls on the prompt and the reply, the other two on the reply alone."""

    def __init__(self, sampling: Sampling, prompt_ids: Ids) -> None:
        self._sampling, self._prompt_ids = sampling, prompt_ids
        self._places: dict[int, int] = {}  # of each generated token, in the two arrays
        self._ids, self._amounts = np.zeros(16, np.intp), np.zeros(16, np.float32)

    @staticmethod
    def are_set(sampling: Sampling) -> bool:
        return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)

    def record(self, token: int) -> None:
        if (place := self._places.get(token)) is None:
            place = self._places[token] = len(self._places)
            if place == len(self._ids):
                self._ids, self._amounts = np.tile(self._ids, 2), np.tile(self._amounts, 2)
            self._ids[place], self._amounts[place] = token, self._sampling.presence_penalty
        self._amounts[place] += self._sampling.frequency_penalty

    def apply(self, logits: Floats) -> None:
        count, penalty = len(self._places), self._sampling.repetition_penalty
        if penalty != 1:
            seen = np.concatenate((self._prompt_ids, self._ids[:count]))  # one that is in both is set twice, alike
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        logits[self._ids[:count]] -= self._amounts[:count]


def penalized_ids(sampling: Sampling, prompt: Sequence[int]) -> Ids:
    return np.unique(np.array(prompt if sampling.repetition_penalty != 1 else (), np.intp))
