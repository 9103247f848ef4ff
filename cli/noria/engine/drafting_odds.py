"""What drafting has learned so far: how often guesses come true, and what a wider step costs."""

import math
from bisect import bisect_right

from noria.engine.drafting_index import Guess

# The shortest match of each class, with the chance that an uncontested guess of that class is right before any is seen.
_CLASSES = {1: 0.2, 2: 0.35, 3: 0.5, 4: 0.65, 6: 0.8, 10: 0.9, 20: 0.95}
_CLASS_STARTS = list(_CLASSES)
_CONTESTED_SHARE = 0.65
_PRIOR_WEIGHT = 8.0
_MEMORY = 0.98


class Acceptance:
    """Every generated token tests the guess made for it, drafted or not, so learning costs no rows."""

    def __init__(self) -> None:
        self._priors = [chance * share for chance in _CLASSES.values() for share in (1, _CONTESTED_SHARE)]
        self._right = [0.0] * len(self._priors)
        self._tried = [0.0] * len(self._priors)

    @staticmethod
    def _class_of(guess: Guess) -> int:
        return 2 * (bisect_right(_CLASS_STARTS, guess.matched) - 1) + guess.contested

    def chance(self, guess: Guess) -> float:
        index = self._class_of(guess)
        return (self._right[index] + _PRIOR_WEIGHT * self._priors[index]) / (self._tried[index] + _PRIOR_WEIGHT)

    def record(self, guess: Guess, token: int) -> None:
        index = self._class_of(guess)
        self._right[index] = self._right[index] * _MEMORY + (guess.token == token)
        self._tried[index] = self._tried[index] * _MEMORY + 1


class _FadingMean:
    """Old samples lose their weight as steps pass, so that a width that once looked dear is tried again."""

    HALF_LIFE = 150  # steps

    def __init__(self) -> None:
        self._sum = self._weight = 0.0
        self._step = 0

    def _kept(self, step: int) -> float:
        return math.pow(0.5, (step - self._step) / self.HALF_LIFE)

    def add(self, value: float, weight: float, step: int) -> None:
        kept = self._kept(step)
        self._sum, self._weight, self._step = self._sum * kept + value * weight, self._weight * kept + weight, step

    def estimate(self, prior: float, prior_weight: float, step: int) -> float:
        kept = self._kept(step)
        return (self._sum * kept + prior * prior_weight) / (self._weight * kept + prior_weight)


class StepCost:
    """The time of a step with drafts, in single steps. A ratio stays true when the whole machine slows down."""

    _ROW_PRIOR = 0.1

    def __init__(self) -> None:
        self.single_seconds = 0.0
        self._singles = self._step = 0
        self._per_row = _FadingMean()
        self._row_cost = self._ROW_PRIOR
        self._by_drafts: dict[int, _FadingMean] = {}

    def of(self, drafts: int) -> float:
        line = 1 + self._row_cost * drafts
        return mean.estimate(line, 1.5, self._step) if (mean := self._by_drafts.get(drafts)) else line

    def record(self, drafts: int, seconds: float) -> None:
        self._step += 1
        if not drafts:
            self._singles += 1
            seconds = min(seconds, 2 * self.single_seconds or seconds)  # a stall says little about the next step
            self.single_seconds += (seconds - self.single_seconds) / min(self._singles, 6)
        elif self.single_seconds:
            ratio = min(max(seconds / self.single_seconds, 0.9), drafts + 1.5)
            self._by_drafts.setdefault(drafts, _FadingMean()).add(ratio, 1, self._step)
            self._per_row.add((ratio - 1) / drafts, drafts, self._step)
        self._row_cost = max(self._per_row.estimate(self._ROW_PRIOR, 2, self._step), 0.005)
