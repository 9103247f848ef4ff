"""Uses for the early passes of a model that goes over its layers several times: drafts, and a measure of the rest.

Both run steps of their own, just before the step that computes the same positions in full and overwrites them.
"""

import time
from array import array
from collections import deque
from collections.abc import Generator
from contextlib import ExitStack, closing
from statistics import fmean, median
from typing import Any

from noria.engine.binding import ffi, lib
from noria.engine.drafting import LookupOptions
from noria.engine.pages import PagedSequence
from noria.engine.runtime import Runtime, Span
from noria.engine.sampling import Sampler

COMPARED_EVERY = 16  # tokens; each comparison costs half a step
_RETRY_STEPS = 32  # after so many of one kind, a step of the other kind shows whether things have changed
_MEMORY = 0.95
_TIMED_STEPS, _FIRST_TRIES = 7, 3  # medians, since a step now and then stalls


def _early_logits(
    runtime: Runtime, sequence: PagedSequence, tokens: "array[int]", passes: int
) -> Generator[Any, None, None]:
    """For each position from the sequence's end on. The caller appends to `tokens` whatever is to follow."""
    with ExitStack() as stack:
        trial = sequence.slots and stack.enter_context(sequence.slots.trial())
        position = len(sequence.tokens)
        skipped = len(tokens) - 1 - position  # by a window that cannot slide
        while position + skipped < len(tokens):
            sequence.reserve(position + 1 - len(sequence.tokens))
            span = Span(
                [tokens[position + skipped]],
                position,
                sequence.pages,
                1,
                trial.advance() if trial else (),
                sequence.window,
            )
            yield runtime.step([span], passes)[0]
            position += 1


class SelfDrafter:
    """Drafts with the first passes alone. It samples as the reply does, so the two draw the same random numbers."""

    def __init__(self, runtime: Runtime, sequence: PagedSequence, sampler: Sampler, options: LookupOptions) -> None:
        self._runtime, self._sequence, self._sampler = runtime, sequence, sampler
        self._passes = options.draft_passes or 1
        self._longest, self._is_adaptive = options.longest_draft, options.adaptive
        self._accepted, self._judged = 1.6, 2.0  # counts that fade, from a hopeful start
        self._costs: deque[float] = deque(maxlen=_TIMED_STEPS)  # of drafting and checking one token, in plain steps
        self._plain_seconds: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._drafting_seconds = 0.0
        self._plain_steps, self._drafting_steps = 0, 0
        self._is_alone = True

    def propose(self, tokens: "array[int]", limit: int) -> list[int]:
        """At most `limit` tokens to follow `tokens`, of which the sequence holds all but the last."""
        start, longer = time.perf_counter(), tokens[:]
        limit = min(limit, self._longest)
        if length := min(self._best_length(limit), limit) if self._is_adaptive else limit:
            with closing(_early_logits(self._runtime, self._sequence, longer, self._passes)) as rows:
                for _ in range(length):
                    longer.append(self._sampler.sample(next(rows), longer))
        self._drafting_seconds = time.perf_counter() - start
        return longer[len(tokens) :].tolist()

    def _best_length(self, limit: int) -> int:
        """The one with the most expected tokens for its time."""
        if not self._is_alone or len(self._plain_seconds) < _FIRST_TRIES or self._drafting_steps >= _RETRY_STEPS:
            return 0
        if len(self._costs) < _FIRST_TRIES or self._plain_steps >= _RETRY_STEPS:
            return 1
        cost, acceptance = median(self._costs), self._accepted / self._judged

        def rate(length: int) -> float:
            return sum(acceptance**n for n in range(length + 1)) / (1 + length * cost)

        return max(range(limit + 1), key=rate)

    def observe(self, drafted: int, accepted: int, seconds: float | None) -> None:
        """Take the outcome of the step after `propose`. `seconds` is None where other jobs shared it."""
        for index in range(min(accepted + 1, drafted)):
            self._accepted = self._accepted * _MEMORY + (index < accepted)
            self._judged = self._judged * _MEMORY + 1
        self._is_alone = seconds is not None
        if seconds is None:
            return
        if not drafted:
            self._plain_seconds.append(seconds)
            self._plain_steps, self._drafting_steps = self._plain_steps + 1, 0
        elif self._plain_seconds:
            plain = median(self._plain_seconds)
            self._costs.append((self._drafting_seconds + max(seconds - plain, 0)) / plain / drafted)
            self._plain_steps, self._drafting_steps = 0, self._drafting_steps + 1


class PassComparison:
    """How far the last pass moves the logits from the first, on a sample of a reply's tokens."""

    def __init__(self, runtime: Runtime, sequence: PagedSequence) -> None:
        self._runtime, self._sequence, self._width = runtime, sequence, runtime.program.n_logits
        self._first_pass, self._position = ffi.new("float[]", self._width), -COMPARED_EVERY
        self._is_waiting = False
        self._divergences: list[float] = []
        self._cosines: list[float] = []

    def before_step(self, tokens: "array[int]") -> None:
        """The sequence holds all of `tokens` but the last."""
        self._is_waiting = abs(len(tokens) - self._position) >= COMPARED_EVERY
        if self._is_waiting:
            with closing(_early_logits(self._runtime, self._sequence, tokens, 1)) as rows:
                ffi.memmove(self._first_pass, next(rows), 4 * self._width)
            self._position = len(tokens)

    def after_step(self, logits: Any) -> None:
        if self._is_waiting:
            result = lib.noria_compare_logits(self._first_pass, logits, self._width)
            self._divergences.append(result.divergence)
            self._cosines.append(result.cosine)
        self._is_waiting = False

    @property
    def stats(self) -> dict[str, float]:
        if not self._cosines:
            return {}
        return {
            "pass_kl": fmean(self._divergences),
            "pass_cosine": fmean(self._cosines),
            "pass_samples": len(self._cosines),
        }
