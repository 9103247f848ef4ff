"""Who holds which page of state. The native library holds the bytes."""

import heapq
from collections.abc import Sequence

from noria.engine.program import PAGE_POSITIONS
from noria.engine.runtime import Span
from noria.errors import NoriaError


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_POSITIONS)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class PagePool:
    """Hands out used pages before fresh ones, because a page's memory is committed at its first use."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.committed = 0
        self._free: list[int] = []

    def take(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        if self.committed == self.capacity:
            raise NoriaError(f"all {self.capacity * PAGE_POSITIONS} positions of the context are in use")
        self.committed += 1
        return self.committed - 1

    def give_back(self, page: int) -> None:
        heapq.heappush(self._free, page)


class PagedSequence:
    """The tokens whose state has been computed, and the page table that holds it.

    A step is `prepare`, the runtime's step, then `commit`. A step that fails is never committed,
    so the sequence stays valid.
    """

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.tokens: list[int] = []
        self.pages: list[int] = []

    def prepare(self, tokens: Sequence[int], outputs: int) -> Span:
        position = len(self.tokens)
        while len(self.pages) * PAGE_POSITIONS < position + len(tokens):
            self.pages.append(self.pool.take())
        return Span(tokens, position, self.pages, outputs)

    def commit(self, span: Span) -> None:
        self.tokens += span.tokens

    def roll_back(self, length: int) -> None:
        """Keep at most the first `length` tokens."""
        del self.tokens[length:]
        while len(self.pages) > pages_for(len(self.tokens)):
            self.pool.give_back(self.pages.pop())

    def sync(self, prompt: Sequence[int]) -> int:
        """Keep what `prompt` can reuse and return its length. The last token is left out: its logits are needed."""
        self.roll_back(min(common_prefix(self.tokens, prompt), max(len(prompt) - 1, 0)))
        return len(self.tokens)
