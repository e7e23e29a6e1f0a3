"""How each kind of model can be shared, cut back, saved and restored. Nothing else asks which kind it has.

Attention keeps a cell for each token, so it can be cut back to any length. A sliding window has lost its older cells,
and a recurrent state is overwritten at every token. Those two go back only to a checkpoint, which is llama.cpp's
partial state: the window or the recurrent state, without the cells of the layers that see everything.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import ClassVar

from workers.llama.context import Batch, Context, State
from workers.llama.model import Model
from workers.memory.host import Blob, Segment
from workers.memory.slot import Slot

_NEVER = sys.maxsize
_SEGMENT_CELLS = 4096


class Memory:
    """The cautious kind, which shares only whole sequences. A hybrid with a sliding window is of this kind."""

    has_states: ClassVar = True  # an id takes memory of its own, and going back takes a checkpoint
    has_cells: ClassVar = True
    shares_cells: ClassVar = True
    saves_segments: ClassVar = False
    order_varies: ClassVar = True  # which cells a sequence gets depends on more than which are free
    # When llama.cpp splits a step into passes, placing a later pass can purge window cells that an earlier one still
    # needs. That cannot happen while only one sequence has several tokens.
    splits_windows: ClassVar = True
    batches_by_id: ClassVar = False  # llama.cpp makes a pass for each run of consecutive ids
    spare_ids: ClassVar = 0
    ids_for_drafts: ClassVar = 0  # of one sequence, while a step checks them
    redoes_drafts: ClassVar = True  # after a wrong draft, the step's right tokens are decoded again

    def __init__(self, context: Context) -> None:
        self.context, self.window = context, context.model.window
        self._spare_id = context.shape.sequences - 1
        self.free_ids = list(reversed(range(context.shape.sequences - self.spare_ids)))
        self._marks: dict[Slot, State] = {}

    def earliest(self, slot: Slot, once_saved: bool = False) -> int:
        """The first position from which `slot` can resume without a checkpoint."""
        return slot.spans.position(slot.length)

    def copy(self, source: Slot, target: Slot, length: int, checkpoint: State | None) -> None:
        """Give the empty `target` the first `length` of `source`."""
        self.context.share(source.id, target.id)
        # Shared cells are never given away, even outside the window, so the target gets a window of its own.
        self.cut(target, length, self.context.save(source.id, partial=True) if checkpoint is None else checkpoint)

    def cut(self, slot: Slot, length: int, checkpoint: State | None = None) -> None:
        if checkpoint is not None:
            self.context.restore(slot.id, checkpoint, partial=True)
        self.context.remove(slot.id, slot.spans.position(length))

    def save(self, slot: Slot, start: int, stop: int) -> list[Segment]:
        """`start` and `stop` span all of it, unless the kind saves segments."""
        return [Segment(Blob(self.context.save(slot.id), 0, slot.length), slot.length)]

    def restore(self, slot: Slot, segment: Segment, start: int) -> None:
        """`slot` holds `start` cells, and then the segment too. Cutting it back to its end is left to the caller."""
        self.context.restore(slot.id, segment.blob.state)

    def drop_window(self, slot: Slot) -> bool:
        """Free its sliding window and keep the rest, if that can be done."""
        return False

    def reload(self, slots: list[Slot]) -> Iterator[Slot]:
        """Empty the cache, which holds only `slots`, and put them back under the first ids, yielding each."""
        states = [self.context.save(slot.id) for slot in slots]
        self.context.clear()
        self.free_ids[:] = reversed(range(self.context.shape.sequences - self.spare_ids))
        for slot in slots:
            slot.id = self.free_ids.pop()
        for slot, state in zip(slots, states, strict=True):
            self.context.restore(slot.id, state)
            yield slot

    def was_purged(self, slot: Slot) -> bool:
        """Whether the step that is not recorded yet lost cells that it needed."""
        return False

    def line_up(self, slots: list[Slot], others: Iterable[Slot]) -> None:
        """Before a step, give its slots the ids that llama.cpp batches best."""

    def mark(self, slot: Slot) -> None:
        """Before a step with drafts, of which `roll_back` then takes back the wrong ones."""
        self._marks[slot] = self.context.save(slot.id, partial=True)

    def roll_back(self, slot: Slot, marked: int, length: int) -> int:
        """Go back to `length`, or failing that to the length that was `marked`, and return which."""
        state = self._marks.pop(slot)
        if length == slot.length:
            return length
        self.cut(slot, marked, state)
        return marked


class AttentionMemory(Memory):
    """Any prefix can be shared, and any stretch saved by itself, so a growing conversation is copied only once."""

    has_states = redoes_drafts = order_varies = splits_windows = False
    saves_segments, spare_ids = True, 1

    def earliest(self, slot: Slot, once_saved: bool = False) -> int:
        return 0

    def copy(self, source: Slot, target: Slot, length: int, checkpoint: State | None) -> None:
        self.context.share(source.id, target.id, 0, target.spans.position(length))

    def save(self, slot: Slot, start: int, stop: int) -> list[Segment]:
        segments = []
        for first in range(start, stop, _SEGMENT_CELLS):
            end = min(first + _SEGMENT_CELLS, stop)
            self.context.share(slot.id, self._spare_id, slot.spans.position(first), slot.spans.position(end))
            segments.append(Segment(Blob(self.context.save(self._spare_id), first, end), end))
            self.context.remove(self._spare_id)
        return segments

    def restore(self, slot: Slot, segment: Segment, start: int) -> None:
        try:
            self.context.restore(self._spare_id, segment.blob.state)
            self.context.share(self._spare_id, slot.id, slot.spans.position(start), slot.spans.position(segment.end))
        finally:
            self.context.remove(self._spare_id)

    def mark(self, slot: Slot) -> None:
        pass

    def roll_back(self, slot: Slot, marked: int, length: int) -> int:
        if length < slot.length:
            self.cut(slot, length)
        return length


class WindowMemory(Memory):
    """Some layers see only the latest tokens, as in Gemma and gpt-oss.

    Their cache has a window's worth of cells for each id. llama.cpp gives away a cell that has left its sequence's
    window, and would later attend past the gap without a word. It never gives away one that two sequences hold.
    """

    redoes_drafts = splits_windows = False  # it splits a step only for want of room, which `was_purged` notices

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._is_chunked = context.model.architecture == "llama4"  # its window starts anew at each multiple
        # Restoring a window is the only call that frees one by itself. This one is a single cell, past all others.
        self._far_position = context.shape.cache_tokens
        batch = Batch()
        batch.add(0, self._far_position, [0])
        context.launch(batch)
        self._far_window = context.save(0, partial=True)
        context.remove(0)

    def earliest(self, slot: Slot, once_saved: bool = False) -> int:
        if (first := self.context.first_position(slot.id)) < 0:
            return _NEVER
        if once_saved:
            first = max(first, self._window_start(slot.spans.position(slot.length) - 1))
        if self._is_chunked:
            return -(-first // self.window) * self.window
        return first and first + self.window - 1

    def copy(self, source: Slot, target: Slot, length: int, checkpoint: State | None) -> None:
        end = target.spans.position(length)
        if checkpoint is not None:
            self.context.share(source.id, target.id, 0, end)
            self.cut(target, length, checkpoint)
            return
        if start := self._window_start(end):  # sharing what has left the window would keep it for good
            self.context.share(source.id, target.id, 0, start)
            self.drop_window(target)
        self.context.share(source.id, target.id, start, end)

    def drop_window(self, slot: Slot) -> bool:
        self.context.restore(slot.id, self._far_window, partial=True)
        self.context.remove(slot.id, self._far_position)
        return True

    def mark(self, slot: Slot) -> None:
        pass

    def roll_back(self, slot: Slot, marked: int, length: int) -> int:
        if length < slot.length:
            # A step gives away no cell of the window that it began with, unless llama.cpp had to split it for room.
            length = length if self.earliest(slot) <= slot.spans.position(length) else 0
            self.cut(slot, length)
        return length

    def was_purged(self, slot: Slot) -> bool:
        # The window's oldest cell may have been reused in a later pass, which is in order.
        return self.context.first_position(slot.id) > self._window_start(slot.spans.position(slot.length)) + 1

    def _window_start(self, position: int) -> int:
        return position - position % self.window if self._is_chunked else max(0, position - self.window + 1)


class HybridMemory(Memory):
    """Attention in some layers and a recurrent state in the others, as in Qwen3.5. A state is copied when written."""

    ids_for_drafts = 1
    order_varies = splits_windows = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._mark_ids: dict[Slot, int] = {}

    def copy(self, source: Slot, target: Slot, length: int, checkpoint: State | None) -> None:
        self.context.share(source.id, target.id)
        self.cut(target, length, checkpoint)

    def mark(self, slot: Slot) -> None:
        self._mark_ids[slot] = self.free_ids.pop()
        self.context.share(slot.id, self._mark_ids[slot])

    def roll_back(self, slot: Slot, marked: int, length: int) -> int:
        unwanted = self._mark_ids.pop(slot)
        if length < slot.length:
            slot.id, unwanted, length = unwanted, slot.id, marked
        self.context.remove(unwanted)
        self.free_ids.append(unwanted)
        return length


class RecurrentMemory(HybridMemory):
    """No attention at all, as in Mamba and RWKV, so a checkpoint is all that it takes to resume."""

    has_cells, spare_ids = False, 1

    def line_up(self, slots: list[Slot], others: Iterable[Slot]) -> None:
        """llama.cpp batches only runs of consecutive ids."""
        holders = {slot.id: slot for slot in others}
        for wanted, slot in enumerate(slots):
            if (old := slot.id) == wanted:
                continue
            if holder := holders.get(wanted):
                self._renumber(holder, self._spare_id)
            self._renumber(slot, wanted)
            if holder:
                self._renumber(holder, old)
                holders[old] = holder
            else:
                self.free_ids[self.free_ids.index(wanted)] = old
                del holders[old]

    def _renumber(self, slot: Slot, new_id: int) -> None:
        self.context.share(slot.id, new_id)
        self.context.remove(slot.id)
        slot.id = new_id


class PrivateMemory(Memory):
    """DeepSeek V4 gives each id a whole cache. llama.cpp copies one only at the next step, too late to cut it."""

    shares_cells, batches_by_id = False, True

    def copy(self, source: Slot, target: Slot, length: int, checkpoint: State | None) -> None:
        self.context.restore(target.id, self.context.save(source.id))
        self.cut(target, length, checkpoint)


def memory_kind(model: Model) -> type[Memory]:
    if model.architecture in ("deepseek4", "deepseek41"):
        return PrivateMemory
    if model.is_recurrent:
        return RecurrentMemory
    if model.is_hybrid:
        return Memory if model.window else HybridMemory
    return WindowMemory if model.window else AttentionMemory
