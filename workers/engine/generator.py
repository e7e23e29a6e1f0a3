"""The generating engine's step: admit, plan, decode, sample, send."""

import time

from workers.engine.admission import Admission
from workers.engine.cache import PrefixCache, Slot
from workers.engine.costs import calibrate
from workers.engine.drafts import DraftLibrary
from workers.engine.feed import Feed
from workers.engine.llama import Batch, Context, Floats
from workers.engine.planner import Planner
from workers.engine.sequence import Sequence, pick_in_groups
from workers.intake.generation import Preparer, Request
from workers.intake.intake import Intake
from workers.intake.prompts import PromptEncoder
from workers.messages import Load
from workers.settings import ModelSettings

_MOST_TOKENS_IN_A_CHUNK = 12  # so that a stream stays a stream, however fast the model or long the draft
_WHOLE_REPLY_INTERVAL = 0.5
_WAITING_CHECK_INTERVAL = 0.02
_PAUSE_SECONDS = 0.0005
_DRAFT_LEAD_IN_TOKENS = 8
_ROOM_FOR_DRAFTS = 64  # kept free while there is anything to evict


class Generator:
    def __init__(self, context: Context, prompts: PromptEncoder, settings: ModelSettings, context_length: int) -> None:
        self.intake = Intake(Preparer(prompts, settings, context_length).prepare, prompts.look_up)
        self._context, self._settings = context, settings
        self._costs = calibrate(context)
        self._cache = PrefixCache(context)
        # Each running sequence of a recurrent model may need a second id, for the snapshot that drafts go back to.
        ids = self._cache.ids // 2 if self._cache.is_recurrent else self._cache.ids - 1
        self._admission = Admission(self._cache, min(settings.max_running, ids, context.batch_tokens // 2))
        self._planner = Planner(self._cache, self._costs, context.max_outputs)
        self._drafts = DraftLibrary()
        self._drafted = self._accepted = self._steps = self._decoded = self._streams_sent_at_step = 0
        self._decode_seconds = 0.0
        self._streams_sent_at = self._waiting_checked_at = 0.0
        self.intake.free_places = self._admission.max_running

    @property
    def is_idle(self) -> bool:
        return not (self._admission.running or self._admission.has_waiting)

    def load(self) -> Load:
        """Read from another thread, so it only counts."""
        cache, admission = self._cache, self._admission
        return Load(
            len(admission.running),
            self.intake.waiting,
            cache.busy_tokens,
            cache.capacity - cache.free_tokens,
            admission.preemptions,
            self._drafted,
            self._accepted,
            self._steps,
            self._decoded,
            self._decode_seconds,
        )

    def add(self, request: Request) -> None:
        self._admission.add(request)
        self._planner.note_arrival(request.state.job.arrived, time.monotonic())

    def step(self) -> None:
        now = time.monotonic()
        self._drop_unwanted(now)
        for sequence in self._admission.admit(now):
            self._begin(sequence, now)
        feeds = self._plan(now)
        size = sum(len(feed.tokens) for feed in feeds)
        self.intake.free_places = (
            0 if self._admission.has_waiting else self._admission.max_running - len(self._admission.running)
        )
        # Sending comes just before the decode, which frees the GIL for the threads that carry the events.
        self._send_due(now, self._costs.seconds(size))
        if feeds:
            self._decode(feeds, size)
            if self.is_idle:
                self.intake.free_places = self._admission.max_running
                self.intake.flush()
        elif not self.is_idle:
            time.sleep(_PAUSE_SECONDS)

    def _drop_unwanted(self, now: float) -> None:
        def is_unwanted(sequence: Sequence) -> bool:
            return sequence.state.closed or now > sequence.request.deadline

        unwanted = list(filter(is_unwanted, self._admission.running))
        for sequence in unwanted:
            self._admission.remove(sequence)
        if self._admission.has_waiting and (unwanted or now > self._waiting_checked_at + _WAITING_CHECK_INTERVAL):
            self._waiting_checked_at = now
            unwanted += self._admission.take_waiting(is_unwanted)
        for sequence in unwanted:
            request = sequence.request
            if self._start(request):
                unbegun = (Sequence(request) for _ in range(request.choices - request.choices_begun))
                for expired in (sequence, *unbegun):
                    expired.expire()
                    self._send_last(expired, now)

    def _start(self, request: Request) -> bool:
        ids = tuple(prompt.tokens for prompt in request.prompts) if request.task.return_token_ids else ()
        return self.intake.start(request.state, ids)

    def _begin(self, sequence: Sequence, now: float) -> None:
        request = sequence.request
        if not self._start(request):
            self._admission.remove(sequence)
            return
        if self._settings.speculation and not sequence.is_seeded and not sequence.drafter:
            sequence.drafter = self._drafts.drafter(request.scope, sequence.tokens, sequence.sampler.is_greedy)
        if now > request.deadline:
            sequence.expire()
        try:
            sequence.take_forced_tokens()
        except Exception as error:
            self.intake.fail(sequence.state, error)
        if sequence.is_done:
            self._finish(sequence, now)
        elif sequence.is_seeded:
            # Evicting later would move its cells, and their order is the order in which attention is summed.
            reply_tokens = min(sequence.policy.budget * request.choices, self._cache.capacity // 4)
            self._cache.make_room(sequence.pending + reply_tokens + _ROOM_FOR_DRAFTS)

    def _plan(self, now: float) -> list[Feed]:
        while self._admission.running:
            self._cache.make_room(_ROOM_FOR_DRAFTS)
            feeds = self._planner.plan(self._admission.running, now)
            if self._cache.make_room(sum(len(feed.tokens) for feed in feeds)):
                return feeds
            self._admission.preempt_one()
        return []

    def _decode(self, feeds: list[Feed], size: int) -> None:
        if self._context.model.has_no_attention:
            self._cache.line_up([feed.sequence.slot for feed in feeds])
        batch = Batch()
        snapshots: dict[Sequence, Slot] = {}
        next_token_rows: dict[Sequence, int] = {}
        for feed in feeds:
            sequence, feed.row = feed.sequence, len(batch.output_rows)
            batch.add(sequence.slot.id, feed.start, feed.tokens, feed.outputs)
            if feed.first_output == len(sequence.tokens) - 1 and len(batch.output_rows) > feed.row:
                next_token_rows[sequence] = feed.row
            if feed.drafted and self._cache.is_recurrent:
                snapshots[sequence] = self._cache.snapshot(sequence.slot)
        began = time.monotonic()
        logits = self._context.decode(batch)
        now = time.monotonic()
        self._costs.observe(size, now - began)
        self._steps, self._decoded = self._steps + 1, self._decoded + size
        self._decode_seconds += now - began

        picked = pick_in_groups(next_token_rows, logits)
        for feed in feeds:
            sequence = feed.sequence
            self._cache.extend(sequence.slot, feed.tokens)
            try:
                self._absorb(feed, logits, picked.get(sequence, -1), now)
            except Exception as error:
                self.intake.fail(sequence.state, error)
            if feed.drafted:
                self._discard_wrong_drafts(feed, snapshots.get(sequence))
            if sequence.checkpoints and len(sequence.slot.tokens) in sequence.checkpoints:
                sequence.checkpoints.remove(len(sequence.slot.tokens))
                self._cache.checkpoint(sequence.slot)
            if sequence.is_done:
                self._finish(sequence, now)

    def _absorb(self, feed: Feed, logits: Floats, picked: int, now: float) -> None:
        """Use each row whose tokens, drafts included, have turned out to be the sequence's own."""
        sequence = feed.sequence
        tokens, policy = sequence.tokens, sequence.policy
        if feed.start < sequence.prompt_length:
            sequence.note_prompt_progress(from_cache=False)
        for row, position in enumerate(feed.outputs, feed.row):
            if position + 1 < sequence.prompt_length:
                sequence.score(logits[row])
            elif policy.ending or tokens[position] != feed.tokens[position - feed.start]:
                break
            elif position + 1 == len(tokens):
                if row == feed.row and picked >= 0:
                    sequence.append(picked)
                else:
                    sequence.advance(logits[row])
                is_full = policy.tokens - sequence.sent_tokens >= _MOST_TOKENS_IN_A_CHUNK
                if is_full and sequence.state.job.streamed and not policy.ending:
                    self.intake.send(sequence.state, sequence.take_delta(now))

    def _discard_wrong_drafts(self, feed: Feed, snapshot: Slot | None) -> None:
        slot, tokens = feed.sequence.slot, feed.sequence.tokens
        length = first_draft = len(slot.tokens) - feed.drafted
        while length < min(len(slot.tokens), len(tokens) - 1) and slot.tokens[length] == tokens[length]:
            length += 1
        self._drafted += feed.drafted
        self._accepted += length - first_draft
        if snapshot is None:
            self._cache.truncate(slot, length)
            return
        if length < len(slot.tokens):
            self._cache.restore(slot, snapshot)
        self._cache.close(snapshot, keep=False)

    def _finish(self, sequence: Sequence, now: float) -> None:
        request = sequence.request
        self._admission.remove(sequence)
        if request.task.cache_prompt and self._settings.speculation:
            self._drafts.remember(
                request.scope, sequence.tokens[max(0, sequence.prompt_length - _DRAFT_LEAD_IN_TOKENS) :]
            )
        self._send_last(sequence, now)

    def _send_last(self, sequence: Sequence, now: float) -> None:
        request = sequence.request
        self.intake.send(sequence.state, sequence.take_delta(now))
        request.choices_ended += 1
        if request.choices_ended == request.choices:
            self.intake.close(sequence.state)
            self._planner.note_departure(now)

    def _send_due(self, now: float, next_step_seconds: float) -> None:
        """A first token goes at once. Later ones wait for company only while steps are quicker than the interval."""
        is_late = now + next_step_seconds - self._streams_sent_at >= self._settings.stream_interval
        if streams_are_due := is_late or self._steps - self._streams_sent_at_step >= _MOST_TOKENS_IN_A_CHUNK:
            self._streams_sent_at, self._streams_sent_at_step = now, self._steps
        for sequence in self._admission.running:
            if sequence.policy.tokens > sequence.sent_tokens and not sequence.is_scoring:
                is_streamed = sequence.state.job.streamed
                is_due = streams_are_due if is_streamed else now - sequence.sent_at > _WHOLE_REPLY_INTERVAL
                if is_due or not sequence.sent_tokens:
                    self.intake.send(sequence.state, sequence.take_delta(now))
        self.intake.flush()
