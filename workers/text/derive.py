"""Find a model's dialect by rendering sample turns through its template, and reading what stands around their words."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from itertools import product, takewhile

from workers.messages import Json, Kind
from workers.text.dialects import CHANNELS, PIECE, TAG, Calls, Dialect, Framing, Reasoning, dumps
from workers.text.parser import Expectation, Parser
from workers.text.presets import CALLS, KNOWN_BY_OPENER, REASONING
from workers.text.schemas import Schema

Render = Callable[[list[Json], Json], str]  # messages and variables to text, which is empty if the template fails

_ASKED, _SAID, _MUSED, _RESULT = "Qasked", "Qsaid", "Qmused", "Qresult"
_WORDS = {"qkey_a": "Qvalue", "qkey_b": "Qvalue"}
_NAMES = ("qtool_a", "qtool_b")
_HOLES = {r"qtool_[ab]": "NAME", r"qkey_[ab]": "KEY", "Qvalue": "VALUE", r"qcallid0\d|(?<![\w|])\d(?![\w|])": "ID"}
_PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": "It."} for key in _WORDS}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "It.", "parameters": _PARAMETERS}} for name in _NAMES
]
_OBJECT_START = re.compile(r'\{\s*"?KEY"?\s*:\s*(?P<quote>\S+)\Z')


def find_dialect(
    render: Render,
    source: str,
    tokens: Collection[str],
    ends: Collection[str] = (),
    name: str = "auto",
    reasoning: str = "auto",
) -> Dialect:
    """`tokens` are the model's special tokens, and `ends` those that end a turn. Settings may name either part."""
    # gpt-oss writes its headers in more ways than its template does, so it has a parser of its own.
    has_channels = name == "gpt-oss" or (name == "auto" and "<|channel|>analysis" in source and "functions." in source)
    if has_channels or reasoning == "gpt-oss":
        markers = CHANNELS if reasoning == "auto" else REASONING.get(reasoning)
        name = "gpt-oss" if name == "auto" else name
        return Dialect(name, CALLS[name], markers)

    def is_known(marker: str) -> bool:
        return marker in source or marker in tokens

    samples = _Samples(render, ends)
    listed = (pair for pair in REASONING.values() if pair != CHANNELS and is_known(pair.close))
    own = samples.reasoning() or (REASONING["gemma4"] if name == "gemma4" else next(listed, None))
    markers = own if reasoning == "auto" else REASONING.get(reasoning)
    framing = samples.framing(own)
    if name == "auto":
        if calls := samples.calls(own, framing):
            framing = replace(framing, gap=framing.gap or calls.opener * (not calls.opener_written))
            name, calls = _with_lore(calls)
            return Dialect(name, calls, markers, framing)
        name = next((known for known in KNOWN_BY_OPENER if is_known(CALLS[known].opener)), "generic")
    return Dialect(name, CALLS[name], markers, framing)


def _with_lore(calls: Calls) -> tuple[str, Calls]:
    """Name a syntax that is a preset's, and add what that family's models write although no template does."""

    def outline(form: Calls) -> str:
        return form.opener * form.opener_written + form.head + form.member + form.quote

    for same in (lambda text: text, lambda text: "".join(text.split())):
        for name, known in CALLS.items():
            if same(outline(known)) == same(outline(calls)):
                return name, replace(
                    calls,
                    opener=known.opener,
                    stray_heads=known.stray_heads,
                    id_form=known.id_form,
                    end_of_turn=calls.end_of_turn or known.end_of_turn,
                )
    return "derived", calls


class _Samples:
    def __init__(self, render: Render, ends: Collection[str]) -> None:
        self._render = render
        self._prompt = self._after_question([], add_generation_prompt=True)
        self._answer = self._after_question([_turn(_SAID)])
        # Some templates end a turn only when another follows it.
        self._ending = self._answer.partition(_SAID)[2].strip()
        followed = self._after_question([_turn(_SAID), {"role": "user", "content": _RESULT}]).partition(_SAID)[2]
        guesses = _tags(self._ending)[-1:] or [self._ending] * bool(self._ending) or _first_tag(followed)
        self._true_ends = [end for end in ends if end]
        self._ends = self._true_ends + guesses * (_before(self._ending, self._true_ends) == self._ending)

    def reasoning(self) -> Reasoning | None:
        for text in self._after_question([_turn(_SAID, _MUSED)]), self._calling([_WORDS], thought=_MUSED):
            before, _, after = text.partition(_MUSED)
            if not (close := _first_tag(after)):
                continue
            if (own := before.removeprefix(_shared_start(before, self._prompt))).strip():
                return Reasoning(own.strip(), close[0], own[: len(own) - len(own.lstrip())])
            # The prompt opens it, with its last tag and any words after that.
            opened = before if close[0] in self._prompt.removeprefix(before) else self._prompt
            if tags := list(TAG.finditer(opened)):
                return Reasoning(opened[tags[-1].start() :].strip(), close[0])
        return None

    def framing(self, markers: Reasoning | None) -> Framing:
        if _SAID not in self._answer:
            return Framing()
        opening = self._own_part(self._answer, markers).partition(_SAID)[0]
        closes, gap = _tags(_before(self._ending, self._true_ends)), ""
        if markers:
            between = self._after_question([_turn(_SAID, _MUSED)]).partition(_MUSED)[2].partition(_SAID)[0]
            gap = between.partition(markers.close)[2].removesuffix(opening).strip()
            closes += [markers.close] * bool(gap)
            closes += [markers.close.replace("[BEGIN ", "[END ")] * markers.close.startswith("[BEGIN ")
        before_calls, has_text, _ = self._own_part(self._calling([_WORDS], _SAID), markers).partition(_SAID)
        opens = [opening, before_calls] if has_text and opening.strip() and _NAMES[0] not in before_calls else [opening]
        return Framing(tuple(dict.fromkeys(filter(str.strip, opens))), tuple(dict.fromkeys(closes)), gap)

    def calls(self, markers: Reasoning | None, framing: Framing) -> Calls | None:
        """None unless the template renders calls, in a way that the parser then reads back."""
        for count in (2, 1):
            text = self._own_part(self._calling([_WORDS] * count), markers).removeprefix(framing.empty_answer)
            text, end_of_turn = self._without_ending(text)
            form = text
            for words, hole in _HOLES.items():
                form = re.sub(words, hole, form)
            parts = form.split("VALUE")
            if len(parts) == 2 * count + 1 and (calls := self._read_form(parts, framing.gap)):
                id_form = "DIGEST" * ("qcallid" in text)
                calls = replace(calls, end_of_turn=end_of_turn, id_form=id_form)
                is_writable = not any(end in calls.opener for end in self._true_ends)
                if is_writable and _parsed(text, calls, framing) == [(name, dumps(_WORDS)) for name in _NAMES[:count]]:
                    return calls
        return None

    def _read_form(self, parts: list[str], gap: str) -> Calls | None:
        """`parts` is what stands before, between and after the values of one or two calls of two arguments each."""
        first, inner, middle, last = parts[0], parts[1], parts[2], parts[-1]
        if (start := _OBJECT_START.search(first)) and (end := re.match(re.escape(start["quote"]) + r"\s*\}", last)):
            before, after, calls = start[0], end[0], Calls("", "", quote=start["quote"])
            calls = replace(calls, separator="".join(re.findall(r",\s*", inner)))
        else:
            after = _shared_start(inner, last)
            before = _shared_end(inner.removeprefix(after), first)
            if "KEY" not in before:
                return None
            calls = self._read_members(before, after, inner.removeprefix(after).removesuffix(before))
        first, last = first.removesuffix(before), last.removeprefix(after)
        head, tail, between = first, last, None
        if len(parts) > 3:
            middle = middle.removeprefix(after).removesuffix(before)
            head = _shared_end(first, middle)
            tail = _shared_start(middle.removesuffix(head), last)
            between = middle.removesuffix(head).removeprefix(tail)
        if "NAME" not in head:
            return None
        calls = replace(
            calls, tail=tail.removeprefix(', "id": "ID"'), between=between, closer=last.removeprefix(tail).rstrip()
        )
        return _with_opener(calls, first.removesuffix(head).lstrip(), head, gap)

    def _read_members(self, before: str, after: str, separator: str) -> Calls:
        """See how the form changes with the kind of value."""

        def spelt(value: object) -> str:
            return self._calling([{"qkey_a": value}]).partition("qkey_a")[2]

        for_text, for_number = before.partition("KEY")[2], spelt(424242).partition("424242")[0]
        nested = spelt([{"qinner": True}])
        item = re.search(re.escape(before).replace("KEY", r"(\w+)"), nested.partition("qinner")[0])
        calls = Calls("", "", separator=separator, is_python="'qinner'" in nested, item=item[1] if item else "")
        if for_text == for_number + after:  # only a string has quotes
            return replace(calls, member=before.removesuffix(after) + "VALUE", is_python=True)
        if for_text != for_number:
            before = (
                re.sub(r"\btrue\b", "IS_STRING", before) if "true" in for_text else before.replace("string", "TYPE")
            )
        return replace(calls, member=f"{before}VALUE{after}", has_cdata="<![CDATA[" in spelt("a<\nb"))

    def _own_part(self, text: str, markers: Reasoning | None) -> str:
        """What the model itself would write of `text`, less an empty block of reasoning."""
        text = text.removeprefix(_shared_start(text, self._prompt))
        skipped = [*_tags(self._prompt.rstrip())[-1:], *((markers.open, markers.close) if markers else ())]
        for form in skipped:
            if text.lstrip().startswith(form):
                text = text.lstrip().removeprefix(form)
        return text

    def _without_ending(self, text: str) -> tuple[str, str]:
        """The calls in `text`, and the tag that ends a calling turn if it is not the usual one."""
        body, value, last = text.rstrip().rpartition("Qvalue")
        trailer = _shared_end(last, self._ending)
        if len(TAG.sub(" ", trailer).split()) > 2:  # instructions that follow every conversation
            return body + value + last.removesuffix(trailer), ""
        if _before(last, self._ends) != last:
            own_end = []
        elif self._ending:
            own_end = _tags(last)[-1:]
        else:
            results = self._calling([_WORDS], has_results=True).partition(_RESULT)[0].rpartition("Qvalue")[2]
            own_end = _first_tag(results.removeprefix(_shared_start(results, last)))
        ends = [*self._ends, *own_end]
        return body + value + _before(last, ends).rstrip(), next((end for end in own_end if end not in self._ends), "")

    def _calling(self, arguments: list[Json], text: str = "", thought: str = "", has_results: bool = False) -> str:
        """A turn that calls, in the first of the ways to send one that the template shows."""
        spellings: list[Callable[[Json], object]] = [dict, dumps]
        ids = ("qcallid0{0}", "functions.{1}:{0}")
        for id_form, content, spell in product(ids, (text, text or None), spellings):
            calls = [
                {
                    "id": id_form.format(i, name),
                    "type": "function",
                    "function": {"name": name, "arguments": spell(each)},
                }
                for i, (name, each) in enumerate(zip(_NAMES, arguments, strict=False))
            ]
            result = {"role": "tool", "content": _RESULT, "tool_call_id": calls[0]["id"], "name": _NAMES[0]}
            shown = self._after_question([_turn(content, thought) | {"tool_calls": calls}, *[result] * has_results])
            if _NAMES[0] in shown and "qkey_a" in shown:
                return shown
        return ""

    def _after_question(self, messages: list[Json], add_generation_prompt: bool = False) -> str:
        variables = {"add_generation_prompt": add_generation_prompt, "enable_thinking": True, "thinking": True}
        messages = [{"role": "user", "content": _ASKED}, *messages]
        filled = [{"reasoning_content": ""} | message for message in messages]  # some insist on it
        texts = (
            self._render(each, variables | {"tools": tools}) for tools in (_TOOLS, None) for each in (messages, filled)
        )
        return next(filter(None, texts), "").rpartition(_ASKED)[2]


def _with_opener(calls: Calls, section: str, head: str, gap: str) -> Calls:
    """Decide what announces a call: what opens the whole `section` of calls, or else the start of each."""
    if section:
        opener = section.rstrip("[ \n") if TAG.search(section) else section.rstrip()
        return replace(calls, opener=opener, lead=section.removeprefix(opener), head=head)
    start = re.split(r"NAME|\bID\b", head)[0]
    if tags := list(TAG.finditer(start)):
        start = start[: tags[-1].end()]
    elif not start.lstrip().startswith("<"):  # only what separates calls can announce one after text
        joint = (calls.between or "").strip(", \n")
        return replace(calls, opener=gap if gap and joint.endswith(gap) else joint, head=head, opener_written=False)
    between = None if calls.between is None else calls.between + start
    return replace(calls, opener=start.lstrip(), head=head.removeprefix(start), between=between)


def _parsed(text: str, calls: Calls, framing: Framing) -> list[tuple[str, str]]:
    """The calls in `text`, and any text that is left over as one more."""
    tools = dict.fromkeys(_NAMES, Schema(_PARAMETERS))
    parser, found = Parser(Expectation(Dialect("", calls, None, framing), tools=tools)), list[tuple[str, str]]()
    for kind, words in parser.feed(text) + parser.finish(by_model=True):
        if kind is Kind.ARGUMENTS:
            found[-1] = (found[-1][0], found[-1][1] + words)
        elif words.strip():
            found.append((words, ""))
    return found


def _turn(content: str | None, thought: str = "") -> Json:
    reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought) if thought else {}
    return {"role": "assistant", "content": content, **reasoning}


def _tags(text: str) -> list[str]:
    return TAG.findall(text)


def _first_tag(text: str) -> list[str]:
    """The tag that `text` begins with, if any."""
    return [tag[0]] if (tag := TAG.match(text.lstrip())) else []


def _before(text: str, ends: Iterable[str]) -> str:
    return text[: min((text.index(end) for end in ends if end in text), default=len(text))]


def _shared(one: Iterable[str], other: Iterable[str]) -> list[str]:
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _shared_start(one: str, other: str) -> str:
    """It ends between tags or words, never inside one."""
    return "".join(_shared(PIECE.findall(one), PIECE.findall(other)))


def _shared_end(one: str, other: str) -> str:
    return "".join(_shared(PIECE.findall(one)[::-1], PIECE.findall(other)[::-1])[::-1])
