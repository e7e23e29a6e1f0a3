"""Notice clients that leave, on one thread for all requests, whether or not anything is being written to them."""

import select
import threading
from collections.abc import Callable

from workers.pool.threads import repeat


class DisconnectWatcher:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._lock = threading.Lock()
        self._callbacks: dict[int, Callable[[], None]] = {}
        repeat("disconnects", self._report)

    def watch(self, descriptor: int, on_disconnect: Callable[[], None]) -> None:
        with self._lock:
            self._epoll.register(descriptor, select.EPOLLRDHUP)
            self._callbacks[descriptor] = on_disconnect

    def forget(self, descriptor: int) -> None:
        with self._lock:
            if self._callbacks.pop(descriptor, None):
                self._epoll.unregister(descriptor)

    def _report(self) -> None:
        self._epoll.poll()
        with self._lock:
            # Asked again under the lock, since a descriptor may have passed to a new client meanwhile.
            for descriptor, _ in self._epoll.poll(0):
                self._epoll.unregister(descriptor)
                self._callbacks.pop(descriptor)()
