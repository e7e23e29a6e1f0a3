"""tool_choice, strict and parallel_tool_calls, through the running server."""

import json
import re

import jsonschema
import openai
import pydantic
import pytest

from tests.support.grammar_rig import asking_for, family_of, record
from tests.support.harness import Refused, serving
from tests.support.puppet import write_puppet
from tests.support.scripts import TOOLS, chat

OSLO = ("weather", {"city": "Oslo", "days": 3})
TRIP = record(city={"type": "string", "maxLength": 6}, days={"enum": [1, 2]}, by={"enum": ["rail", "sea"]})


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize("family", ["hermes", "qwen-xml", "gemma4", "gpt-oss", "llama3", "mistral", "glm"])
@pytest.mark.thorough
def test_a_model_that_only_babbles_makes_valid_calls(family, tmp_path):
    babble = ["la", " di", "7", '"', "}", "<", "\n", "<eot>"]
    write_puppet(tmp_path / "babbler.gguf", family_of(family, "control"), [], babble=babble)
    schemas = {"trip": TRIP, "halt": record()}
    body = chat("anything", tools=[tool(*item) for item in schemas.items()], thinking_budget_tokens=3, n=4, seed=1)
    with serving(tmp_path / "babbler.gguf", "--threads", 1) as server:
        for choice in ({"tool_choice": "required", "parallel_tool_calls": False}, {"tool_choice": named("trip")}):
            for reply in server.ask_all(body | choice | {"max_tokens": 400}, stream=True):
                ((name, arguments),) = reply.parsed_calls
                jsonschema.validate(arguments, schemas[name if choice["tool_choice"] == "required" else "trip"])
                assert (reply.content, reply.finish) == ("", "tool_calls")


def test_none_makes_markup_text(puppet):
    reply = puppet.both(chat("cuecall", tools=TOOLS, tool_choice="none"), calls=[], finish="stop")
    assert reply.content.startswith('<tool_call>\n{"name": "weather"')


def test_a_required_call_is_the_same_at_every_cut(puppet):
    assert puppet.sweep(chat("cuecall", tools=TOOLS, tool_choice="required"), "tool_calls").parsed_calls == [OSLO]


def test_a_named_tool_overrules_the_model(puppet):
    body = chat("cuecall", tools=TOOLS, tool_choice=named("clock"))
    puppet.both(body, calls=[("clock", "{}")], content="", finish="tool_calls")


def test_strict_under_auto_leaves_text_free_and_binds_calls(puppet):
    weather = record(city={"const": "Oslo"}, days={"const": 4})
    tools = [tool("weather", weather, strict=True), TOOLS[1]]
    assert puppet.both(chat("cuethink", tools=tools)).content == puppet.ask(chat("cuethink")).content
    reply = puppet.both(chat("cuecalls", tools=tools), reasoning="Look it up", content="Checking.", finish="tool_calls")
    assert reply.parsed_calls == [("weather", {"city": "Oslo", "days": 4}), ("clock", {})]
    only = puppet.both(chat("cuecalls", tools=tools, parallel_tool_calls=False), cause="tool_call")
    assert only.calls == reply.calls[:1]


def test_a_tool_that_is_not_strict_is_not_bound_under_auto(puppet):
    assert puppet.both(chat("cuecall", tools=[tool("weather", record(zip={"const": 1}))])).parsed_calls == [OSLO]


def test_with_a_schema_the_model_chooses_between_a_call_and_an_answer(puppet):
    both = {"tools": TOOLS} | asking_for(TOOLS[0]["function"]["parameters"])
    assert puppet.both(chat("cuecall", **both), content="", finish="tool_calls").parsed_calls == [OSLO]
    puppet.both(chat("cuejson", **both), content=json.dumps(OSLO[1]), calls=[], finish="stop")


def test_what_cannot_be_compiled_is_checked_only_if_strict(puppet):
    awkward = record(city={"type": "string", "pattern": "^(?!O)"}, days={"enum": [5]})
    body = chat("cuecall", tool_choice="required", parallel_tool_calls=False)
    lost = {"$ref": "#/nowhere"}
    reply = puppet.both(body | {"tools": [tool("weather", awkward), tool("lost", lost)]})
    assert reply.parsed_calls == [("weather", {"city": "Oslo", "days": 5})]
    with pytest.raises(Refused, match="call to weather failed the check against its schema: at /city") as refusal:
        puppet.ask(body | {"tools": [tool("weather", awkward, strict=True)]})
    assert (refusal.value.status, refusal.value.error["param"]) == (422, "tools")
    with pytest.raises(Refused, match=r"strict tool lost cannot be enforced: \$ref leads nowhere") as refusal:
        puppet.ask(body | {"tools": [tool("lost", lost, strict=True)]})
    assert (refusal.value.status, refusal.value.error["param"]) == (400, "tools")


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    city: str = pydantic.Field(max_length=20)


def test_the_generic_prompt_gives_the_real_model_a_round_trip(smol):
    with openai.OpenAI(base_url=smol.url + "/v1", api_key="none") as client:
        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        tools = [openai.pydantic_function_tool(Weather)]
        common = {"model": client.models.list().data[0].id, "tools": tools, "temperature": 0, "max_tokens": 60}
        asked = common | {"messages": messages, "tool_choice": "required", "parallel_tool_calls": False}
        with client.chat.completions.stream(**asked) as stream:
            choice = stream.get_final_completion().choices[0]
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Weather(city="Oslo"))
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Oslo: 17 degrees, sunny"}]
        assert "17" in client.chat.completions.create(messages=messages, **common).choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_parses_its_own_calls_and_every_call_has_its_own_id(puppet, stream):
    body = chat("cuecalls", tools=TOOLS, n=3)
    calls = [("weather", {"city": "Oslo", "days": 3}), ("clock", {})]
    assert [(r.content, r.parsed_calls) for r in puppet.ask_all(body, stream)] == [("Checking.", calls)] * 3
    text = puppet.post("/v1/chat/completions", body | {"stream": stream}).text
    assert len(set(re.findall(r'"id":"(call_\w+)"', text))) == 6
