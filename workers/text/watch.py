"""Bound a piece of preparing in time, and stop it when nobody waits for it any more."""

import time
from collections.abc import Callable

from workers.errors import RequestError

IsClosed = Callable[[], bool]


def never() -> bool:
    return False


class Watch:
    """It counts its thread's CPU time, so that a busy machine refuses nothing that an idle one would serve."""

    def __init__(self, is_closed: IsClosed, seconds: float, overdue: Exception) -> None:
        self._is_closed, self._overdue = is_closed, overdue
        self._until = time.thread_time() + seconds

    def check(self) -> None:
        if self._is_closed():
            raise RequestError("The request was closed while it was being prepared.", code="closed")
        if time.thread_time() > self._until:
            raise self._overdue
