"""The `noria` command: runs it, and turns its failures into one message and an exit code."""

import gc
import os
import sys

from noria.errors import FAILED, INTERRUPTED, WRONG_USAGE, Cancelled, NoriaError, UsageError, describe


def run(arguments: list[str]) -> int:
    from noria.commands.app import dispatch
    from noria.commands.console import Console, OutputFailed

    try:
        dispatch(arguments)
    except Cancelled:
        raise
    except OutputFailed as problem:
        if problem.args:
            Console().error(str(problem))
        return FAILED
    except (NoriaError, OSError) as problem:
        Console().error(describe(problem))
        return WRONG_USAGE if isinstance(problem, UsageError) else FAILED
    except MemoryError:
        Console().error("out of memory")
        return FAILED
    return 0


def main() -> None:
    # Start-up builds many long-lived objects and almost no cycles, so collections would be wasted.
    gc.set_threshold(200_000)
    try:
        sys.exit(run(sys.argv[1:]))
    except (KeyboardInterrupt, Cancelled):
        os._exit(INTERRUPTED)  # closing the model would wait for the reads in flight
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
