"""Compile grammars with llguidance, and follow one reply through one."""

import json
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from workers.errors import RequestError
from workers.text import checks
from workers.text.dialects import Dialect, dumps
from workers.text.grammar import Demand, Grammar, write_grammar
from workers.text.lark import TooLarge, Unenforceable
from workers.text.parser import Phase
from workers.text.vocabulary import Vocabulary
from workers.text.watch import IsClosed, Watch, never

T = TypeVar("T")
_LIMITS = LLParserLimits(max_items_in_row=8000, verbose_errors=False)  # any key of any branch may come next
# llguidance does not report a grammar's size, but the memory that it holds follows the time that it took to build.
_CACHED_GRAMMARS, _CACHED_SECONDS = 64, 1.0
# llguidance bounds each call. These bound their sum, since all streams wait while the engine's thread is in one.
_SPARE_SECONDS, _SECONDS_A_TOKEN = 1.0, 0.02
_LONGEST_STRIDE = 64  # forced tokens that a choice takes without a step, since each costs the engine's thread time
_DEPTHS = (None, 6, 3, 1)  # how far a schema is followed, in each attempt at a grammar that is small enough
_SECONDS_AN_ATTEMPT = 3.0
_JSON_PIECE = re.compile(r'"(?:\\.|[^"\\])*+(?:"|\\?\Z)|\s*+[:,]\s*|\s+', re.DOTALL)
_ESCAPE = re.compile(r"(?i:\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|\\u(?!d[89a-f]|007f)[\da-f]{4})|\\.", re.ASCII)
_WORD_END = re.compile(r"[\w.+-]\Z")

_OUR_PLACES = r"(?m)^\s*\d* *\|.*|at \d+\(\d+\): |failed to compile JSON schema: |<non-verbose/>|^\s*\^+$"
_PLAIN_WORDS = {
    r"regex parse error.*error: (.*)": r"in a pattern, \1",
    r"lookarounds not supported": "in a pattern, word boundaries and inner anchors are not supported",
    r"NoExtensionBias|anyOf is empty": "nothing can match it",
    r"(?i)too many (?:items|expr|states)|too big|row has \d+ items|fuel": "it is too large or too ambiguous",
    r"^panic: ": "it is too large for the grammar engine",  # its own bounds are assertions, with a backtrace
}


class _Run(NamedTuple):
    """Tokens that the grammar forces. A long run comes with a matcher that has consumed it."""

    tokens: list[int]
    after: LLMatcher | None = None


@dataclass
class _Shared:
    """By one request's choices: the CPU time that they may still spend on their grammar, and its long runs."""

    seconds: float = _SPARE_SECONDS
    runs: dict[int, _Run] = field(default_factory=dict)  # by the hash of the tokens that lead there


@dataclass
class Constraint:
    _start: LLMatcher
    _matcher: LLMatcher  # shared, until this choice first has to change it
    _vocabulary: Vocabulary
    _param: str
    is_loose: bool  # a promised schema says more than the grammar does
    _opener: str  # of the reasoning, while the reply may still begin with it
    _opened: bytes = b""
    _shared: _Shared = field(default_factory=_Shared)
    _owns_matcher: bool = False
    _path: int = 0
    _run: _Run | None = None  # which the matcher has not seen yet; None until it is asked for
    _taken: int = 0  # of the run
    _stride: int = 0
    _ends_word: bool = False  # whitespace that the matcher never saw has ended the prefill's last number

    def copy(self) -> "Constraint":
        return replace(self)

    @property
    def finished(self) -> bool:
        return self._path != 0 and not self._taken and self._matcher.is_stopped()

    def consume(self, token: int) -> None:
        self._path = hash((self._path, token))
        run, taken = self._run or _Run([]), self._taken
        if self._overshoots_opener(token):  # what the token holds beyond it is reasoning, not the answer's start
            self._matcher, self._owns_matcher = self._start, False
            self._advance(self._vocabulary.encode(self._opened.decode(), continues=True))
        elif run.tokens[taken : taken + 1] != [token]:
            self._shared.seconds = min(_SPARE_SECONDS, self._shared.seconds + _SECONDS_A_TOKEN)
            self._advance([*run.tokens[:taken], token])
        elif taken + 1 < len(run.tokens):
            self._taken += 1
        elif run.after:
            self._matcher, self._owns_matcher, self._run, self._taken = run.after, False, None, 0
        else:
            self._advance(run.tokens)

    def try_text(self, text: str) -> bool:
        """Consume `text` if it may come next."""
        self._advance(self._run.tokens[: self._taken] if self._run else [])
        tokens = self._vocabulary.encode(self._vocabulary.guard(text), continues=True)
        if is_allowed := self._work(lambda matcher: matcher.validate_tokens(tokens)) == len(tokens):
            for token in tokens:
                self.consume(token)
        return is_allowed

    def forced_tokens(self) -> list[int]:
        if self._stride < _LONGEST_STRIDE:
            with suppress(RequestError):  # the mask, which comes next, raises it where the engine expects errors
                tokens = self._ahead().tokens[self._taken : self._taken + _LONGEST_STRIDE - self._stride]
                self._stride += len(tokens)
                return tokens
        return []

    def allowed(self) -> NDArray[np.intp]:
        self._stride = 0
        if tokens := self._ahead().tokens:
            return np.array([tokens[self._taken]])
        bits = np.frombuffer(self._work(LLMatcher.compute_bitmask), np.uint8)
        size = len(self._vocabulary.table.pieces)
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(np.bool_).nonzero()[0]
        if self._ends_word and not self._path:
            table = self._vocabulary.table
            return allowed[[token in table.end or table.pieces[token][:1] in b",]}" for token in allowed]]
        return allowed

    def after(self, prefill: str, is_json: bool) -> "Constraint":
        """A request's prototype, from which its choices go on. All that they share at the start is done here."""
        ends_word = False
        if is_json:  # the caller's whitespace and escapes are not the model's to choose
            tidy = _JSON_PIECE.sub(_tidied, prefill)
            ends_word = prefill[-1:].isspace() and bool(_WORD_END.match(tidy[-1:]))
            prefill = tidy.removesuffix(" ") if prefill.endswith((":", ",")) else tidy
        start = self._start
        if tokens := self._vocabulary.encode(self._vocabulary.guard(prefill), continues=True) if prefill else []:
            start = start.deep_copy()
            is_refused = start.try_consume_tokens(tokens) < len(tokens) or start.is_error()
            if is_refused or (ends_word and not self._may_end_value(start)):
                message = (
                    f"messages: the final assistant message is not the start of an answer that fits {self._param}."
                )
                raise RequestError(message, "messages")
        prototype = replace(self, _start=start, _matcher=start, _shared=_Shared(), _run=None if tokens else self._run)
        prototype._ends_word = ends_word
        prototype._ahead()
        prototype._owns_matcher, prototype._shared.seconds = False, _SPARE_SECONDS
        return prototype

    def _may_end_value(self, matcher: LLMatcher) -> bool:
        closers = (self._vocabulary.encode(closer, continues=True) for closer in ",]}")
        return matcher.is_accepting() or any(map(matcher.validate_tokens, closers))

    def _overshoots_opener(self, token: int) -> bool:
        if not (opener := self._opener.encode()):
            return False
        opened = (self._opened + self._vocabulary.table.pieces[token]).lstrip()
        self._opened = opened[: len(opener)]
        if opened == opener or not opener.startswith(opened):
            self._opener = ""
        return opened.startswith(opener)

    def _ahead(self) -> _Run:
        if self._run is None:
            self._run = self._shared.runs.get(self._path) or _Run(self._work(LLMatcher.compute_ff_tokens))
            if len(tokens := self._run.tokens) > _LONGEST_STRIDE and not self._run.after:
                self._run = self._shared.runs[self._path] = _Run(tokens, self._work(lambda own: _past(own, tokens)))
        return self._run

    def _advance(self, tokens: list[int]) -> None:
        self._run, self._taken = None, 0
        self._work(lambda matcher: matcher.consume_tokens(tokens))

    def _work(self, work: Callable[[LLMatcher], T]) -> T:
        if self._shared.seconds < 0:
            raise _refusal(self._param, "following it takes too much time for each token")
        began = time.thread_time()
        if not self._owns_matcher:
            self._matcher, self._owns_matcher = self._matcher.deep_copy(), True
        result = work(self._matcher)
        self._shared.seconds -= time.thread_time() - began
        if self._matcher.is_error():
            raise _refusal(self._param, self._matcher.get_error())
        return result


def _past(matcher: LLMatcher, tokens: list[int]) -> LLMatcher:
    (copy := matcher.deep_copy()).consume_tokens(tokens)
    return copy


def _tidied(match: re.Match[str]) -> str:
    piece, text = match[0], match.string
    if piece.startswith('"'):
        return _ESCAPE.sub(_plainest, piece)
    if mark := piece.strip():
        return mark + " "
    sides = text[match.start() - 1 : match.start()], text[match.end() : match.end() + 1]
    return " " * all(map(_WORD_END.match, sides))  # 1 2 is not 12


def _plainest(escape: re.Match[str]) -> str:
    with suppress(ValueError):
        return dumps(json.loads(f'"{escape[0]}"'))[1:-1]
    return escape[0]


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

    def compile(
        self, demand: Demand, dialect: Dialect | None, prefill: str = "", is_closed: IsClosed = never
    ) -> Constraint:
        """Returns a request's prototype, of which each choice takes a copy."""
        key, began = repr((demand, dialect)), time.thread_time()
        entry = self._cache.get(key) or (self._compile(demand, dialect, is_closed), time.thread_time() - began)
        with self._lock:
            self._cache.pop(key, None)
            self._cache[key] = entry
            while len(self._cache) > 1 and (
                len(self._cache) > _CACHED_GRAMMARS or sum(cost for _, cost in self._cache.values()) > _CACHED_SECONDS
            ):
                del self._cache[next(iter(self._cache))]
        wanted = None if demand.call_required else demand.format
        return entry[0].after(prefill if wanted else "", bool(wanted and wanted.kind == "json"))

    def _compile(self, demand: Demand, dialect: Dialect | None, is_closed: IsClosed) -> Constraint:
        param = demand.format.param if demand.format else "tools"
        if dialect and demand.format and (demand.tools or demand.format.kind != "json"):
            # First by itself, since a fault behind reasoning would show only in the middle of a reply.
            self._build(Demand(format=demand.format), None, param, is_closed)
        grammar, matcher = self._build(demand, dialect, "tools" if demand.tools else param, is_closed)
        if fault := checks.first_unusable(grammar.loose):
            name, reason = fault
            raise _refusal("tools" if name else param, reason, f"the strict tool {name}" if name else "this")
        opener = dialect.reasoning.open if dialect and dialect.reasoning and demand.phase is Phase.OPENING else ""
        constraint = Constraint(matcher, matcher, self._vocabulary, param, bool(grammar.loose), opener)
        return constraint.after("", is_json=False)

    def _build(
        self, demand: Demand, dialect: Dialect | None, param: str, is_closed: IsClosed
    ) -> tuple[Grammar, LLMatcher]:
        has_schemas = demand.tools or (demand.format and demand.format.kind == "json")
        names_only = (0,) * bool(demand.tools)
        for deepest in _DEPTHS + names_only if has_schemas else (None,):
            watch = Watch(is_closed, _SECONDS_AN_ATTEMPT, TooLarge("too big"))
            try:
                grammar = write_grammar(demand, dialect, self._vocabulary, deepest, watch.check)
            except TooLarge as error:
                reason = str(error)
                continue
            except Unenforceable as error:
                raise _refusal(param, *error.args) from None
            matcher = LLMatcher(self._tokenizer, grammar.text, log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()  # some faults show only now, and copies inherit the work
            if not matcher.is_error():
                return grammar, matcher
            reason = matcher.get_error()
        raise _refusal(param, reason)


def _refusal(param: str, reason: str, subject: str = "this") -> RequestError:
    """llguidance's reasons speak of its own workings and quote our grammar, which mean nothing to the caller."""
    reason = " ".join(re.sub(_OUR_PLACES, "", reason).split())
    plain = (match.expand(words) for sign, words in _PLAIN_WORDS.items() if (match := re.search(sign, reason)))
    message = f"{param}: {subject} cannot be enforced: {next(plain, reason)[:400]}."
    return RequestError(message, param, "unenforceable_format")
