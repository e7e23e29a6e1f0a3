"""Compile grammars with llguidance, and follow one reply through one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from workers.errors import RequestError
from workers.messages import Json, Tool
from workers.text import schemas
from workers.text.dialects import Dialect
from workers.text.grammar import Demand, Unenforceable, write_grammar
from workers.text.vocabulary import Vocabulary

_LIMITS = LLParserLimits(verbose_errors=False)
_CACHED_GRAMMARS = 32


@dataclass(frozen=True)
class Constraint:
    _matcher: LLMatcher
    _size: int
    _param: str
    tools: Mapping[str, Json]  # each tool's schema as it is enforced, which may be looser than it was sent

    def copy(self) -> "Constraint":
        return replace(self, _matcher=self._matcher.deep_copy())

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced_tokens(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def allowed(self) -> NDArray[np.intp]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_).nonzero()[0]

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._param, self._matcher.get_error())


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
        self._matcher_for = lru_cache(_CACHED_GRAMMARS)(self._build)

    def compile(self, demand: Demand, dialect: Dialect | None) -> Constraint:
        """Returns a prototype, of which each choice takes a copy."""
        try:
            matcher = self._attempt(demand, dialect)
        except Unenforceable:
            # Find the part at fault: refuse it if it is strict, and loosen it if not.
            if demand.format:
                self._require(Demand(format=demand.format), None, demand.format.param)
            demand = replace(demand, tools=tuple(self._enforceable(tool, dialect) for tool in demand.tools))
            matcher = self._require(demand, dialect, "tools")
        param = demand.format.param if demand.format else "tools"
        return Constraint(matcher, self._tokenizer.vocab_size, param, {t.name: t.parameters for t in demand.tools})

    def _enforceable(self, tool: Tool, dialect: Dialect | None) -> Tool:
        for schema in (tool.parameters, _outline(tool.parameters)):
            try:
                self._attempt(Demand(tools=(replace(tool, parameters=schema),), call_required=True), dialect)
                return replace(tool, parameters=schema)
            except Unenforceable as reason:
                if tool.strict:
                    raise _refusal("tools", f"{tool.name}: {reason}") from None
        return replace(tool, parameters={"type": "object"})

    def _require(self, demand: Demand, dialect: Dialect | None, param: str) -> LLMatcher:
        try:
            return self._attempt(demand, dialect)
        except Unenforceable as reason:
            raise _refusal(param, str(reason)) from None

    def _attempt(self, demand: Demand, dialect: Dialect | None) -> LLMatcher:
        try:
            return self._matcher_for(write_grammar(demand, dialect, self._vocabulary))
        except RecursionError:
            raise Unenforceable("$ref leads too deep") from None

    def _build(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults show only now, and copies inherit the work
        if matcher.is_error():
            raise Unenforceable(matcher.get_error())
        return matcher


def _outline(schema: Json) -> Json:
    """A tool's arguments with their names and types, and none of the finer keywords."""

    def typed(value: Any) -> Json:
        names = schemas.types(schema, value) & {"string", "number", "integer", "boolean", "array", "object", "null"}
        return {"type": sorted(names)} if names else {}

    properties = {key: typed(value) for key, value in schemas.properties(schema).items()}
    required = schema.get("required")
    names = [key for key in properties if isinstance(required, list) and key in required]
    return {"type": "object", "properties": properties, "required": names, "additionalProperties": not properties}


def _refusal(param: str, reason: str) -> RequestError:
    # llguidance follows the reason with a numbered excerpt of our grammar, which means nothing to the caller.
    lines = [line.strip() for line in reason.splitlines() if not line.partition("|")[0].strip().isdigit()]
    return RequestError(f"{param} cannot be enforced: {' '.join(lines)[:400]}", param, "unenforceable_format")
