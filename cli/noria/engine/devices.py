"""Choosing a device, proving it against the CPU, and placing a program's operations on it."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from noria.engine.binding import LIBRARY_FOLDER, call, ffi, lib, text
from noria.engine.program import Experts, Op, Place, Program
from noria.errors import NoriaError, UsageError
from noria.files.cache import atomic_write, cache_folder

VENDORS = ("cuda", "rocm")
SELF_TEST_SECONDS = 300  # room for a driver to compile the kernels for a newer card
_CHOICE = re.compile(r"(?P<vendor>cuda|rocm)(?::(?P<index>[0-9]{1,4}))?|(?P<any_index>[0-9]{1,4})")


@dataclass(frozen=True)
class Gpu:
    vendor: str
    index: int
    plugin: Path
    name: str
    free_bytes: int
    total_bytes: int

    def __str__(self) -> str:
        return f"{self.vendor}:{self.index} ({self.name})"


def _plugin(vendor: str) -> Path:
    return LIBRARY_FOLDER / f"libnoria-{vendor}.so"


def _describe(vendor: str, index: int) -> Gpu:
    plugin = _plugin(vendor)
    if not plugin.exists():
        raise NoriaError(f"this installation has no {vendor} back end; build it with `python build.py --{vendor}`")
    found = ffi.new("noria_gpu *")
    try:
        call(lib.noria_gpu_describe, bytes(plugin), index, found)
    except NoriaError as error:
        raise NoriaError(f"cannot use {vendor}:{index}: {error}") from None
    return Gpu(vendor, index, plugin, text(found.name), found.free_bytes, found.total_bytes)


def list_gpus() -> Iterator[Gpu]:
    """Every device that a built plug-in can see, untested."""
    for vendor in VENDORS:
        with suppress(NoriaError):
            for index in count():
                yield _describe(vendor, index)


def select_gpu(choice: str, notify: Callable[[str], None], turn: int = 0, ranks: int = 1) -> Gpu | None:
    """The tested GPU that `--device` names, or None for the CPU. Only `auto` falls back, and it says why.

    Of several `ranks` on a host, each takes the GPU of its `turn`, or a share of the one whose number is given.
    """
    choice = choice.lower()
    if choice == "cpu":
        return None
    built = [vendor for vendor in VENDORS if _plugin(vendor).exists()]
    if choice == "auto":
        vendors, number = built, None
    elif match := _CHOICE.fullmatch(choice):
        vendors = [match["vendor"]] if match["vendor"] else built or list(VENDORS)
        number = match["index"] or match["any_index"]
    else:
        raise UsageError(f"--device must be auto, cpu, cuda[:N], rocm[:N] or N, not {choice!r}")

    problems = []
    for vendor in vendors:
        try:
            gpu = _describe(vendor, int(number or turn))
            _prove(gpu, notify)
            return replace(gpu, free_bytes=gpu.free_bytes // ranks) if number else gpu
        except NoriaError as error:
            problems.append(str(error))
    if choice != "auto":
        raise NoriaError("; ".join(problems))
    if problems:
        notify(f"{'; '.join(problems)}; using the CPU (--device cpu skips this check)")
    return None


def _prove(gpu: Gpu, notify: Callable[[str], None]) -> None:
    """Only a pass is remembered: a failure may be a busy card or a driver that is mended later."""
    builds = [os.stat(path) for path in (gpu.plugin, LIBRARY_FOLDER / "libnoria.so")]
    identity = f"{gpu} {gpu.total_bytes} {gpu.plugin} {[(b.st_size, b.st_mtime_ns) for b in builds]}\n"
    passes = cache_folder("gpu-self-tests")
    known = b""
    with suppress(OSError):
        known = passes.read_bytes()
    if os.fsencode(identity) in known.splitlines(keepends=True):
        return
    notify(f"checking {gpu} against the CPU, once for this build")
    if problem := _run_self_test(gpu):
        raise NoriaError(f"{gpu} failed its self-test: {problem}")
    try:
        with atomic_write(passes) as partial:
            partial.write_bytes(os.fsencode(identity) + known)
    except NoriaError as error:
        notify(f"the self-test will run again next time: {error}")


def _run_self_test(gpu: Gpu) -> str | None:
    import subprocess

    # Naming this package's folder keeps a stray `noria` in the working directory from being run.
    package_root = Path(__file__).resolve().parents[2]
    command = [sys.executable, "-m", "noria.engine.selftest", str(gpu.plugin), str(gpu.index)]
    try:
        result = subprocess.run(
            command,
            cwd=package_root,
            env=os.environ | {"NORIA_LIB_DIR": str(LIBRARY_FOLDER)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=SELF_TEST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"it did not finish in {SELF_TEST_SECONDS} seconds"
    if result.returncode < 0:
        return f"it ended with signal {-result.returncode}"
    if result.returncode:
        return result.stderr.strip().rpartition("\n")[2] or f"it ended with status {result.returncode}"
    return None


def place(program: Program, gpu_layers: int | None = None, cpu_moe: bool = False) -> Program:
    """Put the last `gpu_layers` layers on the GPU (all, for None or a negative count), but for experts if `cpu_moe`.

    The embedding goes with the first layer and the head with the last, so a step changes device once.
    """
    first = 0 if gpu_layers is None or gpu_layers < 0 else program.n_layers - gpu_layers

    def place_of(op: Op) -> Place:
        return Place.CPU if op.layer < first or (cpu_moe and isinstance(op, Experts)) else Place.GPU

    return program.placed(place_of)
