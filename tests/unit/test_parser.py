"""Models stray from their templates. The parser reads what is plainly meant, and returns the rest as text."""

import json

import pytest

from tests.support.parsing import Turn, named, offered, parse, real, said
from workers.messages import Kind, Message, Tool, ToolCall
from workers.text.parser import Expectation, Parser, Phase
from workers.text.presets import CALLS

TYPES = {"city": "string", "days": "integer", "tags": "array", "hot": "boolean", "note": ["string", "null"]}
TOOLS = offered({"weather": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}, "clock": {}})
OSLO, CLOCK = ("weather", {"city": "Oslo"}), ("clock", {})
ENVELOPE = '{"name": "weather", "arguments": {"city": "Oslo"}}'
HERMES = f"<tool_call>\n{ENVELOPE}\n</tool_call>"
XML_CITY = "<function=weather>\n<parameter=city>\nOslo\n"
DSML_CITY = '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n<｜DSML｜parameter name="city" string="true">Oslo'
QUOTE = '<|"|>'


def read(dialect, text, by_model=True, **expected):
    expectation = Expectation(named(dialect), **{"phase": Phase.OPENING, "tools": TOOLS} | expected)
    turn = parse([text], expectation, by_model)
    assert parse(text, expectation, by_model) == turn
    return turn


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("hermes", '<tool_call>{"name":"weather","arguments":{"city":"Oslo"}}</tool_call>'),
        (
            "hermes",
            '\n<tool_call> \n{\n  "name" : "weather",\n  "arguments": {\n "city": "Oslo"\n }\n}\n\n</tool_call>\n',
        ),
        ("hermes", f"<tool_call>\n{ENVELOPE}"),
        ("hermes", f"<tool_call>\n{ENVELOPE[:-1]}\n</tool_call>"),
        ("hermes", f"<tool_call>\n{ENVELOPE[:-2]}\n</tool_call>"),
        ("hermes", f"<tool_call>\n{ENVELOPE}}}\n</tool_call>"),
        ("hermes", f"<tool_call>\n```json\n{ENVELOPE}\n```\n</tool_call>"),
        ("hermes", f"<tool_call>[{ENVELOPE}]</tool_call>"),
        ("hermes", f"{HERMES}\n</tool_call>"),
        ("hermes", "<tool_call>{'name': 'weather', 'arguments': {'city': 'Oslo',}}</tool_call>"),
        ("hermes", '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>'),
        ("hermes", '<tool_call>{"type": "function", "name": "weather", "parameters": {city: "Oslo"}}</tool_call>'),
        ("qwen-xml", f"{XML_CITY}</parameter>\n</function>\n</tool_call>"),
        ("qwen-xml", f"<tool_call>\n{XML_CITY}</function>\n</tool_call>"),
        ("qwen-xml", f"<tool_call>\n{XML_CITY}</function>"),
        ("qwen-xml", f"<tool_call>\n{XML_CITY}</parameter>"),
        ("qwen-xml", "<tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>"),
        ("qwen-xml", HERMES),
        ("hermes", ENVELOPE),
        ("hermes", f"```json\n{ENVELOPE}\n```\n"),
        ("hermes", f"```xml\n{HERMES}\n```"),
        ("qwen-xml", f"[{ENVELOPE}]"),
        ("gemma4", '{"arguments": {"city": "Oslo"}, "name": "weather"}'),
        ("glm", f'{{"type": "function", "function": {ENVELOPE}}}'),
        ("gpt-oss", f"<|channel|>final<|message|>{ENVELOPE}"),
        ("hermes", f"<tool_call>\n{ENVELOPE}\n</tool>"),
        ("hermes", f"<tool_call>\n{ENVELOPE}\n</tool_call"),
        ("qwen-xml", f"<tool_call>\n{XML_CITY}</param>\n</func>\n</tool_calls>"),
        ("qwen-xml", f"<tool_call>\n</tool_call>\n<tool_call>\n{XML_CITY}</parameter>\n</function>\n</tool_call>"),
        ("deepseek-v4", f"{DSML_CITY}</｜DSML｜parameter>\n</｜DSML｜inv>\n</｜DSML｜tool_calls>"),
        ("deepseek-v4", f"{DSML_CITY}</｜DSML｜param>\n</invoke>\n</｜DSML｜tool>"),
        ("qwen-xml", f"<tool_call>\n{XML_CITY}</parameter>\n</parameter>\n</function>\n</tool_call>"),
        ("qwen-xml", f"<tool_call>\n{XML_CITY}</parameter>\n</param>\n</function>\n</tool_call>"),
        ("deepseek-v4", f"{DSML_CITY}</｜DSML｜parameter></｜DSML｜parameter>\n</｜DSML｜invoke>"),
        ("lfm", "[weather(city='Oslo')]"),
        ("lfm", '<|tool_call_start|>weather( city = "Oslo", )<|tool_call_end|>'),
        ("glm", "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</tool_call>"),
        ("glm", '<tool_call>weather\n{"city": "Oslo"}\n</tool_call>'),
        ("gemma4", f"<|tool_call>call:weather{{city:Oslo{QUOTE}}}<tool_call|>"),
        ("gemma4", '<|tool_call>call:weather{city: "Oslo"}<tool_call|>'),
        ("gemma4", "<|tool_call>call:weather{city:Oslo}"),
        ("gpt-oss", '<|channel|>analysis to=functions.weather<|message|>{"city":"Oslo"}'),
        ("gpt-oss", ' to=functions.weather<|channel|>commentary json<|message|>{"city":"Oslo"}'),
        ("gpt-oss", '<|channel|>commentary to=functions.weather<|channel|>commentary<|message|>{"city":"Oslo"}'),
        ("gpt-oss", '<|channel|>commentary to=functions.weather <|constrain|>json{"city":"Oslo"}'),
        ("llama3", f"<|python_tag|>{ENVELOPE}"),
        ("llama3", ENVELOPE + "}"),
        ("llama3", '<function=weather>{"city": "Oslo"}</function>'),
        ("mistral", '[TOOL_CALLS]weather{"city": "Oslo"}'),
        ("mistral", f"[TOOL_CALLS] [{ENVELOPE}]"),
        ("deepseek-v3.1", '<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city": "Oslo"}<｜tool▁call▁end｜>'),
        ("kimi-k2", '<|tool_call_begin|> weather:0 <|tool_call_argument_begin|> {"city": "Oslo"} <|tool_call_end|>'),
    ],
)
def test_a_stray_call_is_read_as_meant(dialect, text):
    assert read(dialect, text) == Turn(calls=[OSLO])


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("hermes", f"{ENVELOPE} is how a call looks."),
        ("hermes", f"Like this:\n```json\n{ENVELOPE}\n```"),
        ("hermes", ENVELOPE.replace("weather", "unknown")),
        ("hermes", '{"name": "weather"}'),
        ("hermes", '{"name": "weather", "arguments": {"city": "Os'),
        ("hermes", "It ends with `</tool_call>`"),
        ("qwen-xml", "<function>\n  <parameter>1</parameter>\n</function>\n"),
        ("hermes", "Calls start with <tool_call> and end with </tool_call>."),
        ("hermes", "It ends with <tool_call>"),
        ("hermes", "Close it with </tool_call> at the end."),
        ("hermes", "Close it with </tool_call>\nand send it."),
        ("hermes", "</tool_call> closes it, and\n</tool_call> again is one too many."),
        ("hermes", "Wrap it in <tool_call></tool_call> tags."),
        ("hermes", "Empty:\n```\n<tool_call>\n</tool_call>\n```"),
        ("hermes", "```xml\n<tool_call>\n</tool_call>\n```"),
        ("qwen-xml", "You forgot the closing </function> tag."),
        ("qwen-xml", "Add this:\n```xml\n  </parameter>\n</function>\n```"),
        ("qwen-xml", "```xml\n</parameter>\n</function>\n```"),
        ("qwen-xml", "1. Add:\n   ````md\n   ```\n   </function>\n   ````\n~~~\n</function>"),
        ("hermes", '<tool_call>{"arguments": {"city": "never named'),
        ("hermes", '<tool_call>{"arguments": {"city": "' + "long " * 300 + '"}} but never named'),
        ("hermes", "Models write <think> first and </think> later."),
        ("hermes", "  indented, and a < b <\n\n"),
        ("qwen-xml", "<function=unknown>\n</function>"),
        ("qwen-xml", "Write <function=weather> to call it."),
        ("glm", "Use <tool_call>...</tool_call>, or <tool_call> tags <b>here</b>, or <tool_call> alone"),
        ("llama3", '{"name": "Alice", "parameters": {"age": 3}}'),
        ("llama3", '{"name": "weather", "kind": "a plain record"}'),
        ("mistral", "[TOOL_CALLS] marks a call"),
        ("gpt-oss", "assistant to=me, with no header at all"),
    ],
)
def test_what_is_no_call_comes_back_unchanged(dialect, text):
    assert read(dialect, text) == Turn(text)


@pytest.mark.parametrize(
    ("dialect", "text", "turn"),
    [
        ("hermes", f"Before.\n{HERMES}\nAfter.", Turn("Before.\nAfter.", calls=[OSLO])),
        ("hermes", f'<tool_call>{ENVELOPE}\n<tool_call>{{"name": "clock"}}', Turn(calls=[OSLO, CLOCK])),
        ("hermes", f'<tool_call>[{ENVELOPE}, {{"name": "clock"}}]</tool_call>', Turn(calls=[OSLO, CLOCK])),
        ("hermes", '<tool_call>{"name": "wether", "arguments": null}</tool_call>', Turn(calls=[("wether", {})])),
        ("hermes", '<tool_call>{"name": "clock", "arguments": "now"}', Turn(calls=[("clock", {"arguments": "now"})])),
        ("hermes", f"<think>So:\n{HERMES}", Turn(reasoning="So:", calls=[OSLO])),
        ("hermes", f"<think>So\n{HERMES}\nthen\n{HERMES}\n</think>Ok", Turn("Ok", "So\nthen", [OSLO, OSLO])),
        ("hermes", f"<think>Like {HERMES}</think>No.", Turn("No.", f"Like {HERMES}")),
        ("hermes", "<think>\n1 < 2 </th\n</think>\n\n  Yes\n\nno", Turn("  Yes\n\nno", "1 < 2 </th")),
        ("hermes", "<think>\nnever closed", Turn(reasoning="never closed")),
        ("hermes", "</think>\n\nYes", Turn("Yes")),
        ("hermes", "Before.\n<tool_call>\n</tool_call>\nAfter.", Turn("Before.\nAfter.")),
        ("hermes", "Done.</tool_call>", Turn("Done.")),
        ("hermes", "```\na\n```\n</tool_call>\nDone.", Turn("```\na\n```\nDone.")),
        ("hermes", "```a``` it is.\n</tool_call>\nDone.", Turn("```a``` it is.\nDone.")),
        ("hermes", f"{HERMES}</tool_call></tool_call>Done.", Turn("Done.", calls=[OSLO])),
        ("hermes", f"{HERMES}\nIts </tool_call> is there.", Turn("Its </tool_call> is there.", calls=[OSLO])),
        ("qwen-xml", f"<tool_call>\n{XML_CITY}</param>\n</function>\n</tool_call>\nOk", Turn("Ok", calls=[OSLO])),
        ("hermes", "Done.\n<tool_call>\n", Turn("Done.")),
        ("hermes", f'{ENVELOPE}\n{{"name": "clock", "arguments": {{}}}}', Turn(calls=[OSLO, CLOCK])),
        ("qwen-xml", "</parameter>\n</function>\n</tool_call>\n\nDone.", Turn("Done.")),
        ("deepseek-v4", "One.\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>\nTwo.", Turn("One.\nTwo.")),
        ("mistral", "Done.[TOOL_CALLS][]", Turn("Done.")),
        ("lfm", "<|tool_call_start|>[]<|tool_call_end|>Done.", Turn("Done.")),
        ("glm-4.7", "<tool_call>clock", Turn(calls=[CLOCK])),
        ("llama3", f'Sure.\n{ENVELOPE}; {{"name": "clock", "parameters": {{}}}}', Turn("Sure.", calls=[OSLO, CLOCK])),
        ("gpt-oss", "<|channel|>analysis<|message|>Hm<|end|><|channel|>final<|message|>Yes", Turn("Yes", "Hm")),
        ("gpt-oss", "<|channel|>analysis<|message|>Hm<|start|>assistant<|channel|>finalYes!", Turn("Yes!", "Hm")),
        ("gpt-oss", "<|channel|>final" + " word" * 200, Turn(" word" * 200)),
        ("gpt-oss", " to=functions.clock<|message|>{} Done.", Turn("Done.", calls=[CLOCK])),
    ],
)
def test_text_and_reasoning_around_calls(dialect, text, turn):
    assert read(dialect, text) == turn


def xml(key, value):
    return f"<tool_call>\n<function=weather>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("dialect", "text", "arguments"),
    [
        ("hermes", HERMES.replace("Oslo", "a</tool_call>\nb\\d"), {"city": "a</tool_call>\nb\\d"}),
        (
            "hermes",
            HERMES.replace('"Oslo"', "[True, None, '\\x07\\U000e0001']"),
            {"city": [True, None, "\a\U000e0001"]},
        ),
        ("qwen-xml", xml("city", "\n  indented\n"), {"city": "\n  indented\n"}),
        ("qwen-xml", xml("city", "123"), {"city": "123"}),
        ("qwen-xml", xml("city", "a</parameter> b</function>"), {"city": "a</parameter> b</function>"}),
        ("qwen-xml", xml("city", "Oslo\n</param>\n<parameter=days>\n3"), {"city": "Oslo", "days": 3}),
        ("qwen-xml", xml("days", "3\n</parameter>\n</parameter>\n<parameter=city>\nOslo"), {"days": 3, "city": "Oslo"}),
        ("gemma4", "<|tool_call>call:weather{city:localhost:80}", {"city": "localhost:80"}),
        ("qwen-xml", xml("days", " 3 "), {"days": 3}),
        ("qwen-xml", xml("days", "a few"), {"days": "a few"}),
        ("qwen-xml", xml("days", "NaN"), {"days": "NaN"}),
        ("qwen-xml", xml("hot", "True"), {"hot": True}),
        ("qwen-xml", xml("tags", "['a', False]"), {"tags": ["a", False]}),
        ("qwen-xml", xml("note", "None"), {"note": None}),
        ("qwen-xml", xml("note", "7"), {"note": "7"}),
        ("qwen-xml", xml("undeclared", '{"a": 1}'), {"undeclared": {"a": 1}}),
        ("qwen-xml", xml("city", "Oslo\n<parameter=days>\n3"), {"city": "Oslo", "days": 3}),
        ("lfm", "[weather(city='f('a'), b', tags=(1, None))]", {"city": "f('a'), b", "tags": [1, None]}),
        ("gemma4", f"<|tool_call>call:weather{{tags:[a{QUOTE},{QUOTE}b{QUOTE}]}}", {"tags": ["a", "b"]}),
        ("gemma4", f"<|tool_call>call:weather{{city:Oslo, NO{QUOTE},days:3}}", {"city": "Oslo, NO", "days": 3}),
        (
            "deepseek-v3.2",
            '<｜DSML｜invoke name="weather"><｜DSML｜parameter name="note" string="true">null</｜DSML｜parameter>',
            {"note": "null"},
        ),
    ],
)
def test_values_are_exact_and_typed_by_the_schema(dialect, text, arguments):
    assert read(dialect, text) == Turn(calls=[("weather", arguments)])


@pytest.mark.parametrize(
    "value",
    [
        "<doc>\n<param>a</param>\n</function>\n</doc>",
        "<doc>\n<parameter>a</parameter>\n</function>\n</doc>",
        "<param>a</param>\n</function>\n</tool>\n</doc>",
        "<object><param>1</param>",
        '<parameter name="a">\n1\n</parameter>',
        "It ends with </parameter>",
    ],
)
def test_a_value_keeps_tags_that_are_like_its_closer(value):
    assert read("qwen-xml", xml("city", value)) == Turn(calls=[("weather", {"city": value})])


def test_a_fence_that_the_prefill_opened_holds_code():
    assert read("qwen-xml", "</function>\n```", phase=Phase.ANSWER, prefill="```xml\n") == Turn("</function>\n```")


@pytest.mark.parametrize("key", ["$filter", "page[size]", "dc:title", "/api/x", "/", "@type", "first name", "a:1"])
@pytest.mark.parametrize("name", ["LFM2.5-8B-A1B", "google-gemma-4-31B-it", "MiniMax-M3", "Qwen3-Coder"])
def test_any_key_is_read_as_the_template_writes_it(name, key):
    for value in ("x", 3, {key: "y", "z": {"b": True, key: "w"}}):
        arguments = {"#": "before", key: value, "open": {key: value}}
        schema = {"type": "object", "properties": {each: {} for each in arguments}}
        message = Message("assistant", tool_calls=(ToolCall("c", "do", json.dumps(arguments)),))
        text, start = said(real(name), message, (Tool("do", "It.", schema),))
        expectation = Expectation(real(name).dialect, start.phase, start.after_marker, offered({"do": schema}))
        assert parse([text], expectation) == parse(text, expectation) == Turn(calls=[("do", arguments)])


def test_a_cut_off_call_stays_cut_off_and_shows_no_markup():
    assert read("hermes", "Hi\n" + HERMES[:-18], by_model=False) == Turn("Hi", calls=[("weather", '{"city": "Os')])
    assert read("hermes", 'Hi\n<tool_call>\n{"na', by_model=False) == Turn("Hi")
    assert read("hermes", f"{HERMES}\n<tool_", by_model=False) == Turn(calls=[OSLO])
    assert read("deepseek-v3.2", "Hi\n\n<｜DSML｜function", by_model=False) == Turn("Hi")
    assert read("hermes", "Hi\n<tool_", by_model=False) == Turn("Hi\n<tool_")


def test_a_block_that_the_prompt_opened_is_reasoning():
    assert read("gemma4", "still going", phase=Phase.REASONING) == Turn(reasoning="still going")


def test_without_tools_nothing_is_a_call():
    assert read("hermes", HERMES, tools={}) == Turn(HERMES)


DIGITS = {"$ref": "#/$defs/Digits"}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"allOf": [DIGITS]}, "7"),
        (DIGITS | {"maxLength": 5}, "7"),
        ({"anyOf": [DIGITS, {"type": "null"}], "minLength": 1}, "7"),
        ({"oneOf": [{"allOf": [{"minLength": 1}, {"anyOf": [DIGITS]}]}, {"type": "boolean"}]}, "7"),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": ["string", "null"]}]}, "7"),
        ({"enum": ["7", 8]}, "7"),
        ({"anyOf": [DIGITS, {"allOf": [{"type": "number"}]}]}, 7),
    ],
)
@pytest.mark.parametrize("nesting", ["properties", "allOf", "anyOf"])
def test_a_value_takes_its_type_through_any_combination(schema, value, nesting):
    root = {"properties": {"city": schema}}
    root = root if nesting == "properties" else {nesting: [{"required": ["other"]}, root]}
    tools = offered({"weather": root | {"$defs": {"Digits": {"type": "string"}}}})
    assert read("qwen-xml", xml("city", "7"), tools=tools) == Turn(calls=[("weather", {"city": value})])


@pytest.mark.parametrize(
    "name", sorted(CALLS.keys() - {"lfm"})
)  # where only what follows shows that a string has ended
def test_a_call_ends_at_its_last_character(name):
    """Generation stops there when only one call is allowed."""
    dialect = named(name)
    text = dialect.calls.write([OSLO]).removesuffix(dialect.calls.closer)
    parser = Parser(Expectation(dialect, Phase.OPENING, tools=TOOLS))
    assert Kind.CALL_END not in [part.kind for part in parser.feed(text[:-1])]
    assert parser.feed(text[-1])[-1].kind is Kind.CALL_END


def test_a_schema_with_too_many_combinations_is_not_followed_to_the_end(monkeypatch):
    spelt = []
    monkeypatch.setattr("workers.text.schemas.dumps", lambda value: spelt.append(value) or repr(value))
    city = {"allOf": [{"enum": list(range(10_000))}, {"anyOf": [{"minimum": n} for n in range(500)]}]}
    tools = offered({"weather": {"properties": {"city": city}}})
    assert read("qwen-xml", xml("city", "7"), tools=tools) == Turn(calls=[("weather", {"city": 7})])
    assert len(spelt) < 100_000
