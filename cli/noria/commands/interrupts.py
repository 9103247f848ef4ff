"""Ctrl-C during native calls.

Python runs signal handlers only between its own instructions, so one would wait for a long step to end.
Its C-level handler does write to a wake-up descriptor at once, and a thread reading that sets the cancel flag.
"""

import os
import select
import signal
import threading
from collections.abc import Iterator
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

    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    watcher = threading.Thread(target=_watch, args=(reader, control, patient), daemon=True)
    watcher.start()
    previous_descriptor = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    previous_handler = signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        signal.set_wakeup_fd(previous_descriptor)
        os.close(writer)
        watcher.join()
        os.close(reader)
        control.resume()
