"""Run the parser and the real chat templates without a model."""

import json
import os
import re
from dataclasses import dataclass, field, replace
from functools import cache

from hypothesis import strategies as st

from tests.support.peers import real_template
from workers.messages import Chat, Kind, Message
from workers.text.derive import find_dialect
from workers.text.dialects import PIECE, TAG, TELLTALE, Dialect
from workers.text.jinja import Program
from workers.text.parser import Parser, Phase
from workers.text.presets import CALLS, REASONING
from workers.text.schemas import Schema
from workers.text.template import ChatTemplate
from workers.text.vocabulary import GUARD, TokenTable, Vocabulary

MARKER = re.compile(r"<[^<>\s={}'\"]+>|\[/?[A-Z_]+\]|<\|\"\|>")
# The tokens that end a turn in the families' vocabularies.
ENDS = re.compile(
    r"<\|(?:im_end|eot_id|eom_id|eot|return|END_OF_TURN_TOKEN|end_of_msg|end_of_text|role_end|content_model_end_sampling)\|>"
    r"|<EOS>|<seed:eos>|\[e~\[|<｜end▁of▁sentence｜>|<｜hy_eos:opensource｜>|<SPECIAL_12>|<turn\|>|<end_of_turn>"
)
ASK = Message("user", "Question?")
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


def named(name):
    """A dialect as the settings name it."""
    return Dialect(
        name, CALLS[name], REASONING.get(name, REASONING["think"]) if name != "mistral" else REASONING["think"]
    )


def offered(schemas):
    return {name: Schema(schema) for name, schema in schemas.items()}


def tokens_of(text):
    """What a vocabulary would have one token for."""
    return sorted({*TELLTALE.findall(text), *(tag for tag in TAG.findall(text) if not TELLTALE.search(tag))})


@cache
def template_of(source, dialect="auto"):
    """Every tag that the template or its dialect spells is a token, so that users' text is guarded as when served."""
    program = Program(source, "", "<BOS>", "<EOS>")
    dialect = find_dialect(program.sample, source, (), ["<EOS>", *ENDS.findall(source)], dialect)
    tags = {*MARKER.findall(source + dialect.markup), *tokens_of(dialect.markup)}
    pieces = [marker.encode() for marker in ("<BOS>", "<EOS>", *sorted(tags))]
    table = TokenTable(pieces, frozenset(range(len(pieces))), frozenset(), frozenset(), (), 0, 1, (), (), ())
    return ChatTemplate(program, dialect, Vocabulary(table, lambda text: []))


@cache
def real(name):
    return template_of(real_template(name))


def shown(template, chat, defaults=None):
    return template.render(chat, defaults).text.replace(GUARD, "")


def said(template, message, tools):
    """What a model would generate to make `message`, and the state in which its reply starts."""
    switch = {"enable_thinking": bool(message.reasoning)}
    asking = Chat((ASK,), tools, template_kwargs=switch)

    def after_question(*messages, **options):
        return shown(template, replace(asking, messages=(ASK, *messages), **options)).rpartition(ASK.content)[2]

    def finished(message):
        return after_question(message, continue_final_message=False, add_generation_prompt=False)

    prompt, text, start = after_question(), finished(message), template.render(asking)
    if not text.startswith(prompt):  # history spells the reply's start otherwise, so the reply takes all of it
        markers = template.dialect.reasoning
        if markers and "\n" not in markers.open:
            prompt = re.sub(rf"(\s|{re.escape(markers.open)}|{re.escape(markers.close)})*$", "", prompt)
            start = replace(start, phase=Phase.OPENING, after_marker=True)
    header = "".join(os.path.commonprefix([PIECE.findall(prompt), PIECE.findall(text)]))  # noqa: RUF071
    text = text.partition("<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>Write")[0]  # Command R+ says so after every turn
    text = text.removeprefix(header).removeprefix("".join(PIECE.findall(prompt)[-1:]) * (header != prompt))
    if start.phase is Phase.REASONING and template.dialect.reasoning.close not in text:
        start = replace(start, phase=Phase.ANSWER)  # history leaves the block out
    end_of_turn = template.dialect.calls.end_of_turn
    ends = [end.start() for end in ENDS.finditer(text)] + [text.rfind(end_of_turn)] * text.endswith(end_of_turn)
    return text[: min(ends, default=None)].rstrip(), start
