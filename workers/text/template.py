"""Render a conversation through the model's own chat template."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from workers.errors import RequestError
from workers.messages import Chat, Json, Message, Tool, ToolCall
from workers.text import history
from workers.text.dialects import Dialect
from workers.text.history import Abilities
from workers.text.jinja import Program, watched_by
from workers.text.listing import Listing
from workers.text.parser import Phase
from workers.text.vocabulary import GUARD, Vocabulary
from workers.text.watch import IsClosed, Watch, never

RENDER_SECONDS = 20
_CONTINUE_HERE = GUARD[::-1]
_TEXT = {"type": "string", "description": "It."}
_ASK = Message("user", "Ask.")
_RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "chat_template")


@dataclass(frozen=True)
class Rendered:
    text: str  # guarded, for Vocabulary.encode
    phase: Phase
    after_marker: bool = False
    prefill: str = ""  # the answer's start, as the caller sent it


class ChatTemplate:
    def __init__(self, program: Program, dialect: Dialect, vocabulary: Vocabulary) -> None:
        self.dialect, self._program, self._vocabulary = dialect, program, vocabulary
        self._can = self._probe()
        self._listing = Listing(lambda tool: self._sample([_ASK], (tool,), self._can))

    def render(self, chat: Chat, defaults: Json | None = None, is_closed: IsClosed = never) -> Rendered:
        message = f"messages: this model's chat template takes more than {RENDER_SECONDS} s of CPU to render them."
        with watched_by(Watch(is_closed, RENDER_SECONDS, RequestError(f"{message} Send fewer.", "messages"))):
            return self._render_chat(chat, defaults)

    def _render_chat(self, chat: Chat, defaults: Json | None) -> Rendered:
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
        is_framed = self.dialect.has_channels or self.dialect.framing.opens
        marker = "" if opened.phase is Phase.REASONING else markers.lead + markers.open + "\n" * (not is_framed)
        text = opened.text + marker + self._vocabulary.guard(last.reasoning)
        if markers.close in written and not self.dialect.has_channels:
            return self._read_ending(f"{text}\n{markers.close}{written.partition(markers.close)[2]}")
        return Rendered(text, Phase.REASONING, after_marker=not last.reasoning)

    def _continue_answer(self, turns: list[Message], tools: tuple[Tool, ...], variables: Json) -> Rendered:
        marked = replace(turns[-1], content=f"{turns[-1].content}{_CONTINUE_HERE} ")
        text, found, after = self._render([*turns[:-1], marked], tools, variables).rpartition(_CONTINUE_HERE)
        if not found:
            raise RequestError("messages: this model's template leaves out a final assistant message.", "messages")
        text = text if after.startswith(" ") else text.rstrip()  # trim if the template does
        return Rendered(text, Phase.ANSWER, prefill=turns[-1].content)

    def _read_ending(self, text: str) -> Rendered:
        if markers := self.dialect.reasoning:
            if text.rstrip().endswith(markers.open):
                return Rendered(text, Phase.REASONING, after_marker=True)
            # Where the same tag closes every message, the user's included, it says nothing of the reasoning.
            is_shared = self.dialect.has_channels or markers.close in self.dialect.framing.closes
            ending = text.rstrip().removesuffix("".join(self.dialect.framing.opens[:1]))
            if ending.endswith(markers.close) and not is_shared:
                return Rendered(text, Phase.ANSWER, after_marker=True)
        return Rendered(text, Phase.OPENING)

    def _render(
        self, turns: list[Message], tools: tuple[Tool, ...], variables: Json, add_generation_prompt: bool = False
    ) -> str:
        variables = variables | {"add_generation_prompt": add_generation_prompt}
        for attempt, can in self._attempts(turns, tools):
            try:
                return self._run(attempt, tools, can, variables)
            except RequestError:
                raise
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
            yield (turns := history.reshape(history.alternate(turns), tools, self.dialect, can)), can
        yield turns, replace(can, calls=False, tool_results=False, only_turns=True)

    def _run(self, turns: list[Message], tools: tuple[Tool, ...], can: Abilities, variables: Json) -> str:
        shown = tuple(map(self._listing.shown, tools * can.tool_list))
        return self._program.render(*self._arguments(turns, shown, can, variables))

    def _sample(self, turns: list[Message], tools: tuple[Tool, ...], can: Abilities) -> str:
        return self._program.sample(*self._arguments(turns, tools, can, {"add_generation_prompt": False}))

    def _arguments(
        self, turns: list[Message], tools: tuple[Tool, ...], can: Abilities, variables: Json
    ) -> tuple[list[Json], Json]:
        guard = self._vocabulary.guard
        listed = guard([history.tool_dictionary(tool, can.absent_fields) for tool in tools if can.tool_list])
        messages = history.for_template(turns, self.dialect, can, guard)
        return messages, variables | {"tools": listed or (None if can.no_tools else [])}

    def _probe(self) -> Abilities:
        """Learn what the template can do by rendering samples and looking for their words in the result."""
        tool = Tool("listed_tool", "Does it.", {"type": "object", "properties": {"key": _TEXT}, "required": ["key"]})
        first, second = (ToolCall(f"callid00{i}", f"called_{i}", '{"key": "argued"}') for i in (1, 2))
        ask, answer = _ASK, Message("assistant", "Answer.")

        def rendered(turns: list[Message], can: Abilities, tools: bool = True) -> str:
            return self._sample(turns, (tool,) * tools, can)

        def shows(turns: list[Message], *words: str, can: Abilities, tools: bool = True) -> bool:
            text = rendered(turns, can, tools)
            return all(word in text for word in words) and '\\"argued' not in text

        def round_trip(*calls: ToolCall, turn: Message = answer) -> list[Message]:
            results = [Message("tool", "resulted", tool_call_id=call.id, name=call.name) for call in calls]
            return [ask, replace(turn, tool_calls=calls), *results]

        can = Abilities(no_tools=bool(rendered([ask], Abilities(), tools=False)))
        can = replace(can, absent_fields=bool(rendered([ask, answer, ask], can)))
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
            and all(
                "belated" in rendered([system, ask, answer, later, ask], can, tools).partition(answer.content)[2]
                for tools in (False, knows_syntax)
            ),
            assistant_first=shows([replace(answer, tool_calls=(first,)), ask], first.name, can=can) or not can.calls,
            lone_results=shows([ask, round_trip(first)[-1]], "resulted", can=can),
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
