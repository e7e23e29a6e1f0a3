"""On random schemas, a grammar lets every valid value through, and an invalid one only if it asks for a check."""

import json
import random

import jsonschema
import pytest

from tests.support.grammar_rig import Rig, family_of
from tests.support.puppet import write_puppet
from workers.errors import RequestError
from workers.messages import Format, Limits, Tool
from workers.text import checks

SCALARS = [None, True, 0, 3, 2.5, "", "x", "xyz"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(chance, depth=2):
    kind = chance.randrange(4) if depth else 0
    if kind == 2:
        return [random_value(chance, depth - 1) for _ in range(chance.randrange(3))]
    if kind == 3:  # a key that no schema names comes last, since it may have to wait for the required ones
        keys = chance.sample("ab", chance.randrange(3)) + ["z"] * (chance.random() < 0.2)
        return {key: random_value(chance, depth - 1) for key in keys}
    return chance.choice(SCALARS)


def random_schema(chance, depth=2):
    def inner():
        return random_schema(chance, depth - 1)

    def members():
        return {"properties": {"a": inner(), "b": inner()}, "required": chance.sample("ab", chance.randrange(3))}

    plain = [
        lambda: {"type": chance.sample(TYPES, chance.randint(1, 3))},
        lambda: {"type": chance.choice(TYPES)},
        lambda: {"enum": chance.sample(SCALARS, 3)},
        lambda: {chance.choice(["minimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"]): 1},
        lambda: {"pattern": chance.choice(["y", "^x$|z$", "^(?!xy)"])},
        lambda: {"uniqueItems": True},
    ]
    nested = [
        members,
        lambda: members() | {"additionalProperties": chance.choice([False, inner()])},
        lambda: members() | {"dependentRequired": {"a": ["b"]}},
        lambda: members() | {chance.choice(["minProperties", "maxProperties"]): 1},
        lambda: {"items": inner()},
        lambda: {"prefixItems": [inner()], "items": chance.choice([False, inner()])},
        lambda: {chance.choice(["allOf", "anyOf", "oneOf"]): [inner(), inner()]},
        lambda: {"not": inner()},
        lambda: {"if": inner(), "then": inner(), "else": inner()},
        lambda: {"$ref": "#/$defs/tree"},
    ]
    parts = [chance.choice(plain + nested * bool(depth))() for _ in range(chance.randint(1, 2))]
    return parts[0] | parts[-1]


@pytest.fixture(scope="module", params=["hermes", "qwen-xml"])
def rig(request, tmp_path_factory):
    write_puppet(path := tmp_path_factory.mktemp("rig") / "model.gguf", family_of(request.param, "control"), [], 64)
    return Rig(path)


@pytest.mark.parametrize("seed", range(40))
def test_a_grammar_agrees_with_a_validator(rig, seed, monkeypatch):
    monkeypatch.setattr(checks, "first_unusable", lambda schemas: None)  # they are all well formed
    chance = random.Random(seed)
    tree = {"type": ["array", "integer"], "items": {"$ref": "#/$defs/tree"}}
    schema = {"properties": {"v": random_schema(chance)}, "required": ["v"], "$defs": {"tree": tree}}
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    valid = [value for _ in range(60) if is_valid(value := {"v": random_value(chance)})]
    try:
        request = rig.prepare(
            tools=(Tool("f", parameters=schema, strict=True),),
            tool_choice="required",
            template_kwargs={"enable_thinking": False},
            limits=Limits(200, parallel_tool_calls=False),
        )
    except RequestError as error:
        assert "nothing can match it" in error.message and not valid, schema
        return
    for value in valid[:6]:
        assert rig.walk(request, 0, rig.dialect.calls.write([("f", value)])).parsed_calls == [("f", value)], schema
    if not request.prompts[0].constraint.is_loose:
        for reply in (rig.walk(request, walk) for walk in range(3)):
            assert reply.finish == "length" or is_valid(reply.parsed_calls[0][1]), (schema, rig.text(reply))


@pytest.mark.parametrize(
    ("schema", "meant"),
    [
        ({"type": "number", "nullable": True}, None),
        ({"enum": ["a"], "nullable": True}, None),
        ({"allOf": [{"$ref": "#/$defs/n"}], "nullable": True, "$defs": {"n": {"type": "integer"}}}, None),
        ({"type": "string", "format": "colour"}, "teal"),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, 2),
        ({"$id": "http://example.com/s", "items": {"$ref": "s#n"}, "$defs": {"n": {"$anchor": "n"}}}, [1]),
    ],
)
def test_other_spellings_of_a_schema_mean_what_their_authors_do(rig, schema, meant):
    request = rig.prepare(Format("json", schema, "json"), prompt="x")
    assert rig.walk(request, 0, json.dumps(meant) + "<|im_end|>").content == json.dumps(meant)
    assert checks.first_fault([(schema, [json.dumps(meant)])]) is None


def test_a_set_of_listed_values_never_repeats_one(rig):
    schema = {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True, "minItems": 2}
    request = rig.prepare(Format("json", schema, "json"), prompt="x")
    for seed in range(10):
        jsonschema.validate(json.loads(rig.walk(request, seed, "[1, 1, 1, 1]").content), schema)


def test_choices_share_a_long_forced_run_and_take_it_in_strides(rig):
    options = ["a" + "xyz " * 5000, "b" + "zyx " * 5000]
    prototype = rig.prepare(Format("choice", options, "choice"), prompt="x").prompts[0].constraint
    runs = []
    for choice in (prototype.copy(), prototype.copy()):
        choice.consume(choice.allowed()[0])
        for token in (stride := choice.forced_tokens()):
            choice.consume(token)
        assert (len(stride), choice.forced_tokens(), len(choice.allowed())) == (64, [], 1)
        runs.append(choice._run)
    assert runs[0] is runs[1]
    request = rig.prepare(Format("choice", ["abc " * 100], "choice"), prompt="x")
    assert [rig.walk(request, seed).content for seed in (0, 1)] == ["abc " * 100] * 2
