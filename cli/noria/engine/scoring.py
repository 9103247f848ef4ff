"""Perplexity: how well the model predicts a known text."""

import math
from collections.abc import Iterator, Sequence

from noria.engine.pages import PagedSequence
from noria.engine.runtime import Logits, Span
from noria.engine.sampling import log_probabilities
from noria.engine.scheduler import Job
from noria.engine.window import Window

SCORED_ROWS = 128  # of one step; each costs a row of logits


def windows(tokens: list[int], length: int, bos: int | None) -> Iterator[list[int]]:
    """Back to back, the last one shorter. `bos` replaces each one's first token, which is never scored."""
    for start in range(0, len(tokens) - 1, length):
        yield [tokens[start] if bos is None else bos, *tokens[start + 1 : start + length]]


def passages(tokens: list[int], window: Window | None) -> Iterator[tuple[list[int], int]]:
    """What to score so that each token is predicted from its window: some tokens, and how many of them are given."""
    if not window or window.slides:
        yield tokens, 1
        return
    for run in window.runs(0, len(tokens) - 1):
        skipped = window.evicted(run.start)
        seen = tokens[: min(window.kept, run.stop + 1)] + tokens[window.kept + skipped : run.stop + 1]
        yield seen, run.start + 1 - skipped


class Scoring(Job):
    """Sums the log-probabilities of every token after the first `given`."""

    def __init__(self, sequence: PagedSequence, tokens: Sequence[int], given: int = 1) -> None:
        super().__init__(sequence)
        sequence.roll_back(0)
        self.tokens, self._given = tokens, given
        self.logprobs: list[float] = []
        self.done = len(tokens) < 2

    def next_span(self, max_rows: int, max_outputs: int) -> Span:
        start = len(self.sequence.tokens)
        if start < self._given - 1:
            return self.sequence.prepare(self.tokens[start : min(start + max_rows, self._given - 1)], 0)
        end = min(start + min(max_rows, max_outputs), len(self.tokens) - 1)
        return self.sequence.prepare(self.tokens[start:end], end - start)

    def absorb(self, span: Span, logits: Logits, first_row: int, seconds: float | None) -> None:
        following = self.tokens[span.position + 1 : span.position + 1 + span.outputs]
        for row, token in enumerate(following, first_row):
            self.logprobs.append(log_probabilities(logits[row], logits.width, token).logprob)
        self.done = len(self.logprobs) == len(self.tokens) - self._given

    @property
    def total(self) -> float:
        return math.fsum(self.logprobs)
