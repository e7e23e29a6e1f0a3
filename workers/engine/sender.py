"""When each sequence's news goes out."""

from collections.abc import Callable
from typing import Any

from workers.engine.sequence import Sequence
from workers.intake.intake import Intake

_MOST_TOKENS_IN_A_CHUNK = 12  # so that a stream stays a stream, however fast the model or long the draft
_WHOLE_REPLY_INTERVAL = 0.5


class Sender:
    def __init__(self, intake: Intake[Any], stream_interval: float, clock: Callable[[], float]) -> None:
        self._intake, self._interval, self._clock = intake, stream_interval, clock
        self._streams_sent_at, self._steps_unsent = 0.0, 0

    def start(self, sequence: Sequence) -> bool:
        """False if the job was refused or cancelled meanwhile."""
        request = sequence.request
        ids = tuple(prompt.tokens for prompt in request.prompts) if request.task.return_token_ids else ()
        return self._intake.start(request.state, ids)

    def send_if_full(self, sequence: Sequence) -> None:
        policy = sequence.policy
        if (
            policy.tokens - sequence.sent_tokens >= _MOST_TOKENS_IN_A_CHUNK
            and sequence.job.streamed
            and not policy.ending
        ):
            self._send(sequence, self._clock())

    def send_due(self, running: list[Sequence], next_step_seconds: float) -> None:
        """A first token goes at once. Later ones go together, as long as steps are quicker than the interval."""
        now = self._clock()
        self._steps_unsent += 1
        is_late = now + next_step_seconds - self._streams_sent_at >= self._interval
        if streams_are_due := is_late or self._steps_unsent >= _MOST_TOKENS_IN_A_CHUNK:
            self._streams_sent_at, self._steps_unsent = now, 0
        for sequence in running:
            if sequence.policy.tokens > sequence.sent_tokens and not sequence.is_scoring:
                is_due = streams_are_due if sequence.job.streamed else now - sequence.sent_at > _WHOLE_REPLY_INTERVAL
                if is_due or not sequence.sent_tokens:
                    self._send(sequence, now)
        self._intake.flush()

    def send_last(self, sequence: Sequence) -> None:
        request = sequence.request
        self._send(sequence, self._clock())
        request.choices_ended += 1
        if request.choices_ended == request.choices:
            self._intake.close(request.state)

    def _send(self, sequence: Sequence, now: float) -> None:
        self._intake.send(sequence.request.state, sequence.take_delta(now))
