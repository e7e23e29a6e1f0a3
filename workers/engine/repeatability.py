"""What it takes for a seeded request to repeat exactly on an idle server.

A seed fixes the draws, but logits also depend on how sums were rounded: on the size of each step, and on the order of
the cells. A repeat finds its prompt cached, so the first run must do from the prompt's last token on just what the
repeat will. Beside other requests nothing can be promised, and a seeded one is treated like any other.
"""

from workers.engine.sequence import Sequence
from workers.memory.cache import PrefixCache

_MOST_OF_THE_CACHE = 4  # room is made for a reply up to this part of it


def is_steady(running: list[Sequence]) -> bool:
    """Whether steps must be shaped without the clock, and so without guessed drafts, whose use depends on it."""
    if not running or running[0].request.task.sampling.seed is None:
        return False
    return all(sequence.request is running[0].request for sequence in running)


def on_admission(sequence: Sequence) -> None:
    """Its last prompt token gets a step of its own, as it will when the rest is cached."""
    if sequence.slot.spans.cells == sequence.prompt_length:
        sequence.slot.exact_length = sequence.prompt_length - 1
        sequence.slot.stops.add(sequence.slot.exact_length)


def in_step(ready: list[Sequence], running: list[Sequence], cache: PrefixCache) -> list[Sequence]:
    """Choices start together, as they will when all their prompts are cached."""
    if reading := [sequence for sequence in ready if not sequence.has_read_prompt]:
        return reading
    if all(sequence.slot.length == sequence.slot.exact_length for sequence in running):
        # Evicting later would change which cells the reply gets.
        cells = cache.cells.capacity // _MOST_OF_THE_CACHE
        wanted = sum(sequence.policy.budget + 1 for sequence in running)
        cache.make_room(min(wanted, cells, cache.room))
        cache.lay_out_afresh([sequence.slot for sequence in running])
    return ready


def on_finish(sequence: Sequence, cache: PrefixCache) -> None:
    """The reply is not kept, so that the repeat's gets the same cells."""
    if sequence.slot.exact_length >= 0:
        cache.rewind(sequence.slot, sequence.slot.exact_length)
