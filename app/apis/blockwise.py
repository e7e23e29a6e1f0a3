"""The stream of an API that has one choice, whose blocks each open, grow and close before the next."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

from app.assembler import Block, Change, Choice, Wire
from workers.messages import Delta


class BlockwiseWire(Wire):
    @abstractmethod
    def first_frames(self) -> Iterable[bytes]: ...

    @abstractmethod
    def opening(self, block: Block) -> Iterable[bytes]: ...

    @abstractmethod
    def growth(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def closing(self, block: Block) -> Iterable[bytes]: ...

    @property
    def choice(self) -> Choice:
        return self.reply.choices[0]

    def frames(self, choice: Choice, changes: list[Change], delta: Delta) -> Iterator[bytes]:
        if choice.deltas == 1:
            yield from self.first_frames()
        for block, text, is_new in changes:
            if is_new:
                yield from self.closing(choice.blocks[block.index - 1]) if block.index else ()
                yield from self.opening(block)
            if text:
                yield self.growth(block, text)
        if delta.ending and choice.blocks:
            yield from self.closing(choice.blocks[-1])
