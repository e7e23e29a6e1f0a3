"""Fit one replica into an allowance of memory: its weights beside a small cache, and then the largest cache."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from workers.errors import StartupError
from workers.plan import ON_CPU, ContextShape, Device, Offload, size_text
from workers.sizing.footprint import LEAST_SEQUENCES, MOST_CACHE_TOKENS, Footprint
from workers.sizing.ledger import Bytes, Ledger, fill

LEAST_CONTEXT = 4096  # weights move to the CPU, which is slow, rather than leave less than this
USEFUL_CONTEXT = 16_384  # once they must move anyway, they make room for this
LONG_CONTEXT = 65_536  # agents need this more than they need another replica
_CELLS = 256  # llama.cpp rounds a cache up to a multiple
_CONTEXTS_ON_A_CPU, _CONTEXTS_ON_A_GPU = 4, 256
_TOKENS_A_SEQUENCE = 6000  # a typical request, by which memory is divided between tokens and sequences' states
_PRIVATE_SEQUENCES = 4  # where each has a whole cache
_BALANCING_ROUNDS = 3
_PRECISION = 64


class Fitter:
    def __init__(self, footprint: Footprint, ledger: Ledger) -> None:
        self.footprint, self._ledger, self._settings = footprint, ledger, footprint.settings

    def cost(self, offload: Offload, shape: ContextShape) -> Bytes:
        return self._ledger.cost(self.footprint.usage(offload, shape))

    def fit_whole(
        self, devices: tuple[Device, ...], context: int, allowance: Bytes
    ) -> tuple[Offload, ContextShape] | None:
        """With nothing moved to the CPU, beyond what the settings put there."""
        return self._try(self._offloads(devices, allowance)[0], context, allowance)

    def fit_somehow(self, devices: tuple[Device, ...], allowance: Bytes) -> tuple[Offload, ContextShape]:
        """Move as little as possible to the CPU, and as a last resort squeeze the context."""
        offloads = self._offloads(devices, allowance)
        if fit := self._try(offloads[0], LEAST_CONTEXT, allowance):
            return fit
        on_gpus = allowance | dict.fromkeys(allowance.keys() - {device.id for device in devices}, 1 << 62)
        for context in (USEFUL_CONTEXT, LEAST_CONTEXT, _CELLS):
            first = bisect_left(offloads, True, key=lambda offload: bool(self._try(offload, context, on_gpus)))
            offload = offloads[min(first, len(offloads) - 1)]
            if fit := self._try(offload, context, allowance):
                return fit
        raise self._too_large(offload, allowance)

    def grow(self, offload: Offload, least: ContextShape, allowance: Bytes) -> tuple[Offload, ContextShape]:
        shape = self._grow(offload, least, allowance)
        if (balanced := self._balance(offload, shape, allowance)) != offload:
            return balanced, self._grow(balanced, shape, allowance)
        return offload, shape

    def _offloads(self, devices: tuple[Device, ...], allowance: Bytes) -> list[Offload]:
        """Each leaves more on the CPU than the one before. Experts go first, as a token reads few of them."""
        if not devices:
            return [ON_CPU]
        layers, asked = self.footprint.layers, self._settings.gpu_layers
        shares = tuple(float(max(allowance[device.id], 1)) for device in devices)
        split_mode = self._settings.split_mode if len(devices) > 1 else "layer"
        offloads = [Offload(devices, min(asked or layers, layers), shares, (), split_mode)]
        if asked:
            return offloads
        for count in range(1, layers if self.footprint.has_experts else 0):
            spread = tuple(index * (layers - 1) // count for index in range(count))  # so that every GPU gains
            offloads.append(replace(offloads[0], cpu_expert_layers=spread))
        return [*offloads, *(replace(offloads[-1], layers=count) for count in range(layers - 1, 0, -1)), ON_CPU]

    def _try(self, offload: Offload, context: int, allowance: Bytes) -> tuple[Offload, ContextShape] | None:
        settings = self._settings
        tokens = settings.cache_tokens or settings.context_length or min(context, self.footprint.context_length)
        shape = self.footprint.shape(offload, tokens)
        if fill(self.cost(offload, shape), allowance) > 1:
            offload = self._balance(offload, shape, allowance)
        return (offload, shape) if fill(self.cost(offload, shape), allowance) <= 1 else None

    def _balance(self, offload: Offload, shape: ContextShape, allowance: Bytes) -> Offload:
        """Layers differ in size, and the last GPU has the output too, so shares are corrected by how full each is."""
        tried = [offload]
        for _ in range(_BALANCING_ROUNDS if len(offload.devices) > 1 and offload.split_mode == "layer" else 0):
            cost = self.cost(tried[-1], shape)
            spare = [max(allowance[device.id], 1) / cost[device.id] for device in offload.devices]
            tried.append(replace(offload, shares=tuple(s * r for s, r in zip(tried[-1].shares, spare, strict=True))))
        return min(tried, key=lambda each: fill(self.cost(each, shape), allowance))

    def _grow(self, offload: Offload, least: ContextShape, allowance: Bytes) -> ContextShape:
        footprint, kind = self.footprint, self.footprint.kind
        if not footprint.generates:
            return least
        most_sequences = self._most_sequences(offload, least)

        def with_tokens(tokens: int) -> ContextShape:
            sequences = tokens // _TOKENS_A_SEQUENCE if kind.shares_cells else _PRIVATE_SEQUENCES
            return footprint.shape(offload, tokens, min(max(sequences, least.sequences), most_sequences))

        def fits(shape: ContextShape) -> bool:
            return fill(self.cost(offload, shape), allowance) <= 1

        contexts = 1 if not kind.shares_cells else _CONTEXTS_ON_A_GPU if offload.devices else _CONTEXTS_ON_A_CPU
        most = self._settings.cache_tokens or min(contexts * footprint.context_length, MOST_CACHE_TOKENS)
        tokens = _largest(least.cache_tokens, most, lambda tokens: fits(with_tokens(tokens)), _CELLS)
        if not kind.has_states:
            return with_tokens(tokens)
        sequences = _largest(
            least.sequences, most_sequences, lambda count: fits(footprint.shape(offload, tokens, count))
        )
        return footprint.shape(offload, tokens, sequences)

    def _most_sequences(self, offload: Offload, least: ContextShape) -> int:
        """Beyond those that run, ids keep finished conversations on the device, and let hybrids check drafts."""
        kind = self.footprint.kind
        most = max((1 if kind.batches_by_id else 2) * self._settings.max_running + kind.spare_ids, LEAST_SEQUENCES)
        if not (self.footprint.is_recurrent and (bound_mb := self._settings.checkpoint_mb)):
            return most
        usages = (self.footprint.usage(offload, replace(least, sequences=count)) for count in (2, 3))
        two, three = (sum(usage.cache for usage in each.values()) for each in usages)
        if (bound_mb << 20) < LEAST_SEQUENCES * (three - two):
            raise StartupError(
                f"checkpoint_mb must be at least {(LEAST_SEQUENCES * (three - two) >> 20) + 1} for this model."
            )
        return min(most, (bound_mb << 20) // max(three - two, 1))

    def _too_large(self, offload: Offload, allowance: Bytes) -> StartupError:
        settings, footprint = self._settings, self.footprint
        shape = footprint.shape(offload, settings.cache_tokens or settings.context_length or _CELLS)
        usage, cost = footprint.usage(offload, shape), self.cost(offload, shape)
        place = max(cost, key=lambda place: cost[place] / max(allowance[place], 1))
        asked = [name for name in ("cache_tokens", "context_length", "gpu_layers") if getattr(settings, name)]
        return StartupError(
            f"{footprint.plan.name} does not fit: it needs {size_text(cost[place])} of {place} memory, and "
            f"{size_text(max(allowance[place], 0))} is free. Its weights take {size_text(usage[place].weights)} there, "
            f"and a cache of {shape.cache_tokens} tokens {size_text(usage[place].cache)}. "
            + (f"Lower {' or '.join(asked)}." if asked else "Choose a smaller quantization, or free some memory.")
        )


def _largest(least: int, most: int, fits: Callable[[int], bool], step: int = 1) -> int:
    """`least` is known to fit. Each trial builds a graph, so the search ends once it is close."""
    if most <= least or fits(most):
        return max(least, most)
    while most - least > max(step, least // _PRECISION) and (middle := (least + most) // 2 // step * step) > least:
        least, most = (middle, most) if fits(middle) else (least, middle)
    return least
