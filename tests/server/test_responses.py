"""Every body and event here is checked against the OpenAI SDK's types, by tests.support.wires."""

import os
import signal

import openai
import pytest
from pydantic import BaseModel

from tests.support.harness import serving
from tests.support.puppet import Script, write_puppet
from tests.support.scripts import CHATML, COUNT, END, THOUGHT, TOOLS, TURN, chat, tool
from tests.support.wires import FUNCTIONS, RESPONSES_TOOLS, Responses, named_events, refused

ARGUMENTS = '{"city": "Oslo", "days": 3}'


class Trip(BaseModel):
    city: str
    days: int


@pytest.fixture
def api(puppet):
    return Responses(puppet.url)


def say(cue, **fields):
    return {"input": f"Say {cue}", "max_tokens": 200} | fields


@pytest.mark.parametrize(
    ("cue", "finish"), [("cuethink", "stop"), ("cueutf", "stop"), ("cueunclosed", "stop"), ("cuecalls", "tool_calls")]
)
@pytest.mark.thorough
def test_every_budget(api, puppet, cue, finish):
    assert api.sweep(say(cue, tools=RESPONSES_TOOLS), finish) == puppet.ask(chat(cue, tools=TOOLS))


def test_only_the_item_that_was_cut_is_incomplete(api):
    def items(budget):
        output = api.whole({"input": "Say cuecalls", "tools": RESPONSES_TOOLS, "max_output_tokens": budget})["output"]
        return [(item["status"], item.get("arguments")) for item in output]

    assert items(3) == [("incomplete", None)]
    assert items(26) == [("completed", None), ("completed", None), ("incomplete", '{"city": "Oslo')]
    assert {status for status, _ in items(200)} == {"completed"}


def test_what_codex_sends_is_the_same_prompt_as_in_chat(api, puppet):
    first = api.whole({"input": "Say cuecalls", "tools": RESPONSES_TOOLS})["output"]
    assert [item["type"] for item in first] == ["reasoning", "message", "function_call", "function_call"]
    weather, clock = first[2]["call_id"], first[3]["call_id"]
    body = {
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "No network."}]},
            {"role": "user", "content": "Say cuecalls"},
            first[0] | {"encrypted_content": "opaque"},
            *first[1:],
            {"type": "function_call_output", "call_id": weather, "output": "Rain"},
            {"type": "function_call_output", "call_id": clock, "output": [{"type": "input_text", "text": "Noon"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Done"}], "content": None},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "phase": "final_answer"},
            {"role": "user", "content": "Say cuethink"},
        ],
        "tools": [{"type": "web_search"}, *RESPONSES_TOOLS, {"type": "tool_search"}],
        "text": {"verbosity": "low"},
        "reasoning": {"effort": "high", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "truncation": "auto",
        "prompt_cache_key": "thread",
    }
    calls = [{"id": item["call_id"], "function": item} for item in first[2:]]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "system", "content": "No network."},
        {"role": "user", "content": "Say cuecalls"},
        {
            "role": "assistant",
            "content": first[1]["content"][0]["text"],
            "reasoning": "Look it up",
            "tool_calls": calls,
        },
        {"role": "tool", "content": "Rain", "tool_call_id": weather},
        {"role": "tool", "content": "Noon", "tool_call_id": clock},
        {"role": "assistant", "content": "No.", "reasoning": "Done"},
        {"role": "user", "content": "Say cuethink"},
    ]
    in_chat = puppet.ask({"messages": messages, "tools": TOOLS})
    reply = api.ask(body)
    assert reply == in_chat == api.both(body, content=COUNT, reasoning=THOUGHT)
    assert reply.cached_tokens == reply.prompt_tokens - 1


def test_a_final_assistant_message_is_a_finished_turn(api, puppet):
    turns = [{"role": "user", "content": "Say cuedirect"}, {"role": "assistant", "content": "One two"}]
    assert api.ask({"input": turns}).content == COUNT


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "clock"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "clock"}]},
    ],
)
def test_a_chosen_tool_is_called(api, choice):
    body = {"input": "Say cueplain", "tools": RESPONSES_TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    response = api.whole(body | {"max_output_tokens": 60})
    assert (response["output"][-1]["name"], response["tool_choice"]) == ("clock", choice)


def test_a_function_keeps_its_namespace(api):
    namespace = {
        "type": "namespace",
        "name": "mcp",
        "tools": [{"type": "function", **FUNCTIONS[1]}, {"type": "shell"}],
    }
    body = {"input": "Say cueplain", "tools": [namespace], "tool_choice": "required", "max_output_tokens": 60}
    call = api.whole(body)["output"][0]
    assert (call["namespace"], call["name"]) == ("mcp", "clock")


def test_a_name_that_fits_one_function_needs_no_namespace(api):
    body = say("cuecall", tools=[{"type": "namespace", "name": "mcp", "tools": RESPONSES_TOOLS}], max_output_tokens=60)
    clock = {"type": "function", "name": "clock"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [clock]}
    for choice, name in (("auto", "weather"), (clock, "clock"), (allowed, "clock")):
        call = api.whole(body | {"tool_choice": choice})["output"][0]
        assert (call["namespace"], call["name"]) == ("mcp", name)


def test_tools_can_come_as_an_item(api):
    items = [{"type": "additional_tools", "role": "developer", "tools": RESPONSES_TOOLS}, *chat("cuecall")["messages"]]
    assert api.both({"input": items}, calls=[("weather", ARGUMENTS)]) == api.ask(say("cuecall", tools=RESPONSES_TOOLS))


def test_a_custom_tool_is_a_function_of_one_text(tmp_path):
    patch, arguments = '+ "a"\n- b', r'{"input": "+ \"a\"\n- b"}'
    said = f'<tool_call>\n{{"name": "patch", "arguments": {arguments}}}\n</tool_call>{END}'
    write_puppet(tmp_path / "patcher.gguf", CHATML, [Script("cuepatch", TURN, said)])
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"}
    body = {"input": "Say cuepatch", "tools": [{"type": "custom", "name": "patch", "format": grammar}]}
    with serving(tmp_path / "patcher.gguf", "--threads", 1) as server:
        response = server.post("/v1/responses", body).json()
        (call,) = Responses.check_whole(response, also=["status"])["output"]
        assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "patch", patch)
        with server.post("/v1/responses", body | {"stream": True}) as stream:
            events = [Responses.check_event(event, also=["status"]) for event in named_events(stream)]
        added, delta, done, closed = events[2:-1]
        assert [added["item"]["input"], delta["delta"], done["input"], closed["item"]["input"]] == ["", *[patch] * 3]

        budget = {"max_output_tokens": response["usage"]["output_tokens"] - 6}
        (cut,) = server.post("/v1/responses", body | budget).json()["output"]
        assert (cut["status"], cut["input"]) == ("incomplete", "")

        asked = chat("cuepatch")["messages"]
        result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done"}
        usage = server.post("/v1/responses", body | {"input": [*asked, call, result]}).json()["usage"]
        function = tool("patch", input="string")
        function["function"]["description"] = "The input follows this grammar:\nstart: /.+/s"
        turns = [
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "patch", "arguments": arguments}}]},
            {"role": "tool", "tool_call_id": "1", "content": "Done"},
        ]
        in_chat = server.ask({"messages": asked + turns, "tools": [function]})
        assert in_chat.cached_tokens + 1 == in_chat.prompt_tokens == usage["input_tokens"]


def test_extensions_and_effort(api):
    api.both(say("cuethink", stop=" four"), content="One two three", cause="stop_string", stop_reason=" four")
    api.both(say("cuecalls", tools=RESPONSES_TOOLS, parallel_tool_calls=False), calls=[("weather", ARGUMENTS)])
    assert api.ask(say("cuethink", thinking_budget_tokens=3)).reasoning == "They want"
    assert (
        api.ask(say("cueplain", reasoning={"effort": "none"})).prompt_tokens
        == api.ask(say("cueplain")).prompt_tokens + 4
    )


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"previous_response_id": "resp_1", "input": None}, "previous_response_id", "stores nothing"),
        ({"input": "word " * 1000}, "input", "input: the input has 5"),
        ({"input": [{"type": "additional_tools", "tools": []}]}, "input", "a message"),
        ({"tools": [*RESPONSES_TOOLS, {"type": "custom", "name": "clock"}]}, "tools", "same name"),
        ({"max_output_tokens": 0}, "max_output_tokens", "Must be 1 or more"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type", "stores no items"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type", "runs no tools"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice", "absent"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]", "/v1/chat/completions"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "no schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"$ref": "#/lost"}}}}, "text.format", "nowhere"),
    ],
)
def test_refusals(api, fields, param, words):
    with refused() as error:
        api.events({"input": "Hi"} | fields)
    assert error["param"] == param
    assert words in error["message"]


def test_the_sdk_and_its_helpers(puppet):
    with openai.OpenAI(base_url=f"{puppet.url}/v1", api_key="none", max_retries=0) as client:
        responses, ask = client.responses, {"model": "puppet", "input": "Say cuejson", "text_format": Trip}
        with responses.stream(**ask) as stream:
            assert stream.get_final_response().output_parsed == Trip(city="Oslo", days=3)
        assert responses.parse(**ask).output_parsed == Trip(city="Oslo", days=3)

        ask = {"model": "puppet", "tools": RESPONSES_TOOLS, "input": [{"role": "user", "content": "Say cuecall"}]}
        with responses.stream(**ask) as stream:
            (call,) = stream.get_final_response().output
        assert call.arguments == responses.create(**ask).output[0].arguments == ARGUMENTS
        ask["input"] += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "Say cuethink"}]
        with responses.stream(**ask) as stream:
            assert stream.get_final_response().output_text == responses.create(**ask).output_text == COUNT


def test_a_dead_worker_fails_the_stream(puppet_path):
    with serving(puppet_path, "--threads", 1) as server:
        (worker,), api = server.workers(), Responses(server.url)
        body = {"input": "Say cueramble", "stream": True}
        with (
            server.post(api.path, body) as ours,
            server.post("/v1/messages", chat("cueramble", stream=True, max_tokens=4000)) as theirs,
        ):
            os.kill(worker["pid"], signal.SIGKILL)
            *_, error, failed = named_events(ours)
            *before, last = named_events(theirs)
    assert api.check_event(error, also=["error"])["error"]["type"] == "server_error"
    assert api.check_event(failed)["response"]["status"] == "failed"
    assert failed["response"]["output"][0]["status"] == "incomplete"
    assert (last["error"]["type"], before[-1]["type"]) == ("api_error", "content_block_delta")
