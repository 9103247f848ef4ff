"""Starts this host's ranks. The launching process is the first of them, so it keeps the terminal."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from noria.errors import UsageError
from noria.parallel.seat import Seat, remote_address

SILENT = "TP_SILENT"  # set for a rank whose launcher speaks for it
PR_SET_PDEATHSIG, PR_GET_PDEATHSIG = 1, 2
LEAVING_SECONDS = 2
# Unlike `-m noria`, this cannot pick up a stray `noria` in the working directory.
RUN_NORIA = "import sys; sys.path[:1] = [sys.argv.pop(1)]; from noria.__main__ import main; main()"


def seats_on_this_host(size: int, hosts: int, host: int, address: str | None, port: int) -> list[Seat]:
    if hosts > size:
        raise UsageError(f"{size} ranks in all cannot cover {hosts} hosts")
    if host >= hosts:
        raise UsageError(f"--node-rank is {host}, but must be below --nnodes, which is {hosts}")
    if hosts > 1 and not address:
        raise UsageError("--nnodes needs --master-addr, the address of the host whose --node-rank is 0")
    first = Seat(0, size, remote_address(address), port, str(port))
    if hosts == 1:
        first = replace(first, address=None, room=os.urandom(8).hex())
    return [replace(first, rank=rank) for rank in range(size) if rank * hosts // size == host]


@contextmanager
def outliving_the_parent() -> Iterator[None]:
    """For a time in which this process has something to clear up, and other means to learn of a death."""
    prctl, number = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(PR_GET_PDEATHSIG, ctypes.byref(number))
    prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(0))
    try:
        yield
    finally:
        prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(number.value))


@contextmanager
def started(seats: list[Seat], arguments: list[str]) -> Iterator[dict[int, "subprocess.Popen[bytes]"]]:
    """A process for each seat, by rank. None outlives the block, or this process."""
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def bind_to_parent() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)

    package_root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    children: dict[int, subprocess.Popen[bytes]] = {}
    try:
        for seat in seats:
            children[seat.rank] = subprocess.Popen(
                [sys.executable, "-c", RUN_NORIA, package_root, *arguments],
                env=os.environ | seat.environment() | {SILENT: "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                preexec_fn=bind_to_parent,
            )
        yield children
        for child in children.values():
            with suppress(subprocess.TimeoutExpired):
                child.wait(LEAVING_SECONDS)
    finally:
        for child in children.values():
            child.kill()
            child.wait()
