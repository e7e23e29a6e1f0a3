"""The folder that holds converted models and the record of what has been pulled."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "lastword"


@contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """Lend one process at a time a scratch path. A file written there becomes `target` only when whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{target.name}.partial")
    with FileLock(f"{target}.lock"):
        draft.unlink(missing_ok=True)  # a killed process leaves its draft behind
        try:
            yield draft
            if draft.exists():
                with draft.open("rb") as stream:
                    os.fsync(stream.fileno())  # or a power cut could keep the name and lose the bytes
                draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
