"""What goes into the next step: a token for each stream, a chunk of prompts, and the drafts that pay.

A stream is a sequence that has read its prompt. Every step delays whoever is left out of it, so prompts are read in
chunks, the shortest first, and only when that delays the streams less than the streams would delay them.
`plan` changes nothing; `note` is told which of its steps ran.
"""

from typing import NamedTuple

from workers.drafting.selection import choose_drafts
from workers.engine.costs import Costs
from workers.engine.sequence import Sequence
from workers.engine.step import Entry, Step, next_entry
from workers.memory.cache import WORTH_WAITING_TOKENS
from workers.memory.spans import CELL_BYTES

_CHUNK_SECONDS = 0.3  # how long a stream, a new arrival or a cancellation may wait behind a chunk of prompt
# Larger chunks are cheaper. So without streams they grow while nothing arrives, and with the prompts that would gain.
_LONGEST_CHUNK_SECONDS = 1.5
_CHUNK_SECONDS_A_PROMPT = 0.15
_STREAMS_HEAD_START = 2  # a deferred prompt still gets one part of the time to the streams' two
_AGEING = 0.1  # a second of waiting counts as this much less work, so that a long prompt's turn comes
_TYPICAL_REPLY_TOKENS = 256
_SHORT_RUN_TOKENS = 32  # forced tokens up to this many go with the streams rather than with the prompts
_MUCH_LONGER = 4
_CLEARLY_DEARER = 1.1
_TURNS_BETWEEN_TRIALS = 17  # so that a shared step is still measured; a prime, to skip no stream more than others


class Budget(NamedTuple):
    """The most that a step may hold. There is always room for a token of each stream."""

    tokens: int
    outputs: int
    drafting: int  # sequences that check drafts
    redoes_drafts: bool


class Batcher:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._chunk = costs.chunk_within(_CHUNK_SECONDS)
        self._seconds_without_prompts = 0.0
        self._deferred_streams = False
        self._turn = 0
        self._arrived_at = 0.0
        # Callers tend to send again as soon as a reply ends, and their prompts cost less together than one by one.
        self._returning = 0
        self._first_left_at = self._wait_until = 0.0

    def note_arrival(self, sent_at: float, now: float) -> None:
        self._arrived_at = now
        if self._expects_callers(now) and sent_at > self._first_left_at:
            self._returning -= 1
            self._wait_for_callers(now)  # those who left together come back one after another

    def note_departure(self, now: float) -> None:
        if not self._expects_callers(now):
            self._returning, self._first_left_at = 0, now
        self._returning += 1
        self._wait_for_callers(now)

    def note(self, step: Step) -> None:
        waited = self._seconds_without_prompts + self._costs.seconds(step.size)
        self._seconds_without_prompts = waited if step.defers_prompts else 0.0
        self._deferred_streams = step.defers_streams
        self._turn += step.could_take_turns

    def plan(self, ready: list[Sequence], budget: Budget, now: float, is_steady: bool) -> Step:
        """Empty only while prompts wait for returning callers. A steady step's shape does not depend on the clock."""
        streams, prompts = self._split(ready, budget)
        size = sum([len(entry.tokens) for entry in streams])
        prompts.sort(key=lambda sequence: self._rank(sequence, now))
        if prompts and size < budget.tokens and self._is_turn_of_prompts(prompts, streams, size, now):
            is_small = size + sum(sequence.pending for sequence in prompts) < self._costs.efficient_tokens
            chunk = self._chunk if is_steady else self._chunk_size(prompts, bool(streams), now)
            if streams and not (is_small or self._costs.mixing_pays):
                return Step(tuple(self._chunk_of(prompts, chunk, 0, budget)), defers_streams=True)
            budget = budget._replace(outputs=budget.outputs - len(streams))
            return Step((*streams, *self._chunk_of(prompts, chunk, size, budget)))
        if streams and (room := min(budget.tokens - size, budget.outputs - len(streams))) > 0:
            drafts = choose_drafts(
                streams, self._costs.curve, room, budget.drafting, budget.redoes_drafts, not is_steady
            )
            for index, tokens in drafts.items():
                streams[index] = streams[index].with_drafts(tokens)
        return Step(tuple(streams), bool(prompts)) if prompts or is_steady else self._together_or_in_turn(streams)

    def _split(self, ready: list[Sequence], budget: Budget) -> tuple[list[Entry], list[Sequence]]:
        streams, longer, prompts = [], [], []
        for sequence in ready:
            start = sequence.slot.length
            if start == len(sequence.tokens) - 1:
                streams.append(Entry(sequence, start, sequence.tokens[start:], 1))
            else:
                longer.append(sequence)
        room = budget.tokens // 2 - len(streams)
        for sequence in longer:
            if sequence.has_read_prompt and sequence.pending <= min(_SHORT_RUN_TOKENS, room):
                streams.append(next_entry(sequence, sequence.pending))
                room -= len(streams[-1].tokens)
            else:
                prompts.append(sequence)
        return streams, prompts

    def _together_or_in_turn(self, streams: list[Entry]) -> Step:
        """Some CPUs have a kernel for one token so much quicker that a few streams do better with a step each."""
        curve = self._costs.curve
        is_dearer = streams and curve[len(streams)] > _CLEARLY_DEARER * len(streams) * curve[1]
        if not is_dearer or any(len(entry.tokens) > 1 for entry in streams):
            return Step(tuple(streams))
        turn = self._turn + 1
        entries = (streams[turn % len(streams)],) if turn % _TURNS_BETWEEN_TRIALS else tuple(streams)
        return Step(entries, could_take_turns=True)

    def _expects_callers(self, now: float) -> bool:
        return self._returning > 0 and now < self._wait_until

    def _wait_for_callers(self, now: float) -> None:
        self._wait_until = now + self._costs.seconds(2)  # about what sharing a step saves

    def _rank(self, sequence: Sequence, now: float) -> tuple[int, float]:
        job = sequence.job
        return -job.priority, self._costs.prefill_seconds(sequence.pending) - _AGEING * (now - job.arrived)

    def _is_turn_of_prompts(self, prompts: list[Sequence], streams: list[Entry], size: int, now: float) -> bool:
        """Whichever side goes first delays everyone on the other, so the side that causes less delay does."""
        if self._seconds_without_prompts >= _STREAMS_HEAD_START * self._costs.seconds(self._chunk):
            return True
        if self._expects_callers(now) and prompts[0].pending < self._chunk:
            return False
        if not streams or self._deferred_streams:
            return not streams
        if max(entry.sequence.job.priority for entry in streams) > prompts[0].job.priority:
            return False
        policies = [entry.sequence.policy for entry in streams]
        steps_left = sum(min(policy.budget - policy.tokens, _TYPICAL_REPLY_TOKENS) for policy in policies)
        delay_to_prompts = steps_left / len(streams) * self._costs.seconds(size) * len(prompts)
        return self._costs.seconds(prompts[0].pending) * len(streams) <= delay_to_prompts

    def _chunk_size(self, prompts: list[Sequence], has_streams: bool, now: float) -> int:
        wanted = 0 if has_streams else max(len(prompts) * _CHUNK_SECONDS_A_PROMPT, (now - self._arrived_at) / 2)
        return self._costs.current_chunk_within(min(max(_CHUNK_SECONDS, wanted), _LONGEST_CHUNK_SECONDS))

    def _chunk_of(self, prompts: list[Sequence], chunk: int, size: int, budget: Budget) -> list[Entry]:
        """Fill a step that holds `size` tokens so far."""
        quantum = min(self._costs.efficient_tokens, chunk)
        total = max(chunk, -(-(size + quantum // 2) // quantum) * quantum, size + 1)
        room, spare = min(total, budget.tokens) - size, max(0, min(quantum, budget.tokens - total))
        chosen: list[Entry] = []
        taken, outputs_left = 0, budget.outputs
        for sequence in prompts:
            if taken >= room or outputs_left <= 0:
                break
            if any(_supplies(entry, sequence) for entry in chosen):
                continue
            # A small remainder would make a wasteful step of its own, so it goes now.
            length = sequence.pending if taken + sequence.pending < room + spare else room - taken
            if taken and sequence.pending > max(quantum, _MUCH_LONGER * taken):  # it would hold up those before it
                break
            chosen.append(entry := next_entry(sequence, min(length, outputs_left) if sequence.is_scoring else length))
            taken += len(entry.tokens)
            outputs_left -= entry.outputs
        return chosen


def _supplies(entry: Entry, sequence: Sequence) -> bool:
    """Whether `entry` computes what `sequence` needs next, which can then wait a step and share it."""
    leader, slot = entry.sequence.slot, sequence.slot
    end = slot.length + WORTH_WAITING_TOKENS
    return (
        entry.start < end <= min(sequence.reusable_length, slot.spans.cells)
        and leader.scope == slot.scope
        and leader.spans.key.startswith(memoryview(slot.spans.key)[: end * CELL_BYTES])
    )
