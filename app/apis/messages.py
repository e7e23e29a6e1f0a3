"""POST /v1/messages and /v1/messages/count_tokens, in Anthropic's shape"""

from collections.abc import Iterator

import orjson
from flask import Blueprint, Response

from app.apis.blockwise import BlockwiseWire
from app.apis.endpoint import post
from app.apis.errors import anthropic_error
from app.apis.generation import make_format, make_task
from app.apis.messages_input import CountTokensBody, MessagesBody, chat_of
from app.apis.tokens import look_up
from app.assembler import Block, generate
from app.json_output import json_response, sse
from workers.errors import RequestError
from workers.messages import Cause, Json, Kind, Tokenize

routes = Blueprint("messages", __name__)
_BY_CAUSE = {Cause.STOP_STRING: "stop_sequence", Cause.CONTEXT_WINDOW: "model_context_window_exceeded"}
_BY_FINISH_REASON = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    Kind.TEXT: ("text_delta", "text"),
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


@post(routes, "/v1/messages", schema=MessagesBody())
def messages(body: Json) -> Response:
    """Generate the next turn of a conversation, as Anthropic's Messages API does."""
    task = make_task(
        body,
        (chat_of(body),),
        parallel_tool_calls=False if body["tool_choice"].get("disable_parallel_tool_use") else None,
        format=make_format(body["output_config"].get("format", body.get("output_format")), "output_config.format"),
    )
    return generate(body.get("model"), task, MessagesWire(), body["stream"])


@post(routes, "/v1/messages/count_tokens", schema=CountTokensBody())
def count_tokens(body: Json) -> Response:
    """How many tokens the prompt of a request to /v1/messages would have."""
    return json_response({"input_tokens": len(look_up(body.get("model"), Tokenize(chat_of(body))).ids)})


class MessagesWire(BlockwiseWire):
    def whole(self) -> Json:
        return self._message() | {"content": list(map(_whole_block, self.choice.blocks))} | self._ending()

    def first_frames(self) -> Iterator[bytes]:
        yield _event("message_start", message=self._message())

    def opening(self, block: Block) -> Iterator[bytes]:
        yield _event("content_block_start", index=block.index, content_block=_empty_block(block))

    def growth(self, block: Block, text: str) -> bytes:
        kind, key = _DELTAS[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def closing(self, block: Block) -> Iterator[bytes]:
        if block.kind is Kind.REASONING:  # clients send back only signed thinking; nothing checks the signature
            signature = {"type": "signature_delta", "signature": block.uid}
            yield _event("content_block_delta", index=block.index, delta=signature)
        yield _event("content_block_stop", index=block.index)

    def last_frames(self) -> Iterator[bytes]:
        yield _event("message_delta", delta=self._ending(), usage=self._message()["usage"])
        yield _event("message_stop")

    def error_frames(self, error: RequestError) -> Iterator[bytes]:
        yield sse(anthropic_error(error), "error")

    def _message(self) -> Json:
        reply = self.reply
        return {
            "id": f"msg_{reply.uid}",
            "type": "message",
            "role": "assistant",
            "model": reply.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": reply.prompt_tokens - reply.cached_tokens,  # Anthropic's counts add up to the prompt
                "cache_read_input_tokens": reply.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
            },
        }

    def _ending(self) -> Json:
        assert self.choice.ending
        cause, finish_reason, match, _ = self.choice.ending
        return {
            "stop_reason": _BY_CAUSE.get(cause, _BY_FINISH_REASON[finish_reason]),
            "stop_sequence": match if cause is Cause.STOP_STRING else None,
            "finish_cause": cause,
        }


def _event(kind: str, **data: object) -> bytes:
    return sse({"type": kind, **data}, kind)


def _empty_block(block: Block) -> Json:
    if block.kind is Kind.CALL:
        return {"type": "tool_use", "id": f"toolu_{block.uid}", "name": block.name, "input": {}}
    if block.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _whole_block(block: Block) -> Json:
    empty, text = _empty_block(block), block.text
    if block.kind is Kind.TEXT:
        return empty | {"text": text}
    if block.kind is Kind.REASONING:
        return empty | {"thinking": text, "signature": block.uid}
    # `input` must be an object, and a guess at how a cut-off one would have ended might be run.
    return empty | ({"input": orjson.Fragment(text)} if _is_object(text) else {"partial_json": text})


def _is_object(text: str) -> bool:
    try:
        return isinstance(orjson.loads(text), dict)
    except orjson.JSONDecodeError:
        return False
