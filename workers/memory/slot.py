"""One of llama.cpp's sequence ids and what it holds, with a count of the cells that all ids hold together."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from workers.memory.spans import CELL_BYTES, Spans


@dataclass(eq=False)
class Run:
    """Cells for consecutive places of a sequence. Only prefixes are shared, so each holder has a beginning of it."""

    start: int
    end: int
    busy_end: int  # how far slots in use hold it
    holders: dict["Slot", int] = field(default_factory=dict)  # each with where its part ends


@dataclass(eq=False)
class Slot:
    scope: Hashable
    spans: Spans  # what it holds, and while it is in use, what it is yet to read
    prompt_length: int
    settled_length: int  # a conversation's next prompt will repeat at least this much of its prompt
    exact_length: int = -1  # a repeat must resume from here, whatever that costs
    id: int = -1
    length: int = 0
    is_busy: bool = True
    used_at: int = 0
    stops: set[int] = field(default_factory=set)  # lengths at which a step must end, for the state there to be kept
    runs: list[Run] = field(default_factory=list)

    @property
    def key(self) -> bytes:
        return self.spans.key[: self.length * CELL_BYTES]

    @property
    def is_covered(self) -> bool:
        """Whether slots in use hold all its cells, so that evicting it would free none."""
        return not self.runs or self.runs[-1].busy_end >= self.length


class Cells:
    """llama.cpp does not say how full its cache is, so this follows it, counting a shared cell once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = self.busy = 0

    def extend(self, slot: Slot, count: int) -> None:
        """`slot` is in use, and has gained `count` cells of its own."""
        if not slot.runs or slot.runs[-1].end > slot.length or slot.runs[-1].busy_end < slot.length:
            slot.runs.append(Run(slot.length, slot.length, slot.length))
        run = slot.runs[-1]
        run.end = run.busy_end = run.holders[slot] = slot.length = slot.length + count
        self.used += count
        self.busy += count

    def share(self, source: Slot, target: Slot, length: int) -> None:
        """`target` is empty."""
        target.runs, target.length = [run for run in source.runs if run.start < length], length
        for run in target.runs:
            run.holders[target] = min(run.holders[source], length)
            self._recount(run)

    def cut(self, slot: Slot, length: int) -> None:
        slot.length = length
        while slot.runs and (run := slot.runs[-1]).holders[slot] > length:
            if run.start < length:
                run.holders[slot] = length
            else:
                del run.holders[slot], slot.runs[-1]
            self._recount(run)

    def set_busy(self, slot: Slot, is_busy: bool) -> None:
        slot.is_busy = is_busy
        for run in slot.runs:
            self._recount(run)

    def _recount(self, run: Run) -> None:
        end = max(run.holders.values(), default=run.start)
        busy_end = max((held for slot, held in run.holders.items() if slot.is_busy), default=run.start)
        self.used += end - run.end
        self.busy += busy_end - run.busy_end
        run.end, run.busy_end = end, busy_end
