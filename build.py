#!/usr/bin/env python3
"""Compile native/ into .build/lib with ninja. Runs alone, and as hatchling's build hook."""

import argparse
import os
import platform
import re
import shlex
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cffi
import ninja
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent

# Contraction is off so that the compiler cannot round one code path differently from another.
C_FLAGS = "-std=gnu11 -O2 -fPIC -pthread -D_GNU_SOURCE -ffp-contract=off -fno-math-errno -Wall -Wextra -Inative"
X86_TIERS = {
    "avx2": "-mavx2 -mfma -mf16c",
    "avx512": "-mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni",
}

RULES = """
rule compile
  command = $compiler $flags -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compile $out
rule link
  command = $compiler $in -o $out $flags
  description = link $out
"""


@dataclass(frozen=True)
class Options:
    folder: Path = Path(".build")
    strict: bool = False
    sanitize: str | None = None


class Graph:
    """A ninja file in the making. Paths are relative to the project's root."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.relpath(ROOT / folder, ROOT))
        self.lines = [f"builddir = {self.folder}", RULES]

    def _add(self, rule: str, output: Path, inputs: list[Path], compiler: str, flags: str) -> Path:
        self.lines.append(f"build {output}: {rule} {' '.join(map(str, inputs))}")
        self.lines.append(f"  compiler = {compiler}\n  flags = {flags}")
        return output

    def compile(self, source: Path, compiler: str, flags: str, variant: str = "") -> Path:
        return self._add("compile", self.folder / "objects" / variant / f"{source}.o", [source], compiler, flags)

    def link(self, name: str, inputs: list[Path], compiler: str, flags: str) -> Path:
        return self._add("link", self.folder / "lib" / name, inputs, compiler, flags)

    def run(self) -> None:
        path = ROOT / self.folder / "build.ninja"
        path.write_text("\n".join(self.lines) + "\n")
        jobs = str(len(os.sched_getaffinity(0)))
        subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-j", jobs, "-f", path], cwd=ROOT, check=True)


def sources(*patterns: str) -> list[Path]:
    return sorted(path.relative_to(ROOT) for pattern in patterns for path in ROOT.glob(pattern))


def add_library(graph: Graph, options: Options) -> Path:
    compiler = os.environ.get("CC", "cc")
    sanitize = f"-g -fsanitize={shlex.quote(options.sanitize)}" if options.sanitize else ""
    flags = f"{C_FLAGS} {'-Werror' if options.strict else ''} {sanitize} {os.environ.get('CFLAGS', '')}"
    tiers = {"portable": ""} | (X86_TIERS if platform.machine() == "x86_64" else {})
    objects = [
        graph.compile(source, compiler, f"{flags} -fvisibility=hidden -DTIER={tier} {instructions}", tier)
        for tier, instructions in tiers.items()
        for source in sources("native/cpu/kernels/*.c")
    ]
    objects += [graph.compile(path, compiler, flags) for path in sources("native/*.c", "native/*/*.c")]
    link_flags = f"-shared -pthread -Wl,-soname,libnoria.so,-Bsymbolic {sanitize} -lm -ldl"
    return graph.link("libnoria.so", objects, compiler, link_flags)


def write_binding(path: Path) -> None:
    """Parse the header now, so that starting Noria does not have to."""
    header = ROOT / "native" / "noria.h"
    if not path.exists() or path.stat().st_mtime < header.stat().st_mtime:
        ffi = cffi.FFI()
        ffi.cdef(re.sub(r"(?m)^#.*$", "", header.read_text()))
        ffi.set_source(path.stem, None)
        ffi.emit_python_code(str(path))


def build(options: Options) -> Path:
    """Bring the libraries and the binding up to date, and return their folder."""
    output = ROOT / options.folder / "lib"
    output.mkdir(parents=True, exist_ok=True)
    write_binding(output / "declarations.py")
    graph = Graph(options.folder)
    add_library(graph, options)
    graph.run()
    return output


class NativeBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        output = build(Options())
        if version == "editable":
            return
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())
        for path in [output / "declarations.py", output / "libnoria.so"]:
            build_data["force_include"][str(path)] = f"noria/lib/{path.name}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Options.folder, help="where to build")
    parser.add_argument("--strict", action="store_true", help="treat warnings as errors")
    parser.add_argument("--sanitize", metavar="LIST", help="for example address,undefined or thread")
    try:
        build(Options(**vars(parser.parse_args())))
    except subprocess.CalledProcessError as failure:
        sys.exit(failure.returncode)


if __name__ == "__main__":
    main()
