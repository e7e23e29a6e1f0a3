"""Answers bound to a schema, a pattern, a choice or a grammar."""

import datetime
import json
import re
import socket
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import openai
import pytest
from pydantic import UUID4, BaseModel, Field, SecretStr

from tests.support.grammar_rig import Rig, asking_for, record
from tests.support.harness import Refused
from tests.support.scripts import OPENED, chat, raw, size
from workers.errors import RequestError
from workers.messages import Format, Limits, Tool
from workers.text import constraint

OSLO = '{"city": "Oslo", "days": 3}'
TRIP = record(city={"type": "string"}, days={"type": "integer"})


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(min_length=1, max_length=2)
    built: datetime.date
    key: UUID4
    plan: Path
    code: SecretStr
    place: tuple[int, bool]
    rooms: dict[Literal["hall", "küche"], int]


# The shapes in which Zod writes an email, a cuid, a record, a tuple and an optional value.
ZOD = record(
    email={"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a.]{1,5}@b\.cc$"},
    id={"type": "string", "format": "cuid", "pattern": r"^c\d{8}$"},
    counts={"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}},
    pair={"type": "array", "items": [{"type": "boolean"}, {"$ref": "#/definitions/unit"}], "additionalItems": False},
    note={"anyOf": [{"not": {}}, {"type": ["string", "null"], "nullable": True, "default": None}]},
) | {"$schema": "http://json-schema.org/draft-07/schema#", "definitions": {"unit": {"enum": ["m", "km"]}}}
MARKED = record(**{"<tool_call>": {"enum": ["</think>", "<|im_end|>"]}, "茶": {"const": {"format": "path", "é": "🍵"}}})


@pytest.fixture(scope="module")
def rig(puppet_path):
    return Rig(puppet_path)


@pytest.mark.parametrize("schema", [Home.model_json_schema(), ZOD, MARKED], ids=["pydantic", "zod", "markers"])
def test_random_walks_validate(rig, schema):
    request = rig.prepare(Format("json", schema, "response_format"), Limits(3000, thinking_budget_tokens=2))
    for seed in range(20):
        reply = rig.walk(request, seed)
        assert reply.finish == "stop"
        jsonschema.validate(json.loads(reply.content), schema)
        if "pets" in schema["properties"]:
            Home.model_validate_json(reply.content)


def test_a_schema_starts_after_reasoning_and_is_the_same_at_every_cut(puppet):
    reply = puppet.sweep(chat("cuejson", **asking_for(TRIP)), "stop")
    assert (reply.reasoning, reply.content, reply.cause) == ("Fill the form", OSLO, "end_of_turn")
    assert reply.tokens == size("<think>\nFill the form\n</think>\n\n" + OSLO)  # and no end token
    puppet.both(chat("cuejson", **asking_for(TRIP), **OPENED), reasoning="Fill the form", content=OSLO)
    puppet.both(chat("cuejson", response_format={"type": "json_object"}), content=OSLO, finish="stop")


@pytest.mark.parametrize("ask", [chat, raw])
@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"json": MARKED}, '{"<tool_call>": "(</think>|<.im_end.>)", "茶": {"format": "path", "é": "🍵"}}'),
        ({"regex": r"\d{3}/[é茶]"}, "[0-9]{3}/[é茶]"),
        ({"choice": ['say "no"', "🍵", *(f"n{n}." for n in range(5000))]}, r'say "no"|🍵|n\d+\.'),
        ({"grammar": 'start: "(" N ("+" N)? ")"\nN: /[1-3]/'}, r"\([1-3](\+[1-3])?\)"),
        ({"grammar": 'root ::= "a" pair{2}\npair ::= [x-z] ("é" | "!")'}, "a([x-z][é!]){2}"),
    ],
    ids=["json", "regex", "choice", "lark", "gbnf"],
)
def test_each_choice_matches_on_both_endpoints(puppet, ask, wanted, pattern):
    body = ask("nothing", structured_outputs=wanted, n=3, seed=5, thinking_budget_tokens=0)
    replies = puppet.ask_all(body)
    assert puppet.ask_all(body, stream=True) == replies
    assert [(bool(re.fullmatch(pattern, reply.content)), reply.finish) for reply in replies] == [(True, "stop")] * 3


def test_forced_tokens_take_no_steps_and_have_the_models_own_logprobs(puppet):
    text = "One two three four five six zebra"
    body = raw("cueraw", structured_outputs={"choice": [" " + text]})
    for logprobs in (None, 0):
        before = puppet.workers()[0]["steps"]
        reply = puppet.ask(body | {"logprobs": logprobs})
        assert (reply.content, reply.tokens) == (" " + text, 12)
        puppet.ask(raw("cueraw", max_tokens=1))  # so that the count of steps has been sent
        assert puppet.workers()[0]["steps"] - before <= 6
    values = [entry["token_logprobs"] for entry in reply.logprobs]
    assert len(values) == 12 and min(values[:6]) > -0.01 and values[6] < -10


def test_stops_and_min_tokens_work_within_a_format(puppet):
    puppet.both(chat("cuejson", stop=["Oslo"], **asking_for(TRIP)), content='{"city": "', cause="stop_string")
    puppet.both(chat("cuejson", min_tokens=150, ignore_eos=True, **asking_for(TRIP)), content=OSLO, finish="stop")
    sevens = raw("nothing", structured_outputs={"regex": "7+"})
    assert (puppet.both(sevens).content, puppet.both(sevens | {"min_tokens": 5}).content) == ("7", "77777")


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "integer", "minimum": 2, "maximum": 1}, "nothing can match it"),
        (
            record(a={"type": "string", "pattern": "("}),
            'it is not a valid JSON schema: at /properties/a/pattern, "(" is not a "regex"',
        ),
        ({"$ref": "#/$defs/lost"}, "$ref leads nowhere: #/$defs/lost"),
        ({"$ref": "#"}, "nothing can match it"),
    ],
)
def test_an_unenforceable_schema_is_refused_in_plain_words(puppet, schema, words):
    with pytest.raises(Refused) as refusal:
        puppet.ask(chat("cuejson", **asking_for(schema)), stream=True)
    assert (refusal.value.status, refusal.value.error["code"]) == (400, "unenforceable_format")
    assert refusal.value.error["message"].endswith(f": this cannot be enforced: {words}.")


def test_a_remote_reference_is_never_fetched(puppet):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        with pytest.raises(Refused, match="ref must point inside the schema"):
            puppet.ask(chat("cuejson", **asking_for({"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/s"})))
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "wanted",
    [
        {"regex": "(" * 50_000 + ")" * 50_000},
        {"grammar": "start: start"},
        {"grammar": "root ::= " + "(" * 50_000},
        {"grammar": "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}\n" for n in range(20_000)) + 'r20000 ::= "a"'},
    ],
    ids=range(4),
)
def test_a_grammar_without_bounds_is_refused_and_the_worker_lives(puppet, wanted):
    pid = puppet.workers()[0]["pid"]
    with pytest.raises(Refused, match="cannot be enforced") as refusal:
        puppet.ask(raw("cueraw", structured_outputs=wanted))
    assert (refusal.value.status, puppet.workers()[0]["pid"]) == (400, pid)
    assert "backtrace" not in refusal.value.error["message"]


def test_gbnf_escapes_mean_their_code_points(puppet):
    grammar = r'root ::= "\u00e9ab" [\u0041-\u0041] "\u0022\U0001F375\\u0041" [\u005d]'
    puppet.both(raw("cueraw", structured_outputs={"grammar": grammar}), content='éabA"🍵\\u0041]')


def test_large_but_finite_grammars_are_served(puppet):
    for wanted in ({"regex": "x((a{1000}){1000}){1000}"}, {"grammar": 'start: "x" more\nmore: "a" more'}):
        puppet.both(raw("cueraw", structured_outputs=wanted), content="x" + "a" * 199, finish="length")
    wide = {"type": "object", "properties": {f"key{n}": {"type": "string"} for n in range(12_000)}}
    puppet.both(chat("cuejson", **asking_for(wide)), content=OSLO, finish="stop")
    long = {"type": "array", "items": {"const": 1}, "minItems": 10**9}
    puppet.both(raw("cueraw", max_tokens=4, structured_outputs={"json": long}), content="[1, ")
    puppet.both(raw("cueraw", max_tokens=4, structured_outputs={"json": {"const": "z" * 100_000}}), content='"zzz')
    puppet.both(raw("nothing", structured_outputs={"grammar": 'start: start "a" | "b"'}), content="b")


def test_512_tools_are_bound_although_nothing_fits_one(rig):
    tools = [Tool(f"t{n}", parameters=record(**{f"key{n}": {"const": n}})) for n in range(511)]
    tools.append(Tool("odd", parameters=record(keys=False)))
    request = rig.prepare(tools=tuple(tools), tool_choice="required", limits=Limits(parallel_tool_calls=False))
    assert rig.walk(request, 0, '<tool_call>\n{"name": "t345"').parsed_calls == [("t345", {"key345": 345})]


def test_choices_that_overspend_on_their_grammar_fail_alone(rig, monkeypatch):
    slow = Format("regex", "[ab]*a[ab]{40}c", "regex")
    request = rig.prepare(slow, prompt="x")
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="takes too much time"):
        patch.setattr(constraint, "_SPARE_SECONDS", 0)
        rig.walk(request, 0)
    assert rig.walk(rig.prepare(slow, Limits(5), prompt="x"), 0).finish == "length"


def test_grammars_are_compiled_once_and_the_cache_is_bounded(rig, monkeypatch):
    written, write = [], constraint.write_grammar
    monkeypatch.setattr(constraint, "write_grammar", lambda *args: written.append(args) or write(*args))

    def compilations(*numbers):
        written.clear()
        for number in numbers:
            rig.prepare(Format("choice", [str(number)], "choice"), prompt="x")
        return len(written)

    assert compilations(1, 2, 1, 2) == 2
    assert compilations(*range(3, 66), 2, 1) == 64  # only the least recently used was dropped
    monkeypatch.setattr(constraint, "_CACHED_SECONDS", 0)
    assert compilations(100, 100, 101, 100) == 3


class Person(BaseModel):
    name: str = Field(max_length=24)
    age: int = Field(ge=0, le=120)
    mood: Literal["glad", "sad"] | None
    pets: list[str] = Field(max_length=2)


ASK_FOR_PERSON = {"messages": [{"role": "user", "content": "Invent a person, as JSON."}], "max_tokens": 100}


@pytest.mark.thorough
def test_the_real_models_replies_validate(smol):
    schema = Person.model_json_schema() | {"additionalProperties": False}
    replies = smol.ask_all(ASK_FOR_PERSON | asking_for(schema) | {"n": 8, "temperature": 1, "seed": 0})
    people = [Person.model_validate_json(reply.content, strict=True) for reply in replies if reply.finish == "stop"]
    assert len({person.name for person in people}) >= 5


def test_the_openai_client_parses_whole_and_streamed(smol):
    with openai.OpenAI(base_url=smol.url + "/v1", api_key="none") as client:
        asked = ASK_FOR_PERSON | {"model": client.models.list().data[0].id, "response_format": Person, "seed": 1}
        person = client.chat.completions.parse(temperature=0, **asked).choices[0].message.parsed
        with client.chat.completions.stream(temperature=0, **asked) as stream:
            assert stream.get_final_completion().choices[0].message.parsed == person
    assert isinstance(person, Person)
