"""Who runs and who waits: by priority, then by each caller's share, then by arrival, within the cache's room."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import islice

from workers.engine.cache import PrefixCache, common_length
from workers.engine.sequence import Sequence
from workers.intake.generation import Request

_HEADROOM_TOKENS = 32  # kept free for each running sequence, so that one just admitted is not preempted at once
_PASSABLE_SHARE_OF_WAIT = 0.1
_PASSERS_TRIED = 8


class Admission:
    def __init__(self, cache: PrefixCache, max_running: int) -> None:
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.max_running = max_running
        self._cache = cache
        self._waiting: dict[str, deque[Sequence]] = {}  # by caller, the one served longest ago first

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, request: Request) -> None:
        """Only a request's next choice waits here, so that a large `n` costs no memory until its turn."""
        self._queue_of(request).append(Sequence(request))

    def take_waiting(self, unwanted: Callable[[Sequence], bool]) -> list[Sequence]:
        taken: list[Sequence] = []
        for caller, queue in list(self._waiting.items()):
            kept = deque[Sequence]()
            for sequence in queue:
                (taken if unwanted(sequence) else kept).append(sequence)
            self._waiting[caller] = kept
            if not kept:
                del self._waiting[caller]
        for sequence in taken:
            self._forget_if_uncached(sequence.request)
        return taken

    def admit(self, now: float) -> Iterator[Sequence]:
        """Move waiting sequences to `running` while they fit. The caller may remove each as it is yielded."""
        while self._waiting:
            shares = Counter(sequence.state.job.caller for sequence in self.running)
            caller = min(self._waiting, key=lambda name: (-self._waiting[name][0].state.job.priority, shares[name]))
            sequence = self._waiting[caller][0]
            if not self._fits(sequence):
                victim = self._weakest(shares)
                if _claim(victim, shares[victim.state.job.caller] - 1) < _claim(sequence, shares[caller]):
                    self._preempt(victim)
                    continue
                if not (passer := self._passer(self._waiting[caller], now)):
                    return
                sequence = passer
            queue = self._waiting.pop(caller)
            queue.remove(sequence)
            request = sequence.request
            if sequence.choice + 1 == request.choices_begun < request.choices and not sequence.state.closed:
                # A request of many choices takes turns with those behind it, once it has half of what is running.
                has_half = 2 * sum(other.request is request for other in self.running) >= len(self.running)
                queue.insert(1 if has_half else 0, Sequence(request))
            if queue:
                self._waiting[caller] = queue
            self._run(sequence)
            yield sequence

    def preempt_one(self) -> None:
        """The cache is full. What was computed stays cached for as long as there is room, and nothing is sent again."""
        self._preempt(self._weakest(Counter(sequence.state.job.caller for sequence in self.running)))

    def remove(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        # A seeded reply is not kept, so that its repeat gets the same cells, and with them the same rounding.
        self._cache.close(sequence.slot, keep=sequence.request.task.cache_prompt and not sequence.is_seeded)
        self._forget_if_uncached(sequence.request)

    def _passer(self, queue: deque[Sequence], now: float) -> Sequence | None:
        """One that fits may pass one that does not, but only early in that one's wait, so that its room comes."""
        job = queue[0].state.job
        if now - job.arrived > _PASSABLE_SHARE_OF_WAIT * (job.start_by - job.arrived):
            return None
        shorter = (other for other in islice(queue, 1, _PASSERS_TRIED) if len(other.tokens) < len(queue[0].tokens) // 2)
        return next(filter(self._fits, shorter), None)

    def _forget_if_uncached(self, request: Request) -> None:
        """Its checkpoints, and what its preempted choices had computed."""
        if not request.task.cache_prompt and not any(other.request is request for other in self.running):
            self._cache.forget_scope(request.scope)

    def _queue_of(self, request: Request) -> deque[Sequence]:
        return self._waiting.setdefault(request.state.job.caller, deque())

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._cache.close(sequence.slot, keep=True)
        self._queue_of(sequence.request).appendleft(sequence)
        self.preemptions += 1

    def _weakest(self, shares: Counter[str]) -> Sequence:
        return min(reversed(self.running), key=lambda sequence: _claim(sequence, shares[sequence.state.job.caller]))

    def _fits(self, sequence: Sequence) -> bool:
        if len(self.running) >= self.max_running:
            return False
        sequence.promised_tokens = 0
        owed = sum(len(s.tokens) - max(len(s.slot.tokens), s.promised_tokens) + _HEADROOM_TOKENS for s in self.running)
        wanted = owed + len(sequence.tokens) + _HEADROOM_TOKENS
        if not self.running or wanted <= self._cache.free_tokens:
            return True
        sequence.promised_tokens = max((length for _, length in self._kin(sequence)), default=0)
        return wanted - sequence.promised_tokens <= self._cache.capacity - self._cache.busy_tokens

    def _kin(self, sequence: Sequence) -> Iterator[tuple[Sequence, int]]:
        """Running sequences of the same scope, each with how much of `sequence` it can supply."""
        cache, scope, limit = self._cache, sequence.request.scope, sequence.reusable_length
        checkpoint = cache.longest_match(scope, sequence.tokens, limit)[1] if cache.is_recurrent else limit
        for other in self.running:
            if other.request.scope == scope:
                length = common_length(other.tokens, sequence.tokens, limit)
                # A recurrent model that has passed the place can supply no more than a checkpoint holds.
                yield other, length if length > len(other.slot.tokens) else min(length, checkpoint)

    def _run(self, sequence: Sequence) -> None:
        cache, scope, prompt_length = self._cache, sequence.request.scope, sequence.prompt_length
        if sequence.is_seeded:  # its last prompt token gets a step of its own, as it will when the rest is cached
            sequence.checkpoints.add(prompt_length - 1)
        if cache.is_recurrent:
            # A conversation's next prompt differs from this one after the last finished turn at the earliest.
            turn_ends = (
                i + 1 for i in range(prompt_length - 2, 0, -1) if sequence.tokens[i] in sequence.request.table.end
            )
            branch = min(cache.branch_point(scope, sequence.tokens), prompt_length - 1)
            sequence.checkpoints |= {next(turn_ends, prompt_length - 1), branch}
            for other, length in self._kin(sequence):
                if length > len(other.slot.tokens):
                    other.checkpoints.add(length)
        sequence.slot = cache.open(scope)
        cache.catch_up(sequence.slot, sequence.tokens, sequence.reusable_length)  # before making room can evict it
        sequence.note_prompt_progress(from_cache=True)
        self.running.append(sequence)


def _claim(sequence: Sequence, share: int) -> tuple[int, int]:
    return sequence.state.job.priority, -share
