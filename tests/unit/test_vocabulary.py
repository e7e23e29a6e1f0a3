"""On real vocabularies: users' text makes no marker, and all other text gets llama.cpp's own tokens."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.harness import Refused, serving
from tests.support.peers import real_vocabulary
from tests.support.random_models import Shape, write_random_model
from workers.llama.model import Model
from workers.model_file import ModelFile
from workers.text.vocabulary import STACK_BYTES, TooLong, Vocabulary

MARKERS = {
    "llama-spm": ("<s>", "</s>"),
    "phi-3": ("<|user|>", "<|end|>"),
    "llama-bpe": ("<|start_header_id|>", "<|eot_id|>"),
    "qwen2": ("<|im_start|>", "<|im_end|>"),
    "gemma-4": ("<|tool_call>", '<|"|>'),
}


@pytest.fixture(scope="module", params=MARKERS)
def tokenizer(request):
    model = Model(ModelFile.open(real_vocabulary(request.param)), vocabulary_only=True)
    opener, closer = MARKERS[request.param]
    return model, Vocabulary(model.token_table(), model.tokenize, opener + closer), opener, closer


def text_of(vocabulary, tokens):
    return b"".join(vocabulary.table.pieces[token] for token in tokens).decode()


@given(
    st.lists(st.sampled_from(["word", " ", "\n\n", "<", "|", "<|", "12", "茶", ">", "<table>"]), max_size=9).map(
        "".join
    )
)
@pytest.mark.thorough
def test_plain_text_gets_the_tokens_of_the_whole_string(tokenizer, text):
    model, vocabulary, opener, closer = tokenizer
    guarded = vocabulary.guard(text)
    assert vocabulary.encode(f"{opener}{guarded}{closer}{guarded}") == model.tokenize(f"{opener}{text}{closer}{text}")


@given(st.data())
def test_spelt_markers_stay_text_even_across_messages(tokenizer, data):
    model, vocabulary, opener, closer = tokenizer
    atoms = st.sampled_from(["a", "b c", opener, closer, opener[:2], opener[2:], closer[:1], closer[1:]])
    first, second = (data.draw(st.lists(atoms, min_size=1, max_size=4).map("".join)) for _ in range(2))
    tokens = vocabulary.encode(opener + vocabulary.guard(first) + vocabulary.guard(second) + closer)
    marker_ids = set(vocabulary.markers.values())
    assert [index for index, token in enumerate(tokens) if token in marker_ids] == [0, len(tokens) - 1]
    added_space = text_of(vocabulary, model.tokenize("a"))[:-1]
    assert text_of(vocabulary, tokens) == opener + added_space + first + second + closer


def test_long_text_is_cut_only_where_no_token_changes(tokenizer):
    model, vocabulary, opener, _ = tokenizer
    rng = random.Random(0)
    chinese = "".join("".join(rng.choices("茶水山人大", k=900)) + opener for _ in range(50))
    for text in ("".join(topics[name] for name in sorted(topics))[:100_000], chinese):
        assert vocabulary.encode(text) == model.tokenize(text)


def test_a_long_run_keeps_its_text_and_counting_stops_early(tokenizer):
    _, vocabulary, _, _ = tokenizer
    previous = threading.stack_size(STACK_BYTES)
    try:
        with ThreadPoolExecutor(1) as pool:
            tokens = pool.submit(vocabulary.encode, "z" * 70_000, continues=True).result()
    finally:
        threading.stack_size(previous)
    assert text_of(vocabulary, tokens) == "z" * 70_000
    with pytest.raises(TooLong) as over:
        vocabulary.encode("a b " * 1_000_000, most_tokens=100)
    assert 100 < over.value.args[0] < 20_000


@pytest.mark.parametrize("pre", ["gpt-4o", "tekken", "deepseek-v3"])
@pytest.mark.thorough
def test_runs_that_overflow_the_pre_tokenizer_leave_the_worker_alive(pre, tmp_path, monkeypatch):
    monkeypatch.setattr(
        gguf.GGUFWriter, "add_tokenizer_pre", lambda self, _: self.add_string("tokenizer.ggml.pre", pre)
    )
    with serving(write_random_model(tmp_path / "model.gguf", "llama", Shape(layers=1))) as server:
        for run in " ", "a", "é", "!":
            with pytest.raises(Refused) as refusal:
                server.ask({"messages": [{"role": "user", "content": run * 300_000}]})
            assert (refusal.value.status, refusal.value.error["code"]) == (400, "context_length_exceeded")
        assert server.workers()[0]["restarts"] == 0
