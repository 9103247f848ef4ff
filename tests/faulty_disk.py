"""Runs a test in a process that has faulty_disk.c preloaded. There, `disk()` controls the faults."""

import ctypes
import functools
import importlib
import os
import pickle
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parent
_FAULTS = "refuse_direct_open refuse_direct_read refuse_locks most_delay_microseconds most_bytes"
_FAULTS += " interrupt_every fail_every stall"
_COUNTERS = "reads direct_reads misaligned_reads in_flight most_in_flight"


class Disk(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in f"{_FAULTS} {_COUNTERS}".split()),
        ("offsets", ctypes.c_long * (1 << 16)),
    )

    def set(self, **faults):
        """Only these faults from now on, and counters from zero."""
        for name in f"{_FAULTS} {_COUNTERS}".split():
            if name != "in_flight":
                setattr(self, name, faults.pop(name, 0))
        assert not faults


def disk():
    return Disk.in_dll(ctypes.CDLL(None), "disk")


@functools.cache
def _build_folder():
    folder = tempfile.TemporaryDirectory(prefix="faulty-disk-")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    flags = ["-O1", "-Wall", "-Wextra", "-Werror", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", "-ldl"]
    subprocess.run([*compiler, TESTS / "faulty_disk.c", "-o", f"{folder.name}/faulty_disk.so", *flags], check=True)
    return folder


def preloading():
    """The environment for a process on the faulty disk. A sanitizer that is preloaded already stays first."""
    libraries = [os.environ.get("LD_PRELOAD"), f"{_build_folder().name}/faulty_disk.so"]
    return {"LD_PRELOAD": " ".join(filter(None, libraries))}


def on_faulty_disk(test):
    """The test's arguments must be picklable."""

    @functools.wraps(test)
    def in_child(**arguments):
        result = subprocess.run(
            [sys.executable, __file__, test.__module__, test.__name__],
            input=pickle.dumps(arguments),
            env=os.environ | preloading(),
            capture_output=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr.decode(errors="replace")

    return in_child


if __name__ == "__main__":
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2]).__wrapped__(**pickle.load(sys.stdin.buffer))
