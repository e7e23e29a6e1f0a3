"""An HTTP process's connection to one replica, remade whenever its worker is replaced.

Only the link's own two threads ever call the worker, so a frozen one blocks no request and no probe.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.managers import RemoteError
from queue import SimpleQueue

from workers.messages import Command, Event, Job, Load, QueueBounds, Ready
from workers.pool.queues import HEARTBEAT_SECONDS, QueueClient
from workers.pool.run_directory import RunDirectory
from workers.pool.threads import repeat

_CONNECTION_LOST = (OSError, EOFError, RemoteError)
_RETRY_SECONDS = 0.05
_SILENT_SECONDS = 8 * HEARTBEAT_SECONDS


class Link:
    def __init__(
        self,
        directory: RunDirectory,
        index: int,
        bounds: QueueBounds,
        on_events: Callable[["Link", list[Event]], None],
        on_change: Callable[["Link"], None],
    ) -> None:
        self.plan = directory.plans[index]
        self.ready: Ready | None = directory.ready(index)  # stays set while the worker is being replaced
        self.load = Load()
        self.is_connected = False
        self._directory, self._index, self._bounds = directory, index, bounds
        self._on_events, self._on_change = on_events, on_change
        self._outgoing: SimpleQueue[Command | None] = SimpleQueue()
        self._heard_at = 0.0
        self._jobs_since_load = 0

    @property
    def is_responsive(self) -> bool:
        return self.is_connected and time.monotonic() - self._heard_at < _SILENT_SECONDS

    @property
    def jobs(self) -> int:
        """What the worker last reported, from all HTTP processes, and what this one has sent since."""
        return self.load.running + self.load.waiting + self._jobs_since_load

    def start(self) -> None:
        repeat(f"{self.plan.label} link", self._connect, _RETRY_SECONDS)

    def send(self, command: Command) -> None:
        self._jobs_since_load += isinstance(command, Job)
        self._outgoing.put(command)

    def _connect(self) -> None:
        """Returns when the connection is lost."""
        if ready := self._directory.ready(self._index):
            # A proxy's connection belongs to a thread, and is closed only with it.
            session = threading.Thread(target=self._pump, args=(ready,), name="pump", daemon=True)
            session.start()
            session.join()

    def _pump(self, ready: Ready) -> None:
        with suppress(*_CONNECTION_LOST):
            client = QueueClient(ready.address, self._directory.authkey)
            _, self.load = client.get()
            self._outgoing = outgoing = SimpleQueue[Command | None]()
            outgoing.put(self._bounds)
            sender = threading.Thread(target=_send_all, args=(outgoing, client), name="sender", daemon=True)
            sender.start()
            self.ready, self._heard_at, self.is_connected = ready, time.monotonic(), True
            try:
                self._on_change(self)
                while sender.is_alive():  # or the link would look sound, and swallow every job
                    events, self.load = client.get()
                    self._heard_at, self._jobs_since_load = time.monotonic(), 0
                    self._on_events(self, events)
            finally:
                self.is_connected, self.load = False, Load()
                outgoing.put(None)
                self._on_change(self)


def _send_all(outgoing: SimpleQueue[Command | None], client: QueueClient) -> None:
    with suppress(*_CONNECTION_LOST):
        while True:
            commands = [outgoing.get()]
            while not outgoing.empty():
                commands.append(outgoing.get_nowait())
            if None in commands:
                return
            client.put([command for command in commands if command])
