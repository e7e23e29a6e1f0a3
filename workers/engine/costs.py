"""What a step costs on this device: measured once the model is loaded, and corrected after every step."""

import time

import numpy as np

from workers.engine.llama import Batch, Context

_CALIBRATION_SECONDS = 0.5  # for each of the two passes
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
        self._chunks = [size for size in (1 << power for power in range(16)) if size <= batch_tokens]
        least_per_token = min(self.curve[size] / size for size in self._chunks)
        self.efficient_tokens = next(s for s in self._chunks if self.curve[s] / s <= _NEARLY_BEST * least_per_token)

    def chunk_within(self, seconds: float) -> int:
        """The largest step that takes no longer, but never a wasteful one. It does not change after the start."""
        return max([self.efficient_tokens, *(size for size in self._chunks if self._calibrated[size] <= seconds)])

    def seconds(self, tokens: int) -> float:
        """For any number of tokens, as many steps as that takes."""
        size = min(tokens, len(self.curve) - 1)
        return self._scale * self.curve[size] * tokens / max(size, 1)

    def observe(self, tokens: int, seconds: float) -> None:
        """Load and context length move all sizes together, and a size's own error moves more slowly."""
        surprise = min(max(seconds / self.seconds(tokens), 0.7), 1.4)
        self._scale *= surprise**0.1
        self.curve[tokens] *= surprise**0.03


def calibrate(context: Context) -> StepCosts:
    """Time ever larger steps, then small ones on top of those, so that attention has a share in their cost."""
    length = 0

    def step(size: int) -> float:
        nonlocal length
        if length + size > context.cache_tokens:
            context.forget(0)
            length = 0
        batch = Batch()
        outputs = size if size <= min(16, context.max_outputs) else 1
        batch.add(0, length, [0] * size, range(length + size - outputs, length + size))
        length += size
        start = time.perf_counter()
        context.decode(batch)
        return time.perf_counter() - start

    step(1)  # pages the weights in
    measured: dict[int, float] = {}
    for sizes in ([1 << power for power in range(16)], _SMALL_STEPS):
        give_up = time.perf_counter() + _CALIBRATION_SECONDS
        for size in sizes:
            if size > context.batch_tokens or (size > 4 and time.perf_counter() > give_up):
                break
            measured[size] = min(step(size) for _ in range(2 if size <= 4 else 1))
    context.forget(0)
    return StepCosts(measured, context.batch_tokens)
