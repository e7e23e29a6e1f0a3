"""What work costs on this device: measured once the model is loaded, and corrected after every step."""

import numpy as np

NEARLY_BEST = 1.2
_LONGEST_STEP_SECONDS = 5.0  # beyond this, even a wasteful chunk is better than the silence


class Costs:
    def __init__(self, measured: dict[int, float], batch_tokens: int, copy: tuple[float, float] = (0, 0)) -> None:
        """`measured` has seconds by a step's size, and `copy` the seconds for any copy and for each byte of it."""
        sizes = sorted(measured)
        # Noise only ever adds time, so no step is taken to cost more than a larger one did.
        seconds = np.minimum.accumulate([measured[size] for size in reversed(sizes)])[::-1].tolist()
        if sizes[-1] < batch_tokens:
            sizes, seconds = [*sizes, batch_tokens], [*seconds, seconds[-1] * batch_tokens / sizes[-1]]
        self._calibrated: list[float] = np.interp(range(batch_tokens + 1), sizes, seconds).tolist()
        self.curve: list[float] = list(self._calibrated)  # by tokens in the step, in proportion to seconds
        self._scale, self._copy = 1.0, copy
        self._chunk_slowdown = 1.0  # of the latest chunk, since the start; mostly from its longer context
        # Whether a stream is cheaper inside a chunk of prompt than in a step of its own. A CPU's kernel for large
        # steps works in tiles, and makes every token of a tile pay for the context of all the others.
        self.mixing_pays = False
        self._chunks = [size for size in (1 << power for power in range(16)) if size <= batch_tokens]
        self._token_seconds = min(self.curve[size] / size for size in self._chunks)
        self.efficient_tokens = next(s for s in self._chunks if self.curve[s] / s <= NEARLY_BEST * self._token_seconds)

    def chunk_within(self, seconds: float) -> int:
        """The largest step that took no longer at the start, but never a wasteful one."""
        return max(self.efficient_tokens, self._largest_within(seconds))

    def current_chunk_within(self, seconds: float) -> int:
        bearable = self._largest_within(_LONGEST_STEP_SECONDS / self._chunk_slowdown)
        return min(self.chunk_within(seconds / self._chunk_slowdown), max(bearable, self.efficient_tokens // 8))

    def seconds(self, tokens: int) -> float:
        """For any number of tokens, as many steps as that takes."""
        size = min(tokens, len(self.curve) - 1)
        return self._scale * self.curve[size] * tokens / max(size, 1)

    def prefill_seconds(self, tokens: int) -> float:
        """What tokens add to steps that are full anyway."""
        return self._scale * self._token_seconds * tokens

    def copy_seconds(self, size_bytes: int) -> float:
        """Between the device's cache and host memory, one way."""
        return self._copy[0] + self._copy[1] * size_bytes

    def observe(self, tokens: int, seconds: float) -> None:
        """Load and context length move all sizes together, and a size's own error moves more slowly."""
        surprise = min(max(seconds / self.seconds(tokens), 0.7), 1.4)
        self._scale *= surprise**0.1
        if tokens >= min(self.efficient_tokens, self.current_chunk_within(0)):
            self._chunk_slowdown = seconds / self._calibrated[tokens]
        self.curve[tokens] *= surprise**0.03

    def _largest_within(self, seconds: float) -> int:
        return max((size for size in self._chunks if self._calibrated[size] <= seconds), default=1)
