"""The body of a request to /v1/responses, and the conversation in it."""

from dataclasses import replace
from typing import Any, NamedTuple

from marshmallow import ValidationError, fields, post_load, validates_schema

from app.apis.fields import (
    MAX_CONTENT_PARTS,
    MAX_MESSAGES,
    MAX_TOOLS,
    MEDIA,
    STATELESS,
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
    refuse_latest_media,
    tool_name,
)
from app.apis.generation import (
    EFFORTS,
    PLAIN_TEXT,
    AnswerFormat,
    ConversationBody,
    FunctionTool,
    GenerationBody,
    ToolName,
    join_turns,
    json_text,
    make_chat,
)
from workers.messages import Chat, Json, Message, Tool, ToolCall

_FOR_LOGPROBS = "/v1/chat/completions for logprobs"
# Models know only functions, so a custom tool is offered as one whose only argument is its text.
_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Offer(NamedTuple):
    namespace: str
    tool: Tool
    is_custom: bool


def qualified(namespace: str, name: str) -> str:
    """What the model calls a function by."""
    return f"{namespace}.{name}" if namespace else name


class RefusalPart(TextPart):
    text = fields.String(required=True, data_key="refusal")


def _text(**options: Any) -> Text:
    kinds = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
    return Text({**dict.fromkeys(kinds, TextPart), "refusal": RefusalPart, **MEDIA}, **options)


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
    input = fields.String()  # a custom tool's, in place of arguments

    @post_load
    def _as_message(self, data: Json, **_: Any) -> Message:
        arguments = json_text({"input": data["input"]}) if "input" in data else data["arguments"]
        call = ToolCall(data["call_id"], qualified(data["namespace"], data["name"]), arguments)
        return Message("assistant", tool_calls=(call,))


class CallOutputItem(Body):
    call_id = fields.String(load_default="")
    output = _text(required=True)

    @post_load
    def _as_message(self, data: Json, **_: Any) -> Message:
        return Message("tool", data["output"], tool_call_id=data["call_id"])


class InputFormat(Body):
    type = one_of("text", "grammar", required=True)
    syntax, definition = one_of("lark", "regex"), fields.String()


class FreeformTool(Body):
    type = fields.String()
    name = tool_name(required=True)
    description = fields.String(load_default="")
    format = fields.Nested(InputFormat)


class ChosenTool(ToolName):
    type = fields.String()


_CALLABLE = {"function": FunctionTool, "custom": FreeformTool}
_NAMED = {"function": ChosenTool, "custom": ChosenTool}


class Namespace(Body):
    name = tool_name(required=True)
    description = fields.String(load_default="")
    tools = Items(Tagged(_CALLABLE), MAX_TOOLS, required=True)

    @post_load
    def _without_skipped(self, data: Json, **_: Any) -> Json:
        return data | {"tools": list(filter(None, data["tools"]))}


_TOOL = Tagged({**_CALLABLE, "namespace": Namespace})


class AdditionalToolsItem(Body):
    tools = Items(_TOOL, MAX_TOOLS, required=True)


class AllowedTools(Body):
    mode = one_of("auto", "required", load_default="auto")
    tools = Items(Tagged(_NAMED), MAX_TOOLS, required=True)


class ReasoningOptions(Body):
    effort = one_of(*EFFORTS)


class TextOptions(Body):
    format = fields.Nested(AnswerFormat)
    verbosity = ignored()  # a hint that clients send unasked


def _check_include(value: str) -> None:
    if value == "message.output_text.logprobs":
        raise ValidationError(f"Not supported. Use {_FOR_LOGPROBS}.")


_ITEM = Tagged(
    {
        "message": MessageItem,
        "reasoning": ReasoningItem,
        "function_call": CallItem,
        "function_call_output": CallOutputItem,
        "custom_tool_call": CallItem,
        "custom_tool_call_output": CallOutputItem,
        "additional_tools": AdditionalToolsItem,
    },
    untagged="message",
    refusal="This server stores no items and runs no tools.",
)
_CHOSEN = Tagged({**_NAMED, "allowed_tools": AllowedTools}, refusal="This server runs no tools.")


class ResponsesBody(GenerationBody, ConversationBody):
    previous_response_id, conversation, prompt = (Unsupported(why=STATELESS) for _ in range(3))
    input = Either({str: fields.String(), list: Items(_ITEM, MAX_MESSAGES, least=1)}, required=True)
    instructions = fields.String()
    max_output_tokens, max_tokens = Integer(1), Integer(1)
    max_completion_tokens = Unsupported(instead="max_output_tokens")
    tools = Items(_TOOL, MAX_TOOLS, load_default=list)
    tool_choice = Either({str: one_of("none", "auto", "required"), dict: _CHOSEN}, load_default="auto")
    reasoning = fields.Nested(ReasoningOptions, load_default=dict)
    text = fields.Nested(TextOptions, load_default=dict)
    include = Items(fields.String(validate=_check_include), MAX_CONTENT_PARTS)
    top_logprobs = Unsupported(0, instead=_FOR_LOGPROBS)
    response_format = Unsupported(PLAIN_TEXT, instead="text.format")
    system = Unsupported(instead="instructions")
    n, logprobs = Unsupported(1, instead="/v1/chat/completions"), Unsupported(False, instead=_FOR_LOGPROBS)
    background = Unsupported(False, why=STATELESS)
    truncation, context_management, max_tool_calls = ignored(), ignored(), ignored()
    stream_options, prompt_cache_options, client_metadata = ignored(), ignored(), ignored()

    @validates_schema(pass_original=True)
    def _check_media(self, _: Json, given: Json, **__: Any) -> None:
        refuse_latest_media(given["input"], "input")


def offers_of(body: Json) -> dict[str, Offer]:
    """Each tool under the name that the model sees. Those that a server would have to run were loaded as None."""
    added = [tool for item in _items(body) if isinstance(item, dict) for tool in item["tools"]]
    found: list[Offer] = []
    for tool in filter(None, body["tools"] + added):
        is_namespace = isinstance(tool, dict) and "tools" in tool
        found += [_offer(tool["name"], each) for each in tool["tools"]] if is_namespace else [_offer("", tool)]
    if len(found) > MAX_TOOLS:
        raise ValidationError({"tools": [f"Must have from 0 to {MAX_TOOLS} functions."]})
    offers = {qualified(offer.namespace, offer.tool.name): offer for offer in found}
    if len(offers) < len(found):
        raise ValidationError({"tools": ["Two tools have the same name."]})
    return offers


def full_name(name: str, offers: dict[str, Offer]) -> str:
    """`tool_choice` cannot give a namespace, and models leave it out, so a name that fits only one tool means it."""
    fitting = [name] if name in offers else [full for full, offer in offers.items() if offer.tool.name == name]
    return fitting[0] if len(fitting) == 1 else name


def chat_of(body: Json, offers: dict[str, Offer]) -> Chat:
    system = [Message("system", body["instructions"])] if body.get("instructions") else []
    messages = system + join_turns((item for item in _items(body) if isinstance(item, Message)), "assistant")
    if not messages:
        raise ValidationError({"input": ["Must have a message."]})
    tools = [replace(offer.tool, name=name) for name, offer in offers.items()]
    options = {"continue_final_message": False} | body
    options |= {"reasoning_effort": effort} if (effort := body["reasoning"].get("effort")) else {}
    match body["tool_choice"]:
        case {"name": name}:
            return make_chat(options, messages, tools, named_tool=full_name(name, offers))
        case {"mode": mode, "tools": allowed}:
            names = {full_name(tool["name"], offers) for tool in allowed if tool}
            return make_chat(options, messages, [tool for tool in tools if tool.name in names], mode)
        case mode:
            return make_chat(options, messages, tools, mode)


def _items(body: Json) -> list[Message | Json]:
    return [Message("user", body["input"])] if isinstance(body["input"], str) else body["input"]


def _offer(namespace: str, tool: Tool | Json) -> Offer:
    if isinstance(tool, Tool):
        return Offer(namespace, tool, is_custom=False)
    grammar = tool.get("format", {}).get("definition")
    description = tool["description"] + (f"\nThe input follows this grammar:\n{grammar}" if grammar else "")
    return Offer(namespace, Tool(tool["name"], description.strip(), _ONE_TEXT), is_custom=True)
