"""Feeds a batch's lines to the service, and writes their results in the same order."""

import json
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from noria.commands.console import Console
from noria.commands.interrupts import stop_on_signals
from noria.commands.opening import show_notices
from noria.commands.reports import counted, reply_fields, streaming_summary
from noria.commands.serving.asks import read_ask, read_object
from noria.commands.serving.intake import Intake, Order
from noria.commands.serving.lines import Lines
from noria.commands.serving.messages import api_message
from noria.engine.pages import pages_for
from noria.engine.service import Progress
from noria.errors import Cancelled, NoriaError

CACHED_TOKENS = 8192  # few lines share a prefix with one that is long done, so more would only take memory
ECHOED_FIELDS = ("id", "custom_id")


@dataclass
class _Line:
    head: dict[str, Any]  # its number and its own names for itself
    order: Order | None = None
    ends: list[Progress] = field(default_factory=list)
    result: str | None = None


class Runner:
    """One thread reads and prepares lines, a few ahead. Results are written by whichever thread completes them."""

    def __init__(self, intake: Intake, lines: Lines, console: Console, parallel: int) -> None:
        self._intake, self._service, self._lines, self._console = intake, intake.service, lines, console
        self._room = threading.Semaphore(2 * parallel)
        self._lock = threading.Lock()
        self._unwritten: deque[_Line] = deque()
        self._all_read = self._closed = self._interrupted = False
        self._crash: BaseException | None = None
        self._read = self._settled = self._failed = self._prompt_tokens = self._reused = self._generated = 0
        self._start = time.perf_counter()
        pool = self._service.engine.pool
        pool.ample = min(pool.capacity, pages_for(CACHED_TOKENS))

    def run(self) -> None:
        service = self._service
        bar = self._console.bar("answering", "line", lambda: (self._settled, self._lines.count or self._read))
        try:
            with stop_on_signals(service.stop) as signals, bar:
                threading.Thread(target=self._feed, daemon=True).start()
                service.run(lambda: show_notices(service.engine.runtime, self._console))
            self._interrupted = bool(signals)
        finally:
            self._write_the_rest()

    def conclude(self) -> None:
        seconds = time.perf_counter() - self._start
        prompts = f"prompts {counted(self._prompt_tokens, 'token')} ({self._reused} reused)"
        replies = f"replies {counted(self._generated, 'token')}, {self._generated / seconds:.1f} t/s"
        self._console.status(f"{counted(self._settled, 'line')} in {seconds:.1f} s | {prompts} | {replies}")
        if summary := streaming_summary(self._service.engine.runtime.stats()):
            self._console.detail(summary)
        if self._interrupted:
            raise Cancelled("cancelled")
        if self._crash:
            raise self._crash
        if self._failed:
            raise NoriaError(f"{self._failed} of {counted(self._settled, 'line')} failed; their results say why")

    def _feed(self) -> None:
        try:
            for number, text in self._lines:
                self._room.acquire()
                self._take(number, text)
        except BaseException as problem:
            self._crash = problem
        with self._lock:
            self._all_read = True
            if not self._unwritten or not isinstance(self._crash, NoriaError | OSError | None):
                self._service.stop()

    def _take(self, number: int, text: bytes) -> None:
        line = _Line({"line": number})
        with self._lock:
            self._unwritten.append(line)
            self._read += 1
        try:
            fields = read_object(text)
            line.head |= {name: fields[name] for name in ECHOED_FIELDS if name in fields}
            raw = fields.get("url") == "/v1/completions"
            if "url" in fields and isinstance(fields.get("body"), dict):  # a line for OpenAI's batch API
                fields = fields["body"]
            line.order = self._intake.take(read_ask(fields), lambda news: self._hear(line, *news), raw=raw)
        except NoriaError as problem:
            self._settle(line, {"error": str(problem)})
        else:
            self._service.submit(line.order.replies)

    def _hear(self, line: _Line, end: Progress) -> None:
        assert line.order
        line.ends.append(end)
        replies = line.order.replies
        if len(line.ends) < len(replies) or any(reply.finish_reason == "cancelled" for reply in replies):
            return
        if problem := next((reply.problem for reply in replies if reply.problem), None):
            self._settle(line, {"error": str(problem)})
            return
        self._prompt_tokens += sum(len(reply.request.prompt) for reply in replies)
        self._reused += sum(reply.reused for reply in replies)
        self._generated += sum(len(reply.output) for reply in replies)
        results = [_result(line.order, end) for end in sorted(line.ends, key=lambda end: replies.index(end.reply))]
        self._settle(line, results[0] if len(results) == 1 else {"choices": results})

    def _settle(self, line: _Line, result: dict[str, Any]) -> None:
        with self._lock:
            line.result, line.order, line.ends = json.dumps(line.head | result), None, []
            self._settled += 1
            self._failed += "error" in result
            while not self._closed and self._unwritten and (ready := self._unwritten[0].result):
                self._print(ready)
                self._unwritten.popleft()
            if self._all_read and not self._unwritten:
                self._service.stop()
        self._room.release()

    def _print(self, text: str) -> None:
        if self._console.out_is_terminal:
            self._console.erase_bar()
        self._console.print(text)

    def _write_the_rest(self) -> None:
        """Results that waited for an earlier line, which gets an error so that each keeps its place."""
        with self._lock:
            self._closed = True
            while self._unwritten and self._unwritten[-1].result is None:
                self._unwritten.pop()
            for line in self._unwritten:
                self._print(line.result or json.dumps(line.head | {"error": "interrupted"}))


def _result(order: Order, end: Progress) -> dict[str, Any]:
    result = reply_fields(end.reply, end.reply.request.logprobs is not None)
    if order.ask.messages:
        parts = order.parts()
        reasoning, content = parts.push(end.pieces)
        rest, calls = parts.finish()
        result["message"] = api_message(reasoning, content + rest, calls)
    return result
