"""The ranks of one job: joining them, passing them small messages, and leaving in good order."""

import json
import os
import socket
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from noria import __version__
from noria.engine.binding import call, ffi, lib
from noria.engine.loading import Post
from noria.engine.machine import usable_cpus
from noria.engine.runtime import Control
from noria.errors import NoriaError, UsageError
from noria.models.sharding import Shard
from noria.parallel import meeting, mpi
from noria.parallel.launch import outliving_the_parent
from noria.parallel.pmi import PmiServer, answer_farewell
from noria.parallel.seat import Seat, timeout_seconds
from noria.parallel.watch import Watch

GPU_FILTERS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def _this_host() -> str:
    """A network namespace counts as a host: its processes have their own addresses."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/net')}"


class Group:
    def __init__(self, seat: Seat, on_loss: Callable[[str], None]) -> None:
        """`on_loss` is called once, from another thread, and must see to it that the process ends."""
        self.seat, self.rank, self.size = seat, seat.rank, seat.size
        self.control = Control()  # a cancel ends every wait for the others
        self.watch = Watch(timeout_seconds(), on_loss)
        self.handle: Any = None
        self.local_ranks = [self.rank]  # those on this host
        self.post = Post()

    def join(self) -> None:
        library = mpi.find_library()
        if self.seat.has_pmi:
            self._join_through_launcher(library)
        else:
            self._join_at_meeting(library)
        own = [_this_host(), sorted(os.sched_getaffinity(0)), [os.environ.get(name) for name in GPU_FILTERS]]
        hosts, cpus, gpus = zip(*self.share(own), strict=True)
        local = self.local_ranks = [rank for rank in range(self.size) if hosts[rank] == hosts[self.rank]]
        on_these_cores = sum(not set(cpus[rank]).isdisjoint(cpus[self.rank]) for rank in local)
        lib.noria_ranks_set_crowded(self.handle, on_these_cores > usable_cpus())
        on_these_gpus = [rank for rank in local if gpus[rank] == gpus[self.rank]]
        gpu_turn = Shard(on_these_gpus.index(self.rank), len(on_these_gpus))
        self.post = Post(Shard(self.rank, self.size), len(local), on_these_cores, gpu_turn)

    @property
    def has_lost_touch(self) -> bool:
        return self.handle is not None and lib.noria_ranks_broken(self.handle) and not self.control.cancelled

    def share(self, message: Any) -> list[Any]:
        """Every rank's message, in rank order. All ranks call this at the same point."""
        own = json.dumps(message).encode()
        size = max(int(length) for length in self._gather(b"%12d" % len(own)))
        return [json.loads(text) for text in self._gather(own.ljust(size))]

    def leave(self) -> None:
        lib.noria_ranks_finish(self.handle)
        self.watch.end(None)
        if not self.seat.has_pmi:
            answer_farewell(int(os.environ["PMI_FD"]))

    def _gather(self, own: bytes) -> list[bytes]:
        everyone = ffi.new("char[]", len(own) * self.size)
        call(lib.noria_ranks_gather, self.handle, own, len(own), everyone)
        return [ffi.buffer(everyone)[at : at + len(own)] for at in range(0, len(everyone), len(own))]

    def _start_mpi(self, library: str) -> None:
        with outliving_the_parent():
            self.handle = call(lib.noria_ranks_open, os.fsencode(library), self.control.pointer)
            self._gather(b".")  # every rank has the shared memory mapped after this
            mpi.unlink_shared_memory()

    def _join_through_launcher(self, library: str) -> None:
        """MPI starts first, and then carries the meeting's place and secret."""
        timeout = self.watch.timeout
        deadline = threading.Timer(timeout, self.watch.lose, [f"not all ranks started within {timeout:g} s"])
        deadline.daemon = True
        deadline.start()
        mpi.configure(one_host=self.seat.address is None, own_address=None)
        self._start_mpi(library)
        seat, listener = replace(self.seat, port=0, room=os.urandom(8).hex()), None
        if self.rank == 0:
            listener = meeting.listen(seat)
            seat = replace(seat, port=listener.getsockname()[1] if seat.address else 0)
        address, port, room, secret = self.share([seat.address, seat.port, seat.room, os.urandom(16).hex()])[0]
        deadline.cancel()
        self._meet(replace(seat, address=address, port=port, room=room), listener, secret, ["watch"])

    def _join_at_meeting(self, library: str) -> None:
        secret = os.environ.get("NORIA_JOB_SECRET", "")
        if self.seat.address and not secret:
            raise UsageError("ranks on several hosts need the same NORIA_JOB_SECRET, such as `openssl rand -hex 16`")
        listener = meeting.listen(self.seat) if self.rank == 0 else None
        links, hosts = self._meet(self.seat, listener, secret, ["watch", "pmi"])
        if self.rank == 0:
            own_end, links[0, "pmi"] = socket.socketpair()
            server = PmiServer([hosts[rank] for rank in range(self.size)])
            for rank in range(self.size):
                server.serve(links[rank, "pmi"])
        else:
            own_end = links[0, "pmi"]
        addresses = (link.getsockname()[0] for link in links.values() if link.family == socket.AF_INET)
        mpi.configure(self.seat.address is None, next((a for a in addresses if not a.startswith("127.")), None))
        os.environ.update(PMI_FD=str(own_end.detach()), PMI_RANK=str(self.rank), PMI_SIZE=str(self.size))
        self._start_mpi(library)

    def _meet(
        self, seat: Seat, listener: socket.socket | None, secret: str, purposes: list[str]
    ) -> tuple[dict[tuple[int, str], socket.socket], dict[int, str]]:
        """The links by the other end's rank and their purpose, and on rank 0 each rank's host."""
        links: dict[tuple[int, str], socket.socket] = {}
        hosts, timeout = {self.rank: _this_host()}, self.watch.timeout
        terms = f"one of {self.size} ranks of Noria {__version__}"

        def keep(rank: int, purpose: str, link: socket.socket) -> None:
            links[rank, purpose] = link
            if purpose == "watch":
                self.watch.add(rank, link)

        if listener is None:
            for purpose in purposes:
                keep(0, purpose, meeting.connect(seat, secret, [self.rank, purpose, hosts[self.rank], terms], timeout))
            return links, hosts
        with closing(meeting.arrivals(listener, secret, timeout)) as arrivals:
            for link, (rank, purpose, hosts[rank], their_terms) in arrivals:
                is_repeat = (rank, purpose) in links
                keep(rank, purpose, link)
                if their_terms != terms:
                    raise NoriaError(f"rank {rank} is {their_terms}, but rank 0 is {terms}")
                if is_repeat:
                    raise NoriaError(f"two processes claim to be rank {rank}")
                if len(links) == len(purposes) * (self.size - 1):
                    return links, hosts
        missing = ", ".join(str(rank) for rank in range(1, self.size) if (rank, purposes[-1]) not in links)
        raise NoriaError(f"these ranks did not arrive within {timeout:g} s: {missing}")
