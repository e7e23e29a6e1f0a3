"""Every real template is its own oracle: a turn that it renders must parse back to that turn."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from tests.support.harness import ROOT
from tests.support.parsing import MARKER, TOKEN_SIZES, Turn, cut, parse, real, shown
from tests.support.peers import llama_source
from workers.errors import RequestError
from workers.messages import Chat, Message, Tool, ToolCall
from workers.text import schemas
from workers.text.dialects import DIALECTS, GEMMA_QUOTE
from workers.text.parser import Expectation, Phase

_PAGE = (ROOT / "docs/models-and-dialects.md").read_text().partition("| Dialect | Templates |")[2].partition("\n\n")[0]
LISTED = {name: row for row, names in re.findall(r"\| `(.+?)` \| (.+) \|", _PAGE) for name in names.split(", ")}
NATIVE = [name for name, row in LISTED.items() if row not in ("generic", "fails")]
ASK = Message("user", "Question?")
WEATHER = Tool("weather", parameters={"type": "object", "properties": {"city": {"type": "string"}}})


def test_the_docs_list_every_template_and_every_dialect():
    assert set(LISTED) == {path.stem for path in (llama_source() / "models/templates").glob("*.jinja")}
    assert set(LISTED.values()) == {*DIALECTS, "fails"}


@pytest.mark.parametrize("name", LISTED)
def test_a_template_has_its_listed_dialect_and_shows_a_whole_tool_exchange(name):
    template = real(name)
    if LISTED[name] == "fails":
        with pytest.raises(RequestError, match="chat template refused"):
            template.render(Chat((ASK,)))
        return
    assert template.dialect.name == LISTED[name]
    listing = shown(template, Chat((ASK,), (WEATHER,)))
    assert "weather" in listing
    assert ("You can call these tools" in listing) or name in NATIVE

    def exchange(*cities):
        calls = tuple(ToolCall(city, "weather", json.dumps({"city": city})) for city in cities)
        results = [Message("tool", f"{len(city)} degrees", tool_call_id=city) for city in cities]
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


def said(template, message, tools):
    """What a model would generate to make `message`, and the state in which its reply starts."""
    switch = {"enable_thinking": bool(message.reasoning)}
    asking = Chat((ASK,), tools, template_kwargs=switch)

    def after_question(*messages, **options):
        return shown(template, replace(asking, messages=(ASK, *messages), **options)).rpartition(ASK.content)[2]

    def finished(message):
        return after_question(message, continue_final_message=False, add_generation_prompt=False)

    prompt, text, start = after_question(), finished(message), template.render(asking)
    if not text.startswith(prompt):  # history spells the reasoning block otherwise, so the reply takes all of it
        markers = template.dialect.reasoning
        prompt = re.sub(rf"(\s|{re.escape(markers.open)}|{re.escape(markers.close)})*$", "", prompt)
        start = replace(start, phase=Phase.OPENING, after_marker=True)
    assert text.startswith(prompt)
    ends = [finished(Message("assistant", "Answer.")).partition("Answer.")[2], template.dialect.calls.end_of_turn]
    text = text.removeprefix(prompt)
    for end in filter(None, map(str.strip, ends)):
        text = text.rstrip().removesuffix(end)
    return text.rstrip(), start


def turns_of(dialect):
    """Each marker is quoted with a word after it, which is all that tells it from markup in some syntaxes."""
    markers = sorted({*MARKER.findall(dialect.markup), "<think>", "</think>"} - {GEMMA_QUOTE})
    awkward = st.sampled_from([*"\"'\\{}[],:<>&\n\t é茶🍵", "null", "123", "true", "\\n", "```", "\u2028"])
    quoted = st.sampled_from(markers).map("{} quoted".format)
    strings = st.lists(awkward | quoted | st.text(max_size=4), max_size=5).map("".join)
    keys = st.sampled_from(["city", "name", "arguments", "type", "snake_case", "kebab-case", "clé"])
    scalars = strings | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.booleans() | st.none()
    values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=4)
    calls = st.lists(st.dictionaries(keys, values, max_size=3), max_size=3)
    in_prose = awkward if dialect.has_channels else awkward | st.sampled_from(["<think>", dialect.calls.opener + ", "])
    prose = st.lists(in_prose, max_size=4).map("".join)
    return st.tuples(st.just("") | prose.map("Texted {}.".format), st.just("") | prose.map("Mused {}.".format), calls)


@pytest.mark.parametrize("name", NATIVE)
def test_rendered_turns_parse_back(name):
    template = real(name)

    @settings(max_examples=20)
    @example(("Texted.", "Mused.", [{"city": " a\n", "clé": [{"name": None}, 1.5], "type": True}, {}]), [1])
    @example(("Texted.", "Mused.", []), [1])
    @given(turns_of(template.dialect), TOKEN_SIZES)
    def check(turn, sizes):
        text, reasoning, arguments = turn
        assume(text or arguments)
        if template.dialect.calls.between is None:
            arguments = arguments[:1]
        calls = [(f"tool_{index}.v-1", values) for index, values in enumerate(arguments)]
        tools = tuple(Tool(tool, "Does it.", schema_of(values)) for tool, values in calls) or (WEATHER,)
        sent = tuple(ToolCall(tool, tool, json.dumps(values)) for tool, values in calls)
        output, start = said(template, Message("assistant", text, reasoning, sent), tools)

        # A template may leave out a turn's text or its reasoning, or have room for text only as reasoning.
        text, reasoning = (part if part[:5] in output else "" for part in (text, reasoning))
        if calls and template.dialect.name in ("gemma4", "gpt-oss"):
            text, reasoning = "", "\n\n".join(filter(None, [reasoning, text]))
        offered = {tool.name: tool.parameters for tool in tools}
        parsed = parse(cut(output, sizes), Expectation(template.dialect, start.phase, start.after_marker, offered))
        assert replace(parsed, text=parsed.text.lstrip(" ")) == Turn(text, reasoning, calls), output

    check()


def schema_of(value):
    (kind,) = schemas.types({}, {"const": value})
    members = {"properties": {key: schema_of(item) for key, item in value.items()}} if kind == "object" else {}
    return {"type": kind, "description": "It."} | members
