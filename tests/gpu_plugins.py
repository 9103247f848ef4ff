"""The GPU plug-ins that tests run on: the emulated ones always, and a real one where it is built and finds a card.

Run as a script, this builds the emulated ones that it is given, or all that the tests would use.
"""

import fcntl
import functools
import os
import runpy
import sys
from pathlib import Path

from noria.engine.binding import LIBRARY_FOLDER, call, ffi, lib
from noria.errors import NoriaError

ROOT = Path(__file__).resolve().parents[1]
EMULATED = ["hopper", "turing", "wave64"]
EMULATION_FOLDER = ROOT / ".build-emulation"
EMULATION_FLAGS = "-Itests/emulation -DNORIA_EMULATION -march=native -fno-math-errno -g1 -Wno-unknown-pragmas"
EMULATION_SOURCES = {
    "native/cuda/*.cu": "-O1 -fsanitize=alignment,bounds -fno-sanitize-recover",
    "tests/emulation/*.cpp": "-O3",
}
CXX = os.environ.get("CXX", "c++")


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
    return build_emulated(name)


def build_emulated(name):
    """Compile the plug-in's own source for this CPU."""
    build = runpy.run_path(str(ROOT / "build.py"))
    graph = build["Graph"](EMULATION_FOLDER / name)
    flags = f"-x c++ {build['GPU_FLAGS']} {build['PLUGIN_HOST_FLAGS']} {EMULATION_FLAGS} -DEMULATE_{name.upper()}"
    objects = [
        graph.compile(path, CXX, f"{flags} {own_flags} {os.environ.get('CXXFLAGS', '')}")
        for pattern, own_flags in EMULATION_SOURCES.items()
        for path in build["sources"](pattern)
    ]
    link_flags = f"-shared -pthread -fsanitize=alignment -Wl,{build['PLUGIN_LINK_OPTIONS']},-z,nodelete"
    library = os.path.relpath(LIBRARY_FOLDER / "libnoria.so", ROOT)
    plugin = graph.link(f"libnoria-{name}.so", [*objects, library], CXX, link_flags)
    (EMULATION_FOLDER / name).mkdir(parents=True, exist_ok=True)
    with (EMULATION_FOLDER / name / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        graph.run()
    return ROOT / plugin


if __name__ == "__main__":
    for name in sys.argv[1:] or plugin_names():
        print(plugin_path(name))
