"""Each model family, through llama.cpp and over HTTP."""

import json
from dataclasses import replace

import pytest

from tests.support.families import CALLS, MEMBERS, TEXT, THOUGHT
from tests.support.harness import Server, serving
from tests.support.puppet import write_puppet
from tests.support.scripts import TOOLS

ONE_CALL_A_TURN = ("gpt-oss", "llama3")


@pytest.fixture(scope="module", params=MEMBERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def server(name, tmp_path_factory):
    path = tmp_path_factory.mktemp("family") / f"{name}.gguf"
    write_puppet(path, MEMBERS[name].family, MEMBERS[name].scripts)
    with serving(path, "--threads", 1, "--http-workers", 1) as server:
        yield server


def asking(cue, *later, **fields):
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": f"Say {cue}"}, *later]
    return {"messages": messages, "tools": TOOLS[:2], "reasoning_effort": "high"} | fields


class WithoutLoneBracket(Server):
    """DeepSeek V3.2's opener begins with a plain `<` token. A reply cut there ends in it, as any held text would."""

    def both(self, body, **expected):
        reply = super().both(body, **expected)
        return replace(reply, content=reply.content.removesuffix("<"))


def test_a_turn_cut_at_every_budget_is_the_same_streamed_and_whole(name, server):
    member = MEMBERS[name]
    client = WithoutLoneBracket(server.url) if name == "deepseek-v3.2" else server
    reply = client.sweep(asking("cuecalls"), "tool_calls")
    assert (reply.reasoning, reply.content) == (THOUGHT if member.thinking else "", TEXT)
    assert reply.parsed_calls == (CALLS[:1] if name in ONE_CALL_A_TURN else CALLS)
    assert reply.tokens == len(member.family.split(member.scripts[0].text))


def test_a_strict_tool_changes_nothing_in_a_valid_turn(name, server):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
    for cue in ("cuecalls", "cueanswer"):
        free, bound = server.ask(asking(cue)), server.ask(asking(cue, tools=strict))
        assert (bound.reasoning, bound.content, bound.calls) == (free.reasoning, free.content, free.calls)


def test_history_goes_back_in_the_familys_own_syntax(name, server):
    calls = [
        {"id": f"toolu_foreign-{tool}", "type": "function", "function": {"name": tool, "arguments": json.dumps(values)}}
        for tool, values in CALLS
    ]
    turn = {"role": "assistant", "content": TEXT, "reasoning_content": THOUGHT, "tool_calls": calls}
    second = {"role": "tool", "tool_call_id": calls[1]["id"], "content": [{"type": "text", "text": "R2"}]}
    first = {"role": "tool", "tool_call_id": calls[0]["id"], "content": "R1"}
    body = asking("cuecalls", turn, second, first, return_token_strs=True)
    tokens = server.post("/tokenize", body).json()
    prompt = server.post("/detokenize", {"tokens": tokens["tokens"]}).json()["prompt"]

    member = MEMBERS[name]
    assert prompt[-len(member.history) :] == member.history
    assert "Be brief." in prompt
    for marker in (*member.family.control, *member.family.markers):
        assert tokens["token_strs"].count(marker) == prompt.count(marker), marker


def test_a_thinking_budget_closes_the_reasoning(name, server):
    member = MEMBERS[name]
    opens_with_newline = f"\n{THOUGHT}" in member.thinking
    body = asking("cueanswer", thinking_budget_tokens=2 + opens_with_newline)
    server.both(body, reasoning="Well so" if member.thinking else "", content=TEXT, finish="stop")
