"""The prefix cache: which slot holds what, where a new sequence can resume, and what gives way to it.

Running and finished sequences are alike here, and sharing one's cells copies nothing. A finished one stays until its
id or its cells are needed, and then goes to host memory if that is worth the copy. Nothing is shared between scopes.
"""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from itertools import count

from workers.llama.context import NoRoom
from workers.memory.host import Checkpoint, HostCache, Segment, Snapshot
from workers.memory.index import PrefixIndex, common_cells
from workers.memory.kinds import Memory
from workers.memory.matching import Match, Matcher
from workers.memory.offloader import Offloader, Prices
from workers.memory.slot import Cells, Slot

WORTH_WAITING_TOKENS = 8  # a sequence waits a step for another that is about to compute this many of its tokens
_LEAST_LOOK_BACK, _LOOK_BACK_RATIO = 256, 8


class PrefixCache:
    def __init__(self, memory: Memory, capacity: int, host: HostCache, prices: Prices) -> None:
        self.memory, self.host, self.cells = memory, host, Cells(capacity)
        self.ids = len(memory.free_ids)
        self.restored_tokens = 0
        self._offloader = Offloader(memory, host, prices)
        self._index = PrefixIndex[Slot]()
        self._slots: dict[Slot, None] = {}  # the least recently used first
        self._ticks = count()
        # Another question about the same long document parts from this one somewhere before its end.
        self._look_backs = [max(_LEAST_LOOK_BACK, memory.window) * _LOOK_BACK_RATIO**power for power in range(3)]

    @property
    def room(self) -> int:
        """The cells that are free, or that eviction would free."""
        return self.cells.capacity - self.cells.busy

    def open(self, slot: Slot, limit: int) -> None:
        """Give a new slot an id, and as much of its first `limit` cells as is worth having from either tier.

        The caller keeps the number of slots in use within `ids`.
        """
        matcher = self._matcher(slot, limit)
        near = matcher.best(self._index, 0)
        far = matcher.best(self.host.snapshots, near.length)
        if isinstance(far.source, Snapshot) and not self.memory.saves_segments and far.source.length <= self.room:
            near = Match(0)
        if isinstance(near.source, Slot) and self._gives_way(near.source, slot):
            self._take_over(near.source, slot)
            self._cut(slot, near.length, near.checkpoint)
        else:
            self._make_free_ids(1, spared=near.source)
            slot.id = self.memory.free_ids.pop()
            self._copy(near, slot)
        self._touch(slot)
        if isinstance(far.source, Snapshot):
            self._restore(far.source, matcher.segments(far, slot.length), far, slot)
        if self.memory.has_states:
            self._plan_stops(slot, limit)
        self._index.add(slot.scope, slot.spans.key, slot)
        self._note_stop(slot)

    def catch_up(self, slot: Slot, limit: int) -> None:
        """Take what other slots have computed meanwhile."""
        match = self._matcher(slot, limit).best(self._index, slot.length)
        if match.length > slot.length and (self._can_share(match) or match.length <= self.room):
            self._cut(slot, 0)
            self._copy(match, slot)
            self._note_stop(slot)

    def promised(self, slot: Slot, limit: int) -> int:
        """How much of a slot that is not open yet could be shared with slots in use, now or once they get there."""
        return self._matcher(slot, limit).promised(self._index)

    def make_room(self, cells: int, drafting: int = 0) -> bool:
        """For a step of so many tokens, in which `drafting` sequences check drafts."""
        self._make_free_ids(drafting * self.memory.ids_for_drafts)
        if cells > self.room:
            return False
        while self.cells.used + cells > self.cells.capacity:
            self._evict(next(slot for slot in self._slots if not slot.is_busy and not slot.is_covered))
        return True

    def evict_oldest(self) -> bool:
        if oldest := next((slot for slot in self._slots if not slot.is_busy), None):
            self._evict(oldest)
        return oldest is not None

    def line_up(self, slots: list[Slot]) -> None:
        self.memory.line_up(slots, self._slots)

    def advance(self, slot: Slot, decoded: int, kept: int, was_marked: bool) -> None:
        """Record a step, of whose tokens only the first `kept` turned out to be the sequence's own."""
        start = slot.length
        self.cells.extend(slot, decoded)
        if was_marked:
            try:
                self.cells.cut(slot, self.memory.roll_back(slot, start, start + kept))
            except NoRoom:
                self._cut(slot, 0)
        if slot.stops:
            self._note_stop(slot)

    def start_over(self, slot: Slot) -> None:
        self._cut(slot, 0)

    def close(self, slot: Slot, reply: list[int] | None) -> None:
        """Keep the slot for later prompts. `reply` is what has followed its spans, or None to keep nothing."""
        if reply is None or not slot.length:
            self._drop(slot)
            return
        slot.spans = slot.spans.followed_by(reply)
        self._index.remove(slot.scope, slot)
        self._index.add(slot.scope, slot.key, slot)
        self.cells.set_busy(slot, False)
        self._touch(slot)

    def rewind(self, slot: Slot, length: int) -> None:
        """Go back to `length`, unless that cannot be done or another slot holds as much: then to nothing."""
        if length < slot.length:
            match = self._matcher(slot, length).resume(slot, length)
            self._cut(slot, *((0,) if self._held_elsewhere(slot) >= length else (match.length, match.checkpoint)))

    def lay_out_afresh(self, slots: list[Slot]) -> None:
        """Give `slots`, the only ones in use, the ids and window cells that they would get in an empty cache."""
        if not self.memory.order_varies:
            return
        for other in list(self._slots):
            if not other.is_busy and self.memory.earliest(other) <= other.length:
                self._offloader.checkpoint(other)
                if not self._drop_window(other):
                    self._evict(other)
        found = ((slot, self._offloader.checkpoints(slot, slot.length)) for slot in slots)
        saved = {slot: kept[0] for slot, kept in found if kept and kept[0].length == slot.length}
        if not all([self._drop_window(slot) for slot in saved]):  # noqa: C419
            self._reload(slots)
        for slot, checkpoint in saved.items():
            if slot.length:
                self._cut(slot, checkpoint.length, checkpoint)

    def forget(self, scope: Hashable) -> None:
        for slot in self._index.in_scope(scope):
            if not slot.is_busy:
                self._drop(slot)
        self.host.forget(scope)

    def _matcher(self, slot: Slot, limit: int) -> Matcher:
        return Matcher(self.memory, self._offloader, slot, limit)

    def _gives_way(self, source: Slot, slot: Slot) -> bool:
        """Whether `slot` is to have the very id that it resumes from."""
        if source.is_busy:
            return False
        common = min(common_cells(source.spans.key, slot.spans.key), source.length)
        # A later turn that does not repeat the reply as it was generated leaves no use for that reply.
        if common == source.length or (common >= source.settled_length and slot.spans.cells > source.prompt_length):
            return True
        if self.memory.free_ids or any(not other.is_busy and other is not source for other in self._slots):
            return False
        self._offloader.save(source, common)
        return True

    def _take_over(self, source: Slot, slot: Slot) -> None:
        slot.id = source.id
        self.cells.share(source, slot, source.length)
        self._remove(source)

    def _can_share(self, match: Match) -> bool:
        return isinstance(match.source, Slot) and self.memory.shares_cells

    def _copy(self, match: Match, slot: Slot) -> None:
        if not match.length:
            return
        if isinstance(source := match.source, Slot) and self._can_share(match):
            self.cells.share(source, slot, match.length)
        elif self.make_room(match.length):
            self.cells.extend(slot, match.length)
        else:
            return
        if not isinstance(source, Slot):
            self._cut(slot, match.length, match.checkpoint)
            self.restored_tokens += slot.length
            return
        self._touch(source)
        if match.checkpoint:
            self.host.touch(match.checkpoint)
        try:
            self.memory.copy(source, slot, match.length, match.state)
        except NoRoom:
            self._cut(slot, 0)

    def _restore(self, snapshot: Snapshot, segments: list[Segment], match: Match, slot: Slot) -> None:
        known = slot.length
        # A whole state is saved anew when it next leaves the device, whereas segments are added to.
        self.host.touch(snapshot, is_wanted=self.memory.saves_segments)
        try:
            for segment in segments:
                if not self.make_room(segment.blob.end - segment.blob.start):
                    return
                self.memory.restore(slot, segment, slot.length)
                self.cells.extend(slot, segment.end - slot.length)
        except NoRoom:
            self._cut(slot, 0)
            return
        self._cut(slot, match.length, match.checkpoint)
        self.restored_tokens += max(0, slot.length - known)

    def _plan_stops(self, slot: Slot, limit: int) -> None:
        """A state can be kept or shared only where a step ends."""
        nearest = [(other, min(common, limit)) for other, common in self._index.nearest(slot.scope, slot.spans.key)]
        for other, common in nearest:
            if other.is_busy and common >= max(slot.length, other.length) + WORTH_WAITING_TOKENS:
                other.stops.add(common)
                slot.stops.add(common)
        saved = next(self.host.snapshots.nearest(slot.scope, slot.spans.key), (None, 0))[1]
        branch = max(nearest[0][1] if nearest else 0, min(saved, limit))
        for length, is_branch in ((branch, True), (slot.settled_length, False)):
            if length >= slot.length + is_branch and self._offloader.adds_enough(slot, length, is_branch):
                slot.stops.add(length)
        unread = slot.settled_length - slot.length
        slot.stops.update(slot.settled_length - back for back in self._look_backs if back * _LOOK_BACK_RATIO <= unread)

    def _note_stop(self, slot: Slot) -> None:
        if slot.length in slot.stops and self.memory.has_states:
            is_exact = slot.length == slot.exact_length
            is_branch = not is_exact and slot.settled_length - slot.length not in (0, *self._look_backs)
            self._offloader.checkpoint(slot, is_branch, insists=is_exact)
        slot.stops = {length for length in slot.stops if length > slot.length}

    def _cut(self, slot: Slot, length: int, checkpoint: Checkpoint | None = None) -> None:
        if checkpoint:
            self.host.touch(checkpoint)
        try:
            self.memory.cut(slot, length, checkpoint.state if checkpoint else None)
        except NoRoom:
            self.memory.cut(slot, length := 0)
        self.cells.cut(slot, length)

    def _reload(self, slots: list[Slot]) -> None:
        if len(slots) < len(self._slots) or sum(slot.length + 1 for slot in slots) > self.cells.capacity:
            return
        lengths = [slot.length for slot in slots]
        for slot in slots:
            self.cells.cut(slot, 0)
        with suppress(NoRoom):
            for slot, length in zip(self.memory.reload(slots), lengths, strict=True):
                self.cells.extend(slot, length)

    def _drop_window(self, slot: Slot) -> bool:
        with suppress(NoRoom):
            return self.memory.drop_window(slot)
        return False

    def _make_free_ids(self, wanted: int, spared: object = None) -> None:
        """The id goes of the slot that holds least of its own for its age, so small ones never push out a large one."""
        while len(self.memory.free_ids) < wanted:
            now = next(self._ticks)
            idle: Iterable[tuple[Slot, int]] = (
                e for e in self._index.overlaps() if not e[0].is_busy and e[0] is not spared
            )
            self._evict(min(idle, key=lambda entry: (entry[0].length - entry[1]) / (now - entry[0].used_at))[0])

    def _held_elsewhere(self, slot: Slot) -> int:
        best = 0
        for other, common in self._index.nearest(slot.scope, slot.key):
            if common <= best:
                break
            best = best if other is slot else max(best, min(common, other.length))
        return best

    def _evict(self, slot: Slot) -> None:
        self._offloader.save(slot, self._held_elsewhere(slot))
        self._drop(slot)

    def _drop(self, slot: Slot) -> None:
        self.memory.cut(slot, 0)
        self.memory.free_ids.append(slot.id)
        self._remove(slot)

    def _remove(self, slot: Slot) -> None:
        self.cells.cut(slot, 0)
        self._index.remove(slot.scope, slot)
        del self._slots[slot]

    def _touch(self, slot: Slot) -> None:
        self._slots.pop(slot, None)
        self._slots[slot], slot.used_at = None, next(self._ticks)
