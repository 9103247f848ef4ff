"""Runs the scheduler for other threads, which hand in replies to generate and hear of their progress."""

import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from noria.engine.generation import Generation, Request
from noria.engine.loading import Engine
from noria.engine.prefixes import PrefixTree
from noria.errors import Cancelled, NoriaError
from noria.text.reasoning import Piece
from noria.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from noria.engine.drafting import Drafter

# Waking a listener takes a core from the step for up to a millisecond, so quick steps are reported together.
REPORT_SECONDS = 0.08


class Progress(NamedTuple):
    """What a step added to a reply. After the last one, the reply changes no more."""

    reply: "Served"
    pieces: list[Piece]
    n_tokens: int  # so far
    is_last: bool


Listener = Callable[[list[Progress]], None]


class Served(Generation):
    """`listener` is called on the scheduler's thread: at the end, and if `streams` as steps add tokens."""

    def __init__(
        self,
        service: "Service",
        request: Request,
        drafter: "Drafter | None",
        listener: Listener,
        streams: bool,
    ) -> None:
        self.problem: NoriaError | None = None
        self._listener, self._streams = listener, streams
        self._pieces: list[Piece] = []
        self._unreported: list[Progress] = []
        self._noted = 0  # tokens
        self._next_report = 0.0
        engine = service.engine
        super().__init__(engine, engine.new_sequence(), service.tokenizer, request, self._pieces.extend, drafter)

    def fail(self, problem: NoriaError) -> None:
        self.problem, self.done = problem, True

    def report(self, now: float) -> None:
        if self.done or (self._streams and len(self.output) > self._noted):
            self._noted = len(self.output)
            self._unreported.append(Progress(self, self._pieces.copy(), self._noted, self.done))
            self._pieces.clear()
        if self._unreported and (self.done or now >= self._next_report):
            self._listener(self._unreported)
            self._unreported, self._next_report = [], now + REPORT_SECONDS


class Service:
    """`run` belongs to the thread that loaded the engine. Any thread may call the rest."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, prefixes: PrefixTree) -> None:
        self.engine, self.tokenizer, self.prefixes = engine, tokenizer, prefixes
        self.stopping = False
        self._scheduler, self._control = engine.scheduler, engine.runtime.control
        self._scheduler.prefixes = prefixes
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._replies: list[Served] = []

    def submit(self, replies: list[Served]) -> None:
        def start() -> None:
            self._replies += replies
            for reply in replies:
                self._scheduler.submit(reply)

        self._orders.put(start)

    def cancel(self, replies: list[Served]) -> None:
        """A long step that is mostly theirs is cut short too, and done again without them."""
        if not (replies := [reply for reply in replies if not reply.done]):
            return

        self._orders.put(lambda: self._end(replies))
        shares = self._scheduler.in_flight
        theirs = sum(len(span.tokens) for job, span in shares if job in replies)
        if theirs and 2 * theirs >= sum(len(span.tokens) for _, span in shares):
            self._control.cancel()

    def stop(self) -> None:
        self.stopping = True
        self._control.cancel()
        self._orders.put(lambda: None)

    def census(self) -> dict[str, int]:
        scheduler, pool, cached = self._scheduler, self.engine.pool, self.prefixes.idle_pages
        return {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "preemptions": scheduler.preemptions,
            "pages": pool.capacity,
            "pages_in_use": pool.held - cached,
            "pages_cached": cached,
        }

    def run(self, after_step: Callable[[], None] = lambda: None) -> None:
        """Until `stop`, which cancels the replies that are left."""
        while True:
            self._control.resume()
            self._take_orders()
            if stopping := self.stopping:
                self._take_orders()  # all that came before the stop
                self._end(self._replies)
            now = time.monotonic()
            for reply in self._replies:
                reply.report(now)
            self._replies = [reply for reply in self._replies if not reply.done]
            if stopping:
                return
            if self._scheduler.busy:
                self._step()
                after_step()
            else:
                with self.engine.runtime.using_idle_time():
                    order = self._orders.get()
                order()

    def _take_orders(self) -> None:
        while not self._orders.empty():
            self._orders.get()()

    def _end(self, replies: list[Served]) -> None:
        for reply in replies:
            reply.finish("cancelled")
            self._scheduler.drop(reply)

    def _step(self) -> None:
        try:
            self._scheduler.step()
        except Cancelled:
            pass
        except NoriaError as problem:  # a failed read, say; later requests may fare better
            for job in list(self._scheduler.running):
                job.fail(problem)
                self._scheduler.drop(job)
