"""The errors that reach users as one message, without a traceback."""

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
