"""POST /v1/responses, without stored state"""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

import orjson
from flask import Blueprint, Response

from app.apis.blockwise import BlockwiseWire
from app.apis.endpoint import post
from app.apis.errors import openai_error
from app.apis.generation import make_format, make_task
from app.apis.responses_input import Offer, ResponsesBody, chat_of, full_name, offers_of
from app.assembler import Block, generate
from app.json_output import sse
from workers.errors import RequestError
from workers.messages import Json, Kind, Tool

routes = Blueprint("responses", __name__)
_ID_PREFIXES = {Kind.TEXT: "msg_", Kind.REASONING: "rs_", Kind.CALL: "fc_"}
_CONTENTS = {Kind.TEXT: "output_text", Kind.REASONING: "reasoning_text", Kind.CALL: "function_call_arguments"}


@post(routes, "/v1/responses", schema=ResponsesBody())
def responses(body: Json) -> Response:
    """Generate the next turn of a conversation, as OpenAI's Responses API does."""
    answer_format = make_format(body["text"].get("format"), "text.format")
    offers = offers_of(body)
    task = make_task(body, (chat_of(body, offers),), max_tokens=body.get("max_output_tokens"), format=answer_format)
    try:
        return generate(body.get("model"), task, ResponsesWire(body, offers), body["stream"])
    except RequestError as error:
        if error.param != "messages":  # the workers' name for any conversation
            raise
        raise RequestError(error.message.replace("messages", "input", 1), "input", error.code, error.status) from None


class ResponsesWire(BlockwiseWire):
    def __init__(self, body: Json, offers: dict[str, Offer]) -> None:
        self._body, self._offers, self._numbers = body, offers, count()

    def whole(self) -> Json:
        reply, ending = self.reply, self.choice.ending
        assert ending
        is_cut = ending.finish_reason == "length"
        return self._response("incomplete" if is_cut else "completed", self.choice.blocks) | {
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "finish_cause": ending.cause,
            "stop_reason": ending.stop_reason,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def first_frames(self) -> Iterator[bytes]:
        response = {"response": self._response("in_progress", [])}
        yield self._event("response.created", response)
        yield self._event("response.in_progress", response)

    def opening(self, block: Block) -> Iterator[bytes]:
        empty = {"status": "in_progress", "content": [], "arguments": "", "input": ""}
        item = {key: empty.get(key, value) for key, value in self._item(block).items()}
        yield self._event("response.output_item.added", {"output_index": block.index, "item": item})
        if block.kind is not Kind.CALL:
            yield self._event("response.content_part.added", _place(block) | {"part": _part(block, "")})

    def growth(self, block: Block, text: str) -> bytes:
        return b"" if self._is_custom(block) else self._content_event(block, "delta", "delta", text)

    def closing(self, block: Block) -> Iterator[bytes]:
        if self._is_custom(block):
            text = _custom_input(block)
            yield self._event("response.custom_tool_call_input.delta", _place(block) | {"delta": text})
            yield self._event("response.custom_tool_call_input.done", _place(block) | {"input": text})
        else:
            yield self._content_event(block, "done", "arguments" if block.kind is Kind.CALL else "text", block.text)
        if block.kind is not Kind.CALL:
            yield self._event("response.content_part.done", _place(block) | {"part": _part(block, block.text)})
        yield self._event("response.output_item.done", {"output_index": block.index, "item": self._item(block)})

    def last_frames(self) -> Iterator[bytes]:
        response = self.whole()
        yield self._event(f"response.{response['status']}", {"response": response})

    def error_frames(self, error: RequestError) -> Iterator[bytes]:
        if not self.choice.deltas:  # only comments have gone out
            yield from self.first_frames()
        # The SDK's type has the fields at the top, but the SDK raises only if it also finds them under `error`.
        yield self._event("error", {"code": error.code, "message": error.message, **openai_error(error)})
        failure = {"error": {"code": "server_error", "message": error.message}}
        yield self._event("response.failed", {"response": self._response("failed", self.choice.blocks) | failure})

    def _event(self, kind: str, data: Json) -> bytes:
        return sse({"type": kind, "sequence_number": next(self._numbers), **data}, kind)

    def _content_event(self, block: Block, stage: str, key: str, text: str) -> bytes:
        data = _place(block)
        data[key] = text
        if block.kind is Kind.TEXT:
            data["logprobs"] = ()
        return self._event(f"response.{_CONTENTS[block.kind]}.{stage}", data)

    def _offer(self, call: Block) -> Offer:
        """A model may call a tool that was never offered."""
        return self._offers.get(full_name(call.name, self._offers)) or Offer("", Tool(call.name), is_custom=False)

    def _is_custom(self, block: Block) -> bool:
        return block.kind is Kind.CALL and self._offer(block).is_custom

    def _item(self, block: Block) -> Json:
        ending = self.choice.ending
        if block.kind is Kind.CALL:
            is_whole, (namespace, tool, is_custom) = block.is_closed_call, self._offer(block)
            item: Json = (
                {"type": "custom_tool_call", "input": _custom_input(block)}
                if is_custom
                else {"type": "function_call", "arguments": block.text}
            )
            item |= {"call_id": f"call_{block.uid}", "name": tool.name}
            item |= {"namespace": namespace} if namespace else {}
        else:
            is_whole = block is not self.choice.blocks[-1] or bool(ending and ending.finish_reason != "length")
            is_text = block.kind is Kind.TEXT
            item = {"type": "message", "role": "assistant"} if is_text else {"type": "reasoning", "summary": []}
            item["content"] = [_part(block, block.text)]
        return {"id": _ID_PREFIXES[block.kind] + block.uid, "status": "completed" if is_whole else "incomplete", **item}

    def _response(self, status: str, blocks: list[Block]) -> Json:
        reply, body, task = self.reply, self._body, self.reply.task
        answer_format = body["text"].get("format", {"type": "text"})
        return {
            "id": f"resp_{reply.uid}",
            "object": "response",
            "created_at": reply.created,
            "model": reply.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [self._item(block) for block in blocks],
            "usage": None,
            "instructions": body.get("instructions"),
            "max_output_tokens": task.limits.max_tokens,
            "metadata": body.get("metadata", {}),
            "parallel_tool_calls": task.limits.parallel_tool_calls,
            "reasoning": body["reasoning"],
            "temperature": task.sampling.temperature,
            "top_p": task.sampling.top_p,
            "text": {"format": {"name": "answer", **answer_format} if "schema" in answer_format else answer_format},
            "tool_choice": _spell_choice(body["tool_choice"]),
            "tools": [_spell_tool(tool) for tool in body["tools"] if tool],
        }


def _place(block: Block) -> Json:
    place = {"item_id": _ID_PREFIXES[block.kind] + block.uid, "output_index": block.index}
    if block.kind is not Kind.CALL:
        place["content_index"] = 0
    return place


def _part(block: Block, text: str) -> Json:
    part: Json = {"type": _CONTENTS[block.kind], "text": text}
    return part | {"annotations": [], "logprobs": []} if block.kind is Kind.TEXT else part


def _custom_input(call: Block) -> str:
    """A cut-off call has none, because clients run what they get. Stray arguments go as they were written."""
    if not call.is_closed_call:
        return ""
    with suppress(ValueError, KeyError, TypeError):
        if isinstance(text := orjson.loads(call.text)["input"], str):
            return text
    return call.text


def _spell_tool(tool: Tool | Json) -> Json:
    if isinstance(tool, Tool):
        return {"type": "function", **vars(tool)}
    if "tools" not in tool:
        return tool
    return {"type": "namespace", **tool, "tools": list(map(_spell_tool, tool["tools"]))}


def _spell_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str) or "name" in choice:
        return choice
    return {"type": "allowed_tools", **choice, "tools": list(filter(None, choice["tools"]))}
