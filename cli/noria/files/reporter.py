"""How downloads and conversions talk to the user. The command line's console is one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol


class Reporter(Protocol):
    @property
    def shows_bars(self) -> bool: ...

    def notice(self, text: str) -> None:
        """Something that the user should know."""

    def status(self, text: str) -> None:
        """What is going on."""

    def bar(self, label: str, unit: str, read: Callable[[], tuple[int, int]]) -> AbstractContextManager[object]:
        """A progress bar that polls `read` for (done, total)."""
