"""gunicorn's master, changed where it has no hook: how it stops, reloads and counts its workers."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from app.http_worker import HttpWorker, Stage
from workers.pool.run_directory import RunDirectory

log = logging.getLogger("lastword.server")
EXIT_MARGIN_SECONDS = 3
_SECONDS_BETWEEN_RELOADS = 1.0


class Master:
    def __init__(self, arbiter: Any, directory: RunDirectory, drain_timeout: Callable[[], float]) -> None:
        self._arbiter, self._directory, self._drain_timeout = arbiter, directory, drain_timeout
        self._stop, self._manage_workers, self._reload = arbiter.stop, arbiter.manage_workers, arbiter.handle_hup
        self._must_reload, self._reloaded_at = False, 0.0
        self._set_aside: dict[int, HttpWorker] = {}

    @property
    def workers(self) -> list[HttpWorker]:
        return [*self._arbiter.WORKERS.values(), *self._set_aside.values()]

    def take_over(self) -> None:
        arbiter = self._arbiter
        arbiter.stop, arbiter.manage_workers, arbiter.handle_hup = self._announce_and_stop, self._tend, self._note_hup

    def _announce_and_stop(self, graceful: bool = True) -> None:
        """Workers get SIGTERM both at a reload and at a shutdown, so they must be told which it is."""
        directory = self._directory
        may_drain = graceful and directory.is_intact and not directory.shutdown_deadline()  # Ctrl-C calls twice
        seconds = self._drain_timeout() if may_drain else 0
        with suppress(OSError):  # a broken disk must not keep the server from stopping
            directory.announce_shutdown(time.monotonic() + seconds)
        self._arbiter.cfg.set("graceful_timeout", int(seconds) + EXIT_MARGIN_SECONDS)
        self._stop(graceful)

    def _note_hup(self) -> None:
        self._must_reload = True

    def _tend(self) -> None:
        """gunicorn calls this after every signal, and at least once a second."""
        if not self._directory.is_intact:
            folder = self._directory.path
            log.error("%s was cleared, so the server ends. Set TMPDIR to a folder that nothing cleans.", folder)
            self._arbiter.halt(exit_status=1)
        try:
            if self._must_reload and self._is_settled:  # so a burst of HUPs is one reload, or two
                self._must_reload, self._reloaded_at = False, time.monotonic()
                self._reload()
            self._manage_serving_workers()
        except OSError as error:  # out of files or processes, which would end the master and the models with it
            log.error("No HTTP worker can be started for now: %s.", error.strerror)

    @property
    def _is_settled(self) -> bool:
        is_starting = any(worker.stage is Stage.STARTING for worker in self.workers)
        return not is_starting and time.monotonic() > self._reloaded_at + _SECONDS_BETWEEN_RELOADS

    def _manage_serving_workers(self) -> None:
        """gunicorn counts a worker until it exits, so nobody would accept connections while one ended a long reply."""
        workers = self._arbiter.WORKERS
        self._set_aside = {pid: workers.pop(pid) for pid in list(workers) if workers[pid].stage is Stage.LEAVING}
        try:
            self._manage_workers()
        finally:
            workers.update(self._set_aside)
            self._set_aside = {}
