"""Named API keys: who is calling, and how many requests each caller may have open."""

import dataclasses
import fcntl
import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from app.settings import ServerSettings, build, read_toml, reject_unknown
from workers.errors import RequestError, StartupError
from workers.settings import setting


@dataclass(frozen=True)
class Key:
    name: str = setting("", "How logs and metrics name the caller: the name of the key's table.")
    key: str = setting("", "The secret that the caller sends.", secret=True)
    max_concurrent: int | None = setting(None, "Requests that it may have open; any more get 429.", least=1)
    priority: int = setting(0, "Higher goes first, and preempts lower when a worker is full.", least=-100, most=100)
    metrics_only: bool = setting(False, "The key opens /metrics and nothing else.")


ANONYMOUS = Key(name="anonymous")


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


class Keyring:
    def __init__(self, settings: ServerSettings) -> None:
        keys = [Key("default", settings.api_key)] if settings.api_key else []
        if path := settings.keys_file:
            tables = read_toml(path)
            if not tables or not all(isinstance(table, dict) for table in tables.values()):
                raise StartupError(f'{path} needs a table for each key, such as [chat] with key = "..." below it.')
            for name, table in tables.items():
                reject_unknown(table, (field.name for field in dataclasses.fields(Key)[1:]), f"{path}, under [{name}]")
                keys.append(build(Key, table | {"name": name}, f" under [{name}] in {path}"))
        for key in keys:
            if not (key.key.isascii() and key.key.isprintable() and key.key):
                raise StartupError(f"The key named {key.name} must be printable ASCII, and not empty.")
        # Looking up a digest leaks nothing about the key through timing.
        self._by_digest = {_digest(key.key): key for key in keys}
        if not len(keys) == len(self._by_digest) == len({key.name for key in keys}):
            raise StartupError("Two keys have the same secret or the same name. LASTWORD_API_KEY's name is default.")

    def __bool__(self) -> bool:
        return bool(self._by_digest)

    def identify(self, *secrets: str) -> Key:
        if not self:
            return ANONYMOUS
        for secret in secrets:
            if key := self._by_digest.get(_digest(secret)):
                return key
        message = "The API key is wrong." if any(secrets) else "Send an API key as 'Authorization: Bearer KEY'."
        raise RequestError(message, code="invalid_api_key", status=401)


class KeyLimits:
    """Counts a key's open requests across HTTP processes as locked bytes of a file, which a killed process frees."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._files: dict[str, tuple[int, set[int]]] = {}  # a process's own locks do not stop it, so it counts them

    def take(self, key: Key) -> Callable[[], None]:
        """Returns what ends the request's count."""
        if key.max_concurrent is None:
            return lambda: None
        with self._lock:
            if key.name not in self._files:
                path = self._folder / f"open-{_digest(key.name).hex()}"
                self._files[key.name] = os.open(path, os.O_RDWR | os.O_CREAT), set()
            file, held = self._files[key.name]
            for byte in range(key.max_concurrent):
                if byte not in held:
                    with suppress(BlockingIOError, PermissionError):
                        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                        held.add(byte)
                        return lambda: self._give_back(file, held, byte)
        message = f"This key may have {key.max_concurrent} requests open at once."
        raise RequestError(message, code="concurrency_limit", status=429)

    def _give_back(self, file: int, held: set[int], byte: int) -> None:
        with self._lock:
            fcntl.lockf(file, fcntl.LOCK_UN, 1, byte)
            held.remove(byte)
