"""An index of every substring of a growing token sequence: a suffix automaton."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

_NONE = -1
_REFRESHED_SUFFIXES = 8  # keeps an append constant in time where a loop makes the chain of suffixes long


class Guess(NamedTuple):
    token: int
    matched: int  # tokens of context that it followed before
    contested: bool  # other tokens have followed that context too


class SuffixIndex:
    """A state stands for the substrings that end at the same places. An append takes constant time on average."""

    def __init__(self) -> None:
        self.tokens = array("i")
        self._edges: list[dict[int, int]] = [{}]
        self._length = array("i", [0])  # of the state's longest substring
        self._link = array("i", [_NONE])  # the state of its longest suffix that ends at more places
        self._first_end = array("i", [0])
        self._follower = array("i", [_NONE])  # the token that last came after it
        self._whole = 0

    def _add_state(self, length: int, link: int, first_end: int, follower: int, edges: dict[int, int]) -> int:
        self._edges.append(edges)
        self._length.append(length)
        self._link.append(link)
        self._first_end.append(first_end)
        self._follower.append(follower)
        return len(self._edges) - 1

    def append(self, token: int) -> None:
        edges, length, link = self._edges, self._length, self._link
        self.tokens.append(token)
        state = self._whole
        for _ in range(_REFRESHED_SUFFIXES):
            if state == _NONE:
                break
            self._follower[state], state = token, link[state]

        state = self._whole
        self._whole = whole = self._add_state(len(self.tokens), 0, len(self.tokens), _NONE, {})
        while state != _NONE and token not in edges[state]:
            edges[state][token], state = whole, link[state]
        if state == _NONE:
            return
        target = link[whole] = edges[state][token]
        if length[target] == length[state] + 1:
            return
        # Only the target's shorter substrings end here too, so they get a state of their own.
        link[whole] = link[target] = split = self._add_state(
            length[state] + 1, link[target], self._first_end[target], self._follower[target], edges[target].copy()
        )
        while state != _NONE and edges[state].get(token) == target:
            edges[state][token], state = split, link[state]

    def longest_match(self) -> tuple[int, int]:
        """The length of the longest suffix that occurred before, and where that first occurrence ends."""
        state = max(self._link[self._whole], 0)
        return self._length[state], self._first_end[state]

    def guesses(self) -> Iterator[Guess]:
        """The tokens to come, if the longest match goes on each time as it last did."""
        state = max(self._link[self._whole], 0)
        matched = self._length[state]
        while state:
            if state == self._whole:  # the copy has caught up with the present, so it repeats
                state = self._link[state]
                matched = self._length[state]
                continue
            token = self._follower[state]
            yield Guess(token, matched, len(self._edges[state]) > 1)
            state, matched = self._edges[state][token], matched + 1
