"""The request fields that all generating APIs share, and the Generate task that they make."""

import dataclasses
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any, TypeVar

import orjson
from marshmallow import ValidationError, fields, post_load, validate

from app.apis.endpoint import check_structure
from app.apis.fields import (
    MAX_ARGUMENT_BRACKETS,
    MAX_MESSAGES,
    MAX_SCHEMA_BYTES,
    MAX_STOPS,
    MAX_TOKEN_IDS,
    Body,
    Boolean,
    Either,
    Integer,
    Items,
    JsonObject,
    Number,
    TokenIds,
    Unsupported,
    ignored,
    one_of,
    stop_strings,
    tool_name,
)
from workers.errors import RequestError
from workers.messages import Chat, Format, Generate, Json, Limits, Message, Prompt, Sampling, Tool

T = TypeVar("T")
ANY_OBJECT = {"type": "object"}
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_MOST_CHOICE_OPTIONS = 10_000
_ONE_TEMPLATE = "Only the server's chat_template setting replaces a template."
PLAIN_TEXT = {"type": "text"}
_grammar_text = validate.Length(1, MAX_SCHEMA_BYTES)


class LogitBias(fields.Field[dict[int, float]]):
    def _deserialize(self, value: Any, *_: Any, **__: Any) -> dict[int, float]:
        if isinstance(value, dict) and len(value) <= MAX_TOKEN_IDS:
            with suppress(ValueError):
                if all(type(bias) in (int, float) and -100 <= bias <= 100 for bias in value.values()):
                    return {int(token): float(bias) for token, bias in value.items()}
        raise ValidationError("Must map token ids to numbers from -100 to 100.")


class StructuredOutputs(Body):
    json = Either({dict: JsonObject(), str: fields.String(validate=_grammar_text)})
    json_object = Boolean()
    regex = fields.String(validate=_grammar_text)
    choice = Items(fields.String(), _MOST_CHOICE_OPTIONS, least=1)
    grammar = fields.String(validate=_grammar_text)
    structural_tag = Unsupported()
    whitespace_pattern = Unsupported()

    @post_load
    def _as_format(self, data: Json, **_: Any) -> Format | None:
        if data.pop("json_object", False):
            data.setdefault("json", ANY_OBJECT)
        if isinstance(data.get("json"), str):
            try:
                data["json"] = JsonObject().deserialize(orjson.loads(data["json"]))
            except (ValueError, TypeError):
                raise ValidationError("Not a JSON schema.", "json") from None
            check_structure(data["json"])
        kinds: list[Any] = [kind for kind, value in data.items() if value is not None]
        formats = [Format(kind, data[kind], f"structured_outputs.{kind}") for kind in kinds]
        if len(formats) > 1:
            raise ValidationError("Give only one of json, json_object, regex, choice and grammar.")
        return formats[0] if formats else None


class GenerationBody(Body):
    """Fields are named as Sampling, Limits and Generate name them, which is how they get there."""

    model = fields.String()
    stream = Boolean(load_default=False)
    temperature = Number(0, 100)
    top_p = Number(0, 1)
    top_k = Integer(-1)
    min_p = Number(0, 1)
    presence_penalty = Number(-2, 2)
    frequency_penalty = Number(-2, 2)
    repetition_penalty = Number(0.01, 100)
    logit_bias = LogitBias(metadata={"type": "object", "additionalProperties": {"type": "number"}})
    seed, random_seed = (Integer(-(2**63), 2**64 - 1) for _ in range(2))
    min_tokens = Integer()
    ignore_eos = Boolean()
    stop = Either({str: stop_strings().inner, list: stop_strings()})
    stop_sequences = stop_strings()
    stop_token_ids = TokenIds(MAX_STOPS)
    max_time = Number(0, 1e9)
    structured_outputs = fields.Nested(StructuredOutputs)
    cache_prompt = Boolean()
    cache_salt = fields.String(validate=validate.Length(max=1024))
    user, metadata, store, service_tier, safety_identifier = (ignored() for _ in range(5))
    prompt_cache_key, prompt_cache_retention = ignored(), ignored()
    # Other servers' fields that would change the reply.
    repeat_penalty = Unsupported(1, instead="repetition_penalty")
    n_predict, num_predict, max_new_tokens = (Unsupported(-1, instead="max_tokens") for _ in range(3))
    min_new_tokens = Unsupported(0, instead="min_tokens")
    guided_json, guided_regex, guided_choice, guided_grammar, grammar, json_schema, format, regex, ebnf = (
        Unsupported(instead="structured_outputs") for _ in range(9)
    )
    response_schema = Unsupported(instead="structured_outputs")
    do_sample = Unsupported(True, instead="a temperature of 0")
    stop_regex = Unsupported(instead="stop")
    samplers = Unsupported(why="Their order is fixed. Give top_k, top_p, min_p and temperature.")
    template = Unsupported(why=_ONE_TEMPLATE)
    options = Unsupported(why="Give temperature, max_tokens and the like at the top level.")
    lora, lora_path = Unsupported(), Unsupported()
    typical_p, typ_p, tfs_z, length_penalty = (Unsupported(1) for _ in range(4))
    top_n_sigma, adaptive_target = Unsupported(-1, 0), Unsupported(-1)
    mirostat, mirostat_mode, dry_multiplier, xtc_probability, dynatemp_range, top_a, smoothing_factor = (
        Unsupported(0) for _ in range(7)
    )
    no_repeat_ngram_size, use_beam_search, include_stop_str_in_output = (Unsupported(0) for _ in range(3))
    truncate_prompt_tokens, allowed_token_ids, bad_words, banned_strings, logits_processors, structural_tag = (
        Unsupported() for _ in range(6)
    )


class AnswerFormat(Body):
    type = one_of("text", "json_object", "json_schema", required=True)
    schema = JsonObject()


class FunctionTool(Body):
    name = tool_name(required=True)
    description = fields.String()
    parameters = JsonObject()
    strict = Boolean()

    @post_load
    def _as_tool(self, data: Json, **_: Any) -> Tool:
        return Tool(**data)


class ToolName(Body):
    name = fields.String(required=True)


class Thinking(Body):
    type = one_of("enabled", "adaptive", "between_tools", "disabled", required=True)
    budget_tokens = Integer()


class ConversationBody(Body):
    """What chat-like requests add."""

    parallel_tool_calls = Boolean()
    reasoning_effort = one_of(*EFFORTS)
    chat_template_kwargs = JsonObject()
    thinking_budget_tokens, reasoning_budget_tokens, thinking_token_budget = (Integer(-1) for _ in range(3))
    answer_reserve_tokens = Integer()
    documents = Unsupported(why="Put their text in a message.")
    chat_template = Unsupported(why=_ONE_TEMPLATE)
    raw = Unsupported(False, instead="/v1/completions")
    reasoning_format = Unsupported("auto", "deepseek", "parsed", why="Reasoning always comes apart from the answer.")
    functions, function_call = Unsupported(instead="tools"), Unsupported("none", "auto", instead="tool_choice")


def json_text(arguments: str | Json) -> str:
    return arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()


def make_format(given: Json | None, param: str) -> Format | None:
    """`given` is what AnswerFormat loads."""
    if not given or given["type"] == "text":
        return None
    if given["type"] == "json_schema" and "schema" not in given:
        raise RequestError(f"{param}: the type is json_schema, but there is no schema.", param)
    return Format("json", given.get("schema") or ANY_OBJECT, param)


def join_turns(pieces: Iterable[Message], *roles: str) -> list[Message]:
    """Make one turn of each run of pieces that share one of `roles`, for APIs that send a turn's parts apart."""
    turns: list[Message] = []
    for role, group in groupby(pieces, lambda piece: piece.role):
        run = list(group)
        if role in roles:
            content = "\n".join(piece.content for piece in run if piece.content)
            reasoning = "\n".join(piece.reasoning for piece in run if piece.reasoning)
            run = [Message(role, content, reasoning, tuple(call for piece in run for call in piece.tool_calls))]
        turns += run
    return turns


def make_chat(
    body: Json, messages: list[Message], tools: list[Tool], tool_choice: str = "auto", named_tool: str | None = None
) -> Chat:
    """A named tool makes the call required."""
    calls = [call.arguments for message in messages for call in message.tool_calls]
    # The worker parses them, and its engine waits while it does.
    if len(calls) > MAX_MESSAGES or sum(text.count("{") + text.count("[") for text in calls) > MAX_ARGUMENT_BRACKETS:
        limits = f"{MAX_MESSAGES} tool calls, or of {MAX_ARGUMENT_BRACKETS} brackets in their arguments"
        raise RequestError(f"messages: the history is over the limit of {limits}.", "messages")
    names = {tool.name for tool in tools}
    if len(names) < len(tools):
        raise RequestError("tools: two tools have the same name.", "tools")
    if named_tool is not None and named_tool not in names:
        raise RequestError(f"tool_choice: {named_tool[:128]} is not among the tools.", "tool_choice")
    if tool_choice == "required" and not tools:
        raise RequestError("tool_choice: a call is required, but there are no tools.", "tool_choice")
    effort = {"reasoning_effort": body["reasoning_effort"]} if "reasoning_effort" in body else {}
    switch = body["thinking"]["type"] != "disabled" if "thinking" in body else body.get("enable_thinking")
    effort |= {} if switch is None else {"enable_thinking": switch}
    return Chat(
        tuple(messages),
        tuple(tools),
        "required" if named_tool else tool_choice,  # type: ignore[arg-type]
        named_tool,
        template_kwargs=effort | body.get("chat_template_kwargs", {}),
        continue_final_message=body.get("continue_final_message", not body.get("add_generation_prompt")),
        add_generation_prompt=body.get("add_generation_prompt", True),
    )


def make_task(body: Json, prompts: tuple[Prompt, ...], **translated: Any) -> Generate:
    """`translated` holds what an API spells in its own way, under our names; None means absent."""
    values = body | {name: value for name, value in translated.items() if value is not None}
    stop = values.get("stop_sequences") or values.get("stop", ())
    values["stop"] = tuple(filter(None, [stop] if isinstance(stop, str) else stop))
    values["unset_sampling"] = frozenset(field.name for field in dataclasses.fields(Sampling)) - values.keys()
    seed = values.get("seed", values.get("random_seed"))
    values["seed"] = None if seed == -1 else seed  # as llama.cpp's clients ask for none
    values["top_k"] = max(values.get("top_k", 0), 0)
    spellings = ("thinking_budget_tokens", "reasoning_budget_tokens", "thinking_token_budget")
    thinking = body.get("thinking", {})
    # Some templates have no switch, and a budget of 0 works on those too.
    stated = 0 if thinking.get("type") == "disabled" else thinking.get("budget_tokens")
    budget = next((values[name] for name in spellings if name in values), stated)
    values["thinking_budget_tokens"] = 2**63 if budget == -1 else budget  # -1 lifts the model's default too
    if structured := values.get("structured_outputs"):
        if values.get("format"):
            raise RequestError("structured_outputs: the request has another answer format too.", "structured_outputs")
        values["format"] = structured
    limits = _from(Limits, values)
    if limits.max_tokens is not None and limits.min_tokens > limits.max_tokens:
        raise RequestError("min_tokens: must not be above max_tokens.", "min_tokens")
    return _from(Generate, values | {"prompts": prompts, "sampling": _from(Sampling, values), "limits": limits})


def _from(kind: type[T], values: Json) -> T:
    return kind(**{field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values})  # type: ignore[arg-type]
