"""An index of every substring of a growing token sequence: a suffix automaton."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

_NONE = -1
_REFRESHED_SUFFIXES = 8  # keeps an append constant in time where a loop makes the chain of suffixes long


class Match(NamedTuple):
    """A substring that some token has followed, or the empty one."""

    state: int
    length: int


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

    def longest_match(self) -> Match:
        """The longest suffix that occurred before."""
        state = max(self._link[self._whole], 0)
        return Match(state, self._length[state])

    def extend(self, match: Match, token: int) -> Match:
        """The longest match once `token` follows this one, in the text as it is."""
        state, length = match
        while state and token not in self._edges[state]:
            state = self._link[state]
            length = self._length[state]
        if (state := self._edges[state].get(token, 0)) == self._whole:  # a copy that has caught up with the present
            return self.longest_match()
        return Match(state, length + 1 if state else 0)

    def first_end(self, match: Match) -> int:
        return self._first_end[match.state]

    def follower(self, match: Match) -> int | None:
        """The token that last came after the match, unless that is empty."""
        return self._follower[match.state] if match.state else None

    def followers(self, match: Match) -> int:
        """How many different tokens have come after the match."""
        return len(self._edges[match.state])

    def continuation(self) -> Iterator[int]:
        """The tokens to come, if the longest match goes on each time as it last did."""
        match = self.longest_match()
        while (token := self.follower(match)) is not None:
            yield token
            match = self.extend(match, token)
