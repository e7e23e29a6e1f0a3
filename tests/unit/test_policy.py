"""For any text, token boundaries, stops and budget, the policy agrees with a reference that rereads everything."""

import codecs
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.parsing import named
from workers.messages import Cause, Kind, Limits
from workers.policy import Lexicon, Policy
from workers.text.parser import Expectation, Parser, Phase

THINKING = named("hermes")
_ATOMS = ["a", "b", "ab", " ", "\n", "\n\n", "é", "🍵", "<", "<think>", "</think>", "</th"]
_BROKEN = [b"\xff", b"\xf0\x9f", b"\x80"]


@st.composite
def token_pieces(draw):
    atoms = st.sampled_from([atom.encode() for atom in _ATOMS] + _BROKEN)
    raw = draw(st.sampled_from([b"", b"", b"<think>", b"\n<think>\n"])) + b"".join(draw(st.lists(atoms, max_size=14)))
    cuts = sorted(draw(st.sets(st.integers(0, len(raw)))) | {0, len(raw)})
    return [raw[start:end] for start, end in pairwise(cuts)]


stop_lists = st.lists(st.text("ab \né🍵<\ufffd", min_size=1, max_size=4), max_size=4).map(tuple)


def split(text, phase, is_final):
    """The reasoning and the answer in `text`. Unless it is final, the answer leaves out what is still in doubt."""
    if phase is Phase.ANSWER:
        return "", text
    reasoning = ""
    if phase is Phase.OPENING:
        if not (opening := re.match(r"\s*<(/?)think>", text)):
            in_doubt = any(marker.startswith(text.lstrip()) for marker in ("<think>", "</think>"))
            return "", "" if in_doubt and not is_final else text
        text, phase = text[opening.end() :], Phase.ANSWER if opening[1] else Phase.REASONING
    if phase is Phase.REASONING:
        reasoning, closed, text = re.sub(r"\A( *\n)*", "", text).partition("</think>")
        reasoning = reasoning.rstrip("\n") if closed else reasoning
    answer = re.sub(r"\A( *\n)*", "", text)
    return reasoning, answer if answer.strip(" ") or is_final else ""


def reference(pieces, limits, phase):
    seen = ""
    for count in range(1, len(pieces) + 2):
        ends_turn, spent = count > len(pieces), count == limits.max_tokens
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(b"".join(pieces[:count]))
        reasoning, answer = split(text, phase, is_final=ends_turn or spent)
        ends = range(len(seen) + 1, len(answer) + 1) if count > limits.min_tokens else ()
        for end in ends:
            if matches := [stop for stop in limits.stop if answer[:end].endswith(stop)]:
                stop = max(matches, key=len)
                return reasoning, answer[: end - len(stop)], count, (Cause.STOP_STRING, "stop", stop)
        if ends_turn or spent:
            ending = (Cause.END_OF_TURN, "stop", None) if ends_turn else (Cause.MAX_TOKENS, "length", None)
            return reasoning, answer, count, ending
        seen = answer
    raise AssertionError("the turn always ends")


def judge(pieces, limits, phase=Phase.ANSWER, room=1000, every=1):
    """Returns the policy, and what it showed after each token, if asked after `every` so many."""
    expectation = Expectation() if phase is Phase.ANSWER else Expectation(THINKING, phase, phase is Phase.REASONING)
    policy = Policy(limits, room, Lexicon([*pieces, b"<end>"], frozenset([len(pieces)])), Parser(expectation))
    shown = []
    while not policy.ending:
        policy.accept(policy.tokens)
        shown.append(policy.take_parts() if policy.ending or policy.tokens % every == 0 else [])
    return policy, shown


def joined(shown, kind):
    return "".join(part.text for parts in shown for part in parts if part.kind is kind)


@settings(max_examples=1500)
@given(
    token_pieces(),
    stop_lists,
    st.none() | st.integers(1, 20),
    st.integers(0, 3),
    st.sampled_from(Phase),
    st.sampled_from([1, 3, 100]),
)
@pytest.mark.thorough
def test_the_policy_agrees_with_the_reference(pieces, stops, budget, min_tokens, phase, every):
    limits = Limits(max_tokens=budget, min_tokens=min_tokens, stop=stops)
    policy, shown = judge(pieces, limits, phase, every=every)
    outcome = joined(shown, Kind.REASONING), joined(shown, Kind.TEXT), policy.tokens, policy.ending[:3]
    assert outcome == reference(pieces, limits, phase)


@settings(max_examples=300)
@given(token_pieces(), stop_lists)
def test_only_what_could_become_a_stop_is_held_back(pieces, stops):
    _, shown = judge(pieces, Limits(stop=stops))
    for count in range(1, len(shown)):
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(b"".join(pieces[:count]))
        held = text.removeprefix(joined(shown[:count], Kind.TEXT))
        assert not held or any(stop.startswith(held) for stop in stops)


def test_the_window_and_the_budget_are_told_apart():
    pieces = [b"a"] * 9
    assert judge(pieces, Limits(max_tokens=4), room=4)[0].ending.cause is Cause.MAX_TOKENS
    assert judge(pieces, Limits(max_tokens=5), room=4)[0].ending.cause is Cause.CONTEXT_WINDOW
    assert judge(pieces, Limits(), room=4)[0].ending[:3] == (Cause.CONTEXT_WINDOW, "length", None)


def test_a_deadline_releases_held_text():
    policy = Policy(Limits(stop=("blue sky",)), 9, Lexicon([b"it is blue"], frozenset()), Parser(Expectation()))
    policy.accept(0)
    assert policy.take_parts() == [(Kind.TEXT, "it is ")]
    policy.expire()
    assert policy.take_parts() == [(Kind.TEXT, "blue")]
    assert policy.ending[:3] == (Cause.DEADLINE, "length", None)
