"""What a step costs on this device: measured once the model is loaded, and corrected after every step."""

import time

import numpy as np

from workers.engine.llama import Batch, Context

_CALIBRATION_SECONDS = 0.8  # for each of the two passes
_TRIES = {1: 4, 2: 3, 3: 2, 4: 2}  # by size; one hiccup is a large part of a small step
_NEARLY_BEST = 1.2
_SMALL_STEPS = (1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64)


class StepCosts:
    def __init__(self, measured: dict[int, float], batch_tokens: int) -> None:
        sizes = sorted(measured)
        # Noise only ever adds time, so no step is taken to cost more than a larger one did.
        seconds = np.minimum.accumulate([measured[size] for size in reversed(sizes)])[::-1].tolist()
        if sizes[-1] < batch_tokens:
            sizes, seconds = [*sizes, batch_tokens], [*seconds, seconds[-1] * batch_tokens / sizes[-1]]
        self._calibrated: list[float] = np.interp(range(batch_tokens + 1), sizes, seconds).tolist()
        self.curve: list[float] = list(self._calibrated)  # by tokens in the step, in proportion to seconds
        self._scale = 1.0
        self._chunk_slowdown = 1.0  # of the latest large step, since the start; mostly from its longer context
        # Whether a stream is cheaper inside a chunk of prompt than in a step of its own. A CPU's kernel for large
        # steps works in tiles, and makes every token of a tile pay for the context of all the others.
        self.mixing_pays = False
        self._chunks = [size for size in (1 << power for power in range(16)) if size <= batch_tokens]
        least_per_token = min(self.curve[size] / size for size in self._chunks)
        self.efficient_tokens = next(s for s in self._chunks if self.curve[s] / s <= _NEARLY_BEST * least_per_token)

    def chunk_within(self, seconds: float) -> int:
        """The largest step that took no longer at the start, but never a wasteful one."""
        return max([self.efficient_tokens, *(size for size in self._chunks if self._calibrated[size] <= seconds)])

    def current_chunk_within(self, seconds: float) -> int:
        return self.chunk_within(seconds / self._chunk_slowdown)

    def seconds(self, tokens: int) -> float:
        """For any number of tokens, as many steps as that takes."""
        size = min(tokens, len(self.curve) - 1)
        return self._scale * self.curve[size] * tokens / max(size, 1)

    def observe(self, tokens: int, seconds: float) -> None:
        """Load and context length move all sizes together, and a size's own error moves more slowly."""
        surprise = min(max(seconds / self.seconds(tokens), 0.7), 1.4)
        self._scale *= surprise**0.1
        if tokens >= self.efficient_tokens:
            self._chunk_slowdown = seconds / self._calibrated[tokens]
        self.curve[tokens] *= surprise**0.03


def calibrate(context: Context) -> StepCosts:
    """Time ever larger steps, then small ones on top of those, so that attention has a share in their cost."""
    lengths = [0, 0]

    def step(size: int, fresh_size: int = 0) -> float:
        """`fresh_size` tokens go to a second sequence, which starts from nothing each time."""
        if lengths[0] + size + fresh_size > context.cache_tokens:
            context.forget(0)
            lengths[0] = 0
        batch = Batch()
        for sequence_id, count in enumerate((size, fresh_size)):
            end = lengths[sequence_id] + count
            outputs = count if count <= min(16, context.max_outputs) else 1
            batch.add(sequence_id, end - count, [0] * count, range(end - outputs, end))
        lengths[0] += size
        start = time.perf_counter()
        context.decode(batch)
        seconds = time.perf_counter() - start
        context.forget(1)
        return seconds

    step(1)  # pages the weights in
    measured: dict[int, float] = {}
    for sizes in ([1 << power for power in range(16)], _SMALL_STEPS):
        give_up = time.perf_counter() + _CALIBRATION_SECONDS
        for size in sizes:
            if size > context.batch_tokens:
                break
            # Out of time, a slow device still goes on while doubling pays, or it would read prompts in tiny steps.
            is_late = size > 4 and time.perf_counter() > give_up
            if is_late and (sizes is _SMALL_STEPS or measured[size // 2] * _NEARLY_BEST > 2 * measured[size // 4]):
                break
            measured[size] = min(step(size) for _ in range(_TRIES.get(size, 1)))
    costs = StepCosts(measured, context.batch_tokens)
    if (chunk := costs.efficient_tokens) > 1 and costs.seconds(chunk) < _CALIBRATION_SECONDS:
        costs.mixing_pays = step(1, chunk - 1) < step(0, chunk) + measured[1]
    context.forget(0)
    return costs
