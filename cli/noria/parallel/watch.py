"""Notices a rank that dies, fails or falls silent, which MPI alone would wait for without end."""

import json
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from noria.parallel.meeting import send

LONGEST_BEAT_SECONDS = 2.0


class Watch:
    """Rank 0 has a link to each other rank. Both ends send heartbeats, and last of all how they ended."""

    def __init__(self, timeout: float, on_loss: Callable[[str], None]) -> None:
        self.timeout, self._on_loss = timeout, on_loss
        self._beat = min(timeout / 4, LONGEST_BEAT_SECONDS)
        self._links: list[socket.socket] = []
        self._ended = threading.Event()
        self._ending = threading.Lock()

    @property
    def has_links(self) -> bool:
        return bool(self._links)

    def add(self, rank: int, link: socket.socket) -> None:
        self._links.append(link)
        threading.Thread(target=self._listen, args=(rank, link), daemon=True).start()
        threading.Thread(target=self._send_beats, args=(link,), daemon=True).start()

    def end(self, problem: str | None) -> bool:
        """Tell the others, and stop watching them. False if the watch had ended before."""
        if not self._ending.acquire(blocking=False):
            return False
        self._ended.set()
        for link in self._links:
            with suppress(OSError):
                send(link, problem)
        return True

    def lose(self, problem: str) -> None:
        if self.end(problem):
            self._on_loss(problem)

    def _send_beats(self, link: socket.socket) -> None:
        with suppress(OSError):
            while not self._ended.wait(self._beat):
                link.sendall(b" ")

    def _listen(self, rank: int, link: socket.socket) -> None:
        # Counting polls leaves out any time for which this process was itself stopped, as by Ctrl-Z.
        silent_polls, last_words, poller = 0, b"", select.poll()
        poller.register(link, select.POLLIN)
        while b"\n" not in last_words:
            if not poller.poll(1000 * self._beat):
                if (silent_polls := silent_polls + 1) * self._beat >= self.timeout:
                    return self.lose(f"rank {rank} has not answered for {self.timeout:g} s")
                continue
            received = b""
            with suppress(OSError):
                received = link.recv(4096)
            if not received:
                return self.lose(f"rank {rank} has died")
            silent_polls, last_words = 0, (last_words + received).lstrip(b" ")
        problem = json.loads(last_words)
        return None if problem is None else self.lose(problem)
