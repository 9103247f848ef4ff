"""One sequence on a loaded model, and how its replies are shown. One-shot prompts and chat both use it."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noria.commands.console import DIM, Bar, Console
from noria.commands.highlight import Highlighter
from noria.commands.interrupts import cancel_on_interrupt
from noria.commands.opening import show_notices
from noria.commands.reports import profile_table, reply_fields, speed_line, streaming_summary
from noria.commands.run_options import LengthOptions
from noria.engine.conversation import Prompter
from noria.engine.generation import Generation, Request
from noria.engine.loading import Engine
from noria.engine.pages import PagedSequence, common_prefix
from noria.engine.runtime import Stats
from noria.engine.sampling import SamplingOptions
from noria.engine.scheduler import Feed, stats_since
from noria.errors import Cancelled
from noria.text.reasoning import Kind, Piece

if TYPE_CHECKING:
    from noria.engine.drafting import Drafter, LookupOptions
    from noria.engine.snapshots import Snapshots
    from noria.text.constraint import Constraint, Guide

REPLY_ROOM = 512  # tokens that are free when a reply starts, in all but small windows


@dataclass
class Session:
    engine: Engine
    prompter: Prompter
    console: Console
    sampling: SamplingOptions
    length: LengthOptions
    lookup: "LookupOptions | None"
    schema: Mapping[str, Any] | None
    prompt_cache: str | None
    writes_cache: bool
    as_json: bool
    logprobs: int | None
    streams: bool
    keep: int | None = None
    sequence: PagedSequence = field(init=False)

    def __post_init__(self) -> None:
        self.sequence = self.engine.new_sequence()
        self._drafter: Drafter | None = None
        if self.lookup:
            from noria.engine import drafting

            self._drafter = drafting.Drafter(
                self.lookup, self.console.notice, bool(self.engine.runtime.program.experts_ops)
            )
        self._cached_tokens: list[int] | None = None  # what the prompt cache holds, once it has been read
        self._last_prompt: Sequence[int] = ()
        self._restore_seconds = 0.0
        self._told_of_eviction = False

    def keep_head(self, system: str | None) -> None:
        """Have a rolling window keep what was asked for, or else the system prompt."""
        if not self.engine.window:
            return
        count = self.prompter.head_length(system) if self.keep is None else self.keep
        self.engine.keep(count, self.sequence)
        if (kept := self.engine.window.kept) < count:
            self.console.notice(f"--kv-budget keeps only {kept} of the system prompt's {count} tokens")

    @property
    def max_tokens(self) -> int | None:
        return self.length.max_tokens

    @property
    def reply_room(self) -> int:
        """The tokens that a prompt which can be shortened leaves free."""
        return max(min(self.max_tokens or REPLY_ROOM, REPLY_ROOM, self.engine.visible // 4), 1)

    def reply(
        self,
        prompt: Sequence[int],
        *,
        shorten: Callable[[int], Sequence[int] | None] | None = None,
        traced: int | None = None,
        attempt: int = 0,
        sources: list[dict[str, Any]] | None = None,
    ) -> Generation:
        """Generate and show a reply, until it ends or Ctrl-C cuts it short."""
        self._restore_seconds = 0.0
        if self.prompt_cache is not None and self._cached_tokens is None:
            self._cached_tokens = self.restore_state(Path(self.prompt_cache), self.engine.held_of(prompt))
        self._last_prompt = self.engine.held_of(prompt)
        request = Request(
            prompt,
            self.sampling.varied(attempt),  # a retry under a fixed seed would only repeat itself
            self.max_tokens,
            self.length.stop,
            self.length.ignore_eos,
            traced if self.logprobs is None else self.logprobs,
            shorten,
            constraint=self._constraint(prompt),
        )
        runtime = self.engine.runtime
        before, profile_before = runtime.stats(), runtime.profile()
        generation, after_prefill = self._generate(request)
        stats = stats_since(runtime, before)
        if self.as_json:
            self.console.print(json.dumps(self._result(generation, stats) | ({"sources": sources} if sources else {})))
        else:
            self.console.write("\n")
        self._summarize(generation, stats, stats_since(runtime, after_prefill))
        if runtime.settings.profile:
            self.console.report(profile_table(runtime.profile(), profile_before))
        return generation

    @cached_property
    def _guide(self) -> "Guide":
        from noria.text.constraint import Guide

        return Guide(self.prompter.tokenizer, self.engine.runtime.program.n_logits)

    def _constraint(self, prompt: Sequence[int]) -> "Constraint | None":
        if self.schema is None:
            return None
        from noria.text.constraint import Grammar

        grammar, template = Grammar(self._guide), self.prompter.template
        return grammar.compile(prompt, template.source if template else "", grammar.json(self.schema))

    def _prompt_bar(self, new_tokens: int) -> Bar:
        progress = self.engine.scheduler.progress
        first_row = progress()
        return self.console.bar("prompt", "tok", lambda: (progress() - first_row, new_tokens))

    def _generate(self, request: Request) -> tuple[Generation, Stats]:
        engine, scheduler, runtime = self.engine, self.engine.scheduler, self.engine.runtime
        highlighter = Highlighter()
        held: list[Piece] = []
        after_prefill: Stats | None = None
        bar = self._prompt_bar(len(self._last_prompt) - self.sequence.sync(self._last_prompt))

        def emit(pieces: list[Piece]) -> None:
            nonlocal after_prefill
            if after_prefill is None:
                after_prefill = runtime.stats()
                bar.close()
            if self.streams:
                self._show(pieces, highlighter)
            else:
                held.extend(pieces)

        with cancel_on_interrupt(runtime.control, patient=True), bar:
            generation = Generation(engine, self.sequence, self.prompter.tokenizer, request, emit, self._drafter)
            try:
                scheduler.run(generation)
            except (Cancelled, KeyboardInterrupt):
                generation.finish("cancelled")
        self._show(held, highlighter)
        return generation, after_prefill or runtime.stats()

    def _show(self, pieces: list[Piece], highlighter: Highlighter) -> None:
        for text, kind in () if self.as_json else pieces:
            if kind is Kind.ANSWER and self.console.out_is_terminal and self.prompter.template:
                for part, style in highlighter.push(text):
                    self.console.write(part, style)
            else:
                self.console.write(text, "" if kind is Kind.ANSWER else DIM)

    def _result(self, generation: Generation, stats: Stats) -> dict[str, Any]:
        result = reply_fields(generation, self.logprobs is not None)
        result["stats"] |= {
            "restore_seconds": self._restore_seconds,
            "evicted_tokens": generation.evicted,
            **vars(stats),
        }
        return result

    def _summarize(self, generation: Generation, stats: Stats, decode_stats: Stats) -> None:
        console = self.console
        show_notices(self.engine.runtime, console)
        if generation.finish_reason == "context":
            console.notice(f"the reply stopped because the context window of {self.engine.context} tokens is full")
        if generation.evicted and (window := self.engine.window) and not self._told_of_eviction:
            self._told_of_eviction = True
            console.notice(
                f"the text has outgrown --kv-budget: the model sees its first {window.kept} tokens "
                f"and at most the latest {window.budget - window.kept}"
            )
        console.status(speed_line(generation, looped=bool(self._drafter and self._drafter.looped)))
        console.detail(f"seed {generation.sampler.seed}, finish reason {generation.finish_reason}")
        for phase, counted in (("in all", stats), ("in decode", decode_stats)):
            if summary := streaming_summary(counted):
                console.detail(f"{summary} {phase}")

    @cached_property
    def snapshots(self) -> "Snapshots":
        from noria.engine.snapshots import Snapshots

        return Snapshots(self.engine, self.console)

    def restore_state(self, path: Path, prompt: Sequence[int] | None = None) -> list[int]:
        """Load the part of a saved state that `prompt` can use. Returns all the file's tokens, or none on a miss."""
        from noria.files.saved_state import StateMiss

        start = time.perf_counter()
        try:
            tokens = self.snapshots.restore(path, self.sequence, prompt)
        except FileNotFoundError:
            return []
        except (StateMiss, OSError) as miss:
            self.console.notice(f"not using {path}: {miss.strerror if isinstance(miss, OSError) else miss}")
            return []
        self._restore_seconds = time.perf_counter() - start
        self.console.detail(f"restored {len(self.sequence.tokens)} tokens in {self._restore_seconds:.3f} s")
        return tokens

    def erase_all_but(self, prompt: Sequence[int]) -> None:
        """Leave nothing that could be saved of the tokens that `prompt` does not share."""
        prompt = self.engine.held_of(prompt)
        self._last_prompt = self._last_prompt[: common_prefix(self._last_prompt, prompt)]
        self.sequence.roll_back(common_prefix(self.sequence.tokens, prompt))
        with cancel_on_interrupt(self.engine.runtime.control, patient=True):
            self.snapshots.wipe_past_the_end(self.sequence)

    def update_prompt_cache(self) -> None:
        """Write the prompt cache, unless it holds the last prompt already."""
        if self.prompt_cache is None or self._cached_tokens is None or not self.writes_cache:
            return
        from noria.files.saved_state import is_foreign

        path, scheduler = Path(self.prompt_cache), self.engine.scheduler
        if common_prefix(self._cached_tokens, self._last_prompt) == len(self._last_prompt) or is_foreign(path):
            return
        if self.max_tokens == 0:  # no reply needed the prompt, so the cache is what it was given for
            rest = self._last_prompt[self.sequence.sync(self._last_prompt) :]
            with cancel_on_interrupt(self.engine.runtime.control), self._prompt_bar(len(rest)):
                scheduler.run(Feed(self.sequence, rest, len(rest)))
        if common_prefix(self._cached_tokens, self.sequence.tokens) < len(self.sequence.tokens):
            self.snapshots.save(path, self.sequence)
