"""Guesses at the next tokens, each with its chance of being right."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from operator import mul
from typing import NamedTuple

from noria.engine.drafting_index import Match, SuffixIndex


class Source(Enum):
    MATCH = auto()  # what last followed the longest match
    COPY = auto()  # where a copy would go on after a small change
    HABIT = auto()  # what the model has favoured after this token, or after any


# Logistic weights for the clues in `Guesser._options`. They start from a fit to edits, answers and prose.
_FIRST_WEIGHTS = {
    Source.MATCH: (-1.2, 0.7, -0.2, -1.2, 1.4, 0.8, 0.5),
    Source.COPY: (-4.0, 3.9, 1.0, 2.6),
    Source.HABIT: (-2.5, 3.6, -4.0, -1.3),
}
_LEARNING_RATE = 0.02
_FAITH_RATE = 0.12
_COPY_LENGTH = 4  # a match this long is taken for a copy
_COPY_BEHIND, _COPY_AHEAD, _COPY_PATIENCE = 3, 10, 8  # tokens


class Option(NamedTuple):
    token: int
    source: Source
    clues: tuple[float, ...]


class Copy(NamedTuple):
    """A place in earlier text that the output follows, through replaced, added and dropped words."""

    position: int  # of the token that would come next
    length: int  # of its last unbroken run of _COPY_LENGTH or more
    run: int
    misses: int = 0  # since that run

    def after(self, token: int, text: "array[int]") -> "Copy | None":
        position, length, run, misses = self
        if position < len(text) and text[position] == token:
            run += 1
            return Copy(position + 1, run, run) if run >= _COPY_LENGTH else Copy(position + 1, length, run, misses)
        if misses == _COPY_PATIENCE:
            return None
        start = max(position - min(misses, _COPY_BEHIND), 0)
        if token in (nearby := text[start : position + _COPY_AHEAD]):
            return Copy(start + nearby.index(token) + 1, length, 1, misses + 1)
        return Copy(position + (not misses), length, 0, misses + 1)


class Habit:
    """The probability that the model has given each token in one context, summed over its visits."""

    def __init__(self) -> None:
        self.favourite: int | None = None
        self._mass: defaultdict[int, float] = defaultdict(float)
        self._visits = 0

    def add(self, likely: Sequence[tuple[int, float]]) -> None:
        self._visits += 1
        for token, probability in likely:
            self._mass[token] += probability
            if self.favourite is None or self._mass[token] > self._mass[self.favourite]:
                self.favourite = token

    def support(self, token: int) -> float:
        return math.sqrt(self._mass.get(token, 0) / (self._visits + 1))


class Place(NamedTuple):
    """The end of the text, or of the text and some guesses."""

    last: int
    match: Match
    copy: Copy | None
    faith: float  # the recent share of tokens that the match foretold


class Guesser:
    """Every generated token tests the guesses that were open for it, drafted or not, so learning costs no rows."""

    def __init__(self) -> None:
        self.index = SuffixIndex()
        self.long_shots = True  # whether habits and matches of one token are worth the time that they take
        self._weights = {source: list(weights) for source, weights in _FIRST_WEIGHTS.items()}
        self._habits: defaultdict[int, Habit] = defaultdict(Habit)
        self._overall = Habit()
        self._place = Place(0, self.index.longest_match(), None, 0.0)

    def start(self, prompt: "array[int]") -> None:
        if self.index.tokens != prompt[: len(self.index.tokens)]:
            self.index = SuffixIndex()
        for token in prompt[len(self.index.tokens) :]:
            self.index.append(token)
        self._place = Place(prompt[-1], self.index.longest_match(), None, 0.3)

    def take(self, token: int, likely: Sequence[tuple[int, float]]) -> None:
        """The next token of the output, and the model's likeliest ones there with their probabilities."""
        place = self._place
        for option in self._options(place):
            step = _LEARNING_RATE * ((option.token == token) - self._chance(option))
            weights = self._weights[option.source]
            weights[:] = [weight + step * clue for weight, clue in zip(weights, option.clues, strict=True)]
        if likely:
            self._habits[place.last].add(likely)
            self._overall.add(likely)
        copy, faith = self._follow(place, token)
        self.index.append(token)
        match = self.index.longest_match()
        if match.length >= _COPY_LENGTH and (copy is None or copy.run < match.length):
            copy = Copy(self.index.first_end(match), match.length, match.length)
        self._place = Place(token, match, copy, faith)

    def guesses(self) -> Iterator[tuple[int, float]]:
        """The tokens to come, each with its chance if those before it are right."""
        place = self._place
        while options := self._options(place):
            chance, token = max((self._chance(option), option.token) for option in options)
            yield token, chance
            place = self._after(place, token)

    def _after(self, place: Place, token: int) -> Place:
        return Place(token, self.index.extend(place.match, token), *self._follow(place, token))

    def _follow(self, place: Place, token: int) -> tuple[Copy | None, float]:
        foretold = self.index.follower(place.match) == token
        faith = place.faith + _FAITH_RATE * (foretold - place.faith)
        return place.copy and place.copy.after(token, self.index.tokens), faith

    def _chance(self, option: Option) -> float:
        return 0.5 + 0.5 * math.tanh(0.5 * sum(map(mul, self._weights[option.source], option.clues)))

    @property
    def has_guess(self) -> bool:
        return self._has_options(self._place)

    def _has_options(self, place: Place) -> bool:
        return self.long_shots or place.match.length > 1 or place.copy is not None

    def _options(self, place: Place) -> list[Option]:
        """Different tokens, each from the first source that names it."""
        last, match, copy, faith = place
        if not self._has_options(place):
            return []
        text, habit = self.index.tokens, self._habits.get(last, self._overall)
        matched = self.index.follower(match)
        copied = text[copy.position] if copy and copy.position < len(text) else None
        options: list[Option] = []
        clues: tuple[float, ...]
        if matched is not None:
            length, rivals = math.log(min(match.length, 64)), math.log(self.index.followers(match))
            clues = (1, length, match.length == 1, rivals, faith, matched == copied, habit.support(matched))
            options.append(Option(matched, Source.MATCH, clues))
        if copy and copied is not None and copied != matched:
            clues = (1, min(copy.run / _COPY_LENGTH, 1), not copy.run and copy.misses == 1, faith)
            options.append(Option(copied, Source.COPY, clues))
        if self.long_shots and (usual := habit.favourite) is not None and usual not in (matched, copied):
            clues = (1, habit.support(usual), self._overall.support(usual), math.log(1 + min(match.length, 16)))
            options.append(Option(usual, Source.HABIT, clues))
        return options
