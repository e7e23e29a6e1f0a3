"""Run the parser and the real chat templates without a model."""

import json
import re
from dataclasses import dataclass, field
from functools import cache

from hypothesis import strategies as st

from tests.support.peers import real_template
from workers.messages import Kind
from workers.text.dialects import detect
from workers.text.parser import Parser
from workers.text.template import ChatTemplate
from workers.text.vocabulary import GUARD, TokenTable, Vocabulary

MARKER = re.compile(r"<[^<>\s={}'\"]+>|\[/?[A-Z_]+\]|<\|\"\|>")
TOKEN_SIZES = st.lists(st.integers(1, 12), min_size=1, max_size=8)


@dataclass
class Turn:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # name, arguments: a value once they are whole, else the text so far


def cut(text, sizes):
    pieces, start = [], 0
    while start < len(text):
        end = start + sizes[len(pieces) % len(sizes)]
        pieces.append(text[start:end])
        start = end
    return pieces


def parse(pieces, expectation, by_model=True):
    parser = Parser(expectation)
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish(by_model)
    turn = Turn(*("".join(text for kind, text in parts if kind is wanted) for wanted in (Kind.TEXT, Kind.REASONING)))
    for kind, text in parts:
        text.encode()  # nothing may hold a surrogate
        if kind is Kind.CALL:
            turn.calls.append((text, ""))
        elif kind is Kind.ARGUMENTS:
            turn.calls[-1] = (turn.calls[-1][0], turn.calls[-1][1] + text)
    assert len(turn.calls) == parser.calls_begun <= parser.calls_complete + 1
    whole = parser.calls_complete
    turn.calls[:whole] = [(name, json.loads(arguments)) for name, arguments in turn.calls[:whole]]
    return turn


@cache
def template_of(source, dialect="auto"):
    """Every tag that the template or its dialect spells is a token, so that users' text is guarded as when served."""
    dialect = detect(source, (), dialect)
    pieces = [marker.encode() for marker in ("<BOS>", "<EOS>", *sorted(set(MARKER.findall(source + dialect.markup))))]
    table = TokenTable(pieces, frozenset(range(len(pieces))), frozenset(), frozenset(), (), 0, 1, (), (), ())
    return ChatTemplate(source, dialect, Vocabulary(table, lambda text: []))


@cache
def real(name):
    return template_of(real_template(name))


def shown(template, chat, defaults=None):
    return template.render(chat, defaults).text.replace(GUARD, "")
