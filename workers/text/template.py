"""Render a conversation through the model's own chat template, as Hugging Face's library does."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from workers.errors import RequestError
from workers.messages import Chat, Json, Message, Tool, ToolCall
from workers.text import history
from workers.text.dialects import Dialect
from workers.text.history import Abilities
from workers.text.parser import Phase
from workers.text.vocabulary import GUARD, Vocabulary

_CONTINUE_HERE = GUARD[::-1]
_RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "chat_template")


class _GenerationTag(Extension):
    """{% generation %} marks text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


# Not the immutable sandbox: Kimi's templates append to lists, and all they can reach is one request's copy.
_ENVIRONMENT = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals |= {"raise_exception": _raise_exception, "strftime_now": lambda form: f"{datetime.now():{form}}"}


@dataclass(frozen=True)
class Rendered:
    text: str  # guarded, for Vocabulary.encode
    phase: Phase
    after_marker: bool = False


class ChatTemplate:
    def __init__(self, source: str, dialect: Dialect, vocabulary: Vocabulary, tool_source: str = "") -> None:
        """`tool_source` is the separate template that some models have for requests with tools."""
        self.dialect, self._vocabulary = dialect, vocabulary
        self._plain = _ENVIRONMENT.from_string(source)
        self._with_tools = _ENVIRONMENT.from_string(tool_source) if tool_source else self._plain
        self._can = self._probe()

    def render(self, chat: Chat, defaults: Json | None = None) -> Rendered:
        if reserved := [name for name in _RESERVED if name in chat.template_kwargs]:
            raise RequestError(f"chat_template_kwargs cannot set {reserved[0]}.", "chat_template_kwargs")
        variables = self._vocabulary.guard(_with_thinking_switch(defaults or {}))
        variables |= self._vocabulary.guard(_with_thinking_switch(chat.template_kwargs))
        tools = () if chat.tool_choice == "none" else chat.tools
        turns = history.reshape(chat.messages, tools, self.dialect, self._can)
        last = turns[-1]
        if last.role != "assistant" or last.tool_calls or not chat.continue_final_message:
            return self._read_ending(self._render(turns, tools, variables, chat.add_generation_prompt))
        if last.content:
            return self._continue_answer(turns, tools, variables)
        markers, written = self.dialect.reasoning, chat.messages[-1].content.lstrip()
        if not markers or not (last.reasoning or written.startswith(markers.open)):
            return self._read_ending(self._render(turns[:-1], tools, variables, add_generation_prompt=True))
        variables |= _with_thinking_switch({"enable_thinking": True})
        opened = self._read_ending(self._render(turns[:-1], tools, variables, add_generation_prompt=True))
        marker = "" if opened.phase is Phase.REASONING else markers.open + "\n" * (not self.dialect.has_channels)
        text = opened.text + marker + self._vocabulary.guard(last.reasoning)
        if markers.close in written and not self.dialect.has_channels:
            return self._read_ending(f"{text}\n{markers.close}{written.partition(markers.close)[2]}")
        return Rendered(text, Phase.REASONING, after_marker=not last.reasoning)

    def _continue_answer(self, turns: list[Message], tools: tuple[Tool, ...], variables: Json) -> Rendered:
        marked = replace(turns[-1], content=f"{turns[-1].content}{_CONTINUE_HERE} ")
        text, found, after = self._render([*turns[:-1], marked], tools, variables).rpartition(_CONTINUE_HERE)
        if not found:
            raise RequestError("messages: this model's template leaves out a final assistant message.", "messages")
        return Rendered(text if after.startswith(" ") else text.rstrip(), Phase.ANSWER)  # trim if the template does

    def _read_ending(self, text: str) -> Rendered:
        if markers := self.dialect.reasoning:
            if text.rstrip().endswith(markers.open):
                return Rendered(text, Phase.REASONING, after_marker=True)
            if text.rstrip().endswith(markers.close) and not self.dialect.has_channels:
                return Rendered(text, Phase.ANSWER, after_marker=True)
        return Rendered(text, Phase.OPENING)

    def _render(
        self, turns: list[Message], tools: tuple[Tool, ...], variables: Json, add_generation_prompt: bool = False
    ) -> str:
        variables = variables | {"add_generation_prompt": add_generation_prompt}
        for attempt, can in self._attempts(turns, tools):
            try:
                return self._run(attempt, tools, can, variables)
            except Exception as error:  # a template is a program, and can fail in any way
                reason = str(error).replace(GUARD, "")[:300]
        raise RequestError(f"messages: the model's chat template refused them: {reason}", "messages")

    def _attempts(self, turns: list[Message], tools: tuple[Tool, ...]) -> Iterator[tuple[list[Message], Abilities]]:
        """The conversation as it is, then in forms that ask ever less of the template."""
        yield turns, self._can
        can = replace(self._can, absent_fields=False)
        yield history.alternate(turns), can
        if tools and can.tool_list:  # some cannot print every schema
            can = replace(can, tool_list=False)
            yield history.reshape(history.alternate(turns), tools, self.dialect, can), can

    def _run(self, turns: list[Message], tools: tuple[Tool, ...], can: Abilities, variables: Json) -> str:
        guard, table = self._vocabulary.guard, self._vocabulary.table
        listed = guard([history.tool_dictionary(tool, can.absent_fields) for tool in tools if can.tool_list])
        return (self._with_tools if listed else self._plain).render(
            {"documents": None, **variables},
            messages=history.for_template(turns, self.dialect, can, guard),
            tools=listed or (None if can.no_tools else []),
            bos_token=table.text(table.bos),
            eos_token=table.text(table.eos),
        )

    def _probe(self) -> Abilities:
        """Learn what the template can do by rendering samples and looking for their words in the result."""
        tool = Tool("listed_tool", "Does it.", {"type": "object", "properties": {"key": {"type": "string"}}})
        first, second = (ToolCall(f"callid00{i}", f"called_{i}", '{"key": "argued"}') for i in (1, 2))
        ask, answer = Message("user", "Ask."), Message("assistant", "Answer.")

        def rendered(turns: list[Message], can: Abilities, tools: bool = True) -> str:
            try:
                return self._run(turns, (tool,) * tools, can, {"add_generation_prompt": False})
            except Exception:
                return ""

        def shows(turns: list[Message], *words: str, can: Abilities, tools: bool = True) -> bool:
            text = rendered(turns, can, tools)
            return all(word in text for word in words) and '\\"argued' not in text

        def round_trip(*calls: ToolCall, turn: Message = answer) -> list[Message]:
            results = [Message("tool", "resulted", tool_call_id=call.id, name=call.name) for call in calls]
            return [ask, replace(turn, tool_calls=calls), *results]

        can = Abilities(no_tools=bool(rendered([ask], Abilities(), tools=False)))
        system, later = Message("system", "systemic"), Message("system", "belated")
        thought = replace(answer, reasoning="pondered")
        as_block, as_string = replace(can, reasoning_as_block=True), replace(can, string_arguments=True)
        knows_syntax = self.dialect.name != "generic"
        as_object = shows(round_trip(first), first.name, "argued", can=can)
        if knows_syntax and not as_object and shows(round_trip(first), first.name, "argued", can=as_string):
            can = as_string
        # Some templates refuse text beside reasoning and a call, or put it after the call and end the turn there.
        _, called, after_call = rendered(round_trip(first, turn=thought), can).partition(first.name)
        text_trails = answer.content in after_call
        keeps_thought = shows(round_trip(first, turn=replace(thought, content="")), "pondered", can=can)
        writes_calls = (as_object or can.string_arguments) and (keeps_thought or not text_trails)
        can = replace(can, calls=knows_syntax and writes_calls)
        blocks = rendered([ask, thought], as_block)
        return replace(
            can,
            system=shows([system, ask], "systemic", can=can, tools=False),
            system_at_any_turn=not rendered([system, ask, answer], can, tools=False)
            or shows([system, ask, answer], "systemic", can=can, tools=False),
            later_system=shows([system, later, ask], "systemic", "belated", can=can, tools=False)
            and shows([system, ask, answer, later, ask], "belated", can=can, tools=False),
            tool_list=knows_syntax and shows([ask], tool.name, can=can),
            parallel_calls=shows(round_trip(first, second), first.name, second.name, can=can),
            tool_results=knows_syntax and shows(round_trip(first), "resulted", can=can),
            text_beside_calls=not can.calls or (bool(called) and not text_trails),
            reasoning_as_block=not shows([ask, thought], "pondered", can=can)
            and "pondered" in blocks
            and not re.search("[\"']thinking[\"']", blocks),  # the list itself, printed
        )


def _with_thinking_switch(variables: Json) -> Json:
    """Most templates know no `reasoning_effort`, only a switch under one of two names."""
    effort = variables.get("reasoning_effort")
    switch = variables.get("enable_thinking", variables.get("thinking", effort and effort != "none"))
    return variables if switch is None else {"enable_thinking": switch, "thinking": switch} | variables
