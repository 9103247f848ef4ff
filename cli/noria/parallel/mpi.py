"""Finds the MPI library, and settles what it would otherwise guess."""

import fcntl
import os
import re
import socket
import struct
import sysconfig
from contextlib import suppress
from pathlib import Path

from noria.errors import NoriaError

LIBRARY = "libmpi.so.12"  # MPICH's binary interface, which Intel's and Cray's MPI share
SIOCGIFADDR = 0x8915
INFINIBAND = Path("/sys/class/infiniband")


def find_library() -> str:
    if chosen := os.environ.get("NORIA_MPI_LIBRARY"):
        return chosen
    for scheme in (sysconfig.get_default_scheme(), "posix_user"):
        if (path := Path(sysconfig.get_path("data", scheme), "lib", LIBRARY)).exists():
            return str(path)
    raise NoriaError("several ranks need MPI: pip install mpich, or name an MPICH in NORIA_MPI_LIBRARY")


def unlink_shared_memory() -> None:
    """MPICH keeps its files until an orderly end, so a killed job would leave them behind."""
    for path in set(re.findall(rb"(?m)/dev/shm/(?:mpich|ucx)_\w+$", Path("/proc/self/maps").read_bytes())):
        with suppress(OSError):
            os.unlink(path)


def _interface_with(address: str) -> str | None:
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                if (
                    socket.inet_ntoa(fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24])
                    == address
                ):
                    return name
    return None


def configure(one_host: bool, own_address: str | None) -> None:
    """The user's own settings stay. `own_address` is one at which another host has reached this one."""
    settings = {
        # UCX would log to stdout, and take over SIGHUP, SIGBUS and the memory calls.
        "UCX_LOG_FILE": "stderr",
        "UCX_LOG_LEVEL": "fatal",
        "UCX_HANDLE_ERRORS": "none",
        "UCX_ERROR_SIGNALS": "",
        "UCX_DEBUG_SIGNO": "0",
        "UCX_MEM_EVENTS": "no",
        "UCX_TLS": "^sm",  # MPICH has its own shared memory, and UCX's would join two containers that are hosts to us
    }
    if one_host:
        settings |= {"UCX_TLS": "self,sysv", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "NCCL_SOCKET_IFNAME": "=lo"}
    elif own_address and not any(INFINIBAND.glob("*")) and (interface := _interface_with(own_address)):
        # Otherwise an interface that the others cannot reach, such as Docker's bridge, may be chosen.
        settings |= {"UCX_NET_DEVICES": interface, "FI_TCP_IFACE": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    for name, value in settings.items():
        os.environ.setdefault(name, value)
