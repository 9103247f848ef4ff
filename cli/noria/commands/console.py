"""The output streams: results on stdout, everything else on stderr, colour and bars only on a terminal."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from noria.text.terminal import printable

STDOUT, STDERR = 1, 2
PLAIN, BOLD, DIM, RED, YELLOW, CYAN = (f"\x1b[{code}m" for code in (0, 1, 2, 31, 33, 36))
BAR_DELAY_SECONDS = 0.7
BAR_INTERVAL_SECONDS = 0.1


class OutputFailed(Exception):
    """Stdout takes no more, which ends even a chat. There is no message if its reader has only left."""


def table(rows: list[list[str]], alignments: str) -> str:
    """Columns padded to one width each; `alignments` has `<` or `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(row, alignments, widths, strict=True))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def _write(descriptor: int, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # another program left the descriptor non-blocking
            import select

            select.select([], [descriptor], [])


class Console:
    """Writes UTF-8 straight to the descriptors, so that nothing waits in a buffer."""

    def __init__(self, quiet: bool = False, verbose: bool = False) -> None:
        self.quiet, self.verbose = quiet, verbose
        self.out_is_terminal, self.err_is_terminal = os.isatty(STDOUT), os.isatty(STDERR)
        self.colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self.mid_line = False

    def write(self, text: str, style: str = "") -> None:
        if not text:
            return
        self.mid_line = not text.endswith("\n")
        if self.out_is_terminal:
            text = printable(text.replace("\r\n", "\n"))
            text = f"{style}{text}{PLAIN}" if style and self.colour else text
        try:
            _write(STDOUT, text)
        except BrokenPipeError:
            raise OutputFailed from None
        except OSError as problem:
            raise OutputFailed(f"cannot write the output: {problem.strerror}") from None

    def print(self, text: str) -> None:
        self.write(text + "\n")

    def _tell(self, text: str, style: str) -> None:
        if self.err_is_terminal:
            text = f"{style}{printable(text)}{PLAIN}" if self.colour and style else printable(text)
            if self.mid_line and self.out_is_terminal:
                text, self.mid_line = "\n" + text, False
        with suppress(OSError):
            _write(STDERR, text + "\n")

    def error(self, text: str) -> None:
        self._tell(f"noria: error: {text}", RED)

    def notice(self, text: str) -> None:
        """Something that the user should know even with -q."""
        self._tell(f"noria: {text}", YELLOW)

    def report(self, text: str) -> None:
        """What the user asked for, other than the result."""
        self._tell(text, "")

    def status(self, text: str) -> None:
        if not self.quiet:
            self._tell(text, DIM)

    def detail(self, text: str) -> None:
        if self.verbose:
            self._tell(text, DIM)

    @property
    def shows_bars(self) -> bool:
        return self.err_is_terminal and not self.quiet

    def erase_bar(self) -> None:
        """Before a line on the same terminal. The bar draws itself again below it."""
        if self.shows_bars:
            with suppress(OSError):
                _write(STDERR, "\r\x1b[K")

    def bar(self, label: str, unit: str, read: Callable[[], tuple[int, int]]) -> "Bar":
        return Bar(label, unit, read, self.shows_bars)


class Bar:
    """A progress bar that polls `read` for (done, total) from a thread. Short waits never show it."""

    def __init__(self, label: str, unit: str, read: Callable[[], tuple[int, int]], enabled: bool) -> None:
        self._label, self._unit, self._read = label, unit, read
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._draw, daemon=True) if enabled else None

    def _draw(self) -> None:
        if self._closed.wait(BAR_DELAY_SECONDS):
            return
        from tqdm import tqdm

        tqdm.set_lock(threading.RLock())  # its default lock starts multiprocessing's machinery
        done, total = self._read()
        in_bytes = self._unit == "B"
        with tqdm(
            desc=self._label,
            initial=done,
            total=total,
            unit=self._unit,
            unit_scale=in_bytes,
            unit_divisor=1024,
            leave=False,
            file=sys.stderr,
            dynamic_ncols=True,
        ) as bar:
            while not self._closed.wait(BAR_INTERVAL_SECONDS):
                done, bar.total = self._read()
                bar.update(max(done - bar.n, 0))

    def __enter__(self) -> "Bar":
        if self._thread:
            self._thread.start()
        return self

    def close(self) -> None:
        if self._thread:
            self._closed.set()
            self._thread.join()
            self._thread = None

    def __exit__(self, *_: object) -> None:
        self.close()
