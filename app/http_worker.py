"""gunicorn's threaded worker, changed so that no client, reload or drain leaves another's connection hanging."""

import logging
import mmap
import os
import resource
import select
import signal
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from gunicorn.util import close_graceful
from gunicorn.workers.gthread import ThreadWorker

from workers.pool.hardware import schedule_this_thread

_MOST_UNSENT_BYTES = 1 << 16


class HttpWorker(ThreadWorker):  # type: ignore[misc]
    alive: bool
    stall_timeout: float  # set after the fork

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_leaving = mmap.mmap(-1, 1)  # made before the fork, so the master sees it too
        self._must_quit = False

    @property
    def is_leaving(self) -> bool:
        """It takes no more connections, though its replies may run on for minutes."""
        return bool(self._is_leaving[0])

    def init_process(self) -> None:
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # the usual 1,024 is too few sockets
        self.log.error_log.addFilter(_without_clients_text)
        super().init_process()
        if self._must_quit:
            os._exit(0)  # a normal exit would wait for every thread

    def get_thread_pool(self) -> ThreadPoolExecutor:
        """A woken thread would otherwise preempt the one that is handing out events, only to wait for its GIL."""
        return ThreadPoolExecutor(self.cfg.threads, "request", schedule_this_thread, (os.SCHED_BATCH,))

    def handle_quit(self, *signal_and_frame: Any) -> None:
        """Stay just long enough for open replies to get their error."""
        self._must_quit = True
        self.cfg.set("graceful_timeout", 1)
        self.handle_exit(*signal_and_frame)

    def handle(self, connection: Any) -> Any:
        if not connection.initialized:
            self._bound_stalls(connection.sock)
        if not (is_kept := super().handle(connection)):
            # This waits for the client to close. gunicorn would do it on the one thread that accepts connections.
            # All of a refused body is read, within gunicorn's two seconds, or the client would get a reset instead.
            with suppress(OSError):
                close_graceful(connection.sock, max_drain=sys.maxsize)
            connection.close = lambda graceful=False: None
        return is_kept

    def _bound_stalls(self, client: socket.socket) -> None:
        """A client that stalls, in its headers or later, would otherwise hold a thread and a job."""
        seconds, fraction = divmod(self.stall_timeout, 1)
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            client.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), int(fraction * 1e6)))
        if client.family != socket.AF_UNIX:  # or the kernel would take megabytes of tokens before a write blocked
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)

    def set_accept_enabled(self, enabled: bool) -> None:
        super().set_accept_enabled(enabled)
        if not enabled and (not self.alive or os.getppid() != self.ppid):
            self.alive, self._is_leaving[0] = False, 1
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
