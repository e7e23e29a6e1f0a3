"""Time steps and copies on a context that holds nothing yet."""

import random
import time
from collections.abc import Callable

from workers.engine.costs import NEARLY_BEST, Costs
from workers.llama.context import Batch, Context

_PASS_SECONDS = 0.8
_TRIES = {1: 4, 2: 3, 3: 2, 4: 2}  # by size; one hiccup is a large part of a small step
_SMALL_STEPS = (1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64)


class _Bench:
    def __init__(self, context: Context, context_length: int, clock: Callable[[], float]) -> None:
        self._context, self._clock, self._random = context, clock, random.Random(0)
        self._context_length, self._length = context_length, 0
        self.largest = min(context.shape.batch_tokens, context_length)  # a model may abort past its trained context

    def step(self, size: int, fresh_size: int = 0) -> float:
        """`fresh_size` tokens go to a second sequence, which starts from nothing each time."""
        context, batch = self._context, Batch()
        if self._length + size + fresh_size > self._context_length:
            self.clear()
        for sequence_id, (position, count) in enumerate(((self._length, size), (0, fresh_size))):
            # Varied tokens, as one repeated token would wake few of a model's experts.
            tokens = self._random.choices(range(context.model.vocabulary_size), k=count)
            batch.add(sequence_id, position, tokens, count if count <= min(16, context.shape.outputs) else 1)
        self._length += size
        start = self._clock()
        context.launch(batch)
        context.collect()
        seconds = self._clock() - start
        context.remove(1)
        return seconds

    def copy(self) -> tuple[int, float]:
        """The size of the first sequence, and the time to copy it one way."""
        times = []
        for _ in range(3):
            start = self._clock()
            state = self._context.save(0)
            self._context.restore(0, state)
            times.append((self._clock() - start) / 2)
        return len(state), min(times)

    def clear(self) -> None:
        self._context.remove(0)
        self._length = 0


def calibrate(context: Context, context_length: int, clock: Callable[[], float] = time.perf_counter) -> Costs:
    """Time ever larger steps, then small ones on top of those, so that attention has a share in their cost."""
    bench = _Bench(context, context_length, clock)
    bench.step(1)  # the first step sets much up
    small_bytes, small_seconds = bench.copy()
    measured: dict[int, float] = {}
    copies = []
    for sizes in ([1 << power for power in range(16)], _SMALL_STEPS):
        give_up = clock() + _PASS_SECONDS
        for size in sizes:
            if size > bench.largest:
                break
            # Out of time, a slow device still goes on while doubling pays, or it would read prompts in tiny steps.
            is_late = size > 4 and clock() > give_up
            if is_late and (sizes is _SMALL_STEPS or measured[size // 2] * NEARLY_BEST > 2 * measured[size // 4]):
                break
            measured[size] = min(bench.step(size) for _ in range(_TRIES.get(size, 1)))
        copies.append(bench.copy())
    large_bytes, large_seconds = max(copies)
    # Where a state dwarfs the cells, the two copies are of much the same size, and their difference is noise.
    fixed = min(small_seconds, large_seconds) if large_bytes > 4 * small_bytes else 0.0
    costs = Costs(measured, context.shape.batch_tokens, (fixed, (large_seconds - fixed) / large_bytes))
    if 1 < (chunk := costs.efficient_tokens) <= bench.largest and costs.seconds(chunk) < _PASS_SECONDS:
        costs.mixing_pays = bench.step(1, chunk - 1) < bench.step(0, chunk) + measured[1]
    bench.clear()
    return costs
