"""A command on several ranks. Rank 0 runs it as usual; the others load their shares and follow."""

import itertools
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from typing import Any

from noria.commands import opening
from noria.commands.console import Console
from noria.commands.declare import groups_within
from noria.commands.interrupts import cancel_on_interrupt
from noria.commands.options import MachineOptions, ModelOptions, StreamingOptions
from noria.engine.loading import Post
from noria.engine.runtime import Runtime
from noria.errors import FAILED, Cancelled, NoriaError
from noria.models.sharding import Shard
from noria.parallel.group import Group
from noria.parallel.job import Job, current_job
from noria.parallel.launch import SILENT, started
from noria.parallel.mpi import unlink_shared_memory
from noria.parallel.seat import Seat

UNWINDING_SECONDS = 2
LAST_WORDS_SECONDS = 0.5


class RankLost(BaseException):
    """Like Ctrl-C it can arrive anywhere, and no command can carry on after it."""


class _Ending:
    """Ends this process once another rank is lost."""

    def __init__(self, seat: Seat) -> None:
        self.group, self.problem = Group(seat, self._on_loss), ""
        self._children: list[subprocess.Popen[bytes]] = []
        signal.signal(signal.SIGUSR2, self._interrupt)

    @property
    def speaks(self) -> bool:
        """A loss is told once on each host."""
        group = self.group
        is_beside_rank_0 = group.rank and group.seat.address is None and group.watch.has_links
        return group.rank == group.local_ranks[0] and not is_beside_rank_0 and SILENT not in os.environ

    def _interrupt(self, *_: object) -> None:
        if self.problem:
            raise RankLost

    def _on_loss(self, problem: str) -> None:
        self.problem = problem
        unlink_shared_memory()  # before MPI can notice the loss and abort
        if self.group.rank == 0:  # it may have a terminal to restore, or a half-written file to remove
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
            self.group.control.cancel()
            time.sleep(UNWINDING_SECONDS)
        self.exit()

    def exit(self) -> None:
        with _EXITING:
            if self.speaks:
                Console().error(self.problem)
            for child in self._children:  # one that was stopped while MPI started would outlive this process
                child.kill()
            os._exit(FAILED)

    def watch_child(self, rank: int, child: "subprocess.Popen[bytes]") -> None:
        """For a death before the rank has connected."""
        self._children.append(child)
        if child.wait():
            time.sleep(LAST_WORDS_SECONDS)
            self.group.watch.lose(f"rank {rank} has died")


_EXITING = threading.Lock()


def _of_kind(kind: type, groups: dict[str, Any]) -> list[Any]:
    return [group for value in groups.values() for group in groups_within(value) if isinstance(group, kind)]


def _follow(job: Job, groups: dict[str, Any], console: Console) -> None:
    """Rank 0 loads one model for each combination of these options, in the same order."""
    setups = itertools.product(*(_of_kind(kind, groups) for kind in (ModelOptions, MachineOptions, StreamingOptions)))
    while order := job.next_order():
        if not (setup := next(setups, None)):
            raise NoriaError("rank 0 was given more models or settings than this rank")
        model, machine, streaming = setup
        blueprint = opening.plan(opening.open_file(model, console), machine, streaming, console, **order)
        with Runtime(blueprint.plan.program, blueprint.settings) as runtime:
            opening.show_notices(runtime, console)
            runtime.follow()


class _Muted(Console):
    def notice(self, text: str) -> None:
        pass


def _take_part(ending: _Ending, command: Callable[..., None], groups: dict[str, Any]) -> None:
    group = ending.group
    # A terminal, or mpiexec, sends Ctrl-C to the other ranks too. Only rank 0 knows if it means more than a pause.
    if group.rank and (group.seat.address is None or group.seat.has_pmi):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    group.join()
    if group.rank and signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_IGN if group.local_ranks[0] == 0 else signal.SIG_DFL)
    current_job.set(job := Job(group.post, group, lambda: cancel_on_interrupt(group.control)))
    if group.rank:
        _follow(job, groups, (Console if ending.speaks else _Muted)(quiet=True))
    else:
        command(**groups)
        job.dismiss()
    group.leave()


def _telling_others(ending: _Ending, work: Callable[[], None]) -> None:
    group = ending.group
    try:
        work()
    except (Exception, KeyboardInterrupt) as failure:
        if group.has_lost_touch:  # MPI may notice a death before the watch can name it
            time.sleep(LAST_WORDS_SECONDS)
        reason = "interrupted" if isinstance(failure, Cancelled | KeyboardInterrupt) else str(failure) or "stopped"
        if not group.watch.end(f"rank {group.rank}: {reason}"):
            time.sleep(2 * UNWINDING_SECONDS)  # the loss of another rank came first, and is ending this one
        group.control.cancel()
        if isinstance(failure, NoriaError) and not ending.speaks:
            os._exit(FAILED)
        raise


def run_rank(seats: list[Seat], arguments: list[str], command: Callable[..., None], groups: dict[str, Any]) -> None:
    """Take the first seat, and start a process for each of the others."""
    ending = _Ending(seats[0])
    try:
        with started(seats[1:], arguments) as children:
            for rank, child in children.items():
                threading.Thread(target=ending.watch_child, args=(rank, child), daemon=True).start()
            _telling_others(ending, lambda: _take_part(ending, command, groups))
    except RankLost:
        ending.exit()


def preview(seats: list[Seat], command: Callable[..., None], groups: dict[str, Any]) -> None:
    """Run a command that only plans, for rank 0's share."""
    if seats[0].rank == 0:
        local = seats[0].size if seats[0].address is None else len(seats)
        current_job.set(Job(Post(Shard(0, seats[0].size), local, local)))
        command(**groups)
