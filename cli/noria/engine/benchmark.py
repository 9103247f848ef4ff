"""llama-bench's two tests, on random tokens: a prompt in one go, and one token a step."""

import random
import time
from dataclasses import dataclass
from itertools import pairwise

from noria.engine.pages import PagedSequence
from noria.engine.program import PAGE_POSITIONS, Attention
from noria.engine.runtime import Stats
from noria.engine.scheduler import Feed, Scheduler, stats_since


@dataclass(frozen=True)
class Trial:
    """One of `n_prompt` and `n_gen` is 0. `n_depth` tokens are in the context beforehand."""

    n_prompt: int
    n_gen: int
    n_depth: int

    @property
    def n_tokens(self) -> int:
        return self.n_prompt + self.n_gen

    def __str__(self) -> str:
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        return f"{name} @ d{self.n_depth}" if self.n_depth else name


@dataclass
class Measurement:
    stats: Stats
    seconds: list[float]
    state_bytes: int

    @property
    def gigabytes_per_second(self) -> float:
        """Weights and state, each counted once for a step that reads them."""
        return (self.stats.weight_bytes + self.state_bytes) / sum(self.seconds) / 1e9


class Benchmark:
    def __init__(self, scheduler: Scheduler, sequence: PagedSequence) -> None:
        self.scheduler, self.sequence, self.runtime = scheduler, sequence, scheduler.runtime
        self._random = random.Random(0)

    def _feed(self, count: int, width: int) -> Feed:
        return Feed(self.sequence, self._random.choices(range(self.runtime.program.n_logits), k=count), width)

    def _return_to(self, depth: int) -> None:
        self.sequence.roll_back(depth)
        missing = depth - len(self.sequence.tokens)
        self.scheduler.run(self._feed(missing, missing))

    def prepare(self, trial: Trial, warm_up: bool) -> None:
        """Fill the context to the trial's depth. The warm-up is llama-bench's: the prompt, or one token."""
        self._return_to(trial.n_depth)
        if warm_up:
            self.scheduler.run(self._feed(trial.n_prompt or 1, trial.n_prompt or 1))

    def _state_bytes(self, step: tuple[int, int]) -> int:
        """What a step reads as it takes the sequence from one length to another. Ranks are counted together."""
        before, after = step
        program = self.runtime.program
        windows = {op.state: op.window for op in program.ops if isinstance(op, Attention) and op.window}
        unseen = sum(state.page_bytes * max(before + 1 - window, 0) for state, window in windows.items())
        return (
            self.runtime.page_bytes
            * (after * program.page_bytes - unseen)
            // max(program.page_bytes * PAGE_POSITIONS, 1)
        )

    def measure(self, trial: Trial, repetitions: int) -> Measurement:
        before, seconds, state_bytes = self.runtime.stats(), [], 0
        for _ in range(repetitions):
            self._return_to(trial.n_depth)
            feed = self._feed(trial.n_tokens, trial.n_prompt or 1)
            start = time.perf_counter()
            self.scheduler.run(feed)
            seconds.append(time.perf_counter() - start)
            state_bytes += sum(map(self._state_bytes, pairwise([trial.n_depth, *feed.lengths])))
        return Measurement(stats_since(self.runtime, before), seconds, state_bytes)
