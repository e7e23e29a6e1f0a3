"""A job in flight, as the request that submitted it holds it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TypeVar

from workers.errors import RequestError, interrupted
from workers.messages import Event, Failed, Job, Started, Tokens, Vectors
from workers.pool.link import Link

R = TypeVar("R", Tokens, Vectors)
_DEADLINE_GRACE_SECONDS = 15


@dataclass(eq=False)
class JobHandle:
    job: Job
    model: str
    on_start: Callable[[Started], None]  # called on the thread that reads the events
    is_finished: bool = False  # the job has ended of its own accord, so there is nothing to cancel

    # The rest is the pool's to write.
    inbox: SimpleQueue[Event] = field(default_factory=SimpleQueue)
    link: Link | None = None
    has_started: bool = False
    has_lost_a_worker: bool = False
    prompt_tokens: int = 0
    full_links: list[Link] = field(default_factory=list)
    withdrawn_for: RequestError | None = None

    def fail(self, error: RequestError) -> None:
        """503 invites a retry. A job whose worker died may have run there unreported, or be what killed it."""
        if error.status == 503 and (self.has_started or self.has_lost_a_worker):
            error = interrupted(f"The model worker died while it had this request. {error.message}", "worker_died")
        self.inbox.put(Failed(self.job.id, error))

    def events(self, patience: float = 1.0) -> Iterator[Event | None]:
        """Yields None whenever no more has arrived, and after each `patience` of silence. Raises if the job fails."""
        inbox = self.inbox
        while True:
            try:
                event = inbox.get(timeout=patience)
            except Empty:
                if time.monotonic() > self.job.deadline + _DEADLINE_GRACE_SECONDS:
                    raise interrupted("The model worker did not answer in time.", "worker_frozen") from None
                yield None
                continue
            if type(event) is Started:
                self.on_start(event)
            elif type(event) is Failed:
                yield None
                raise event.error
            yield event
            if inbox.empty():
                yield None

    def result(self, kind: type[R]) -> R:
        """For jobs that answer with one event."""
        found = next(event for event in self.events() if isinstance(event, kind))
        self.is_finished = True
        return found
