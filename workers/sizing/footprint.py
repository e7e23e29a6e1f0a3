"""What one model needs, and what any arrangement of it would take. llama.cpp counts, and allocates nothing."""

from dataclasses import replace

from workers.engine.pooling import LANES_CPU, STEP_TOKENS_CPU, STEP_TOKENS_GPU
from workers.errors import StartupError
from workers.intake.prompts import compile_template, template_sources
from workers.llama.context import MAX_SEQUENCES, Context
from workers.llama.model import Model
from workers.llama.token_types import TokenTypes
from workers.llama.usage import usage_of
from workers.memory.kinds import memory_kind
from workers.plan import ContextShape, ModelPlan, Offload, Usage

MOST_CACHE_TOKENS = 1 << 20
LEAST_SEQUENCES = 2
_POOLED_CONTEXT, _POOLED_SEQUENCES = 8192, 64  # a whole input must go through in one step
_BATCH_TOKENS, _LARGE_BATCH_TOKENS = 512, 1024
_LARGE_BATCH_FROM = 32_768  # tokens of cache; a smaller one needs the memory more than steps do


class Footprint:
    def __init__(self, plan: ModelPlan) -> None:
        self.plan, self.settings = plan, plan.settings
        self._model = model = Model(plan.file, pooling=self.settings.pooling, measure_only=True)
        self._measured: dict[tuple[Offload, ContextShape], dict[str, Usage]] = {}
        self.kind, self.generates = memory_kind(model), model.pooling == "none"
        self.is_recurrent = model.is_recurrent or model.is_hybrid
        self.layers = model.count("block_count") + 1  # llama.cpp counts the output as one
        self.has_experts = model.count("expert_count") > 1
        self.trained_context = model.trained_context
        compile_template(*template_sources(model, self.settings))  # so that a fault shows before weights are loaded
        if model.pooling == "rank" and not model.has_classifier:
            raise StartupError(f"pooling: {plan.name} has no classifier, so it cannot rank.")
        wanted = self.settings.context_length
        if self.generates and wanted and wanted > self.trained_context and model.has_tensor("position_embd.weight"):
            raise StartupError(f"context_length: {plan.name} has no position beyond {self.trained_context}.")
        self.context_length = wanted or min(self.trained_context, self.settings.cache_tokens or MOST_CACHE_TOKENS)
        if not self.generates:
            TokenTypes(model)  # which refuses a reranker that cannot be right
            self.context_length = min(wanted or _POOLED_CONTEXT, self.trained_context)

    def shape(self, offload: Offload, tokens: int, sequences: int = LEAST_SEQUENCES) -> ContextShape:
        """`sequences` is heeded only where they take memory."""
        if not self.generates:
            size = max(self.context_length, STEP_TOKENS_GPU if offload.devices else STEP_TOKENS_CPU)
            return ContextShape(size, _POOLED_SEQUENCES, size, size)
        batch = min(tokens, _LARGE_BATCH_TOKENS if offload.devices and tokens >= _LARGE_BATCH_FROM else _BATCH_TOKENS)
        outputs = min(MAX_SEQUENCES, batch)
        batch = outputs if self._model.needs_all_outputs else batch
        ids = min(sequences, outputs) if self.kind.has_states else outputs
        return ContextShape(tokens, ids, batch, outputs, self.settings.cache_type)

    def usage(self, offload: Offload, shape: ContextShape) -> dict[str, Usage]:
        if self.generates and shape.cache_tokens > MOST_CACHE_TOKENS:  # counting alone would take gigabytes
            half, whole = (self.usage(offload, replace(shape, cache_tokens=MOST_CACHE_TOKENS >> n)) for n in (1, 0))
            halves = 2 * shape.cache_tokens / MOST_CACHE_TOKENS - 2
            return {
                place: Usage(*(int(b + (b - a) * halves) for a, b in zip(half[place], whole[place], strict=True)))
                for place in whole
            }
        # A split within layers reports all GPUs as one, and takes much the same from each as a split between layers.
        offload = replace(offload, split_mode="layer")
        if (offload, shape) not in self._measured:
            self._measured[offload, shape] = self._measure(offload, shape)
        return self._measured[offload, shape]

    def _measure(self, offload: Offload, shape: ContextShape) -> dict[str, Usage]:
        if offload != self._model.offload:
            self._model.close()
            self._model = Model(self.plan.file, offload, self._model.pooling, measure_only=True)
        context = Context(self._model, shape)
        usage = usage_of(context)
        context.close()
        lanes = 1 if self.generates or offload.devices else LANES_CPU
        return {
            place: Usage(weights, lanes * cache, lanes * buffers) for place, (weights, cache, buffers) in usage.items()
        }
