"""The one loop that runs steps. Generation, scoring and benchmarks are jobs that it batches together."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from noria.engine.pages import PagedSequence
from noria.engine.runtime import Logits, Runtime, Span, Stats


def stats_since(runtime: Runtime, before: Stats) -> Stats:
    return Stats(**{name: value - getattr(before, name) for name, value in vars(runtime.stats()).items()})


class Job(ABC):
    """Work on one sequence, a span at a time."""

    def __init__(self, sequence: PagedSequence) -> None:
        self.sequence = sequence
        self.done = False

    @abstractmethod
    def next_span(self, max_rows: int, max_outputs: int) -> Span:
        """This job's share of the next step. Both limits are at least 1."""

    @abstractmethod
    def absorb(self, span: Span, logits: Logits, first_row: int, seconds: float) -> None:
        """Take a finished step, whose span is committed. Its outputs start at `logits[first_row]`."""


class Feed(Job):
    """Appends known tokens, at most `width` to a step, and asks for logits after each `width` of them."""

    def __init__(self, sequence: PagedSequence, tokens: Sequence[int], width: int) -> None:
        super().__init__(sequence)
        self.tokens, self.width, self.fed = tokens, width, 0
        self.positions_attended = 0
        self.done = not tokens

    def next_span(self, max_rows: int, max_outputs: int) -> Span:
        group_end = min(self.fed - self.fed % self.width + self.width, len(self.tokens))
        end = min(self.fed + max_rows, group_end)
        return self.sequence.prepare(self.tokens[self.fed : end], int(end == group_end))

    def absorb(self, span: Span, logits: Logits, first_row: int, seconds: float) -> None:
        self.fed += len(span.tokens)
        self.positions_attended += len(self.sequence.tokens)
        self.done = self.fed == len(self.tokens)


class Scheduler:
    """Fills each step from the waiting jobs, oldest first, within the runtime's limits."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.jobs: list[Job] = []
        self.rows_done = 0
        self.rows_in_flight = 0

    def step(self) -> None:
        settings = self.runtime.settings
        rows, outputs = settings.max_rows, settings.max_outputs
        spans: list[Span] = []
        for job in self.jobs[: settings.max_sequences]:
            if not rows or not outputs:
                break
            span = job.next_span(rows, outputs)
            spans.append(span)
            rows -= len(span.tokens)
            outputs -= span.outputs
        self.rows_in_flight = settings.max_rows - rows
        start = time.perf_counter()
        logits = self.runtime.step(spans)
        seconds = time.perf_counter() - start
        self.rows_done += self.rows_in_flight
        self.rows_in_flight = first_row = 0
        for job, span in zip(self.jobs, spans, strict=False):
            job.sequence.commit(span)
            job.absorb(span, logits, first_row, seconds)
            first_row += span.outputs
        self.jobs = [job for job in self.jobs if not job.done]

    def run(self, *jobs: Job) -> None:
        """Run the jobs to their end. A failure or a cancel drops them, and leaves their sequences valid."""
        self.jobs += [job for job in jobs if not job.done]
        try:
            while self.jobs:
                self.step()
        finally:
            self.jobs, self.rows_in_flight = [], 0

    def progress(self) -> int:
        """The rows computed so far, with a running step's finished share. For another thread to read."""
        done, total = self.runtime.control.progress
        return self.rows_done + (self.rows_in_flight * min(done, total) // total if total else 0)
