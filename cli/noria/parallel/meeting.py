"""The meeting point, where every rank connects to rank 0. No model data goes this way.

On one host it is a Unix socket that admits only its own user. Between hosts it is a TCP port,
and both ends prove that they know the job's secret without sending it.
"""

import hmac
import json
import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from noria.errors import NoriaError
from noria.parallel.seat import Seat

LONGEST_LINE = 4096
GREETING_SECONDS = 5
RETRY_SECONDS = 0.01


def send(link: socket.socket, message: Any) -> None:
    link.sendall(json.dumps(message).encode() + b"\n")


def _receive(link: socket.socket) -> Any:
    """Byte by byte, since whatever follows the line is for another reader."""
    line = b""
    while not line.endswith(b"\n"):
        if not (byte := link.recv(1)) or len(line) > LONGEST_LINE:
            raise ConnectionError("the connection was closed")
        line += byte
    return json.loads(line)


def _proof(secret: str, role: str, challenge: str) -> str:
    return hmac.new(os.fsencode(secret), f"{role} {challenge}".encode(), "sha256").hexdigest()


def _is_same_user(link: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def _authenticate(link: socket.socket, secret: str, own_role: str, other_role: str) -> bool:
    if link.family == socket.AF_UNIX:
        return _is_same_user(link)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    send(link, challenge := os.urandom(16).hex())
    send(link, _proof(secret, own_role, _receive(link)))
    return hmac.compare_digest(_receive(link), _proof(secret, other_role, challenge))


def _unix_name(seat: Seat) -> str:
    return f"\0noria-{os.geteuid()}-{seat.room}"  # abstract, so no file is left behind


def _describe(seat: Seat) -> str:
    return f"port {seat.port} of {seat.address or 'this host'}"


def listen(seat: Seat) -> socket.socket:
    try:
        if seat.address is None:
            return socket.create_server(_unix_name(seat), family=socket.AF_UNIX)
        family, _, _, _, address = socket.getaddrinfo(seat.address, seat.port, type=socket.SOCK_STREAM)[0]
        # Debian resolves a host's own name to a loopback address, which the other hosts cannot reach.
        return socket.create_server(("", seat.port) if str(address[0]).startswith("127.") else address, family=family)
    except OSError as problem:
        reason = problem.strerror if isinstance(problem, socket.gaierror) else os.strerror(problem.errno or 0)
        raise NoriaError(f"rank 0 cannot listen on {_describe(seat)}: {reason}") from None


def arrivals(listener: socket.socket, secret: str, timeout: float) -> Generator[tuple[socket.socket, Any], None, None]:
    """Each admitted connection with its greeting, until none comes for `timeout`. Strangers hold nobody up."""
    admitted: queue.SimpleQueue[tuple[socket.socket, Any]] = queue.SimpleQueue()

    def admit(link: socket.socket) -> None:
        with suppress(OSError, ValueError, TypeError):
            link.settimeout(GREETING_SECONDS)
            if _authenticate(link, secret, "host", "guest"):
                link.settimeout(timeout)
                greeting = _receive(link)
                link.settimeout(None)
                admitted.put((link, greeting))
                return
        link.close()

    def accept() -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=admit, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    try:
        with suppress(queue.Empty):
            while True:
                yield admitted.get(timeout=timeout)
    finally:
        listener.shutdown(socket.SHUT_RDWR)  # a close alone would not end the accept
        listener.close()


def _dial(seat: Seat, timeout: float) -> socket.socket:
    if seat.address is not None:
        return socket.create_connection((seat.address, seat.port), timeout)
    link = socket.socket(socket.AF_UNIX)
    link.settimeout(timeout)
    link.connect(_unix_name(seat))
    return link


def connect(seat: Seat, secret: str, greeting: Any, timeout: float) -> socket.socket:
    """Keeps trying, since rank 0 may start later."""
    start = time.monotonic()
    while True:
        try:
            link = _dial(seat, timeout)
            break
        except OSError as problem:
            if (waited := time.monotonic() - start) > timeout:
                reason = problem.strerror or problem
                raise NoriaError(f"rank 0 was not at {_describe(seat)} within {timeout:g} s: {reason}") from None
            time.sleep(min(RETRY_SECONDS + waited / 20, 0.5))
    try:
        if not _authenticate(link, secret, "guest", "host"):
            other = "another NORIA_JOB_SECRET" if seat.address else "another user"
            raise NoriaError(f"the rank 0 at {_describe(seat)} has {other}")
        send(link, greeting)
    except (OSError, ValueError, TypeError):
        raise NoriaError(f"what listens on {_describe(seat)} did not answer as rank 0 would") from None
    link.settimeout(None)
    return link
