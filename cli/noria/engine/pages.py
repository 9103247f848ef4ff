"""Who holds which page of state. The native library holds the bytes."""

import heapq
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from noria.engine.program import PAGE_POSITIONS
from noria.engine.runtime import Span
from noria.engine.window import Window
from noria.errors import NoriaError

if TYPE_CHECKING:
    from noria.engine.slots import Checkpoint, SlotChain


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_POSITIONS)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class PoolFull(NoriaError):
    """Every page is held by a sequence."""


class PagePool:
    """Counts each page's holders. Used pages go out before fresh ones, whose memory is not yet committed."""

    def __init__(self, capacity: int, copy: Callable[[int, int], None]) -> None:
        self.capacity = capacity
        self.ample = capacity  # once this many are committed, cached pages go before fresh ones too
        self.copy = copy  # from one page to another
        self.reclaim: Callable[[], bool] = lambda: False  # lets go of one cached page, if there is one
        self.holders: list[int] = []  # of each committed page
        self._free: list[int] = []

    @property
    def held(self) -> int:
        return len(self.holders) - len(self._free)

    def take(self) -> int:
        while not self._free and len(self.holders) >= self.ample and self.reclaim():
            pass
        if self._free:
            return self.share(heapq.heappop(self._free))
        if len(self.holders) == self.capacity:
            raise PoolFull(f"all {self.capacity * PAGE_POSITIONS} positions of the context are in use")
        self.holders.append(1)
        return len(self.holders) - 1

    def share(self, page: int) -> int:
        self.holders[page] += 1
        return page

    def give_back(self, page: int) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            heapq.heappush(self._free, page)


class PagedSequence:
    """The tokens whose state has been computed, and the page table that holds it.

    A step is `prepare`, the runtime's step, then `commit`. A step that fails is never committed,
    so the sequence stays valid.
    """

    window: Window | None = None  # if it slides

    def __init__(self, pool: PagePool, slots: "SlotChain | None" = None) -> None:
        self.pool, self.slots = pool, slots  # a model without fixed-size state has no slots
        self.tokens: list[int] = []
        self.pages: list[int] = []
        self.own_from = 0  # other holders of its pages may read, or write, the positions before this one

    def prepare(self, tokens: Sequence[int], outputs: int) -> Span:
        self.reserve(len(tokens))
        legs = self.slots.prepare(len(tokens), outputs) if self.slots else ()
        return Span(tokens, len(self.tokens), self.pages, outputs, legs, self.window)

    def reserve(self, count: int) -> None:
        """Have pages of its own for that many more positions."""
        position = len(self.tokens)
        if position < self.own_from:
            self._unshare(position)
        for place in range(len(self.pages), pages_for(position + count)):
            self.take_page(place)

    def take_page(self, place: int) -> int:
        """For the place after the last in its table."""
        self.pages.append(self.pool.take())
        return self.pages[place]

    def places_in_use(self) -> list[int]:
        return list(range(pages_for(len(self.tokens))))

    def _unshare(self, position: int) -> None:
        """Copy on write. The sequence that began a page appends to it in place, since others read only its start."""
        index, offset = divmod(position, PAGE_POSITIONS)
        if offset and self.pool.holders[shared := self.pages[index]] > 1:
            own = self.pool.take()
            try:
                self.pool.copy(shared, own)
                self.pages[index], own = own, shared
            finally:
                self.pool.give_back(own)
        self.own_from = position

    def commit(self, span: Span) -> None:
        self.tokens += span.tokens
        if self.slots:
            self.slots.commit()

    def roll_back(self, length: int) -> None:
        """Keep at most the first `length` tokens. With fixed-size state, only as many as a checkpoint allows."""
        del self.tokens[self.slots.roll_back(length) if self.slots else length :]
        while len(self.pages) > pages_for(len(self.tokens)):
            self.pool.give_back(self.pages.pop())

    def adopt(self, tokens: Sequence[int], pages: Sequence[int], checkpoints: Sequence["Checkpoint"]) -> None:
        """Become one more holder of state that was computed elsewhere. A checkpoint must reach the last token."""
        shared = [self.pool.share(page) for page in pages[: pages_for(len(tokens))]]
        self.roll_back(0)
        self.tokens, self.pages, self.own_from = list(tokens), shared, len(shared) * PAGE_POSITIONS
        if self.slots:
            self.slots.adopt(checkpoints, len(tokens))

    def sync(self, prompt: Sequence[int]) -> int:
        """Keep what `prompt` can reuse and return its length. The last token is left out: its logits are needed."""
        self.roll_back(min(common_prefix(self.tokens, prompt), max(len(prompt) - 1, 0)))
        return len(self.tokens)
