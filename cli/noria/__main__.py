"""The `noria` command: runs it, and turns its failures into one message and an exit code."""

import gc
import sys

FAILED, WRONG_USAGE, INTERRUPTED = 1, 2, 130


def run(arguments: list[str]) -> int:
    from noria.commands.app import dispatch
    from noria.commands.console import Console, OutputClosed
    from noria.errors import Cancelled, NoriaError, UsageError

    try:
        dispatch(arguments)
    except Cancelled:
        return INTERRUPTED
    except OutputClosed:
        return FAILED
    except NoriaError as problem:
        Console().error(str(problem))
        return WRONG_USAGE if isinstance(problem, UsageError) else FAILED
    except OSError as problem:
        Console().error(f"{problem.filename}: {problem.strerror}" if problem.filename else str(problem))
        return FAILED
    except MemoryError:
        Console().error("out of memory")
        return FAILED
    return 0


def main() -> None:
    # Start-up builds many long-lived objects and almost no cycles, so collections would be wasted.
    gc.set_threshold(200_000)
    try:
        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
