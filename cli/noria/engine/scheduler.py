"""The one loop that runs steps. Generation, scoring and benchmarks are jobs that it batches together."""

import time
from abc import ABC, abstractmethod
from bisect import insort
from collections.abc import Sequence
from itertools import count
from typing import TYPE_CHECKING

from noria.engine.pages import PagedSequence, PoolFull, common_prefix, pages_for
from noria.engine.program import PAGE_POSITIONS
from noria.engine.runtime import NARROW_ROWS, Logits, Runtime, Span, Stats
from noria.errors import NoriaError

if TYPE_CHECKING:
    from noria.engine.prefixes import PrefixTree

# A paced step holds as much of the prompts as takes this long, which is how long it holds up everything else.
SECONDS_BESIDE_DECODE, SECONDS_ALONE = 0.5, 2.0
FEWEST_PACED_ROWS = 128  # fewer would make poor use of the weights
WORTH_A_WAIT = 16  # tokens that another job is about to compute


def stats_since(runtime: Runtime, before: Stats) -> Stats:
    return Stats(**{name: value - getattr(before, name) for name, value in vars(runtime.stats()).items()})


class Job(ABC):
    """Work on one sequence, a span at a time."""

    priority = 0  # higher goes first

    def __init__(self, sequence: PagedSequence) -> None:
        self.sequence = sequence
        self.done = False
        self.rank = (0, 0)  # its place in the scheduler's order

    @property
    def known(self) -> Sequence[int]:
        """The tokens that it needs computed next. A job that names them can resume from any prefix of them."""
        return ()

    @property
    def backlog(self) -> int:
        return len(self.known) - len(self.sequence.tokens)

    def reuse(self, count: int) -> None:  # noqa: B027
        """Take note that this many tokens came from the prefix tree."""

    def fail(self, problem: NoriaError) -> None:
        """Take a failure of this job alone. Raising ends the others too."""
        raise problem

    @abstractmethod
    def next_span(self, max_rows: int, max_outputs: int) -> Span:
        """This job's share of the next step. Both limits are at least 1."""

    @abstractmethod
    def absorb(self, span: Span, logits: Logits, first_row: int, seconds: float | None) -> None:
        """Take a finished step, whose span is committed. Its outputs start at `logits[first_row]`.

        `seconds` is the step's time, unless other jobs had a share in it.
        """


class Feed(Job):
    """Appends known tokens, at most `width` to a step, and asks for logits after each `width` of them."""

    def __init__(self, sequence: PagedSequence, tokens: Sequence[int], width: int) -> None:
        super().__init__(sequence)
        self.tokens, self.width, self.fed = tokens, width, 0
        self.lengths: list[int] = []  # of the sequence, after each step
        self.done = not tokens

    def next_span(self, max_rows: int, max_outputs: int) -> Span:
        group_end = min(self.fed - self.fed % self.width + self.width, len(self.tokens))
        end = min(self.fed + max_rows, group_end)
        return self.sequence.prepare(self.tokens[self.fed : end], int(end == group_end))

    def absorb(self, span: Span, logits: Logits, first_row: int, seconds: float | None) -> None:
        self.fed += len(span.tokens)
        self.lengths.append(len(self.sequence.tokens))
        self.done = self.fed == len(self.tokens)


def _rank(job: Job) -> tuple[int, int]:
    return job.rank


def _follows(job: Job, leader: Job) -> bool:
    end = max(len(job.sequence.tokens), len(leader.sequence.tokens)) + WORTH_A_WAIT
    return end < len(job.known) and job.known[:end] == leader.known[:end]


class Scheduler:
    """Admits jobs by priority and then age, and fills each step with their next tokens and chunks of their prompts.

    With a prefix tree, jobs start from what it holds, and their pages go to it when they end or are preempted.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.prefixes: PrefixTree | None = None
        self.paced = False
        self.running: list[Job] = []
        self.waiting: list[Job] = []
        self.in_flight: list[tuple[Job, Span]] = []
        self.rows_done = self.preemptions = 0
        self._arrivals = count()
        self._rows_a_second = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def submit(self, job: Job) -> None:
        if not job.done:
            job.rank = (-job.priority, next(self._arrivals))
            insort(self.waiting, job, key=_rank)

    def drop(self, job: Job) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
        elif job in self.running:
            self.running.remove(job)
            if self.prefixes:
                self.prefixes.publish(job.sequence)
                job.sequence.roll_back(0)

    def run(self, *jobs: Job) -> None:
        """Run the jobs to their end. A failure or a cancel drops them, and leaves their sequences valid."""
        for job in jobs:
            self.submit(job)
        try:
            while self.busy:
                self.step()
        finally:
            for job in self.running + self.waiting:
                self.drop(job)

    def step(self) -> None:
        """If the step itself fails or is cancelled, no job has moved, and it can be tried again."""
        self._admit()
        self.in_flight = shares = self._fill_with_room()
        start = time.perf_counter()
        try:
            logits = self.runtime.step([span for _, span in shares])
        finally:
            self.in_flight = []
        seconds, rows = time.perf_counter() - start, sum(len(span.tokens) for _, span in shares)
        self.rows_done += rows
        if rows >= FEWEST_PACED_ROWS:
            self._rows_a_second = rows / seconds
        first_row = 0
        for job, span in shares:
            self._deliver(job, span, logits, first_row, seconds if len(shares) == 1 else None)
            first_row += span.outputs

    def _deliver(self, job: Job, span: Span, logits: Logits, first_row: int, seconds: float | None) -> None:
        sequence = job.sequence
        sequence.commit(span)
        try:
            job.absorb(span, logits, first_row, seconds)
        except NoriaError as problem:
            job.fail(problem)
        if job.done:
            self.drop(job)
        elif self.prefixes and len(span.tokens) > span.outputs:
            self.prefixes.publish(sequence)
        elif self.prefixes and len(sequence.tokens) // PAGE_POSITIONS > span.position // PAGE_POSITIONS:
            self.prefixes.publish(sequence, whole_pages=True)

    def _admit(self) -> None:
        while self.waiting:
            job = self.waiting[0]
            if not self.running or (len(self.running) < self.runtime.settings.max_sequences and self._has_room(job)):
                insort(self.running, self.waiting.pop(0), key=_rank)
                self._reuse(job)
            elif self.running[-1].priority < job.priority:
                self._preempt()
            else:
                return

    def _has_room(self, newcomer: Job) -> bool:
        """For every known token and the next page of each job, or the newcomer would soon be preempted again."""
        held = {page for job in self.running for page in job.sequence.pages}
        wanted = sum(pages_for(len(job.known)) + 1 - len(job.sequence.pages) for job in (*self.running, newcomer))
        shared = held.intersection(self.prefixes.whole_pages_of(newcomer.known)) if self.prefixes else ()
        return len(held) + wanted - len(shared) <= newcomer.sequence.pool.capacity

    def _preempt(self) -> None:
        """The newest job of the lowest priority gives up its pages, and waits again."""
        self.drop(job := self.running[-1])
        job.sequence.roll_back(0)
        insort(self.waiting, job, key=_rank)
        self.preemptions += 1

    def _reuse(self, job: Job) -> None:
        if self.prefixes and job.backlog > 1:
            before = len(job.sequence.tokens)
            self.prefixes.extend(job.sequence, job.known)
            job.reuse(len(job.sequence.tokens) - before)

    def _fill_with_room(self) -> list[tuple[Job, Span]]:
        while True:
            try:
                return self._fill()
            except PoolFull:
                if len(self.running) == 1 or not self.running[-1].known:
                    raise
                self._preempt()

    def _fill(self) -> list[tuple[Job, Span]]:
        rows, outputs = self.runtime.settings.max_rows, self.runtime.settings.max_outputs
        for job in self.running:
            self._reuse(job)
        decoding = [job for job in self.running if job.backlog <= 1]
        shares: list[tuple[Job, Span]] = []
        # Drafts ride free only while a step waits for memory; past that they would take from the other jobs.
        draft_rows = rows if len(self.running) == 1 else max(NARROW_ROWS - len(decoding), 0)
        for job in decoding:
            if not rows or not outputs:
                return shares
            shares.append((job, span := job.next_span(min(rows, 1 + draft_rows), outputs)))
            draft_rows -= len(span.tokens) - 1
            rows, outputs = rows - len(span.tokens), outputs - span.outputs
        if len(decoding) < len(self.running):
            if self.paced:
                seconds = SECONDS_BESIDE_DECODE if decoding else SECONDS_ALONE
                rows = min(rows, max(int(self._rows_a_second * seconds), FEWEST_PACED_ROWS))
            shares += self._share_prompts([job for job in self.running if job not in decoding], rows, outputs)
        return shares

    def _share_prompts(self, jobs: list[Job], rows: int, outputs: int) -> list[tuple[Job, Span]]:
        """The first job is sure of half the rows. The rest go to short prompts first, so none waits for a long one."""
        first, *others = self._leaders(jobs)
        left_to_others = min(sum(job.backlog for job in others if job.priority == first.priority), rows // 2)
        shares = []
        for job in (first, *sorted(others, key=lambda job: (-job.priority, job.backlog))):
            if not rows or not outputs:
                break
            shares.append((job, span := job.next_span(rows - left_to_others if job is first else rows, outputs)))
            rows, outputs = rows - len(span.tokens), outputs - span.outputs
        return shares

    def _leaders(self, jobs: list[Job]) -> list[Job]:
        """Without the jobs that had better wait a step, and then take their next tokens from the tree."""
        leaders: list[Job] = []
        for job in jobs:
            leader = next((leader for leader in leaders if _follows(job, leader)), None) if self.prefixes else None
            if not leader:
                leaders.append(job)
            elif leader.sequence.slots:
                leader.sequence.slots.want_checkpoint(common_prefix(leader.known, job.known[:-1]))
        return leaders

    def progress(self) -> int:
        """The rows computed so far, with a running step's finished share. For another thread to read."""
        done, total = self.runtime.control.progress
        rows = sum(len(span.tokens) for _, span in self.in_flight)
        return self.rows_done + (rows * min(done, total) // total if total else 0)
