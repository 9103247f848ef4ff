"""Prompt lookup: guess the next tokens from earlier text, for one wider step to check.

A draft decides only how many rows a step has. Every token is still sampled from its own logits.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from noria.engine.drafting_index import SuffixIndex
from noria.engine.drafting_odds import Acceptance, StepCost
from noria.errors import UsageError

_LEAST_GAIN = 1.03  # below this, a draft's expected gain is within the error of the estimates
_GUARDED_LENGTH = 3


@dataclass(frozen=True)
class LookupOptions:
    k: int | None = None  # the longest draft: 31, or 7 if it is fixed
    ngram: int | None = None  # the shortest match to draft from: 1, or 2 for fixed drafts
    min_history: int = 8  # tokens of prompt and output before the first draft
    adaptive: bool = True
    guard: bool = True
    guard_distinct: int = 2  # a draft of three or more needs this many different tokens
    guard_tail: int = 4  # a run of one token this long is not drafted further; 0 is off
    loop_warn: int = 64  # output that has cycled for this many tokens is a loop; 0 is off

    def __post_init__(self) -> None:
        for flag, value, least in (
            ("k", self.k, 1),
            ("ngram", self.ngram, 1),
            ("min-hist", self.min_history, 0),
            ("guard-distinct", self.guard_distinct, 0),
            ("guard-tail", self.guard_tail, 0),
            ("loop-warn", self.loop_warn, 0),
        ):
            if value is not None and value < least:
                raise UsageError(f"--pld-{flag} must be at least {least}, not {value}")

    @property
    def longest_draft(self) -> int:
        return self.k or (31 if self.adaptive else 7)

    @property
    def shortest_match(self) -> int:
        return self.ngram or (1 if self.adaptive else 2)


class Drafter:
    """Call `start` for each reply, then `propose` before each decode step and `observe` after it.

    One drafter serves one sequence, and keeps what it has measured from reply to reply.
    """

    def __init__(self, options: LookupOptions, notify: Callable[[str], None]) -> None:
        self.options, self._notify = options, notify
        self._index = SuffixIndex()
        self._acceptance, self._cost = Acceptance(), StepCost()
        self._prompt_length = 0
        self.looped = False

    def start(self, prompt: "array[int]") -> None:
        if self._index.tokens != prompt[: len(self._index.tokens)]:
            self._index = SuffixIndex()
        for token in prompt[len(self._index.tokens) :]:
            self._index.append(token)
        self._prompt_length, self.looped = len(prompt), False

    def propose(self, history: "array[int]", limit: int) -> list[int]:
        """At most `limit` tokens to follow `history`, which is the prompt and the output so far."""
        options, index = self.options, self._index
        for token in history[len(index.tokens) :]:
            if guess := next(index.guesses(), None):
                self._acceptance.record(guess, token)
            index.append(token)
        if self._in_loop() and options.guard:
            return []
        if len(history) < options.min_history or index.longest_match()[0] < options.shortest_match:
            return []
        limit = max(min(limit, options.longest_draft), 0)
        draft = self._best_draft(limit) if options.adaptive else [g.token for g in islice(index.guesses(), limit)]
        return [] if draft and options.guard and self._is_degenerate(draft) else draft

    def observe(self, drafted: int, seconds: float) -> None:
        """Take the time of a decode step, with or without a draft."""
        self._cost.record(drafted, seconds)

    def _best_draft(self, limit: int) -> list[int]:
        """The draft with the most expected tokens for its time. A first plain step sets the unit of time."""
        if not self._cost.single_seconds:
            return []
        tokens: list[int] = []
        best_length, best_rate = 0, _LEAST_GAIN
        reach = expected = 1.0
        for guess in islice(self._index.guesses(), limit):
            reach *= self._acceptance.chance(guess)
            if reach < 0.03:
                break
            tokens.append(guess.token)
            expected += reach
            if (rate := expected / self._cost.of(len(tokens))) > best_rate:
                best_length, best_rate = len(tokens), rate
        return tokens[:best_length]

    def _is_degenerate(self, draft: list[int]) -> bool:
        tail, distinct = self.options.guard_tail, self.options.guard_distinct
        if tail and self._index.tokens[-tail:].count(draft[0]) == tail:
            return True
        return len(draft) >= _GUARDED_LENGTH and len(set(draft)) < min(distinct, len(draft))

    def _in_loop(self) -> bool:
        """Whether the output ends in at least three rounds of one cycle. The first time, say so."""
        matched, end = self._index.longest_match()
        period = len(self._index.tokens) - end
        cycled = min(matched + period, len(self._index.tokens) - self._prompt_length)
        if not self.options.loop_warn or not matched or cycled < max(self.options.loop_warn, 3 * period):
            return False
        if not self.looped:
            effect = "lookup pauses while it lasts" if self.options.guard else "its speed says nothing about lookup"
            self._notify(f"the output is stuck in a loop of length {period}; {effect} (try --repeat-penalty 1.1)")
        self.looped = True
        return True
