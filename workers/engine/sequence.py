"""One choice being generated: its tokens, its sampler, its policy, and what it has not sent yet."""

from collections.abc import Hashable

from workers.engine.cache import Slot
from workers.engine.drafts import Drafter
from workers.engine.sampler import Floats, Sampler, logprob, pick_together
from workers.intake.generation import Request
from workers.messages import Delta, Kind, Logprob, Part
from workers.policy import Policy
from workers.text.parser import Parser


class Sequence:
    slot: Slot  # while it is running

    def __init__(self, request: Request) -> None:
        """Begin the request's next choice."""
        self.request, self.state = request, request.state
        self.choice = request.choices_begun
        request.choices_begun += 1
        task = request.task
        prompt = request.prompts[self.choice // task.n]
        self.tokens = list(prompt.tokens)
        self.prompt_length = len(prompt.tokens)
        self._constraint = prompt.constraint.copy() if prompt.constraint else None
        room = request.context_length - self.prompt_length
        self.policy = Policy(request.limits, room, prompt.lexicon, Parser(prompt.expectation), self._constraint)
        self.sampler = Sampler(task.sampling, self.choice % task.n, prompt.tokens, request.table.suppressed)
        self.is_seeded = task.sampling.seed is not None
        self.drafter: Drafter | None = None
        self.checkpoints: set[int] = set()  # lengths at which a step must end, for the cache to keep the state
        self.promised_tokens = 0  # how much of its prompt another sequence is computing
        self.sent_tokens = 0
        self.sent_at = 0.0
        self._alternatives, self._shown_pieces = task.logprobs, prompt.lexicon.pieces
        self._echo = [Part(Kind.TEXT, prompt.echo)] if prompt.echo else []
        self._logprobs: list[Logprob] = []
        self._cached_tokens = self._prompt_tokens_held = 0
        # Tokens up to here need no logits: all of the prompt, unless its logprobs are wanted.
        self.scored_length = self.prompt_length
        if task.echo and task.logprobs is not None:
            self.scored_length = 1
            self._logprobs.append(Logprob(request.table.pieces[self.tokens[0]], None))

    @property
    def is_scoring(self) -> bool:
        return self.scored_length < self.prompt_length

    @property
    def is_done(self) -> bool:
        """With a budget of 0 the prompt is still read, for its logprobs or to warm the cache."""
        return self.policy.ending is not None and not self.is_scoring and (self.policy.budget > 0 or not self.pending)

    @property
    def pending(self) -> int:
        """How many of its tokens the model has not seen."""
        return len(self.tokens) - len(self.slot.tokens)

    @property
    def reusable_length(self) -> int:
        """How much may come from the cache. The rest must be decoded, for its logits."""
        if self.is_scoring or self.is_seeded:
            return self.scored_length - 1
        return len(self.tokens) - 1

    def note_prompt_progress(self, from_cache: bool) -> None:
        held = min(len(self.slot.tokens), self.prompt_length)
        if held > self._prompt_tokens_held:
            self._cached_tokens += (held - self._prompt_tokens_held) * from_cache
            self._prompt_tokens_held = held

    def score(self, logits: Floats) -> None:
        """`logits` predict the prompt's next unscored token."""
        self._record_logprob(logits, self.tokens[self.scored_length])
        self.scored_length += 1

    @property
    def sampling_group(self) -> Hashable:
        """Sequences with the same true value can have their next tokens picked together."""
        policy = self.policy
        is_plain = self._alternatives is None and not (policy.forced or policy.grammar_applies or policy.ending)
        return self.sampler.group if is_plain else None

    def advance(self, logits: Floats) -> None:
        """`logits` follow the last token."""
        policy = self.policy
        if policy.forced:
            token = policy.forced[0]
        else:
            allowed = self._constraint.allowed() if self._constraint and policy.grammar_applies else None
            token = self.sampler.pick(logits if self._alternatives is None else logits.copy(), policy.banned, allowed)
        if self._alternatives is not None:
            self._record_logprob(logits, token)
        self.append(token)

    def append(self, token: int) -> None:
        self._accept(token)
        if self.policy.forced:
            self.take_forced_tokens()

    def take_forced_tokens(self) -> None:
        """They need no step of their own, unless their logprobs are wanted: then they are fed as sure drafts."""
        while self.policy.forced and not self.policy.ending and self._alternatives is None:
            self._accept(self.policy.forced[0])

    def expire(self) -> None:
        if not self.is_done:
            self.policy.expire()
        self.scored_length = self.prompt_length

    def take_delta(self, now: float) -> Delta:
        policy = self.policy
        token_ids = self.tokens[self.prompt_length + self.sent_tokens :]
        delta = Delta(
            self.state.job.id,
            self.choice,
            self._echo + policy.take_parts(),
            token_ids,
            self._logprobs,
            policy.reasoning_tokens,
            self._cached_tokens,
            policy.ending,
        )
        self._echo, self._logprobs, self.sent_tokens, self.sent_at = [], [], policy.tokens, now
        return delta

    def _accept(self, token: int) -> None:
        self.tokens.append(token)
        self.sampler.record(token)
        self.policy.accept(token)

    def _record_logprob(self, logits: Floats, token: int) -> None:
        entry = logprob(logits, token, self._alternatives or 0, self.request.table.pieces)
        self._logprobs.append(entry if self._shown_pieces[token] else entry._replace(is_hidden=True))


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
