"""Write the Lark grammar, in llguidance's variety, for a reply that must match a format or make valid calls."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from workers.messages import Format, Json, Tool
from workers.text.dialects import CHANNEL_ANSWER, CHANNEL_TURN, CHANNELS, Calls, Dialect
from workers.text.lark import ANY_TEXT, Rules, TooLarge, Unenforceable, literal, one_of
from workers.text.parser import Phase
from workers.text.patterns import whole_match
from workers.text.schemas import Schema
from workers.text.values import JSON, Values
from workers.text.vocabulary import Vocabulary

_TEMPLATE_CHANNEL_HEAD = " to=functions.NAME<|channel|>commentary json<|message|>"
_CHANNEL_REMARK = "<|channel|>commentary<|message|>"  # what the model tells the user before a call
_NEWLINES = r'("\n" | "\n\n")?'
_MOST_SCHEMA_WORK = 400_000
_MOST_GBNF_WORK = 50_000_000  # rules times characters, since the converter may pass over all of it once for each rule
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|.)")


@dataclass(frozen=True)
class Demand:
    """What a request asks of the answer."""

    phase: Phase = Phase.ANSWER
    format: Format | None = None
    tools: tuple[Tool, ...] = ()
    call_required: bool = False
    several_calls: bool = False
    is_prefilled: bool = False  # the caller has written the answer's start


@dataclass(frozen=True)
class Grammar:
    text: str  # in the JSON form that LLMatcher takes
    loose: dict[str, Json]  # schemas that are promised and not wholly enforced, by tool; "" is the format


def write_grammar(
    demand: Demand, dialect: Dialect | None, vocabulary: Vocabulary, deepest: int | None, check: Callable[[], None]
) -> Grammar:
    """Reasoning is left out: the matcher rests during it. Schemas are followed to `deepest` levels."""
    writer = _Writer(demand, Rules(vocabulary, check), deepest)
    try:
        start = writer.reply(dialect) if dialect else writer.format()
    except RecursionError:
        raise TooLarge("too big") from None
    main = "\n".join(["%llguidance {}", f"start: {start}", *writer.rules.lines])
    return Grammar(json.dumps({"grammars": [{"lark_grammar": main}, *writer.subgrammars]}), writer.loose)


class _Writer:
    def __init__(self, demand: Demand, rules: Rules, deepest: int | None) -> None:
        self.rules = rules
        self.subgrammars: list[Json] = []
        self.loose: dict[str, Json] = {}
        self._demand, self._deepest = demand, deepest

    def reply(self, dialect: Dialect) -> str:
        demand, markup, framing = self._demand, self.rules.markup, dialect.framing
        if demand.is_prefilled and demand.format and not demand.call_required:
            return self.format()
        gap = f"({markup(framing.gap)} | {_NEWLINES})" if framing.gap and dialect.reasoning else _NEWLINES
        if dialect.has_channels:
            gap, answer = markup(CHANNEL_TURN), self._channels(dialect.calls)
        elif demand.call_required or demand.format:
            opening = f"{one_of(map(markup, framing.opens))}?" if framing.opens else ""
            options = [self._opener(dialect) + " " + self._calls(dialect.calls)] if demand.tools else []
            answer = one_of(options + ([] if demand.call_required else [f"{opening} {self.format()}"])) or ""
        else:
            answer = self._text_or_calls(dialect)
            gap = gap if framing.gap or not dialect.calls.opener_written else ""  # the text takes the blank lines in
        if demand.phase is Phase.OPENING and (markers := dialect.reasoning):
            return f"({one_of([markup(markers.lead + markers.open), markup(markers.open)])} {gap})? {answer}"
        is_after_reasoning = demand.phase is Phase.REASONING or (framing.gap and not demand.is_prefilled)
        return f"{gap} {answer}" if is_after_reasoning else answer

    def format(self) -> str:
        wanted = self._demand.format
        assert wanted
        if wanted.kind == "json":
            schema = Schema(wanted.value, _MOST_SCHEMA_WORK)
            values = Values(self.rules, schema, JSON, self._deepest, keeps_order=not self._demand.is_prefilled)
            rule = values.value(schema.root)
            self.loose |= {"": wanted.value} if schema.is_loose else {}
            return _possible(rule)
        if wanted.kind == "choice":
            return self.rules.terminal(" | ".join(map(literal, wanted.value)))
        if wanted.kind == "regex":
            return self.rules.rule(whole_match(wanted.value))
        lark = wanted.value if is_lark_syntax(wanted.value) else _from_gbnf(wanted.value)
        self.subgrammars.append({"name": "asked", "lark_grammar": lark})
        return "@asked"

    def _channels(self, form: Calls) -> str:
        """The model names a tool after the channel, and its template before."""
        demand, arguments = self._demand, self._arguments(form)
        heads = (form.opener + form.head, _TEMPLATE_CHANNEL_HEAD)
        options = [f"{self._head(head, name)} {body}" for head in heads for name, body in arguments.items()]
        if not demand.call_required:
            header = self.rules.markup(CHANNEL_ANSWER) if demand.phase is not Phase.ANSWER else ""
            options.append(f"{header} {self.format() if demand.format else ANY_TEXT}")
        may_remark = not (demand.call_required or demand.format or demand.phase is Phase.ANSWER)
        remark = f"{self.rules.markup(_CHANNEL_REMARK)} {self.rules.text_through(CHANNELS.close)}"
        return f"({remark} {self.rules.markup(CHANNEL_TURN)})? " * may_remark + f"{one_of(options)}"

    def _opener(self, dialect: Dialect) -> str:
        """Of calls that no text comes before."""
        form, framing, markup = dialect.calls, dialect.framing, self.rules.markup
        # The prompt may have opened the answer already.
        empties = (framing.empty_answer, framing.closes[0] + framing.gap) if framing.empty_answer else ()
        empty = f"{one_of(map(markup, empties))}?" if empties else ""
        return f"{empty} ({markup(form.opener)}){'?' * (not form.opener_written)}" if form.opener else ""

    def _text_or_calls(self, dialect: Dialect) -> str:
        """Text may hold any marker that is no part of a call, so that the model's own stay open to it."""
        rules, form, framing = self.rules, dialect.calls, dialect.framing
        calls, table = rules.rule(self._calls(form)), rules.vocabulary.table
        of_calls = set(rules.vocabulary.split_markers(form.markup))
        free = sorted({token for text, token in rules.vocabulary.markers.items() if text not in of_calls} - table.end)
        runs = [[token for _, token in run] for _, run in groupby(enumerate(free), lambda pair: pair[1] - pair[0])]
        tokens = [f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>"] if runs else []
        marker = one_of([*tokens, *(rules.markup(mark) for mark in framing.marks if not form.opener.startswith(mark))])
        text = rules.new_name()
        # A model that was not trained on tools would go on to make up their results.
        after = text * (form.opener_written and dialect.name != "generic")
        calling = f"{rules.text_through(form.opener)} {calls} {after}" if form.opener else None
        rules.lines.append(
            f"{text}: " + (f"({ANY_TEXT}? {marker})* " if marker else "") + f"{one_of([ANY_TEXT, calling])}"
        )
        if form.opener_written:
            return text
        # A head can begin the reply, so text must begin in some other way.
        start = one_of(map(rules.markup, framing.opens)) or one_of([r"/\s*[^\s{]/", *tokens])
        return f"({self._opener(dialect)} {calls} | {'' if self._demand.is_prefilled else start} {text})"

    def _calls(self, form: Calls) -> str:
        """All that follows the opener."""
        markup, is_cut = self.rules.markup, not form.opener_written
        heads = (f"{self._head(form.head, name, is_cut)} {body}" for name, body in self._arguments(form).items())
        has_own_id = form.id_form and form.head.startswith("{") and "ID" not in form.head
        own_id = r'(", " "\"id\": \"" /[0-9A-Za-z]{9}/ "\"")?' if has_own_id else ""
        call = self.rules.rule(f"{one_of(heads)} {own_id} {markup(form.tail)}")
        if not self._demand.several_calls or form.between is None:
            more = ""
        elif form.opener in form.between and not form.closer:  # a newline after a call must not commit it to another
            more = f"({_NEWLINES} {markup(form.between.lstrip())} {call})* {_NEWLINES}"
        else:
            more = f"({markup(form.between)} {call})*"
        return f"{markup(form.lead)} {call} {more} {markup(form.closer)}"

    def _head(self, form: str, name: str, is_cut: bool = False) -> str:
        if is_cut and form.startswith("{"):  # as JSON is cut, or the lexer could not tell a call from a JSON answer
            return " ".join(literal(part.replace("NAME", name)) for part in re.findall(r'"\w+"|[:,] |.', form))
        parts = re.split(r"\bID\b", form)
        return " /[0-9A-Za-z_-]{1,40}/ ".join(self.rules.markup(part.replace("NAME", name)) for part in parts)

    def _arguments(self, form: Calls) -> dict[str, str]:
        return {tool.name: self._arguments_of(tool, form) for tool in self._demand.tools}

    def _arguments_of(self, tool: Tool, form: Calls) -> str:
        schema = Schema(tool.parameters, max(2000, _MOST_SCHEMA_WORK // len(self._demand.tools)))
        lines = len(self.rules.lines)
        try:
            rule = _possible(Values(self.rules, schema, form, self._deepest, keeps_order=False).arguments())
        except TooLarge:
            raise
        except Unenforceable as reason:
            if tool.strict:
                raise Unenforceable(str(reason), f"the strict tool {tool.name}") from None
            self.rules.forget_from(lines)
            return self._arguments_of(Tool(tool.name, parameters={}), form)
        self.loose |= {tool.name: tool.parameters} if tool.strict and schema.is_loose else {}
        may_be_empty = form.is_tagged and not all(shape.required for shape in schema.root.shapes)
        return f'({rule} | "\\n")' if may_be_empty and "IS_STRING" in form.member else rule  # as DeepSeek writes none


def _possible(rule: str | None) -> str:
    if rule is None:
        raise Unenforceable("nothing can match it")
    return rule


def _from_gbnf(text: str) -> str:
    def spelt_out(escape: re.Match[str]) -> str:
        """The converter drops a code point's leading zeros, and then takes the next characters for its digits."""
        if not (digits := escape[1] or escape[2]):
            return escape[0]
        code = int(digits, 16)
        return f"\\x{code:02x}" if code < 0x80 else chr(code).encode().decode()  # a surrogate raises

    if text.count("::=") * len(text) > _MOST_GBNF_WORK:
        raise Unenforceable("it has too many rules for GBNF; write it in Lark")
    try:
        return gbnf_to_lark(_GBNF_ESCAPE.sub(spelt_out, text))
    except Exception as error:  # the converter has no exception of its own
        raise Unenforceable(str(error)) from None
