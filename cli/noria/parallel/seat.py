"""Which rank this process is, and where the ranks meet, as its launcher says in the environment."""

import math
import os
from dataclasses import dataclass

from noria.errors import UsageError

MAX_RANKS = 64
DEFAULT_PORT = 29500
DEFAULT_TIMEOUT = 60.0

# The rank, the number of ranks, and how many of them are on this host. The first set that is present wins.
_OURS = ("TP_RANK", "TP_SIZE", "TP_LOCAL_SIZE")
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_MPIEXEC = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")


@dataclass(frozen=True)
class Seat:
    rank: int
    size: int
    address: str | None  # of rank 0; None where all ranks are on this host
    port: int
    room: str  # tells this job from the others on one host
    has_pmi: bool = False  # the launcher introduces the ranks to each other

    def environment(self) -> dict[str, str]:
        """What makes `find_seat` give this seat."""
        names = {"TP_RANK": self.rank, "TP_SIZE": self.size, "TP_ROOM": self.room, "MASTER_PORT": self.port}
        return {name: str(value) for name, value in names.items()} | {"MASTER_ADDR": self.address or "localhost"}


def _number(name: str, least: int, most: int, default: int | None = None) -> int:
    text = os.environ.get(name, "")
    if not text and default is not None:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 10 and least <= int(text) <= most):
        raise UsageError(f"{name} must be a whole number from {least} to {most}, not {text!r}")
    return int(text)


def remote_address(address: str | None) -> str | None:
    """None for one that can only mean this host."""
    return None if not address or address in ("localhost", "::1") or address.startswith("127.") else address


def find_seat() -> Seat | None:
    """None for a process that runs alone."""
    # RANK alone is too common a name to mean anything.
    names = next((n for n in (_OURS, _TORCHRUN, _MPIEXEC, _OPEN_MPI) if os.environ.get(n[1])), None)
    if names is None or (size := _number(names[1], 1, MAX_RANKS)) == 1:
        return None
    rank, has_pmi = _number(names[0], 0, size - 1), names is _MPIEXEC
    port = _number("MASTER_PORT", 1, 65535, DEFAULT_PORT)
    if names is _TORCHRUN:  # whose agent may hold the port itself
        port += 1 if port < 65535 else -1
    address = remote_address(os.environ.get("MASTER_ADDR"))
    if (local_size := _number(names[2], 1, size, 0)) == size:
        address = None
    elif local_size and has_pmi:
        address = address or os.uname().nodename
    return Seat(rank, size, address, port, os.environ.get("TP_ROOM", str(port)), has_pmi)


def timeout_seconds() -> float:
    """How long a rank may be absent or silent."""
    text = os.environ.get("NORIA_RANK_TIMEOUT") or str(DEFAULT_TIMEOUT)
    try:
        if 0 < float(text) < math.inf:
            return min(float(text), 1e6)
    except ValueError:
        pass
    raise UsageError(f"NORIA_RANK_TIMEOUT must be a positive number of seconds, not {text!r}")
