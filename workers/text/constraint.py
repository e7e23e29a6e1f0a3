"""Compile grammars with llguidance, and follow one reply through one."""

import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from workers.errors import RequestError
from workers.messages import Json, Tool
from workers.text import schemas
from workers.text.dialects import Dialect
from workers.text.grammar import Demand, Unenforceable, write_grammar
from workers.text.parser import Phase
from workers.text.vocabulary import Vocabulary

T = TypeVar("T")
_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance does not report a grammar's size, but the memory that it holds follows the time that it took to build.
_CACHED_GRAMMARS, _CACHED_SECONDS = 64, 1.0
# llguidance bounds each call. These bound their sum, since all streams wait while the engine's thread is in one.
_SPARE_SECONDS, _SECONDS_A_TOKEN = 2.0, 0.02

_OUR_PLACES = r"(?m)^\s*\d* *\|.*|at \d+\(\d+\): |failed to compile JSON schema: |<non-verbose/>|^\s*\^+$"
_PLAIN_WORDS = {
    r'Unimplemented keys: \["(.*?)"': r"the keyword \1 is not supported",
    r"oneOf constraints": "oneOf needs branches that cannot overlap; use anyOf",
    r"Unknown format: (\S*)": r"the format \1 is not supported",
    r"is not present in a registry": "$ref must point inside the schema, because nothing is fetched",
    r"Pointer '(.*)' does not exist": r"$ref leads nowhere: #\1",
    r"regex parse error.*error: (.*)": r"in a pattern, \1",
    r"lookarounds not supported": "in a pattern, word boundaries and inner anchors are not supported",
    r"NoExtensionBias|anyOf is empty": "nothing can match it",
    r"(?i)too many (?:items|expr|states)|too big|row has \d+ items|fuel": "it is too large or too ambiguous",
    r"^panic: ": "it is too large for the grammar engine",  # its own bounds are assertions, with a backtrace
}


@dataclass
class _Allowance:
    """The CPU time that one request's choices may still spend on their grammar."""

    seconds: float = _SPARE_SECONDS


@dataclass
class Constraint:
    _matcher: LLMatcher
    _vocabulary: Vocabulary
    _param: str
    tools: Mapping[str, Json]  # each tool's schema as it is enforced, which may be looser than it was sent
    _opener: str  # of the reasoning, while the reply may still begin with it
    _opened: bytes = b""
    _allowance: _Allowance = field(default_factory=_Allowance)
    _own: LLMatcher | None = None  # copied from the shared matcher at first need

    def copy(self) -> "Constraint":
        return replace(self)

    @property
    def finished(self) -> bool:
        return self._own is not None and self._own.is_stopped()

    def consume(self, token: int) -> None:
        self._allowance.seconds = min(_SPARE_SECONDS, self._allowance.seconds + _SECONDS_A_TOKEN)
        tokens = [token]
        if opener := self._opener.encode():
            self._opened = (self._opened + self._vocabulary.table.pieces[token]).lstrip()
            if self._opened.startswith(opener):  # what the token holds beyond it is reasoning, not the answer's start
                self._own, tokens = None, self._vocabulary.encode(self._opener, continues=True)
            if self._opened == opener or not opener.startswith(self._opened):
                self._opener = ""
        self._run(lambda matcher: matcher.consume_tokens(tokens))

    def forced_tokens(self) -> list[int]:
        with suppress(RequestError):  # the mask, which comes next, raises it where the engine expects errors
            return self._run(LLMatcher.compute_ff_tokens)
        return []

    def allowed(self) -> NDArray[np.intp]:
        bits = np.frombuffer(self._run(LLMatcher.compute_bitmask), np.uint8)
        size = len(self._vocabulary.table.pieces)
        return np.unpackbits(bits, count=size, bitorder="little").view(np.bool_).nonzero()[0]

    def _run(self, work: Callable[[LLMatcher], T]) -> T:
        if self._allowance.seconds < 0:
            raise _refusal(self._param, "following it takes too much time for each token")
        began = time.thread_time()
        matcher = self._own = self._own or self._matcher.deep_copy()
        result = work(matcher)
        self._allowance.seconds -= time.thread_time() - began
        if matcher.is_error():
            raise _refusal(self._param, matcher.get_error())
        return result


class _TokenizerForGrammars:
    """The shape that llguidance's TokenizerWrapper asks for. Forced text goes through our own safe encoder."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, end_tokens: list[int]) -> None:
        self._vocabulary = vocabulary
        self.tokens, self.eos_token_id = vocabulary.table.pieces, end_tokens[0]
        self.special_token_ids = sorted({*vocabulary.markers.values(), *vocabulary.table.control, *end_tokens})

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.encode(self._vocabulary.guard(text.decode()), continues=True)


class GrammarCompiler:
    """Safe to call from several threads. llguidance compiles without the GIL, so streams go on meanwhile."""

    def __init__(self, vocabulary: Vocabulary, end_tokens: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        ends = sorted(end_tokens) or [0]
        self._tokenizer = LLTokenizer(TokenizerWrapper(_TokenizerForGrammars(vocabulary, ends)), eos_token=ends)
        self._cache: dict[str, tuple[Constraint, float]] = {}  # the least recently used comes first
        self._lock = threading.Lock()

    def compile(self, demand: Demand, dialect: Dialect | None) -> Constraint:
        """Returns a request's prototype, of which each choice takes a copy."""
        key, began = repr((demand, dialect)), time.thread_time()
        entry = self._cache.get(key) or (self._compile(demand, dialect), time.thread_time() - began)
        with self._lock:
            self._cache.pop(key, None)
            self._cache[key] = entry
            while len(self._cache) > 1 and (
                len(self._cache) > _CACHED_GRAMMARS or sum(cost for _, cost in self._cache.values()) > _CACHED_SECONDS
            ):
                del self._cache[next(iter(self._cache))]
        return replace(entry[0], _allowance=_Allowance())

    def _compile(self, demand: Demand, dialect: Dialect | None) -> Constraint:
        if demand.format:  # first by itself, since a fault behind reasoning would show only in the middle of a reply
            alone = self._require(Demand(format=demand.format), None, demand.format.param)
            if not dialect:
                return alone
        tools = [replace(tool, parameters=schemas.rewritten(tool.parameters, schemas.respelt)) for tool in demand.tools]
        with suppress(Unenforceable):
            return self._build(replace(demand, tools=tuple(tools)), dialect)
        # Find the tool at fault: refuse it if it is strict, and loosen it if not.
        tools = [self._enforceable(tool, dialect) for tool in tools]
        with suppress(Unenforceable):
            return self._build(replace(demand, tools=tuple(tools)), dialect)
        tools = [tool if tool.strict else replace(tool, parameters={"type": "object"}) for tool in tools]
        return self._require(replace(demand, tools=tuple(tools)), dialect, "tools")  # too large together

    def _enforceable(self, tool: Tool, dialect: Dialect | None) -> Tool:
        exact = tool.parameters
        for schema in (exact, schemas.rewritten(exact, schemas.loosened), schemas.outline(exact)):
            try:
                self._build(Demand(tools=(replace(tool, parameters=schema),), call_required=True), dialect)
                return replace(tool, parameters=schema)
            except Unenforceable as reason:
                if tool.strict:
                    raise _refusal("tools", str(reason), f"the strict tool {tool.name}") from None
        return replace(tool, parameters={"type": "object"})

    def _require(self, demand: Demand, dialect: Dialect | None, param: str) -> Constraint:
        try:
            return self._build(demand, dialect)
        except Unenforceable as reason:
            raise _refusal(param, str(reason)) from None

    def _build(self, demand: Demand, dialect: Dialect | None) -> Constraint:
        try:
            grammar = write_grammar(demand, dialect, self._vocabulary)
        except RecursionError:
            raise Unenforceable("$ref leads too deep") from None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults show only now, and copies inherit the work
        if matcher.is_error():
            raise Unenforceable(matcher.get_error())
        opener = dialect.reasoning.open if dialect and dialect.reasoning and demand.phase is Phase.OPENING else ""
        param = demand.format.param if demand.format else "tools"
        return Constraint(matcher, self._vocabulary, param, {t.name: t.parameters for t in demand.tools}, opener)


def _refusal(param: str, reason: str, subject: str = "this") -> RequestError:
    """llguidance's reasons speak of its own workings and quote our grammar, which mean nothing to the caller."""
    reason = " ".join(re.sub(_OUR_PLACES, "", reason).split())
    plain = (match.expand(words) for sign, words in _PLAIN_WORDS.items() if (match := re.search(sign, reason)))
    message = f"{param}: {subject} cannot be enforced: {next(plain, reason)[:400]}."
    return RequestError(message, param, "unenforceable_format")
