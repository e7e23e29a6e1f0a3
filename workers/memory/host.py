"""The tier under the device's cache: sequences and checkpoints in host memory, the least recently used going first."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from workers.llama.context import State
from workers.memory.index import PrefixIndex
from workers.memory.spans import CELL_BYTES

_BOOKKEEPING_BYTES = 1024
_THINNING_RATIO = 4


@dataclass(eq=False)
class Blob:
    """llama.cpp's copy of the cells from `start` to `end`. Entries with a common beginning share their blobs."""

    state: State
    start: int
    end: int
    holders: int = 0


class Segment(NamedTuple):
    blob: Blob
    end: int  # the blob may go on in a way that this entry does not


@dataclass(eq=False)
class Saved:
    scope: Hashable
    key: bytes
    segments: list[Segment]

    @property
    def length(self) -> int:
        return len(self.key) // CELL_BYTES


@dataclass(eq=False)
class Snapshot(Saved):
    """A whole sequence that has left the device."""

    earliest: int  # the first position from which it can resume without a checkpoint


@dataclass(eq=False)
class Checkpoint(Saved):
    """The window or recurrent state at one length. With the cells up to there, a sequence can resume from it."""

    is_branch: bool  # several prompts go on from here
    is_spare: bool = False  # others stand near enough to it

    @property
    def state(self) -> State:
        return self.segments[0].blob.state


class HostCache:
    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes, self.used_bytes = capacity_bytes, 0
        self.snapshots, self.checkpoints = PrefixIndex[Snapshot](), PrefixIndex[Checkpoint]()
        self._entries = OrderedDict[Saved, None]()

    def add(self, entry: Snapshot | Checkpoint) -> None:
        self._entries[entry] = None
        self._hold(entry, 1)
        if isinstance(entry, Snapshot):
            for superseded in list(self.snapshots.prefixes(entry.scope, entry.key)):
                self._drop(superseded)
            self.snapshots.add(entry.scope, entry.key, entry)
        else:
            self._thin_out_before(entry)
            self.checkpoints.add(entry.scope, entry.key, entry)
        self.make_room(0)

    def make_room(self, size_bytes: int) -> None:
        """Before a copy is made, so that the bound holds while it is."""
        while self._entries and self.used_bytes + size_bytes > self.capacity_bytes:
            self._drop(next(iter(self._entries)))

    def touch(self, entry: Saved, is_wanted: bool = True) -> None:
        """Make it the last to be dropped, or else the first."""
        if entry in self._entries:
            self._entries.move_to_end(entry, last=is_wanted)

    def forget(self, scope: Hashable) -> None:
        for entry in (*self.snapshots.in_scope(scope), *self.checkpoints.in_scope(scope)):
            self._drop(entry)

    def _thin_out_before(self, latest: Checkpoint) -> None:
        """A conversation leaves one at every turn, and goes back when a template drops the reasoning of past turns.

        Enough stay that going back any distance means reading at most a few times that distance again.
        """
        earlier = [each for each in self.checkpoints.prefixes(latest.scope, latest.key) if not each.is_spare]
        kept_distance = 0
        for checkpoint, next_length in zip(earlier, [*(each.length for each in earlier[1:]), 0], strict=False):
            if not checkpoint.is_branch and latest.length - next_length <= _THINNING_RATIO * kept_distance:
                checkpoint.is_spare = True
                self.touch(checkpoint, is_wanted=False)
            else:
                kept_distance = latest.length - checkpoint.length

    def _drop(self, entry: Saved) -> None:
        del self._entries[entry]
        self._hold(entry, -1)
        if isinstance(entry, Snapshot):
            self.snapshots.remove(entry.scope, entry)
        elif isinstance(entry, Checkpoint):
            self.checkpoints.remove(entry.scope, entry)

    def _hold(self, entry: Saved, change: int) -> None:
        self.used_bytes += change * (len(entry.key) + _BOOKKEEPING_BYTES)
        for blob, _ in entry.segments:
            self.used_bytes -= len(blob.state) * bool(blob.holders)
            blob.holders += change
            self.used_bytes += len(blob.state) * bool(blob.holders)
