"""What a model says when one sequence is decoded from nothing, with no cache to get wrong."""

import numpy as np
import pytest

from workers.llama.context import Batch, Context
from workers.llama.model import Model
from workers.model_file import ModelFile
from workers.plan import ContextShape

TOLERANCE = 0.05  # rounding moves these logprobs by under 0.02, and one wrong token in the context by far more


def noise(rng, count):
    return [rng.randrange(256) for _ in range(count)]


class Cold:
    def __init__(self, path, tokens=1024):
        self.context = Context(Model(ModelFile.open(path)), ContextShape(tokens, 1, tokens, tokens))

    def logprobs(self, prompt, reply):
        """A row for each token of the reply."""
        self.context.remove(0)
        batch = Batch()
        batch.add(0, 0, prompt + reply[:-1], outputs=len(reply))
        self.context.launch(batch)
        logits = self.context.collect().astype(np.float64)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    def check(self, prompt, tokens, logprobs):
        assert logprobs == pytest.approx(self.logprobs(prompt, tokens)[range(len(tokens)), tokens], abs=TOLERANCE)
