"""The files that HTTP processes count into. They are in memory: a write to a mapped file on a full disk is SIGBUS.

The master holds them open, so that counts outlive their process, and links to them from the server's folder.
"""

import itertools
import os
from collections.abc import Container
from pathlib import Path

from prometheus_client import values

_KINDS = ("counter", "histogram")


def provide(folder: Path, in_use: Container[int]) -> int:
    """Number the files of a new process. It goes on with those of one that has ended, so that they do not pile up."""
    number = next(number for number in itertools.count() if number not in in_use)
    for kind in _KINDS:
        if not (link := folder / f"{kind}_{number}.db").is_symlink():
            link.symlink_to(f"/proc/{os.getpid()}/fd/{os.memfd_create(link.name)}")
    return number


def count_into(number: int) -> None:
    """For a process that has just been forked."""
    values.ValueClass = values.MultiProcessValue(lambda: number)  # type: ignore[no-untyped-call]
