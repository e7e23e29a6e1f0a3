"""A model with Llama 2's real vocabulary, whose tokenizer adds a BOS and a space, and with no chat template."""

import gguf
import pytest

from tests.support import random_models
from tests.support.harness import Refused, serving
from tests.support.peers import real_vocabulary

BOS = 1
HELLO = {"messages": [{"role": "user", "content": "Hello <s>"}], "seed": 1, "max_tokens": 60}


def add_tokenizer(writer, _size):
    fields = gguf.GGUFReader(real_vocabulary("llama-spm")).fields
    writer.add_tokenizer_model("llama")
    writer.add_token_list(fields["tokenizer.ggml.tokens"].contents())
    writer.add_token_scores(fields["tokenizer.ggml.scores"].contents())
    writer.add_token_types(fields["tokenizer.ggml.token_type"].contents())
    writer.add_add_bos_token(True)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(random_models, "_add_tokenizer", add_tokenizer)
        shape = random_models.Shape(vocabulary=32_000, layers=1)
        return random_models.write_random_model(tmp_path_factory.mktemp("models") / "spm.gguf", "llama", shape)


@pytest.fixture(scope="module")
def server(path):
    template = path.with_suffix(".jinja")
    template.write_text("{{ bos_token }}{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}")
    with serving(path, "--threads", 1, "--chat-template", template) as server:
        yield server


def test_without_a_template_only_completions_are_served(path):
    with serving(path, "--threads", 1) as server:
        server.both({"prompt": "", "max_tokens": 2, "seed": 1}, prompt_tokens=1, tokens=2)
        with pytest.raises(Refused, match=r"400.*has no chat template"):
            server.ask(HELLO)


@pytest.mark.parametrize("body", [HELLO, {"prompt": "Hello"}, {"prompt": "<s>Hello"}])
def test_a_prompt_has_exactly_one_bos(server, body):
    tokens = server.post("/tokenize", body).json()["tokens"]
    assert [place for place, token in enumerate(tokens) if token == BOS] == [0]


@pytest.mark.parametrize(
    ("prompt", "text", "offsets"),
    [
        ("Hello world", "Hello world world", [0, 0, 5, 11]),
        ("<s>Hello</s>world", "<s>Hello</s>world world", [0, 3, 8, 12, 17]),
        ([BOS, 15043, 3186], " Hello world world", [0, 0, 6, 12]),
    ],
)
def test_echoed_offsets_point_into_the_text(server, prompt, text, offsets):
    body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 1, "logit_bias": {3186: 100}, "seed": 1}
    assert [entry["text_offset"] for entry in server.both(body, content=text).logprobs] == offsets


def test_only_a_new_turn_loses_the_space_that_starts_a_text(server):
    worlds = {"logit_bias": {3186: 100}, "max_tokens": 2}
    server.both(HELLO | worlds, content="world world", tokens=2)
    prefilled = {"messages": [*HELLO["messages"], {"role": "assistant", "content": "Hello"}]}
    server.both(prefilled | worlds, content=" world world")
    server.both(HELLO | worlds | {"structured_outputs": {"choice": [" world"]}}, content=" world")


def test_forced_text_gets_no_space_of_the_tokenizers(server):
    server.both(HELLO | {"structured_outputs": {"choice": ["yes please"]}}, content="yes please")
