"""Reshape a conversation, as clients send it, into one that a given template can render whole."""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby

from workers.messages import Json, Message, Tool, ToolCall
from workers.text.dialects import Calls, Dialect, dumps

# Stands for the tool listing's example, which is made of markers, until users' text has been guarded.
_EXAMPLE_CALL = "\ud800"
_RESULT = "<tool_response>\n{}\n</tool_response>"


@dataclass(frozen=True)
class Abilities:
    """What a template can render. The defaults ask for no reshaping."""

    system: bool = True
    system_at_any_turn: bool = True  # Mistral Nemo's shows it only beside a final user message
    later_system: bool = True
    assistant_first: bool = True  # clients that shorten a history may leave it so
    lone_results: bool = True  # the results of calls that are no longer there
    tool_list: bool = True
    calls: bool = True
    parallel_calls: bool = True
    tool_results: bool = True
    string_arguments: bool = False
    reasoning_as_block: bool = False
    text_beside_calls: bool = True  # if not, a calling turn's text joins its reasoning
    absent_fields: bool = True  # if not, a missing description or reasoning is spelt as empty
    only_turns: bool = False  # it may get nothing but a user and an assistant by turns
    no_tools: bool = True  # if not, it needs an empty list for none


def reshape(messages: Iterable[Message], tools: tuple[Tool, ...], dialect: Dialect, can: Abilities) -> list[Message]:
    turns = _with_native_ids([_separate_reasoning(message, dialect) for message in messages], dialect.calls)
    if can.tool_results and not can.lone_results:
        turns = _without_lone_results(turns)
    if not can.later_system:
        turns = _with_one_system(turns)
    if tools and not can.tool_list:
        listing = Message("system", _tool_listing(tools))
        turns = [_merged([turns[0], listing]), *turns[1:]] if turns[0].role == "system" else [listing, *turns]
    shows_system = can.system and (can.system_at_any_turn or turns[-1].role == "user")
    if turns[0].role == "system" and not shows_system:
        turns = alternate([replace(turns[0], role="user"), *turns[1:]])
    first = next((index for index, turn in enumerate(turns) if turn.role != "system"), 0)
    if turns[first].role in ("assistant", "tool") and not can.assistant_first:
        turns.insert(first, Message("user", "..."))
    if not can.text_beside_calls:
        turns = [_text_as_reasoning(turn) if turn.tool_calls else turn for turn in turns]
    if can.calls and not can.parallel_calls:
        turns = _one_call_a_turn(turns)
    return turns


def alternate(turns: list[Message]) -> list[Message]:
    """For templates that insist on user and assistant by turns, each with something to say."""
    result: list[Message] = []
    spoken = [turn for turn in turns if turn.role != "assistant" or turn.content or turn.tool_calls]
    for role, run in groupby(spoken or turns, lambda turn: turn.role):
        same, previous = list(run), result[-1].role if result else "system"
        if (previous, role) in (("system", "assistant"), ("system", "tool"), ("tool", "user")):
            result.append(Message("user" if previous == "system" else "assistant", "..."))
        result += same if role == "tool" or any(turn.tool_calls for turn in same[:-1]) else [_merged(same)]
    if all(turn.role == "system" for turn in result):
        result.append(Message("user"))
    return result


def for_template(turns: list[Message], dialect: Dialect, can: Abilities, guard: Callable[[Json], Json]) -> list[Json]:
    """Spell `turns` as Hugging Face's dictionaries. `guard` sees what users wrote, and not the markup we add."""
    spelt: list[Json] = []
    for is_result, run in groupby(turns, lambda turn: turn.role == "tool"):
        messages = [guard(_as_dictionary(turn, can)) for turn in run]
        if is_result and not can.tool_results:
            results = (_RESULT.format(message["content"]) for message in messages)
            messages = [{"role": "user", "content": "\n".join(results)}]
        for message in messages:
            if not can.calls and (calls := message.pop("tool_calls", None)):
                text = dialect.calls.write(
                    [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
                )
                message["content"] = "\n".join(filter(None, [message["content"], text]))
        spelt += messages
    if can.only_turns:
        plain = [Message("assistant" if each["role"] == "assistant" else "user", each["content"]) for each in spelt]
        spelt = [_as_dictionary(turn, can) for turn in alternate(plain)]
    if not can.tool_list and isinstance(first := spelt[0]["content"], str):
        example = dialect.calls.write([("tool_name", {"argument": "value"})])
        spelt[0]["content"] = first.replace(_EXAMPLE_CALL, example)
    return spelt


def tool_dictionary(tool: Tool, absent_fields: bool = True) -> Json:
    description = {"description": tool.description} if tool.description or not absent_fields else {}
    return {"type": "function", "function": {"name": tool.name, **description, "parameters": tool.parameters}}


def _as_dictionary(turn: Message, can: Abilities) -> Json:
    message: Json = {"role": turn.role, "content": turn.content}
    message |= {key: value for key, value in (("name", turn.name), ("tool_call_id", turn.tool_call_id)) if value}
    if turn.reasoning and can.reasoning_as_block and can.calls:
        message["content"] = [{"type": "thinking", "thinking": turn.reasoning}, {"type": "text", "text": turn.content}]
    elif turn.reasoning or (turn.role == "assistant" and not can.absent_fields):
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
    if turn.tool_calls:
        spell = dumps if can.string_arguments and can.calls else dict
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": spell(_arguments(call))}}
            for call in turn.tool_calls
        ]
    return message


def _arguments(call: ToolCall) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(call.arguments or "{}"), dict):
            dumps(value).encode()  # an escape may have spelt a lone surrogate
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


def _with_one_system(turns: list[Message]) -> list[Message]:
    """A later system message stays in its place, or each new one would change the whole prompt.

    It joins what the model was last told: as a turn of the user's own, it would make templates drop earlier reasoning.
    """
    result: list[Message] = []
    for role, run in groupby(turns, lambda turn: turn.role):
        same = list(run)
        if role != "system" or not result:
            result += [_merged(same)] if role == "system" else same
            continue
        note = Message("user", f"System message: {_merged(same).content}")
        result += [note] if result[-1].role == "assistant" else [_merged([result.pop(), note])]
    return result


def _without_lone_results(turns: list[Message]) -> list[Message]:
    result, called = [], set[str]()
    for turn in turns:
        called = called if turn.role == "tool" else {call.id for call in turn.tool_calls}
        is_lone = turn.role == "tool" and turn.tool_call_id not in called
        result.append(Message("user", _RESULT.format(turn.content)) if is_lone else turn)
    return result


def _separate_reasoning(turn: Message, dialect: Dialect) -> Message:
    markers = dialect.reasoning
    if turn.role == "assistant" and markers and not turn.reasoning and turn.content.lstrip().startswith(markers.open):
        reasoning, _, content = turn.content.lstrip().removeprefix(markers.open).partition(markers.close)
        turn = replace(turn, reasoning=reasoning.strip("\n"), content=content.lstrip("\n"))
    return turn


def _text_as_reasoning(turn: Message) -> Message:
    return replace(turn, reasoning="\n\n".join(filter(None, [turn.reasoning, turn.content])), content="")


def _with_native_ids(turns: list[Message], syntax: Calls) -> list[Message]:
    """Give calls distinct ids that the template accepts, and give results the id, name and order of their calls."""
    numbers: dict[str, int] = {}
    unanswered: defaultdict[str, deque[ToolCall]] = defaultdict(deque)

    def native(call: ToolCall) -> ToolCall:
        number = len(numbers)
        digest = hashlib.sha256(str(number).encode()).hexdigest()[:9]
        form = syntax.id_form.replace("DIGEST", digest).replace("ID", str(number)).replace("NAME", call.name)
        new_id = form or call.id
        while not new_id or new_id in numbers:
            new_id += f"_{number}"
        numbers[new_id] = number
        return replace(call, id=new_id)

    def answering(turn: Message) -> Message:
        calls = unanswered[turn.tool_call_id]
        call = calls.popleft() if calls else native(ToolCall(turn.tool_call_id, turn.name, ""))
        return replace(turn, tool_call_id=call.id, name=turn.name or call.name)

    result: list[Message] = []
    for is_result, run in groupby(turns, lambda turn: turn.role == "tool"):
        if is_result:  # most templates show no ids, so only its place ties a result to its call
            result += sorted(map(answering, run), key=lambda turn: numbers[turn.tool_call_id])
            continue
        for turn in run:
            calls = tuple(map(native, turn.tool_calls))
            for sent in turn.tool_calls:
                unanswered[sent.id].clear()
            for sent, call in zip(turn.tool_calls, calls, strict=True):
                unanswered[sent.id].append(call)
            result.append(replace(turn, tool_calls=calls))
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
    listing = "\n".join(dumps(tool_dictionary(tool)["function"]) for tool in tools)
    return (
        f"You can call these tools:\n{listing}\n\n"
        f"To call one, write the following, with its name and its arguments as JSON:\n{_EXAMPLE_CALL}\n"
        "The result comes in the next message. If no tool is needed, just answer."
    )
