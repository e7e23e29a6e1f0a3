"""The scheduler owns every sequence and its slot. It admits and preempts, and says what the next step is."""

from collections.abc import Callable, Iterator

from workers.engine import repeatability
from workers.engine.admission import Admission
from workers.engine.batcher import Batcher, Budget
from workers.engine.costs import Costs
from workers.engine.sequence import Sequence
from workers.engine.step import Entry, Step, with_one_long_entry
from workers.fairness import FairQueue
from workers.intake.generation import Request
from workers.memory.cache import PrefixCache

_HOST_WORK_SECONDS = 0.2  # admitting may copy gigabytes, and streams wait meanwhile
_WAITING_CHECK_INTERVAL = 0.02


class Scheduler:
    def __init__(self, cache: PrefixCache, costs: Costs, max_running: int, clock: Callable[[], float]) -> None:
        self.running: list[Sequence] = []
        self.waiting = FairQueue[Sequence]()
        self.preemptions = 0
        self._cache, self._clock, self._shape = cache, clock, cache.memory.context.shape
        self._admission, self._batcher = Admission(self.running, self.waiting, cache), Batcher(costs)
        # These three are tightened when llama.cpp finds no room, until a sequence ends.
        self._places = self._max_running = max_running
        self._step_tokens = self._shape.batch_tokens
        self._takes_one_long_entry = cache.memory.splits_windows
        self._check_waiting_at = 0.0

    @property
    def free_places(self) -> int:
        return 0 if self.waiting else self._places - len(self.running)

    def add(self, request: Request) -> None:
        """Only a request's next choice waits here, so that a large `n` costs no memory until its turn."""
        self.waiting.add(Sequence(request))
        self._batcher.note_arrival(request.state.job.arrived, self._clock())

    def take_unwanted(self) -> Iterator[Sequence]:
        """Remove those whose client has left or whose time is up."""
        now = self._clock()
        for sequence in [sequence for sequence in self.running if not sequence.request.is_wanted(now)]:
            self.finish(sequence)
            self._check_waiting_at = 0.0
            yield sequence
        if now < self._check_waiting_at:
            return
        self._check_waiting_at = now + _WAITING_CHECK_INTERVAL
        unwanted = [sequence for sequence in self.waiting if not sequence.request.is_wanted(now)]
        while unwanted and self._clock() < now + _HOST_WORK_SECONDS:
            sequence = unwanted.pop()
            unwanted += self._dequeue(sequence, was_served=False)
            self._forget_if_uncached(sequence.request)
            yield sequence

    def admit(self) -> Iterator[Sequence]:
        """Move waiting sequences to `running` while they fit. The caller may finish each as it is yielded."""
        give_up = (now := self._clock()) + _HOST_WORK_SECONDS
        while self.waiting and (self._clock() < give_up or repeatability.is_steady(self.running)):
            sequence, victim = self._admission.choose(self._places, now)
            if victim:
                self._preempt(victim)
            if sequence and sequence.request.is_wanted(now):
                self._dequeue(sequence, was_served=True)
                self._run(sequence, now)
                yield sequence
            elif sequence or not victim:
                self._check_waiting_at = 0.0 if sequence else self._check_waiting_at
                return

    def schedule(self) -> Step:
        """The cache has room for the step that is returned, which must then be recorded or given up."""
        cache, memory = self._cache, self._cache.memory
        ready = self._catch_up()
        # When running sequences outgrow the cache, one is set aside. It keeps its tokens, so nothing is sent again.
        while ready and cache.room < max(1, sum([sequence.pending == 1 for sequence in ready])):
            self._preempt(self._admission.weakest())
            ready = self._catch_up()
        if is_steady := repeatability.is_steady(self.running):
            ready = repeatability.in_step(ready, self.running, cache)
        if memory.batches_by_id:
            ready.sort(key=lambda sequence: sequence.slot.id)
        drafting = cache.ids - len(self.running) if memory.ids_for_drafts else len(ready)
        tokens = min(max(self._step_tokens, len(ready)), cache.room)
        step = self._batcher.plan(
            ready, Budget(tokens, self._shape.outputs, drafting, memory.redoes_drafts), self._clock(), is_steady
        )
        step = with_one_long_entry(step) if self._takes_one_long_entry else step
        drafters = [entry.sequence.slot for entry in step.entries if entry.drafted]
        cache.make_room(step.size, len(drafters))
        cache.line_up([entry.sequence.slot for entry in step.entries])
        for slot in drafters:
            memory.mark(slot)
        self._batcher.note(step)
        return step

    def take_spoilt(self, step: Step) -> set[Sequence]:
        """Those whose part of the step must be ignored, and who will read their tokens again."""
        memory = self._cache.memory
        if not memory.window or step.size == len(step.entries):
            return set()
        spoilt = {entry.sequence for entry in step.entries if memory.was_purged(entry.sequence.slot)}
        for sequence in spoilt:
            self._cache.start_over(sequence.slot)
            self._takes_one_long_entry = True
        return spoilt

    def record(self, entry: Entry, accepted: int) -> None:
        """The entry was decoded, and so many of its drafts held."""
        decoded = len(entry.tokens)
        self._cache.advance(entry.sequence.slot, decoded, decoded - entry.drafted + accepted, bool(entry.drafted))

    def give_up(self, step: Step) -> bool:
        """llama.cpp found no room, as when shared windows fill their cache. Returns whether anything could be freed."""
        for entry in step.entries:
            if entry.drafted:
                self._cache.memory.roll_back(entry.sequence.slot, entry.start, entry.start)
        self.take_spoilt(step)
        self._takes_one_long_entry = True
        if self._cache.evict_oldest():
            return True
        if step.size > len(self.running):
            self._step_tokens = step.size // 2
            return True
        if len(self.running) > 1:
            self._preempt(self._admission.weakest())
            self._places = len(self.running)
            return True
        return False

    def finish(self, sequence: Sequence) -> None:
        request = sequence.request
        if repeatability.is_steady(self.running):
            repeatability.on_finish(sequence, self._cache)
        self.running.remove(sequence)
        self._cache.close(sequence.slot, sequence.beyond_spans if request.task.cache_prompt else None)
        self._forget_if_uncached(request)
        self._places, self._step_tokens = self._max_running, self._shape.batch_tokens
        self._takes_one_long_entry = self._cache.memory.splits_windows
        if request.choices_ended + 1 == request.choices:
            self._batcher.note_departure(self._clock())

    def _catch_up(self) -> list[Sequence]:
        """Let each take what the cache has gained. Returns those that a step could advance."""
        ready, reading = [], set()
        for sequence in self.running:
            slot = sequence.slot
            if slot.length < len(sequence.tokens) - 1:
                if slot.spans in reading:  # another choice is reading the same prompt
                    continue
                if slot.length < (limit := sequence.reusable_length):
                    self._cache.catch_up(slot, limit)
                    sequence.note_prompt_progress(from_cache=True)
                if not sequence.has_read_prompt or sequence.is_scoring:
                    reading.add(slot.spans)
            if not sequence.is_forcing:
                ready.append(sequence)
        return ready

    def _dequeue(self, sequence: Sequence, was_served: bool) -> list[Sequence]:
        """Returns the request's next choice, if one now waits in its place."""
        request = sequence.request
        self.waiting.remove(sequence, was_served)
        if not sequence.choice + 1 == request.choices_begun < request.choices or request.state.closed:
            return []
        # A request of many choices takes turns with those behind it, once it has half of what is running.
        has_half = 2 * sum(other.request is request for other in self.running) >= len(self.running)
        self.waiting.add(successor := Sequence(request), place=int(has_half))
        return [successor]

    def _run(self, sequence: Sequence, now: float) -> None:
        self.running.append(sequence)
        if repeatability.is_steady(self.running):
            repeatability.on_admission(sequence)
        sequence.promised_tokens = self._cache.promised(sequence.slot, sequence.reusable_length)
        self._cache.open(sequence.slot, sequence.reusable_length)
        sequence.note_admission(now)

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._cache.close(sequence.slot, sequence.beyond_spans)
        sequence.note_preemption(self._clock())
        self.waiting.add(sequence, place=0)
        self.preemptions += 1

    def _forget_if_uncached(self, request: Request) -> None:
        """Its checkpoints, and what its preempted choices had computed."""
        if not request.task.cache_prompt and not any(other.request is request for other in self.running):
            self._cache.forget(request.scope)
