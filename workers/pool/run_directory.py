"""The private directory through which one server's processes find each other. Its locks die with their holders."""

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
from workers.settings import WorkerPlan

_LONGEST_SOCKET_PATH = 107


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def create(cls, plans: list[WorkerPlan]) -> "RunDirectory":
        directory = cls(Path(tempfile.mkdtemp(prefix="lastword-")))  # mode 0700, as the queues speak pickle
        if len(os.fsencode(directory.new_socket_path())) > _LONGEST_SOCKET_PATH:
            directory.remove()
            raise StartupError(f"{directory.path.parent} is too long a path for sockets. Set TMPDIR to a shorter one.")
        directory._write("plans", plans)
        directory._write("authkey", secrets.token_bytes(32))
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

    def beat(self, index: int) -> None:
        os.utime(self.path / f"ready-{index}")

    def last_beat(self, index: int) -> int:
        return (self.path / f"ready-{index}").stat().st_mtime_ns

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
        draft = self.path / f"{name}.{os.getpid()}"
        draft.write_bytes(pickle.dumps(value))
        draft.replace(self.path / name)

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
