"""The engine for models that pool: embeddings and reranking, batched across requests."""

from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np

from workers.engine.llama import Batch, Context, Floats, Model
from workers.errors import RequestError
from workers.intake.intake import Intake, JobState
from workers.intake.prompts import PromptEncoder, too_long
from workers.messages import Detokenize, Embed, Load, Rerank, Tokenize, Tokens, Vectors
from workers.settings import WorkerPlan
from workers.text.uncased import UncasedWordPiece
from workers.text.vocabulary import TooLong

_DEFAULT_CONTEXT_CAP = 8192  # a whole input must go through in one step
_SEQUENCES = 64
_MOST_TOKENS_COUNTED = 1 << 20
# Attention is paid across all inputs of a step, so beyond this a CPU loses more than batching gains.
_STEP_TOKENS_CPU, _STEP_TOKENS_GPU = 128, 2048
_ARRIVALS_POLL_SECONDS = 0.001


@dataclass(eq=False)
class Inputs:
    state: JobState
    token_lists: list[list[int]]
    rows: dict[int, bytes] = field(default_factory=dict)
    taken: int = 0

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.token_lists))


Owners = list[tuple[Inputs, int]]  # for each sequence of a step, whose input it is and which


class Embedder:
    def __init__(self, model: Model, prompts: PromptEncoder, plan: WorkerPlan) -> None:
        self.intake = Intake(self._prepare, self._look_up)
        self.intake.free_places = _SEQUENCES
        declared = model.trained_context
        self.context_length = min(plan.settings.context_length or _DEFAULT_CONTEXT_CAP, declared)
        self._model, self._prompts, self._vocabulary = model, prompts, prompts.vocabulary
        self._step_tokens = _STEP_TOKENS_GPU if plan.gpus else _STEP_TOKENS_CPU
        size = max(self.context_length, self._step_tokens)
        # Two steps side by side, on half of the cores each, wait less at barriers than one step on all of them.
        lanes = 1 if plan.gpus else min(plan.threads, 2)
        self._idle_lanes = [Context(model, size, _SEQUENCES, size, plan.threads) for _ in range(lanes)]
        self._free_threads = plan.threads
        self._executor = ThreadPoolExecutor(lanes, "lane")
        self._running: dict[Future[dict[int, Floats]], tuple[Context, int, Owners]] = {}
        self._document_offset = int(model.metadata("lastword.document_token_offset") or 0)
        self._rerank_template = model.chat_template("rerank")
        self._uncased = UncasedWordPiece(self._vocabulary) if UncasedWordPiece.suits(self._vocabulary) else None
        self._queue: deque[Inputs] = deque()

    @property
    def is_idle(self) -> bool:
        return not (self._queue or self._running)

    def load(self) -> Load:
        return Load(running=self.intake.started, waiting=self.intake.waiting)

    def add(self, inputs: Inputs) -> None:
        self._queue.append(inputs)

    def step(self) -> None:
        while self._idle_lanes and self._free_threads > 0 and self._queue:
            batch, owners = self._fill()
            if owners:
                is_alone = len(owners) == 1 and not (self._running or self._queue or self.intake.waiting)
                threads = self._free_threads if is_alone else self._free_threads // len(self._idle_lanes)
                (lane := self._idle_lanes.pop()).set_threads(threads)
                self._free_threads -= threads
                self._running[self._executor.submit(lane.pool, batch)] = lane, threads, owners
        self.intake.flush()
        can_start_more = self._idle_lanes and self._free_threads
        for future in wait(self._running, _ARRIVALS_POLL_SECONDS if can_start_more else None, FIRST_COMPLETED).done:
            lane, threads, owners = self._running.pop(future)
            self._idle_lanes.append(lane)
            self._free_threads += threads
            for sequence_id, (inputs, index) in enumerate(owners):
                self._deliver(inputs, index, future.result()[sequence_id])
        self.intake.flush()

    def _deliver(self, inputs: Inputs, index: int, vector: Floats) -> None:
        job = inputs.state.job
        if isinstance(job.task, Embed):
            vector = vector[: job.task.dimensions]
            vector /= np.linalg.norm(vector) or 1
        inputs.rows[index] = vector.astype("<f4").tobytes()
        if len(inputs.rows) == len(inputs.token_lists):
            self.intake.send(inputs.state, Vectors(job.id, [row for _, row in sorted(inputs.rows.items())]))
            self.intake.close(inputs.state)

    def _fill(self) -> tuple[Batch, Owners]:
        """Jobs of the highest priority take turns, an input each, so that a large one holds up no small one."""
        batch, owners = Batch(), Owners()
        while self._queue and len(owners) < _SEQUENCES:
            inputs = max(self._queue, key=lambda waiting: waiting.state.job.priority)
            tokens = inputs.token_lists[inputs.taken]
            if owners and len(batch.tokens) + len(tokens) > self._step_tokens:
                break
            self._queue.remove(inputs)
            if self.intake.start(inputs.state):
                batch.add(len(owners), 0, tokens, range(len(tokens)))
                owners.append((inputs, inputs.taken))
                inputs.taken += 1
                if inputs.taken < len(inputs.token_lists):
                    self._queue.append(inputs)
        return batch, owners

    def _prepare(self, state: JobState) -> Inputs:
        task = state.job.task
        if isinstance(task, Rerank) and self._model.is_reranker:
            query = self._encode(task.query, "query")
            param, lists = "documents", (self._pair(task.query, query, document) for document in task.documents)
        elif isinstance(task, Embed) and not self._model.is_reranker:
            if (task.dimensions or 0) > self._model.pooled_width:
                raise RequestError(f"dimensions: this model has {self._model.pooled_width}.", "dimensions")
            param, lists = "input", (self._input(value) for value in task.inputs)
        else:
            route = "/v1/rerank" if self._model.is_reranker else "/v1/embeddings"
            raise RequestError(f"model: this model serves {route} only.", "model")
        token_lists = []
        for index, tokens in enumerate(lists):
            if len(tokens) > self.context_length:
                raise too_long(f"{param}[{index}]", len(tokens), self.context_length)
            if not tokens:
                raise RequestError(f"{param}[{index}]: the input is empty.", param)
            token_lists.append(tokens)
        return Inputs(state, token_lists)

    def _look_up(self, job_id: int, task: Tokenize | Detokenize) -> Tokens:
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
        most_tokens = most_tokens or self.context_length
        try:
            if self._uncased:
                return self._uncased.encode(text, most_tokens)
            return self._vocabulary.encode(self._vocabulary.guard(text), most_tokens)
        except TooLong as over:
            raise too_long(param, f"more than {over.args[0]}", self.context_length) from None
