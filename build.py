#!/usr/bin/env python3
"""Compile native/ into .build/lib with ninja. Runs alone, and as hatchling's build hook."""

import argparse
import compileall
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cffi

ROOT = Path(__file__).resolve().parent

# Contraction is off so that the compiler cannot round one code path differently from another.
C_FLAGS = "-std=gnu11 -O2 -fPIC -pthread -D_GNU_SOURCE -ffp-contract=off -fno-math-errno -Wall -Wextra -Inative"
AVX2_FLAGS = "-mavx2 -mfma -mf16c"
TIERS = {
    "portable": "",
    "avx2": AVX2_FLAGS,
    "avxvnni": f"{AVX2_FLAGS} -mavxvnni",
    "avx512": f"{AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni",
    "neon": "-march=armv8.2-a+dotprod",
}

GPU_FLAGS = "-std=c++17 -D_GNU_SOURCE -Inative"
PLUGIN_HOST_FLAGS = "-fPIC -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing -Wall -Wextra"
# A plug-in needs no search path: the library that it links against is the one that loads it.
PLUGIN_LINK_OPTIONS = "-Bsymbolic,--exclude-libs=ALL,--no-undefined"
ALL_TARGETS = {
    "cuda": ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"],
    "rocm": ["gfx90a", "gfx1030"],
}

RULES = """
rule compile
  command = $compiler $flags -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compile $out
rule compile_and_report
  command = $compiler $flags -MMD -MF $out.d -c $in -o $out 2> $out.report || { cat $out.report; false; }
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
    tiers: str | None = None  # with commas; all by default
    cuda: str | None = None  # targets: "all", "native", or a list with commas
    rocm: str | None = None
    report: bool = False


class BuildError(Exception):
    """A request that this machine cannot meet."""


class Graph:
    """A ninja file in the making. Paths are relative to the project's root."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.relpath(ROOT / folder, ROOT))
        self.lines = [f"builddir = {self.folder}", RULES]

    def _add(self, rule: str, output: Path, inputs: list[Path], compiler: str, flags: str) -> Path:
        self.lines.append(f"build {output}: {rule} {' '.join(map(str, inputs))}")
        self.lines.append(f"  compiler = {compiler}\n  flags = {' '.join(flags.split())}")
        return output

    def compile(self, source: Path, compiler: str, flags: str, variant: str = "", report: bool = False) -> Path:
        output = self.folder / "objects" / variant / f"{source}.o"
        return self._add("compile_and_report" if report else "compile", output, [source], compiler, flags)

    def link(self, name: str, inputs: list[Path], compiler: str, flags: str) -> Path:
        return self._add("link", self.folder / "lib" / name, inputs, compiler, flags)

    def run(self) -> None:
        path = ROOT / self.folder / "build.ninja"
        path.write_text("\n".join(self.lines) + "\n")
        jobs = str(len(os.sched_getaffinity(0)))
        subprocess.run([find_ninja(), "-j", jobs, "-f", path], cwd=ROOT, check=True)


def find_ninja() -> str:
    if on_path := shutil.which("ninja"):
        return on_path
    import ninja  # A virtual environment that is not activated.

    return str(Path(ninja.BIN_DIR) / "ninja")


def sources(*patterns: str) -> list[Path]:
    return sorted(path.relative_to(ROOT) for pattern in patterns for path in ROOT.glob(pattern))


def accepts(compiler: str, flags: str) -> bool:
    """Whether the compiler knows an instruction set: it may be too old, or for another processor."""
    command = shlex.split(f"{compiler} {flags} -Werror -fsyntax-only -x c {os.devnull}")
    return not flags or subprocess.run(command, capture_output=True).returncode == 0


def add_library(graph: Graph, options: Options) -> Path:
    compiler = os.environ.get("CC", "cc")
    sanitize = f"-g -DSANITIZED -fsanitize={shlex.quote(options.sanitize)}" if options.sanitize else ""
    flags = f"{C_FLAGS} {'-Werror' if options.strict else ''} {sanitize} {os.environ.get('CFLAGS', '')}"
    wanted = {"portable", *(options.tiers.split(",") if options.tiers else TIERS)}
    if unknown := wanted - set(TIERS):
        raise BuildError(f"{unknown.pop()!r} is not one of the CPU tiers {', '.join(TIERS)}")
    tiers = {tier: uses for tier, uses in TIERS.items() if tier in wanted and accepts(compiler, uses)}
    objects = [
        graph.compile(source, compiler, f"{flags} -fvisibility=hidden -DTIER={tier} {instructions}", tier)
        for tier, instructions in tiers.items()
        for source in sources("native/cpu/kernels/*.c")
    ]
    objects += [graph.compile(path, compiler, flags) for path in sources("native/*.c", "native/*/*.c")]
    link_flags = f"-shared -pthread -Wl,-soname,libnoria.so,-Bsymbolic {sanitize} -lm -ldl"
    return graph.link("libnoria.so", objects, compiler, link_flags)


def find_gpu_compiler(vendor: str) -> str | None:
    name, variables, home = {
        "cuda": ("nvcc", ["CUDA_HOME", "CUDA_PATH"], "/usr/local/cuda"),
        "rocm": ("hipcc", ["ROCM_PATH"], "/opt/rocm"),
    }[vendor]
    chosen = [f"{os.environ[variable]}/bin" for variable in variables if variable in os.environ]
    return shutil.which(name, path=os.pathsep.join([*chosen, *os.get_exec_path(), f"{home}/bin"]))


def output_of(*command: str) -> str:
    """What a tool prints; nothing if it is absent or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def installed_targets(vendor: str, compiler: str) -> list[str]:
    """The targets of this machine's GPUs."""
    if vendor == "cuda":
        listing = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        found = {f"sm_{major}{minor}" for major, minor in re.findall(r"(?m)^(\d+)\.(\d)$", listing)}
        return sorted("sm_90a" if target == "sm_90" else target for target in found)  # The form with wgmma.
    listing = output_of(str(Path(compiler).with_name("rocm_agent_enumerator")))
    return sorted(set(re.findall(r"gfx\w+", listing)) - {"gfx000"})  # gfx000 is the CPU.


def choose_targets(vendor: str, compiler: str, request: str) -> list[str]:
    if request == "native":
        if targets := installed_targets(vendor, compiler):
            return targets
        raise BuildError(f"no {vendor} GPU was found; name the targets, such as {ALL_TARGETS[vendor][0]}")
    if request == "all" and vendor == "cuda":
        known = output_of(compiler, "--list-gpu-code").split()  # Older toolkits lack the newest targets.
        if targets := [target for target in ALL_TARGETS[vendor] if target.rstrip("a") in known]:
            return targets
        raise BuildError(f"{compiler} supports none of {', '.join(ALL_TARGETS[vendor])}")
    targets = ALL_TARGETS[vendor] if request == "all" else request.split(",")
    for target in targets:
        if not re.fullmatch(r"sm_\d+[af]?" if vendor == "cuda" else r"gfx[0-9a-f]+", target):
            raise BuildError(f"{target!r} is not a {vendor} target such as {ALL_TARGETS[vendor][0]}")
    return targets


def add_cuda(graph: Graph, options: Options, library: Path, nvcc: str, targets: list[str]) -> None:
    numbers = [target.removeprefix("sm_") for target in targets]
    codes = [f"-gencode arch=compute_{number},code=sm_{number}" for number in numbers]
    # The driver compiles the newest target's PTX for later cards. Targets such as sm_90a run on one card only.
    if newest := max(filter(str.isdigit, numbers), key=int, default=None):
        codes.append(f"-gencode arch=compute_{newest},code=compute_{newest}")
    host = f"{PLUGIN_HOST_FLAGS} {'-Werror' if options.strict else ''}"
    flags = (
        f"{GPU_FLAGS} -O3 -fmad=false --expt-relaxed-constexpr {' '.join(codes)} -Xcompiler={','.join(host.split())}"
    )
    flags += " -Werror all-warnings" if options.strict else ""
    if options.report:
        flags += f" -Xptxas -v --keep --keep-dir {graph.folder}/objects/cuda/native/cuda"
    flags += f" {os.environ.get('NVCCFLAGS', '')}"
    objects = [graph.compile(path, nvcc, flags, "cuda", options.report) for path in sources("native/cuda/*.cu")]
    link_flags = f"-shared {codes[0]} -cudart static -Xlinker={PLUGIN_LINK_OPTIONS}"
    graph.link("libnoria-cuda.so", [*objects, library], nvcc, link_flags)


def add_rocm(graph: Graph, options: Options, library: Path, hipcc: str, targets: list[str]) -> None:
    hipcc = f"HIP_PLATFORM=amd {hipcc}"  # Otherwise it prefers nvcc, where that is installed.
    codes = " ".join(f"--offload-arch={target}" for target in targets)
    flags = (
        f"-x hip {GPU_FLAGS} -O3 {PLUGIN_HOST_FLAGS} -Wno-unused-result {codes} {'-Werror' if options.strict else ''}"
    )
    flags += " -save-temps=obj" if options.report else ""
    flags += f" {os.environ.get('HIPFLAGS', '')}"
    objects = [graph.compile(path, hipcc, flags, "rocm") for path in sources("native/cuda/*.cu")]
    link_flags = f"-shared {codes} -Wl,{PLUGIN_LINK_OPTIONS}"
    graph.link("libnoria-rocm.so", [*objects, library], hipcc, link_flags)


ADD_PLUGIN: dict[str, Callable[[Graph, Options, Path, str, list[str]], None]] = {"cuda": add_cuda, "rocm": add_rocm}


def remove_if_stale(plugin: Path) -> None:
    """A plug-in that was compiled against older headers must not be loaded beside the new library."""
    if plugin.exists() and any(plugin.stat().st_mtime < path.stat().st_mtime for path in ROOT.glob("native/*.h")):
        print(f"removing {plugin.name}, which is out of date", file=sys.stderr)
        plugin.unlink()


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
    library = add_library(graph, options)
    for vendor, request in {"cuda": options.cuda, "rocm": options.rocm}.items():
        if request is None:
            remove_if_stale(output / f"libnoria-{vendor}.so")
        elif compiler := find_gpu_compiler(vendor):
            ADD_PLUGIN[vendor](
                graph, options, library, shlex.quote(compiler), choose_targets(vendor, compiler, request)
            )
        else:
            raise BuildError(f"the {vendor} compiler ({'nvcc' if vendor == 'cuda' else 'hipcc'}) was not found")
    graph.run()
    return output


def build_for_install() -> list[Path]:
    """Build what an install holds. It has a GPU plug-in where NORIA_CUDA or NORIA_ROCM names targets,
    or else where both the toolkit and a GPU are present."""
    output = build(Options())
    files = [output / "declarations.py", output / "libnoria.so"]
    for vendor in ALL_TARGETS:
        request, compiler = os.environ.get(f"NORIA_{vendor.upper()}"), find_gpu_compiler(vendor)
        if request == "none" or not (request or (compiler and installed_targets(vendor, compiler))):
            continue
        targets = request or "native"
        try:
            build(Options(cuda=targets) if vendor == "cuda" else Options(rocm=targets))
            files.append(output / f"libnoria-{vendor}.so")
        except subprocess.CalledProcessError:
            if request:
                raise
            print(f"warning: the {vendor} plug-in did not compile; installing without it", file=sys.stderr)
    return files


def get_build_hook() -> type:
    """Hatchling's entry point. The import is here so that building alone does not need hatchling."""
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class NativeBuildHook(BuildHookInterface):  # type: ignore[type-arg]
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            files = build_for_install()
            if version == "editable":
                # As pip does for a wheel: where Python may write no bytecode, every start would compile the source.
                compileall.compile_dir(ROOT / "cli", quiet=1)
                return
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())
            build_data["force_include"] |= {str(path): f"noria/lib/{path.name}" for path in files}

    return NativeBuildHook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Options.folder, help="where to build")
    parser.add_argument("--strict", action="store_true", help="treat warnings as errors")
    parser.add_argument("--sanitize", metavar="LIST", help="for example address,undefined or thread")
    parser.add_argument("--tiers", metavar="LIST", help="build only these CPU tiers, and portable")
    for vendor, targets in ALL_TARGETS.items():
        help_text = f"also build this GPU plug-in, for `native`, `all` (the default) or some of {','.join(targets)}"
        parser.add_argument(f"--{vendor}", nargs="?", const="all", metavar="TARGETS", help=help_text)
    parser.add_argument("--report", action="store_true", help="keep the GPU compilers' reports and assembly")
    try:
        build(Options(**vars(parser.parse_args())))
    except subprocess.CalledProcessError as failure:
        sys.exit(failure.returncode)
    except BuildError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
