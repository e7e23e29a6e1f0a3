"""Whatever a model writes, the parser neither fails nor stalls, and token boundaries change nothing."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.parsing import MARKER, TOKEN_SIZES, cut, named, offered, parse, real
from workers.text import reader
from workers.text.parser import Expectation, Parser, Phase
from workers.text.presets import CALLS

TYPES = {"s": "string", "n": "integer", "o": "object", "u": ["string", "null"]}
TOOLS = offered({"f": {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}})
DERIVED = ["Cohere2MoE", "Kimi-K3", "MiniMax-M3", "muse-spark", "openbmb-MiniCPM5-1B", "thinkingmachines-Inkling"]
SCRAPS = [
    *"{}[]\"'\\,:<>= \n;fsnou1é",
    *("\n\n", " " * 33, "x" * 300, "true", "None", "\\u00e9", "\\ud800", "\\x", "```", "-1.5e3", '<|"|>'),
    *('{"name": "f"', ', "arguments": ', '{"arguments": ', ', "name": "f"}', '"id": ', " to=functions.f", "assistant"),
]


def dialect_named(name):
    return named(name) if name in CALLS else real(name).dialect


@pytest.fixture(scope="module", autouse=True)
def _derive_first():
    """Loading a template can move `random` on, which Hypothesis forbids within a strategy."""
    for name in DERIVED:
        real(name)


def scraps_of(dialect):
    form = dialect.calls
    holes = {"NAME": "f", "IS_STRING": "true", "ID": "0", "VALUE": "\0"}
    forms = [form.opener, form.opener + form.lead + form.head, form.head, form.tail, form.closer, *form.stray_heads]
    forms += [*dialect.framing.opens, *dialect.framing.marks]
    forms += [form.member.replace("KEY", key) for key in TYPES] + [dialect.reasoning.open, dialect.reasoning.close]
    filled = re.sub("|".join(holes), lambda hole: holes[hole[0]], "\0".join(forms)).split("\0")
    return sorted({*filled, *MARKER.findall(dialect.markup)} - {""})


@st.composite
def replies(draw):
    """A valid turn with scraps of markup spliced in, or scraps alone."""
    dialect = dialect_named(draw(st.sampled_from([*CALLS, *DERIVED])))
    scraps = st.lists(st.sampled_from(scraps_of(dialect)) | st.sampled_from(SCRAPS), max_size=12).map("".join)
    call = ("f", {"s": "a\nb", "n": 1, "o": {"k": [None]}, "u": "null"})
    text = dialect.calls.write([call] * draw(st.integers(1, 2))) * draw(st.booleans())
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(scraps) + text[start + draw(st.integers(0, 12)) :]
    phase, tools = draw(st.sampled_from(Phase)), draw(st.sampled_from([TOOLS, TOOLS, TOOLS, {}]))
    return text, Expectation(dialect, phase, draw(st.booleans()), tools, enforced=draw(st.integers(0, 3)) == 3)


def check_any_boundaries(reply, sizes, by_model):
    """`parse` itself checks that whole arguments are JSON."""
    text, expectation = reply
    whole = parse([text], expectation, by_model)
    assert parse(text, expectation, by_model) == whole
    assert parse(cut(text, sizes), expectation, by_model) == whole
    dialect = expectation.dialect
    if by_model and not whole.calls and not dialect.has_channels:  # then only markup may go
        shown = whole.reasoning + whole.text
        assert all(shown.count(prose) == text.count(prose) for prose in ("é", "x" * 300))


@settings(max_examples=1000)
@given(replies(), TOKEN_SIZES, st.booleans())
def test_any_output_reads_the_same_at_any_token_boundaries(reply, sizes, by_model):
    check_any_boundaries(reply, sizes, by_model)


XML_VALUE = "<tool_call>\n<function=f>\n<parameter=%s>\n"
JSON_ARGUMENTS = '<tool_call>{"name": "f", "arguments": '
HOSTILE = {  # the dialect, how the reply starts, and the tokens that it then repeats
    "prose": ("hermes", "", [" word"]),
    "blank lines": ("llama3", "<think>a", ["\n"]),
    "openers": ("hermes", "", ["<tool_call>"]),
    "half markers": ("hermes", "<think>", ["\n<tool_", "</thi"]),
    "nameless calls": ("hermes", "", ["<tool_call>", '{"arguments":', "{", "["]),
    "nested nameless calls": ("hermes", "", ['<tool_call>{"arguments":{"k":\''] * 9 + ["'}"]),
    "calls": ("mistral", "", ["[TOOL_CALLS]", "f", "[ARGS]", "{}"]),
    "nesting": ("hermes", JSON_ARGUMENTS, ["["]),
    "escapes": ("hermes", JSON_ARGUMENTS + '{"s": "', ["\\", "u00"]),
    "unquoted string": ("gemma4", "<|tool_call>call:f{s:", ["a", ",", " "]),
    "quoted close tags": ("qwen-xml", XML_VALUE % "s", ["</parameter>", "\n", "<parameter="]),
    "untyped value": ("qwen-xml", XML_VALUE % "x", ["1", "\n"]),
    "endless header": ("gpt-oss", "<|channel|>", [" word"]),
    "headers": ("gpt-oss", "", ["<|start|>", "<|channel|>", "?"]),
}


def feed_hostile(name, tokens):
    dialect, start, loop = HOSTILE[name]
    parser = Parser(Expectation(dialect_named(dialect), Phase.OPENING, tools=TOOLS))
    parser.feed(start)
    for index in range(tokens):
        parser.feed(loop[index % len(loop)])
    parser.finish(by_model=True)


@pytest.mark.parametrize("name", HOSTILE)
def test_work_is_linear_in_the_output(name, monkeypatch):
    """Work is counted as the characters that the reader looks at: those it holds, each time it reads them."""

    class Metered(reader.Reader):
        work = 0

        def __getattribute__(self, attribute):
            value = super().__getattribute__(attribute)
            Metered.work += len(value) + 1 if attribute == "text" else 0
            return value

    def work_for(tokens):
        Metered.work = 0
        feed_hostile(name, tokens)
        return Metered.work

    monkeypatch.setattr("workers.text.parser.Reader", Metered)
    assert 0 < work_for(10_000) < 11 * work_for(1_000)


def test_a_reply_of_100_000_tokens_is_read_whole():
    words = [" word", "\n", "</parameter>", " é"] * 12_500
    pieces = [*words, "</think>", XML_VALUE % "s", *words, "\n</parameter>\n</function>\n</tool_call>"]
    turn = parse(pieces, Expectation(dialect_named("qwen-xml"), Phase.REASONING, tools=TOOLS))
    assert (turn.reasoning, turn.text, turn.calls) == ("".join(words), "", [("f", {"s": "".join(words)})])
