"""Which replica a job goes to: the one that has its conversation cached, unless that is much busier than the rest."""

import hashlib
from collections.abc import Mapping

from workers.messages import Chat, Generate, Job

_SLACK_JOBS, _SLACK_SHARE = 2, 0.25
_PROMPT_START = 256  # characters or tokens


def choose_replica(job: Job, loads: Mapping[int, int]) -> int:
    """`loads` has the number of jobs at each replica that could take this one."""
    prompt = job.task.prompts[0] if isinstance(job.task, Generate) else None
    has_history = isinstance(prompt, Chat) and any(message.role == "assistant" for message in prompt.messages)
    least = min(loads.values())
    # Only a conversation's cache is worth more than a replica that has nothing to do.
    slack = least * _SLACK_SHARE + _SLACK_JOBS if least or has_history else 0
    fair = [replica for replica, jobs in loads.items() if jobs <= least + slack]
    if len(fair) == 1:
        return fair[0]
    # Rendezvous hashing: every HTTP process agrees, and losing a replica moves only its own conversations.
    opening = hashlib.sha256(_opening(job).encode()).digest()
    return max(fair, key=lambda replica: hashlib.sha256(opening + replica.to_bytes(4)).digest())


def _opening(job: Job) -> str:
    """What stays the same as a conversation grows: its messages up to the first user's, or a prompt's beginning."""
    if not isinstance(job.task, Generate):
        return str(job.id)
    if not isinstance(prompt := job.task.prompts[0], Chat):
        return str(prompt[:_PROMPT_START])
    first_user = next((i for i, message in enumerate(prompt.messages) if message.role == "user"), 0)
    return "".join(message.content for message in prompt.messages[: first_user + 1])
