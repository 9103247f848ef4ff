"""The GPU plug-ins that tests run on: the emulated ones always, and a real one where it is built and finds a card."""

import fcntl
import functools
import os
import subprocess
import sys
from pathlib import Path

from noria.engine.binding import LIBRARY_FOLDER, call, ffi, lib
from noria.errors import NoriaError

ROOT = Path(__file__).resolve().parents[1]
EMULATED = ["hopper", "turing", "wave64"]
# Apart from the library's own folder, which may hold a sanitised build or belong to an install.
EMULATION_FOLDER = ROOT / ".build-emulation"


def describe(path):
    gpu = ffi.new("noria_gpu *")
    call(lib.noria_gpu_describe, os.fsencode(path), 0, gpu)
    return gpu


def has_card(name):
    if not plugin_path(name).exists():
        return False
    try:
        describe(plugin_path(name))
    except NoriaError:
        return False
    return True


@functools.cache
def plugin_names():
    """NORIA_TEST_GPUS, such as `cuda` or `hopper,wave64` or nothing, overrides the choice."""
    if (chosen := os.environ.get("NORIA_TEST_GPUS")) is not None:
        return [name for name in chosen.split(",") if name]
    return EMULATED + [name for name in ["cuda", "rocm"] if has_card(name)]


@functools.cache
def plugin_path(name):
    """An emulated plug-in is brought up to date the first time that it is asked for."""
    if name not in EMULATED:
        return LIBRARY_FOLDER / f"libnoria-{name}.so"
    EMULATION_FOLDER.mkdir(exist_ok=True)
    with (EMULATION_FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        options = ["--folder", EMULATION_FOLDER, "--strict", "--emulate", name]
        subprocess.run([sys.executable, ROOT / "build.py", *options], check=True)
    return EMULATION_FOLDER / "lib" / f"libnoria-{name}.so"
