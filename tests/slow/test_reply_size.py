"""Replies that grow as a product of a request's fields."""

import json

import pytest

from tests.support.harness import serving, sse_chunks, wait_until
from tests.support.operating import log_line, peak_mb, pids, refusal, wait_for_load
from tests.support.scripts import COUNT, chat, raw

MANY = {"n": 128, "logprobs": 20}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param"),
    [
        (raw("cueloop", **MANY, max_tokens=2500), "logprobs"),
        (raw("cueloop", **MANY, max_tokens=None, ignore_eos=True), "logprobs"),
        (raw("cueloop", **MANY, max_tokens=None, min_tokens=2500), "logprobs"),
        (chat("cueramble", n=128, logprobs=True, top_logprobs=20, max_tokens=2500), "logprobs"),
        ({"prompt": [65] * 2500, **MANY, "echo": True, "max_tokens": 0}, "logprobs"),
        ({"prompt": "a " * 1500, **MANY, "echo": True, "max_tokens": 0}, "logprobs"),
        ({"prompt": [[65] * 10_000] * 16, "n": 128, "return_token_ids": True, "max_tokens": 1}, "n"),
    ],
)
def test_a_reply_that_would_be_too_large_is_refused(puppet, body, param, stream):
    refused = refusal(puppet, body, stream=stream)
    assert (refused.status, refused.error["code"], refused.error["param"]) == (400, "reply_too_large", param)
    wait_for_load(puppet, running=0, waiting=0)


@pytest.mark.parametrize("max_tokens", [None, 10**6])
def test_many_logprobs_without_a_budget_are_judged_by_the_reply(puppet, max_tokens):
    replies = puppet.ask_all(raw("cueraw", **MANY, max_tokens=max_tokens))
    assert {(reply.content, len(reply.logprobs)) for reply in replies} == {(" " + COUNT, replies[0].tokens // 128)}


def test_a_batch_of_long_prompts_is_scored_the_same_in_both_modes(puppet):
    prompts = [f"{letter} é " * 200 for letter in "abcdefgh"]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    for whole, streamed in zip(puppet.ask_all(body), puppet.ask_all(body, stream=True), strict=True):
        spots = [[(entry["tokens"], entry["text_offset"]) for entry in reply.logprobs] for reply in (whole, streamed)]
        assert spots[0] == spots[1]
        assert len(spots[0]) > 600
        assert all(whole.content.startswith(token, at) for token, at in spots[0][:-1] if "bytes:" not in token)


def test_a_reply_without_a_budget_ends_at_the_limit(puppet):
    body = {"prompt": [65] * 2232, **MANY, "echo": True, "logit_bias": {"65": 100}}  # just under it, until it generates
    refused = refusal(puppet, body)
    assert refused.error["code"] == "reply_too_large"
    assert log_line(puppet, refused.headers["X-Request-ID"])["completion_tokens"] > 0
    wait_for_load(puppet, running=0, waiting=0)


@pytest.mark.parametrize("stream", [False, True])
def test_the_http_process_holds_little_more_than_the_reply(puppet_path, stream):
    body = chat("cueramble", n=128, logprobs=True, top_logprobs=20, max_tokens=150, stream=stream)
    with serving(puppet_path, "--http-workers", 1, "--stall-timeout", 600, "--threads", 1) as server:
        before = peak_mb(*pids(server, "http"))
        with server.post("/v1/chat/completions", body) as response:
            wait_until(lambda: server.workers()[0]["running"] == 0, 120)  # so a stream's reader lags by all of it
            size_mb = len(response.content) >> 20
            chunks = sse_chunks(response) if stream else [json.loads(response.content)]
            rows = (choice.get("logprobs") or {"content": []} for chunk in chunks for choice in chunk["choices"])
            assert sum(len(row["content"]) for row in rows) == 128 * 150
        assert peak_mb(*pids(server, "http")) - before < 1.5 * size_mb
