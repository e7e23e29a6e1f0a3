"""What the scheduler decides, and the runner runs."""

from typing import NamedTuple

from workers.engine.sequence import Sequence


class Entry(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    start: int
    tokens: list[int]
    outputs: int  # logits are wanted after so many of the last tokens
    drafted: int = 0  # so many of the last tokens are guesses

    def with_drafts(self, drafts: list[int]) -> "Entry":
        return Entry(self.sequence, self.start, self.tokens + drafts, self.outputs + len(drafts), len(drafts))


class Step(NamedTuple):
    entries: tuple[Entry, ...] = ()
    defers_prompts: bool = False
    defers_streams: bool = False
    could_take_turns: bool = False

    @property
    def size(self) -> int:
        return sum([len(entry.tokens) for entry in self.entries])


def next_entry(sequence: Sequence, most: int) -> Entry:
    """Up to `most` of the tokens that the model has not seen, and none past a stop of its slot."""
    start = sequence.slot.length
    end = min([start + most, *sequence.slot.stops])
    first_output = sequence.scored_length - 1 if sequence.is_scoring else len(sequence.tokens) - 1
    return Entry(sequence, start, sequence.tokens[start:end], max(0, end - max(start, first_output)))


def with_one_long_entry(step: Step) -> Step:
    """All but the longest are cut to a token."""
    longest = max(step.entries, key=lambda entry: len(entry.tokens), default=None)
    entries = (entry if entry is longest else next_entry(entry.sequence, 1) for entry in step.entries)
    return step._replace(entries=tuple(entries))
