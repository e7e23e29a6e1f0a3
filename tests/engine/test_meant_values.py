"""A grammar lets the model write the value that it means, and no value that the schema forbids ends normally."""

import json
import re
from functools import cache

import jsonschema
import pytest

from tests.support.grammar_rig import ASK, TEMPLATES, Rig, family_of, record
from tests.support.parsing import real, said
from tests.support.puppet import write_puppet
from workers.errors import RequestError
from workers.messages import Chat, Format, Limits, Message, Tool, ToolCall
from workers.text.checks import first_fault
from workers.text.parser import Phase

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
SET = {"type": "array", "uniqueItems": True}  # which makes the validator run


@pytest.fixture(scope="module")
def rigs(tmp_path_factory):
    @cache
    def rig(name):
        write_puppet(path := tmp_path_factory.mktemp("rig") / "model.gguf", family_of(name, "user-defined"), [], 64)
        return Rig(path)

    return rig


@pytest.fixture(scope="module")
def rig(rigs):
    return rigs("generic")


def asking(rig, schema, prefill=""):
    prompt = Chat((ASK, Message("assistant", prefill))) if prefill else None
    return rig.prepare(Format("json", schema, "response_format"), Limits(max_tokens=300), prompt)


def allows(rig, schema, text):
    return asking(rig, schema).prompts[0].constraint.copy().try_text(text)


def native(family, schema, arguments):
    message = Message("assistant", tool_calls=(ToolCall("abcdefghi", "do", json.dumps(arguments)),))
    text, _ = said(real(TEMPLATES[family]), message, (Tool("do", "It.", schema),))
    text = re.sub(r"^\s*(<think>\s*)?(</(mm:)?think>)?\s*", "", text)
    return " " * text.startswith("to=") + text


def called(rig, schema, text):
    tools = (Tool("do", "It.", schema, strict=True),)
    options = {"tool_choice": "required", "template_kwargs": {"enable_thinking": False}}
    request = rig.prepare(limits=Limits(300, parallel_tool_calls=False), tools=tools, **options)
    if request.prompts[0].expectation.phase is Phase.REASONING and rig.dialect.reasoning.close not in text:
        text = rig.dialect.reasoning.close + text
    return rig.walk(request, 0, text).parsed_calls[0][1]


@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": 0},
        {"exclusiveMinimum": 0},
        {"maximum": 0},
        {"minimum": 0, "exclusiveMaximum": 1},
        {"minimum": -90, "maximum": 90},
        {"exclusiveMinimum": 1.5, "maximum": 2.05},
        {"minimum": -1250, "maximum": -0.015},
        {"minimum": 150},
    ],
)
def test_a_number_with_an_exponent_is_allowed_just_when_it_is_within_bounds(rig, bounds):
    schema = record(v=NUMBER | bounds)
    start, is_valid = asking(rig, schema).prompts[0].constraint, jsonschema.Draft202012Validator(schema).is_valid
    mantissas = ["1", "1.0", "1.25", "1.251", "1.49", "1.5", "1.50", "2", "2.05", "2.051", "6.02", "9", "9.01"]
    powers = ["e-300", "e-07", "e-2", "E-1", "e0", "e+01", "e2", "e3", "e23", ""]
    for number in (sign + mantissa + power for sign in ("", "-") for mantissa in mantissas for power in powers):
        text = f'{{"v": {number}}}'
        if "e" in number.lower() or not is_valid(json.loads(text)):
            assert start.copy().try_text(text) == is_valid(json.loads(text)), text
    assert not start.is_loose


@pytest.mark.parametrize("family", ["hermes", "qwen-xml", "gemma4", "lfm"])
def test_a_bounded_argument_keeps_its_exponent(rigs, family):
    meant, rig = {"a": 1.5e-07, "b": 6.02e23, "c": 0.5}, rigs(family)
    schema = record(a=NUMBER | {"minimum": 0, "maximum": 1}, b=NUMBER | {"minimum": 0}, c=NUMBER | {"maximum": 1})
    assert called(rig, schema, native(family, schema, meant)) == meant


@pytest.mark.parametrize("spelt", [r"caf\u00e9", r"\ud83d\uDE00", r"a\/b", r"\"hi\"", r"\b\f\r\u0001", r"\\u0041"])
def test_strings_and_keys_may_hold_any_escape(rigs, rig, spelt):
    text, meant = f'{{"{spelt}": "{spelt}"}}', json.loads(f'"{spelt}"')
    sized = STRING | {"minLength": len(meant), "maxLength": len(meant)}
    for schema in ({"type": "object"}, record([meant], **{meant: sized})):
        assert rig.walk(asking(rig, schema), 0, text).content == text
    for family, call in (
        ("hermes", f'<tool_call>\n{{"name": "do", "arguments": {{"v": "{spelt}"}}}}\n</tool_call>'),
        ("lfm", f'<|tool_call_start|>[do(v="{spelt}")]<|tool_call_end|>'),
    ):
        assert called(rigs(family), record(v=STRING), call) == {"v": meant}


@pytest.mark.parametrize("spelt", [r"\ud83d", r"\ude00", r"\ud83d\u0041", r"\ud83d\ud83d", r"\x"])
def test_half_a_surrogate_pair_is_impossible(rig, spelt):
    assert not allows(rig, {"type": "object"}, f'{{"v": "{spelt}"')
    assert not allows(rig, {"type": "object"}, f'{{"{spelt}"')


@pytest.mark.parametrize("spelt", [r"\u0061", r"\u00E9", r"\/", r"\u002f", r"\u003c"])
def test_an_escape_does_not_free_a_key_from_its_schema(rig, spelt):
    assert not allows(rig, {"properties": dict.fromkeys("aé/<", INTEGER)}, f'{{"{spelt}": "')


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_templates_own_null_true_and_false_pass_its_grammar(rigs, family):
    rig, meant = rigs(family), {"a": None, "b": True, "c": False}
    schema = record(a={"type": ["integer", "null"]}, b={"type": "boolean"}, c={"type": "boolean"})
    if family == "minimax-m3":  # its template leaves out a null
        del meant["a"], schema["required"][0]
    assert called(rig, schema, native(family, schema, meant)) == meant


@pytest.mark.parametrize("family", ["hermes", "qwen-xml", "gemma4", "lfm"])
@pytest.mark.parametrize("optional", [{}, {"b": INTEGER}])
def test_other_keys_may_come_before_the_required_ones(rigs, family, optional):
    rig, schema = rigs(family), record(optional, m=INTEGER, **optional) | {"additionalProperties": True}
    meant = {"c": 1, "d": 2, "m": 3, "z": 4}
    assert called(rig, schema, native(family, schema, meant)) == meant


@pytest.mark.parametrize("key", ["$filter", "page[size]", "dc:title", "/api/x", "first name"])
@pytest.mark.parametrize("family", ["lfm", "gemma4", "minimax-m3", "qwen-xml"])
def test_a_declared_key_is_enforced_as_the_template_writes_it(rigs, family, key):
    schema, meant = record(**{key: STRING}, inner=record(**{key: INTEGER})), {key: "x", "inner": {key: 3}}
    assert called(rigs(family), schema, native(family, schema, meant)) == meant


def test_calls_may_follow_an_empty_answer_that_the_prompt_opened(rigs):
    text = native("kimi-k3", record(t=STRING), {"t": "meant"})
    assert text.startswith("<|close|>response<|sep|>")
    assert called(rigs("kimi-k3"), record(t=STRING), text) == {"t": "meant"}


def test_other_keys_cannot_put_off_a_required_one_for_ever(rig):
    schema = record(a=INTEGER) | {"additionalProperties": True}
    assert allows(rig, schema, "{" + '"z": 1, ' * 16 + '"a": 2}')
    assert not allows(rig, schema, "{" + '"z": 1, ' * 17)
    assert not allows(rig, schema, '{"z": 1}')


def test_a_record_that_invites_no_other_keys_has_its_own_forced(rig):
    constraint = asking(rig, {"type": "object", "properties": {"né": STRING}, "required": ["né"]}).prompts[0].constraint
    forced = b"".join(rig.vocabulary.table.pieces[token] for token in constraint.copy().forced_tokens())
    assert forced.startswith('{"né'.encode())


@pytest.mark.parametrize(("name", "value"), [("date", "2023-02-29"), ("date-time", "2023-02-29T10:00:00Z")])
def test_a_day_that_does_not_exist_is_caught(rig, name, value):
    schema = STRING | {"format": name}
    assert asking(rig, schema).prompts[0].constraint.is_loose and first_fault([(schema, [json.dumps(value)])])


def test_whitespace_ends_a_number_in_a_prefill(rig):
    schema = record(a=STRING, b=INTEGER)
    assert rig.walk(asking(rig, schema, '{"a": "x", "b": 1\n'), 0, "2}").content == "}"
    assert rig.walk(asking(rig, schema, '{"a": "x", "b": 1'), 0, "2}").content == "2}"
    assert rig.walk(asking(rig, schema, '{"a": "x '), 0, 'y", "b": 2}').content == 'y", "b": 2}'
    for prefill in ('{"a": "x", "b": 1 2', '{"a": "x", "b": -\n'):
        with pytest.raises(RequestError, match="not the start of an answer"):
            asking(rig, schema, prefill)


def test_a_prefill_may_come_from_any_encoder(rig):
    schema = record(é={"enum": ["😀"]}, p=STRING | {"pattern": "^café/$"}, n=INTEGER)
    prefill = json.dumps({"é": "😀", "p": "café/"}).replace("/", r"\/")[:-1]
    assert rig.walk(asking(rig, schema, prefill), 0, ', "n": 1}').content == ', "n": 1}'


def test_a_tagged_value_takes_its_type_from_the_pattern_that_its_key_matches(rigs):
    schema = {"patternProperties": {"^t": STRING, "n$": INTEGER}, "additionalProperties": {"type": "boolean"}}
    rig, meant = rigs("qwen-xml"), {"t1": "123", "an": 123, "z": True}
    assert called(rig, schema, rig.dialect.calls.write([("do", meant)])) == meant


def test_a_malformed_id_is_the_callers_fault(rig):
    with pytest.raises(RequestError):
        asking(rig, {"$id": "http://a/", "$ref": "#x", "$defs": {"x": {"$id": "http://\u2100/x"}}})


PETS = {
    "Pet": {"properties": {"t": STRING}, "required": ["t"], "oneOf": [{"$ref": f"#/$defs/{n}"} for n in "CD"]},
    "C": {"allOf": [{"$ref": "#/$defs/Pet"}, {"properties": {"m": INTEGER}, "required": ["m"]}]},
    "D": {"allOf": [{"$ref": "#/$defs/Pet"}, {"properties": {"w": INTEGER}, "required": ["w"]}]},
}


@pytest.mark.parametrize(
    ("schema", "meant", "wrong"),
    [
        (record(v=INTEGER | {"enum": [1.0, 2.0]}), {"v": 2}, {"v": 3}),
        (record(v={"enum": [1.0, 2], "const": 1}), {"v": 1.0}, {"v": 2}),
        ({"$ref": "#/$defs/Pet", "$defs": PETS}, {"t": "dog", "w": 1}, {"w": 1}),
        ({"$ref": "#/$defs/C", "$defs": PETS}, {"t": "cat", "m": 1}, {"t": "dog", "w": 1}),
        (record(v=STRING | {"pattern": r"^[\w-.]+\Z"}, s=SET), {"v": "a-b.c", "s": []}, {"v": "a,", "s": []}),
        (
            record(a={"anyOf": [STRING, INTEGER], "nullable": True}, b={"$ref": "#/properties/a/anyOf/1"}, s=SET),
            {"a": None, "b": 3, "s": []},
            {"a": None, "b": None, "s": []},
        ),
    ],
)
def test_the_grammar_and_the_check_read_a_schema_alike(rig, schema, meant, wrong):
    assert rig.walk(asking(rig, schema), 0, json.dumps(meant)).content == json.dumps(meant)
    assert first_fault([(schema, [json.dumps(meant)])]) is None
    assert first_fault([(schema, [json.dumps(wrong)])])
