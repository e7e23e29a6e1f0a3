"""How each model family writes reasoning and tool calls. The parser and the grammars both read these.

Forms are spelt as the family's template writes them, with NAME, ID, KEY, IS_STRING and VALUE as holes.
"""

import json
import re
from collections.abc import Container, Mapping
from dataclasses import astuple, dataclass, replace

GEMMA_QUOTE = '<|"|>'
TOOL_NAME = r"[\w.:/-]{1,128}"


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Reasoning:
    open: str
    close: str


@dataclass(frozen=True)
class Calls:
    """A turn's calls are: opener, lead, then `head, arguments, tail` for each with `between`, then closer."""

    opener: str
    head: str
    tail: str = ""
    between: str | None = None  # None where a turn has one call at most
    lead: str = ""
    closer: str = ""
    member: str = ""  # the form of one argument, where arguments are not an object
    quote: str = '"'
    stray_heads: tuple[str, ...] = ()
    opener_optional: bool = False  # a head that starts a line and names an offered tool is a call too
    opener_written: bool = True
    id_form: str = ""  # the only ids that the template accepts in history
    end_of_turn: str = ""
    telltale: str = ""  # of an opener that takes several tokens, the start that no prose holds

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Spell calls whose arguments are already in the family's syntax."""
        heads = [re.sub(r"\bID\b", str(i), self.head).replace("NAME", name) for i, (name, _) in enumerate(calls)]
        bodies = [head + arguments + self.tail for head, (_, arguments) in zip(heads, calls, strict=True)]
        return self.opener * self.opener_written + self.lead + (self.between or "\n").join(bodies) + self.closer

    def spell(self, arguments: Mapping[str, object]) -> str:
        def member(key: str, value: object) -> str:
            before, _, after = self.member.replace("IS_STRING", json.dumps(isinstance(value, str))).partition("VALUE")
            return before.replace("KEY", key) + (value if isinstance(value, str) else dumps(value)) + after

        return "".join(member(*item) for item in arguments.items()) if self.member else dumps(arguments)


@dataclass(frozen=True)
class Dialect:
    name: str
    calls: Calls
    signs: tuple[str, ...] = ()  # a template of the family matches all of these patterns
    reasoning: Reasoning | None = None

    @property
    def has_channels(self) -> bool:
        """Whether a reply is a series of messages with headers, as gpt-oss writes it."""
        return self.reasoning == REASONING["gpt-oss"]

    @property
    def markup(self) -> str:
        """All forms run together, to tell whether a token is one of this dialect's markers."""
        forms = [*astuple(self.calls), *self.calls.stray_heads, *(astuple(self.reasoning) if self.reasoning else ())]
        forms += [CHANNEL_TURN, CHANNEL_ANSWER] if self.has_channels else []
        return " ".join(form for form in forms if isinstance(form, str))


CHANNEL_TURN = "<|start|>assistant"
CHANNEL_ANSWER = "<|channel|>final<|message|>"
CHANNEL_REASONING = "analysis"

REASONING = {
    "gpt-oss": Reasoning(f"<|channel|>{CHANNEL_REASONING}<|message|>", "<|end|>"),
    "gemma4": Reasoning("<|channel>thought", "<channel|>"),
    "mistral": Reasoning("[THINK]", "[/THINK]"),
    "seed": Reasoning("<seed:think>", "</seed:think>"),
    "think": Reasoning("<think>", "</think>"),
}

_JSON_HEAD = '{"name": "NAME", "arguments": '
_HERMES = Calls("<tool_call>", "\n" + _JSON_HEAD, "}\n</tool_call>", "\n<tool_call>")
_QWEN_XML = replace(
    _HERMES,
    head="\n<function=NAME>\n",
    member="<parameter=KEY>\nVALUE\n</parameter>\n",
    tail="</function>\n</tool_call>",
    opener_optional=True,
)
_GLM = Calls(
    "<tool_call>",
    "NAME",
    "</tool_call>",
    "<tool_call>",
    member="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
    end_of_turn="<|observation|>",
)
_GLM_45 = replace(
    _GLM, head="NAME\n", between="\n<tool_call>", member="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n"
)
_GEMMA = Calls(
    "<|tool_call>", "call:NAME", "<tool_call|>", "<|tool_call>", quote=GEMMA_QUOTE, end_of_turn="<|tool_response>"
)
_GPT_OSS = Calls("<|channel|>commentary to=functions.", "NAME <|constrain|>json<|message|>", end_of_turn="<|call|>")
_LLAMA = Calls(
    "<|python_tag|>",
    '{"name": "NAME", "parameters": ',
    "}",
    stray_heads=("<function=NAME>",),
    opener_optional=True,
    opener_written=False,
    end_of_turn="<|eom_id|>",
)
_MISTRAL_HEADS = ("NAME[ARGS]", "NAME[CALL_ID]ID[ARGS]", "NAME")
_MISTRAL = Calls("[TOOL_CALLS]", "NAME[ARGS]", between="[TOOL_CALLS]", stray_heads=_MISTRAL_HEADS, id_form="DIGEST")
_MISTRAL_NEMO = replace(_MISTRAL, lead="[", head=_JSON_HEAD, tail="}", between=", ", closer="]")
_DEEPSEEK = Calls(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    between="",
    closer="<｜tool▁calls▁end｜>",
    opener_optional=True,
)
_DEEPSEEK_R1 = replace(
    _DEEPSEEK,
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    between="\n",
)
_DSML = Calls(
    "<｜DSML｜function_calls>",
    '\n<｜DSML｜invoke name="NAME">\n',
    "</｜DSML｜invoke>",
    between="",
    closer="\n</｜DSML｜function_calls>",
    member='<｜DSML｜parameter name="KEY" string="IS_STRING">VALUE</｜DSML｜parameter>\n',
    opener_optional=True,
    telltale="<｜DSML｜",
)
_DSML_4 = replace(_DSML, opener="<｜DSML｜tool_calls>", closer="\n</｜DSML｜tool_calls>")
_KIMI = Calls(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>functions.NAME:ID<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    between="",
    closer="<|tool_calls_section_end|>",
    stray_heads=("<|tool_call_begin|>NAME:ID<|tool_call_argument_begin|>",),
    opener_optional=True,
    id_form="functions.NAME:ID",
)

# The first whose signs all appear wins, so the more particular come first.
DIALECTS = {
    dialect.name: dialect
    for dialect in (
        Dialect("gpt-oss", _GPT_OSS, (r"<\|channel\|>analysis", r"functions\."), REASONING["gpt-oss"]),
        Dialect("gemma4", _GEMMA, (r"<\|tool_call>call:",), REASONING["gemma4"]),
        Dialect("qwen-xml", _QWEN_XML, ("<tool_call>", "<function=", "<parameter=")),
        Dialect("glm", _GLM_45, ("<tool_call>", r"</arg_key>(\n|\\n)")),
        Dialect("glm-4.7", _GLM, ("<tool_call>", "<arg_key>")),
        Dialect("hermes", _HERMES, ("<tool_call>(?!</)", '"arguments')),
        Dialect("mistral-small-3.2", replace(_MISTRAL, head=_MISTRAL_HEADS[1]), (r"\[TOOL_CALLS]", r"\[CALL_ID]")),
        Dialect("mistral", _MISTRAL, (r"\[TOOL_CALLS]", r"\[ARGS]")),
        Dialect("mistral-nemo", _MISTRAL_NEMO, (r"\[TOOL_CALLS]",)),
        Dialect("deepseek-v3.2", _DSML, ("｜DSML｜", "function_calls>")),
        Dialect("deepseek-v4", _DSML_4, ("｜DSML｜", "tool_calls>")),
        Dialect("deepseek-r1", _DEEPSEEK_R1, ("<｜tool▁calls▁begin｜>", "```json")),
        Dialect("deepseek-v3.1", _DEEPSEEK, ("<｜tool▁calls▁begin｜>",)),
        Dialect("kimi-k2", _KIMI, (r"<\|tool_calls_section_begin\|>",)),
        Dialect("llama3", _LLAMA, (r"<\|start_header_id\|>", '"parameters": ')),
        Dialect("generic", _HERMES),
    )
}


def detect(template: str, tokens: Container[str], name: str = "auto", reasoning: str = "auto") -> Dialect:
    """Find a model's dialect from its template and its special `tokens`, unless the settings name one."""
    matching = (d for d in DIALECTS.values() if all(re.search(sign, template) for sign in d.signs))
    dialect = DIALECTS.get(name) or next(matching)
    if reasoning != "auto":
        return replace(dialect, reasoning=REASONING.get(reasoning))
    if dialect.reasoning:
        return dialect
    pairs = [pair for key, pair in REASONING.items() if key != "gpt-oss"]
    return replace(dialect, reasoning=next((p for p in pairs if p.close in template or p.close in tokens), None))
