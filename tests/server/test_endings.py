"""The reply contract over HTTP, on a puppet: every way to end, the same streamed and whole."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.harness import Refused, serving, sse_chunks, wait_until
from tests.support.scripts import CHATML, COUNT, LOOP, OPENED, RAW, SAYS, THOUGHT, chat, raw, size


def token_id(server, text):
    (token,) = server.post("/tokenize", {"prompt": text}).json()["tokens"]
    return token


@pytest.mark.parametrize(
    ("body", "reasoning", "content"),
    [
        (chat("cuethink"), THOUGHT, COUNT),
        (chat("cuethink", **OPENED), THOUGHT, COUNT),
        (chat("cueunclosed"), THOUGHT, ""),
        (chat("cueutf"), "", "Tea: 茶 🍵 déjà vu"),
        (chat("cuequote"), "", "Models write <think> first and </think> later."),
        (raw("cuebytes"), "", " 茶🍵é"),
    ],
)
def test_every_budget(puppet, body, reasoning, content):
    full = puppet.sweep(body, "stop")
    assert (full.reasoning, full.content, full.cause) == (reasoning, content, "end_of_turn")


@settings(max_examples=120)
@given(st.sampled_from([*SAYS, *RAW]), st.integers(1, 40), st.data())
def test_the_joined_stream_equals_the_whole_reply(puppet, cue, budget, data):
    said = (SAYS | RAW)[cue]
    spans = data.draw(st.lists(st.tuples(st.integers(0, len(said) - 1), st.integers(1, 8)), max_size=3))
    stops = [said[start : start + length] for start, length in spans]
    reply = puppet.both((chat if cue in SAYS else raw)(cue, max_tokens=budget, stop=stops, return_token_ids=True))
    assert len(reply.token_ids) == reply.tokens <= budget
    assert not any(stop in reply.content for stop in stops)
    assert reply.content in said
    assert reply.reasoning in said


def test_usage_counts_reasoning_with_its_markers(puppet):
    thought = size(f"<think>\n{THOUGHT}\n</think>")
    puppet.both(chat("cuethink"), tokens=size(SAYS["cuethink"]), reasoning_tokens=thought)
    puppet.both(chat("cuethink", **OPENED), reasoning_tokens=thought - 2)
    puppet.both(chat("cuedirect"), reasoning_tokens=0)


def test_stops_spare_reasoning_and_cut_inside_a_token(puppet):
    puppet.both(chat("cuethink", stop=["three"]), reasoning=THOUGHT, content="One two ", cause="stop_string")
    for stops in (["ee", "th"], ["th", "ee"]):
        puppet.both(raw("cueraw", stop=stops), content=" One two ", stop_reason="th", tokens=3)
    puppet.both(raw("cueraw", stop=["wo", "two", ""]), content=" One ", stop_reason="two")
    puppet.both(raw("cueraw", stop="three", max_tokens=3), finish="stop")


def test_a_stop_token_ends_the_reply_and_is_not_shown(puppet):
    three = token_id(puppet, " three")
    expected = {"content": " One two", "finish": "stop", "cause": "stop_token", "stop_reason": three, "tokens": 3}
    puppet.both(raw("cueraw", stop_token_ids=[three]), **expected)


def test_min_tokens_and_ignore_eos(puppet):
    puppet.both(raw("cueloop", stop="and", min_tokens=4), content=LOOP + " round ", tokens=7)
    end, natural = token_id(puppet, "<|im_end|>"), size(RAW["cueraw"])
    fields = {"temperature": 0, "return_token_ids": True, "logit_bias": {end: 100}, "max_tokens": 30}
    assert puppet.both(raw("cueraw", min_tokens=natural + 3, **fields)).token_ids.index(end) >= natural + 3
    assert end not in puppet.both(raw("cueraw", ignore_eos=True, **fields), finish="length", tokens=30).token_ids


def test_the_budget_has_two_names_and_is_clamped_to_the_window(puppet):
    puppet.both(chat("cueplain", max_tokens=3, max_completion_tokens=7), tokens=7)
    for budget in (None, 100_000):
        reply = puppet.both(raw("x" * 4000 + " cueloop", max_tokens=budget), finish="length", cause="context_window")
        assert reply.prompt_tokens + reply.tokens == 4096


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_does_not_fit_is_refused_with_both_counts(puppet, stream):
    assert puppet.ask({"prompt": [65] * 4095}, stream).tokens == 1
    with pytest.raises(Refused, match=r"has 4096 tokens.* is 4096 tokens") as refusal:
        puppet.ask({"prompt": [65] * 4096}, stream)
    assert (refusal.value.status, refusal.value.error["code"]) == (400, "context_length_exceeded")


def test_max_time_ends_every_choice_with_length(puppet):
    for stream in (False, True):
        replies = puppet.ask_all(raw("cueloop", max_time=0, n=100), stream)
        assert {(r.content, r.finish, r.cause, r.tokens) for r in replies} == {("", "length", "deadline", 0)}
        assert len(replies) == 100
        for reply in puppet.ask_all(raw("cueloop", max_time=0.3, max_tokens=None, n=128), stream):
            assert reply.cause == "deadline"
            assert (LOOP * 1000).startswith(reply.content)


def test_prompts_and_choices_end_separately(puppet):
    ids = puppet.post("/tokenize", {"prompt": "Say cuebytes"}).json()["tokens"]
    for stream in (False, True):
        replies = puppet.ask_all({"prompt": ["Say cueraw", ids], "n": 2, "stop": "four"}, stream)
        assert [r.content for r in replies] == [" One two three "] * 2 + [" 茶🍵é"] * 2
        assert (replies[0].prompt_tokens, replies[0].tokens) == (2 * len(ids), 2 * 4 + 2 * size(RAW["cuebytes"]))


def test_logprobs_give_every_token_with_its_raw_bytes(puppet):
    reply = puppet.both(chat("cueutf", logprobs=True, top_logprobs=2, seed=1))
    assert [bytes(entry["bytes"]) for entry in reply.logprobs] == CHATML.split(SAYS["cueutf"])
    assert "bytes:\\xf0" in [entry["token"] for entry in reply.logprobs]
    for entry in reply.logprobs:
        first, second = entry["top_logprobs"]
        assert first["bytes"] == entry["bytes"]
        assert first["logprob"] == pytest.approx(0, abs=1e-3)
        assert second["logprob"] < -10


def test_logprobs_ignore_the_sampling_settings(puppet):
    reply = puppet.ask(raw("cueraw", max_tokens=1, logprobs=1, logit_bias={token_id(puppet, " One"): -100}))
    (entry,) = reply.logprobs
    assert entry["top_logprobs"][" One"] == pytest.approx(0, abs=1e-3)
    assert entry["token_logprobs"] < -10


def test_echo_returns_the_prompt_and_its_logprobs(puppet):
    prompt = "Say cueraw One two"
    reply = puppet.both({"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 1, "stop": "two", "seed": 1})
    assert reply.content == prompt + " three"
    assert [reply.content[entry["text_offset"] :].startswith(entry["tokens"]) for entry in reply.logprobs] == [True] * 7
    assert reply.logprobs[0]["token_logprobs"] is None
    assert [entry["token_logprobs"] for entry in reply.logprobs[-3:]] == pytest.approx([0] * 3, abs=1e-3)
    puppet.both({"prompt": prompt, "echo": True, "max_tokens": 0}, content=prompt, tokens=0, finish="length")


def test_usage_comes_only_on_request(puppet):
    def usages(**options):
        response = puppet.post("/v1/chat/completions", chat("cuethink", stream=True, stream_options=options))
        return [chunk.get("usage", {}).get("completion_tokens") for chunk in sse_chunks(response)]

    assert set(usages()) == {None}
    running = usages(include_usage=True, continuous_usage_stats=True)
    assert running == sorted(running)
    assert running[0] <= 12
    assert running[-1] == size(SAYS["cuethink"])


def test_streams_are_ascii_and_unbuffered(puppet):
    response = puppet.post("/v1/completions", raw("cuebytes", stream=True))
    assert response.headers["X-Accel-Buffering"] == "no"
    assert response.content.isascii()


def test_concurrent_replies_do_not_mix(puppet):
    bodies = [chat(f"{'shared ' * 20}{'y' * (i % 7)} {cue}") for i in range(8) for cue in SAYS]
    alone = [puppet.ask(body) for body in bodies]
    with ThreadPoolExecutor(40) as pool:
        assert list(pool.map(lambda body: puppet.ask(body, stream=True), bodies)) == alone


def test_no_token_is_decoded_after_the_one_that_ends_the_reply(puppet_path):
    with serving(puppet_path, "--no-speculation") as server:
        for stream in (False, True):
            before = server.counted("decoded_tokens")
            reply = server.ask(raw("cueloop", stop="about", cache_prompt=False), stream)
            assert server.counted("decoded_tokens") - before == reply.prompt_tokens + 2


def test_drafts_beyond_the_end_are_discarded(puppet):
    before = puppet.counted("accepted_tokens")
    for budget in range(20, 60, 3):
        puppet.both(
            raw("cueloop", max_tokens=budget),
            tokens=budget,
            content="".join(f" {w}" for w in (LOOP.split() * 12)[:budget]),
        )
        puppet.both(raw("cueloop", stop="we", min_tokens=budget), tokens=(budget + 1) // 5 * 5 + 4)
    # On a busy machine the measured costs can switch drafts off for a while.
    wait_until(lambda: puppet.ask(raw("cueloop")) and puppet.counted("accepted_tokens") > before)


def test_a_budget_of_zero_warms_the_cache(puppet):
    body = raw("warm " * 20 + "cueraw", cache_salt="warmed")
    puppet.ask(body | {"max_tokens": 0, "echo": True})
    reply = puppet.ask(body)
    assert reply.cached_tokens == reply.prompt_tokens - 1


def test_a_hidden_control_token_takes_no_room_in_the_offsets(puppet):
    bias = {token_id(puppet, "<|im_start|>"): 100, token_id(puppet, "<|im_end|>"): -100}
    reply = puppet.ask({"prompt": "Say", "max_tokens": 3, "logprobs": 0, "logit_bias": bias, "temperature": 0})
    assert (reply.content, [entry["text_offset"] for entry in reply.logprobs]) == ("", [0, 0, 0])
