"""Quantised blocks of random bytes. All that has to be put right in one is its scales."""

import functools
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

# The offset of each scale in a block, and its size beside the first. A minimum centres the block's values on 0.
SCALE_FIELDS: dict[str, dict[int, float]] = {
    "Q8_0": {0: 1},
    "Q4_0": {0: 1},
    "Q5_0": {0: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    "Q4_1": {0: 1, 2: -7.5},
    "Q5_1": {0: 1, 2: -15.5},
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "IQ4_NL": {0: 1},
    "IQ4_XS": {0: 1},
    "IQ3_S": {0: 1},
    "IQ3_XXS": {0: 1},
    "IQ2_S": {0: 1},
    "IQ2_XS": {0: 1},
    "IQ2_XXS": {0: 1},
    "IQ1_S": {0: 1},
    "IQ1_M": {48: 1},
    "MXFP4": {0: 1},
    "NVFP4": {0: 1, 1: 1, 2: 1, 3: 1},
}


def _write_scale(blocks: NDArray[np.uint8], type_name: str, offset: int, scales: NDArray[Any]) -> None:
    if type_name == "MXFP4":  # a power of two
        blocks[:, offset : offset + 1] = np.rint(np.log2(np.abs(scales))) + 127
    elif type_name == "NVFP4":
        blocks[:, offset : offset + 1] = np.maximum(quants.NVFP4.fp32_to_ue4m3(np.abs(scales)), 1)
    elif type_name == "IQ1_M":  # a half, spread over the top nibbles of four words
        nibbles = scales.astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, offset + 1 :: 2] = blocks[:, offset + 1 :: 2] & 15 | nibbles << 4
    else:
        blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)


@functools.cache
def _unit_spread(type_name: str) -> float:
    """Of random blocks whose first scale is 1."""
    kind = GGMLQuantizationType[type_name]
    blocks = np.random.default_rng(0).integers(0, 256, (256, GGML_QUANT_SIZES[kind][1]), np.uint8)
    for offset, size in SCALE_FIELDS[type_name].items():
        _write_scale(blocks, type_name, offset, np.full((len(blocks), 1), float(size)))
    return float(np.sqrt(np.square(quants.dequantize(blocks, kind)).mean()))


def random_blocks(type_name: str, n_values: int, spread: float, random: np.random.Generator) -> NDArray[np.uint8]:
    """A row of bytes for each block. The values have about that root mean square, and the scales both signs."""
    block_values, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    count = n_values // block_values
    blocks = random.integers(0, 256, (count, block_bytes), dtype=np.uint8)
    scales = random.choice([-1, 1], (count, 1)) * spread / _unit_spread(type_name)
    for offset, size in SCALE_FIELDS[type_name].items():
        _write_scale(blocks, type_name, offset, scales * size * random.uniform(0.7, 1.3, (count, 1)))
    return blocks
