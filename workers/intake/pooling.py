"""Prepare a job that embeds or reranks: each input becomes the tokens that the model is to read."""

from dataclasses import dataclass, field

from workers.errors import RequestError
from workers.intake.intake import JobState
from workers.intake.prompts import PromptEncoder, too_long
from workers.llama.model import Model
from workers.messages import Detokenize, Embed, Job, Rerank, Tokenize, Tokens
from workers.text.uncased import UncasedWordPiece
from workers.text.vocabulary import TooLong

_MOST_TOKENS_COUNTED = 1 << 20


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
    def __init__(self, model: Model, prompts: PromptEncoder, context_length: int) -> None:
        self._prompts, self._vocabulary, self._context_length = prompts, prompts.vocabulary, context_length
        self._ranks, self._width = model.pooling == "rank", model.pooled_width
        self._document_offset = int(model.metadata("lastword.document_token_offset") or 0)
        self._rerank_template = model.chat_template("rerank")
        self._uncased = UncasedWordPiece(self._vocabulary) if UncasedWordPiece.suits(self._vocabulary) else None

    def prepare(self, state: JobState) -> PoolingRequest:
        task = state.job.task
        if isinstance(task, Rerank) and self._ranks:
            query = self._encode(task.query, "query")
            param, lists = "documents", (self._pair(task.query, query, document) for document in task.documents)
        elif isinstance(task, Embed) and not self._ranks:
            if (task.dimensions or 0) > self._width:
                raise RequestError(f"dimensions: this model has {self._width}.", "dimensions")
            param, lists = "input", (self._input(value) for value in task.inputs)
        else:
            route = "/v1/rerank" if self._ranks else "/v1/embeddings"
            raise RequestError(f"model: this model serves {route} only.", "model")
        token_lists = []
        for index, tokens in enumerate(lists):
            if len(tokens) > self._context_length:
                raise too_long(f"{param}[{index}]", len(tokens), self._context_length)
            if not tokens:
                raise RequestError(f"{param}[{index}]: the input is empty.", param)
            token_lists.append(tokens)
        return PoolingRequest(state, token_lists)

    def look_up(self, job_id: int, task: Tokenize | Detokenize) -> Tokens:
        """A text's tokens are those that would be embedded, so that they can be sent in its place."""
        if isinstance(task, Tokenize) and isinstance(task.prompt, str):
            table, ids = self._vocabulary.table, self._encode(task.prompt, "prompt", _MOST_TOKENS_COUNTED)
            task = Detokenize((*table.prefix, *ids, *table.suffix) if task.add_special_tokens else tuple(ids))
        return self._prompts.look_up(job_id, task)

    def _input(self, value: str | tuple[int, ...]) -> list[int]:
        table = self._vocabulary.table
        if isinstance(value, str):
            return [*table.prefix, *self._encode(value, "input"), *table.suffix]
        self._vocabulary.check(value, "input")
        if value[: len(table.prefix)] != table.prefix:
            # LangChain sends ids from OpenAI's vocabulary by default, which would give a wrong vector silently.
            raise RequestError(
                "input: these token ids are not this model's, whose inputs begin with "
                f"{table.prefix[0]}. Send text; in LangChain, set check_embedding_ctx_length=False.",
                "input",
            )
        return list(value)

    def _pair(self, query_text: str, query: list[int], document: str) -> list[int]:
        vocabulary, table = self._vocabulary, self._vocabulary.table
        if self._rerank_template:
            before, _, after = self._rerank_template.partition("{document}")
            guarded = vocabulary.guard(query_text)
            text = before.replace("{query}", guarded) + vocabulary.guard(document) + after.replace("{query}", guarded)
            return vocabulary.encode(text)
        second = [token + self._document_offset for token in (*self._encode(document, "documents"), *table.suffix)]
        return [*table.prefix, *query, *table.suffix, *table.separator, *second]

    def _encode(self, text: str, param: str, most_tokens: int = 0) -> list[int]:
        most_tokens = most_tokens or self._context_length
        try:
            if self._uncased:
                return self._uncased.encode(text, most_tokens)
            return self._vocabulary.encode(self._vocabulary.guard(text), most_tokens)
        except TooLong as over:
            raise too_long(param, f"more than {over.args[0]}", self._context_length) from None
