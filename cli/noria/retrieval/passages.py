"""Picks the chunks that a question gets, and words them for the model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from noria.retrieval.chunks import SHORTEST, Chunk
from noria.retrieval.index import Place, TextIndex

# A hit's neighbour at each offset comes after (rank * pace + delay) hits. What follows matters more, as in code.
_TURNS = {0: (1, 0.0), 1: (2, 0.3), -1: (2, 0.6), 2: (4, 1.5), 3: (4, 3.5)}
_GUESSED_CHARACTERS = 3.3  # in a token
_ROUNDS_OF_GROWTH = 2


class Passage(NamedTuple):
    name: str
    first_line: int
    last_line: int
    text: str


def with_neighbours(hits: Sequence[Place]) -> list[Place]:
    """In the order in which they deserve room."""
    turns = (
        (rank * pace + delay, Place(hit.source, hit.number + offset))
        for rank, hit in enumerate(hits)
        for offset, (pace, delay) in _TURNS.items()
    )
    return list(dict.fromkeys(place for _, place in sorted(turns) if place.number >= 0))


def joined(chunks: Mapping[Place, Chunk], names: Mapping[str, str]) -> list[Passage]:
    """Runs of adjacent chunks, in the order of `names` and then of their lines."""
    order = {source: index for index, source in enumerate(names)}
    runs: list[tuple[str, list[Chunk]]] = []
    for place in sorted(chunks, key=lambda place: (order[place.source], place.number)):
        if Place(place.source, place.number - 1) not in chunks:
            runs.append((names[place.source], []))
        runs[-1][1].append(chunks[place])
    return [Passage(name, run[0].first_line, run[-1].last_line, "".join(c.text for c in run)) for name, run in runs]


def fitted(
    index: TextIndex,
    places: Iterable[Place],
    names: Mapping[str, str],
    count: Callable[[list[Passage]], int],
    room: int,
) -> list[Passage]:
    """As many of the first places as fit in `room` tokens. Counting is slow, so characters stand in between counts."""
    places, chunk_at = list(places), cache(index.chunk)
    characters, growth = room * _GUESSED_CHARACTERS, _ROUNDS_OF_GROWTH
    best: list[Passage] = []
    while True:
        chunks, used, is_all = dict[Place, Chunk](), 0, True
        for place in places:
            if chunk := chunk_at(place):
                if chunks and used + len(chunk.text) > characters:
                    is_all = False
                    break
                chunks[place], used = chunk, used + len(chunk.text)
        if not chunks:
            return []
        tokens = count(passages := joined(chunks, names))
        if tokens <= room:
            best = passages
            if is_all or not growth or (room - tokens) * used < SHORTEST * tokens:
                return best
        elif len(chunks) == 1 or (best and not growth):
            return best
        characters, growth = used * room / tokens, max(growth - 1, 0)
