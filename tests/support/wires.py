"""Read /v1/responses and /v1/messages into the harness's Reply, so that `both` and `sweep` work through them."""

import json
import typing
from contextlib import contextmanager

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.harness import Refused, Reply, Server
from tests.support.scripts import TOOLS

FUNCTIONS = [tool["function"] for tool in TOOLS]
RESPONSES_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
MESSAGES_TOOLS = [{"name": f["name"], "description": f["name"], "input_schema": f["parameters"]} for f in FUNCTIONS]
_OUR_FIELDS = {"finish_cause", "stop_reason", "partial_json"}


def strictly(kind):
    """A check that data is of an SDK's type, with no coercion and no field that is neither the SDK's nor ours."""
    adapter = TypeAdapter(kind)

    def unknown(value):
        if isinstance(value, BaseModel):
            return {*value.model_extra, *unknown(list(vars(value).values()))}
        return set().union(*map(unknown, value)) if isinstance(value, list) else set()

    def check(data, also=()):
        assert unknown(adapter.validate_python(data, strict=True)) <= {*_OUR_FIELDS, *also}
        return data

    return check


def named_events(response):
    name = None
    for line in response.iter_lines(chunk_size=None):
        if line.startswith(b"event: "):
            name = line[7:].decode()
        elif line.startswith(b"data: "):
            event = json.loads(line[6:])
            assert event["type"] == name
            yield event


@contextmanager
def refused(status=400):
    """Yields a dictionary that gets the error's fields."""
    error = {}
    try:
        yield error
    except Refused as refusal:
        assert refusal.status == status, refusal
        error.update(refusal.error)
    else:
        raise AssertionError("the request was accepted")


class Api(Server):
    path: typing.ClassVar[str]

    def check_whole(self, data):
        return data

    check_event = check_whole

    def whole(self, body):
        return self.check_whole(self.post(self.path, body).json())

    def events(self, body):
        with self.post(self.path, body | {"stream": True}) as response:
            return [self.check_event(event) for event in named_events(response)]


class Responses(Api):
    path = "/v1/responses"
    check_whole, check_event = staticmethod(strictly(Response)), staticmethod(strictly(ResponseStreamEvent))

    def ask(self, body, stream=False):
        body = {"max_output_tokens" if name == "max_tokens" else name: value for name, value in body.items()}
        response = _join_response(self.events(body)) if stream else self.whole(body)
        output, usage, is_cut = response["output"], response["usage"], response["status"] == "incomplete"
        assert response["incomplete_details"] == ({"reason": "max_output_tokens"} if is_cut else None)
        parts = [part for item in output for part in item.get("content", [])]
        calls = [(item["name"], item["arguments"]) for item in output if item["type"] == "function_call"]
        return Reply(
            content="".join(part["text"] for part in parts if part["type"] == "output_text"),
            reasoning="".join(part["text"] for part in parts if part["type"] == "reasoning_text"),
            calls=calls,
            finish="length" if is_cut else "tool_calls" if calls else "stop",
            cause=response["finish_cause"],
            stop_reason=response["stop_reason"],
            tokens=usage["output_tokens"],
            prompt_tokens=usage["input_tokens"],
            reasoning_tokens=usage["output_tokens_details"]["reasoning_tokens"],
            cached_tokens=usage["input_tokens_details"]["cached_tokens"],
        )


def _join_response(events):
    """The last event's response, once the events before it are shown to add up to it."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, in_progress, *middle, last = events
    response = last["response"]
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert (created["response"]["id"], created["response"]["output"]) == (response["id"], [])
    assert last["type"] == f"response.{response['status']}"
    for index, item in enumerate(response["output"]):
        count = sum(event["output_index"] == index for event in middle)
        (added, *inner, done), middle = middle[:count], middle[count:]
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert not added["item"].get("content") and not added["item"].get("arguments")
        assert {(event["item_id"], event["output_index"]) for event in inner} == {(item["id"], index)}
        kind, key, holder = "function_call_arguments", "arguments", item
        if "content" in item:
            (holder,), (opened, *inner, closed) = item["content"], inner
            assert (opened["type"], opened["part"]) == ("response.content_part.added", holder | {"text": ""})
            assert (closed["type"], closed["part"]) == ("response.content_part.done", holder)
            kind, key = holder["type"], "text"
        *deltas, finished = inner
        assert [event["type"] for event in inner] == [f"response.{kind}.delta"] * len(deltas) + [
            f"response.{kind}.done"
        ]
        assert "".join(event["delta"] for event in deltas) == finished[key] == holder[key]
    assert not middle
    return response


class Messages(Api):
    path = "/v1/messages"

    def ask(self, body, stream=False):
        message = _join_message(self.events(body)) if stream else self.whole(body)
        blocks, usage = message["content"], message["usage"]
        assert all(block["signature"] for block in blocks if block["type"] == "thinking")
        finishes = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
        return Reply(
            content="".join(block.get("text", "") for block in blocks),
            reasoning="".join(block.get("thinking", "") for block in blocks),
            calls=[(b["name"], b.get("partial_json", json.dumps(b["input"]))) for b in blocks if "input" in b],
            finish=finishes.get(message["stop_reason"], message["stop_reason"]),
            cause=message["finish_cause"],
            stop_reason=message["stop_sequence"],
            tokens=usage["output_tokens"],
            prompt_tokens=usage["input_tokens"] + usage["cache_read_input_tokens"],
            reasoning_tokens=usage["output_tokens_details"]["thinking_tokens"],
            cached_tokens=usage["cache_read_input_tokens"],
        )


def _join_message(events):
    start, *middle, ending, stop = events
    assert [event["type"] for event in (start, ending, stop)] == ["message_start", "message_delta", "message_stop"]
    blocks, current = start["message"]["content"], None
    for event in middle:
        assert event["index"] == len(blocks)
        assert (current is None) == (event["type"] == "content_block_start")
        if current is None:
            current = event["content_block"]
            current |= {"partial_json": ""} if current["type"] == "tool_use" else {}
        elif event["type"] == "content_block_delta":
            (key,) = event["delta"].keys() - {"type"}
            current[key] += event["delta"][key]
        else:
            blocks.append(current)
            current = None
    assert current is None
    return start["message"] | ending["delta"] | {"usage": ending["usage"]}
