"""Perplexity: how well the model predicts a known text."""

import math
from collections.abc import Iterator, Sequence

from noria.engine.pages import PagedSequence
from noria.engine.runtime import Logits, Span
from noria.engine.sampling import log_probabilities
from noria.engine.scheduler import Job

SCORED_ROWS = 128  # of one step; each costs a row of logits


def windows(tokens: list[int], length: int, bos: int | None) -> Iterator[list[int]]:
    """Back to back, the last one shorter. `bos` replaces each one's first token, which is never scored."""
    for start in range(0, len(tokens) - 1, length):
        yield [tokens[start] if bos is None else bos, *tokens[start + 1 : start + length]]


class Scoring(Job):
    """Sums the log-probabilities of every token after the first."""

    def __init__(self, sequence: PagedSequence, tokens: Sequence[int]) -> None:
        super().__init__(sequence)
        sequence.roll_back(0)
        self.tokens = tokens
        self.logprobs: list[float] = []
        self.done = len(tokens) < 2

    def next_span(self, max_rows: int, max_outputs: int) -> Span:
        start = len(self.logprobs)
        end = min(start + min(max_rows, max_outputs), len(self.tokens) - 1)
        return self.sequence.prepare(self.tokens[start:end], end - start)

    def absorb(self, span: Span, logits: Logits, first_row: int, seconds: float | None) -> None:
        following = self.tokens[span.position + 1 : span.position + 1 + span.outputs]
        for row, token in enumerate(following, first_row):
            self.logprobs.append(log_probabilities(logits[row], logits.width, token).logprob)
        self.done = len(self.logprobs) == len(self.tokens) - 1

    @property
    def total(self) -> float:
        return math.fsum(self.logprobs)
