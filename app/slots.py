"""The requests that one HTTP process holds open, and which of them gives way when it is full."""

import threading
import time
from collections import Counter
from typing import Protocol

from app.keys import Key
from workers.errors import RequestError, unavailable

EXTRA_SLOTS = 16  # for a caller with a better claim, while the request that it displaces leaves, or if none can
_SLOW_UPLOAD_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 1.0


class Holder(Protocol):
    key: Key
    uploading_since: float | None

    @property
    def is_queued(self) -> bool: ...

    def displace(self) -> None: ...


def no_slot() -> RequestError:
    return unavailable("The server has as many requests open as it can hold.", "too_many_open_requests")


class Slots:
    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)
        self._holders: dict[Holder, bool] = {}  # oldest first; whether it has been told to leave

    def take(self, newcomer: Holder) -> None:
        with self._lock:
            if len(self._holders) >= self._size:
                self._make_room(newcomer.key)
            self._holders[newcomer] = False

    def give_back(self, holder: Holder) -> None:
        with self._lock:
            del self._holders[holder]
            self._freed.notify()

    def _make_room(self, key: Key) -> None:
        """A slow upload gives way first, and then a key with a lower priority or a larger share, as in a queue."""
        staying = [holder for holder, is_leaving in self._holders.items() if not is_leaving]
        held = Counter(holder.key.name for holder in staying)
        slow_before = time.monotonic() - _SLOW_UPLOAD_SECONDS

        def weakness(holder: Holder) -> tuple[int, int]:
            return -holder.key.priority, held[holder.key.name]

        slow = [h for h in staying if (h.uploading_since or slow_before) < slow_before]
        slow = [holder for holder in slow if holder.key.priority <= key.priority]
        weaker = [holder for holder in reversed(staying) if weakness(holder) > (-key.priority, held[key.name] + 1)]
        if not (slow or weaker):
            raise no_slot()
        if movable := slow or [holder for holder in weaker if holder.uploading_since or holder.is_queued]:
            self._holders[victim := max(movable, key=weakness)] = True
            victim.displace()
        patience = _LONGEST_WAIT_SECONDS if movable else 0
        if not self._freed.wait_for(lambda: len(self._holders) < self._size + EXTRA_SLOTS, patience):
            raise no_slot()
