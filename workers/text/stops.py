"""Find stop strings in text that arrives in pieces."""

import re
from bisect import bisect_left
from functools import lru_cache


@lru_cache(maxsize=128)
def index_stops(stops: tuple[str, ...]) -> tuple[list[str], re.Pattern[str]]:
    """The stops in order, and a pattern for their first characters. All of a request's choices share these."""
    return sorted(set(stops)), re.compile("|".join({re.escape(stop[0]) for stop in stops}))


class StopMatcher:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops, self._initials = index_stops(stops)
        self._held = ""

    def feed(self, new: str, armed: bool) -> tuple[str, str | None]:
        """Return the text that is safe to show, and the stop that ends it, if `new` completes one while `armed`."""
        seen, text = len(self._held), self._held + new
        if not self._initials.search(text):
            return text, None
        if armed:
            starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops if stop in text)
            # The first to end wins, and of those the one that starts first, which is the longest.
            if found := min(((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None):
                self._held = ""
                return text[: found[1]], found[2]
        initials = (match.start() for match in self._initials.finditer(text))
        cut = next((start for start in initials if self._could_become_a_stop(text[start:])), len(text))
        self._held = text[cut:]
        return text[:cut], None

    def release(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_become_a_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail + "\0")
        return index < len(self._stops) and self._stops[index].startswith(tail)
