"""Where a sequence can resume from, and whether getting there costs less than reading the tokens again."""

from typing import NamedTuple

from workers.llama.context import State
from workers.memory.host import Checkpoint, Segment, Snapshot
from workers.memory.index import PrefixIndex
from workers.memory.kinds import Memory
from workers.memory.offloader import Offloader
from workers.memory.slot import Slot


class Match(NamedTuple):
    length: int
    source: Slot | Snapshot | None = None
    checkpoint: Checkpoint | None = None

    @property
    def state(self) -> State | None:
        return self.checkpoint.state if self.checkpoint else None


class Matcher:
    """For the first `limit` cells of what `slot` stands for. It changes nothing."""

    def __init__(self, memory: Memory, offloader: Offloader, slot: Slot, limit: int) -> None:
        self._memory, self._offloader, self._slot, self._limit = memory, offloader, slot, limit
        self._checkpoints = offloader.checkpoints(slot, limit)

    def best(self, index: PrefixIndex[Slot] | PrefixIndex[Snapshot], known: int) -> Match:
        """The longest match that is worth having for one who has `known` cells, or a match of just those."""
        best = Match(known)
        for source, common in index.nearest(self._slot.scope, self._slot.spans.key):
            if min(common, self._limit) <= best.length:
                break
            if (length := min(common, self._limit, source.length)) > best.length:
                best = self._better(self.resume(source, length), best, known)
        if self._checkpoints and not self._memory.has_cells:  # last, as it takes room that sharing a slot does not
            best = self._better(Match(self._checkpoints[0].length, None, self._checkpoints[0]), best, known)
        return best

    def promised(self, index: PrefixIndex[Slot]) -> int:
        """How much could be shared with slots in use, now or once they get there."""
        best = 0
        for other, common in index.nearest(self._slot.scope, self._slot.spans.key):
            if (length := min(common, self._limit)) <= best:
                break
            if other.is_busy:
                best = max(best, length if length > other.length else self.resume(other, length).length)
        return best

    def resume(self, source: Slot | Snapshot, length: int) -> Match:
        """The latest place up to `length` from which `source` can be taken up."""
        earliest = source.earliest if isinstance(source, Snapshot) else self._memory.earliest(source)
        if self._slot.spans.position(length) >= earliest:
            return Match(length, source)
        return next((Match(kept.length, source, kept) for kept in self._checkpoints if kept.length <= length), Match(0))

    def segments(self, match: Match, known: int) -> list[Segment]:
        """What must be restored of a snapshot to get from `known` cells to the match."""
        if not isinstance(snapshot := match.source, Snapshot):
            return []
        if not self._memory.saves_segments:
            return snapshot.segments
        starts = [0, *(segment.end for segment in snapshot.segments)]
        return [
            Segment(blob, min(end, match.length))
            for start, (blob, end) in zip(starts, snapshot.segments, strict=False)
            if start < match.length and end > known
        ]

    def _better(self, match: Match, best: Match, known: int) -> Match:
        if match.length <= best.length:
            return best
        copied = self.segments(match, known) + (match.checkpoint.segments if match.checkpoint else [])
        if not copied or match.length == self._slot.exact_length:
            return match
        return match if self._offloader.pays(match.length - known, sum(len(blob.state) for blob, _ in copied)) else best
