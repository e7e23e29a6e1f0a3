"""Whatever the cache shares, evicts or rolls back, the logits are those of a cold run. Here through the server."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.harness import serving, wait_until
from tests.support.oracle import TOLERANCE, Cold, noise
from tests.support.random_models import write_random_model

END_OF_TURN = 256
FEW_TOKENS = {"97": 9, "98": 9}  # a reply that keeps to two tokens repeats itself, so drafts both hit and miss


class Served(Cold):
    def check(self, prompt, reply):
        super().check(prompt, reply.token_ids, [entry["token_logprobs"] for entry in reply.logprobs])


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen35"])
def path(request, tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("random") / f"{request.param}.gguf", request.param)


@pytest.fixture(scope="module")
def cold(path):
    return Served(path)


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "--cache-tokens", 1024, "--threads", 1) as server:
        yield server


def completion(prompt, tokens=12, **fields):
    return {
        "prompt": prompt,
        "max_tokens": tokens,
        "ignore_eos": True,
        "logprobs": 0,
        "return_token_ids": True,
    } | fields


def test_the_oracle_notices_one_wrong_token(server, cold):
    prompt = noise(random.Random(0), 60)
    reply = server.ask(completion(prompt))
    cold.check(prompt, reply)
    with pytest.raises(AssertionError):
        cold.check([*prompt[:-3], prompt[-3] ^ 1, *prompt[-2:]], reply)


def test_a_conversation_resumes_from_its_last_turn(server, cold):
    rng, history = random.Random(1), []
    for _ in range(4):
        known = len(history)
        history += [*noise(rng, 40), END_OF_TURN]
        prompt = history + noise(rng, 3)  # a generation prompt, which the next turn does not repeat
        reply = server.ask(completion(prompt))
        cold.check(prompt, reply)
        assert reply.cached_tokens >= known


def test_a_reply_can_be_continued_from_the_cache(server, cold):
    prompt = noise(random.Random(2), 50)
    prompt += server.ask(completion(prompt, 30)).token_ids
    reply = server.ask(completion(prompt))
    cold.check(prompt, reply)
    assert reply.cached_tokens == len(prompt) - 1


def test_a_shared_system_prompt_is_found_by_the_third_caller_at_the_latest(server, cold):
    rng = random.Random(3)
    system = noise(rng, 100)
    for caller in range(3):
        prompt = [*system, caller, *noise(rng, 40)]
        cold.check(prompt, reply := server.ask(completion(prompt)))
    assert reply.cached_tokens == 100


def test_choices_and_prompts_share_a_prefix_while_it_is_computed(server, cold):
    rng = random.Random(4)
    document = noise(rng, 300)
    prompts = [[*document, index, *noise(rng, 4)] for index in range(3)]
    before = server.workers()[0]["decoded_tokens"]
    replies = server.ask_all(completion(prompts, 4, n=4))
    for index, reply in enumerate(replies):
        cold.check(prompts[index // 4], reply)
    assert server.workers()[0]["decoded_tokens"] - before < 300 + 12 * (5 + 4 + 4)


def test_greedy_tokens_are_the_cold_best_or_a_near_tie(server, cold):
    prompt = noise(random.Random(6), 30)
    for _ in range(2):  # the second time from the cache, and with the first reply to draft from
        tokens = server.ask(completion(prompt, 100, temperature=0, logprobs=None)).token_ids
        logprobs = cold.logprobs(prompt, tokens)
        logprobs[:, END_OF_TURN] = -np.inf
        assert max(logprobs.max(axis=1) - logprobs[range(100), tokens]) < TOLERANCE


def test_a_crowd_that_overfills_the_cache_is_preempted_and_still_right(server, cold):
    rng = random.Random(7)
    stems = [noise(rng, 120) for _ in range(3)]
    prompts = [rng.choice(stems)[: rng.randrange(1, 120)] + noise(rng, rng.randrange(30)) for _ in range(32)]

    def ask(prompt):
        return server.ask(
            completion(prompt, 150 + prompt[-1] // 2, logit_bias=FEW_TOKENS, temperature=0.5), stream=True
        )

    with ThreadPoolExecutor(16) as pool:
        for prompt, reply in zip(prompts, pool.map(ask, prompts), strict=True):
            assert reply.tokens == len(reply.token_ids) == 150 + prompt[-1] // 2
            cold.check(prompt, reply)
    assert server.workers()[0]["preemptions"] > 0
    wait_until(lambda: server.workers()[0]["active_cache_tokens"] == 0)


def test_a_seeded_request_repeats_to_the_last_bit_in_a_used_cache(server):
    rng = random.Random(8)
    for seed in range(6):
        prompt = noise(rng, rng.randrange(1, 200))
        server.ask(completion(prompt[: len(prompt) // 2 + 1], 40))
        body = completion(prompt, 40, seed=seed, n=1 + seed % 3)
        assert server.ask_all(body) == server.ask_all(body, stream=True) == server.ask_all(body)


def test_prompt_logprobs_are_those_of_a_cold_run_even_when_cached(server, cold):
    prompt = noise(random.Random(9), 400)
    server.ask(completion(prompt))
    reply = server.ask(completion(prompt, 0, echo=True))
    expected = cold.logprobs(prompt[:1], prompt[1:])[range(399), prompt[1:]]
    assert [entry["token_logprobs"] for entry in reply.logprobs] == [
        None,
        *(pytest.approx(e, abs=TOLERANCE) for e in expected),
    ]


def test_scopes_share_nothing(server):
    body = completion(noise(random.Random(10), 50), 2)
    asked = [body, body | {"cache_salt": "a"}, body | {"cache_prompt": False}]
    assert [server.ask(each).cached_tokens for each in asked] == [0, 0, 0]
    assert [server.ask(each).cached_tokens for each in asked] == [49, 49, 0]
