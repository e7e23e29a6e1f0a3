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

log = logging.getLogger("lastword.worker")
_NO_QUEUE = QueueBounds(0, 0)
_PREPARING_THREADS, _MOST_THREADS_FOR_A_CALLER = 32, 4  # so that one caller's slow prompts hold up no other's


@dataclass(eq=False)
class Ticket:
    job: Job
    outbox: Outbox
    bounds: QueueBounds = _NO_QUEUE
    prompt_tokens: int = 0
    has_preparer: bool = False
    started: bool = False
    closed: bool = False  # the engine drops all work on a closed ticket at its next step


class Work(Protocol):
    @property
    def ticket(self) -> Ticket: ...

    @property
    def prompt_tokens(self) -> int: ...


W = TypeVar("W", bound=Work)


class Desk(Generic[W]):
    def __init__(self, prepare: Callable[[Ticket], W], look_up: Callable[[int, Tokenize | Detokenize], Tokens]) -> None:
        self.arrivals: SimpleQueue[W] = SimpleQueue()
        self.free_places = 0  # how many more jobs the engine could start now
        self._prepare, self._look_up = prepare, look_up
        self._bounds: dict[Outbox, QueueBounds] = {}  # after a reload, old and new HTTP processes differ
        self._lock = threading.Lock()
        self._tickets: dict[int, Ticket] = {}
        self._waiting: dict[int, Ticket] = {}
        self._waiting_tokens = 0
        self._preparers = ThreadPoolExecutor(_PREPARING_THREADS, "prepare")
        self._busy_preparers: Counter[str] = Counter()
        self._unsent: defaultdict[Outbox, list[Event]] = defaultdict(list)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def started(self) -> int:
        return len(self._tickets) - len(self._waiting)

    def receive(self, command: Command, outbox: Outbox) -> None:
        match command:
            case Job():
                self._enqueue(Ticket(command, outbox, self._bounds[outbox]))
            case Cancel(job_id) if ticket := self._tickets.get(job_id):
                self.close(ticket)
            case Withdraw(job_id) if ticket := self._tickets.get(job_id):
                self._refuse(ticket, shutting_down())
            case QueueBounds():
                self._bounds[outbox] = command

    def abandon(self, outbox: Outbox) -> None:
        """The HTTP process behind `outbox` is gone."""
        for ticket in list(self._tickets.values()):
            if ticket.outbox is outbox:
                self.close(ticket)
        self._bounds.pop(outbox, None)

    def refuse_overdue(self) -> None:
        now = time.monotonic()
        for ticket in list(self._waiting.values()):
            if now > ticket.job.start_by:
                self._refuse(ticket, unavailable("The request waited too long for its turn.", "queue_timeout"))

    def close(self, ticket: Ticket) -> None:
        with self._lock:
            self._close(ticket)

    def start(self, ticket: Ticket, prompt_token_ids: tuple[list[int], ...] = ()) -> bool:
        """For the engine, before its first work on a job. False if the job was refused or cancelled meanwhile."""
        if not ticket.started:
            with self._lock:
                if ticket.closed:
                    return False
                self._leave_queue(ticket)
                ticket.started = True
            self.send(ticket, Started(ticket.job.id, ticket.prompt_tokens, prompt_token_ids))
        return not ticket.closed

    def send(self, ticket: Ticket, event: Event) -> None:
        """For the engine. The event goes with the next flush."""
        self._unsent[ticket.outbox].append(event)

    def fail(self, ticket: Ticket, error: Exception) -> None:
        """For the engine."""
        self.close(ticket)
        self.send(ticket, Failed(ticket.job.id, _for_caller(error)))

    def flush(self) -> None:
        """For the engine: one message for each HTTP process."""
        while self._unsent:
            outbox, events = self._unsent.popitem()
            outbox.put(events)

    def _enqueue(self, ticket: Ticket) -> None:
        job = ticket.job
        with self._lock:
            if len(self._waiting) >= ticket.bounds.requests + self.free_places and not self._displace_for(ticket):
                ticket.outbox.put([Failed(job.id, _queue_full())])
                return
            self._tickets[job.id] = self._waiting[job.id] = ticket
            if self._busy_preparers[job.caller] >= _MOST_THREADS_FOR_A_CALLER:
                return
            self._busy_preparers[job.caller] += 1
        self._preparers.submit(self._prepare_jobs_of, job.caller)

    def _displace_for(self, ticket: Ticket) -> bool:
        """Refuse the latest job of a caller with a lesser claim, so that one caller cannot fill the queue for all."""
        queued: defaultdict[str, list[Ticket]] = defaultdict(list)
        for other in self._waiting.values():
            if other is not ticket:
                queued[other.job.caller].append(other)
        own = (-ticket.job.priority, len(queued.pop(ticket.job.caller, ())) + 1)
        claims = (((-jobs[-1].job.priority, len(jobs)), jobs[-1]) for jobs in queued.values())
        weakest, victim = max(claims, key=lambda claim: claim[0], default=(own, ticket))
        if weakest > own:
            self._close(victim)
            victim.outbox.put([Failed(victim.job.id, _queue_full())])
        return weakest > own

    def _prepare_jobs_of(self, caller: str) -> None:
        while True:
            with self._lock:
                unprepared = (t for t in self._waiting.values() if not t.has_preparer and t.job.caller == caller)
                if (ticket := next(unprepared, None)) is None:
                    self._busy_preparers[caller] -= 1
                    return
                ticket.has_preparer = True
            self._run_preparation(ticket)

    def _run_preparation(self, ticket: Ticket) -> None:
        job = ticket.job
        try:
            if isinstance(job.task, Tokenize | Detokenize):
                ticket.outbox.put([self._look_up(job.id, job.task)])
                self.close(ticket)
                return
            work = self._prepare(ticket)
            with self._lock:
                if ticket.closed:
                    return
                # A job that is over the bound by itself still gets its turn when nothing else waits.
                while self._waiting_tokens and self._waiting_tokens + work.prompt_tokens > ticket.bounds.prompt_tokens:
                    if not self._displace_for(ticket):
                        raise _queue_full()
                ticket.prompt_tokens = work.prompt_tokens
                self._waiting_tokens += work.prompt_tokens
            self.arrivals.put(work)
        except Exception as error:
            self._refuse(ticket, _for_caller(error))

    def _refuse(self, ticket: Ticket, error: RequestError) -> None:
        with self._lock:
            if ticket.started or ticket.closed:
                return
            self._close(ticket)
        ticket.outbox.put([Failed(ticket.job.id, error)])

    def _close(self, ticket: Ticket) -> None:
        ticket.closed = True
        self._leave_queue(ticket)
        self._tickets.pop(ticket.job.id, None)

    def _leave_queue(self, ticket: Ticket) -> None:
        if self._waiting.pop(ticket.job.id, None):
            self._waiting_tokens -= ticket.prompt_tokens


def _queue_full() -> RequestError:
    return unavailable("The queue is full.", "queue_full")


def _for_caller(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("A job failed", exc_info=error)
    return interrupted("The worker failed on this request.", "internal_error")
