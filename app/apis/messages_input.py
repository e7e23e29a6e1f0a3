"""The bodies of requests to /v1/messages, and the conversation in them."""

import re
from typing import Any

from marshmallow import ValidationError, fields, post_load, validates_schema

from app.apis.fields import (
    MAX_CONTENT_PARTS,
    MAX_MESSAGES,
    MAX_TOOLS,
    MEDIA,
    STATELESS,
    TEXT_ONLY,
    Body,
    Boolean,
    Either,
    Integer,
    Items,
    JsonObject,
    MediaPart,
    Tagged,
    Text,
    TextPart,
    Unsupported,
    ignored,
    one_of,
    refuse_latest_media,
    refuse_misspelt_content,
)
from app.apis.generation import (
    EFFORTS,
    PLAIN_TEXT,
    AnswerFormat,
    ConversationBody,
    FunctionTool,
    GenerationBody,
    Thinking,
    join_turns,
    json_text,
    make_chat,
)
from workers.messages import Chat, Json, Message, ToolCall

# Claude Code begins the system prompt with this. It changes with each request, so no prefix would ever be reused.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *+[\w-]++=[^;\s]*+;?)*+\s*")
_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class PlainSource(TextPart):
    text = fields.String(required=True, data_key="data")


class DocumentBlock(Body):
    title, context = fields.String(), fields.String()
    source = Tagged(
        {"text": PlainSource, **dict.fromkeys(("base64", "url", "file"), MediaPart)}, refusal=TEXT_ONLY, required=True
    )

    @post_load
    def _as_text(self, data: Json, **_: Any) -> str:
        return "\n".join(data.values())


class SearchResultBlock(DocumentBlock):
    source = fields.String()  # type: ignore[assignment]
    content = Text({"text": TextPart}, required=True)


class ToolReferenceBlock(TextPart):
    text = fields.String(required=True, data_key="tool_name")


_TEXT_BLOCKS = {"text": TextPart, "document": DocumentBlock, "search_result": SearchResultBlock, **MEDIA}


class ThinkingBlock(Body):
    thinking = fields.String(load_default="")  # a redacted block has none

    @post_load
    def _as_message(self, data: Json, **_: Any) -> Message:
        return Message("assistant", reasoning=data["thinking"])


class ToolUseBlock(Body):
    id, name = fields.String(required=True), fields.String(required=True)
    input = fields.Dict(load_default=dict)

    @post_load
    def _as_message(self, data: Json, **_: Any) -> Message:
        return Message("assistant", tool_calls=(ToolCall(data["id"], data["name"], json_text(data["input"])),))


class ToolResultBlock(Body):
    tool_use_id = fields.String(required=True)
    content = Text({**_TEXT_BLOCKS, "tool_reference": ToolReferenceBlock}, load_default="")
    is_error = Boolean(load_default=False)

    @post_load(pass_original=True)
    def _as_message(self, data: Json, given: Json, **_: Any) -> Message:
        """Templates have no flag for a failure, so it is said in words."""
        if not data["content"]:
            refuse_misspelt_content(given, self.fields)
        return Message("tool", "Error: " * data["is_error"] + data["content"], tool_call_id=data["tool_use_id"])


_BLOCK = Tagged(
    {
        **_TEXT_BLOCKS,
        "thinking": ThinkingBlock,
        "redacted_thinking": ThinkingBlock,
        "tool_use": ToolUseBlock,
        "tool_result": ToolResultBlock,
    },
    refusal=TEXT_ONLY,
)


class Turn(Body):
    role = one_of("user", "assistant", "system", required=True)
    content = Either({str: fields.String(), list: Items(_BLOCK, MAX_CONTENT_PARTS)}, required=True)

    @post_load
    def _as_pieces(self, data: Json, **_: Any) -> list[Message]:
        role, content = data["role"], data["content"]
        blocks = content or [""] if isinstance(content, list) else [content]
        pieces = [Message(role, block) if isinstance(block, str) else block for block in blocks]
        if any(("user" if piece.role == "tool" else piece.role) != role for piece in pieces):
            raise ValidationError("thinking and tool_use are the assistant's, and tool_result the user's.", "content")
        return pieces


class CustomTool(FunctionTool):
    parameters = JsonObject(required=True, data_key="input_schema")


class ToolChoice(Body):
    type = one_of(*_MODES, required=True)
    name = fields.String(load_default="")
    disable_parallel_tool_use = Boolean()


class OutputConfig(Body):
    effort = one_of(*EFFORTS)
    format = fields.Nested(AnswerFormat)


class CountTokensBody(ConversationBody):
    model = fields.String()
    system = Text({"text": TextPart}, load_default="")
    messages = Items(Turn, MAX_MESSAGES, least=1, required=True)
    tools = Items(Tagged({"custom": CustomTool}, untagged="custom"), MAX_TOOLS, load_default=list)
    tool_choice = fields.Nested(ToolChoice, load_default=lambda: {"type": "auto"})
    thinking = fields.Nested(Thinking)
    output_config = fields.Nested(OutputConfig, load_default=dict)
    output_format = fields.Nested(AnswerFormat)  # the beta's spelling of output_config.format
    thread = Unsupported(why=STATELESS)
    mcp_servers = Unsupported(why="This server runs no tools.")
    cache_control, context_management, speed = ignored(), ignored(), ignored()

    @validates_schema(pass_original=True)
    def _check_media(self, _: Json, given: Json, **__: Any) -> None:
        refuse_latest_media(given["messages"], "messages")


class MessagesBody(CountTokensBody, GenerationBody):
    max_tokens = Integer()
    max_completion_tokens, max_output_tokens = (Unsupported(instead="max_tokens") for _ in range(2))
    response_format = Unsupported(PLAIN_TEXT, instead="output_config.format")
    n, logprobs = Unsupported(1, instead="/v1/chat/completions"), Unsupported(False, instead="/v1/chat/completions")
    compaction = Unsupported(why="Ask for a summary in a message.")


def chat_of(body: Json) -> Chat:
    system = _BILLING_HEADER.sub("", body["system"])
    pieces = [Message("system", system)] * bool(system) + [piece for turn in body["messages"] for piece in turn]
    options = body | ({"reasoning_effort": effort} if (effort := body["output_config"].get("effort")) else {})
    choice, tools = body["tool_choice"], list(filter(None, body["tools"]))  # without those that a server would run
    named_tool = choice["name"] if choice["type"] == "tool" else None
    turns = join_turns(pieces, "system", "user", "assistant")
    return make_chat(options, turns, tools, _MODES[choice["type"]], named_tool)
