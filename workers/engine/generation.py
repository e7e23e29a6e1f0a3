"""The engine for models that generate."""

import time
from collections.abc import Callable

from workers.drafting.lookup import DraftLibrary
from workers.engine.costs import Costs
from workers.engine.runner import Runner
from workers.engine.scheduler import Scheduler
from workers.engine.sender import Sender
from workers.engine.sequence import Sequence, pick_in_groups
from workers.engine.step import Entry, Step
from workers.errors import interrupted
from workers.intake.generation import Request
from workers.intake.intake import Intake
from workers.llama.context import Context, Floats, NoRoom
from workers.memory.cache import PrefixCache
from workers.memory.host import HostCache
from workers.memory.kinds import memory_kind
from workers.messages import Load
from workers.plan import WorkerPlan

_PAUSE_SECONDS = 0.0005
_DRAFT_LEAD_IN_TOKENS = 8
_FORCED_TOKENS_A_STEP = 2048  # of all sequences together, as each passes through its grammar and its policy


class GenerationEngine:
    def __init__(
        self,
        intake: Intake[Request],
        context: Context,
        costs: Costs,
        plan: WorkerPlan,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        allocation, settings = plan.allocation, plan.settings
        memory, host = memory_kind(context.model)(context), HostCache(allocation.host_cache_bytes)
        self.intake, self._costs = intake, costs
        self._cache = PrefixCache(memory, allocation.cache_tokens, host, costs)
        self._scheduler = Scheduler(self._cache, costs, allocation.max_running, clock)
        self._runner = Runner(context, costs, clock)
        self._sender = Sender(intake, settings.stream_interval, clock)
        self._drafts = DraftLibrary() if settings.speculation else None
        self._drafted = self._accepted = 0
        intake.free_places = self._scheduler.free_places

    @property
    def is_idle(self) -> bool:
        return not (self._scheduler.running or self._scheduler.waiting)

    def add(self, request: Request) -> None:
        self._scheduler.add(request)

    def step(self) -> None:
        self._end_unwanted()
        self._admit()
        self._take_forced_tokens()
        step = self._scheduler.schedule()
        self._report(step)
        if self._launch(step):
            self._fill_masks(step)
            self._record(step, self._runner.collect())
        if self.is_idle:
            self._report(Step())

    def load(self) -> Load:
        """Read from another thread, so it only counts."""
        cache, scheduler, runner = self._cache, self._scheduler, self._runner
        return Load(
            running=len(scheduler.running),
            waiting=self.intake.waiting,
            active_cache_tokens=cache.cells.busy,
            filled_cache_tokens=cache.cells.used,
            host_cache_used_bytes=cache.host.used_bytes,
            preemptions=scheduler.preemptions,
            restored_tokens=cache.restored_tokens,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
            steps=runner.steps,
            decoded_tokens=runner.decoded_tokens,
            decode_seconds=runner.seconds,
        )

    def _end_unwanted(self) -> None:
        for sequence in self._scheduler.take_unwanted():
            if self._sender.start(sequence):  # its client is still there, so its time is up
                self._guarded(sequence, sequence.expire)
                self._sender.send_last(sequence)

    def _admit(self) -> None:
        for sequence in self._scheduler.admit():
            if not self._sender.start(sequence):
                self._scheduler.finish(sequence)
            elif sequence.is_done:
                self._finish(sequence)
            elif self._drafts and not sequence.drafter:
                sequence.drafter = self._drafts.drafter(
                    sequence.request.scope, sequence.tokens, sequence.sampler.is_greedy
                )

    def _take_forced_tokens(self) -> None:
        forcing = [sequence for sequence in self._scheduler.running if sequence.is_forcing]
        for sequence in forcing:
            self._guarded(sequence, sequence.take_forced_tokens, _FORCED_TOKENS_A_STEP // len(forcing))
            if sequence.is_done:
                self._finish(sequence)

    def _report(self, step: Step) -> None:
        """Sending comes just before the launch, which frees the GIL for the threads that carry the events."""
        self.intake.free_places = self._scheduler.free_places
        self._sender.send_due(self._scheduler.running, self._costs.seconds(step.size))

    def _launch(self, step: Step) -> bool:
        if not step.entries:
            time.sleep(0 if self.is_idle else _PAUSE_SECONDS)
            return False
        try:
            self._runner.launch(step)
        except NoRoom:
            if not self._scheduler.give_up(step):
                error = interrupted("The model's cache has no room for this request.", "internal_error")
                self.intake.fail(step.entries[0].sequence.request.state, error)
            return False
        return True

    def _fill_masks(self, step: Step) -> None:
        """They depend only on tokens that are already known, so they are made while the device works."""
        for entry in step.entries:
            if entry.outputs and entry.sequence.policy.grammar_applies:
                self._guarded(entry.sequence, entry.sequence.fill_mask)

    def _record(self, step: Step, logits: Floats) -> None:
        spoilt = self._scheduler.take_spoilt(step)
        rows, next_token_rows, row = [], {}, 0
        for entry in step.entries:
            rows.append(row)
            if entry.outputs == entry.drafted + 1 and entry.start + len(entry.tokens) - entry.drafted == len(
                entry.sequence.tokens
            ):
                next_token_rows[entry.sequence] = row
            row += entry.outputs
        picked = pick_in_groups(next_token_rows, logits)
        for entry, row in zip(step.entries, rows, strict=True):
            if (sequence := entry.sequence) in spoilt:
                continue
            self._guarded(sequence, self._absorb, entry, logits, row, picked.get(sequence, -1))
            self._scheduler.record(entry, self._count_accepted(entry) if entry.drafted else 0)
            if entry.start < sequence.prompt_length:
                sequence.note_prompt_progress(from_cache=False)
            if sequence.policy.ending and sequence.is_done:
                self._finish(sequence)

    def _absorb(self, entry: Entry, logits: Floats, first_row: int, picked: int) -> None:
        """Use each row whose tokens, drafts included, have turned out to be the sequence's own."""
        sequence, end = entry.sequence, entry.start + len(entry.tokens)
        tokens, policy = sequence.tokens, sequence.policy
        for row, place in enumerate(range(end - entry.outputs, end), first_row):
            if place + 1 < sequence.prompt_length:
                sequence.score(logits[row])
            elif policy.ending or tokens[place] != entry.tokens[place - entry.start]:
                break
            elif place + 1 == len(tokens):
                if row == first_row and picked >= 0:
                    sequence.append(picked)
                else:
                    sequence.advance(logits[row])
                self._sender.send_if_full(sequence)

    def _count_accepted(self, entry: Entry) -> int:
        """The sequence's last token is left out, as it must be decoded for its logits."""
        first = entry.start + len(entry.tokens) - entry.drafted
        pairs = zip(entry.tokens[-entry.drafted :], entry.sequence.tokens[first:-1], strict=False)
        accepted = 0
        for guess, token in pairs:
            if guess != token:
                break
            accepted += 1
        self._drafted += entry.drafted
        self._accepted += accepted
        return accepted

    def _finish(self, sequence: Sequence) -> None:
        request = sequence.request
        self._scheduler.finish(sequence)
        if self._drafts and request.task.cache_prompt:
            self._drafts.remember(
                request.scope, sequence.tokens[max(0, sequence.prompt_length - _DRAFT_LEAD_IN_TOKENS) :]
            )
        self._sender.send_last(sequence)

    def _guarded(self, sequence: Sequence, work: Callable[..., None], *arguments: object) -> None:
        """A fault in one request's grammar or logits ends that request alone."""
        try:
            work(*arguments)
        except Exception as error:
            self.intake.fail(sequence.request.state, error)
