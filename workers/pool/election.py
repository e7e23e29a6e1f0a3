"""Keep one supervisor going. Whoever can take its lock starts one: the master at first, and later any HTTP process."""

import logging
import os
import subprocess
from contextlib import suppress

import psutil

from workers.pool.children import python_module
from workers.pool.run_directory import SUPERVISOR, RunDirectory
from workers.pool.watchdog import Watchdog

log = logging.getLogger("lastword.server")


def elect(directory: RunDirectory) -> subprocess.Popen[bytes] | None:
    """Start a supervisor unless one lives. It inherits the lock, so no second one can slip in."""
    if (lock := directory.take_supervisor_lock()) is None:
        return None
    try:
        directory.beat(SUPERVISOR)  # its predecessor's silence is not held against it
        models = {descriptor for plan in directory.plans for descriptor in plan.file.descriptors}
        supervisor = python_module("workers.pool.supervisor", directory.path, pass_fds=[lock, *models])
        directory.note_supervisor(supervisor.pid)
        return supervisor
    finally:
        os.close(lock)


def kill_supervisor(directory: RunDirectory) -> None:
    """Its workers die with it."""
    with suppress(psutil.NoSuchProcess):
        # Its number may have passed to another process.
        if (pid := directory.supervisor_pid()) and str(directory.path) in (process := psutil.Process(pid)).cmdline():
            process.kill()


class SupervisorKeeper:
    def __init__(self, directory: RunDirectory, tick_seconds: float) -> None:
        self._directory, self._timeout = directory, directory.plans[0].freeze_timeout
        self._watchdog = Watchdog(self._timeout, tick_seconds)
        self._child: subprocess.Popen[bytes] | None = None

    def tick(self) -> None:
        """Replace a supervisor that has died or frozen."""
        if self._child:
            self._child.poll()  # so that it leaves no zombie
        self._child = elect(self._directory) or self._child
        if self._watchdog.has_expired(self._directory.last_beat(SUPERVISOR)):
            log.error("The supervisor has been silent for %g seconds, and is replaced.", self._timeout)
            kill_supervisor(self._directory)
