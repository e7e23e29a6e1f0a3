"""Real conversions, run by llama.cpp, against values from Transformers and Sentence Transformers in float32.

The first run downloads the three models (450 MB).
"""

from contextlib import closing

import llama_cpp
import numpy as np
import pytest

from app.hub import pull
from app.hub.bert import DOCUMENT_OFFSET_KEY


def load(repo, **settings):
    path = str(pull(repo))
    return closing(llama_cpp.Llama(path, n_ctx=512, n_threads=1, n_threads_batch=1, verbose=False, **settings))


def test_chat_model():
    with load("HuggingFaceTB/SmolLM2-135M-Instruct", logits_all=True) as model:
        tokens = model.tokenize("<|im_start|>I'm 2024 naïve 🦙\n".encode(), special=True)
        assert tokens == [1, 57, 5248, 216, 34, 32, 34, 36, 15486, 46494, 15107, 116, 243, 198]
        model.eval(model.tokenize(b"The capital of France is"))
        logprobs = model.logits_to_logprobs(model.scores[model.n_tokens - 1])
    best = np.argsort(-logprobs)[:3]
    assert best.tolist() == [7042, 260, 3807]
    assert np.exp(logprobs[best]) == pytest.approx([0.469, 0.266, 0.083], abs=0.06)


def test_embedder():
    with load("sentence-transformers/all-MiniLM-L6-v2", embedding=True) as model:
        assert model.tokenize("naïve café Ünïcödé".encode()) == [101, 15743, 7668, 27260, 102]
        embedding = model.embed("Hello, world!", normalize=True)
    assert embedding[:4] == pytest.approx([-0.03818, 0.03291, -0.00546, 0.01437], abs=0.001)


@pytest.mark.parametrize(
    ("document", "score"),
    [(b"Berlin has 3.5 million inhabitants.", 8.6423), (b"Berlin is well known for its museums.", -4.3201)],
)
def test_reranker(document, score):
    with load("cross-encoder/ms-marco-MiniLM-L6-v2", embedding=True) as model:
        offset = int(model.metadata[DOCUMENT_OFFSET_KEY])
        tokens = model.tokenize(b"How many people live in Berlin?")
        tokens += [token + offset for token in model.tokenize(document)[1:]]
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        assert llama_cpp.llama_decode(model.ctx, llama_cpp.llama_batch_get_one(array, len(tokens))) == 0
        assert llama_cpp.llama_get_embeddings_seq(model.ctx, 0)[0] == pytest.approx(score, abs=0.02)
