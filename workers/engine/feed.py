"""One sequence's part of a step."""

from dataclasses import dataclass

from workers.engine.sequence import Sequence


@dataclass(slots=True)
class Feed:
    sequence: Sequence
    start: int
    tokens: list[int]
    first_output: int  # logits are wanted after this position and all later ones
    drafted: int = 0
    row: int = 0  # of its first output among the step's logits

    @property
    def outputs(self) -> range:
        return range(self.first_output, self.start + len(self.tokens))


def next_feed(sequence: Sequence, most: int) -> Feed:
    """Up to `most` of the tokens that the model has not seen, and none past a checkpoint."""
    start = len(sequence.slot.tokens)
    end = min([start + most, *(length for length in sequence.checkpoints if length > start)])
    first_output = sequence.scored_length - 1 if sequence.is_scoring else len(sequence.tokens) - 1
    return Feed(sequence, start, sequence.tokens[start:end], max(start, first_output))
