"""Copies between the device and host memory, made where they cost less than reading the tokens again."""

from typing import Protocol

from workers.memory.host import Blob, Checkpoint, HostCache, Segment, Snapshot
from workers.memory.kinds import Memory
from workers.memory.slot import Slot
from workers.memory.spans import CELL_BYTES

LEAST_SAVED_TOKENS = 32  # fewer go unnoticed in a step, and would only fill the host with one-off requests
_MOST_OF_THE_HOST = 0.9  # for one sequence; of a longer one, the beginning is saved if that can be done


class Prices(Protocol):
    def prefill_seconds(self, tokens: int) -> float: ...

    def copy_seconds(self, size_bytes: int) -> float: ...


class Offloader:
    def __init__(self, memory: Memory, host: HostCache, prices: Prices) -> None:
        self._memory, self._host, self._prices = memory, host, prices

    def pays(self, tokens: int, size_bytes: int, copies: int = 1) -> bool:
        return copies * self._prices.copy_seconds(size_bytes) < self._prices.prefill_seconds(tokens)

    def checkpoints(self, slot: Slot, length: int) -> list[Checkpoint]:
        """Those within the first `length` of what `slot` stands for, the longest first."""
        if not self._memory.has_states:
            return []
        return list(self._host.checkpoints.prefixes(slot.scope, slot.spans.key[: length * CELL_BYTES]))

    def adds_enough(self, slot: Slot, length: int, is_branch: bool) -> bool:
        """Whether a checkpoint at `length` is far enough past the last. A window's is as large as its tokens' cells."""
        least = LEAST_SAVED_TOKENS if is_branch else max(LEAST_SAVED_TOKENS, self._memory.window)
        return self._since_checkpoint(slot, length) >= least

    def checkpoint(self, slot: Slot, is_branch: bool = False, insists: bool = False) -> None:
        context, tokens = self._memory.context, self._since_checkpoint(slot, slot.length)
        if not tokens or not (insists or self.adds_enough(slot, slot.length, is_branch)):
            return
        size = context.state_bytes(slot.id, partial=True)
        if size < self._host.capacity_bytes and (insists or self.pays(tokens, size, copies=2)):
            self._host.make_room(size)
            segment = Segment(Blob(context.save(slot.id, partial=True), 0, slot.length), slot.length)
            self._host.add(Checkpoint(slot.scope, slot.key, [segment], is_branch))

    def save(self, slot: Slot, held_elsewhere: int) -> None:
        """`slot` is leaving the device, where others still hold a beginning of it."""
        memory, host, length = self._memory, self._host, slot.length
        if length - held_elsewhere < LEAST_SAVED_TOKENS:
            return
        whole = memory.context.state_bytes(slot.id)
        if whole > (most := host.capacity_bytes * _MOST_OF_THE_HOST):
            length = int(length * most / whole) if memory.saves_segments else 0
        key = slot.spans.key[: length * CELL_BYTES]
        earlier, saved = next(host.snapshots.nearest(slot.scope, key), (None, 0))
        if (lost := length - max(held_elsewhere, saved)) < LEAST_SAVED_TOKENS:
            return
        start = saved if memory.saves_segments else 0
        size = whole * (length - start) // slot.length
        if not self.pays(lost, size, copies=2):
            return
        segments = []
        for blob, end in earlier.segments if earlier and start else ():
            segments.append(Segment(blob, min(end, start)))
            if end >= start:
                break
        host.make_room(size)
        segments += memory.save(slot, start, length)
        host.add(Snapshot(slot.scope, key, segments, memory.earliest(slot, once_saved=True)))
        for checkpoint in self.checkpoints(slot, slot.length)[:1]:  # the snapshot may be of no use without it
            host.touch(checkpoint)

    def _since_checkpoint(self, slot: Slot, length: int) -> int:
        return length - next((checkpoint.length for checkpoint in self.checkpoints(slot, length)), 0)
