"""The user's cache folder, and writing files so that nobody ever sees half of one."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from noria.errors import NoriaError


def cache_folder(*parts: str) -> Path:
    """A folder in $NORIA_CACHE, else $XDG_CACHE_HOME/noria, else ~/.cache/noria. It may not exist yet."""
    if root := os.environ.get("NORIA_CACHE"):
        return Path(root, *parts)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "noria", *parts)


def _open_locked(path: Path, mode: int, waiting: Callable[[], None]) -> int:
    """Create or open the file and wait for its lock. The previous holder may rename or remove it meanwhile."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                waiting()
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(descriptor), os.lstat(path)):
                return os.dup(descriptor)
        except FileNotFoundError:
            pass
        finally:
            os.close(descriptor)


@contextmanager
def locked(path: Path, mode: int = 0o666, waiting: Callable[[], None] = lambda: None) -> Iterator[int]:
    """Hold a file that exists only for the block, against other processes. A dead holder's lock is free."""
    descriptor = _open_locked(path, mode, waiting)
    try:
        yield descriptor
    finally:
        if path.exists() and os.path.samestat(os.fstat(descriptor), path.stat()):
            path.unlink()
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield an empty file to fill. It replaces `path` if the block succeeds, and is removed if not.

    Writers of one path take turns, and each reuses what a killed one left behind. A `private` file is readable
    by its owner only. An OSError in the block becomes a NoriaError.
    """
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{target.name}.partial"
    try:
        if target.exists() and not target.is_file():
            raise NoriaError(f"cannot write {path}: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        with locked(partial, 0o600 if private else 0o666) as descriptor:
            os.ftruncate(descriptor, 0)
            if private:
                os.fchmod(descriptor, 0o600)
            yield partial
            os.fsync(descriptor)
            partial.replace(target)
    except OSError as error:
        raise NoriaError(f"cannot write {path}: {error.strerror or error}") from error
