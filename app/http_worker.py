"""gunicorn's threaded worker, changed so that no client, reload or drain leaves another's connection hanging.

A connection has a thread only while a request is served. Before its head is whole, and while it closes, it waits
on the main thread, against a deadline that nothing the client sends can move.
"""

import logging
import math
import mmap
import os
import resource
import select
import selectors
import signal
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from enum import IntEnum
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

from gunicorn.workers.gthread import ThreadWorker

from app.connections import Connection, most_connections
from workers.pool.hardware import schedule_this_thread

_SWEEP_SECONDS = 0.25
_SPARED_SECONDS = 0.5  # a connection that has been idle for less is about to speak
_LINGER_SECONDS = 2.0  # what waiting connections get once the worker is leaving
_DISCARD_BYTES = 1 << 16


class Stage(IntEnum):
    STARTING = 0
    SERVING = 1
    LEAVING = 2  # it takes no more connections, though its replies may run on for minutes


class HttpWorker(ThreadWorker):  # type: ignore[misc]
    alive: bool
    nr_conns: int
    worker_connections: int
    stall_timeout: float  # set after the fork
    metric_files: int  # set before it

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stage = mmap.mmap(-1, 1)  # made before the fork, so the master sees it too
        self._must_quit = self._cannot_accept = False
        self._waiting: dict[Connection, float] = {}  # since when
        self._swept_at, self._left_at = 0.0, math.inf

    @property
    def stage(self) -> Stage:
        return Stage(self._stage[0])

    def init_process(self) -> None:
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # the usual 1,024 is too few sockets
        self.log.error_log.addFilter(_without_clients_text)
        super().init_process()
        if self._must_quit:
            os._exit(0)  # a normal exit would wait for every thread

    def run(self) -> None:
        self._stage[0] = Stage.SERVING
        super().run()

    def get_thread_pool(self) -> ThreadPoolExecutor:
        """A woken thread would otherwise preempt the one that is handing out events, only to wait for its GIL."""
        return ThreadPoolExecutor(self.cfg.threads, "request", schedule_this_thread, (os.SCHED_BATCH,))

    def handle_quit(self, *signal_and_frame: Any) -> None:
        """Stay just long enough for open replies to get their error."""
        self._must_quit = True
        self.cfg.set("graceful_timeout", 1)
        self.handle_exit(*signal_and_frame)

    # On a request's thread.

    def handle(self, connection: Connection) -> Any:
        is_kept = super().handle(connection)
        if connection.awaits_head:
            connection.parser.req_count -= 1
        elif not is_kept:
            # Closing over bytes that have not been read would reset the connection, and the client lose its reply.
            connection.is_closing, connection.waiting_since = True, None
            with suppress(OSError):
                connection.sock.shutdown(socket.SHUT_WR)
        return is_kept

    def handle_request(self, request: Any, connection: Connection) -> Any:
        connection.begin_body(request)
        return super().handle_request(request, connection)

    # On the main thread.

    def accept(self, listener: Any) -> None:
        try:
            client, peer = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:  # out of files or memory, so as full as it can be until the next sweep
            if not self._cannot_accept:
                self.log.warning("No connection can be accepted for now: %s.", error.strerror)
            self.worker_connections, self._cannot_accept = self.nr_conns, True
            return
        self.nr_conns, self._cannot_accept = self.nr_conns + 1, False
        self._wait_on(Connection(self.cfg, client, peer, listener.getsockname(), self.stall_timeout))

    def finish_request(self, connection: Connection, outcome: Future[bool]) -> None:
        if (connection.is_closing or connection.awaits_head) and connection.sock.fileno() >= 0:
            self._wait_on(connection)
        else:
            super().finish_request(connection, outcome)

    def _wait_on(self, connection: Connection) -> None:
        now = time.monotonic()
        self._waiting[connection] = connection.waiting_since = since = connection.waiting_since or now
        self.poller.register(connection.sock, selectors.EVENT_READ, partial(self._on_readable, connection))
        if now > self._deadline(since):  # a head that trickles can be on a thread at every sweep
            self._drop(connection)

    def _deadline(self, since: float) -> float:
        return min(since + self.stall_timeout, max(since, self._left_at) + _LINGER_SECONDS)

    def _on_readable(self, connection: Connection, client: socket.socket) -> None:
        if not connection.is_closing:
            self._stop_waiting_on(connection)
            self.enqueue_req(connection)
            return
        with suppress(OSError):
            if client.recv(_DISCARD_BYTES, socket.MSG_DONTWAIT):
                return
        self._drop(connection)

    def _stop_waiting_on(self, connection: Connection) -> None:
        del self._waiting[connection]
        self.poller.unregister(connection.sock)

    def _drop(self, connection: Connection) -> None:
        self._stop_waiting_on(connection)
        self.nr_conns -= 1
        connection.close()

    def wait_for_and_dispatch_events(self, timeout: float) -> None:
        is_sweep_due = self._waiting or not self._accepting
        super().wait_for_and_dispatch_events(min(timeout, _SWEEP_SECONDS) if is_sweep_due else timeout)

    def murder_pending(self) -> None:
        """gunicorn calls this at every turn of its loop."""
        now = time.monotonic()
        if self.nr_conns >= self.worker_connections:
            self._make_room(idle_before=now - _SPARED_SECONDS)
        if now > self._swept_at + _SWEEP_SECONDS:
            self._swept_at, self.worker_connections = now, min(self.cfg.worker_connections, most_connections())
            for connection, since in list(self._waiting.items()):
                if now > self._deadline(since):
                    self._drop(connection)

    def _make_room(self, idle_before: float) -> None:
        """Connections that say nothing give way to new ones, and then those that are kept between requests."""
        enough = self.worker_connections * 7 // 8
        for connection, since in sorted(self._waiting.items(), key=itemgetter(1)):
            if self.nr_conns > enough and since < idle_before:
                self._drop(connection)
        for connection in islice(self.keepalived_conns, max(self.nr_conns - enough, 0)):
            if connection.timeout - self.cfg.keepalive < idle_before:
                connection.timeout = 0
        self.murder_keepalived()

    def set_accept_enabled(self, enabled: bool) -> None:
        super().set_accept_enabled(enabled)
        if not enabled and (not self.alive or os.getppid() != self.ppid):
            self.alive, self._stage[0], self._left_at = False, Stage.LEAVING, time.monotonic()
            if os.getppid() == self.ppid:
                os.kill(self.ppid, signal.SIGCHLD)  # wakes the master, to start our successor
            for listener in self.sockets:
                self._close_listener(listener)
            self.sockets: list[Any] = []

    def _close_listener(self, listener: Any) -> None:
        """Closing resets connections in the backlog, and a proxy cannot retry those safely. So they get an answer."""
        backlog = select.poll()
        backlog.register(listener, select.POLLIN)
        while backlog.poll(0) and self.nr_conns < self.worker_connections:
            self.accept(listener)
        listener.close()


def _without_clients_text(record: logging.LogRecord) -> bool:
    """gunicorn quotes a malformed request, which may hold a key or a prompt, and takes a stall for its own fault."""
    if (message := str(record.msg)).startswith("Invalid request from"):
        record.msg = message.partition(": ")[0]
    return not (record.exc_info and isinstance(record.exc_info[1], BlockingIOError))
