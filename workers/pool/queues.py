"""The multiprocessing queues between HTTP processes and one model worker.

The worker serves them through a manager: one jobs queue, and an events queue for each HTTP process.
A plain `multiprocessing.Queue` would stay locked for good once a reader or a writer was killed.
"""

import os
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.managers import BaseManager
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import psutil

from workers.messages import Command, Delta, Event, Load, PackedLogprobs
from workers.pool.threads import repeat

Outbox = SimpleQueue[list[Event]]
_HOUSEKEEPING_SECONDS = 0.1
HEARTBEAT_SECONDS = 0.25


class Receiver(Protocol):
    def receive(self, command: Command, outbox: Outbox) -> None: ...

    def abandon(self, outbox: Outbox) -> None: ...

    def refuse_overdue(self) -> None: ...


class EventsQueue:
    def __init__(self, load: Callable[[], Load]) -> None:
        self.outbox: Outbox = SimpleQueue()
        self.outbox.put([])  # so that a new reader learns the load at once
        self._load = load

    def get(self) -> tuple[list[Event], Load]:
        """All that has gathered, so that a reader who lags gets fewer messages; or nothing, as a sign of life."""
        events: list[Event] = []
        with suppress(Empty):
            events = self.outbox.get(timeout=HEARTBEAT_SECONDS)
            while not self.outbox.empty():
                events += self.outbox.get_nowait()
        return [_packed(e) if type(e) is Delta and e.logprobs else e for e in events], self._load()


def _packed(delta: Delta) -> Delta:
    return delta._replace(logprobs=PackedLogprobs(list(delta.logprobs)))


class JobsQueue:
    def __init__(self, receiver: Receiver, clients: dict[tuple[int, str], EventsQueue]) -> None:
        self._receiver, self._clients = receiver, clients

    def put(self, client: tuple[int, str], commands: list[Command]) -> None:
        outbox = self._clients[client].outbox
        for command in commands:
            self._receiver.receive(command, outbox)


class QueueServer:
    def __init__(self, address: str, authkey: bytes, receiver: Receiver, load: Callable[[], Load]) -> None:
        self._receiver, self._load = receiver, load
        self._clients: dict[tuple[int, str], EventsQueue] = {}
        jobs = JobsQueue(receiver, self._clients)

        class Manager(BaseManager):
            pass

        Manager.register("jobs", lambda: jobs, exposed=["put"])
        Manager.register("events", self._connect, exposed=["get"])
        server: Any = Manager(address, authkey).get_server()
        self._server, server.stop_event = server, threading.Event()  # as `serve_forever` would make it

    def start(self) -> None:
        repeat("queues", self._accept)
        repeat("housekeeping", self._keep_house, _HOUSEKEEPING_SECONDS)

    def _accept(self) -> None:
        """The manager's own loop spins while it is out of files, and ends for good if a thread cannot be started."""
        connection = self._server.listener.accept()
        threading.Thread(target=self._server.handle_request, args=(connection,), daemon=True).start()

    def _connect(self, client: tuple[int, str]) -> EventsQueue:
        """A process that connects again has already failed or moved the jobs that it had here."""
        self._drop_clients(lambda pid: pid == client[0])
        return self._clients.setdefault(client, EventsQueue(self._load))

    def _drop_clients(self, is_gone: Callable[[int], bool]) -> None:
        for client in list(self._clients):
            if is_gone(client[0]) and (events := self._clients.pop(client, None)):
                self._receiver.abandon(events.outbox)

    def _keep_house(self) -> None:
        self._receiver.refuse_overdue()
        self._drop_clients(lambda pid: not psutil.pid_exists(pid))


class _ClientManager(BaseManager):
    pass


_ClientManager.register("jobs", exposed=["put"])
_ClientManager.register("events", exposed=["get"])


class QueueClient:
    """One HTTP process's ends of the queues. Use each method from one thread only: each has its own connection."""

    def __init__(self, address: str, authkey: bytes) -> None:
        manager: Any = _ClientManager(address, authkey)
        self._id = (os.getpid(), secrets.token_hex(4))
        manager.connect()
        self._events, self._jobs = manager.events(self._id), manager.jobs()

    def put(self, commands: list[Command]) -> None:
        self._jobs.put(self._id, commands)

    def get(self) -> tuple[list[Event], Load]:
        batch: tuple[list[Event], Load] = self._events.get()
        return batch
