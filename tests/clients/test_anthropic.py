import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel

from tests.support.scripts import COUNT, THOUGHT, chat
from tests.support.wires import MESSAGES_TOOLS, Messages, strictly


class StrictMessages(Messages):
    check_whole, check_event = staticmethod(strictly(Message)), staticmethod(strictly(RawMessageStreamEvent))


class Trip(BaseModel):
    city: str
    days: int


@pytest.fixture
def client(puppet):
    with anthropic.Anthropic(base_url=puppet.url, api_key="none", max_retries=0) as client:
        yield client


def test_every_body_and_event_is_of_the_sdks_types(puppet):
    api = StrictMessages(puppet.url)
    api.sweep(chat("cuecalls", tools=MESSAGES_TOOLS), "tool_calls")
    api.both(chat("cuethink", stop_sequences=["three"]), stop_reason="three")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("beta", [False, True])
def test_a_tool_round_trip(client, stream, beta):
    messages, body = (client.beta if beta else client).messages, chat("cuecalls", model="puppet", tools=MESSAGES_TOOLS)

    def ask():
        if not stream:
            return messages.create(**body)
        with messages.stream(**body) as events:
            return events.get_final_message()

    first = ask()
    calls = [block for block in first.content if block.type == "tool_use"]
    assert first.stop_reason == "tool_use"
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": "Oslo", "days": 3}), ("clock", {})]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Say cuethink"} for call in calls]
    body["messages"] += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask()
    assert (second.content[0].thinking, second.content[1].text, second.stop_reason) == (THOUGHT, COUNT, "end_turn")
    counted = messages.count_tokens(model="puppet", messages=body["messages"], tools=MESSAGES_TOOLS)
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_parse(client):
    message = client.messages.parse(**chat("cuejson"), model="puppet", output_format=Trip)
    assert message.parsed_output == Trip(city="Oslo", days=3)


def test_an_error(client):
    with pytest.raises(anthropic.NotFoundError) as caught:
        client.messages.create(**chat("cueplain"), model="absent")
    assert "puppet" in strictly(ErrorResponse)(caught.value.body)["error"]["message"]
