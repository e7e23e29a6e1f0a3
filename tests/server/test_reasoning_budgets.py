"""Budgets close the reasoning so that an answer follows, through the running server."""

import json

import pytest

from tests.support.grammar_rig import asking_for, record
from tests.support.harness import Refused, serving
from tests.support.puppet import Script, write_puppet
from tests.support.scripts import CHATML, COUNT, END, OPENED, THOUGHT, TOOLS, TURN, chat, size

MUSING = " hmm well maybe so"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}\n</tool_call>'
SCRIPTS = [
    Script("cuethink", TURN, f"<think>\n{THOUGHT}\n</think>\n\n{COUNT}{END}"),
    Script("cueinside", TURN, f"<think>\nLook it up\n{CALL}{END}"),
    Script("cuestubborn", TURN, "<think>\nFirst thought\n</think>\n\nStill going</think>"),
    Script("cueendless", "<think>\n", MUSING, loop=True),
]
SCHEMA = asking_for(record(done={"const": True}))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    write_puppet(path := tmp_path_factory.mktemp("models") / "thinker.gguf", CHATML, SCRIPTS)
    return path


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "--threads", 1) as server:
        yield server


def thought(tokens):
    """The reasoning after that many tokens, of which the first is the newline that frames it."""
    return b"".join(CHATML.split(THOUGHT)[: max(tokens - 1, 0)]).decode()


def test_without_a_budget_reasoning_may_take_everything(server):
    server.both(chat("cueendless", max_tokens=40, **OPENED), content="", finish="length", reasoning_tokens=40)


@pytest.mark.parametrize("name", ["thinking_budget_tokens", "reasoning_budget_tokens", "thinking_token_budget"])
@pytest.mark.parametrize("budget", [0, 1, 5])
def test_a_budget_closes_the_block_and_the_answer_follows(server, name, budget):
    expected = {"reasoning": thought(budget), "content": COUNT, "finish": "stop", "reasoning_tokens": budget + 2}
    server.both(
        chat("cuethink", **{name: budget}), tokens=budget + size(f"<think></think>\n\n{COUNT}{END}"), **expected
    )


def test_a_budget_of_zero_holds_when_the_template_opens_the_block(server):
    server.both(chat("cuethink", thinking_budget_tokens=0, **OPENED), reasoning="", content=COUNT, reasoning_tokens=1)


def test_a_budget_that_is_not_reached_changes_nothing(server):
    assert server.both(chat("cuethink", thinking_budget_tokens=size(THOUGHT) + 2)) == server.both(chat("cuethink"))


def test_the_reserve_leaves_exactly_that_many_tokens_for_the_answer(server):
    reserve = size(f"\n\n{COUNT}{END}")
    body = chat("cuethink", max_tokens=reserve + 6, answer_reserve_tokens=reserve)
    server.both(body, reasoning=thought(4), content=COUNT, finish="stop", tokens=reserve + 6)


def test_a_reserve_above_the_budget_skips_reasoning(server):
    server.both(chat("cuethink", max_tokens=30, answer_reserve_tokens=500), reasoning="", content=COUNT)


def test_the_close_token_is_banned_only_after_a_forced_close(server):
    assert server.both(chat("cuestubborn")).content.startswith("Still going</think>")
    reply = server.both(chat("cuestubborn", thinking_budget_tokens=2, temperature=0), reasoning="First")
    assert reply.content.startswith("Still going") and "</think>" not in reply.content


@pytest.mark.parametrize("spent_at", [6, 9, 20])
def test_neither_limit_fires_inside_a_call(server, spent_at):
    for limit in ({"thinking_budget_tokens": spent_at}, {"answer_reserve_tokens": 200 - spent_at - 2}):
        reply = server.both(chat("cueinside", tools=TOOLS, **limit), reasoning="Look it up", finish="tool_calls")
        assert reply.parsed_calls == [("weather", {"city": "Oslo", "days": 3})]


@pytest.mark.parametrize("limit", [{"thinking_budget_tokens": 8}, {"answer_reserve_tokens": 20, "max_tokens": 29}])
@pytest.mark.parametrize("logprobs", [False, True])
def test_a_schema_starts_after_the_forced_close(server, limit, logprobs):
    reply = server.ask(chat("cueendless", logprobs=logprobs, **OPENED, **SCHEMA, **limit))
    assert (reply.reasoning, json.loads(reply.content), reply.finish) == (MUSING * 2, {"done": True}, "stop")


def test_a_required_call_follows_the_forced_close(server):
    body = chat("cueendless", tools=TOOLS[1:2], tool_choice="required", thinking_budget_tokens=4, **OPENED)
    server.both(body | {"parallel_tool_calls": False}, reasoning=MUSING, calls=[("clock", "{}")], finish="tool_calls")


def test_effort_none_switches_thinking_off_in_the_template(server):
    plain, off = (server.ask(chat("cuethink", **fields)) for fields in ({}, {"reasoning_effort": "none"}))
    assert (off.reasoning, off.content) == ("", COUNT)
    assert off.prompt_tokens == plain.prompt_tokens + size("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("field", [{"thinking_budget_tokens": -2}, {"answer_reserve_tokens": -1}])
def test_values_out_of_range_are_refused(server, field):
    with pytest.raises(Refused) as refusal:
        server.ask(chat("cuethink", **field))
    assert (refusal.value.status, [refusal.value.error["param"]]) == (400, [*field])


def test_a_models_defaults_apply_until_a_request_gives_its_own(path):
    opened = json.dumps(OPENED["chat_template_kwargs"])
    defaults = ["--thinking-budget-tokens", 8, "--answer-reserve-tokens", 20, "--chat-template-kwargs", opened]
    with serving(path, "--threads", 1, *defaults) as server:
        server.both(chat("cueendless"), reasoning=MUSING * 2)
        server.both(chat("cueendless", thinking_budget_tokens=12), reasoning=MUSING * 3)
        lifted = chat("cueendless", thinking_budget_tokens=-1, max_tokens=40)
        server.both(lifted, reasoning_tokens=20)
        server.both(lifted | {"answer_reserve_tokens": 0}, reasoning_tokens=40, finish="length")
