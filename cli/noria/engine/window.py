"""Which tokens a model sees under --kv-budget. That depends on a token's position alone."""

from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from noria.engine.program import PAGE_POSITIONS, Program
from noria.errors import UsageError

SHORTEST_BUDGET = 3 * PAGE_POSITIONS  # a page that is kept, a whole one, and the one being filled
ENDLESS = 1 << 30
MOST_ROWS = 1024  # of a step, whose pages come on top of the budget


class Window(NamedTuple):
    """A token sees the first `kept` and the latest ones, at most `budget` in all. Both are whole pages.

    A window that slides moves a page at a time. Any other jumps by half its length, and its tokens are computed again.
    """

    budget: int
    slides: bool
    revisits: bool = False  # a later prompt may differ from an earlier one near its end
    kept: int = PAGE_POSITIONS

    def keeping(self, count: int) -> "Window":
        """As many as the budget allows."""
        pages = -(-count // PAGE_POSITIONS)
        return self._replace(kept=min(pages * PAGE_POSITIONS, self.budget - 2 * PAGE_POSITIONS))

    def evicted(self, position: int) -> int:
        """How many tokens after the kept ones the token at this position does not see."""
        stride = PAGE_POSITIONS if self.slides else (self.budget - self.kept) // 2
        return max((position - self.budget) // stride + 1, 0) * stride

    @property
    def always_seen(self) -> int:
        """The latest tokens that are in sight wherever the window stands."""
        return self.budget - self.kept - self.evicted(self.budget)

    def skipped(self, length: int) -> int:
        """How many of `length` tokens a sequence leaves out."""
        return 0 if self.slides else self.evicted(length - 1)

    def held_of(self, tokens: Sequence[int]) -> "array[int]":
        """The tokens that a sequence holds for these."""
        return array("i", tokens[: self.kept]) + array("i", tokens[self.kept + self.skipped(len(tokens)) :])

    def runs(self, start: int, end: int) -> Iterator[range]:
        """These positions, cut wherever the window moves."""
        while start < end:
            stop = min(end, self.budget + self.evicted(start))
            yield range(start, stop)
            start = stop

    def first_page(self, position: int) -> int:
        """After the kept ones, of those that a sliding window needs at this position."""
        return (self.kept + self.evicted(position)) // PAGE_POSITIONS

    def resumable(self, held: Collection[int], length: int) -> int:
        """The most tokens, up to `length`, that a sliding window can go on from with these pages."""
        while length > self.kept:
            needed = range(self.first_page(length), -(-length // PAGE_POSITIONS))
            if all(page in held for page in needed):
                break
            length = min(length - 1, (max((p for p in held if p < needed.stop), default=-1) + 1) * PAGE_POSITIONS)
            length = max(length // PAGE_POSITIONS * PAGE_POSITIONS, self.kept)
        return length

    def positions(self, rows: int) -> int:
        """The most that a sequence holds at once. One that revisits also holds two windows of its last prompt."""
        if not self.slides:
            return self.budget
        return self.budget * (3 if self.revisits else 1) + rows + 4 * PAGE_POSITIONS


def plan_window(program: Program, budget: int, revisits: bool, notify: Callable[[str], None]) -> Window:
    if program.context_length and budget > program.context_length:
        budget = program.context_length
        notify(f"--kv-budget is lowered to the {budget} tokens that the model was trained for")
    if budget < SHORTEST_BUDGET:
        raise UsageError(f"--kv-budget must be at least {SHORTEST_BUDGET}")
    slides = not program.fixed_states and all(state.ratio <= 1 for state in program.states)
    return Window(budget - budget % PAGE_POSITIONS, slides, revisits)
