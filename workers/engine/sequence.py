"""One choice being generated: its tokens, its sampler, its policy, and what it has not sent yet."""

from collections.abc import Hashable

from workers.drafting.lookup import Drafter
from workers.intake.generation import Request
from workers.memory.slot import Slot
from workers.messages import Delta, Kind, Logprob, Part
from workers.policy import Policy
from workers.sampling.adjustments import Floats, Ids
from workers.sampling.sampler import Sampler, logprob, pick_together
from workers.text.parser import Parser

_FORCED_TOKENS_AT_ONCE = 64


class Sequence:
    def __init__(self, request: Request) -> None:
        """Begin the request's next choice."""
        self.request, self.job = request, request.state.job
        self.choice = request.choices_begun
        request.choices_begun += 1
        task = request.task
        prompt = request.prompts[self.choice // task.n]
        self.tokens = list(prompt.tokens)
        self.prompt_length = len(prompt.tokens)
        self.slot = Slot(request.scope, prompt.spans, self.prompt_length, prompt.settled_length)
        self._allowed: Ids | None = None  # by the grammar, for the next token
        self._constraint = prompt.constraint.copy() if prompt.constraint else None
        room = request.context_length - self.prompt_length
        self.policy = Policy(request.limits, room, prompt.lexicon, Parser(prompt.expectation), self._constraint)
        self.sampler = Sampler(request.sampling, self.choice % task.n, request.bias, prompt.penalized_ids)
        self.drafter: Drafter | None = None
        self.promised_tokens = 0  # how much of its prompt another sequence is computing
        self.sent_tokens = 0
        self.sent_at = 0.0
        self._alternatives, self._shown_pieces = task.logprobs, prompt.lexicon.pieces
        self._echo = [Part(Kind.TEXT, prompt.echo)] if prompt.echo else []
        self._logprobs: list[Logprob] = []
        self._cached_tokens = self._prompt_tokens_held = 0
        self._admitted_at: float | None = None
        self._preempted_at = self._preempted_seconds = self._prefill_seconds = 0.0
        self._prompt_logprobs: list[Logprob] | None = None  # if wanted and not yet sent; all its choices share them
        if task.echo and task.logprobs is not None:
            first = [Logprob(request.table.pieces[self.tokens[0]], None)]
            self._prompt_logprobs = request.prompt_logprobs.setdefault(self.choice // task.n, first)

    @property
    def scored_length(self) -> int:
        """Tokens up to here need no logits: all of the prompt, unless its logprobs are wanted."""
        return len(self._prompt_logprobs) if self._prompt_logprobs else self.prompt_length

    @property
    def is_scoring(self) -> bool:
        return self._prompt_logprobs is not None and len(self._prompt_logprobs) < self.prompt_length

    @property
    def is_done(self) -> bool:
        """With a budget of 0 the prompt is still read, for its logprobs or to warm the cache."""
        return self.policy.ending is not None and not self.is_scoring and (self.policy.budget > 0 or not self.pending)

    @property
    def pending(self) -> int:
        """How many of its tokens the model has not seen."""
        return len(self.tokens) - self.slot.length

    @property
    def reusable_length(self) -> int:
        """How much may come from the cache. The rest must be decoded, for its logits."""
        return (self.scored_length if self.is_scoring else self.slot.spans.cells) - 1

    @property
    def has_read_prompt(self) -> bool:
        """But for its last token, which gives the reply's first."""
        return self.slot.length >= self.prompt_length - 1

    @property
    def is_forcing(self) -> bool:
        """Forced tokens need no step of their own, unless their logprobs are wanted: then they go as sure drafts."""
        return bool(self.policy.forced) and self._alternatives is None and not self.policy.ending

    @property
    def was_preempted(self) -> bool:
        return self._admitted_at is not None

    @property
    def beyond_spans(self) -> list[int]:
        return self.tokens[self.slot.spans.cells :]

    def note_admission(self, now: float) -> None:
        if self._admitted_at is None:
            self._admitted_at = now
        else:
            self._preempted_seconds += max(0.0, now - self._preempted_at)
        self.note_prompt_progress(from_cache=True)

    def note_preemption(self, now: float) -> None:
        """Its slot now belongs to the cache, and it will resume like a prompt that holds its reply so far."""
        slot, self._preempted_at = self.slot, now
        self.slot = Slot(slot.scope, slot.spans.followed_by(self.beyond_spans), slot.prompt_length, slot.settled_length)

    def note_prompt_progress(self, from_cache: bool) -> None:
        held = min(self.slot.length, self.prompt_length)
        if held > self._prompt_tokens_held:
            self._cached_tokens += (held - self._prompt_tokens_held) * from_cache
            self._prompt_tokens_held = held

    def score(self, logits: Floats) -> None:
        """`logits` predict the prompt's next unscored token."""
        assert self._prompt_logprobs
        self._prompt_logprobs.append(self._logprob(logits, self.tokens[self.scored_length]))

    @property
    def sampling_group(self) -> Hashable:
        """Sequences with the same true value can have their next tokens picked together."""
        policy = self.policy
        is_plain = self._alternatives is None and not (policy.forced or policy.grammar_applies or policy.ending)
        return self.sampler.group if is_plain else None

    def fill_mask(self) -> None:
        policy = self.policy
        if (
            self._constraint
            and self._allowed is None
            and policy.grammar_applies
            and not (policy.forced or policy.ending)
        ):
            self._allowed = self._constraint.allowed()

    def advance(self, logits: Floats) -> None:
        """`logits` follow the last token."""
        policy = self.policy
        if policy.forced:
            token = policy.forced[0]
        else:
            self.fill_mask()
            scores = logits if self._alternatives is None else logits.copy()
            token = self.sampler.pick(scores, policy.banned, self._allowed)
        if self._alternatives is not None:
            self._logprobs.append(self._logprob(logits, token))
        self.append(token)

    def append(self, token: int) -> None:
        self._accept(token)
        if self.policy.forced:
            self.take_forced_tokens(_FORCED_TOKENS_AT_ONCE)

    def take_forced_tokens(self, most: int) -> None:
        while most and self.is_forcing:
            self._accept(self.policy.forced[0])
            most -= 1

    def expire(self) -> None:
        if not self.is_done:
            self.policy.expire()

    def take_delta(self, now: float) -> Delta:
        policy = self.policy
        if not self.sent_at and self._admitted_at is not None:
            self._prefill_seconds = now - self._admitted_at - self._preempted_seconds
        token_ids = self.tokens[self.prompt_length + self.sent_tokens :]
        delta = Delta(
            self.job.id,
            self.choice,
            self._echo + policy.take_parts(),
            token_ids,
            self._prompt_logprobs + self._logprobs if self._prompt_logprobs else self._logprobs,
            policy.reasoning_tokens,
            self._cached_tokens,
            policy.ending,
            self._prefill_seconds,
            self._preempted_seconds,
        )
        self._echo, self._logprobs, self.sent_tokens, self.sent_at = [], [], policy.tokens, now
        self._prompt_logprobs = None
        return delta

    def _accept(self, token: int) -> None:
        self._allowed = None
        self.tokens.append(token)
        self.sampler.record(token)
        self.policy.accept(token)

    def _logprob(self, logits: Floats, token: int) -> Logprob:
        entry = logprob(logits, token, self._alternatives or 0, self.request.table.pieces)
        return entry if self._shown_pieces[token] else entry._replace(is_hidden=True)


def pick_in_groups(rows: dict[Sequence, int], logits: Floats) -> dict[Sequence, int]:
    """The next token of each sequence that has company in its sampling group. `rows` says where its logits are."""
    groups: dict[Hashable, list[Sequence]] = {}
    for sequence in rows:
        groups.setdefault(sequence.sampling_group, []).append(sequence)
    picked: dict[Sequence, int] = {}
    for group, sequences in groups.items():
        if group and len(sequences) > 1:
            scores = logits if len(sequences) == len(logits) else logits[[rows[sequence] for sequence in sequences]]
            for sequence, row in zip(sequences, scores, strict=True):
                sequence.sampler.adjust(row, sequence.policy.banned)
            picked |= zip(sequences, pick_together([sequence.sampler for sequence in sequences], scores), strict=True)
    return picked
