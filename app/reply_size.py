"""Limits on the parts of a reply that grow as a product of the request's fields, the same streamed or whole."""

from workers.errors import RequestError
from workers.messages import Generate

MAX_LOGPROBS = 6_000_000  # enough for a whole context of 256k tokens with 20 alternatives each
MAX_REPEATED_PROMPT_TOKENS = 20_000_000


def check_before_start(task: Generate, context_length: int) -> None:
    """A reply without a budget of its own is seldom long, so it is judged by what it turns out to be."""
    limits = task.limits
    if limits.max_tokens is not None and limits.max_tokens < context_length:
        tokens = limits.max_tokens
    else:
        tokens = min(context_length if limits.ignore_eos else limits.min_tokens, context_length)
    prompt_tokens = sum(len(prompt) for prompt in task.prompts if isinstance(prompt, tuple))
    check(task, prompt_tokens, tokens * task.n * len(task.prompts))


def check(task: Generate, prompt_tokens: int, completion_tokens: int) -> None:
    """The counts are the whole request's, as in `usage`."""
    repeated = task.n * prompt_tokens
    if (task.echo or task.return_token_ids) and repeated > MAX_REPEATED_PROMPT_TOKENS:
        raise _too_large("n", f"repeat {repeated} prompt tokens", MAX_REPEATED_PROMPT_TOKENS, "n")
    if task.logprobs is not None:
        logprobs = (completion_tokens + repeated * task.echo) * (1 + task.logprobs)
        if logprobs > MAX_LOGPROBS:
            remedy = "n, max_tokens or the number of alternatives for each token"
            raise _too_large("logprobs", f"hold {logprobs} logprobs", MAX_LOGPROBS, remedy)


def _too_large(param: str, what: str, limit: int, remedy: str) -> RequestError:
    message = f"{param}: the reply could {what}, and the limit is {limit}. Lower {remedy}, or split the request."
    return RequestError(message, param, "reply_too_large")
