"""The process that starts model workers, and replaces those that die or freeze.

It leaves once neither the master nor any HTTP process holds the lease.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from workers.logs import configure_logging
from workers.pool.children import python_module, tethered
from workers.pool.run_directory import SUPERVISOR, RunDirectory
from workers.pool.watchdog import Watchdog

log = logging.getLogger("lastword.supervisor")
_TICK_SECONDS = 0.05
_FIRST_BACKOFF, _LONGEST_BACKOFF, _LONGEST_BACKOFF_AFTER_KILL = 0.1, 30.0, 1.0
_STABLE_SECONDS = 10.0
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}  # real-time signals have none


class Replica:
    """One planned copy of a model, and whichever worker process now serves it."""

    def __init__(self, directory: RunDirectory, index: int) -> None:
        self._directory, self._index, self.plan = directory, index, directory.plans[index]
        self._process: subprocess.Popen[bytes] | None = None
        self._ready_at: float | None = None
        self._watchdog = Watchdog(self.plan.freeze_timeout, _TICK_SECONDS)
        self._killed_for = ""
        self._start_at, self._backoff = 0.0, _FIRST_BACKOFF

    @property
    def is_loading(self) -> bool:
        return self._process is not None and self._ready_at is None

    def tend(self, now: float, may_start: bool) -> None:
        if self._process is None:
            if may_start and now >= self._start_at:
                try:
                    self._start()
                except (OSError, subprocess.SubprocessError) as error:  # the other workers would die with us
                    self._back_off(f"The worker for {self.plan.file.path} could not be started: {error}.", now)
        elif (status := self._process.poll()) is not None:
            self._note_death(status, now)
        elif self.is_loading and (ready := self._directory.ready(self._index)) and ready.pid == self._process.pid:
            self._ready_at = now
        elif self._watchdog.has_expired(self._progress(self._process.pid)):
            doing = "loading" if self.is_loading else "serving"
            self._killed_for = f"made no progress in {doing} for {self.plan.freeze_timeout:g} seconds (freeze_timeout)"
            log.error("%s %s, and is killed.", self.plan.label, self._killed_for)
            self._process.kill()  # without waiting, as one stuck in a driver must not hold up the other replicas

    def _progress(self, pid: int) -> tuple[int, int, int]:
        """Loading has long stretches in which a worker cannot report, as it imports or maps a file, but it grows."""
        size = psutil.Process(pid).memory_info().rss if self.is_loading else 0
        return pid, self._directory.last_beat(self._index), size

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _start(self) -> None:
        previous = self._directory.ready(self._index)
        if previous:
            Path(previous.address).unlink(missing_ok=True)
            self._directory.report_failure(self._index, None)
        plan = self.plan
        # These must be set before llama.cpp is loaded. NumPy's own threads would only compete with its.
        env = plan.visibility | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
        # A thread that spins for long at a barrier keeps a core from the very thread that it waits for.
        env["GOMP_SPINCOUNT"] = os.environ.get("GOMP_SPINCOUNT", "60000")
        arguments = self._directory.path, self._index, previous.restarts + 1 if previous else 0
        options: dict[str, Any] = {"env": env, "preexec_fn": tethered(plan.cores), "pass_fds": plan.file.descriptors}
        self._process = python_module("workers.worker", *arguments, **options)

    def _note_death(self, status: int, now: float) -> None:
        how = f"was killed by {_SIGNAL_NAMES.get(-status, -status)}" if status < 0 else f"exited with status {status}"
        reason = (
            self._directory.failure(self._index) or f"The worker for {self.plan.file.path} {self._killed_for or how}."
        )
        self._killed_for = ""
        if self._ready_at is not None and now - self._ready_at > _STABLE_SECONDS:
            self._backoff = _FIRST_BACKOFF
        self._back_off(reason, now, _LONGEST_BACKOFF_AFTER_KILL if status == -signal.SIGKILL else _LONGEST_BACKOFF)

    def _back_off(self, reason: str, now: float, longest: float = _LONGEST_BACKOFF) -> None:
        delay = min(self._backoff, longest)
        if self._directory.ready(self._index):
            log.error("%s %s starts again in %g seconds.", reason, self.plan.label, delay)
        else:  # it has never served, so the master reports this and ends
            self._directory.report_failure(self._index, reason)
            delay = _LONGEST_BACKOFF
        self._process = self._ready_at = None
        self._start_at, self._backoff = now + delay, 2 * delay


def main(path: str) -> None:
    directory = RunDirectory(Path(path))
    configure_logging(directory.plans[0].log_level)
    replicas = [Replica(directory, index) for index in range(len(directory.plans))]
    while directory.is_intact:
        # It is out of files or memory for now, or the folder is going. To end over that would end every worker.
        with suppress(OSError, psutil.Error):
            directory.beat(SUPERVISOR)
            if not directory.is_leased():
                break
            for replica in replicas:
                # Workers on one device load by turns, as each sizes its cache and times its steps there.
                neighbours = (other for other in replicas if other.plan.shares_device_with(replica.plan))
                replica.tend(time.monotonic(), may_start=not any(other.is_loading for other in neighbours))
        time.sleep(_TICK_SECONDS)
    for replica in replicas:
        replica.kill()
    directory.remove()


if __name__ == "__main__":
    main(sys.argv[1])
