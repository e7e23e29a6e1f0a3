"""Reshape a conversation, as clients send it, into one that a given template can render whole."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby

from workers.messages import Json, Message, Tool, ToolCall
from workers.text.dialects import Calls, Dialect

# Stands for the tool listing's example, which is made of markers, until users' text has been guarded.
_EXAMPLE_CALL = "\ud800"


@dataclass(frozen=True)
class Abilities:
    """What a template can render. The defaults ask for no reshaping."""

    system: bool = True
    later_system: bool = True
    tool_list: bool = True
    calls: bool = True
    parallel_calls: bool = True
    tool_results: bool = True
    string_arguments: bool = False
    reasoning_as_block: bool = False


def reshape(messages: Iterable[Message], tools: tuple[Tool, ...], dialect: Dialect, can: Abilities) -> list[Message]:
    turns = _with_native_ids([_separate_reasoning(message, dialect) for message in messages], dialect.calls)
    if not can.later_system:
        systems = [turn for turn in turns if turn.role == "system"]
        turns = [_merged(systems)] * bool(systems) + [turn for turn in turns if turn.role != "system"]
    if tools and not can.tool_list:
        listing = Message("system", _tool_listing(tools))
        turns = [_merged([turns[0], listing]), *turns[1:]] if turns[0].role == "system" else [listing, *turns]
    if not can.system and turns[0].role == "system":
        turns = alternate([replace(turns[0], role="user"), *turns[1:]])
    if can.calls and not can.parallel_calls:
        turns = _one_call_a_turn(turns)
    return turns


def alternate(turns: list[Message]) -> list[Message]:
    """For templates that insist on user and assistant by turns."""
    result: list[Message] = []
    for role, run in groupby(turns, lambda turn: turn.role):
        same, previous = list(run), result[-1].role if result else "system"
        if (previous, role) in (("system", "assistant"), ("tool", "user")):
            result.append(Message("user" if role == "assistant" else "assistant", "..."))
        result += same if role == "tool" else [_merged(same)]
    return result


def for_template(turns: list[Message], dialect: Dialect, can: Abilities, guard: Callable[[Json], Json]) -> list[Json]:
    """Spell `turns` as Hugging Face's dictionaries. `guard` sees what users wrote, and not the markup we add."""
    spelt: list[Json] = []
    for is_result, run in groupby(turns, lambda turn: turn.role == "tool"):
        messages = [guard(_as_dictionary(turn, can)) for turn in run]
        if is_result and not can.tool_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in messages)
            messages = [{"role": "user", "content": "\n".join(results)}]
        for message in messages:
            if not can.calls and (calls := message.pop("tool_calls", None)):
                functions = [call["function"] for call in calls]
                text = dialect.calls.write([(f["name"], _dumps(f["arguments"])) for f in functions])
                message["content"] = "\n".join(filter(None, [message["content"], text]))
        spelt += messages
    if not can.tool_list and isinstance(first := spelt[0]["content"], str):
        example = dialect.calls.write([("tool_name", '{"argument": "value"}')])
        spelt[0]["content"] = first.replace(_EXAMPLE_CALL, example)
    return spelt


def tool_dictionary(tool: Tool, always_described: bool = False) -> Json:
    description = {"description": tool.description} if tool.description or always_described else {}
    return {"type": "function", "function": {"name": tool.name, **description, "parameters": tool.parameters}}


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_dictionary(turn: Message, can: Abilities) -> Json:
    message: Json = {"role": turn.role, "content": turn.content}
    message |= {key: value for key, value in (("name", turn.name), ("tool_call_id", turn.tool_call_id)) if value}
    if turn.reasoning and can.reasoning_as_block:
        message["content"] = [{"type": "thinking", "thinking": turn.reasoning}, {"type": "text", "text": turn.content}]
    elif turn.reasoning:
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
    if turn.tool_calls:
        spell = _dumps if can.string_arguments else dict
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": spell(_arguments(call))}}
            for call in turn.tool_calls
        ]
    return message


def _arguments(call: ToolCall) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(call.arguments or "{}"), dict):
            _dumps(value).encode()  # an escape may have spelt a lone surrogate
            return value
    return {"arguments": call.arguments}  # a cut-off call, sent back as it was received


def _merged(turns: list[Message]) -> Message:
    if len(turns) <= 1:
        return turns[0] if turns else Message("system")
    return replace(
        turns[0],
        content="\n\n".join(turn.content for turn in turns if turn.content),
        reasoning="\n\n".join(turn.reasoning for turn in turns if turn.reasoning),
        tool_calls=tuple(call for turn in turns for call in turn.tool_calls),
    )


def _separate_reasoning(turn: Message, dialect: Dialect) -> Message:
    markers = dialect.reasoning
    if turn.role == "assistant" and markers and not turn.reasoning and turn.content.lstrip().startswith(markers.open):
        reasoning, _, content = turn.content.lstrip().removeprefix(markers.open).partition(markers.close)
        turn = replace(turn, reasoning=reasoning.strip("\n"), content=content.lstrip("\n"))
    if dialect.has_channels and turn.tool_calls and turn.reasoning and turn.content:  # its template takes only one
        turn = replace(turn, reasoning=f"{turn.reasoning}\n\n{turn.content}", content="")
    return turn


def _with_native_ids(turns: list[Message], syntax: Calls) -> list[Message]:
    """Give calls ids that the template accepts, and give each result the id and name of its call."""
    known: dict[str, ToolCall] = {}
    count = 0

    def native(call: ToolCall) -> ToolCall:
        nonlocal count
        digest = hashlib.sha256(call.id.encode()).hexdigest()[:9]
        form = syntax.id_form.replace("DIGEST", digest).replace("ID", str(count)).replace("NAME", call.name)
        known[call.id] = replace(call, id=form or call.id)
        count += 1
        return known[call.id]

    result = []
    for turn in turns:
        if turn.role == "tool":
            call = known.get(turn.tool_call_id) or native(ToolCall(turn.tool_call_id, turn.name, ""))
            turn = replace(turn, tool_call_id=call.id, name=turn.name or call.name)
        result.append(replace(turn, tool_calls=tuple(map(native, turn.tool_calls))) if turn.tool_calls else turn)
    return result


def _one_call_a_turn(turns: list[Message]) -> list[Message]:
    result: list[Message] = []
    unsent: dict[str, ToolCall] = {}
    for turn in turns:
        if turn.role != "tool":
            result += [Message("assistant", tool_calls=(call,)) for call in unsent.values()]
            unsent = {call.id: call for call in turn.tool_calls[1:]}
        elif call := unsent.pop(turn.tool_call_id, None):
            result.append(Message("assistant", tool_calls=(call,)))
        result.append(replace(turn, tool_calls=turn.tool_calls[:1]))
    return result + [Message("assistant", tool_calls=(call,)) for call in unsent.values()]


def _tool_listing(tools: tuple[Tool, ...]) -> str:
    listing = "\n".join(_dumps(tool_dictionary(tool)["function"]) for tool in tools)
    return (
        f"You can call these tools:\n{listing}\n\n"
        f"To call one, write the following, with its name and its arguments as JSON:\n{_EXAMPLE_CALL}\n"
        "The result comes in the next message. If no tool is needed, just answer."
    )
