"""Fit a context to the model, the settings and the memory that is free."""

from workers.engine.llama import MAX_SEQUENCES, Batch, Context, Model
from workers.errors import StartupError
from workers.pool.hardware import free_gpu_bytes, free_host_bytes
from workers.settings import DEFAULT_CONTEXT_CAP, WorkerPlan

_CONTEXTS_IN_HOST_CACHE = 4
_HOST_SHARE, _GPU_SHARE = 0.5, 0.9
_GPU_WORKING_BYTES = 1 << 30
_MOST_CACHE_TOKENS = 1 << 20
_LEAST_CONTEXT = 512


def open_context(model: Model, plan: WorkerPlan) -> tuple[Context, int]:
    """Returns the context, and the context length that one request may use."""
    settings = plan.settings
    token_bytes, state_bytes = _measure(model, plan.threads)
    sequences = (
        min(MAX_SEQUENCES, (settings.checkpoint_mb << 20) // state_bytes) if model.is_recurrent else MAX_SEQUENCES
    )
    if sequences < 3:
        raise StartupError(f"checkpoint_mb must be at least {(3 * state_bytes >> 20) + 1} for this model.")
    length = settings.context_length or min(model.trained_context, DEFAULT_CONTEXT_CAP)
    if settings.cache_tokens:
        cache_tokens = settings.cache_tokens
    else:
        if plan.gpus:
            budget = free_gpu_bytes(plan.gpus) * _GPU_SHARE - _GPU_WORKING_BYTES
        else:
            budget = free_host_bytes() * _HOST_SHARE
        fitting = int(budget * plan.memory_share - sequences * state_bytes) // token_bytes
        wanted = _MOST_CACHE_TOKENS if plan.gpus else _CONTEXTS_IN_HOST_CACHE * length
        cache_tokens = max(min(wanted, fitting), settings.context_length or min(length, _LEAST_CONTEXT))
    length = min(length, cache_tokens)
    while True:
        batch_tokens = min(1024 if plan.gpus else 512, cache_tokens)
        try:
            outputs = min(MAX_SEQUENCES, batch_tokens)
            return Context(model, cache_tokens, min(sequences, outputs), batch_tokens, plan.threads, outputs), length
        except StartupError:
            if settings.cache_tokens or cache_tokens == length:
                raise
            cache_tokens = max(length, cache_tokens * 3 // 4)


def _measure(model: Model, threads: int) -> tuple[int, int]:
    """Bytes for each token and for each sequence, from a real state, so that no architecture needs a formula."""
    context = Context(model, cache_tokens=256, sequences=1, batch_tokens=8, threads=threads)
    sizes = []
    for start, tokens in ((0, [0]), (1, [0, 0])):
        batch = Batch()
        batch.add(0, start, tokens, [start + len(tokens) - 1])
        context.decode(batch)
        sizes.append(context.state_bytes(0))
    try:
        context.forget(0, 1)
    except RuntimeError:  # some attention caches cannot be cut either, and must be treated as recurrent
        model.is_recurrent = True
    context.close()
    token_bytes = max((sizes[1] - sizes[0]) // 2, 1)
    return token_bytes, max(sizes[0] - token_bytes, 1)
