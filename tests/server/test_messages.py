"""tests/clients/test_anthropic.py checks the same bodies and events against the SDK's types."""

import pytest

from tests.support.harness import serving
from tests.support.scripts import COUNT, THOUGHT, TOOLS, chat
from tests.support.wires import FUNCTIONS, MESSAGES_TOOLS, Messages, refused

CACHED = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture
def api(puppet):
    return Messages(puppet.url)


def text(words):
    return {"type": "text", "text": words, **CACHED}


@pytest.mark.parametrize(
    ("cue", "finish"), [("cuethink", "stop"), ("cueutf", "stop"), ("cueunclosed", "stop"), ("cuecalls", "tool_calls")]
)
@pytest.mark.thorough
def test_every_budget(api, puppet, cue, finish):
    assert api.sweep(chat(cue, tools=MESSAGES_TOOLS), finish) == puppet.ask(chat(cue, tools=TOOLS))


def test_a_cut_off_call_has_no_input(api):
    message = api.whole(chat("cuecalls", tools=MESSAGES_TOOLS, max_tokens=26))
    call = message["content"][-1]
    assert (message["stop_reason"], call["input"], call["partial_json"]) == ("max_tokens", {}, '{"city": "Oslo')


def test_a_budget_of_nothing(api):
    api.both(chat("cueplain", max_tokens=0), content="", tokens=0, finish="length")


def test_stop_sequence(api):
    body = chat("cuethink", stop_sequences=["three", " five"])
    api.both(body, reasoning=THOUGHT, content="One two ", stop_reason="three")
    assert api.whole(body)["stop_reason"] == "stop_sequence"


def test_thinking(api):
    api.both(chat("cuethink", thinking={"type": "adaptive"}, output_config={"effort": "max"}), reasoning=THOUGHT)
    api.both(chat("cuethink", thinking={"type": "enabled", "budget_tokens": 3}), reasoning="They want")
    off = {"thinking": {"type": "disabled"}}
    plain = api.ask(chat("cuethink"))
    api.both(chat("cuethink", **off), reasoning="", prompt_tokens=plain.prompt_tokens + 4)
    api.both(chat("cuethink", **off, chat_template_kwargs={"enable_thinking": True}), reasoning="")


def test_tool_choice(api):
    def called(cue, **choice):
        return [name for name, _ in api.both(chat(cue, tools=MESSAGES_TOOLS, tool_choice=choice, seed=1)).calls]

    assert called("cuecalls", type="auto") == ["weather", "clock"]
    assert called("cuecalls", type="auto", disable_parallel_tool_use=True) == ["weather"]
    assert called("cuecalls", type="none") == []
    assert called("cueplain", type="tool", name="clock", disable_parallel_tool_use=True) == ["clock"]
    assert len(called("cueplain", type="any", disable_parallel_tool_use=True)) == 1


def test_a_schema_is_enforced_under_both_spellings(api):
    answer_format = {"type": "json_schema", "schema": {"const": {"fixed": 1}}}
    api.both(chat("cuejson", output_config={"format": answer_format}), content='{"fixed": 1}')
    api.both(chat("cuejson", output_format=answer_format), content='{"fixed": 1}')


def test_a_final_assistant_message_is_continued(api):
    body = chat("cuedirect")
    body["messages"].append({"role": "assistant", "content": [text("One two")]})
    api.both(body, content=COUNT.removeprefix("One two"))


def test_what_claude_code_sends_is_the_same_prompt_as_in_chat(api, puppet):
    blocks = api.whole(chat("cuecalls", tools=MESSAGES_TOOLS))["content"]
    assert [block["type"] for block in blocks] == ["thinking", "text", "tool_use", "tool_use"]
    weather, clock = blocks[2]["id"], blocks[3]["id"]
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Bring a coat."}}
    results = [
        {"type": "tool_result", "tool_use_id": weather, "content": [text("Rain"), document], **CACHED},
        {"type": "tool_result", "tool_use_id": clock, "content": "Stopped", "is_error": True},
    ]
    body = {
        "system": [text("x-anthropic-billing-header: cc_version=2.1.3a; cch=0f3e1;"), text("Be"), text("brief.")],
        "messages": [
            {"role": "user", "content": [text("Say cuecalls")]},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "opaque"}, *blocks]},
            {"role": "user", "content": [*results, text("Now")]},
            {"role": "user", "content": "Say cuethink"},
        ],
        "tools": [{"type": "web_search_20250305", "name": "web_search"}, *(tool | CACHED for tool in MESSAGES_TOOLS)],
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "someone"},
        "max_tokens": 32000,
    }
    calls = [{"id": b["id"], "function": {"name": b["name"], "arguments": b["input"]}} for b in blocks[2:]]
    messages = [
        {"role": "system", "content": "Be\nbrief."},
        {"role": "user", "content": "Say cuecalls"},
        {"role": "assistant", "content": blocks[1]["text"], "reasoning": "Look it up", "tool_calls": calls},
        {"role": "tool", "content": "Rain\nNotes\nBring a coat.", "tool_call_id": weather},
        {"role": "tool", "content": "Error: Stopped", "tool_call_id": clock},
        {"role": "user", "content": "Now\nSay cuethink"},
    ]
    in_chat = puppet.ask({"messages": messages, "tools": TOOLS})
    reply = api.ask(body)
    assert reply == in_chat == api.both(body, content=COUNT)
    assert reply.cached_tokens == reply.prompt_tokens - 1
    assert puppet.post("/v1/messages/count_tokens?beta=true", body).json() == {"input_tokens": reply.prompt_tokens}


@pytest.mark.parametrize("gap", ["\n", " ", ""])
def test_a_billing_header_in_a_string_does_not_defeat_the_cache(api, gap):
    plain = api.ask(chat("cueplain", system="You are brief."))
    billed = api.ask(
        chat("cueplain", system=f"x-anthropic-billing-header: cc_entrypoint=cli; cch=9;{gap}You are brief.")
    )
    assert (billed.prompt_tokens, billed.cached_tokens) == (plain.prompt_tokens, plain.prompt_tokens - 1)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tool_choice": {"type": "tool"}, "tools": MESSAGES_TOOLS}, "tool_choice"),
        ({"tools": [FUNCTIONS[0]]}, "tools[0].input_schema"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use", "id": "1", "name": "a"}]}]}, "assistant's"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "stores nothing"),
        ({"compaction": {"type": "summarize"}}, "compaction: Not supported"),
        ({"mcp_servers": [{"type": "url"}]}, "runs no tools"),
        ({"system": "word " * 5000}, "prompt is too long"),
    ],
)
def test_refusals(api, fields, words):
    with refused() as error:
        api.events(chat("cueplain") | fields)
    assert error.keys() == {"type", "message"}
    assert words in error["message"]


def test_a_key_a_full_context_and_the_error_shape(puppet_path):
    with serving(puppet_path, "--threads", 1, "--context-length", 256, env={"LASTWORD_API_KEY": "sesame"}) as server:
        key = {"x-api-key": "sesame"}

        def error_of(method, path, **options):
            response = server.request(method, path, **options)
            assert response.json()["type"] == "error"
            return response.status_code, response.json()["error"]["type"]

        message = server.post("/v1/messages", chat("cueramble", max_tokens=999), headers=key).json()
        assert message["stop_reason"] == "model_context_window_exceeded"
        assert error_of("POST", "/v1/messages") == (401, "authentication_error")
        assert error_of("GET", "/v1/models", headers={"anthropic-version": "1"}) == (401, "authentication_error")
        assert error_of("POST", "/v1/messages/batches", headers=key) == (404, "not_found_error")
        assert error_of("POST", "/v1/messages", headers=key, json=chat("", model="absent")) == (404, "not_found_error")
        assert error_of("GET", "/v1/messages", headers=key) == (405, "invalid_request_error")
