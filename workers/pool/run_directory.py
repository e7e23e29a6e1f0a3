"""The private directory through which one server's processes find each other. Its locks die with their holders."""

import errno
import fcntl
import os
import pickle
import secrets
import shutil
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from workers.errors import StartupError
from workers.messages import Ready
from workers.plan import WorkerPlan

_LONGEST_SOCKET_PATH = 107
SUPERVISOR = "supervisor"  # in place of a replica's index, for its heartbeat


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def create(cls, plans: list[WorkerPlan]) -> "RunDirectory":
        directory = cls(Path(tempfile.mkdtemp(prefix="lastword-")))  # mode 0700, as the queues speak pickle
        if len(os.fsencode(directory.new_socket_path())) > _LONGEST_SOCKET_PATH:
            directory.remove()
            raise StartupError(f"{directory.path.parent} is too long a path for sockets. Set TMPDIR to a shorter one.")
        try:
            directory._write("plans", plans)
            directory._write("authkey", secrets.token_bytes(32))
            # Made now, so that they can still be written once the disk is full.
            for name in ("shutdown", "supervisor", *(f"failure-{index}" for index in range(len(plans)))):
                directory._write(name, None)
            for owner in (SUPERVISOR, *range(len(plans))):
                (directory.path / f"beat-{owner}").touch()
        except OSError as error:
            directory.remove()
            raise StartupError(f"Cannot write to {directory.path.parent}: {error.strerror}. Set TMPDIR.") from None
        return directory

    @cached_property
    def plans(self) -> list[WorkerPlan]:
        return list(self._read("plans"))

    @cached_property
    def authkey(self) -> bytes:
        return bytes(self._read("authkey"))

    @property
    def is_intact(self) -> bool:
        return all((self.path / name).exists() for name in ("plans", "authkey"))

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def take_lease(self) -> int:
        """Keeps the supervisor going while any process has this descriptor. systemd-tmpfiles spares a locked folder."""
        lease = os.open(self.path, os.O_RDONLY)
        fcntl.flock(lease, fcntl.LOCK_SH)
        return lease

    def is_leased(self) -> bool:
        if (lock := _try_lock(self.path, os.O_RDONLY)) is not None:
            os.close(lock)
        return lock is None

    def take_supervisor_lock(self) -> int | None:
        """A descriptor, or None while a supervisor lives."""
        return _try_lock(self.path / "supervisor.lock", os.O_RDONLY | os.O_CREAT)

    def new_socket_path(self) -> str:
        """Never one used before, because multiprocessing caches connections by address."""
        return str(self.path / f"{secrets.token_hex(4)}.sock")

    def publish(self, index: int, ready: Ready) -> None:
        self._write(f"ready-{index}", ready)

    def ready(self, index: int) -> Ready | None:
        """The latest worker to have served in this place, which may since have died."""
        record: Ready | None = self._read(f"ready-{index}")
        return record

    def beat(self, owner: int | str) -> None:
        """A sign of progress from the supervisor, or from a replica's worker, loading or ready."""
        os.utime(self.path / f"beat-{owner}")

    def last_beat(self, owner: int | str) -> int:
        return (self.path / f"beat-{owner}").stat().st_mtime_ns

    def note_supervisor(self, pid: int) -> None:
        self._write("supervisor", pid)

    def supervisor_pid(self) -> int | None:
        """The latest one's, which may since have died."""
        pid: int | None = self._read("supervisor")
        return pid

    def report_failure(self, index: int, message: str | None) -> None:
        self._write(f"failure-{index}", message)

    def failure(self, index: int) -> str | None:
        message: str | None = self._read(f"failure-{index}")
        return message

    def announce_shutdown(self, deadline: float) -> None:
        self._write("shutdown", deadline)

    def shutdown_deadline(self) -> float | None:
        deadline: float | None = self._read("shutdown")
        return deadline

    def _write(self, name: str, value: object) -> None:
        draft, record = self.path / f"{name}.{os.getpid()}", pickle.dumps(value)
        try:
            draft.write_bytes(record)
            draft.replace(self.path / name)
        except OSError as error:
            draft.unlink(missing_ok=True)
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not (self.path / name).exists():
                raise
            with (self.path / name).open("r+b") as old:  # its block has room, and a pickle marks its own end
                old.write(record)

    def _read(self, name: str) -> Any:
        with suppress(FileNotFoundError):
            return pickle.loads((self.path / name).read_bytes())


def _try_lock(path: Path, flags: int) -> int | None:
    descriptor = os.open(path, flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor
