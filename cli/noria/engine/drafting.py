"""Prompt lookup: guess the next tokens from earlier text, for one wider step to check.

A draft decides only how many rows a step has. Every token is still sampled from its own logits.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from noria.engine.drafting_cost import StepCost
from noria.engine.drafting_guesses import Guesser

_LEAST_GAIN = 1.01  # below this, a draft's expected gain is within the error of the estimates
# A plain step also shows whether a match goes on, so a doubtful draft gains less over waiting than its odds say.
_CAUTION = 0.8
_CHEAP_ROW = 0.15  # of a single step
_RUNNERS_UP = 8
_LONGEST_UNTIMED = 24  # steps; only a single one shows what drafts save
_GUARDED_LENGTH = 3


@dataclass(frozen=True)
class LookupOptions:
    k: int | None = None  # the longest draft: 31, or 7 if it is fixed
    ngram: int | None = None  # the shortest match to draft from: none, or 2 for fixed drafts
    min_history: int = 8  # tokens of prompt and output before the first draft
    adaptive: bool = True
    guard: bool = True
    guard_distinct: int = 2  # a draft of three or more needs this many different tokens
    guard_tail: int = 4  # a run of one token this long is not drafted further; 0 is off
    loop_warn: int = 64  # output that has cycled for this many tokens is a loop; 0 is off
    draft_passes: int | None = None  # where lookup has no draft, a looped model makes one in so many passes

    @property
    def longest_draft(self) -> int:
        return self.k or (31 if self.adaptive else 7)

    @property
    def shortest_match(self) -> int:
        return self.ngram or (0 if self.adaptive else 2)


class Drafter:
    """Call `start` for each reply and `take` for each of its tokens; `propose` before a step and `observe` after it.

    One drafter serves one sequence, and keeps what it has learned from reply to reply.
    """

    def __init__(self, options: LookupOptions, notify: Callable[[str], None], has_experts: bool = False) -> None:
        self.options, self._notify = options, notify
        self._guesser, self._cost = Guesser(), StepCost(options.longest_draft + 1, has_experts)
        self._guesser.long_shots = self._rows_are_cheap()
        self._prompt_length = self._steps_since_single = 0
        self.looped = False

    def start(self, prompt: "array[int]") -> None:
        self._guesser.start(prompt)
        self._prompt_length, self.looped = len(prompt), False

    @property
    def runners_up(self) -> int:
        """How many of a row's largest logits `take` can use."""
        return _RUNNERS_UP if self._guesser.long_shots else 0

    def take(self, token: int, best: Sequence[tuple[int, float]]) -> None:
        """The next token of the output, and the largest logits that it was chosen from, best first."""
        if not best:
            self._guesser.take(token, best)
            return
        weights = [math.exp(logit - best[0][1]) for _, logit in best]
        total = sum(weights)
        self._guesser.take(token, [(other, weight / total) for (other, _), weight in zip(best, weights, strict=True)])

    def propose(self, limit: int) -> list[int]:
        """At most `limit` tokens to follow the output so far."""
        options, index = self.options, self._guesser.index
        if options.adaptive and not self._guesser.has_guess:
            return []
        if self._in_loop() and options.guard:
            return []
        if len(index.tokens) < options.min_history or index.longest_match().length < options.shortest_match:
            return []
        limit = min(limit, options.longest_draft)
        draft = self._best_draft(limit) if options.adaptive else list(islice(index.continuation(), limit))
        return [] if draft and options.guard and self._is_degenerate(draft) else draft

    def observe(self, drafted: int, seconds: float) -> None:
        """Take the time of a decode step, with or without a draft."""
        self._cost.record(drafted + 1, seconds)
        self._steps_since_single = self._steps_since_single + 1 if drafted else 0
        if drafted:
            self._guesser.long_shots = self._rows_are_cheap()

    def _rows_are_cheap(self) -> bool:
        narrow = zip(self._cost.widths[1:4], self._cost.costs[1:], strict=False)
        return self.options.adaptive and any(cost < 1 + _CHEAP_ROW * (rows - 1) for rows, cost in narrow)

    def _best_draft(self, limit: int) -> list[int]:
        """The draft with the most expected tokens for its time."""
        if self._steps_since_single >= _LONGEST_UNTIMED:
            return []
        guesses = self._guesser.guesses()
        tokens: list[int] = []
        best_length, best_rate = 0, _LEAST_GAIN
        reach = expected = 1.0
        for rows, cost in zip(self._cost.widths, self._cost.hopeful_costs(), strict=True):
            missing = min(rows - 1, limit) - len(tokens)
            if expected + reach * missing <= best_rate * cost:  # even if every further guess were sure
                continue
            for token, chance in islice(guesses, missing):
                tokens.append(token)
                reach *= chance
                expected += reach
            wasted = 1 - expected / (len(tokens) + 1)
            if (rate := expected / (cost + _CAUTION * wasted * (cost - 1))) > best_rate:
                best_length, best_rate = len(tokens), rate
        return tokens[:best_length]

    def _is_degenerate(self, draft: list[int]) -> bool:
        tail, distinct = self.options.guard_tail, self.options.guard_distinct
        if tail and self._guesser.index.tokens[-tail:].count(draft[0]) == tail:
            return True
        return len(draft) >= _GUARDED_LENGTH and len(set(draft)) < min(distinct, len(draft))

    def _in_loop(self) -> bool:
        """Whether the output ends in at least three rounds of one cycle. The first time, say so."""
        index = self._guesser.index
        match = index.longest_match()
        period = len(index.tokens) - index.first_end(match)
        cycled = min(match.length + period, len(index.tokens) - self._prompt_length)
        if not self.options.loop_warn or cycled < max(self.options.loop_warn, 3 * period):
            return False
        if not self.looped:
            effect = "lookup pauses while it lasts" if self.options.guard else "its speed says nothing about lookup"
            self._notify(f"the output is stuck in a loop of length {period}; {effect} (try --repeat-penalty 1.1)")
        self.looped = True
        return True
