"""The one rule of fairness: a higher priority goes first, and then the caller who has the smaller share."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain, zip_longest
from typing import Generic, Protocol, TypeVar

from workers.messages import Job


def claim(job: Job, share: int) -> tuple[int, int]:
    """The greater claim wins. `share` is how much of the contested thing the job's caller has besides."""
    return job.priority, -share


class Work(Protocol):
    @property
    def job(self) -> Job: ...


W = TypeVar("W", bound=Work)


class FairQueue(Generic[W]):
    """Each caller's work keeps its order, and callers with equal claims take turns."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[W]] = {}  # the caller served longest ago first

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[W]:
        return chain.from_iterable(self._queues.values())

    def add(self, work: W, place: int | None = None) -> None:
        """`place` is among its caller's work; by default the last."""
        queue = self._queues.setdefault(work.job.caller, deque())
        queue.insert(len(queue) if place is None else place, work)

    def remove(self, work: W, was_served: bool = True) -> None:
        caller = work.job.caller
        self._queues[caller].remove(work)
        if not self._queues[caller]:
            del self._queues[caller]
        elif was_served:
            self._queues[caller] = self._queues.pop(caller)

    def in_turn(self, shares: Mapping[str, int]) -> Iterator[W]:
        """Each caller's first, by their claims, then each one's second, and so on. Changing the queue ends its use."""
        queues = sorted(self._queues.values(), key=lambda q: claim(q[0].job, shares[q[0].job.caller]), reverse=True)
        return (work for row in zip_longest(*queues) for work in row if work is not None)
