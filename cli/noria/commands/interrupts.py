"""Ctrl-C during native calls.

Python runs signal handlers only between its own instructions, so one would wait for a long step to end.
Its C-level handler does write to a wake-up descriptor at once, and a thread reading that sets the cancel flag.
"""

import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from noria.engine.runtime import Control
from noria.errors import INTERRUPTED

GRACE_SECONDS = 0.3


def _watch(reader: int, control: Control, patient: bool) -> None:
    while signals := os.read(reader, 64):
        if signal.SIGINT in signals:
            control.cancel()
            if not patient and not select.select([reader], [], [], GRACE_SECONDS)[0]:
                os._exit(INTERRUPTED)  # the call is stuck in the system, as on a disk that does not answer


@contextmanager
def _watching(handlers: dict[signal.Signals, Callable[..., None]], watch: Callable[[int], None]) -> Iterator[None]:
    """Install the handlers, and run `watch` in a thread with the descriptor that each signal's number arrives on."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    watcher = threading.Thread(target=watch, args=(reader,), daemon=True)
    watcher.start()
    previous_descriptor = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    previous_handlers = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(previous_descriptor)
        os.close(writer)
        watcher.join()
        os.close(reader)


@contextmanager
def stop_on_signals(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Ctrl-C, SIGTERM or a hang-up calls `stop`, from a thread, and joins the list. A second Ctrl-C exits at once."""
    wanted = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    heeded = [number for number in wanted if signal.getsignal(number) is not signal.SIG_IGN]
    received: list[int] = []

    def watch(reader: int) -> None:
        while numbers := os.read(reader, 64):
            for number in (number for number in numbers if number in heeded):
                if received and number == signal.SIGINT:
                    os._exit(INTERRUPTED)
                received.append(number)
                stop()

    with _watching(dict.fromkeys(heeded, lambda *_: None), watch):
        yield received


@contextmanager
def cancel_on_interrupt(control: Control, *, patient: bool = False) -> Iterator[None]:
    """Make Ctrl-C end native calls, as well as raise KeyboardInterrupt.

    If `patient`, the first Ctrl-C raises nothing, so that Python's own bookkeeping is never cut
    in half: the running or next native call raises Cancelled.
    """
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # a background job
        yield
        return

    def handle(*_: object) -> None:
        nonlocal patient
        control.cancel()
        if not patient:
            raise KeyboardInterrupt
        patient = False

    try:
        with _watching({signal.SIGINT: handle}, lambda reader: _watch(reader, control, patient)):
            yield
    finally:
        control.resume()
