"""POST /v1/chat/completions"""

from typing import Any

from flask import Blueprint, Response
from marshmallow import ValidationError, fields, post_load, validate, validates_schema

from app.apis.endpoint import post
from app.apis.fields import (
    MAX_CONTENT_PARTS,
    MAX_MESSAGES,
    MAX_TOOLS,
    MAX_TOP_LOGPROBS,
    MEDIA_TYPES,
    TEXT_ONLY,
    UNSEEN,
    Body,
    Boolean,
    Either,
    Integer,
    Items,
    Unsupported,
    ignored,
    one_of,
    refuse_latest_media,
    refuse_misspelt_content,
)
from app.apis.generation import EFFORTS, ConversationBody, FunctionTool, Thinking, ToolName, json_text, make_chat
from app.apis.openai_common import OpenAiBody, OpenAiWire, make_openai_task, token_text
from app.assembler import Block, Change, Choice, generate
from workers.errors import RequestError
from workers.messages import Chat, Delta, Json, Kind, Logprob, Message, ToolCall

routes = Blueprint("chat", __name__)
_TEXT_TYPES = ("text", "refusal", "thinking")


class ContentPart(Body):
    type = fields.String(required=True, validate=validate.OneOf((*_TEXT_TYPES, *MEDIA_TYPES), error=TEXT_ONLY))
    text, refusal, thinking = fields.String(), fields.String(), fields.String()

    @post_load
    def _with_its_text(self, data: Json, **_: Any) -> Json:
        if data["type"] == "text" and "text" not in data:
            raise ValidationError("Missing data for required field.", "text")
        return {"text": UNSEEN} if data["type"] in MEDIA_TYPES else data


class CalledFunction(Body):
    name = fields.String(required=True)
    arguments = Either({str: fields.String(), dict: fields.Dict()}, load_default="")


class EarlierCall(Body):
    id = fields.String(load_default="")
    function = fields.Nested(CalledFunction, required=True)

    @post_load
    def _as_call(self, data: Json, **_: Any) -> ToolCall:
        return ToolCall(data["id"], data["function"]["name"], json_text(data["function"]["arguments"]))


class ChatMessage(Body):
    role = one_of("system", "developer", "user", "assistant", "tool", required=True)
    content = Either({str: fields.String(), list: Items(ContentPart, MAX_CONTENT_PARTS)}, load_default="")
    reasoning_content, reasoning, tool_call_id, name = (fields.String(load_default="") for _ in range(4))
    tool_calls = Items(EarlierCall, MAX_TOOLS, load_default=())
    function_call = Unsupported(instead="tool_calls")
    audio, images = Unsupported(why=TEXT_ONLY), Unsupported(why=TEXT_ONLY)

    @post_load(pass_original=True)
    def _as_message(self, data: Json, given: Json, **_: Any) -> Message:
        content, reasoning = data["content"], data["reasoning_content"] or data["reasoning"]
        if not content:
            refuse_misspelt_content(given, self.fields)
        if given.get("content") is None and data["role"] not in ("assistant", "tool"):
            raise ValidationError("Missing data for required field.", "content")
        if isinstance(content, list):
            reasoning = reasoning or "\n".join(part["thinking"] for part in content if "thinking" in part)
            content = "\n".join(text for part in content if (text := part.get("text") or part.get("refusal")))
        if data["role"] != "assistant" and data["tool_calls"]:
            raise ValidationError("Only an assistant message can have them.", "tool_calls")
        role: Any = "system" if data["role"] == "developer" else data["role"]
        reasoning = reasoning if role == "assistant" else ""
        return Message(role, content, reasoning, tuple(data["tool_calls"]), data["tool_call_id"], data["name"])


class ChatTool(Body):
    type = one_of("function")
    function = fields.Nested(FunctionTool, required=True)


class NamedTool(Body):
    type = one_of("function")
    function = fields.Nested(ToolName, required=True)


class ReasoningOptions(Body):
    effort, enabled = one_of(*EFFORTS), Boolean()
    max_tokens = Unsupported(instead="thinking_budget_tokens")


class Conversation(ConversationBody):
    messages = Items(ChatMessage, MAX_MESSAGES, least=1, required=True)
    tools = Items(ChatTool, MAX_TOOLS, load_default=list)
    tool_choice = Either({str: one_of("none", "auto", "required"), dict: fields.Nested(NamedTool)}, load_default="auto")
    continue_final_message, add_generation_prompt = Boolean(), Boolean()
    # Other servers' ways to switch reasoning on or off.
    enable_thinking, think = Boolean(), Either({bool: Boolean(), str: one_of(*EFFORTS)})
    thinking, reasoning = fields.Nested(Thinking), fields.Nested(ReasoningOptions)

    @validates_schema(pass_original=True)
    def _check_media(self, _: Json, given: Json, **__: Any) -> None:
        refuse_latest_media(given.get("messages"), "messages")


class ChatBody(Conversation, OpenAiBody):
    logprobs = Boolean()
    top_logprobs = Integer(0, MAX_TOP_LOGPROBS)
    verbosity = ignored()
    modalities, audio = Unsupported(["text"], why=TEXT_ONLY), Unsupported(why=TEXT_ONLY)
    echo = Unsupported(False, instead="/v1/completions")
    web_search_options = Unsupported()
    system, instructions = (Unsupported(instead="a system message") for _ in range(2))
    output_format = Unsupported(instead="response_format")
    skip_special_tokens = Unsupported(True, instead="/v1/completions")


def chat_of(body: Json) -> Chat:
    choice, tools = body["tool_choice"], [tool["function"] for tool in body["tools"]]
    think, reasoning = body.get("think"), body.get("reasoning", {})
    if effort := reasoning.get("effort") or (isinstance(think, str) and think):
        body = {"reasoning_effort": effort} | body
    if isinstance(switch := reasoning.get("enabled", think), bool):
        body = {"enable_thinking": switch} | body
    if isinstance(choice, dict):
        return make_chat(body, body["messages"], tools, named_tool=choice["function"]["name"])
    return make_chat(body, body["messages"], tools, choice)


@post(routes, "/v1/chat/completions", schema=ChatBody())
def chat_completions(body: Json) -> Response:
    """Generate the next turn of a conversation."""
    if body.get("top_logprobs") and not body.get("logprobs"):
        raise RequestError("top_logprobs: needs logprobs to be true.", "top_logprobs")
    task = make_openai_task(body, (chat_of(body),), body.get("top_logprobs", 0) if body.get("logprobs") else None)
    return generate(body.get("model"), task, ChatWire(body), body["stream"])


class ChatWire(OpenAiWire):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def whole_choice(self, choice: Choice) -> Json:
        content, calls = choice.text_of(Kind.TEXT), choice.calls
        message: Json = {"role": "assistant", "content": content or (None if calls else "")}
        if reasoning := choice.text_of(Kind.REASONING):
            message |= _reasoning(reasoning)
        if calls:
            message["tool_calls"] = [_call(block, block.text) for block in calls]
        return {"message": message, "logprobs": self.take_logprobs(choice)}

    def chunk_choices(self, choice: Choice, changes: list[Change], delta: Delta) -> list[Json]:
        payloads = [{"role": "assistant", "content": ""}] if choice.deltas == 1 else []
        payloads += map(_payload, changes)
        if delta.ending or (not payloads and self.has_more_than_text(delta)):
            payloads.append({})
        chunks: list[Json] = [{"delta": payload} for payload in payloads]
        if delta.logprobs:
            chunks[-2 if delta.ending and changes else -1]["logprobs"] = self.take_logprobs(choice)
        return chunks

    def spell_logprobs(self, choice: Choice, entries: list[Logprob], echoed: int) -> dict[str, list[Any]]:
        rows = [
            _logprob(piece, value) | {"top_logprobs": [_logprob(*other) for other in top]}
            for piece, value, top, _ in entries
        ]
        return {"content": rows}


def _payload(change: Change) -> Json:
    block, text, is_new = change
    if block.kind is Kind.TEXT:
        return {"content": text}
    if block.kind is Kind.REASONING:
        return _reasoning(text)
    call = _call(block, "") if is_new else {"function": {"arguments": text}}
    return {"tool_calls": [{"index": block.call_index, **call}]}


def _reasoning(text: str) -> Json:
    return {"reasoning_content": text, "reasoning": text}


def _call(block: Block, arguments: str) -> Json:
    return {"id": f"call_{block.uid}", "type": "function", "function": {"name": block.name, "arguments": arguments}}


def _logprob(piece: bytes, value: float | None) -> Json:
    return {"token": token_text(piece), "logprob": value, "bytes": list(piece)}
