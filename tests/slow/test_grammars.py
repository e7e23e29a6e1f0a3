"""Every dialect's grammar lets through only what parses to a valid call, and lets the family's own spelling through."""

import json
from dataclasses import replace

import jsonschema
import pytest

from tests.support.grammar_rig import ASK, TEMPLATES, Rig, family_of, record
from tests.support.peers import real_template, real_vocabulary
from tests.support.puppet import write_puppet
from workers.messages import Chat, Format, Limits, Message, Tool, ToolCall
from workers.settings import ModelSettings
from workers.text.parser import Phase
from workers.text.presets import CALLS

WALKS = 4
REAL = [("hermes", "qwen2"), ("qwen-xml", "qwen35"), ("gemma4", "gemma-4"), ("llama3", "llama-bpe")]
REAL += [("generic", "llama-spm"), ("mistral", "llama-spm")]
MADE = [(name, "control") for name in TEMPLATES]
MADE += [(name, kind) for name in TEMPLATES if name in CALLS for kind in ("user-defined", "plain")]
# Tokens that run across the edge of a marker or a value, as real vocabularies have them.
STRADDLING = ['>{"', '">', "><", ">\n", "]{", '"}', "}}", "}\n", '":', ' "', "\n\n", "</", "null", "true", " to", "12"]


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TREE = record(["kids"], label=STRING, kids={"type": "array", "items": {"$ref": "#/$defs/Tree"}})
SCHEMAS = {
    "get": record(["days"], city=STRING, days=INTEGER | {"minimum": 1, "maximum": 9}),
    "get_time": record(),
    "pick": record(
        ["flag", "note", "day"],
        flag={"type": "boolean"},
        note={"anyOf": [STRING | {"maxLength": 8}, {"type": "null"}]},
        unit={"enum": ["c", "cm", "12", "null", "茶", " a "]},
        zip={"type": "string", "pattern": "^[0-9]{2}$"},
        short={"type": ["string", "null"], "minLength": 2, "maxLength": 5},
        day={"type": "string", "format": "date"},
    ),
    "mixed": record(
        either={"type": ["string", "integer"]}, level={"enum": [1, "1", None]}, maybe={"enum": ["a", None]}
    ),
    "plant": record(tree={"$ref": "#/$defs/Tree"}, tags={"type": "array", "items": STRING}) | {"$defs": {"Tree": TREE}},
    "grow": {"$ref": "#/$defs/Tree", "$defs": {"Tree": TREE}},
    "free": {"type": "object"},
    "names": {"type": "object", "additionalProperties": STRING},
    "count": {"type": "object", "additionalProperties": INTEGER},
}
TOOLS = tuple(Tool(name, "Does it.", schema, strict=True) for name, schema in SCHEMAS.items())
ANSWER = record(name={"enum": ["get", "<think>", "<tool_call>"]}, size=INTEGER)
FORMAT = Format("json", ANSWER, "response_format")
VALID_CALLS = [
    ("get", {"city": 'Oslo, "the\ncity" <b> 茶', "days": 3}),
    ("get_time", {}),
    ("get", {"days": 3, "city": "Oslo"}),
    ("pick", {"day": "2024-02-03", "short": "ab", "zip": "07", "unit": "12", "flag": False}),
    ("mixed", {"maybe": "a", "level": "1", "either": "words"}),
    ("plant", {"tags": [], "tree": {"kids": [{"kids": [], "label": "b"}], "label": "a"}}),
    ("pick", {"flag": True, "note": "x", "unit": "cm", "zip": "07", "short": "a\nb"}),
    ("plant", {"tree": {"label": "a", "kids": [{"label": "b"}]}, "tags": ["x", "y"]}),
    ("free", {"a": "text", "b": [1, {"c": "d"}]}),
    ("count", {"a": 1, "b": 2}),
]


@pytest.fixture(scope="module", params=REAL + MADE, ids="-".join)
def rig(request, tmp_path_factory):
    name, vocabulary = request.param
    folder = tmp_path_factory.mktemp("rig")
    (folder / "template").write_text(real_template(TEMPLATES[name]))
    if request.param in REAL:
        path = real_vocabulary(vocabulary)
    else:
        write_puppet(path := folder / "model.gguf", family_of(name, vocabulary), [], 64, STRADDLING)
    return Rig(path, ModelSettings(chat_template=str(folder / "template")))


def in_phase(rig, phase):
    """Make the prompt end before, inside or after reasoning, whatever this template would do."""
    encode = type(rig.prompts).encode
    rig.prompts.encode = lambda *args: replace(
        encode(rig.prompts, *args), phase=phase, after_marker=phase is not Phase.OPENING
    )


DEMANDS = {
    "required": {"tool_choice": "required"},
    "one call": {"tool_choice": "required", "limits": Limits(600, parallel_tool_calls=False, thinking_budget_tokens=4)},
    "named": {"tool_choice": "required", "named_tool": "pick"},
    "strict": {},
    "call or schema": {"format": FORMAT},
    "schema": {"format": FORMAT, "tool_choice": "none"},
}


@pytest.mark.parametrize("demand", DEMANDS)
def test_random_walks_give_valid_replies(rig, demand):
    finished = []
    for phase in Phase if rig.dialect.reasoning else [Phase.OPENING]:
        if phase is Phase.ANSWER and rig.dialect.has_channels and demand != "schema":
            continue  # inside the final message, no call can begin
        in_phase(rig, phase)
        request = rig.prepare(**{"tools": TOOLS, "limits": Limits(600, thinking_budget_tokens=4)} | DEMANDS[demand])
        calls = rig.dialect.calls
        scripts = ["", "", "Well. " * (demand == "strict") + calls.opener]
        scripts += [rig.dialect.reasoning.open + '{"' if phase is Phase.OPENING and rig.dialect.reasoning else ""]
        for seed in range(WALKS):
            reply = rig.walk(request, seed, scripts[seed % 4])
            if reply.finish != "length":
                finished.append(reply)
                check(reply, demand, f"{phase} {rig.text(reply)!r} {reply.calls} {reply.content!r}")
    assert finished


def check(reply, demand, story):
    for name, arguments in reply.calls:
        assert name in SCHEMAS, story
        assert jsonschema.Draft202012Validator(SCHEMAS[name]).is_valid(json.loads(arguments)), story
    assert reply.finish == ("tool_calls" if reply.calls else "stop"), story
    if demand in ("required", "one call", "named") or (reply.calls and demand != "strict"):
        assert reply.calls and not reply.content, story
    if demand in ("one call", "named"):
        assert len(reply.calls) == 1, story
    if demand == "named":
        assert reply.calls[0][0] == "pick", story
    if demand == "schema" or (demand == "call or schema" and not reply.calls):
        assert not reply.calls and reply.content.startswith('{"name": '), story
        assert jsonschema.Draft202012Validator(ANSWER).is_valid(json.loads(reply.content)), story


def spelling(rig, calls):
    """The calls as the family's template writes them, and all that follows."""
    made = tuple(
        ToolCall(f"c{i}", name, json.dumps(value, ensure_ascii=False)) for i, (name, value) in enumerate(calls)
    )
    results = [Message("tool", "done", tool_call_id=call.id) for call in made]
    chat = Chat((ASK, Message("assistant", tool_calls=made), *results), TOOLS)
    text = b"".join(rig.vocabulary.table.pieces[t] for t in rig.prompts.encode(chat, 9999).tokens).decode()
    text, form = text[text.rindex(ASK.content) :], rig.dialect.calls
    start = " to=" if rig.dialect.has_channels else form.opener if form.opener_written else form.head
    start = start.partition("NAME")[0] or calls[0][0]
    return text[text.index(start) :]


@pytest.mark.parametrize("tool_choice", ["required", "auto"])
def test_the_templates_own_spelling_is_allowed(rig, tool_choice):
    in_phase(rig, Phase.OPENING)
    request = rig.prepare(tools=TOOLS, tool_choice=tool_choice)
    several = [VALID_CALLS[:3]] if rig.dialect.calls.between is not None else []
    for calls in [*([call] for call in VALID_CALLS), *several]:
        script = spelling(rig, calls)
        reply = rig.walk(request, 0, script)
        story = f"{script!r}\n{rig.text(reply)!r}"
        assert [(name, json.loads(text)) for name, text in reply.calls[: len(calls)]] == calls, story


@pytest.mark.parametrize("budget", [None, 1])
def test_a_close_marker_in_plain_text_leaves_the_reply_whole(tmp_path, budget):
    write_puppet(tmp_path / "model.gguf", family_of("hermes", "plain"), [], 64, STRADDLING)
    rig, limits = Rig(tmp_path / "model.gguf"), Limits(99, thinking_budget_tokens=budget)
    if budget:  # an answer that spells the marker, after a forced close
        request = rig.prepare(Format("json", {"const": "</think>"}, "json"), limits)
        assert rig.walk(request, 0, "<think>Hm").content == '"</think>"'
    else:  # a token that runs on past the marker
        request = rig.prepare(None, limits, tools=TOOLS[1:2], tool_choice="required", named_tool="get_time")
        reply = rig.walk(request, 0, "<think>Hm</think><")
        assert (reply.content, reply.calls) == ("", [("get_time", "{}")])
