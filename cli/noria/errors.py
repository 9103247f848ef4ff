"""The errors that reach users as one message, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

FAILED, WRONG_USAGE, INTERRUPTED = 1, 2, 130  # exit codes


class NoriaError(Exception):
    """Bad input or a failed operation. The message names the cause."""


class UsageError(NoriaError):
    """Options that are wrong or contradict each other."""


class Cancelled(NoriaError):
    """The cancel flag ended a load or a step."""


def describe(problem: NoriaError | OSError) -> str:
    if isinstance(problem, OSError) and problem.filename:
        return f"{problem.filename}: {problem.strerror}"
    return str(problem)


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around the imports of packages that only an extra installs."""
    try:
        yield
    except ModuleNotFoundError as missing:
        raise NoriaError(f"this needs the package {missing.name}: install Noria with its extra, [{extra}]") from None
