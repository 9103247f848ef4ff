#!/usr/bin/env python3
"""Write native/codebooks.h, the tables that define the IQ and FP4 types, from the `gguf` package's data."""

import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from gguf import quants

PATH = Path(__file__).resolve().parents[1] / "native" / "codebooks.h"
PREAMBLE = """\
/* Written by scripts/codebooks.py from the data of the `gguf` package (MIT licence, the ggml authors).
 *
 * A grid calls E with each of its entries: 16 bits of indexes into the type's levels. In an entry of four values,
 * nibble j is value j's. In one of eight, nibble j has value j's in its low two bits and value j+4's in its high two.
 * FP4's levels are twice the E2M1 values. */
#ifndef NORIA_CODEBOOKS_H
#define NORIA_CODEBOOKS_H
// clang-format off
"""
LEVELS = {
    "IQ1": quants.IQ1_S.grid_map,
    "IQ2": quants.IQ2_S.grid_map,
    "IQ3_XXS": quants.IQ3_XXS.grid_map,
    "IQ3_S": quants.IQ3_S.grid_map,
    "IQ4": quants.IQ4_NL.kvalues,
    "FP4": quants.MXFP4.kvalues,
}
GRIDS = {
    "IQ1": quants.IQ1_S,
    "IQ2_XXS": quants.IQ2_XXS,
    "IQ2_XS": quants.IQ2_XS,
    "IQ2_S": quants.IQ2_S,
    "IQ3_XXS": quants.IQ3_XXS,
    "IQ3_S": quants.IQ3_S,
}


def entries(kind: Any) -> Iterable[int]:
    kind.init_grid()
    indexes = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    shifts = [0, 4, 8, 12, 2, 6, 10, 14][: indexes.shape[1]]
    return map(int, (indexes << shifts).sum(axis=1))


def grid_macro(name: str, kind: Any) -> str:
    lines = textwrap.wrap(" ".join(f"E({entry:#06x})" for entry in entries(kind)), 114)
    return " \\\n    ".join([f"#define {name}_GRID(E)", *lines]) + "\n"


def header() -> str:
    levels = "".join(f"#define {name}_LEVELS {', '.join(map(str, values))}\n" for name, values in LEVELS.items())
    grids = (grid_macro(name, kind) for name, kind in GRIDS.items())
    return "\n".join([PREAMBLE, levels, *grids, "// clang-format on\n#endif\n"])


if __name__ == "__main__":
    PATH.write_text(header())
