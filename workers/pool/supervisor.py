"""The process that starts model workers, and replaces those that die or freeze.

Whoever can take the supervisor's lock starts one: gunicorn's master at first, and later any HTTP process.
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

from workers.logs import configure_logging
from workers.pool.children import python_module, tethered
from workers.pool.run_directory import RunDirectory

log = logging.getLogger("lastword.supervisor")
_TICK_SECONDS = 0.05
_FIRST_BACKOFF, _LONGEST_BACKOFF, _LONGEST_BACKOFF_AFTER_KILL = 0.1, 30.0, 1.0
_STABLE_SECONDS = 10.0
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}  # real-time signals have none


def elect(directory: RunDirectory) -> subprocess.Popen[bytes] | None:
    """Start a supervisor unless one lives. It inherits the lock, so no second one can slip in."""
    if (lock := directory.take_supervisor_lock()) is None:
        return None
    try:
        return python_module("workers.pool.supervisor", directory.path, pass_fds=[lock])
    finally:
        os.close(lock)


class Post:
    """One replica's place, and whichever process fills it."""

    def __init__(self, directory: RunDirectory, index: int) -> None:
        self._directory, self._index, self.plan = directory, index, directory.plans[index]
        self._process: subprocess.Popen[bytes] | None = None
        self._ready_at: float | None = None
        self._beat = self._silent_ticks = 0  # ticks, so that a pause of the whole server is no worker's fault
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
                    self._back_off(f"The worker for {self.plan.path} could not be started: {error}.", now)
        elif (status := self._process.poll()) is not None:
            self._note_death(status, now)
        elif self._ready_at is None:
            if (ready := self._directory.ready(self._index)) and ready.pid == self._process.pid:
                self._ready_at, self._silent_ticks = now, 0
        elif (beat := self._directory.last_beat(self._index)) != self._beat:
            self._beat, self._silent_ticks = beat, 0
        elif self._silent_ticks * _TICK_SECONDS < self.plan.freeze_timeout:
            self._silent_ticks += 1
        else:
            log.error("%s has made no step for %g seconds, and is replaced.", self.plan.label, self.plan.freeze_timeout)
            self._silent_ticks = 0
            self._process.kill()  # without waiting, as one stuck in a driver must not hold up the other posts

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
        env = {"CUDA_VISIBLE_DEVICES": ",".join(plan.gpus), "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
        # A thread that spins for long at a barrier keeps a core from the very thread that it waits for.
        env["GOMP_SPINCOUNT"] = os.environ.get("GOMP_SPINCOUNT", "60000")
        arguments = self._directory.path, self._index, previous.restarts + 1 if previous else 0
        self._process = python_module("workers.worker", *arguments, env=env, preexec_fn=tethered(plan.cores))

    def _note_death(self, status: int, now: float) -> None:
        how = f"was killed by {_SIGNAL_NAMES.get(-status, -status)}" if status < 0 else f"exited with status {status}"
        reason = self._directory.failure(self._index) or f"The worker for {self.plan.path} {how}."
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
    posts = [Post(directory, index) for index in range(len(directory.plans))]
    with suppress(FileNotFoundError):  # the directory is gone, and with it the server
        while directory.is_leased():
            for post in posts:
                # Workers on one device load by turns, as each sizes its cache and times its steps there.
                neighbours = (other for other in posts if other.plan.shares_device_with(post.plan))
                post.tend(time.monotonic(), may_start=not any(other.is_loading for other in neighbours))
            time.sleep(_TICK_SECONDS)
    for post in posts:
        post.kill()
    directory.remove()


if __name__ == "__main__":
    main(sys.argv[1])
