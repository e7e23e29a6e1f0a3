"""Find what shares the longest beginning with a prompt.

Keys are kept sorted, each with how much it has in common with the one before. The best matches for any key are then
its neighbours, and matches only get shorter from there outwards.
"""

from bisect import bisect_right
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from heapq import merge
from typing import Generic, TypeVar

from workers.memory.spans import CELL_BYTES

T = TypeVar("T")


def common_cells(a: bytes, b: bytes) -> int:
    """Halving compares at C's speed, and the slices' lengths sum to no more than the shorter key's."""
    low, high = 0, min(len(a), len(b)) // CELL_BYTES
    if a is b:
        return high
    while low < high:
        middle = (low + high + 1) // 2
        is_equal = a.startswith(b[low * CELL_BYTES : middle * CELL_BYTES], low * CELL_BYTES)
        low, high = (middle, high) if is_equal else (low, middle - 1)
    return low


@dataclass
class _Scope(Generic[T]):
    keys: list[bytes] = field(default_factory=list)
    items: list[T] = field(default_factory=list)
    common: list[int] = field(default_factory=lambda: [0])  # between each two keys, and 0 at both ends

    def common_with(self, place: int, key: bytes) -> int:
        return common_cells(self.keys[place], key) if 0 <= place < len(self.keys) else 0

    def outwards(self, place: int, step: int, key: bytes) -> Iterator[tuple[T, int]]:
        common = self.common_with(place, key)
        while common:
            yield self.items[place], common
            common, place = min(common, self.common[place + (step > 0)]), place + step


class PrefixIndex(Generic[T]):
    """Items of one scope never match a key of another. They are told apart by identity."""

    def __init__(self) -> None:
        self._scopes: dict[Hashable, _Scope[T]] = {}

    def add(self, scope: Hashable, key: bytes, item: T) -> None:
        row = self._scopes.setdefault(scope, _Scope())
        place = bisect_right(row.keys, key)
        row.common[place : place + 1] = row.common_with(place - 1, key), row.common_with(place, key)
        row.keys.insert(place, key)
        row.items.insert(place, item)

    def remove(self, scope: Hashable, item: T) -> None:
        row = self._scopes[scope]
        place = row.items.index(item)
        row.common[place : place + 2] = [min(row.common[place : place + 2])]
        del row.keys[place], row.items[place]
        if not row.keys:
            del self._scopes[scope]

    def in_scope(self, scope: Hashable) -> list[T]:
        return list(self._scopes[scope].items) if scope in self._scopes else []

    def nearest(self, scope: Hashable, key: bytes) -> Iterator[tuple[T, int]]:
        """Each item that has any cells in common with `key`, and how many, the most first."""
        if not (row := self._scopes.get(scope)):
            return iter(())
        place = bisect_right(row.keys, key)
        return merge(row.outwards(place - 1, -1, key), row.outwards(place, 1, key), key=lambda match: -match[1])

    def prefixes(self, scope: Hashable, key: bytes) -> Iterator[T]:
        """Each item whose whole key begins `key`, the longest first."""
        row = self._scopes.get(scope) or _Scope()
        place = len(row.keys)
        while (place := bisect_right(row.keys, key, hi=place) - 1) >= 0:
            if key.startswith(row.keys[place]):
                yield row.items[place]
            else:
                key = key[: row.common_with(place, key) * CELL_BYTES]

    def overlaps(self) -> Iterator[tuple[T, int]]:
        """Every item, with the most cells that it has in common with any other."""
        for row in self._scopes.values():
            yield from zip(row.items, map(max, row.common, row.common[1:]), strict=True)
