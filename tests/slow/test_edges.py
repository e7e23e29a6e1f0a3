"""Requests drawn from the edges of the stated limits, several at once, while another caller asks for a known reply."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.harness import Interrupted, Refused, serving
from tests.support.operating import pids, wait_for_load
from tests.support.scripts import COUNT, chat


@pytest.fixture(scope="module")
def server(puppet_path):
    # A request that keeps the engine's thread from its steps for this long gets the worker replaced.
    with serving(puppet_path, "--threads", 1, "--freeze-timeout", 5) as server:
        yield server


def words(chance, characters):
    return "".join(chance.choices("abcdefg ", k=characters))


def edge_request(chance, vocabulary, context):
    is_chat = chance.random() < 0.4
    schema = {"type": "object", "properties": {f"key{i}": {"type": "string"} for i in range(20)}}
    edges = [
        lambda: {"stop": [words(chance, chance.choice([1024, 8])) for _ in range(256)]},
        lambda: {"stop_token_ids": chance.choices(range(vocabulary), k=256)},
        lambda: {"logit_bias": {str(token): chance.uniform(-5, 5) for token in range(vocabulary)}},
        lambda: {"presence_penalty": 2, "frequency_penalty": -2, "repetition_penalty": 100},
        lambda: {"temperature": 100, "top_p": 0.999, "top_k": vocabulary, "min_p": 1e-9},
        lambda: {"min_tokens": 1000, "ignore_eos": True},
        lambda: {"seed": 2**31},
        lambda: {"return_token_ids": True},
        lambda: {"cache_prompt": False},
        lambda: {"logprobs": True, "top_logprobs": 20} if is_chat else {"logprobs": 20, "echo": chance.random() < 0.5},
        lambda: {"structured_outputs": {"choice": [words(chance, 30_000)]}},
        lambda: {"structured_outputs": {"choice": [words(chance, 40) for _ in range(10_000)]}},
        lambda: {"structured_outputs": {"regex": "([a-g]{1,50} ){1000}"}},
        lambda: {"structured_outputs": {"json": {"type": "array", "items": schema, "minItems": 1000}}},
    ]
    if is_chat:
        turns = chance.choice([1, 101, 9999])
        body = {"messages": [{"role": ("user", "assistant")[turn % 2], "content": "a"} for turn in range(turns)]}
        tools = [{"type": "function", "function": {"name": f"t{i}", "parameters": schema}} for i in range(512)]
        edges.append(lambda: {"tools": tools[: chance.choice([2, 512])], "tool_choice": "required"})
    else:
        length = chance.choice([1, context // 2, context - 1])
        body = {"prompt": [chance.choices(range(vocabulary), k=length) for _ in range(chance.choice([1, 16]))]}
    for edge in chance.sample(edges, 4):
        body |= edge()
    return body | {"n": chance.choice([1, 128, 128]), "max_tokens": 1000, "max_time": 1}


def outcome(server, body, stream):
    try:
        return {reply.finish for reply in server.ask_all(body, stream)}
    except Refused as refusal:
        assert refusal.status < 500, refusal
    except Interrupted as interruption:
        assert interruption.error["type"] == "invalid_request_error", interruption
    return set()


def test_no_request_inside_the_limits_harms_another(server):
    chance, workers, served = random.Random(12), pids(server, "worker"), 0
    context, vocabulary = server.get("/v1/models").json()["data"][0]["max_model_len"], 256
    with ThreadPoolExecutor(1) as pool:
        for _ in range(24):
            heavy = pool.submit(outcome, server, edge_request(chance, vocabulary, context), chance.random() < 0.5)
            while not heavy.done():
                assert server.ask(chat("cuedirect"), stream=True).content == COUNT
                with suppress(TimeoutError):
                    heavy.result(0.1)
            assert heavy.result() <= {"stop", "length", "tool_calls"}
            served += bool(heavy.result())
            wait_for_load(server, running=0, waiting=0)
    assert served >= 12
    assert pids(server, "worker") == workers
