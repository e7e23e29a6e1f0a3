"""Prepare a job that embeds or reranks: each input becomes the tokens that the model is to read."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from workers.errors import RequestError
from workers.intake.intake import JobState
from workers.intake.prompts import PromptEncoder, too_long
from workers.llama.model import Model
from workers.messages import TRAINED_LENGTH, Detokenize, Embed, Job, Rerank, Tokenize, Tokens
from workers.text.uncased import UncasedWordPiece
from workers.text.vocabulary import TooLong
from workers.text.watch import IsClosed

_MOST_TOKENS_COUNTED = 1 << 20
_OPENAI_TOKENS = 100_277  # in the vocabulary of its embedding models
_CHARACTERS_A_TOKEN, _TOKENS_A_WORD = 8, 128  # generous guesses
_HOW_TO_CUT = "Shorten it, or have it cut: send truncate as true, or turn the model's truncate setting on."


@dataclass(eq=False)
class PoolingRequest:
    state: JobState
    token_lists: list[list[int]]
    rows: dict[int, bytes] = field(default_factory=dict)
    taken: int = 0

    @property
    def job(self) -> Job:
        return self.state.job

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.token_lists))


class PoolingPreparer:
    def __init__(
        self, model: Model, prompts: PromptEncoder, context_length: int, truncates: bool, document_offset: int
    ) -> None:
        self._prompts, self._vocabulary, self._table = prompts, prompts.vocabulary, prompts.vocabulary.table
        self._context_length, self._truncates, self._document_offset = context_length, truncates, document_offset
        self._trained_length = min(int(model.metadata("lastword.max_seq_length") or context_length), context_length)
        self._ranks, self._width = model.pooling == "rank", model.pooled_width
        self._rerank_template = model.chat_template("rerank")
        self._uncased = UncasedWordPiece(self._vocabulary) if UncasedWordPiece.suits(self._vocabulary) else None

    def prepare(self, state: JobState) -> PoolingRequest:
        task = state.job.task
        if isinstance(task, Rerank) and self._ranks:
            param, lists = "documents", self._pairs(task, self._cut_length(task.truncate))
        elif isinstance(task, Embed) and not self._ranks:
            if (task.dimensions or 0) > self._width:
                raise RequestError(f"dimensions: this model has {self._width}.", "dimensions")
            param, lists = "input", (self._input(value, task, self._cut_length(task.truncate)) for value in task.inputs)
        else:
            raise RequestError(
                f"model: this model serves /v1/{'rerank' if self._ranks else 'embeddings'} only.", "model"
            )
        token_lists = []
        for index, tokens in enumerate(lists):
            if state.closed:
                break
            if len(tokens) > self._context_length:
                raise too_long(f"{param}[{index}]", len(tokens), self._context_length, _HOW_TO_CUT)
            if not tokens:
                raise RequestError(f"{param}[{index}]: the input is empty.", param)
            token_lists.append(tokens)
        return PoolingRequest(state, token_lists)

    def look_up(self, job_id: int, task: Tokenize | Detokenize, is_closed: IsClosed) -> Tokens:
        """A text's tokens are those that would be embedded, so that they can be sent in its place."""
        if isinstance(task, Tokenize) and isinstance(task.prompt, str):
            table, ids = self._table, self._encode(task.prompt, "prompt", _MOST_TOKENS_COUNTED)
            task = Detokenize((*table.prefix, *ids, *table.suffix) if task.add_special_tokens else tuple(ids))
        return self._prompts.look_up(job_id, task, is_closed)

    def _cut_length(self, asked: int | None) -> int:
        """The most tokens of an input, its markers included, or 0 if it must not be cut."""
        if asked == TRAINED_LENGTH or (asked is None and self._truncates):
            return self._trained_length
        return min(asked or 0, self._context_length)

    def _input(self, value: str | tuple[int, ...], task: Embed, length: int) -> list[int]:
        prefix, suffix = self._table.prefix, self._table.suffix
        if isinstance(value, str):
            prefix, suffix = (prefix, suffix) if task.add_special_tokens else ((), ())
            room = _room(length, len(prefix) + len(suffix))
            return [*prefix, *(self._beginning(value, room) if length else self._encode(value, "input")), *suffix]
        self._vocabulary.check(value, "input")
        is_framed = value[: len(prefix)] == prefix and value[len(value) - len(suffix) :] == suffix
        # LangChain sends ids from OpenAI's vocabulary by default, and one low id may begin or end those by chance.
        is_ours = is_framed and (bool(prefix and suffix) or max(prefix + suffix, default=0) >= _OPENAI_TOKENS)
        if task.add_special_tokens and not is_ours:
            raise RequestError(
                "input: these token ids may be from another vocabulary. Send text; in LangChain, set "
                "check_embedding_ctx_length=False. If they are this model's own, send add_special_tokens as false.",
                "input",
            )
        tail = suffix * is_framed
        return [*value[: _room(length, len(tail))], *tail] if 0 < length < len(value) else list(value)

    def _pairs(self, task: Rerank, length: int) -> Iterator[list[int]]:
        length = length or self._trained_length * bool(task.max_tokens_per_doc)
        table, vocabulary = self._table, self._vocabulary
        if self._rerank_template:
            parts = self._rerank_template.partition("{document}")[::2]
            before, after = (part.replace("{query}", vocabulary.guard(task.query)) for part in parts)
            frame = vocabulary.encode(before), vocabulary.encode(after, continues=True)
            room = min(_room(length, sum(map(len, frame))), task.max_tokens_per_doc or length)
            for document in task.documents:
                if length and len(tokens := self._beginning(document, room + 1)) > room:
                    yield [*frame[0], *tokens[:room], *frame[1]]
                else:
                    yield self._encode(document, "documents", around=(before, after))
            return
        room = _room(length, len(table.prefix) + 2 * len(table.suffix) + len(table.separator))
        query = self._beginning(task.query, room) if length else self._encode(task.query, "query")
        for document in task.documents:
            most = min(room, task.max_tokens_per_doc or room)
            first, second = query, self._beginning(document, most) if length else self._encode(document, "documents")
            if length:  # the longer of the two loses tokens first, as in Sentence Transformers
                first = query[: max(room - len(second), room // 2)]
                second = second[: room - len(first)]
            typed = [token + self._document_offset for token in (*second, *table.suffix)]
            yield [*table.prefix, *first, *table.suffix, *table.separator, *typed]

    def _beginning(self, text: str, count: int) -> list[int]:
        """Only as much is tokenized as it takes to be sure of the first `count` tokens."""
        end = _CHARACTERS_A_TOKEN * (count + _TOKENS_A_WORD)
        while len(
            tokens := self._encode(text[:end], "input", _MOST_TOKENS_COUNTED)
        ) < count + _TOKENS_A_WORD and end < len(text):
            end *= 4
        return tokens[:count]

    def _encode(self, text: str, param: str, most_tokens: int = 0, around: tuple[str, str] | None = None) -> list[int]:
        most_tokens = most_tokens or self._context_length
        try:
            if self._uncased and not around:
                return self._uncased.encode(text, most_tokens)
            return self._vocabulary.encode(self._vocabulary.guard(text).join(around or ("", "")), most_tokens)
        except TooLong as over:
            raise too_long(param, f"more than {over.args[0]}", self._context_length, _HOW_TO_CUT) from None


def _room(length: int, markers: int) -> int:
    if 0 < length <= markers:
        message = f"truncate: {length} tokens leave no room for text beside the {markers} that must go with it."
        raise RequestError(message, "truncate")
    return length - markers
