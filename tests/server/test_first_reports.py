"""The three faults that this project began with, over HTTP."""

import pytest

from tests.support.harness import serving, sse_chunks
from tests.support.scripts import COUNT, OPENED, THOUGHT, chat, raw, size


@pytest.mark.parametrize("stream", [True, False])
def test_a_budget_spent_on_reasoning_is_one_generation(puppet_path, stream):
    with serving(puppet_path, "--no-speculation") as server:
        reply = server.ask(chat("cuethink", max_tokens=10), stream)
        assert (reply.content, reply.finish, reply.cause, reply.tokens) == ("", "length", "max_tokens", 10)
        assert (reply.reasoning, reply.reasoning_tokens) == ("They want numbers, so I count up", 10)
        # One step reads the prompt and gives the first token. Each of the other nine decodes one token.
        assert (server.counted("steps"), server.counted("decoded_tokens")) == (10, reply.prompt_tokens + 9)


def test_a_budget_spent_on_reasoning_has_one_usage_chunk(puppet):
    body = chat("cuethink", max_tokens=10, stream=True, stream_options={"include_usage": True})
    *chunks, last = sse_chunks(puppet.post("/v1/chat/completions", body))
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 10)
    assert not any("usage" in chunk for chunk in chunks)
    assert [reason for chunk in chunks if (reason := chunk["choices"][0]["finish_reason"])] == ["length"]


@pytest.mark.parametrize("opener", [{}, OPENED], ids=["model", "template"])
def test_the_first_token_appears_once(puppet, opener):
    puppet.both(chat("cuethink", **opener), reasoning=THOUGHT, content=COUNT)


@pytest.mark.parametrize(("body", "lead"), [(chat("cuedirect"), ""), (raw("cueraw"), " ")], ids=["chat", "completion"])
def test_a_stop_string_ends_all_four_paths_at_its_token(puppet, body, lead):
    puppet.both(body, content=lead + COUNT, finish="stop", cause="end_of_turn", tokens=size(COUNT) + 1)
    stopped = body | {"stop": "four"}
    puppet.both(stopped, content=lead + "One two three ", finish="stop", stop_reason="four", tokens=4)
    puppet.both(body | {"max_tokens": 3}, content=lead + "One two three", finish="length", tokens=3)
