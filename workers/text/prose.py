"""What an answer has shown so far, as far as that tells whether a tag which comes next is part of its text."""

import re
from collections.abc import Collection

_FENCE = re.compile(r"(?:[-*+] |\d+\. )?(?P<mark>`{3,}(?!.*`)|~{3,})(?P<language>.*)")
_KEPT_CHARS = 64


class Prose:
    """Its answers depend on the text alone, and never on how that was cut into pieces."""

    def __init__(self, openers: Collection[str]) -> None:
        self.quotes_markup = False  # it has shown one of `openers`, so closing tags belong to it
        self._openers, self._recent = openers, ""
        self._line = ""  # the start of the last line, without its indent
        self._fence = ""  # the mark of the fence that is open before that line

    def add(self, text: str) -> None:
        if self.quotes_markup or not self._openers:
            return
        recent = self._recent + text
        self._recent, self.quotes_markup = recent[-_KEPT_CHARS:], any(map(recent.__contains__, self._openers))
        for index, piece in enumerate(text.split("\n")):
            if index:
                self._fence, self._line = self._fence_after_line(), ""
            self._line = (self._line + piece).lstrip()[:_KEPT_CHARS]

    @property
    def is_in_fence(self) -> bool:
        return bool(self._fence_after_line())

    def begins_line(self, text: str) -> bool:
        """Whether `text`, if it came next, would be the first thing on its line."""
        return not self._line or "\n" in text.removesuffix(text.lstrip())

    def _fence_after_line(self) -> str:
        if not (found := _FENCE.match(self._line)):
            return self._fence
        if not self._fence:
            return found["mark"]
        return "" if found["mark"].startswith(self._fence) and not found["language"].strip() else self._fence
