"""A sequence that lets go of the pages which its window has passed."""

from collections.abc import Iterable, Sequence

from noria.engine.pages import PagedSequence, PagePool, pages_for
from noria.engine.program import PAGE_POSITIONS
from noria.engine.window import Window

GONE = -1


class SlidingSequence(PagedSequence):
    """What a page holds depends on every earlier token. To go back past its window, the sequence starts over."""

    window: Window

    def __init__(self, pool: PagePool, window: Window) -> None:
        super().__init__(pool)
        self.window = window
        self.held: set[int] = set()  # places in `pages`
        self._anchor = range(0)  # the places that let it go back to the last prompt's new part

    def reserve(self, count: int) -> None:
        """Pages go only now, so that the last step can always be taken back."""
        passed = range(self.window.kept // PAGE_POSITIONS, self.window.first_page(len(self.tokens)))
        self._let_go([place for place in self.held if place in passed and place not in self._anchor])
        super().reserve(count)

    def take_page(self, place: int) -> int:
        """For any place past the last."""
        self.pages += [*[GONE] * (place - len(self.pages)), self.pool.take()]
        self.held.add(place)
        return self.pages[place]

    def places_in_use(self) -> list[int]:
        self.reserve(0)
        return sorted(place for place in self.held if place < pages_for(len(self.tokens)))

    def _let_go(self, places: Iterable[int]) -> None:
        for place in places:
            self.pool.give_back(self.pages[place])
            self.pages[place] = GONE
            self.held.remove(place)

    def roll_back(self, length: int) -> None:
        del self.tokens[self.window.resumable(self.held, min(length, len(self.tokens))) :]
        end = pages_for(len(self.tokens))
        self._let_go([place for place in self.held if place >= end])
        del self.pages[end:]

    def sync(self, prompt: Sequence[int]) -> int:
        reused = super().sync(prompt)
        if self.window.revisits and (pages_for(len(prompt)) != self._anchor.stop or reused < len(prompt) - 1):
            earliest = max(reused, len(prompt) - self.window.budget) - PAGE_POSITIONS
            self._anchor = range(self.window.first_page(earliest), pages_for(len(prompt)))
        return reused

    def change_window(self, window: Window) -> None:
        """The tokens that saw everything before them stay valid."""
        if window != self.window:
            whole = next(place for place in range(len(self.pages) + 1) if place not in self.held)
            self.roll_back(min(whole * PAGE_POSITIONS, self.window.budget - 1))
            self.window = window
