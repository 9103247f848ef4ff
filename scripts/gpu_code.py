#!/usr/bin/env python3
"""Check what the GPU compilers made of the hot kernels: spills, 16-byte loads, and the intended instructions.

Reads the reports and assembly that `build.py --report` keeps. Build one target for each vendor.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

NARROW, WIDE, ATTENTION = "multiply_narrow", "multiply_wide", "attend_(?!latent)"
LATENT = "attend_latent"  # plain float arithmetic, on vectors that must stay in registers
MOST_SPILLED_BYTES = 16  # a compiler parks a few scalars; an array or a sum that leaves the registers takes more


class Kernel(NamedTuple):
    name: str
    target: str
    code: str
    spilled_bytes: int


def cuda_kernels(objects: Path) -> Iterator[Kernel]:
    for path in sorted(objects.glob("cuda/native/cuda/*.ptx")):
        report = path.with_name(f"{path.name.partition('.')[0]}.cu.o.report").read_text()
        if "instructions are serialized" in report:
            sys.exit(f"error: {path.name}: the assembler had to serialise wgmma")
        head, *bodies = re.split(r"\.entry ", path.read_text())
        [target] = re.findall(r"\.target (\w+)", head)
        for body in bodies:
            name = body.partition("(")[0]
            [stack] = re.findall(rf"properties for {name}\s+(\d+) bytes stack frame", report)
            yield Kernel(name, target, body, int(stack))


def rocm_kernels(objects: Path) -> Iterator[Kernel]:
    for path in sorted(objects.glob("rocm/native/cuda/*-amdgcn-*.s")):
        pattern = r"(?ms)^(_Z\w+):(.*?)^\s*\.amdhsa_kernel \1$.*?private_segment_fixed_size (\d+)"
        for name, code, stack in re.findall(pattern, path.read_text()):
            yield Kernel(name, path.stem.rpartition("-")[2], code, int(stack))


def expectations(target: str) -> list[tuple[str, list[str]]]:
    """Patterns for kernels' mangled names, each with patterns that their code must hold."""
    if target.startswith("gfx"):
        return [
            (NARROW, [r"v_dot4c?_i32_iu?8", "(global|flat)_load_dwordx4", r"ds_read2?_b(128|64)"]),
            (f"{WIDE}.*ByteProduct", [r"v_dot4c?_i32_iu?8", "global_load_dwordx4"]),
            (f"{WIDE}.*HalfProduct.*Lb0", [r"v_dot2c?_f32_f16"]),
            (ATTENTION, [r"v_dot2c?_f32_f16"]),
            (LATENT, [r"v_(pk_)?fmac?_f32"]),
        ]
    generation = int(target.removeprefix("sm_").rstrip("af"))
    wide_load = r"ld\.global(\.nc)?\.v4"
    copy = r"cp\.async\.cg.*, 16" if generation >= 80 else wide_load
    halves = r"mma\.sync.*f32\.f16\.f16"
    fetch = [r"cp\.async\.bulk", r"griddepcontrol\.wait"] if generation >= 90 else [copy]
    common = [(NARROW, ["dp4a", r"ld\.shared\.v4", *fetch]), (ATTENTION, [halves, r"ldmatrix.*\.trans", copy])]
    common.append((LATENT, [r"fma\.rn\.f32", r"shfl\.sync"]))
    if target == "sm_90a":
        return [*common, (f"{WIDE}.*HalfProduct.*Lb1", [r"wgmma\.mma_async", wide_load, copy])]
    return [
        *common,
        (f"{WIDE}.*ByteProduct", [r"mma\.sync.*s32\.s8\.s8", wide_load, copy]),
        (f"{WIDE}.*HalfProduct.*Lb0", [halves, wide_load, copy]),
    ]


def faults(target: str, kernels: list[Kernel]) -> Iterator[str]:
    for names, instructions in expectations(target):
        matches = [kernel for kernel in kernels if re.search(names, kernel.name)]
        if not matches:
            yield f"no kernel is named {names}"
        for kernel in matches:
            if kernel.spilled_bytes > MOST_SPILLED_BYTES:
                yield f"{kernel.name} keeps {kernel.spilled_bytes} bytes outside its registers"
            yield from (
                f"{kernel.name} lacks {wanted}" for wanted in instructions if not re.search(wanted, kernel.code)
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the build's folder")
    objects = parser.parse_args().folder / "objects"
    kernels = [*cuda_kernels(objects), *rocm_kernels(objects)]
    if not kernels:
        sys.exit(f"error: {objects} holds no kernels; build with --report")
    failed = False
    for target in sorted({kernel.target for kernel in kernels}):
        found = list(faults(target, [kernel for kernel in kernels if kernel.target == target]))
        print("\n".join(f"{target}: {fault}" for fault in found or ["the hot kernels are as intended"]))
        failed |= bool(found)
    sys.exit(failed)


if __name__ == "__main__":
    main()
