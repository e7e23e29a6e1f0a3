"""Write JSON, with long arrays kept as their encoded bytes, which take far less memory than their objects."""

import json
import re
from collections.abc import Sequence

import orjson
from flask import Response

_BLOCK_BYTES = 1 << 16
_JOINED_BELOW_BYTES = 1 << 20
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


class EncodedArray:
    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._tail = bytearray()

    def extend(self, items: Sequence[object]) -> None:
        if items:
            self._tail += b"," * bool(self._blocks or self._tail) + orjson.dumps(items)[1:-1]
        if len(self._tail) >= _BLOCK_BYTES:
            self._blocks, self._tail = self.blocks, bytearray()

    @property
    def blocks(self) -> list[bytes]:
        return [*self._blocks, bytes(self._tail)]


def encode(body: object) -> list[bytes]:
    """Pieces to write in turn. A large body is never joined, which would double it."""
    arrays: list[EncodedArray] = []

    def leave_gap(array: EncodedArray) -> orjson.Fragment:
        arrays.append(array)
        return orjson.Fragment(b"[\0]")  # JSON has no other NUL

    outline = orjson.dumps(body, leave_gap)
    if not arrays:
        return [outline]
    first, *rest = outline.split(b"\0")
    pieces = [first, *(piece for array, after in zip(arrays, rest, strict=True) for piece in (*array.blocks, after))]
    return [b"".join(pieces)] if sum(map(len, pieces)) < _JOINED_BELOW_BYTES else pieces


def sse(data: object, event: str = "") -> bytes:
    encoded = b"".join(map(_as_ascii, encode(data)))
    return b"event: %s\ndata: %s\n\n" % (event.encode(), encoded) if event else b"data: %s\n\n" % encoded


def _as_ascii(encoded: bytes) -> bytes:
    """Some clients split lines at U+2028 or U+0085, or read Latin-1."""
    if encoded.isascii():
        return encoded
    return _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], encoded.decode()).encode()


def json_response(body: object, status: int = 200) -> Response:
    return Response(encode(body), status, content_type="application/json")
