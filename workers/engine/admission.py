"""Who runs and who waits: by the rule of fairness, within the places and the cache's room."""

from collections import Counter
from itertools import islice

from workers.engine.sequence import Sequence
from workers.fairness import FairQueue, claim
from workers.memory.cache import PrefixCache

_HEADROOM_TOKENS = 32  # kept free for each running sequence, so that one just admitted is not preempted at once
_PASSABLE_SHARE_OF_WAIT = 0.1
_PASSERS_TRIED = 16


class Admission:
    """It reads the scheduler's state, and changes none of it."""

    def __init__(self, running: list[Sequence], waiting: FairQueue[Sequence], cache: PrefixCache) -> None:
        self._running, self._waiting, self._cache = running, waiting, cache

    def choose(self, places: int, now: float) -> tuple[Sequence | None, Sequence | None]:
        """The next to run, if any, and one that must first make way, if any."""
        shares = self._shares()
        in_turn = self._waiting.in_turn(shares)
        first, room = next(in_turn), self._room()
        has_place = len(self._running) < places
        if not self._running or (has_place and self._fits(first, room)):
            return first, None
        its_claim = claim(first.job, shares[first.job.caller])
        weaker = [s for s in self._running if claim(s.job, shares[s.job.caller] - 1) < its_claim]
        freed = sum(map(_own_tokens, weaker))
        if weaker and (len(weaker) == len(self._running) or self._fits(first, room + freed)):
            return None, self.weakest()
        for other in (first, *islice(in_turn, _PASSERS_TRIED)):
            if other.was_preempted or not (other is first or self._may_pass(other, first, now)):
                continue
            if has_place and other is not first and self._fits(other, room):
                return other, None
            if (extra := self._extra_choice(other)) and self._fits(other, room + _own_tokens(extra)):
                return other, extra
        return None, None

    def _extra_choice(self, newcomer: Sequence) -> Sequence | None:
        """A request that has most of what runs gives a place to one that has none, even of the same caller."""
        counts = Counter(sequence.request for sequence in self._running)
        ((request, count),) = counts.most_common(1)
        if newcomer.request in counts or count <= max(len(self._running) // 2, 2):
            return None
        extra = next(sequence for sequence in reversed(self._running) if sequence.request is request)
        return extra if extra.job.priority <= newcomer.job.priority else None

    def weakest(self) -> Sequence:
        shares = self._shares()
        return min(reversed(self._running), key=lambda sequence: claim(sequence.job, shares[sequence.job.caller]))

    def _shares(self) -> Counter[str]:
        return Counter(sequence.job.caller for sequence in self._running)

    def _room(self) -> int:
        owed = (len(s.tokens) - max(s.slot.length, s.promised_tokens) + _HEADROOM_TOKENS for s in self._running)
        return self._cache.room - sum(owed)

    def _fits(self, sequence: Sequence, room: int) -> bool:
        wanted = len(sequence.tokens) + _HEADROOM_TOKENS
        return wanted <= room or wanted - self._cache.promised(sequence.slot, sequence.reusable_length) <= room

    def _may_pass(self, sequence: Sequence, first: Sequence, now: float) -> bool:
        """`first` waits for room. Those who pass it must leave it that room, except early in its wait."""
        job = first.job
        if now - job.arrived < _PASSABLE_SHARE_OF_WAIT * (job.start_by - job.arrived):
            return True
        later = [other for other in self._running if other.job.arrived > job.arrived]
        return sum(len(s.tokens) + _HEADROOM_TOKENS for s in (first, sequence, *later)) <= self._cache.cells.capacity


def _own_tokens(sequence: Sequence) -> int:
    """The room that it would leave."""
    return len(sequence.tokens) - sequence.promised_tokens + _HEADROOM_TOKENS
