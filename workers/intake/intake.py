"""The front of a worker: it bounds the queue, prepares jobs off the engine's thread, and returns events.

Its methods are called from the queue server's threads, and those marked so from the engine's.
"""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Generic, Protocol, TypeVar

from workers.errors import RequestError, interrupted, shutting_down, unavailable
from workers.fairness import claim
from workers.messages import (
    Cancel,
    Command,
    Detokenize,
    Event,
    Failed,
    Job,
    QueueBounds,
    Started,
    Tokenize,
    Tokens,
    Withdraw,
)
from workers.pool.queues import Outbox
from workers.text.watch import IsClosed

log = logging.getLogger("lastword.worker")
_NO_QUEUE = QueueBounds(0, 0)
_PREPARING_THREADS, _MOST_THREADS_FOR_A_LANE = 64, 4
_Lane = tuple[str, int]


@dataclass(eq=False)
class JobState:
    """A job, from its arrival at this worker to its last event."""

    job: Job
    outbox: Outbox
    bounds: QueueBounds = _NO_QUEUE
    prompt_tokens: int = 0
    prepare_seconds: float = 0.0
    has_preparer: bool = False
    started: bool = False
    closed: bool = False  # the engine drops all work on a closed state at its next step


class Work(Protocol):
    @property
    def state(self) -> JobState: ...

    @property
    def prompt_tokens(self) -> int: ...


W = TypeVar("W", bound=Work)


class Intake(Generic[W]):
    def __init__(
        self, prepare: Callable[[JobState], W], look_up: Callable[[int, Tokenize | Detokenize, IsClosed], Tokens]
    ) -> None:
        self.arrivals: SimpleQueue[W] = SimpleQueue()
        self.free_places = 0  # how many more jobs the engine could start now
        self._prepare, self._look_up = prepare, look_up
        self._bounds: dict[Outbox, QueueBounds] = {}  # after a reload, old and new HTTP processes differ
        self._lock = threading.Lock()
        self._states: dict[int, JobState] = {}
        self._waiting: dict[int, JobState] = {}
        self._waiting_tokens = 0
        self._preparers = ThreadPoolExecutor(_PREPARING_THREADS, "prepare")
        self._busy_preparers: Counter[_Lane] = Counter()
        self._unsent: defaultdict[Outbox, list[Event]] = defaultdict(list)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def started(self) -> int:
        return len(self._states) - len(self._waiting)

    def receive(self, command: Command, outbox: Outbox) -> None:
        match command:
            case Job():
                self._enqueue(JobState(command, outbox, self._bounds[outbox]))
            case Cancel(job_id) if state := self._states.get(job_id):
                self.close(state)
            case Withdraw(job_id) if state := self._states.get(job_id):
                self._refuse(state, shutting_down())
            case QueueBounds():
                self._bounds[outbox] = command

    def abandon(self, outbox: Outbox) -> None:
        """The HTTP process behind `outbox` is gone."""
        for state in list(self._states.values()):
            if state.outbox is outbox:
                self.close(state)
        self._bounds.pop(outbox, None)

    def refuse_overdue(self) -> None:
        now = time.monotonic()
        for state in list(self._waiting.values()):
            if now > state.job.start_by:
                self._refuse(state, unavailable("The request waited too long for its turn.", "queue_timeout"))

    def close(self, state: JobState) -> None:
        with self._lock:
            self._close(state)

    def start(self, state: JobState, prompt_token_ids: tuple[list[int], ...] = ()) -> bool:
        """For the engine, before its first work on a job. False if the job was refused or cancelled meanwhile."""
        if not state.started:
            with self._lock:
                if state.closed:
                    return False
                self._leave_queue(state)
                state.started = True
            self.send(state, Started(state.job.id, state.prompt_tokens, prompt_token_ids, state.prepare_seconds))
        return not state.closed

    def send(self, state: JobState, event: Event) -> None:
        """For the engine. The event goes with the next flush."""
        self._unsent[state.outbox].append(event)

    def fail(self, state: JobState, error: Exception) -> None:
        """For the engine."""
        self.close(state)
        self.send(state, Failed(state.job.id, _for_caller(error)))

    def flush(self) -> None:
        """For the engine: one message for each HTTP process."""
        while self._unsent:
            outbox, events = self._unsent.popitem()
            outbox.put(events)

    def _enqueue(self, state: JobState) -> None:
        job = state.job
        with self._lock:
            if len(self._waiting) >= state.bounds.requests + self.free_places and not self._displace_for(state):
                state.outbox.put([Failed(job.id, _queue_full())])
                return
            self._states[job.id] = self._waiting[job.id] = state
            if self._busy_preparers[lane := _lane(job)] >= _MOST_THREADS_FOR_A_LANE:
                return
            self._busy_preparers[lane] += 1
        self._preparers.submit(self._prepare_jobs_of, lane)

    def _displace_for(self, state: JobState) -> bool:
        """Refuse the latest job of a caller with a lesser claim, so that one caller cannot fill the queue for all."""
        queued: defaultdict[str, list[JobState]] = defaultdict(list)
        for other in self._waiting.values():
            if other is not state:
                queued[other.job.caller].append(other)
        own = claim(state.job, len(queued.pop(state.job.caller, ())))
        claims = ((claim(states[-1].job, len(states) - 1), states[-1]) for states in queued.values())
        weakest, victim = min(claims, key=lambda pair: pair[0], default=(own, state))
        if weakest < own:
            self._close(victim)
            victim.outbox.put([Failed(victim.job.id, _queue_full())])
        return weakest < own

    def _prepare_jobs_of(self, lane: _Lane) -> None:
        while True:
            with self._lock:
                unprepared = (t for t in self._waiting.values() if not t.has_preparer and _lane(t.job) == lane)
                if (state := next(unprepared, None)) is None:
                    self._busy_preparers[lane] -= 1
                    return
                state.has_preparer = True
            self._run_preparation(state)

    def _run_preparation(self, state: JobState) -> None:
        job = state.job
        try:
            if isinstance(job.task, Tokenize | Detokenize):
                state.outbox.put([self._look_up(job.id, job.task, lambda: state.closed)])
                self.close(state)
                return
            began = time.monotonic()
            work = self._prepare(state)
            state.prepare_seconds = time.monotonic() - began
            with self._lock:
                if state.closed:
                    return
                # A job that is over the bound by itself still gets its turn when nothing else waits.
                while self._waiting_tokens and self._waiting_tokens + work.prompt_tokens > state.bounds.prompt_tokens:
                    if not self._displace_for(state):
                        raise _queue_full()
                state.prompt_tokens = work.prompt_tokens
                self._waiting_tokens += work.prompt_tokens
            self.arrivals.put(work)
        except Exception as error:
            self._refuse(state, _for_caller(error))

    def _refuse(self, state: JobState, error: RequestError) -> None:
        with self._lock:
            if state.started or state.closed:
                return
            self._close(state)
        state.outbox.put([Failed(state.job.id, error)])

    def _close(self, state: JobState) -> None:
        state.closed = True
        self._leave_queue(state)
        self._states.pop(state.job.id, None)

    def _leave_queue(self, state: JobState) -> None:
        if self._waiting.pop(state.job.id, None):
            self._waiting_tokens -= state.prompt_tokens


def _lane(job: Job) -> _Lane:
    """A job waits only for its caller's jobs of about its size: up to 8 KB, 128 KB, 2 MB or more."""
    return job.caller, (job.body_bytes >> 10).bit_length() // 4


def _queue_full() -> RequestError:
    return unavailable("The queue is full.", "queue_full")


def _for_caller(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("A job failed", exc_info=error)
    return interrupted("The worker failed on this request.", "internal_error")
