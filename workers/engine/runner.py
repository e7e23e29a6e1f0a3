"""Run a step on the model. The host is free between `launch` and `collect`."""

from collections.abc import Callable

from workers.engine.costs import Costs
from workers.engine.step import Step
from workers.llama.context import Batch, Context, Floats


class Runner:
    def __init__(self, context: Context, costs: Costs, clock: Callable[[], float]) -> None:
        self.steps = self.decoded_tokens = 0
        self.seconds = 0.0
        self._context, self._costs, self._clock = context, costs, clock
        self._size, self._launched_at = 0, 0.0

    def launch(self, step: Step) -> None:
        """Raises NoRoom, having changed nothing, if llama.cpp finds no cells for the step."""
        batch = Batch()
        for sequence, start, tokens, outputs, _ in step.entries:
            batch.add(sequence.slot.id, sequence.slot.spans.position(start), tokens, outputs)
        self._size, self._launched_at = len(batch.tokens), self._clock()
        self._context.launch(batch)

    def collect(self) -> Floats:
        """The rows of each entry's outputs, in the entries' order."""
        logits = self._context.collect()
        seconds = self._clock() - self._launched_at
        self._costs.observe(self._size, seconds)
        self.steps += 1
        self.decoded_tokens += self._size
        self.seconds += seconds
        return logits
