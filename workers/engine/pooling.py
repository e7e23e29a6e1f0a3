"""The engine for models that pool: embeddings and reranking, batched across requests."""

from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np

from workers.fairness import FairQueue
from workers.intake.intake import Intake
from workers.intake.pooling import PoolingRequest
from workers.llama.context import Batch, Context, Floats
from workers.llama.model import Model
from workers.llama.token_types import TokenTypes
from workers.messages import Embed, Load, Vectors
from workers.plan import WorkerPlan

# Attention is paid across all inputs of a step, so beyond this a CPU loses more than batching gains.
STEP_TOKENS_CPU, STEP_TOKENS_GPU = 128, 2048
# Two steps side by side, on half of the cores each, wait less at barriers than one step on all of them.
LANES_CPU = 2
_ARRIVALS_POLL_SECONDS = 0.001

Owners = list[tuple[PoolingRequest, int]]  # for each sequence of a step, whose input it is and which


class PoolingEngine:
    def __init__(self, intake: Intake[PoolingRequest], model: Model, types: TokenTypes, plan: WorkerPlan) -> None:
        self.intake, self._types, self._shape = intake, types, plan.allocation.shape
        intake.free_places = self._shape.sequences
        self._step_tokens = STEP_TOKENS_GPU if plan.gpus else STEP_TOKENS_CPU
        lanes = 1 if plan.gpus else min(plan.threads, LANES_CPU)
        self._idle_lanes = [Context(model, self._shape, plan.threads) for _ in range(lanes)]
        self._free_threads = plan.threads
        self._executor = ThreadPoolExecutor(lanes, "lane")
        self._running: dict[Future[dict[int, Floats]], tuple[Context, int, Owners]] = {}
        self._waiting = FairQueue[PoolingRequest]()

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running)

    def load(self) -> Load:
        return Load(running=self.intake.started, waiting=self.intake.waiting)

    def add(self, request: PoolingRequest) -> None:
        self._waiting.add(request)

    def step(self) -> None:
        while self._idle_lanes and self._free_threads > 0 and self._waiting:
            self._launch(*self._schedule())
        self.intake.flush()
        can_start_more = self._idle_lanes and self._free_threads
        for future in wait(self._running, _ARRIVALS_POLL_SECONDS if can_start_more else None, FIRST_COMPLETED).done:
            self._collect(future)
        self.intake.flush()

    def _schedule(self) -> tuple[Batch, Owners]:
        """A caller's jobs take turns, an input each, so that a large one holds up no small one."""
        batch, owners, shares = Batch(), Owners(), Counter[str]()
        while self._waiting and len(owners) < self._shape.sequences:
            request = next(self._waiting.in_turn(shares))
            tokens = request.token_lists[request.taken]
            if owners and len(batch.tokens) + len(tokens) > self._step_tokens:
                break
            self._waiting.remove(request)
            if self.intake.start(request.state):
                batch.add(len(owners), 0, tokens, len(tokens))
                owners.append((request, request.taken))
                shares[request.job.caller] += len(tokens)
                request.taken += 1
                if request.taken < len(request.token_lists):
                    self._waiting.add(request)
        return batch, owners

    def _launch(self, batch: Batch, owners: Owners) -> None:
        if owners:
            is_alone = len(owners) == 1 and not (self._running or self._waiting or self.intake.waiting)
            threads = self._free_threads if is_alone else self._free_threads // len(self._idle_lanes)
            (lane := self._idle_lanes.pop()).set_threads(threads)
            self._free_threads -= threads
            self._running[self._executor.submit(lane.pool, batch, self._types.embeddings(batch.tokens))] = (
                lane,
                threads,
                owners,
            )

    def _collect(self, future: Future[dict[int, Floats]]) -> None:
        lane, threads, owners = self._running.pop(future)
        self._idle_lanes.append(lane)
        self._free_threads += threads
        for sequence_id, (request, index) in enumerate(owners):
            self._deliver(request, index, future.result()[sequence_id])

    def _deliver(self, request: PoolingRequest, index: int, vector: Floats) -> None:
        job = request.job
        if isinstance(job.task, Embed):
            vector = vector[: job.task.dimensions]
            vector /= np.linalg.norm(vector) or 1
        request.rows[index] = vector.astype("<f4").tobytes()
        if len(request.rows) == len(request.token_lists):
            self.intake.send(request.state, Vectors(job.id, [row for _, row in sorted(request.rows.items())]))
            self.intake.close(request.state)
