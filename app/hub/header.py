"""What a GGUF file's header says that it is. gguf's own reader takes seconds over a large vocabulary."""

import mmap
import struct
from pathlib import Path

from gguf import GGUFReader, GGUFValueType

_ACCESSORY_ARCHITECTURES = {
    b"clip": "a projector",
    b"dflash": "a draft head",
    b"eagle3": "a draft head",
    b"gemma4-assistant": "an MTP head",
}
_VALUE_BYTES = {kind: numpy_type().nbytes for kind, numpy_type in GGUFReader.gguf_scalar_to_np.items()}
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


def accessory_kind(parts: list[Path]) -> str | None:
    """What the file is, if it only works beside a model. llama.cpp is left to judge a header that is damaged."""
    try:
        headers = list(map(_Header, parts))
    except (struct.error, KeyError, OverflowError, RecursionError):
        return None
    tensors = [name for header in headers for name in header.tensors]
    if any(b".nextn." in name for name in tensors) and not any(name.startswith(b"blk.0.") for name in tensors):
        return "an MTP head"  # a whole model that includes one has its first layer too
    return _ACCESSORY_ARCHITECTURES.get(headers[0].architecture)


class _Header:
    def __init__(self, path: Path) -> None:
        self.architecture, self.tensors = b"", list[bytes]()
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as self._data:
            self._at = 8  # after the magic and the version
            tensors, fields = self._number(_U64), self._number(_U64)
            for _ in range(fields):
                name, kind = self._text(), self._number(_U32)
                if name == b"general.architecture":
                    self.architecture = self._text()
                else:
                    self._skip(kind)
            for _ in range(tensors):
                self.tensors.append(self._text())
                dimensions = self._number(_U32)
                self._at += 8 * dimensions + 12  # its shape, type and offset

    def _number(self, shape: struct.Struct) -> int:
        self._at += shape.size
        return int(shape.unpack_from(self._data, self._at - shape.size)[0])

    def _text(self) -> bytes:
        length = self._number(_U64)
        self._at += length
        return self._data[self._at - length : min(self._at, self._at - length + 256)]  # names are short

    def _skip(self, kind: int, count: int = 1) -> None:
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                self._at += 8 + _U64.unpack_from(self._data, self._at)[0]
        elif kind == GGUFValueType.ARRAY:
            for _ in range(count):
                self._skip(self._number(_U32), self._number(_U64))
        else:
            self._at += count * _VALUE_BYTES[kind]  # type: ignore[index]
