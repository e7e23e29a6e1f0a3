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
from typing import Any, BinaryIO

from workers.messages import Ready
from workers.settings import WorkerPlan


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def create(cls, plans: list[WorkerPlan]) -> "RunDirectory":
        directory = cls(Path(tempfile.mkdtemp(prefix="lastword-")))  # mode 0700, as the queues speak pickle
        directory._write("plans", plans)
        directory._write("authkey", secrets.token_bytes(32))
        return directory

    @cached_property
    def plans(self) -> list[WorkerPlan]:
        return list(self._read("plans"))

    @cached_property
    def authkey(self) -> bytes:
        return bytes(self._read("authkey"))

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def lock(self, name: str, mode: int) -> BinaryIO | None:
        """Held until the file is closed in every process that has it. None if LOCK_NB was asked and it is taken."""
        file = (self.path / f"{name}.lock").open("ab")
        try:
            fcntl.flock(file, mode)
        except BlockingIOError:
            file.close()
            return None
        return file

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
