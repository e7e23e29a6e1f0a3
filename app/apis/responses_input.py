"""The body of a request to /v1/responses, and the conversation in it."""

from dataclasses import replace
from typing import Any

from marshmallow import ValidationError, fields, post_load

from app.apis.fields import (
    MAX_CONTENT_PARTS,
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    Either,
    Integer,
    Items,
    Tagged,
    Text,
    TextPart,
    Unsupported,
    ignored,
    one_of,
    tool_name,
)
from app.apis.generation import (
    EFFORTS,
    AnswerFormat,
    ConversationBody,
    FunctionTool,
    GenerationBody,
    ToolName,
    join_turns,
    make_chat,
)
from workers.messages import Chat, Json, Message, Tool, ToolCall

_STATELESS = "This server stores nothing: send the whole conversation as input."
_FOR_LOGPROBS = "/v1/chat/completions for logprobs"


def qualified(namespace: str, name: str) -> str:
    """What the model calls a function by."""
    return f"{namespace}.{name}" if namespace else name


class RefusalPart(TextPart):
    text = fields.String(required=True, data_key="refusal")


def _text(**options: Any) -> Text:
    kinds = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
    return Text({**dict.fromkeys(kinds, TextPart), "refusal": RefusalPart}, **options)


class MessageItem(Body):
    role = one_of("system", "developer", "user", "assistant", required=True)
    content = _text(required=True)

    @post_load
    def _as_message(self, data: Json, **_: Any) -> Message:
        return Message("system" if data["role"] == "developer" else data["role"], data["content"])


class ReasoningItem(Body):
    content, summary = _text(load_default=""), _text(load_default="")

    @post_load
    def _as_message(self, data: Json, **_: Any) -> Message:
        return Message("assistant", reasoning=data["content"] or data["summary"])


class CallItem(Body):
    name = fields.String(required=True)
    call_id, namespace, arguments = (fields.String(load_default="") for _ in range(3))

    @post_load
    def _as_message(self, data: Json, **_: Any) -> Message:
        call = ToolCall(data["call_id"], qualified(data["namespace"], data["name"]), data["arguments"])
        return Message("assistant", tool_calls=(call,))


class CallOutputItem(Body):
    call_id = fields.String(load_default="")
    output = _text(required=True)

    @post_load
    def _as_message(self, data: Json, **_: Any) -> Message:
        return Message("tool", data["output"], tool_call_id=data["call_id"])


class Namespace(Body):
    name = tool_name(required=True)
    description = fields.String(load_default="")
    tools = Items(Tagged({"function": FunctionTool}), MAX_TOOLS, required=True)

    @post_load
    def _without_skipped(self, data: Json, **_: Any) -> Json:
        return data | {"tools": list(filter(None, data["tools"]))}


class AllowedTools(Body):
    mode = one_of("auto", "required", load_default="auto")
    tools = Items(Tagged({"function": ToolName}), MAX_TOOLS, required=True)


class ReasoningOptions(Body):
    effort = one_of(*EFFORTS)


class TextOptions(Body):
    format = fields.Nested(AnswerFormat)
    verbosity = Unsupported("medium")


def _check_include(value: str) -> None:
    if value == "message.output_text.logprobs":
        raise ValidationError(f"Not supported. Use {_FOR_LOGPROBS}.")


_ITEM = Tagged(
    {
        "message": MessageItem,
        "reasoning": ReasoningItem,
        "function_call": CallItem,
        "function_call_output": CallOutputItem,
    },
    untagged="message",
    refusal="This server stores no items and runs no tools.",
)
_CHOSEN = Tagged({"function": ToolName, "allowed_tools": AllowedTools}, refusal="This server runs no tools.")


class ResponsesBody(GenerationBody, ConversationBody):
    previous_response_id, conversation, prompt = (Unsupported(why=_STATELESS) for _ in range(3))
    input = Either({str: fields.String(), list: Items(_ITEM, MAX_MESSAGES, least=1)}, required=True)
    instructions = fields.String()
    max_output_tokens = Integer(1)
    tools = Items(Tagged({"function": FunctionTool, "namespace": Namespace}), MAX_TOOLS, load_default=list)
    tool_choice = Either({str: one_of("none", "auto", "required"), dict: _CHOSEN}, load_default="auto")
    reasoning = fields.Nested(ReasoningOptions, load_default=dict)
    text = fields.Nested(TextOptions, load_default=dict)
    include = Items(fields.String(validate=_check_include), MAX_CONTENT_PARTS)
    top_logprobs = Unsupported(0, instead=_FOR_LOGPROBS)
    background = Unsupported(False, why=_STATELESS)
    truncation, context_management, max_tool_calls = ignored(), ignored(), ignored()
    stream_options, prompt_cache_options, client_metadata = ignored(), ignored(), ignored()


def functions_of(body: Json) -> list[tuple[str, Tool]]:
    """Each function with its namespace. Tools that a server would have to run itself were loaded as None."""
    found: list[tuple[str, Tool]] = []
    for tool in filter(None, body["tools"]):
        found += [("", tool)] if isinstance(tool, Tool) else [(tool["name"], each) for each in tool["tools"]]
    if len(found) > MAX_TOOLS:
        raise ValidationError({"tools": [f"Must have from 0 to {MAX_TOOLS} functions."]})
    return found


def chat_of(body: Json) -> Chat:
    items = [Message("user", body["input"])] if isinstance(body["input"], str) else body["input"]
    system = [Message("system", body["instructions"])] if body.get("instructions") else []
    messages = system + join_turns(items, "assistant")
    tools = [replace(tool, name=qualified(space, tool.name)) for space, tool in functions_of(body)]
    options = {"continue_final_message": False} | body
    options |= {"reasoning_effort": effort} if (effort := body["reasoning"].get("effort")) else {}
    match body["tool_choice"]:
        case {"name": name}:
            return make_chat(options, messages, tools, named_tool=name)
        case {"mode": mode, "tools": allowed}:
            names = {tool["name"] for tool in allowed if tool}
            return make_chat(options, messages, [tool for tool in tools if tool.name in names], mode)
        case mode:
            return make_chat(options, messages, tools, mode)
