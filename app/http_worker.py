"""gunicorn's threaded worker, changed so that a draining server leaves no connection hanging."""

import os
import resource
import select
from typing import Any

from gunicorn.workers.gthread import ThreadWorker


class HttpWorker(ThreadWorker):  # type: ignore[misc]
    def init_process(self) -> None:
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # the usual 1,024 is too few sockets
        super().init_process()

    def set_accept_enabled(self, enabled: bool) -> None:
        super().set_accept_enabled(enabled)
        if not self.alive or os.getppid() != self.ppid:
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
