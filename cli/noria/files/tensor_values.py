"""The few tensors that a family must rearrange before it can use them."""

from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray

from noria.engine.program import Weight
from noria.files.convert.encode import block_layout, encode
from noria.files.gguf_reader import ModelFile


def read_values(file: ModelFile, name: str) -> NDArray[np.float32]:
    """Of a tensor of a supported type, as rows."""
    tensor = file.tensors[name]
    data = np.frombuffer(file.read(tensor), np.uint8)
    return np.asarray(quants.dequantize(data, GGMLQuantizationType(tensor.type))).reshape(-1, tensor.shape[0])


def as_weight(name: str, stack: NDArray[Any], quantised: bool) -> Weight:
    experts, rows, columns = stack.shape
    type = "Q8_0" if quantised and columns % block_layout("Q8_0")[0] == 0 else "F32"
    data = encode(np.ascontiguousarray(stack), type).tobytes()
    return Weight(name, GGMLQuantizationType[type], columns, rows, experts, len(data), values=data)
