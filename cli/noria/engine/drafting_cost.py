"""What a wider step costs, learned from the times of the steps themselves."""

import math
from bisect import bisect_left
from itertools import accumulate, pairwise

# Kernels work in tiles of rows, so a width just past one of these would cost nearly as much as the next.
_WIDTHS = (1, 2, 3, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192)
_BATCH = 16
_RUT, _HOPE = 4, 0.8
# Standard deviations of logarithms.
_SHARED_DOUBT, _OWN_DOUBT = 0.1, 0.1  # of the first guess at each rise
_PACE_DRIFT, _RISE_DRIFT = 0.02, 0.003  # in one step
_LEAST_NOISE = 0.02
_OUTLIER = 2.5  # in standard deviations
_LEAST_RISE = 0.005
_FORGETTING = 0.001  # in one step; so a width that once looked dear is tried again


def _first_guess(rows: int, has_experts: bool) -> float:
    """A dense step waits for memory until the arithmetic catches up. Routed rows bring more experts, at once."""
    return math.pow(rows, 0.6) if has_experts else math.hypot(1, (rows - 1) / 8) + 0.012 * (rows - 1)


class StepCost:
    """A Kalman filter over the logarithm of a step's time: the machine's pace, plus a rise from width to width.

    The pace drifts (neighbours, a cache that warms, a growing context), and must not be taken for the cost of the
    widths that happened to be in use at the time.
    """

    def __init__(self, most_rows: int, has_experts: bool) -> None:
        self.widths = [*(rows for rows in _WIDTHS if rows < most_rows), most_rows]
        guesses = [math.log(_first_guess(rows, has_experts)) for rows in self.widths]
        self._guessed_rises = [high - low for low, high in pairwise(guesses)]
        self._mean = [0.0, *self._guessed_rises]
        size = range(len(self._mean))
        self._covariance = [[bool(i and j) * (_SHARED_DOUBT**2 + (i == j) * _OWN_DOUBT**2) for j in size] for i in size]
        self._covariance[0][0] = math.inf
        self._noise = 0.1**2
        self._waiting: list[tuple[int, float]] = []
        self._last_rows = self._repeats = 0
        self.costs = list(map(math.exp, guesses))  # of each width, in single steps

    def hopeful_costs(self) -> list[float]:
        """After a run of equal wide steps the next width looks cheaper, or one bad time could rule it out for good."""
        if self._last_rows < 4 or self._repeats < _RUT:
            return self.costs
        wider = bisect_left(self.widths, self._last_rows) + 1
        return [cost * _HOPE if index == wider else cost for index, cost in enumerate(self.costs)]

    def record(self, rows: int, seconds: float) -> None:
        """A step leaves the processor's caches cold, so single ones, which say least, are worked in together."""
        self._waiting.append((rows, seconds))
        self._repeats = self._repeats + 1 if rows == self._last_rows else 1
        self._last_rows = rows
        if rows > 1 or len(self._waiting) == _BATCH:
            for step in self._waiting:
                self._update(*step)
            self._waiting.clear()
            self.costs = list(map(math.exp, accumulate(self._mean[1:], initial=0.0)))

    def _update(self, rows: int, seconds: float) -> None:
        mean, covariance = self._mean, self._covariance
        paid = bisect_left(self.widths, rows) + 1  # the pace, and the rises up to this width
        surprise = math.log(max(seconds, 1e-9)) - sum(mean[:paid])
        if covariance[0][0] == math.inf:
            mean[0], covariance[0][0] = surprise, 0.5**2  # a first step is often slow
            return
        leverage = [sum(row[:paid]) for row in covariance]
        variance = sum(leverage[:paid]) + self._noise
        bound = _OUTLIER * math.sqrt(variance)
        if abs(surprise) > bound:  # a stall or a new pace, which says little about widths
            surprise = math.copysign(bound, surprise)
            covariance[0][0] += 0.1**2
        for i, row in enumerate(covariance):
            gain = leverage[i] / variance
            mean[i] += gain * surprise
            row[:] = [value - gain * other for value, other in zip(row, leverage, strict=True)]
            row[i] += (_RISE_DRIFT if i else _PACE_DRIFT) ** 2
        self._noise = max(self._noise * (0.9 + 0.1 * surprise**2 / variance), _LEAST_NOISE**2)
        mean[1:] = [
            max(rise + _FORGETTING * (guess - rise), _LEAST_RISE)
            for rise, guess in zip(mean[1:], self._guessed_rises, strict=True)
        ]
