import pytest

from tests.support.scripts import END, SAYS, TOOLS, chat, raw
from tests.support.wires import refused


def tokenize(server, **body):
    return server.post("/tokenize", body).json()


def detokenize(server, tokens):
    return server.post("/detokenize", {"tokens": tokens}).json()["prompt"]


@pytest.mark.parametrize("text", ["", " One  two\n", "Tea: 茶 🍵\0", f"<think>{END}"])
def test_round_trip(puppet, text):
    reply = tokenize(puppet, prompt=text)
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 4096)
    assert detokenize(puppet, reply["tokens"]) == text


def test_parts_of_a_character(puppet):
    reply = tokenize(puppet, prompt="One twoé", return_token_strs=True)
    assert reply["token_strs"][-2:] == ["bytes:\\xc3", "bytes:\\xa9"]
    assert detokenize(puppet, reply["tokens"][:-1]) == "One two\ufffd"


def test_messages_go_through_the_template(puppet):
    turn = f"<|im_start|>user\nSay this{END}\n"
    assert detokenize(puppet, tokenize(puppet, **chat("this"))["tokens"]) == turn + "<|im_start|>assistant\n"
    assert detokenize(puppet, tokenize(puppet, **chat("this", add_generation_prompt=False))["tokens"]) == turn
    assert tokenize(puppet, **chat(END), return_token_strs=True)["token_strs"].count(END) == 1


@pytest.mark.parametrize("body", [{}, chat("a", prompt="a")])
def test_either_a_prompt_or_messages(puppet, body):
    with refused() as error:
        tokenize(puppet, **body)
    assert "either prompt or messages" in error["message"]


def test_return_token_ids_gives_every_token_that_was_counted(puppet):
    body = chat("cuecalls", tools=TOOLS, return_token_ids=True)
    reply = puppet.both(body)
    assert (len(reply.token_ids), detokenize(puppet, reply.token_ids)) == (reply.tokens, SAYS["cuecalls"])
    assert puppet.post("/v1/chat/completions", body).json()["prompt_token_ids"] == tokenize(puppet, **body)["tokens"]


def test_each_choice_has_its_own_prompts_ids(puppet):
    prompts = ["Say cueraw", "Now say cuebytes"]
    choices = puppet.post("/v1/completions", raw("", prompt=prompts, n=2, return_token_ids=True)).json()["choices"]
    assert [detokenize(puppet, choice["prompt_token_ids"]) for choice in choices] == [p for p in prompts for _ in "ab"]
    assert detokenize(puppet, choices[3]["token_ids"]) == choices[3]["text"] + END
