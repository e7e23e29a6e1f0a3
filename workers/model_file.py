"""A model's file, held open from the server's start, so that every worker loads the same version of it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from workers.errors import StartupError

_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


def part_names(name: str) -> list[str]:
    """Of all the parts of the model that a file of this name belongs to."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    numbers = range(1, int(split["count"]) + 1)
    return [f"{split['stem']}-{number:05}-of-{split['count']}.gguf" for number in numbers] or [name]


@dataclass(frozen=True)
class ModelFile:
    path: str
    descriptors: tuple[int, ...]  # one for each part, which every process down to the workers inherits
    size_bytes: int
    modified_ns: int

    @classmethod
    def open(cls, path: str | Path) -> "ModelFile":
        parts = map(Path(path).with_name, part_names(Path(path).name))
        descriptors = tuple(os.open(part, os.O_RDONLY) for part in parts)
        return cls(str(path), descriptors, *_stamp(descriptors))

    @property
    def parts(self) -> list[str]:
        """Paths that lead to these very files, even after others have been moved into their place."""
        return [f"/proc/self/fd/{descriptor}" for descriptor in self.descriptors]

    @property
    def was_overwritten(self) -> bool:
        return _stamp(self.descriptors) != (self.size_bytes, self.modified_ns)

    def check_unchanged(self) -> None:
        if self.was_overwritten:
            raise StartupError(f"{self.path} was overwritten after the server started. Restart the server to serve it.")


def _stamp(descriptors: tuple[int, ...]) -> tuple[int, int]:
    stats = [os.fstat(descriptor) for descriptor in descriptors]
    return sum(stat.st_size for stat in stats), max(stat.st_mtime_ns for stat in stats)
