"""A tool round trip through each framework. The tool's result is the cue for the puppet's second turn."""

import asyncio
import os

import agents
import openai
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.scripts import COUNT, TOOLS, chat

os.environ |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
agents.set_tracing_disabled(True)
both_modes = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
both_apis = pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])


@pytest.fixture
def address(puppet):
    return {"base_url": f"{puppet.url}/v1", "api_key": "none", "max_retries": 0}


@pytest.fixture
def weather():
    calls = []

    def weather(city: str, days: int) -> str:
        """The forecast."""
        calls.append((city, days))
        return "Say cuethink"

    yield weather
    assert calls == [("Oslo", 3)]


@both_modes
def test_openai_chat(address, weather, stream):
    body = chat(
        "cuecall", model="puppet", tools=[{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    )

    def ask():
        if not stream:
            return client.chat.completions.parse(**body).choices[0].message
        with client.chat.completions.stream(**body) as events:
            return events.get_final_completion().choices[0].message

    with openai.OpenAI(**address) as client:
        first = ask()
        (call,) = first.tool_calls
        result = weather(**call.function.parsed_arguments)
        body["messages"] += [first, {"role": "tool", "tool_call_id": call.id, "content": result}]
        assert ask().content == COUNT


@both_modes
@both_apis
def test_openai_agents(address, weather, responses, stream):
    async def run():
        async with openai.AsyncOpenAI(**address) as client:
            model = (agents.OpenAIResponsesModel if responses else agents.OpenAIChatCompletionsModel)("puppet", client)
            agent = agents.Agent("Guide", instructions="Be brief.", model=model, tools=[agents.function_tool(weather)])
            if not stream:
                return (await agents.Runner.run(agent, "Say cuecall")).final_output
            result = agents.Runner.run_streamed(agent, "Say cuecall")
            events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
            assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == COUNT
            return result.final_output

    assert asyncio.run(run()) == COUNT


@both_modes
@both_apis
def test_langchain(address, weather, responses, stream):
    forecast, history = tool(weather), [HumanMessage("Say cuecall")]

    def ask():
        first, *rest = model.stream(history) if stream else [model.invoke(history)]
        history.append(sum(rest, first))
        return history[-1]

    with openai.DefaultHttpxClient() as connection:
        model = ChatOpenAI(model="puppet", use_responses_api=responses, http_client=connection, **address)
        model = model.bind_tools([forecast])
        history += [forecast.invoke(call) for call in ask().tool_calls]
        assert ask().text == COUNT
        history.append(HumanMessage("Say cueplain"))  # now with reasoning to send back
        assert ask().text == COUNT


@both_modes
@both_apis
def test_pydantic_ai(address, weather, responses, stream):
    async def run():
        async with openai.AsyncOpenAI(**address) as client:
            kind = OpenAIResponsesModel if responses else OpenAIChatModel
            agent = pydantic_ai.Agent(kind("puppet", provider=OpenAIProvider(openai_client=client)), tools=[weather])
            if stream:
                async with agent.run_stream("Say cuecall") as result:
                    assert await result.get_output() == COUNT
            else:
                result = await agent.run("Say cuecall")
                assert result.output == COUNT
            return (await agent.run("Say cueplain", message_history=result.all_messages())).output

    assert asyncio.run(run()) == COUNT
