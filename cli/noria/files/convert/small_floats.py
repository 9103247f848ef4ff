"""The 8-bit and 4-bit floats in which some models are published."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MXFP4_BLOCK = 32


def _e4m3() -> NDArray[np.float32]:
    exponents, fractions = np.divmod(np.arange(128), 8)
    values = np.ldexp(np.where(exponents, 8 + fractions, 2 * fractions), exponents - 10)
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


# The value of each byte, by safetensors' name for the type.
BYTE_FLOATS = {
    "F8_E4M3": _e4m3(),
    "F8_E8M0": np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32),
}


def block_factors(table: NDArray[Any], block: tuple[int, int], columns: int, first: int, count: int) -> NDArray[Any]:
    """The factors of some consecutive values of a matrix, whose blocks each have one in the table."""
    rows = np.arange(first // columns, (first + count - 1) // columns + 1)
    return table[rows // block[0]].repeat(block[1], axis=1)[:, :columns].ravel()[first % columns :][:count]


def mxfp4_blocks(pairs: NDArray[Any], exponents: NDArray[Any]) -> NDArray[Any]:
    """A byte holds two neighbours in a checkpoint; in GGUF, one value from each half of the block."""
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*exponents.shape, 2, -1)
    return np.concatenate([exponents[..., None], codes[..., 0, :] | codes[..., 1, :] << 4], axis=-1)
