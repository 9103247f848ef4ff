"""Runs a test as rank 0 of a job. There, `ranks.run(...)` gives the logits of a model that all ranks share."""

import functools
import importlib
import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest

from conformance.harness import Backend, run_steps
from noria.errors import NoriaError
from noria.models.sharding import shard_program
from noria.parallel import mpi
from noria.parallel.group import Group
from noria.parallel.launch import seats_on_this_host
from noria.parallel.seat import find_seat


def _has_mpi():
    try:
        return bool(mpi.find_library())
    except NoriaError:
        return False


needs_mpi = pytest.mark.skipif(not _has_mpi(), reason="needs the extra `tp`")


class Ranks:
    def __init__(self):
        self.group = Group(find_seat(), self._end)
        self.group.join()

    @staticmethod
    def _end(problem):
        print(problem, file=sys.stderr, flush=True)
        os._exit(1)

    def _open(self, program, steps, backend, settings):
        """A list in the settings has a value for each rank."""
        own = {name: value[self.group.rank] if isinstance(value, list) else value for name, value in settings.items()}
        program = replace(program, files=own.pop("files", program.files))
        return backend.open(shard_program(program, self.group.post.shard), steps, ranks=self.group.handle, **own)

    @contextmanager
    def open(self, program, steps, backend=None, **settings):
        order = (program, steps, backend or Backend(), {"threads": 1} | settings)
        self.group.share(pickle.dumps(order).hex())
        with self._open(*order) as runtime:
            yield runtime

    def run(self, program, steps, backend=None, **settings):
        with self.open(program, steps, backend, **settings) as runtime:
            return run_steps(runtime, steps)

    def follow(self):
        while order := self.group.share(None)[0]:
            with self._open(*pickle.loads(bytes.fromhex(order))) as runtime:
                runtime.follow()


def on_ranks(test):
    """The test has a parameter `ranks`: a number to pytest, and a Ranks to its body. The others must be picklable."""

    @functools.wraps(test)
    def in_children(ranks, **arguments):
        command = [
            sys.executable,
            "-Xfaulthandler",
            __file__,
            test.__module__,
            test.__name__,
            pickle.dumps(arguments).hex(),
        ]
        processes = [
            subprocess.Popen(command, env=os.environ | seat.environment(), stderr=subprocess.PIPE, text=True)
            for seat in seats_on_this_host(ranks, 1, 0, None, 1)
        ]
        try:
            errors = [process.communicate(timeout=300)[1] for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert [process.returncode for process in processes] == [0] * ranks, "\n".join(errors)

    return needs_mpi(in_children)


if __name__ == "__main__":
    ranks = Ranks()
    if ranks.group.rank:
        ranks.follow()
    else:
        test = getattr(importlib.import_module(sys.argv[1]), sys.argv[2]).__wrapped__
        test(ranks=ranks, **pickle.loads(bytes.fromhex(sys.argv[3])))
        ranks.group.share(None)
    ranks.group.leave()
