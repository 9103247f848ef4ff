"""The HTTP server's routes, and the thread that it runs in beside the scheduler."""

import ipaddress
import socket
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from noria.commands.serving.exchange import Desk, Exchange
from noria.commands.serving.gate import OPEN_PATH, Gate, Refusal, json_response
from noria.errors import NoriaError

LAST_WRITES_SECONDS = 2


def bind(host: str, port: int) -> socket.socket:
    """It takes no connection until the server starts, so a client that polls is refused while the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as problem:
        raise _cannot_listen(host, port, problem) from None
    return listener


def _cannot_listen(host: str, port: int, problem: Exception) -> NoriaError:
    return NoriaError(f"cannot listen on {host!r}, port {port}: {getattr(problem, 'strerror', problem)}")


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def application(desk: Desk, keys: Collection[str], origins: Collection[str], loopback: bool) -> ASGIApp:
    service = desk.intake.service
    card = {"id": desk.model, "object": "model", "created": int(time.time()), "owned_by": "noria"}
    card["max_model_len"] = service.engine.context

    async def health(request: Request) -> Response:
        return json_response({"status": "ok", **(service.census() if request.scope["is_trusted"] else {})})

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        if request.path_params["name"] == desk.model:
            return json_response(card)
        return Refusal(404, f"the only model here is {desk.model!r}", "model_not_found").response

    async def chat(_: Request) -> Exchange:
        return Exchange(desk, is_chat=True)

    async def text(_: Request) -> Exchange:
        return Exchange(desk, is_chat=False)

    async def no_route(_: Request, problem: Exception) -> Response:
        assert isinstance(problem, HTTPException)
        hint = "the API is GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
        return Refusal(problem.status_code, f"{problem.detail}: {hint}").response

    routes = [
        Route(OPEN_PATH, health),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", text, methods=["POST"]),
    ]
    app = Gate(Starlette(routes=routes, exception_handlers={HTTPException: no_route}), keys, origins, loopback)
    return CORSMiddleware(app, origins, ["GET", "POST"], ["*"]) if origins else app


@contextmanager
def serving(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    try:
        listener.listen()
    except OSError as problem:  # another server took the port during the load
        host, port = listener.getsockname()[:2]
        raise _cannot_listen(host, port, problem) from None
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=LAST_WRITES_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(2 * LAST_WRITES_SECONDS)
