"""The expected values are from Sentence Transformers, in float32."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from app.hub import pull
from tests.support.harness import serving
from tests.support.scripts import chat, raw
from tests.support.wires import refused

BEGINNINGS = {
    "Hello, world!": [-0.03818, 0.03291, -0.00546, 0.01437],
    "naïve café Ünïcödé": [-0.0085, -0.04545, -0.00473, -0.0147],
    "भारत की राजधानी नई दिल्ली है।": [-0.01059, 0.07062, -0.04125, -0.02469],
    "আমি বাংলায় গান গাই (2024) $5+中a": [-0.04317, 0.08464, -0.02698, 0.02509],
    "서울은 한국의 수도입니다": [-0.01138, 0.08287, 0.04752, -0.01363],
    "a\x00b\u200dc 🦙": [-0.0061, 0.01489, 0.04914, 0.04051],
    "x" * 150: [-0.0416, -0.02468, 0.07789, -0.00615],
    "word " * 400: [-0.03391, -0.10858, -0.0092, 0.07457],
    "": [-0.11884, 0.0483, -0.00255, -0.01101],
}
QUERY = "How many people live in Berlin?"
SCORES = {
    "Berlin is well known for its museums.": 0.013124,
    "Berlin has 3.5 million inhabitants.": 0.999824,
    "About four million people live in Rome.": 0.052610,
}


@pytest.fixture(scope="module")
def embedder():
    with serving(pull("sentence-transformers/all-MiniLM-L6-v2"), "--threads", 1) as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    with serving(pull("cross-encoder/ms-marco-MiniLM-L6-v2"), "--threads", 1) as server:
        yield server


def embed(server, inputs, **fields):
    data = server.post("/v1/embeddings", {"input": inputs} | fields).json()["data"]
    assert [row["index"] for row in data] == list(range(len(data)))
    return np.array([row["embedding"] for row in data])


def test_the_reference_values(embedder):
    vectors = embed(embedder, list(BEGINNINGS))
    assert vectors.shape == (len(BEGINNINGS), 384)
    assert vectors[:, :4] == pytest.approx(np.array(list(BEGINNINGS.values())), abs=0.001)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)


def test_requests_that_share_steps_get_their_own_vectors(embedder):
    texts = [f"{number} green bottles" for number in range(100)]
    alone = np.concatenate([embed(embedder, text) for text in texts[:10]])
    with ThreadPoolExecutor(11) as pool:
        large = pool.submit(embed, embedder, texts)
        small = np.concatenate(list(pool.map(lambda text: embed(embedder, text), texts[:10])))
    assert small == pytest.approx(alone, abs=0.001)
    assert large.result()[:10] == pytest.approx(alone, abs=0.001)


def test_base64_dimensions_and_token_ids(embedder):
    (full,) = embed(embedder, "Hello, world!")
    (encoded,) = embed(embedder, "Hello, world!", encoding_format="base64")
    assert np.frombuffer(base64.b64decode(encoded), "<f4").tolist() == full.tolist()
    assert embed(embedder, "Hello, world!", dimensions=8)[0] == pytest.approx(full[:8] / np.linalg.norm(full[:8]), 1e-5)
    ids = embedder.post("/tokenize", {"prompt": "Hello, world!"}).json()["tokens"]
    assert ids == [101, 7592, 1010, 2088, 999, 102]
    assert embed(embedder, ids).tolist() == embed(embedder, [ids]).tolist() == [full.tolist()]
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model=client.models.list().data[0].id, input="Hello, world!")
    assert (reply.data[0].embedding, reply.usage.prompt_tokens) == (full.tolist(), 6)


def test_input_is_never_cut_unasked(embedder, reranker):
    assert embed(embedder, "word " * 510).shape == (1, 384)
    with refused() as error:
        embed(embedder, ["short", "word " * 511])
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input[1]")
    assert all(words in error["message"] for words in ("513", "512", "truncate setting"))
    assert embedder.post("/tokenize", {"prompt": "word " * 20_000}).json()["count"] == 20_002
    for text in ("word " * 500_000, "की " * 500_000):
        with refused() as error:
            embed(embedder, text)
        assert error["code"] == "context_length_exceeded"
    with refused() as error:
        reranker.post("/v1/rerank", {"query": "word " * 300, "documents": ["word " * 300]})
    assert (error["code"], error["param"]) == ("context_length_exceeded", "documents[0]")


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"truncate": True}, 256),
        ({"truncate": "END"}, 256),
        ({"truncate_prompt_tokens": -1}, 256),
        ({"truncate_prompt_tokens": 10}, 10),
        ({"truncate_prompt_tokens": 8192}, 512),
    ],
)
def test_input_is_cut_on_request_by_default_where_sentence_transformers_cuts_it(embedder, fields, tokens):
    text = " ".join(f"{number} green bottles" for number in range(200_000))
    ids = embedder.post("/tokenize", {"prompt": text[:9000]}).json()["tokens"]
    expected = embed(embedder, [[*ids[: tokens - 1], ids[-1]], [101, 1037, 102]])
    assert embed(embedder, [text, "a"], **fields) == pytest.approx(expected, abs=0.001)
    assert embed(embedder, ids, **fields)[0] == pytest.approx(expected[0], abs=0.001)


def test_a_pair_is_cut_on_request_and_the_longer_side_first(reranker):
    def rank(query, document, **fields):
        reply = reranker.post(
            "/v1/rerank", {"query": "who " * query, "documents": ["word " * document]} | fields
        ).json()
        return reply["results"][0]["relevance_score"], reply["usage"]["total_tokens"]

    assert rank(5, 900, max_tokens_per_doc=20) == rank(5, 20)
    assert rank(5, 900, max_tokens_per_doc=4096) == rank(5, 900, truncate=True) == rank(5, 504)
    assert rank(900, 5, truncate=True) == rank(504, 5)
    assert rank(900, 900, truncate_prompt_tokens=23) == rank(10, 10)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": "a", "dimensions": 385}, "has 384"),
        ({"input": [101, 30522]}, "outside"),
        ({"input": [9906, 11]}, "check_embedding_ctx_length"),
        ({"input": [101, 7592]}, "check_embedding_ctx_length"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "no room for text"),
        ({"input": "a", "truncate": "START"}, "truncate"),
        ({"input": [[]]}, "input"),
        ({"input": []}, "from 1 to 2048"),
    ],
)
def test_bad_embedding_requests(embedder, body, words):
    with refused() as error:
        embedder.post("/v1/embeddings", body)
    assert words in error["message"]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_rerank(reranker, path):
    texts = list(SCORES)
    results = reranker.post(path, {"query": QUERY, "documents": texts}).json()["results"]
    assert results == [{"index": i, "relevance_score": pytest.approx(SCORES[texts[i]], 0.02)} for i in (1, 2, 0)]
    body = {"query": QUERY, "documents": [{"text": text} for text in texts], "top_n": 1, "return_documents": True}
    (best,) = reranker.post(path, body).json()["results"]
    assert best["document"] == {"text": texts[1]}


def test_the_wrong_kind_of_model_says_what_it_serves(embedder, reranker, puppet):
    bodies = {"/v1/embeddings": {"input": "a"}, "/v1/rerank": {"query": "a", "documents": ["b"]}}
    bodies |= {"/v1/chat/completions": chat("a"), "/v1/completions": raw("a", stream=True)}
    for server, own in ((embedder, "/v1/embeddings"), (reranker, "/v1/rerank"), (puppet, "completions")):
        for path in (path for path in bodies if own not in path):
            with refused() as error:
                server.post(path, bodies[path])
            assert error["param"] == "model"
            assert server is puppet or own in error["message"]
