"""What goes into the next step: a token for each stream, a chunk of prompts, and the drafts that pay."""

from workers.engine.cache import PrefixCache
from workers.engine.company import Company
from workers.engine.costs import StepCosts
from workers.engine.feed import Feed, next_feed
from workers.engine.sequence import Sequence
from workers.engine.speculation import add_drafts

_CHUNK_SECONDS = 0.3  # how long a stream, a new arrival or a cancellation may wait behind a chunk of prompt
# Larger chunks are cheaper. So without streams they grow while nothing arrives, and with the prompts that would gain.
_LONGEST_CHUNK_SECONDS = 1.5
_CHUNK_SECONDS_A_PROMPT = 0.15
_STREAMS_HEAD_START = 2  # a deferred prompt still gets one part of the time to the streams' two
_AGEING = 0.1  # a second of waiting counts as this much less work, so that a long prompt's turn comes
_TYPICAL_REPLY_TOKENS = 256
_SHORT_RUN_TOKENS = 32  # forced tokens up to this many go with the streams rather than with the prompts
_WORTH_WAITING_TOKENS = 8
_MUCH_LONGER = 4
_CLEARLY_DEARER = 1.1
_TURNS_BETWEEN_TRIALS = 17  # so that a shared step is still measured; a prime, to skip no stream more than others


class Planner:
    def __init__(self, cache: PrefixCache, costs: StepCosts, max_outputs: int) -> None:
        self._cache, self._costs, self._max_outputs = cache, costs, max_outputs
        self._batch_tokens = len(costs.curve) - 1
        self._chunk = costs.chunk_within(_CHUNK_SECONDS)
        self._seconds_without_prompts = 0.0
        self._streams_were_left_out = False
        self._company = Company(costs)
        self._arrived_at = 0.0
        self._turn = 0

    def note_arrival(self, sent_at: float, now: float) -> None:
        self._arrived_at = now
        self._company.note_arrival(sent_at, now)

    def note_departure(self, now: float) -> None:
        self._company.note_departure(now)

    def plan(self, running: list[Sequence], now: float) -> list[Feed]:
        """Empty only while prompts wait for company."""
        feeds: list[Feed] = []
        longer: list[Sequence] = []
        for sequence in running:
            start = len(sequence.slot.tokens)
            if start == len(sequence.tokens) - 1:
                feeds.append(Feed(sequence, start, sequence.tokens[start:], start))
            else:
                longer.append(sequence)
        prompts = self._add_short_runs(feeds, longer) if longer else []
        # A seeded request's choices start together, as they will on a repeat, when all its prompts are cached.
        if unready := {sequence.request for sequence in prompts if sequence.is_seeded}:
            feeds = [feed for feed in feeds if feed.sequence.request not in unready]
        size = sum(len(feed.tokens) for feed in feeds)
        prompts.sort(key=lambda sequence: self._rank(sequence, now))
        if prompts and self._is_turn_of_prompts(prompts, feeds, size, now):
            self._seconds_without_prompts = 0.0
            is_small = size + sum(sequence.pending for sequence in prompts) < self._costs.efficient_tokens
            chunk = self._chunk_size(prompts, bool(feeds), now)
            self._streams_were_left_out = bool(feeds) and not (is_small or self._costs.mixing_pays)
            if self._streams_were_left_out:
                feeds, size = [], 0
            return feeds + self._chunk_of(prompts, chunk, size, self._max_outputs - len(feeds))
        self._streams_were_left_out = False
        self._seconds_without_prompts += self._costs.seconds(size) if prompts else 0.0
        room = min(self._batch_tokens - size, self._max_outputs - len(feeds), self._cache.free_tokens - size)
        if feeds and room > 0:
            add_drafts(feeds, self._costs.curve, room, self._cache.is_recurrent)
        return feeds if prompts else self._together_or_in_turn(feeds)

    def _together_or_in_turn(self, streams: list[Feed]) -> list[Feed]:
        """Some CPUs have a kernel for one token so much quicker that a few streams do better with a step each."""
        curve = self._costs.curve
        if curve[len(streams)] <= _CLEARLY_DEARER * len(streams) * curve[1] or not streams:
            return streams
        if any(len(feed.tokens) > 1 or feed.sequence.is_seeded for feed in streams):
            return streams
        self._turn += 1
        return [streams[self._turn % len(streams)]] if self._turn % _TURNS_BETWEEN_TRIALS else streams

    def _add_short_runs(self, feeds: list[Feed], sequences: list[Sequence]) -> list[Sequence]:
        """Let each take what the cache has gained meanwhile. Returns those that still have a prompt to read."""
        prompts = []
        room = self._batch_tokens // 2 - len(feeds)
        for sequence in sequences:
            self._cache.catch_up(sequence.slot, sequence.tokens, sequence.reusable_length)
            sequence.note_prompt_progress(from_cache=True)
            has_read_prompt = len(sequence.slot.tokens) >= sequence.prompt_length - 1
            if sequence.pending == 1 or (has_read_prompt and sequence.pending <= min(_SHORT_RUN_TOKENS, room)):
                feeds.append(next_feed(sequence, sequence.pending))
                room -= len(feeds[-1].tokens)
            else:
                prompts.append(sequence)
        return prompts

    def _rank(self, sequence: Sequence, now: float) -> tuple[int, float]:
        job = sequence.state.job
        work = self._costs.seconds(self._batch_tokens) * sequence.pending / self._batch_tokens
        return -job.priority, work - _AGEING * (now - job.arrived)

    def _is_turn_of_prompts(self, prompts: list[Sequence], streams: list[Feed], size: int, now: float) -> bool:
        """Whichever side goes first delays everyone on the other, so the side that causes less delay does."""
        if self._seconds_without_prompts >= _STREAMS_HEAD_START * self._costs.seconds(self._chunk):
            return True
        if self._company.is_expected(now) and prompts[0].pending < self._chunk:
            return False
        if not streams or self._streams_were_left_out:
            return not streams
        if max(feed.sequence.state.job.priority for feed in streams) > prompts[0].state.job.priority:
            return False
        steps_left = sum(
            min(f.sequence.policy.budget - f.sequence.policy.tokens, _TYPICAL_REPLY_TOKENS) for f in streams
        )
        delay_to_prompts = steps_left / len(streams) * self._costs.seconds(size) * len(prompts)
        return self._costs.seconds(prompts[0].pending) * len(streams) <= delay_to_prompts

    def _chunk_size(self, prompts: list[Sequence], has_streams: bool, now: float) -> int:
        if prompts[0].is_seeded:  # its chunks must not depend on the clock
            return self._chunk
        if has_streams:
            return self._costs.current_chunk_within(_CHUNK_SECONDS)
        seconds = max(_CHUNK_SECONDS, len(prompts) * _CHUNK_SECONDS_A_PROMPT)
        return max(
            self._costs.current_chunk_within(min(seconds, _LONGEST_CHUNK_SECONDS)),
            self._costs.chunk_within(min((now - self._arrived_at) / 2, _LONGEST_CHUNK_SECONDS)),
        )

    def _chunk_of(self, prompts: list[Sequence], chunk: int, size: int, outputs_left: int) -> list[Feed]:
        """Fill a step that holds `size` tokens so far."""
        quantum = self._costs.efficient_tokens
        total = max(chunk, -(-(size + quantum // 2) // quantum) * quantum)
        room, spare = min(total, self._batch_tokens) - size, max(0, min(quantum, self._batch_tokens - total))
        chosen: list[Feed] = []
        taken = 0
        for sequence in prompts:
            if taken >= room or outputs_left <= 0:
                break
            if any(_supplies(feed, sequence) for feed in chosen):
                continue
            # A small remainder would make a wasteful step of its own, so it goes now.
            length = sequence.pending if taken + sequence.pending < room + spare else room - taken
            if taken and sequence.pending > max(quantum, _MUCH_LONGER * taken):  # it would hold up those before it
                break
            chosen.append(feed := next_feed(sequence, min(length, outputs_left) if sequence.is_scoring else length))
            taken += len(feed.tokens)
            outputs_left -= len(feed.outputs)
        return chosen


def _supplies(feed: Feed, sequence: Sequence) -> bool:
    """Whether `feed` computes what `sequence` needs next, which can then wait a step and share it."""
    leader, held = feed.sequence, len(sequence.slot.tokens)
    end = min(held + _WORTH_WAITING_TOKENS, sequence.reusable_length)
    return (
        held < end
        and feed.start < end
        and leader.request.scope == sequence.request.scope
        and leader.tokens[held:end] == sequence.tokens[held:end]
        and leader.tokens[:held] == sequence.tokens[:held]
    )
