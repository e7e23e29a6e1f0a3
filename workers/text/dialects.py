"""How a model writes reasoning, answers and tool calls. The parser and the grammars both read these.

Forms are spelt as the template writes them, with NAME, ID, KEY, IS_STRING, TYPE and VALUE as holes.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass

from workers.messages import Json

TOOL_NAME = r"[\w.:/-]{1,128}"
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

# A tag may have a token for each bracket, as in <|open|>call<|sep|>, or a token before it, as in ]<]name[>[<call>.
_TAG_PREFIX = r"\]<\]\w+\[>\["
TAG = re.compile(
    r"<\|(?:open|close)\|>\w+<\|sep\|>|\[/?[A-Z][A-Z_ ]+\]"
    rf'|(?:{_TAG_PREFIX})?<(?![^<>]*\b(?:NAME|ID|KEY)\b)(?:\|"\||[^<>="\n]{{1,64}})>'
)
PIECE = re.compile(rf"{TAG.pattern}|{_TAG_PREFIX}|```|\w+|(?s:.)")
TELLTALE = re.compile(rf"｜\w+｜|<\|\w+\|>|{_TAG_PREFIX}")  # part of a tag that no prose holds


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


@dataclass(frozen=True)
class Reasoning:
    open: str
    close: str
    lead: str = ""  # the whitespace that the template writes before `open`


@dataclass(frozen=True)
class Framing:
    """The markup around an answer, none of which is shown."""

    opens: tuple[str, ...] = ()  # the first is for an answer without calls
    closes: tuple[str, ...] = ()
    gap: str = ""  # between one part of a reply and the next

    @property
    def empty_answer(self) -> str:
        """Which some families write before their calls."""
        return self.opens[0] + self.closes[0] + self.gap if self.opens and self.closes else ""

    @property
    def marks(self) -> list[str]:
        """What can be told from prose anywhere, the longest first."""
        tagged = [form for form in (*self.opens, *self.closes, self.gap) if TAG.search(form)]
        joined = [self.gap + form for form in self.opens if self.gap and form not in tagged]
        return sorted({*tagged, *joined}, key=lambda form: (-len(form), form))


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
    separator: str = ""  # between members
    quote: str = '"'
    item: str = ""  # where lists and objects are members within members, the key of a list's items
    is_python: bool = False  # values may be Python's literals
    has_cdata: bool = False
    stray_heads: tuple[str, ...] = ()
    opener_written: bool = True  # if not, a reply can begin with a head
    id_form: str = ""  # the only ids that the template accepts in history
    end_of_turn: str = ""

    @property
    def is_tagged(self) -> bool:
        """Whether each value stands between tags, so that a string needs no quotes."""
        return bool(self.member) and not self.member.endswith("VALUE")

    @property
    def markup(self) -> str:
        return " ".join(form for form in (*astuple(self), *self.stray_heads) if isinstance(form, str))

    def write(self, calls: list[tuple[str, Json]]) -> str:
        bodies = [
            re.sub(r"\bID\b", str(i), self.head).replace("NAME", name) + self._spell(arguments) + self.tail
            for i, (name, arguments) in enumerate(calls)
        ]
        return self.opener * self.opener_written + self.lead + (self.between or "\n").join(bodies) + self.closer

    def _spell(self, arguments: Mapping[str, object]) -> str:
        def member(key: str, value: object) -> str:
            form = self.member.replace("IS_STRING", dumps(isinstance(value, str))).replace("TYPE", type_name(value))
            before, after = (side.replace("KEY", key) for side in form.split("VALUE"))
            return before + (value if isinstance(value, str) and self.is_tagged else dumps(value)) + after

        return self.separator.join(member(*item) for item in arguments.items()) if self.member else dumps(arguments)


CHANNEL_TURN = "<|start|>assistant"
CHANNEL_ANSWER = "<|channel|>final<|message|>"
CHANNEL_REASONING = "analysis"
CHANNELS = Reasoning(f"<|channel|>{CHANNEL_REASONING}<|message|>", "<|end|>")


@dataclass(frozen=True)
class Dialect:
    name: str
    calls: Calls
    reasoning: Reasoning | None = None
    framing: Framing = Framing()

    @property
    def has_channels(self) -> bool:
        """Whether a reply is a series of messages with headers, as gpt-oss writes it."""
        return self.reasoning == CHANNELS

    @property
    def markup(self) -> str:
        """All forms run together, to tell whether a token is one of this dialect's markers."""
        forms = [self.calls.markup, *self.framing.marks, *(astuple(self.reasoning) if self.reasoning else ())]
        return " ".join([*forms, CHANNEL_TURN, CHANNEL_ANSWER] if self.has_channels else forms)
