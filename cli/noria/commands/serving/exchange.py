"""One request for completions, from its body to its last byte or its client's leaving."""

import asyncio
import json
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from noria.commands.console import Console
from noria.commands.reports import speed_line
from noria.commands.serving.asks import BadRequest, read_ask, read_object
from noria.commands.serving.completions import ChatCompletion, Completion, Json, TextCompletion
from noria.commands.serving.gate import Refusal, json_response
from noria.commands.serving.intake import Intake, Order
from noria.engine.generation import PromptTooLong
from noria.engine.service import Listener, Progress
from noria.errors import NoriaError

BODY_SECONDS = 60
HEARTBEAT_SECONDS = 15  # of a stream that has nothing to say yet, so that no client or proxy gives up on it
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


@dataclass
class Desk:
    """What all exchanges share."""

    intake: Intake
    console: Console
    model: str
    max_body: int
    seats: int  # replies that may run or wait
    taken: int = 0
    reader: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))


def _stopping() -> Refusal:
    return Refusal(503, "the server is stopping", "server_stopping")


def _events(chunks: list[Json]) -> bytes:
    return "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks).encode()


class Exchange:
    def __init__(self, desk: Desk, is_chat: bool) -> None:
        self._desk, self._is_chat, self._service = desk, is_chat, desk.intake.service
        self._news: asyncio.Queue[list[Progress]] = asyncio.Queue()  # an empty list is a heartbeat
        self._seats = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._take_seats(1)
            order = await self._read(Request(scope, receive))
            self._take_seats(len(order.replies) - 1)
            await self._answer(order, scope, receive, send)
        except Refusal as refusal:
            await refusal.response(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._desk.taken -= self._seats

    def _take_seats(self, count: int) -> None:
        desk = self._desk
        if self._seats + count > desk.seats:
            raise Refusal(400, f"n: the server holds {desk.seats} replies at most (--max-queue)", field="n")
        if desk.taken + count > desk.seats:
            raise Refusal(429, f"the queue is full, at {desk.seats} replies; try again later", "queue_full")
        desk.taken += count
        self._seats += count

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        self._check_size(int(request.headers.get("content-length", 0)))
        async for part in request.stream():
            body += part
            self._check_size(len(body))
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._desk.max_body):
            raise Refusal(413, f"the body is larger than the limit of {limit} bytes (--max-body)", "body_too_large")

    async def _read(self, request: Request) -> Order:
        loop = asyncio.get_running_loop()

        def listener(news: list[Progress]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._news.put_nowait, news)

        try:
            body = await asyncio.wait_for(self._body(request), BODY_SECONDS)
            return await loop.run_in_executor(self._desk.reader, self._order, body, listener)
        except asyncio.TimeoutError:
            raise Refusal(408, f"the body did not arrive within {BODY_SECONDS} s") from None
        except PromptTooLong as problem:
            raise Refusal(400, str(problem), "context_length_exceeded", self._input_field) from None
        except NoriaError as problem:
            raise Refusal(400, str(problem), field=problem.field if isinstance(problem, BadRequest) else None) from None

    @property
    def _input_field(self) -> str:
        return "messages" if self._is_chat else "prompt"

    def _order(self, body: bytes, listener: Listener) -> Order:
        ask = read_ask(read_object(body))
        if getattr(ask, self._input_field) is None:
            raise BadRequest(self._input_field, "field required")
        if ask.echo and (self._is_chat or (ask.logprobs is not None and ask.logprobs is not False)):
            raise BadRequest("echo", "it works for text completions only, and without `logprobs`")
        return self._desk.intake.take(ask, listener, raw=not self._is_chat, streams=ask.stream)

    async def _answer(self, order: Order, scope: Scope, receive: Receive, send: Send) -> None:
        kind = ChatCompletion if self._is_chat else TextCompletion
        completion = kind(order, self._desk.model, self._service.tokenizer)
        self._service.submit(order.replies)
        watcher = asyncio.create_task(self._watch(order, receive))
        try:
            if self._service.stopping:
                raise _stopping()
            if order.ask.stream:
                await self._stream(completion, send)
            else:
                ends = [end async for news in self._progress(order) for end in news]
                await json_response(completion.whole(ends))(scope, receive, send)
        finally:
            watcher.cancel()
            self._service.cancel(order.replies)

    async def _watch(self, order: Order, receive: Receive) -> None:
        while True:
            try:
                if (await asyncio.wait_for(receive(), HEARTBEAT_SECONDS))["type"] == "http.disconnect":
                    self._service.cancel(order.replies)
                    return
            except asyncio.TimeoutError:
                self._news.put_nowait([])

    async def _progress(self, order: Order) -> AsyncIterator[list[Progress]]:
        unfinished = len(order.replies)
        while unfinished:
            news = await self._news.get()
            if news and (progress := news[-1]).is_last:
                unfinished -= 1
                if problem := progress.reply.problem:
                    self._desk.console.notice(f"a request failed: {problem}")
                    raise Refusal(500, str(problem))
                self._desk.console.status(speed_line(progress.reply, looped=False))
                if progress.reply.finish_reason == "cancelled":
                    raise _stopping() if self._service.stopping else ClientDisconnect
            yield news

    async def _stream(self, completion: Completion, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(_events(completion.first_chunks()))
        try:
            async for news in self._progress(completion.order):
                chunks = [chunk for progress in news for chunk in completion.chunks(progress)]
                await write(_events(chunks) if news else b": working\n\n")
            last = completion.last_chunks()
        except Refusal as refusal:
            last = [refusal.body]
        await write(_events(last) + b"data: [DONE]\n\n", more=False)
