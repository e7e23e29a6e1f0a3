"""The prefix cache: which tokens each of llama.cpp's sequence ids holds, and who may share them.

Live and finished sequences are alike here. Sharing adds an id to cells that exist, and copies nothing.

Recurrent and hybrid models cannot go back to an earlier place. For them a checkpoint is one more
idle slot, shared from a live one at the right moment, so it needs no memory beyond what llama.cpp set aside.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from workers.engine.llama import Context


@dataclass(eq=False)
class Slot:
    id: int
    scope: Hashable
    tokens: list[int] = field(default_factory=list)
    cells: list[int] = field(default_factory=list)  # our own numbering, kept only to count shared cells once
    busy: bool = True


def common_length(a: Sequence[int], b: Sequence[int], limit: int) -> int:
    """Halving compares slices at C's speed, and the slices' lengths sum to no more than the limit."""
    low, high = 0, min(len(a), len(b), limit)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


class PrefixCache:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.capacity = context.cache_tokens
        self.is_recurrent = context.model.is_recurrent
        self._slots: dict[Slot, None] = {}  # the least recently used first
        self.ids = context.sequences - 1  # the last is spare, for swapping two
        self._free_ids = list(reversed(range(self.ids)))
        self._free_cells = list(range(self.capacity))
        self._holders, self._busy_holders = np.zeros((2, self.capacity), np.int16)

    @property
    def free_tokens(self) -> int:
        return len(self._free_cells)

    @property
    def busy_tokens(self) -> int:
        """How many cells eviction cannot free."""
        return int(np.count_nonzero(self._busy_holders))

    def open(self, scope: Hashable) -> Slot:
        """The caller keeps the number of busy slots below the number of ids."""
        if not self._free_ids:
            self._evict(self._slots)
        slot = Slot(self._free_ids.pop(), scope)
        self._slots[slot] = None
        return slot

    def close(self, slot: Slot, keep: bool) -> None:
        slot.busy = False
        self._busy_holders[slot.cells] -= 1
        self._touch(slot)
        if not (keep and slot.tokens):
            self._drop(slot)

    def longest_match(self, scope: Hashable, tokens: list[int], limit: int, known: int = 0) -> tuple[Slot | None, int]:
        """The most recent slot from which the most of `tokens[:limit]` can be taken, if that is over `known`."""
        source = None
        for slot in reversed(self._slots):
            if known >= limit:
                break
            if len(slot.tokens) > known and slot.tokens[known] == tokens[known] and slot.scope == scope:
                length = common_length(slot.tokens, tokens, limit)
                if length > known and (length == len(slot.tokens) or not self.is_recurrent):
                    source, known = slot, length
        return source, known

    def branch_point(self, scope: Hashable, tokens: list[int]) -> int:
        """Where `tokens` part from all that is held: the place at which a checkpoint is likeliest to be used."""
        held = (slot.tokens for slot in self._slots if slot.scope == scope)
        return max((common_length(other, tokens, len(tokens)) for other in held), default=0)

    def catch_up(self, slot: Slot, tokens: list[int], limit: int) -> None:
        """Take as much of `tokens[:limit]` as any other slot holds."""
        source, length = self.longest_match(slot.scope, tokens, limit, len(slot.tokens))
        if source:
            self._share(source, slot, length)
            self._touch(source)

    def checkpoint(self, slot: Slot) -> None:
        idle = (other for other in self._slots if not other.busy and other.scope == slot.scope)
        if not any(other.tokens == slot.tokens for other in idle):
            self.close(self.snapshot(slot), keep=True)

    def snapshot(self, slot: Slot) -> Slot:
        copy = self.open(slot.scope)
        self._share(slot, copy, len(slot.tokens))
        return copy

    def restore(self, slot: Slot, snapshot: Slot) -> None:
        self._share(snapshot, slot, len(snapshot.tokens))

    def line_up(self, slots: list[Slot]) -> None:
        """Give `slots` the ids 0, 1, 2 and so on: for a model without attention, llama.cpp batches only such runs."""
        for wanted, slot in enumerate(slots):
            if (old := slot.id) == wanted:
                continue
            holder = next((other for other in self._slots if other.id == wanted), None)
            if holder:
                self._renumber(holder, self.ids)
            self._renumber(slot, wanted)
            if holder:
                self._renumber(holder, old)
            else:
                self._free_ids[self._free_ids.index(wanted)] = old

    def make_room(self, tokens: int) -> bool:
        """Spares the slots that would free nothing, such as a running sequence's checkpoints."""
        while len(self._free_cells) < tokens:
            if not self._evict(slot for slot in self._slots if slot.cells and not self._busy_holders[slot.cells[-1]]):
                return False
        return True

    def forget_scope(self, scope: Hashable) -> None:
        for slot in [slot for slot in self._slots if slot.scope == scope and not slot.busy]:
            self._drop(slot)

    def extend(self, slot: Slot, tokens: list[int]) -> None:
        """Record what a step has decoded."""
        for _ in tokens:
            cell = self._free_cells.pop()
            self._holders[cell] = self._busy_holders[cell] = 1
            slot.cells.append(cell)
        slot.tokens += tokens

    def truncate(self, slot: Slot, length: int) -> None:
        if length < len(slot.tokens):
            self._context.forget(slot.id, length)
            cells = np.array(slot.cells[length:])
            self._holders[cells] -= 1
            self._busy_holders[cells] -= slot.busy
            self._free_cells += cells[self._holders[cells] == 0].tolist()
            del slot.tokens[length:], slot.cells[length:]

    def _share(self, source: Slot, target: Slot, length: int) -> None:
        self.truncate(target, 0)
        self._context.share(source.id, target.id, length)
        target.tokens, target.cells = source.tokens[:length], source.cells[:length]
        cells = np.array(target.cells, np.intp)
        self._holders[cells] += 1
        self._busy_holders[cells] += 1

    def _renumber(self, slot: Slot, new_id: int) -> None:
        self._context.share(slot.id, new_id, len(slot.tokens))
        self._context.forget(slot.id)
        slot.id = new_id

    def _touch(self, slot: Slot) -> None:
        self._slots[slot] = self._slots.pop(slot)

    def _evict(self, candidates: Iterable[Slot]) -> bool:
        oldest = next((slot for slot in candidates if not slot.busy), None)
        if oldest:
            self._drop(oldest)
        return oldest is not None

    def _drop(self, slot: Slot) -> None:
        self.truncate(slot, 0)
        del self._slots[slot]
        self._free_ids.append(slot.id)
