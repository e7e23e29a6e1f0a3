"""Every real template is its own oracle: a turn that it renders must parse back to that turn."""

import json
import random
import re
from dataclasses import replace

import pytest
from hypothesis import Phase as Phases
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from tests.support.parsing import (
    ASK,
    ENDS,
    MARKER,
    TOKEN_SIZES,
    Turn,
    cut,
    offered,
    parse,
    real,
    said,
    shown,
)
from tests.support.peers import llama_source, real_template
from workers.errors import RequestError
from workers.messages import Chat, Message, Tool, ToolCall
from workers.text.dialects import type_name
from workers.text.parser import Expectation

NOT_FOR_CHAT = ("-tts", "translategemma")
ALL = sorted(path.stem for path in (llama_source() / "models/templates").glob("*.jinja"))
CHATS = [name for name in ALL if not any(part in name for part in NOT_FOR_CHAT)]
NATIVE = [name for name in CHATS if re.search(r"[.'\"]tool_calls\b", real_template(name))]
WEATHER = Tool("weather", parameters={"type": "object", "properties": {"city": {"type": "string"}}})


@pytest.mark.parametrize("name", sorted({*ALL} - {*CHATS}))
@pytest.mark.thorough
def test_a_template_that_is_not_for_chat_says_so(name):
    with pytest.raises(RequestError, match="chat template refused"):
        real(name).render(Chat((ASK,)))


@pytest.mark.parametrize("name", CHATS)
@pytest.mark.thorough
def test_a_template_is_read_natively_if_it_renders_calls_and_shows_a_whole_tool_exchange(name):
    template = real(name)
    assert template.dialect.name != "generic" or name not in NATIVE
    assert "weather" in shown(template, Chat((ASK,), (WEATHER,)))

    def exchange(*cities):
        calls = tuple(ToolCall(city[0], "weather", json.dumps({"city": city})) for city in cities)
        results = [Message("tool", f"{len(city)} degrees", tool_call_id=city[0]) for city in cities]
        return Message("assistant", tool_calls=calls), *results

    assert "Still there?" in shown(template, Chat((ASK, Message("assistant"), Message("user", "Still there?"))))
    nullable = replace(WEATHER, parameters={"type": "object", "properties": {"town": {"type": ["string", "null"]}}})
    assert "town" in shown(template, Chat((ASK,), (nullable,)))

    systems = Message("system", "Rule one."), Message("system", "Rule two.")
    later = (
        Message("assistant", "Mild."),
        Message("user", "Elsewhere?"),
        *exchange("Lisbon"),
        Message("user", "Thanks."),
    )
    prompt = shown(template, Chat((*systems, ASK, *exchange("Oslo", "Paris"), *later), (WEATHER,)))
    for words in (
        ["Rule one.", "Rule two."],
        ["Question?", "Oslo", "4 degrees", "5 degrees", "Mild.", "Elsewhere?", "Lisbon", "6 degrees", "Thanks."],
        ["Oslo", "Paris", "5 degrees"],
    ):
        assert re.findall("|".join(map(re.escape, words)), prompt) == words


RICH = {
    "type": "object",
    "properties": {
        "berth": {"$ref": "#/$defs/Berth"},
        "unit": {"anyOf": [{"type": "string", "enum": ["fathoms", "metres"]}, {"type": "null"}], "default": None},
        "description": {"type": "string", "description": "headline"},
        "type": {"allOf": [{"type": "integer", "maximum": 9173}], "description": "flavour"},
        "crew": {"type": "array", "items": {"$ref": "#/$defs/Sailor"}},
        "cargo": {"oneOf": [{"const": "timber"}, {"type": "object", "properties": {"tonnage": {"type": "number"}}}]},
    },
    "$defs": {
        "Berth": {"type": "object", "properties": {"quayside": {"type": "string", "pattern": "^wharf"}}},
        "Sailor": {"type": "object", "properties": {"bosun": {"$ref": "#/$defs/Sailor"}}},
    },
}


@pytest.mark.parametrize("name", CHATS)
def test_the_prompt_shows_the_whole_schema(name):
    prompt = shown(real(name), Chat((ASK,), (Tool("moor", "Ties up.", RICH),)))
    words = "quayside wharf fathoms metres headline flavour 9173 bosun timber tonnage"
    assert [word for word in words.split() if word not in prompt] == []


@pytest.mark.parametrize("name", ["openai-gpt-oss-120b", "google-gemma-4-31B-it"])
def test_a_schema_that_the_template_can_print_gets_no_note(name):
    members = {key: RICH["properties"][key] for key in ("berth", "unit")}
    schema = {"type": "object", "properties": members, "$defs": {"Berth": WEATHER.parameters}}
    prompt = shown(real(name), Chat((ASK,), (Tool("moor", "Ties up.", schema),)))
    assert "city" in prompt and "fathoms" in prompt and "JSON Schema" not in prompt


def history_of(roles):
    """`c` is a turn that calls, and each `t` answers the latest. Each message says its own number."""
    names = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}
    return tuple(
        Message(
            names[role],
            "" if role == "c" else f"said{index}.",
            tool_calls=(ToolCall(f"id{index}", "weather", json.dumps({"city": f"said{index}."})),) * (role == "c"),
            tool_call_id=f"id{roles.rfind('c', 0, index)}" * (role == "t"),
        )
        for index, role in enumerate(roles)
    )


@pytest.mark.parametrize("name", CHATS)
def test_no_history_is_refused_or_loses_a_message(name):
    chance = random.Random(0)
    drawn = ["".join(chance.choices(["s", "u", "a", "cu", "ct", "t"], k=chance.randint(1, 5))) for _ in range(20)]
    for roles in ["s", "a", "sa", "sct", "ut", "uas", "ucu", "uctu", "ucts", *drawn]:
        for tools in ((), (WEATHER,)):
            prompt = shown(real(name), Chat(history_of(roles), tools, continue_final_message=False))
            assert [i for i in range(len(roles)) if f"said{i}." not in prompt] == [], (roles, prompt[-600:])


@pytest.mark.parametrize("name", CHATS)
def test_a_later_system_message_stays_in_its_place(name):
    for roles in ("suasu", "suctscts", "uaus"):
        prompt = shown(real(name), Chat(history_of(roles), (WEATHER,)))
        order = [int(index) for index in re.findall(r"said(\d)", prompt) if index != "0"]
        assert order == list(range(1, len(roles))), roles


def turns_of(dialect):
    """Each marker is quoted with a word after it, which is all that tells it from markup in some syntaxes."""
    markers = sorted({*MARKER.findall(dialect.markup), "<think>", "</think>"} - {dialect.calls.quote})
    markers = [marker for marker in markers if not ENDS.match(marker)]
    awkward = st.sampled_from([*"\"'\\{}[],:<>&\n\t é茶🍵", "null", "123", "true", "\\n", "```", "\u2028"])
    quoted = st.sampled_from(markers).map("{} quoted".format)
    strings = st.lists(awkward | quoted | st.text(max_size=4), max_size=5).map("".join)
    keys = st.sampled_from(["city", "name", "arguments", "type", "snake_case", "kebab-case", "clé"])
    scalars = strings | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.booleans() | st.none()
    values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=4)
    calls = st.lists(st.dictionaries(keys, values, max_size=3), max_size=3)
    in_prose = (
        awkward
        if dialect.has_channels or dialect.framing.gap
        else awkward | st.sampled_from(["<think>", dialect.calls.opener + ", "])
    )
    prose = st.lists(in_prose, max_size=4).map("".join)
    return st.tuples(st.just("") | prose.map("Texted {}.".format), st.just("") | prose.map("Mused {}.".format), calls)


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.thorough
def test_rendered_turns_parse_back(name):
    template = real(name)

    @settings(max_examples=10, phases=[Phases.explicit, Phases.generate])
    @example(("Texted.", "Mused.", [{"city": " a\n", "clé": [{"name": None}, 1.5], "type": True}, {}]), [1])
    @example(("Texted.", "Mused.", []), [1])
    @given(turns_of(template.dialect), TOKEN_SIZES)
    def check(turn, sizes):
        text, reasoning, arguments = turn
        assume(text or arguments)
        if template.dialect.calls.between is None:
            arguments = arguments[:1]
        if template.dialect.calls.item:  # this template has no way to write null
            arguments = list(map(without_nulls, arguments))
        if template.dialect.name == "lfm":  # nor these to escape a string
            assume(not re.search(r"\\\\|[\"']\)", "".join(str(v) for each in arguments for v in each.values())))
        calls = [(f"tool_{index}.v-1", values) for index, values in enumerate(arguments)]
        tools = tuple(Tool(tool, "Does it.", schema_of(values)) for tool, values in calls) or (WEATHER,)
        sent = tuple(ToolCall(tool, tool, json.dumps(values)) for tool, values in calls)
        output, start = said(template, Message("assistant", text, reasoning, sent), tools)
        assume(not calls or calls[0][0] in output)  # Nemotron 2 makes a turn of its own of the text

        # A template may leave out a turn's text or its reasoning, or have room for text only as reasoning.
        text, reasoning = (part if part[:5] in output else "" for part in (text, reasoning))
        if calls and text and not template._can.text_beside_calls:
            text, reasoning = "", "\n\n".join(filter(None, [reasoning, text]))
        schemas = offered({tool.name: tool.parameters for tool in tools})
        parsed = parse(cut(output, sizes), Expectation(template.dialect, start.phase, start.after_marker, schemas))
        assert replace(parsed, text=parsed.text.lstrip(" ")) == Turn(text, reasoning, calls), output

    check()


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value if item is not None] if isinstance(value, list) else value


def schema_of(value):
    kind = type_name(value)
    members = {"properties": {key: schema_of(item) for key, item in value.items()}} if kind == "object" else {}
    members |= {"prefixItems": list(map(schema_of, value)), "items": {}} if kind == "array" else {}
    return {"type": kind, "description": "It."} | members
