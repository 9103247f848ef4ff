"""One reply as a job: prefill what is new, then sample. Checking a draft is the same step with more rows."""

import time
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from noria.engine.binding import ffi
from noria.engine.loading import Engine
from noria.engine.pages import PagedSequence
from noria.engine.program import LOOSE_ROWS
from noria.engine.runtime import NARROW_ROWS, Logits, Runtime, Span
from noria.engine.sampling import Sampler, SamplingOptions, TokenProbability, log_probabilities, top_logits
from noria.engine.scheduler import Job
from noria.errors import NoriaError, UsageError
from noria.text.reasoning import Piece
from noria.text.reply import Reply
from noria.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from noria.engine.drafting import Drafter
    from noria.engine.passes import PassComparison, SelfDrafter
    from noria.text.constraint import Constraint

FinishReason = Literal["eos", "stop", "length", "context", "cancelled"]


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampling: SamplingOptions
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many likeliest tokens to list; None records no probabilities at all
    # Given the tokens that the output needs, a shorter prompt that leaves them room, or None.
    shorten: Callable[[int], Sequence[int] | None] | None = None
    priority: int = 0
    constraint: "Constraint | None" = None
    shown: Collection[str] = ()  # control tokens that print their names


class PromptTooLong(NoriaError):
    def __init__(self, tokens: int | str, context: int) -> None:
        super().__init__(f"the prompt has {tokens} tokens, but the window holds {context} (-c sets it)")


def check_tokens(tokens: Sequence[int], n_logits: int) -> None:
    if max(tokens) >= n_logits:
        raise NoriaError(f"the tokenizer gave token {max(tokens)}, but the model has only {n_logits} tokens")


def check_prompt(prompt: Sequence[int], context: int, n_logits: int) -> None:
    if not prompt:
        raise NoriaError("the prompt is empty")
    if len(prompt) > context:
        raise PromptTooLong(len(prompt), context)
    check_tokens(prompt, n_logits)


class Generation(Job):
    """The prompt and the output together never outgrow the window. The output includes its end token."""

    def __init__(
        self,
        engine: Engine,
        sequence: PagedSequence,
        tokenizer: Tokenizer,
        request: Request,
        emit: Callable[[list[Piece]], None],
        drafter: "Drafter | None" = None,
    ) -> None:
        super().__init__(sequence)
        self._context, self._n_logits = engine.context, engine.runtime.program.n_logits
        self._window = engine.window
        check_prompt(request.prompt, self._context, self._n_logits)
        if request.constraint and request.ignore_eos:
            raise UsageError("a constrained reply has to end, so it cannot go with ignore-eos")
        self._started_at = self._first_token_at = self._last_token_at = time.perf_counter()
        self.request, self._emit, self._drafter = request, emit, drafter
        self._end_tokens = tokenizer.end_tokens
        self.sampler = Sampler(request.sampling, self._n_logits, self._end_tokens if request.ignore_eos else ())
        # A GPU rounds wider steps differently, so there a longer draft could change the output.
        self._longest_draft = NARROW_ROWS - 1 if engine.blueprint.plan.gpu_device else self._context
        if sequence.slots:  # a longer one could not be taken back
            self._longest_draft = min(self._longest_draft, LOOSE_ROWS)
        self._draft: list[int] = []
        self._use_early_passes(engine.runtime)
        self.reply = Reply(tokenizer, request.prompt, request.stops, request.shown)
        self.priority = request.priority
        self._constraint = request.constraint and request.constraint.fresh()
        self.output: list[int] = []
        self.probabilities: list[TokenProbability] = []
        self.finish_reason: FinishReason | None = None
        self.drafted = self.accepted = 0
        self._has_begun = False  # its time in a queue is no part of the prefill
        self.reused = self._start_from(request.prompt)
        self._check_limits()

    def _use_early_passes(self, runtime: Runtime) -> None:
        self._self_drafter: SelfDrafter | None = None
        self._comparison: PassComparison | None = None
        self._drafted_itself = False
        if runtime.program.passes > 1:
            from noria.engine import passes

            if self._drafter and self._drafter.options.draft_passes:
                self._self_drafter = passes.SelfDrafter(runtime, self.sequence, self.sampler, self._drafter.options)
            if runtime.program.compares_passes:
                self._comparison = passes.PassComparison(runtime, self.sequence)

    @property
    def pass_stats(self) -> dict[str, float]:
        """Empty unless the model makes two passes, and the reply got past its first token."""
        return self._comparison.stats if self._comparison else {}

    def _start_from(self, prompt: Sequence[int]) -> int:
        self._tokens = array("i", [*prompt, *self.output])
        if self._drafter:
            self._drafter.start(self._tokens)
        return self._follow_window()

    def _follow_window(self) -> int:
        """A window that cannot slide leaves tokens out, and has the rest computed again when it jumps."""
        self._skipped = self._window.skipped(len(self._tokens)) if self._window else 0
        self._held = self._window.held_of(self._tokens) if self._window and self._skipped else self._tokens
        return self.sequence.sync(self._held)

    @property
    def known(self) -> Sequence[int]:
        return self._held

    def reuse(self, count: int) -> None:
        if not self._has_begun:
            self._started_at = self._first_token_at = self._last_token_at = time.perf_counter()
        if not self.output:
            self.reused = min(self.reused + count, len(self.sequence.tokens))

    def _tokens_left(self) -> int:
        room, limit = self._context - len(self._tokens), self.request.max_tokens
        if self._window and not self._window.slides:
            room = min(room, self._window.budget + 1 - len(self._held))
        return room if limit is None else min(room, limit - len(self.output))

    def next_span(self, max_rows: int, max_outputs: int) -> Span:
        computed, self._has_begun = len(self.sequence.tokens), True
        pending = self._held[computed : computed + max_rows].tolist()
        self._draft, self._drafted_itself = [], False
        if computed + len(pending) < len(self._held):
            return self.sequence.prepare(pending, 0)
        if self._comparison and len(pending) == 1:
            self._comparison.before_step(self._tokens)
        if self._drafter and self.output and len(pending) == 1:
            limit = min(max_rows, max_outputs, self._tokens_left(), self._longest_draft + 1) - 1
            self._draft = self._drafter.propose(limit)
            if self._self_drafter and not self._draft:
                self._draft, self._drafted_itself = self._self_drafter.propose(self._tokens, limit), True
        return self.sequence.prepare(pending + self._draft, 1 + len(self._draft))

    def absorb(self, span: Span, logits: Logits, first_row: int, seconds: float | None) -> None:
        if not span.outputs:
            return
        draft, accepted_before = self._draft, self.accepted
        if self._comparison:
            self._comparison.after_step(logits[first_row])
        if self._drafter and self.output and seconds is not None and len(span.tokens) == span.outputs:
            self._drafter.observe(len(draft), seconds)
        self.drafted += len(draft)
        for row in range(span.outputs):
            token = self._take(logits[first_row + row])
            if row == len(draft) or token != draft[row]:
                break
            self.accepted += 1
            if self.done:
                break
        if self._self_drafter and self._drafted_itself:
            self._self_drafter.observe(len(draft), self.accepted - accepted_before, seconds)
        if draft:
            self.sequence.roll_back(len(self._held) - 1)
        self._last_token_at = time.perf_counter()
        if len(self.output) == 1:
            self._first_token_at = self._last_token_at
        if not self.done:
            self._check_limits()

    def _take(self, logits: Any) -> int:
        if self._constraint:
            allowed = self._constraint.mask(ffi.buffer(logits, 4 * self._n_logits))
            token = self.sampler.sample(ffi.from_buffer("float[]", allowed), self._tokens)
            self._constraint.take(token)
        else:
            token = self.sampler.sample(logits, self._tokens)
        if self.request.logprobs is not None:
            self.probabilities.append(log_probabilities(logits, self._n_logits, token, self.request.logprobs))
        if self._drafter:
            count = self._drafter.runners_up
            self._drafter.take(token, top_logits(logits, self._n_logits, count) if count else ())
        self._tokens.append(token)
        if self._skipped:
            self._held.append(token)
        self.output.append(token)
        if token in self._end_tokens:
            self.finish("eos")
            return token
        self._emit(self.reply.push(token))
        if self.reply.stopped:
            self.finish("stop")
        return token

    def _check_limits(self) -> None:
        if len(self.output) == self.request.max_tokens:
            self.finish("length")
        elif len(self._tokens) == self._context:
            if self.request.shorten and (prompt := self.request.shorten(len(self.output) + 1)):
                self._start_from(prompt)
            else:
                self.finish("context")
        elif self._window and self._window.skipped(len(self._tokens)) != self._skipped:
            self._follow_window()

    def finish(self, reason: FinishReason) -> None:
        if not self.done:
            self.done, self.finish_reason = True, reason
            self._emit(self.reply.finish())

    @property
    def evicted(self) -> int:
        """How many tokens the model did not see when it chose the last one."""
        return self._window.evicted(len(self._tokens) - 1 - bool(self.output)) if self._window else 0

    @property
    def prefill_seconds(self) -> float:
        return self._first_token_at - self._started_at

    @property
    def prefill_rate(self) -> float:
        """Computed prompt tokens a second, up to the first output token."""
        computed = len(self.request.prompt) - (self._window.skipped(len(self.request.prompt)) if self._window else 0)
        return (computed - self.reused) / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def decode_rate(self) -> float:
        """Tokens a second after the first, which the prefill gave."""
        seconds = self._last_token_at - self._first_token_at
        return (len(self.output) - 1) / seconds if seconds else 0.0
